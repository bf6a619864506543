"""Pools of reusable buffers: for gathered weights, for full gradients, and for staging copies.

On a CPU, a fresh large allocation page-faults, which costs more than the copy that fills it.
Pinning host memory for a GPU is slower still. So a pool keeps the blocks that it has allocated.

Note [Letting go]
    Giving a buffer back never frees or overwrites it. A transfer, or a view that autograd or the
    script has kept, may still point into it. The pool reuses a block only once no tensor does.
"""

import threading
from dataclasses import dataclass

import torch

from zeroimpl.device.device import Device, Event
from zeroimpl.device.host import Host
from zeroimpl.device.memory import outside_inference_mode
from zeroimpl.torch_private import storage_address, storage_users

MAX_SPARE_BLOCKS = 16
"""The most blocks that a pool keeps for reuse."""
SPARE_FACTOR = 6
"""Together they take at most this many times the bytes of the largest block."""
LARGE_BLOCK, MAX_IDLE_TAKES = 2**25, 16
"""A lean pool frees a spare block of this many bytes once it has been passed over this often."""
_MAX_VIEWS = 1024
"""The most views that a block keeps from one use to the next."""

Geometry = tuple[tuple[int, ...], tuple[int, ...], int]
"""The shape, strides and offset of a view."""


class Views(dict[Geometry, torch.Tensor]):
    """A flat tensor and a cache of its views, each made when it is first looked up.

    Making a view takes longer than all other work that is done for a parameter. Units with the
    same layout take turns in the same blocks, so a block keeps its views. Cached views do not count
    as users of the block, so hand out only aliases of them, such as `view.data`.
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
        """Count the tensors that point into the block, apart from the pool's own."""
        own = 2 if self.views is None else 3 + len(self.views)  # `memory` and the storage object
        return storage_users(self.memory.untyped_storage()) - own


class BufferPool:
    """Owns blocks of device or host memory, and hands them out as flat tensors.

    Units, the reducer and windows call `take` and `give`. A block is in use from `take` to `give`,
    and then spare until it is reused or freed. `bytes` counts the blocks in both states.
    """

    def __init__(self, memory: Device | Host) -> None:
        self._memory = memory
        self._in_use: dict[int, _Block] = {}  # by storage, whose memory `share_memory_` may move
        self._spare: list[_Block] = []  # oldest first
        self._largest = self._takes = 0
        self.lean = False
        """Whether to free large spare blocks early, which saves memory and costs page faults."""
        self.bytes = self.peak_bytes = self.idle_bytes = 0

    def take(self, numel: int, dtype: torch.dtype) -> torch.Tensor:
        """Return a flat tensor with arbitrary contents."""
        nbytes = numel * dtype.itemsize
        block = self._reuse(nbytes) or self._allocate(nbytes)
        self._takes += 1
        if self.lean:
            self._drop_idle()
        self._in_use[storage_address(block.memory)] = block
        with outside_inference_mode():
            memory = block.memory if block.size == nbytes else block.memory[:nbytes]
            return memory.view(dtype).data  # with a version counter of its own

    def give(self, buffer: torch.Tensor) -> None:
        """Take back a buffer from `take`. See Note [Letting go]."""
        block = self._in_use.pop(storage_address(buffer))
        block.idle_since = self._takes
        self._spare.append(block)
        self.idle_bytes += block.size
        while self._has_too_many_spares():
            self._drop(self._spare[0])

    def abandon(self, buffer: torch.Tensor) -> None:
        """Stop owning a buffer that is in use. It lives on while tensors point into it."""
        self.bytes -= self._in_use.pop(storage_address(buffer)).size

    def view_cache(self, buffer: torch.Tensor) -> Views:
        """Return the cached views of a buffer that is in use."""
        block = self._in_use[storage_address(buffer)]
        views = block.views
        if views is None or len(views) > _MAX_VIEWS or views.flat.dtype != buffer.dtype:
            with outside_inference_mode():
                whole = block.memory[: block.size - block.size % buffer.itemsize]
                block.views = views = Views(whole.view(buffer.dtype).data)
        return views

    def users(self, buffer: torch.Tensor) -> int:
        """Count the tensors that point into a buffer that is in use, `buffer` included."""
        return self._in_use[storage_address(buffer)].users()

    def clear(self) -> None:
        """Free the spare blocks."""
        while self._spare:
            self._drop(self._spare[0])

    def _reuse(self, nbytes: int) -> _Block | None:
        # A small buffer must not occupy a block that a large one will soon ask for.
        fitting = [b for b in self._spare if nbytes <= b.size <= 2 * nbytes]
        for block in sorted(fitting, key=self._preference):
            if not block.users():
                self._spare.remove(block)
                self.idle_bytes -= block.size
                return block
        return None

    def _preference(self, block: _Block) -> tuple[bool, int]:
        return False, block.size

    def _allocate(self, nbytes: int) -> _Block:
        block = _Block(self._memory.empty(nbytes, torch.uint8), nbytes)
        self._largest = max(self._largest, nbytes)
        self.bytes += nbytes
        self.peak_bytes = max(self.peak_bytes, self.bytes)
        return block

    def _has_too_many_spares(self) -> bool:
        return len(self._spare) > MAX_SPARE_BLOCKS or self.idle_bytes > SPARE_FACTOR * self._largest

    def _drop_idle(self) -> None:
        """Free large unused blocks. An embedding's would stay while autograd makes its gradient."""
        for block in list(self._spare):
            if block.size >= LARGE_BLOCK and self._takes - block.idle_since > MAX_IDLE_TAKES:
                self._drop(block)

    def _drop(self, block: _Block) -> None:
        self._spare.remove(block)
        self.bytes -= block.size
        self.idle_bytes -= block.size


class StagingPool(BufferPool):
    """A pool of host buffers, through which offloaded shards are copied.

    Pinning is slow, so it keeps enough spare blocks for the most that was ever in use at once. The
    training thread shares it with the worker that updates offloaded state.
    """

    def __init__(self, host: Host) -> None:
        super().__init__(host)
        self._host, self._device, self._peak_in_use = host, host.device, 0
        self._lock = threading.RLock()

    def take(self, numel: int, dtype: torch.dtype) -> torch.Tensor:
        self._host.require_memory()
        with self._lock:
            buffer = super().take(numel, dtype)
            self._peak_in_use = max(self._peak_in_use, self.bytes - self.idle_bytes)
        self._device.synchronize(self._in_use[storage_address(buffer)].busy_until)
        return buffer

    def give(self, buffer: torch.Tensor, busy_until: Event = None) -> None:
        """`busy_until` ends a copy that still uses the buffer. Its next `take` waits for that."""
        with self._lock:
            self._in_use[storage_address(buffer)].busy_until = busy_until
            super().give(buffer)

    def clear(self) -> None:
        with self._lock:
            super().clear()

    def _preference(self, block: _Block) -> tuple[bool, int]:
        """Prefer a block that no copy still uses, since the taker would have to wait for that."""
        return not self._device.has_reached(block.busy_until), block.size

    def _has_too_many_spares(self) -> bool:
        return self.idle_bytes > 2 * self._peak_in_use  # buffers of other sizes take turns
