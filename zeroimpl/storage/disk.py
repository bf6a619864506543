"""The disk store: all shards are in one swap file, and a window is a staging buffer.

    | shard 0 . . | shard 1 . | (hole)    | shard 3 . . . |   reserved   |

Shards start on blocks of `ALIGNMENT` bytes, and a transfer covers whole blocks. An offset is never
used twice, so a new shard reads as zeros without having been written.

Note [Failures]
    A rank that raised in the middle of a pass would leave its peers waiting in a collective. So a
    failed transfer raises nothing here. The store reports the error, stops all I/O, and reads as
    zeros from then on. The next vote carries the report to all ranks, and they raise together
    before any result reaches the script.

Note [Forwarding]
    The next forward wants a unit's weights just when the worker is writing them. A prefetch cannot
    read them yet, so it leaves its empty buffer with the extent, and the worker's windows become
    views of that. If the worker had already opened one, the buffer is read from disk after all.
"""

import math
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from copy import copy
from typing import Any, NamedTuple

import torch
from torch import Tensor

from zeroimpl.aio import ALIGNMENT, Request, SwapFile
from zeroimpl.device.device import Event
from zeroimpl.metrics.counters import Stats
from zeroimpl.metrics.timeline import Flight
from zeroimpl.storage.custom_store import CustomFile, CustomRequest
from zeroimpl.storage.lane import Lane
from zeroimpl.storage.shard import Content, ShardStore
from zeroimpl.storage.window import WHOLE, CopyEngine, Extent, Window


def whole_blocks(nbytes: int) -> int:
    return -(-nbytes // ALIGNMENT) * ALIGNMENT


class Blocks(NamedTuple):
    """The whole blocks of the file around a span of a shard."""

    offset: int
    nbytes: int
    span: slice
    """The span's own bytes among them."""
    is_shared: bool
    """Whether they hold elements outside the span too, so that a write must read them first."""


class _Transfer(NamedTuple):
    request: Request | CustomRequest
    flight: Flight

    def wait(self) -> None:
        self.flight.wait(self.request.wait)


class _Write(NamedTuple):
    start: int
    stop: int
    transfer: _Transfer | None
    buffer: Tensor | None
    """To give back to the staging pool when the write has ended."""


class PendingWrites(NamedTuple):
    """Writes that one thread has started, and that another can wait for."""

    store: "DiskStore"
    requests: Sequence[Request | CustomRequest]

    def done(self) -> bool:
        return all(request.done() for request in self.requests)

    def wait(self) -> None:
        for request in self.requests:
            self.store._attempt(request.wait)


class DiskStore(ShardStore):
    """Owns a swap file, the writes in flight, and the windows that have been read ahead.

    Writes are not waited for until their blocks are needed again, too many bytes are in flight, or
    `settle` is called. The store works until a transfer fails: see Note [Failures].
    """

    on_host = True
    in_memory = False

    def __init__(
        self,
        copy_engine: CopyEngine,
        file: SwapFile | CustomFile,
        write_behind: int,
        stats: Stats,
        report: Callable[[OSError, bool], None],
    ) -> None:
        """`write_behind` is how many bytes may still be in flight when another write starts."""
        super().__init__(copy_engine)
        self._file, self._write_behind, self._stats = file, write_behind, stats
        self._report = report
        self._errors: list[OSError] = []  # shared with `for_another_thread`
        self._used = self._reserved = 0
        self._writes: deque[_Write] = deque()
        self._ahead: dict[int, _DiskWindow] = {}  # by the offset of the shard

    def for_another_thread(self, copy_engine: CopyEngine) -> "DiskStore":
        """Return a store on the same file, whose transfers do not hold up this one's."""
        other = copy(self)
        if isinstance(self._file, SwapFile):
            with suppress(OSError):  # with no room for another queue, sharing one is only slower
                other._file = self._file.with_own_queue()
        other.copy_engine, other._writes, other._ahead = copy_engine, deque(), {}
        return other

    def pending_writes(self, start: int = 0, stop: float = math.inf) -> PendingWrites:
        writes = (write for write in self._writes if write.start < stop and start < write.stop)
        return PendingWrites(self, [write.transfer.request for write in writes if write.transfer])

    def free_bytes(self) -> int | None:
        """Return the free space of the disk, or None if that is not known."""
        return self._file.free_bytes()

    def reserve(self, nbytes: int) -> None:
        """Reserve disk space for shards that are still to be allocated, or raise an OSError."""
        if (missing := self._used + nbytes - self._reserved) > 0:
            self._file.reserve(self._reserved, missing)
            self._reserved += missing

    def extent(self, content: Content, numel: int, dtype: torch.dtype) -> Extent:
        extent, nbytes = (
            DiskExtent(self, content, self._used, numel, dtype),
            numel * dtype.itemsize,
        )
        self.count(extent, content, nbytes)
        self._attempt(self.reserve, size := whole_blocks(nbytes))
        self._used += size
        weakref.finalize(extent, self._file.discard, extent.offset, size).atexit = False
        return extent

    def settle(self) -> None:
        """Finish all writes, and forget what was read ahead."""
        self.forget_prefetches()
        while self._writes:
            self._finish_oldest_write()

    def prefetch(self, extent: "DiskExtent") -> None:
        if extent.offset not in self._ahead:
            self._ahead[extent.offset] = _DiskWindow(extent, WHOLE, read=True)
        self._ahead[extent.offset].stop_expecting()

    def expect(self, extent: Extent) -> None:
        """See Note [Forwarding]."""
        assert isinstance(extent, DiskExtent)
        if extent.offset not in self._ahead:
            self._ahead[extent.offset] = _ForwardedWindow(extent)

    def divert(self, extent: Extent, other: Extent) -> None:
        assert isinstance(extent, DiskExtent) and isinstance(other, DiskExtent)
        extent.diversion = other

    def forget_prefetch(self, extent: "DiskExtent") -> None:
        """Drop what was read ahead of an extent that is about to be written."""
        if (stale := self._ahead.pop(extent.offset, None)) is not None:
            stale.close(changed=False)

    def forget_prefetches(self) -> None:
        while self._ahead:
            self._ahead.popitem()[1].close(changed=False)

    def free_buffers(self) -> None:
        """Free the idle buffers that the store has apart from the engine's pools."""

    def close(self) -> None:
        self.settle()
        self._file.close()

    def _start_read(self, start: int, buffer: Tensor, name: str) -> _Transfer | None:
        self._finish_writes(start, start + buffer.nbytes)
        self._stats.disk_read_bytes += buffer.nbytes
        return self._start("read", name, start, buffer)

    def _start_write(self, start: int, buffer: Tensor, name: str, give: bool) -> None:
        """Start to write a staging buffer. With `give`, it then goes back to its pool."""
        stop, writes = start + buffer.nbytes, self._writes
        self._finish_writes(start, stop)
        while writes and sum(write.stop - write.start for write in writes) > self._write_behind:
            self._finish_oldest_write()
        self._stats.disk_written_bytes += buffer.nbytes
        transfer = self._start("write", name, start, buffer)
        writes.append(_Write(start, stop, transfer, buffer if give else None))

    def _start(self, kind: str, name: str, start: int, buffer: Tensor) -> _Transfer | None:
        if self._errors:
            return None
        flight = self.copy_engine.flights(kind, name, buffer.nbytes)
        move: Any = self._file.read if kind == "read" else self._file.write
        return _Transfer(flight.recorded(move)(start, buffer), flight)

    def _finish_writes(self, start: int, stop: int) -> None:
        """Wait for the writes that overlap a range, since the disk may reorder transfers."""
        writes = self._writes
        while any(write.start < stop and start < write.stop for write in writes):
            self._finish_oldest_write()
        while writes and (writes[0].transfer is None or writes[0].transfer.request.done()):
            self._finish_oldest_write()

    def _finish_oldest_write(self) -> None:
        if (transfer := self._writes[0].transfer) is not None:
            self._attempt(transfer.wait)
        if (buffer := self._writes.popleft().buffer) is not None:
            self.copy_engine.staging.give(buffer)

    def _attempt(self, operation: Callable[..., None], *args: object) -> None:
        """Run an operation, and report its error instead of raising: see Note [Failures]."""
        try:
            operation(*args)
        except OSError as error:
            self._errors.append(error.with_traceback(None))
            self._report(error, self.bytes[Content.WEIGHTS] > 0)


class DiskExtent:
    def __init__(
        self, store: DiskStore, content: Content, offset: int, numel: int, dtype: torch.dtype
    ) -> None:
        self.store, self.offset, self.numel, self.dtype = store, offset, numel, dtype
        self.name = content.name.lower().replace("_", " ")
        self._lender: tuple[DiskExtent, PendingWrites] | None = None
        """If this is borrowed, the extent that owns the space, and its thread's writes to it."""
        self.diversion: DiskExtent | None = None
        """Where the changes to its windows go, if not here."""
        self.expecting: _ForwardedWindow | None = None

    def open(self, span: slice, read: bool) -> Window:
        if self._lender is not None:
            self._lender[1].wait()
        if span is WHOLE and self.offset in self.store._ahead:
            (window := self.store._ahead.pop(self.offset)).stop_expecting()
            return window
        return _DiskWindow(self, span, read)

    def prefetch(self) -> None:
        self.store.prefetch(self)

    def expected_by(self) -> "_ForwardedWindow | None":
        """If this is borrowed, return the lender's window that awaits the worker's writes."""
        return None if self._lender is None else self._lender[0].expecting

    def blocks(self, span: slice) -> Blocks:
        first, last, _ = span.indices(self.numel)
        start, stop = first * self.dtype.itemsize, last * self.dtype.itemsize
        head, tail = start % ALIGNMENT, -stop % ALIGNMENT
        inside, is_shared = slice(head, head + stop - start), head or (tail and last < self.numel)
        return Blocks(self.offset + start - head, inside.stop + tail, inside, bool(is_shared))

    def lend(self, lane: Lane) -> Extent:
        borrowed, stop = copy(self), self.offset + self.numel * self.dtype.itemsize
        borrowed.store, borrowed.expecting = lane.disk(self.store), None
        borrowed._lender = self, self.store.pending_writes(self.offset, stop)
        return borrowed

    def is_aliased(self) -> bool:
        return False


class _DiskWindow(Window):
    """A staging buffer that holds the whole blocks around a span. `tensor` is the span's part."""

    is_copy = True

    def __init__(self, extent: DiskExtent, span: slice, read: bool) -> None:
        self._store, self._extent, self._target = extent.store, extent, extent.diversion or extent
        blocks = extent.blocks(span)
        self._start = start = blocks.offset - extent.offset
        self._forwarded = None if blocks.is_shared else self._target.expected_by()
        if self._forwarded is None:
            self._buffer = self._store.copy_engine.staging.take(blocks.nbytes, torch.uint8)
        else:  # safe even if that window is closed first: see Note [Letting go]
            self._buffer = self._forwarded._buffer[start : start + blocks.nbytes]
        super().__init__(self._buffer[blocks.span].view(extent.dtype))
        self._copied: Event = None
        self._request: _Transfer | None = None
        if read or blocks.is_shared:
            self._start_read()

    def wait(self) -> Tensor:
        if self._request is not None:
            self._store._attempt(self._request.wait)
            self._request = None
        if self._store._errors and self._copied is None:
            self._buffer.zero_()
        return self.tensor

    def busy_until(self, event: Event) -> None:
        self._copied = event

    def stop_expecting(self) -> None:
        """Note that no worker is writing the extent any more."""

    def close(self, changed: bool) -> None:
        store, target, owns_buffer = self._store, self._target, self._forwarded is None
        if not changed:
            self.wait()
            if owns_buffer:
                store.copy_engine.staging.give(self._buffer, busy_until=self._copied)
            return
        store.copy_engine.device.synchronize(self._copied)  # the disk knows nothing of streams
        store.forget_prefetch(target)
        store._start_write(target.offset + self._start, self._buffer, target.name, owns_buffer)
        if self._forwarded is not None:
            self._forwarded.filled[self._start] = len(self._buffer)

    def _start_read(self) -> None:
        offset, name = self._extent.offset + self._start, self._extent.name
        self._request = self._store._start_read(offset, self._buffer, name)


class _ForwardedWindow(_DiskWindow):
    """A window on a whole extent that a worker fills: see Note [Forwarding]."""

    def __init__(self, extent: DiskExtent) -> None:
        super().__init__(extent, WHOLE, read=False)
        self.filled: dict[int, int] = {}
        """The length of each run of bytes that the worker has written, by its start."""
        extent.expecting = self

    def stop_expecting(self) -> None:
        if self._extent.expecting is self:
            self._extent.expecting = None
            if sum(self.filled.values()) == len(self._buffer):
                self._store._stats.forwarded_bytes += len(self._buffer)
            else:
                self._start_read()

    def close(self, changed: bool) -> None:
        self._extent.expecting = None
        super().close(changed)
