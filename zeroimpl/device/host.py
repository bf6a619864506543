"""Host memory that a disk or a GPU can read and write by itself.

Note [Pinned memory and fork]
    Linux cannot share a pinned page copy-on-write. So `fork` would copy all pinned memory into each
    DataLoader worker at once, and before Linux 5.9 it could move the parent to new pages while the
    GPU went on with the old ones. Pinned memory is therefore left out of forked children, with
    MADV_DONTFORK. A shared mapping would avoid the copy too, but it gets no huge pages by default,
    and a child would read and write the parent's live training state.

    A child still inherits the Python objects. Those that lead to pinned memory raise there, and
    freeing them neither calls CUDA nor unmaps anything.
"""

import os
import weakref
from dataclasses import dataclass, field

import torch

from zeroimpl.device.device import Device
from zeroimpl.device.memory import keep_from_children, map_pages

NOT_INHERITED = (
    "This training state lies in pinned host memory, which a forked process, such as a DataLoader "
    "worker, does not inherit. Use it in the rank's own process, or clone it before the fork."
)


@dataclass(frozen=True)
class Host:
    """Lends whole pages, and pins them itself.

    torch's pinned allocator rounds sizes up to a power of two and never gives memory back, which
    could double what a large model needs.
    """

    device: Device
    pinned: bool
    _pid: int = field(default_factory=os.getpid, init=False)

    @property
    def is_inherited(self) -> bool:
        """Whether a forked child gets this memory. A CPU rank has nothing to pin it for."""
        return not self.pinned or self.device.is_host

    def require_memory(self) -> None:
        """Raise where a use of this memory would crash. See Note [Pinned memory and fork]."""
        if not self.is_inherited and os.getpid() != self._pid:
            raise RuntimeError(NOT_INHERITED)

    def zeros(self, numel: int, dtype: torch.dtype) -> torch.Tensor:
        tensor, lease = map_pages(numel * dtype.itemsize)
        if not self.is_inherited:
            keep_from_children(lease)
        if self.pinned:
            self.device.pin(tensor.data_ptr(), tensor.nbytes)
        weakref.finalize(lease, self._release, tensor.data_ptr(), lease.obj).atexit = False
        return tensor.view(dtype)

    empty = zeros

    def _release(self, address: int, mapping: object) -> None:
        """Holding the mapping keeps the pages there until no copy can be using them."""
        if os.getpid() != self._pid:  # a forked child cannot call CUDA
            return
        self.device.drain()
        if self.pinned:
            self.device.unpin(address)
