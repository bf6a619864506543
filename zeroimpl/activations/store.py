"""`ActivationStore`: where copies of a checkpoint's inputs wait for backward.

    input --flatten--> own part --copy--> slot ... slot --copy--> own part --all-gather--> input

Copies to and from host memory run on side streams, and the host waits for none of them; see Note
[Fork and join]. The copy out is joined only after the checkpointed function, and so overlaps it.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor

from zeroimpl.activations.arena import Arena, Slot, aligned
from zeroimpl.activations.partition import ActivationPartition
from zeroimpl.config.offload import ActivationCheckpointing
from zeroimpl.device.device import Device, Event, Stream
from zeroimpl.device.host import Host


@dataclass
class StoredActivation:
    """This rank's part of one input, and what it takes to rebuild the whole."""

    part: Tensor
    slot: Slot | None
    """Holding it keeps the arena from reusing the memory of `part`."""
    shape: torch.Size
    strides: tuple[int, ...]
    requires_grad: bool


class ActivationStore:
    """Stores and restores the inputs of one device. It owns their `Arena`, if the options need one.

    Each call of `checkpoint` holds its own `StoredActivation`s, and their memory is free again when
    the call's graph is gone.
    """

    def __init__(
        self, device: Device, options: ActivationCheckpointing, partition: ActivationPartition
    ) -> None:
        self._device, self._partition = device, partition
        self._expected = options.number_checkpoints or 0
        self._on_host, self._arena = options.cpu_checkpointing, None
        contiguous = options.contiguous_memory_optimization
        if self._on_host or contiguous:
            self._arena = Arena(Host(device, pinned=True) if self._on_host else device, contiguous)

    @contextmanager
    def storing(self, tensors: Sequence[Tensor]) -> Iterator[list[StoredActivation]]:
        """Copy tensors while a `with` block runs, which must not edit them."""
        shapes = [(t.detach(), _unexpanded(t.shape, t.stride())) for t in tensors]
        flats = [t.as_strided(shape, t.stride()).reshape(-1) for t, shape in shapes]
        self._partition.check_once(flats)
        lengths = [self._partition.part_numel(len(flat)) for flat in flats]
        if self._arena is not None:
            sizes = (aligned(n * flat.itemsize) for n, flat in zip(lengths, flats, strict=True))
            self._arena.reserve(self._expected * sum(sizes))
        copies = [
            self._allocate_copy(t, length) for t, length in zip(tensors, lengths, strict=True)
        ]
        copied = None
        try:
            for copy, flat in zip(copies, flats, strict=True):
                own = self._partition.own_part(flat)
                copied = self._start_copy(copy.part[: len(own)], own, self._device.outbound)
            yield copies
        finally:
            self._device.join(copied)

    def restore(self, copy: StoredActivation) -> Tensor:
        """Rebuild an input with its strides, on which kernels and dropout's masks depend."""
        shape = _unexpanded(copy.shape, copy.strides)
        device, numel = self._device, len(copy.part) * self._partition.size
        padded = copy.part.new_empty(numel, device=device.where)
        device.join(self._start_copy(self._partition.own_part(padded), copy.part, device.inbound))
        self._partition.gather(padded)
        tensor = padded[: shape.numel()].view(shape)
        if tensor.stride() != copy.strides:
            tensor = tensor.new_empty_strided(shape, copy.strides).copy_(tensor)
        expanded = tensor.as_strided(copy.shape, copy.strides)
        return expanded.detach().requires_grad_(copy.requires_grad)

    def _allocate_copy(self, tensor: Tensor, numel: int) -> StoredActivation:
        if self._arena is None:
            slot, part = None, torch.empty(numel, dtype=tensor.dtype, device=self._device.where)
        else:
            slot = self._arena.take(numel * tensor.itemsize)
            part = slot.memory.view(tensor.dtype)[:numel]
        return StoredActivation(part, slot, tensor.shape, tensor.stride(), tensor.requires_grad)

    def _start_copy(self, target: Tensor, source: Tensor, stream: Stream) -> Event:
        if self._on_host:
            return self._device.start_copy(target, source, stream)
        target.copy_(source)
        return None


def _unexpanded(shape: torch.Size, strides: tuple[int, ...]) -> torch.Size:
    """Return the shape with 1 for each dimension of stride 0, whose element is stored only once."""
    return torch.Size([size if stride else 1 for size, stride in zip(shape, strides, strict=True)])
