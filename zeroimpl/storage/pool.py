"""Recycled full-size buffers.

A fresh large allocation page-faults on a CPU, which costs more than the copy that fills it. So
buffers for gathered weights and for gradients on their way to a shard come from a pool.

Note [Letting go]
    Giving a buffer back never frees or overwrites it. A view of a weight may be anywhere: in a
    module's output, in a user's variable, in autograd's graph. The pool lends a block again only
    once no tensor points into it, so such a view stays valid for as long as someone holds it.
"""

from dataclasses import dataclass

import torch

from zeroimpl.device.device import Device, Event
from zeroimpl.torch_private import storage_users

SPARE_BLOCKS = 16
"""The most blocks that wait for reuse."""
SPARE_FACTOR = 6
"""Their bytes are at most this many times those of the largest block."""


@dataclass(eq=False)
class _Block:
    memory: torch.Tensor
    freed: Event = None

    def views(self) -> int:
        return storage_users(self.memory.untyped_storage()) - 2  # less `memory` and the handle


class BufferPool:
    def __init__(self, device: Device) -> None:
        self._device = device
        self._lent: dict[int, _Block] = {}  # by address
        self._spare: list[_Block] = []  # oldest first
        self._largest = 0
        self.bytes = 0
        self.peak_bytes = 0

    def take(self, numel: int, dtype: torch.dtype) -> torch.Tensor:
        """Lend a flat tensor with arbitrary contents."""
        nbytes = numel * dtype.itemsize
        block = self._reuse(nbytes) or self._allocate(nbytes)
        self._device.wait(block.freed)
        self._lent[block.memory.data_ptr()] = block
        with torch.inference_mode(False):
            return block.memory[:nbytes].view(dtype).data  # with a version counter of its own

    def give(self, buffer: torch.Tensor) -> None:
        """Take back what `take` lent. See Note [Letting go]."""
        block = self._lent.pop(buffer.data_ptr())
        block.freed = self._device.mark()
        self._spare.append(block)
        self._trim()

    def views(self, buffer: torch.Tensor) -> int:
        """Count the tensors that point into a lent buffer, `buffer` included."""
        return self._lent[buffer.data_ptr()].views()

    def clear(self) -> None:
        """Free the blocks that wait for reuse."""
        while self._spare:
            self._drop_oldest()

    def _reuse(self, nbytes: int) -> _Block | None:
        # A small buffer must not occupy a block that a large one will soon ask for.
        fitting = [b for b in self._spare if nbytes <= len(b.memory) <= 2 * nbytes]
        for block in sorted(fitting, key=lambda b: len(b.memory)):
            if not block.views():
                self._spare.remove(block)
                return block
        return None

    def _allocate(self, nbytes: int) -> _Block:
        block = _Block(self._device.empty(nbytes, torch.uint8))
        self._largest = max(self._largest, nbytes)
        self.bytes += nbytes
        self.peak_bytes = max(self.peak_bytes, self.bytes)
        return block

    def _trim(self) -> None:
        limit = SPARE_FACTOR * self._largest
        while len(self._spare) > SPARE_BLOCKS or sum(len(b.memory) for b in self._spare) > limit:
            self._drop_oldest()

    def _drop_oldest(self) -> None:
        block = self._spare.pop(0)
        self._device.wait(block.freed)
        self.bytes -= len(block.memory)
