"""Applying one set of options: which inputs are stored, and what happens around a call."""

import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.distributed as dist
from torch import Tensor, nn

from zeroimpl.activations.partition import ActivationPartition
from zeroimpl.activations.store import ActivationStore
from zeroimpl.config import ConfigWarning
from zeroimpl.config.offload import ActivationCheckpointing
from zeroimpl.device.choice import device_at
from zeroimpl.torch_private import view_base


class Checkpointer:
    """One set of options, with an `ActivationStore` for each device that inputs have come from.

    `settings.py` keeps one for each engine that has an `activation_checkpointing` block, and one
    for all other calls.
    """

    def __init__(self, options: ActivationCheckpointing, group: dist.ProcessGroup | None) -> None:
        self._options = options
        self._partition = ActivationPartition(group if options.partition_activations else None)
        self._stores: dict[torch.device, ActivationStore] = {}
        for message in _ineffective_options(options, group):
            warnings.warn(message, ConfigWarning, stacklevel=4)

    def should_store(self, tensor: Tensor, device: torch.device) -> bool:
        """Tell whether to store a copy of an input. A weight is never stored: its engine has it."""
        options = self._options
        moves = options.cpu_checkpointing or options.contiguous_memory_optimization
        if not moves and self._partition.size == 1:
            return False
        if type(tensor) is not Tensor or isinstance(view_base(tensor), nn.Parameter):
            return False
        if tensor.layout is not torch.strided or tensor.is_nested or tensor.is_meta:
            return False
        if tensor.device != device or getattr(tensor, "no_checkpointing", False):
            return False
        return (tensor.is_floating_point() or tensor.is_complex()) and tensor.numel() > 0

    def store(self, device: torch.device) -> ActivationStore:
        if device not in self._stores:
            store = ActivationStore(device_at(device), self._options, self._partition)
            self._stores[device] = store
        return self._stores[device]

    def free(self) -> None:
        """Drop the reused buffers. A graph that still has inputs in one keeps it alive."""
        self._stores.clear()

    @contextmanager
    def boundary(self, phase: str, function: object, device: torch.device) -> Iterator[None]:
        """Synchronize around a forward or a recompute, and time it, if the options ask for that."""
        if not (self._options.synchronize_checkpoint_boundary or self._options.profile):
            yield
            return
        synchronize = torch.get_device_module(device).synchronize
        synchronize(device)
        start = time.perf_counter()
        try:
            yield
        finally:  # torch ends a recompute early, by an exception
            synchronize(device)
            if self._options.profile and (not dist.is_initialized() or dist.get_rank() == 0):
                milliseconds = 1000 * (time.perf_counter() - start)
                print(f"checkpoint of {_name(function)}: {phase} {milliseconds:.3f} ms")


def _ineffective_options(
    options: ActivationCheckpointing, group: dist.ProcessGroup | None
) -> Iterator[str]:
    if options.partition_activations and group is None:
        yield (
            "partition_activations has no effect without an mpu: data-parallel ranks hold "
            "different activations, so there is nothing to split. Pass an mpu to "
            "zeroimpl.checkpointing.configure, or turn the option off."
        )
    if options.number_checkpoints and not options.contiguous_memory_optimization:
        yield (
            "number_checkpoints has no effect: it sizes the buffer of "
            "contiguous_memory_optimization, which is off. Turn that on, or remove this option."
        )


def _name(function: object) -> str:
    function = getattr(function, "func", function)  # of a functools.partial
    return getattr(function, "__qualname__", type(function).__name__)
