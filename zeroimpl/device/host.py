"""Host memory that a disk or a GPU can read and write by itself."""

import mmap
import weakref
from contextlib import suppress
from dataclasses import dataclass

import torch

from zeroimpl.device.device import Device, Event


@dataclass(frozen=True)
class Host:
    """Whole pages, straight from the operating system.

    torch's pinned allocator rounds sizes up to a power of two and never gives memory back, which
    could double what a large model needs.
    """

    device: Device
    pinned: bool

    def zeros(self, numel: int, dtype: torch.dtype) -> torch.Tensor:
        nbytes = numel * dtype.itemsize
        pages = mmap.mmap(-1, nbytes, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        with suppress(AttributeError, OSError):  # fewer faults, and fewer pieces in a transfer
            pages.madvise(mmap.MADV_HUGEPAGE)
        with torch.inference_mode(False):
            tensor = torch.frombuffer(pages, dtype=dtype)
        if self.pinned:
            self.device.pin(tensor.data_ptr(), nbytes)
            weakref.finalize(pages, self.device.unpin, tensor.data_ptr()).atexit = False
        return tensor

    empty = zeros

    def mark(self) -> Event:
        return self.device.mark()

    def wait(self, event: Event) -> None:
        """Host memory may be reused only once the device has finished copying it."""
        self.device.synchronize(event)
