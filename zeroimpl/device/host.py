"""Host memory that a disk or a GPU can read and write by itself."""

import weakref
from dataclasses import dataclass

import torch

from zeroimpl.device.device import Device
from zeroimpl.device.pages import map_pages


@dataclass(frozen=True)
class Host:
    """Lends whole pages, and pins them itself.

    torch's pinned allocator rounds sizes up to a power of two and never gives memory back, which
    could double what a large model needs.
    """

    device: Device
    pinned: bool

    def zeros(self, numel: int, dtype: torch.dtype) -> torch.Tensor:
        tensor, lease = map_pages(numel * dtype.itemsize)
        if self.pinned:
            self.device.pin(tensor.data_ptr(), tensor.nbytes)
        weakref.finalize(lease, self._release, tensor.data_ptr(), lease.obj).atexit = False
        return tensor.view(dtype)

    empty = zeros

    def _release(self, address: int, mapping: object) -> None:
        """Holding the mapping keeps the pages there until no copy can be using them."""
        self.device.drain()
        if self.pinned:
            self.device.unpin(address)
