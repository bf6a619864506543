"""The shelf: where copies of a checkpoint's inputs wait for backward.

    input --flatten--> own part --copy--> slot ... slot --copy--> own part --all-gather--> input

Note [Copy stream]
    Every copy to or from host memory runs on one side stream, so a slot's reuse is ordered after
    its last read. Before a copy that stream waits for the compute stream, and afterwards the
    compute stream waits for it; the host waits for neither. On the way out the second wait comes
    only after the checkpointed function, so the copy overlaps with it. The source is held until
    then, and can be neither recycled nor edited by later work while it is being read.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor

from zeroimpl.checkpointing.arena import Arena, Slot, aligned
from zeroimpl.checkpointing.partition import Partition
from zeroimpl.config.offload import ActivationCheckpointing


@dataclass
class Copy:
    """This rank's part of one input, and what it takes to rebuild the whole."""

    part: Tensor
    slot: Slot | None
    """Keeps the arena from lending the memory of `part` again."""
    shape: torch.Size
    strides: tuple[int, ...]
    requires_grad: bool


class Shelf:
    """For the inputs on one device."""

    def __init__(
        self, device: torch.device, options: ActivationCheckpointing, partition: Partition
    ) -> None:
        self._device, self._partition = device, partition
        self._expected = options.number_checkpoints or 0
        self._backend, is_cpu = torch.get_device_module(device), device.type == "cpu"
        self._stream, self._arena = None, None
        contiguous = options.contiguous_memory_optimization
        if options.cpu_checkpointing:
            self._stream = self._backend.Stream() if is_cpu else self._backend.Stream(device)
            self._arena = Arena(torch.device("cpu"), not is_cpu, contiguous)
        elif contiguous:
            self._arena = Arena(device, False, contiguous)

    @contextmanager
    def storing(self, tensors: Sequence[Tensor]) -> Iterator[list[Copy]]:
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
        try:
            for copy, flat in zip(copies, flats, strict=True):
                own = self._partition.own_part(flat)
                self._start_copy(copy.part[: len(own)], own)
            yield copies
        finally:
            self._finish_copies()

    def restore(self, copy: Copy) -> Tensor:
        """Rebuild an input with its strides, on which kernels and dropout's masks depend."""
        shape = _unexpanded(copy.shape, copy.strides)
        padded = copy.part.new_empty(len(copy.part) * self._partition.size, device=self._device)
        self._start_copy(self._partition.own_part(padded), copy.part)
        self._finish_copies()
        self._partition.gather(padded)
        tensor = padded[: shape.numel()].view(shape)
        if tensor.stride() != copy.strides:
            tensor = tensor.new_empty_strided(shape, copy.strides).copy_(tensor)
        return (
            tensor.as_strided(copy.shape, copy.strides).detach().requires_grad_(copy.requires_grad)
        )

    def _make_room(self, tensor: Tensor, numel: int) -> Copy:
        if self._arena is None:
            slot, part = None, torch.empty(numel, dtype=tensor.dtype, device=self._device)
        else:
            slot = self._arena.take(numel * tensor.itemsize)
            part = slot.memory.view(tensor.dtype)[:numel]
        return Copy(part, slot, tensor.shape, tensor.stride(), tensor.requires_grad)

    def _start_copy(self, target: Tensor, source: Tensor) -> None:
        if self._stream is None:
            target.copy_(source)
            return
        self._stream.wait_stream(self._backend.current_stream(self._device))
        with self._backend.stream(self._stream):
            target.copy_(source, non_blocking=True)

    def _finish_copies(self) -> None:
        if self._stream is not None:
            self._backend.current_stream(self._device).wait_stream(self._stream)


def _unexpanded(shape: torch.Size, strides: tuple[int, ...]) -> torch.Size:
    """A dimension of stride 0 repeats one element, which is kept once."""
    return torch.Size([size if stride else 1 for size, stride in zip(shape, strides, strict=True)])
