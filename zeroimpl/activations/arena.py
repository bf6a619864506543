"""Memory that is reused from step to step, lent out in slots.

    chunk   | slot | slot |  free  | slot |      free      |

A slot is in use for as long as its object lives, which is as long as the graph that needs it.
Nothing counts forwards or backwards, so no order of them can hand out a slot twice.
"""

import weakref
from dataclasses import dataclass, field

import torch
from torch import Tensor

from zeroimpl.device.device import Device
from zeroimpl.device.host import Host

ALIGNMENT = 64
"""Slots start at multiples of this many bytes, which suits every dtype."""


def aligned(nbytes: int) -> int:
    return -(-nbytes // ALIGNMENT) * ALIGNMENT


@dataclass(eq=False)
class Slot:
    memory: Tensor
    start: int
    stop: int


@dataclass(eq=False)
class _Chunk:
    memory: Tensor
    slots: weakref.WeakSet[Slot] = field(default_factory=weakref.WeakSet)

    def take(self, nbytes: int) -> Slot | None:
        """Lend the first gap that is wide enough."""
        start = 0
        for used_start, used_stop in sorted((slot.start, slot.stop) for slot in self.slots):
            if used_start - start >= nbytes:
                break
            start = used_stop
        if start + nbytes > len(self.memory):
            return None
        slot = Slot(self.memory[start : start + nbytes], start, start + nbytes)
        self.slots.add(slot)
        return slot


class Arena:
    """Grows by a chunk when it is full. If `contiguous`, chunks become one when none is in use."""

    def __init__(self, memory: Device | Host, contiguous: bool) -> None:
        self._memory, self._contiguous = memory, contiguous
        self._chunks: list[_Chunk] = []
        self._peak = 0  # the most bytes that have been in use at once

    def reserve(self, nbytes: int) -> None:
        """Have a contiguous arena start with this much room."""
        self._peak = self._peak or nbytes

    def take(self, nbytes: int) -> Slot:
        """Lend at least `nbytes` bytes with arbitrary contents."""
        nbytes = aligned(nbytes)
        in_use = sum(slot.stop - slot.start for chunk in self._chunks for slot in chunk.slots)
        self._peak = max(self._peak, in_use + nbytes)
        if self._contiguous and not in_use:
            self._chunks = [c for c in self._chunks if len(c.memory) >= self._peak][:1]
            self._chunks = self._chunks or [self._allocate(self._peak)]
        while True:
            for chunk in self._chunks:
                if (slot := chunk.take(nbytes)) is not None:
                    return slot
            self._chunks = [chunk for chunk in self._chunks if chunk.slots]  # others are too small
            self._chunks.append(self._allocate(nbytes))

    def _allocate(self, nbytes: int) -> _Chunk:
        return _Chunk(self._memory.empty(nbytes, torch.uint8))
