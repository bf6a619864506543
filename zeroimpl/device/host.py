"""Host memory that a disk or a GPU can read and write by itself."""

import mmap
import weakref
from contextlib import suppress
from dataclasses import dataclass

import torch

from zeroimpl.device.device import Device, Event, outside_inference_mode

_HUGE_PAGE = 2**21


def aligned_buffer(nbytes: int) -> torch.Tensor:
    """Return zero bytes that start on a page, as direct I/O demands."""
    return _pages(nbytes)[0]


def _pages(nbytes: int) -> tuple[torch.Tensor, mmap.mmap]:
    """Huge pages take fewer faults, and a disk moves them about twice as fast."""
    boundary = _HUGE_PAGE if nbytes >= _HUGE_PAGE else mmap.PAGESIZE
    mapping = mmap.mmap(-1, nbytes + boundary, flags=mmap.MAP_PRIVATE)
    with outside_inference_mode():
        start = -torch.frombuffer(mapping, dtype=torch.uint8).data_ptr() % boundary
        with suppress(AttributeError, OSError):
            mapping.madvise(mmap.MADV_HUGEPAGE, start, nbytes)
        return torch.frombuffer(mapping, dtype=torch.uint8, count=nbytes, offset=start), mapping


@dataclass(frozen=True)
class Host:
    """Whole pages, straight from the operating system.

    torch's pinned allocator rounds sizes up to a power of two and never gives memory back, which
    could double what a large model needs.
    """

    device: Device
    pinned: bool

    def zeros(self, numel: int, dtype: torch.dtype) -> torch.Tensor:
        tensor, mapping = _pages(numel * dtype.itemsize)
        if self.pinned:
            self.device.pin(tensor.data_ptr(), tensor.nbytes)
            weakref.finalize(mapping, self.device.unpin, tensor.data_ptr()).atexit = False
        return tensor.view(dtype)

    empty = zeros

    def mark(self) -> Event:
        return self.device.mark()

    def wait(self, event: Event) -> None:
        """Host memory may be reused only once the device has finished copying it."""
        self.device.synchronize(event)
