"""Host memory that a disk or a GPU can read and write directly.

Note [Pinned memory and fork]
    Linux cannot share a pinned page copy-on-write. So `fork` would copy all pinned memory into each
    DataLoader worker at once. Before Linux 5.9 it could even move the parent to new pages while the
    GPU went on using the old ones. Pinned memory is therefore left out of forked children, with
    MADV_DONTFORK. A shared mapping would avoid the copy too, but it gets no huge pages by default,
    and a child would read and write the parent's live training state.

    A child still inherits the Python objects. Those that refer to pinned memory raise when they are
    used there, and freeing them neither calls CUDA nor unmaps anything.
"""

import os
import weakref
from dataclasses import dataclass, field

import torch

from zeroimpl.device.affinity import touch_pages_from
from zeroimpl.device.device import Device
from zeroimpl.device.memory import HUGE_PAGE, keep_from_children, map_pages

NOT_INHERITED = (
    "This training state lies in pinned host memory, which a forked process, such as a DataLoader "
    "worker, does not inherit. Use it in the rank's own process, or clone it before the fork."
)


@dataclass(frozen=True)
class Host:
    """Allocates host tensors as whole pages, and pins them for `device` if `pinned` is set.

    It does not use torch's pinned allocator, which rounds sizes up to a power of two and never
    frees memory. That could double what a large model needs.

    A page lies on the NUMA node of the thread that first touches it, and cannot move once it is
    pinned. The caller may be on any node, so large buffers are touched from the device's own.
    """

    device: Device
    pinned: bool
    _pid: int = field(default_factory=os.getpid, init=False)

    @property
    def is_inherited(self) -> bool:
        """Whether a forked child inherits this memory. On a CPU rank nothing is really pinned."""
        return not self.pinned or self.device.is_host

    def require_memory(self) -> None:
        """Raise in a forked child, where using this memory would crash the process."""
        if not self.is_inherited and os.getpid() != self._pid:
            raise RuntimeError(NOT_INHERITED)

    def zeros(self, numel: int, dtype: torch.dtype) -> torch.Tensor:
        tensor, handle = map_pages(numel * dtype.itemsize)
        if not self.is_inherited:
            keep_from_children(handle)
        if tensor.nbytes >= HUGE_PAGE and (cpus := self.device.local_cpus):
            touch_pages_from(cpus, tensor)
        if self.pinned:
            self.device.pin(tensor.data_ptr(), tensor.nbytes)
        weakref.finalize(handle, self._release, tensor.data_ptr(), handle.obj).atexit = False
        return tensor.view(dtype)

    empty = zeros

    def _release(self, address: int, mapping: object) -> None:
        """Unpin a dead buffer. `mapping` keeps its pages until no copy can still be using them."""
        if os.getpid() != self._pid:  # a forked child cannot call CUDA
            return
        self.device.drain()
        if self.pinned:
            self.device.unpin(address)
