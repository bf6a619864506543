"""Recycled buffers.

A fresh large allocation page-faults on a CPU, which costs more than the copy that fills it. So
pools lend the buffers for gathered weights, for gradients on their way to a shard, and for staging.

Note [Letting go]
    Giving a buffer back never frees or overwrites it. A transfer or a kernel's result may still
    point into it, so the pool lends a block again only once no tensor does.
"""

from dataclasses import dataclass

import torch

from zeroimpl.device.device import Device, Event
from zeroimpl.device.host import Host
from zeroimpl.device.memory import outside_inference_mode
from zeroimpl.torch_private import storage_address, storage_users

SPARE_BLOCKS = 16
"""The most blocks that wait for reuse."""
SPARE_FACTOR = 6
"""Their bytes are at most this many times those of the largest block."""
LARGE, PATIENCE = 2**25, 16
"""A lean pool frees a block of so many bytes, once it has lent so many others in its place."""
MOST_VIEWS = 1024
"""The most that a block keeps from one loan to the next."""

Geometry = tuple[tuple[int, ...], tuple[int, ...], int]
"""The shape, strides and offset of a view."""


class Views(dict[Geometry, torch.Tensor]):
    """A flat tensor and its views, each made when it is first looked up.

    Making a view takes longer than all else that is done for a parameter. Alike units take turns
    in the same blocks, so a block keeps its views. They do not count as its users, so hand out
    only aliases, such as `view.data`.
    """

    def __init__(self, flat: torch.Tensor) -> None:
        self.flat = flat

    def __missing__(self, geometry: Geometry) -> torch.Tensor:
        with outside_inference_mode():
            self[geometry] = view = self.flat.as_strided(*geometry).data
        return view


@dataclass(eq=False)
class _Block:
    memory: torch.Tensor
    size: int
    busy_until: Event = None
    idle_since: int = 0
    views: Views | None = None

    def users(self) -> int:
        own = 2 if self.views is None else 3 + len(self.views)  # with `memory` and the handle
        return storage_users(self.memory.untyped_storage()) - own


class BufferPool:
    def __init__(self, memory: Device | Host) -> None:
        self._memory = memory
        self._lent: dict[int, _Block] = {}  # by storage, whose memory `share_memory_` may move
        self._spare: list[_Block] = []  # oldest first
        self._largest = self._spare_bytes = self._loans = 0
        self.lean = False
        """Whether memory counts for more than the time that it takes to get it back."""
        self.bytes = 0
        self.peak_bytes = 0

    @property
    def idle_bytes(self) -> int:
        return self._spare_bytes

    def take(self, numel: int, dtype: torch.dtype) -> torch.Tensor:
        """Lend a flat tensor with arbitrary contents."""
        nbytes = numel * dtype.itemsize
        block = self._reuse(nbytes) or self._allocate(nbytes)
        self._loans += 1
        if self.lean:
            self._drop_idle()
        self._lent[storage_address(block.memory)] = block
        with outside_inference_mode():
            memory = block.memory if block.size == nbytes else block.memory[:nbytes]
            return memory.view(dtype).data  # with a version counter of its own

    def give(self, buffer: torch.Tensor) -> None:
        """Take back what `take` lent. See Note [Letting go]."""
        block = self._lent.pop(storage_address(buffer))
        block.idle_since = self._loans
        self._spare.append(block)
        self._spare_bytes += block.size
        while self._has_too_many_spares():
            self._drop(self._spare[0])

    def abandon(self, buffer: torch.Tensor) -> None:
        """Leave a lent buffer to the tensors that point into it."""
        self.bytes -= self._lent.pop(storage_address(buffer)).size

    def view_cache(self, buffer: torch.Tensor) -> Views:
        """Return those of a lent buffer."""
        block = self._lent[storage_address(buffer)]
        views = block.views
        if views is None or len(views) > MOST_VIEWS or views.flat.dtype != buffer.dtype:
            with outside_inference_mode():
                whole = block.memory[: block.size - block.size % buffer.itemsize]
                block.views = views = Views(whole.view(buffer.dtype).data)
        return views

    def users(self, buffer: torch.Tensor) -> int:
        """Count the tensors that point into a lent buffer, `buffer` included."""
        return self._lent[storage_address(buffer)].users()

    def clear(self) -> None:
        """Free the blocks that wait for reuse."""
        while self._spare:
            self._drop(self._spare[0])

    def _reuse(self, nbytes: int) -> _Block | None:
        # A small buffer must not occupy a block that a large one will soon ask for.
        fitting = [b for b in self._spare if nbytes <= b.size <= 2 * nbytes]
        for block in sorted(fitting, key=lambda b: b.size):
            if not block.users():
                self._spare.remove(block)
                self._spare_bytes -= block.size
                return block
        return None

    def _allocate(self, nbytes: int) -> _Block:
        block = _Block(self._memory.empty(nbytes, torch.uint8), nbytes)
        self._largest = max(self._largest, nbytes)
        self.bytes += nbytes
        self.peak_bytes = max(self.peak_bytes, self.bytes)
        return block

    def _has_too_many_spares(self) -> bool:
        return len(self._spare) > SPARE_BLOCKS or self._spare_bytes > SPARE_FACTOR * self._largest

    def _drop_idle(self) -> None:
        """An embedding's buffers would otherwise lie idle while autograd makes its gradient."""
        for block in list(self._spare):
            if block.size >= LARGE and self._loans - block.idle_since > PATIENCE:
                self._drop(block)

    def _drop(self, block: _Block) -> None:
        self._spare.remove(block)
        self.bytes -= block.size
        self._spare_bytes -= block.size


class StagingPool(BufferPool):
    """Host buffers. Pinning is slow, so it keeps as much as it has ever had to lend at once."""

    def __init__(self, host: Host) -> None:
        super().__init__(host)
        self._host, self._device, self._most_lent = host, host.device, 0

    def take(self, numel: int, dtype: torch.dtype) -> torch.Tensor:
        self._host.require_memory()
        buffer = super().take(numel, dtype)
        self._device.synchronize(self._lent[storage_address(buffer)].busy_until)
        self._most_lent = max(self._most_lent, self.bytes - self._spare_bytes)
        return buffer

    def give(self, buffer: torch.Tensor, busy_until: Event = None) -> None:
        """`busy_until` is the end of a copy that uses the buffer."""
        self._lent[storage_address(buffer)].busy_until = busy_until
        super().give(buffer)

    def _has_too_many_spares(self) -> bool:
        return self._spare_bytes > 2 * self._most_lent  # buffers of other sizes take turns
