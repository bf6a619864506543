"""The shelf: where copies of a checkpoint's inputs wait for backward.

    input --flatten--> own part --copy--> slot ... slot --copy--> own part --all-gather--> input

Copies to and from host memory follow Note [Fork and join], and the host waits for none. On the way
out the join comes only after the checkpointed function, so the copy overlaps with it.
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
    """Keeps the arena from lending the memory of `part` again."""
    shape: torch.Size
    strides: tuple[int, ...]
    requires_grad: bool


class ActivationStore:
    """For the inputs on one device."""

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
        flats = [
            t.detach().as_strided(_unexpanded(t.shape, t.stride()), t.stride()) for t in tensors
        ]
        flats = [flat.reshape(-1) for flat in flats]
        self._partition.check_once(flats)
        lengths = [self._partition.part_numel(len(flat)) for flat in flats]
        if self._arena is not None:
            sizes = (aligned(n * flat.itemsize) for n, flat in zip(lengths, flats, strict=True))
            self._arena.reserve(self._expected * sum(sizes))
        copies = [self._make_room(t, length) for t, length in zip(tensors, lengths, strict=True)]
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
        return (
            tensor.as_strided(copy.shape, copy.strides).detach().requires_grad_(copy.requires_grad)
        )

    def _make_room(self, tensor: Tensor, numel: int) -> StoredActivation:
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
    """A dimension of stride 0 repeats one element, which is kept once."""
    return torch.Size([size if stride else 1 for size, stride in zip(shape, strides, strict=True)])
