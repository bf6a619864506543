"""Memory for stored activations, which is reused from step to step.

    chunk   | slot | slot |  free  | slot |      free      |

A chunk refers to its slots weakly, so a slot is in use for exactly as long as the autograd graph
that holds it. Nothing counts forwards or backwards, so no order of them can hand out memory twice.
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
    """A range of a chunk's bytes, which is free again once this object is gone."""

    memory: Tensor
    start: int
    stop: int


@dataclass(eq=False)
class _Chunk:
    memory: Tensor
    slots: weakref.WeakSet[Slot] = field(default_factory=weakref.WeakSet)

    def take(self, nbytes: int) -> Slot | None:
        """Return a slot in the first gap that is wide enough, if there is one."""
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
    """The first-fit allocator of one `ActivationStore`, which adds a chunk when it is full.

    If it is `contiguous`, then whenever no slot is in use it replaces its chunks with a single one
    of the peak size.
    """

    def __init__(self, memory: Device | Host, contiguous: bool) -> None:
        self._memory, self._contiguous = memory, contiguous
        self._chunks: list[_Chunk] = []
        self._peak = 0  # the most bytes that have been in use at once

    def reserve(self, nbytes: int) -> None:
        """Set the size of a contiguous arena's first chunk."""
        self._peak = self._peak or nbytes

    def take(self, nbytes: int) -> Slot:
        """Return a slot of at least `nbytes` bytes, with arbitrary contents."""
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
            self._chunks = [
                chunk for chunk in self._chunks if chunk.slots
            ]  # idle ones are too small
            self._chunks.append(self._allocate(nbytes))

    def _allocate(self, nbytes: int) -> _Chunk:
        return _Chunk(self._memory.empty(nbytes, torch.uint8))
