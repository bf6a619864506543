"""The disk store with GPUDirect Storage: a window on the device is read and written directly.

    swap file <--cuFile--> device buffer = the window --copy on a side stream--> a gather's slice
              <--libaio--> staging buffer = a window on the host, as in `disk.py`

A direct transfer blocks the host and knows nothing of streams. It overlaps with the kernels that
are queued already, as long as it need not wait for them. So it has buffers of its own, each of
which remembers its last use, and a write is put off until two more windows have closed.

A direct transfer has ended when its call returns, so the only order to keep on the disk is that it
waits for the host's writes to its blocks. A worker's writes come with its claim: Note [Lending].
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from zeroimpl.aio import ALIGNMENT
from zeroimpl.aio.gds import GdsBuffer, GdsFile
from zeroimpl.device.device import Event
from zeroimpl.device.memory import outside_inference_mode
from zeroimpl.storage.disk import DiskExtent, DiskStore
from zeroimpl.storage.window import WHOLE, CopyEngine, Extent, Window
from zeroimpl.torch_private import storage_users

MAX_AHEAD = 2
"""The shards that may have been read for their gathers: the one that is due, and the next."""
MAX_BUFFERS = 6
"""With so many, a window takes a buffer that is too large, or a new one replaces idle ones."""


@dataclass(eq=False)
class _Buffer:
    block: Tensor
    """From the engine's pool, which counts it."""
    registered: GdsBuffer
    busy_until: Event
    """After it, no stream uses the buffer."""

    def __len__(self) -> int:
        return len(self.registered.tensor)

    def is_aliased(self) -> bool:
        return storage_users(self.registered.tensor.untyped_storage()) > 2


class _Buffers:
    """Owns the device buffers. Registering one is slow, so they are kept for the next window."""

    def __init__(self, copy_engine: CopyEngine, file: GdsFile) -> None:
        self._device, self._pool, self._file = copy_engine.device, copy_engine.pool, file
        self._idle: list[_Buffer] = []  # oldest first
        self._count = 0

    def take(self, nbytes: int) -> _Buffer:
        """Return the buffer that has been idle longest. See Note [Letting go]."""
        fitting = [each for each in self._idle if nbytes <= len(each) and not each.is_aliased()]
        snug = [each for each in fitting if len(each) <= 2 * nbytes]
        if snug or (fitting and self._count >= MAX_BUFFERS):
            self._idle.remove(buffer := (snug or fitting)[0])
            return buffer
        self._trim(MAX_BUFFERS - 1)
        block = self._pool.take(nbytes + ALIGNMENT, torch.uint8)
        self._count += 1
        return _Buffer(block, self._file.buffer(block), self._device.mark())

    def give(self, buffer: _Buffer) -> None:
        self._idle.append(buffer)

    def clear(self) -> None:
        self._trim(0)

    def _trim(self, count: int) -> None:
        while self._idle and self._count > count:
            self._idle.remove(buffer := min(self._idle, key=len))
            self._device.join(buffer.busy_until)  # torch's allocator knows the compute stream only
            self._pool.abandon(buffer.block)
            self._count -= 1


class GdsStore(DiskStore):
    """A disk store that also owns a `GdsFile`, its device buffers, and the shards read into them.

    Only the training thread uses those. Failures are as in Note [Failures].
    """

    reaches_device = True

    def __init__(self, direct: GdsFile, *arguments: Any) -> None:
        """The other `arguments` are those of `DiskStore`."""
        super().__init__(*arguments)
        self._direct, self._buffers = direct, _Buffers(self.copy_engine, direct)
        self._on_device: dict[int, _DirectWindow] = {}  # read ahead, by the offset of the shard

    def for_another_thread(self, copy_engine: CopyEngine) -> DiskStore:
        other = super().for_another_thread(copy_engine)
        assert isinstance(other, GdsStore)
        other._on_device = {}
        return other

    def open_on_device(self, extent: Extent, span: slice, read: bool) -> Window:
        assert isinstance(extent, DiskExtent)
        if span is WHOLE and extent.offset in self._on_device:
            return self._on_device.pop(extent.offset)
        return _DirectWindow(self, extent, span, read)

    def prefetch(self, extent: DiskExtent) -> None:
        if len(self._on_device) < MAX_AHEAD and extent.offset not in self._on_device:
            self._on_device[extent.offset] = window = _DirectWindow(self, extent, WHOLE, read=True)
            window.fill()

    def expect(self, extent: Extent) -> None:
        """Forward nothing, since the gather's window is on the device."""

    def forget_prefetch(self, extent: DiskExtent) -> None:
        if (stale := self._on_device.pop(extent.offset, None)) is not None:
            stale.close(changed=False)

    def forget_prefetches(self) -> None:
        while self._on_device:
            self._on_device.popitem()[1].close(changed=False)

    def free_buffers(self) -> None:
        self.forget_prefetches()
        self._buffers.clear()

    def close(self) -> None:
        self.free_buffers()
        self._direct.close()
        super().close()

    def _move(self, kind: str, name: str, start: int, buffer: _Buffer, nbytes: int) -> bool:
        """Do a "read" or a "write" of the start of a buffer. Return whether the store is sound."""
        self._finish_writes(start, start + nbytes)
        if self._errors:
            return False

        def move() -> None:
            self.copy_engine.device.synchronize(buffer.busy_until)
            transfer = self._direct.read if kind == "read" else self._direct.write
            transfer(start, buffer.registered.tensor[:nbytes])

        if kind == "read":
            self._stats.disk_read_bytes += nbytes
        else:
            self._stats.disk_written_bytes += nbytes
        flight = self.copy_engine.flights(kind, name, nbytes)
        self._attempt(flight.wait, move)
        return not self._errors


class _DirectWindow(Window):
    """A device buffer that holds the whole blocks around a span. `tensor` is the span's part.

    It reads only in `wait`, so that whatever the caller launches before that runs meanwhile:

        fill, to read ahead -> wait -> close -> finish, which writes if it has changed
    """

    is_copy = True

    def __init__(self, store: GdsStore, extent: DiskExtent, span: slice, read: bool) -> None:
        self._store, self.extent, self._blocks = store, extent, extent.blocks(span)
        self._buffer = store._buffers.take(self._blocks.nbytes)
        with outside_inference_mode():
            inside = self._buffer.registered.tensor[self._blocks.span]
            super().__init__(inside.view(extent.dtype).data)
        self._unread, self._is_lost = read or self._blocks.is_shared, False
        self._is_in_use = False
        self._when_finished: Callable[[], None] | None = None

    def fill(self) -> None:
        if self._unread:
            self._unread = False
            self._is_lost = not self._move("read")

    def wait(self) -> Tensor:
        if not self._is_in_use:
            self._is_in_use = True
            self.fill()
            self._store.copy_engine.device.join(self._buffer.busy_until)
            if self._is_lost:
                self.tensor.zero_()
        return self.tensor

    def close(self, changed: bool) -> None:
        copy_engine = self._store.copy_engine
        if self._is_in_use:
            self._buffer.busy_until = copy_engine.device.mark()
        if changed:
            copy_engine.finish_later(self)
        else:
            self._store._buffers.give(self._buffer)

    def when_closed(self, callback: Callable[[], None]) -> None:
        self._when_finished = callback

    def finish(self) -> None:
        self._store.forget_prefetch(self.extent)
        self._move("write")
        self._store._buffers.give(self._buffer)
        if self._when_finished is not None:
            self._when_finished()

    def _move(self, kind: str) -> bool:
        offset, nbytes = self._blocks.offset, self._blocks.nbytes
        return self._store._move(kind, self.extent.name, offset, self._buffer, nbytes)
