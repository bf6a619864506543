"""Windows: a range of a shard, opened for use on the device or on the host.

Note [Windows]
    No code above this package knows where a shard is stored. It opens a window, says on which side
    it wants to work, and gets a tensor:

        the shard is     window on the device         window on the host
        on the device    a view                       a copy in a staging buffer
        on the host      a copy in a device buffer    a view
        on disk          read, then copied            read into a staging buffer

    Opening a window starts the transfer and returns at once. `wait` returns the tensor, and `close`
    starts to write any changes back. On a CPU rank the device is the host, so only the disk needs
    a copy. With GPUDirect Storage, the disk is read into a device buffer: see `gds.py`.
"""

from collections import deque
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Protocol

from torch import Tensor

from zeroimpl.device.device import Device, Event
from zeroimpl.metrics.timeline import Flight, Flights
from zeroimpl.storage.pool import BufferPool, StagingPool

if TYPE_CHECKING:
    from zeroimpl.storage.lane import Lane

WHOLE = slice(None)

_MAX_WRITING_BACK = 2
"""How many closed windows may be copying their changes back before the oldest is joined."""


class Window:
    """A window that is a plain view of the shard. Subclasses implement those that are copies."""

    is_copy = False

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor
        """If the window is a copy, its contents are valid only after `wait`."""

    def wait(self) -> Tensor:
        return self.tensor

    def close(self, changed: bool) -> None:
        """End the use of the tensor, and write it back if `changed`, which requires a `wait`."""

    def when_closed(self, callback: Callable[[], None]) -> None:
        """After `close`, call `callback` once the store can order other uses after the changes."""
        callback()

    def busy_until(self, event: Event) -> None:
        """Record the end of an asynchronous copy to or from the tensor, if that is host memory."""

    def await_copies(self) -> None:
        """Make the host wait for those copies, also of earlier windows on the same memory."""


class Extent(Protocol):
    """The space that a store has allocated for a shard. It is freed with this object."""

    def open(self, span: slice, read: bool) -> Window: ...

    def prefetch(self) -> None: ...

    def lend(self, lane: "Lane") -> "Extent":
        """Return the same space for another thread: see Note [Lending]."""

    def is_aliased(self) -> bool:
        """Tell whether a tensor outside the store points into this space."""


class WriteBack(Protocol):
    """A closed window whose changes have not reached its extent yet."""

    @property
    def extent(self) -> Extent: ...

    def finish(self) -> None: ...


class CopyEngine:
    """Holds what one engine needs for copies between the device and the host: a pool on each side.

    It also owns the closed windows whose changes are still being copied back, until it joins them.
    """

    def __init__(
        self, device: Device, pool: BufferPool, staging: StagingPool, flights: Flights
    ) -> None:
        self.device, self.pool, self.staging, self.flights = device, pool, staging, flights
        self.inbound, self.outbound = device.inbound, device.outbound
        self.copied_bytes = 0
        """The bytes that windows and gathers have copied between the two sides, both ways."""
        self._writing_back: deque[WriteBack] = deque()
        self.vacated: list[Extent] = []
        """Host memory of shards that have moved. A copy may still read it, so it is freed later."""

    def finish_later(self, copy: WriteBack) -> None:
        self._writing_back.append(copy)
        if len(self._writing_back) > _MAX_WRITING_BACK:
            self._writing_back.popleft().finish()

    def settle(self, extent: Extent | None = None) -> None:
        """Join the copies that write back to one extent, or by default to any."""
        while self._writing_back and any(extent in (None, c.extent) for c in self._writing_back):
            self._writing_back.popleft().finish()


class StagedCopy(Window):
    """A window on the other side from its store: on the host for device memory, or the reverse.

    It wraps the store's own window, `inner`, and copies to and from that on a side stream:

        start_reading -> wait -> close, which starts the copy back if it has changed -> finish
    """

    is_copy = True

    def __init__(
        self, copy_engine: CopyEngine, extent: Extent, inner: Window, tensor: Tensor, to_host: bool
    ) -> None:
        """`tensor` is from the pool of the window's side, and `finish` gives it back."""
        super().__init__(tensor)
        self._copy_engine, self.extent = copy_engine, extent
        self._inner, self._to_host = inner, to_host
        self._unread = self._changed = False
        self._copied: Event = None
        self._flight: Flight | None = None
        self._when_finished: Callable[[], None] | None = None

    def start_reading(self) -> None:
        self._unread = True
        if not self._inner.is_copy:  # a disk must be read first, so then `wait` starts the copy
            self._fetch()

    def wait(self) -> Tensor:
        self._fetch()
        device = self._copy_engine.device
        self._await_copy(device.synchronize if self._to_host else device.join)
        return self.tensor

    def close(self, changed: bool) -> None:
        self._changed = changed
        if changed:
            self._copy(self._inner.wait(), self.tensor, to_host=not self._to_host)
            self._copy_engine.finish_later(self)
        else:
            self.finish()

    def when_closed(self, callback: Callable[[], None]) -> None:
        if self._inner.is_copy:  # the disk's write starts only in `finish`
            self._when_finished = callback
        else:
            callback()

    def finish(self) -> None:
        self._await_copy(self._copy_engine.device.join)
        self._inner.close(self._changed)
        if self._to_host:
            self._copy_engine.staging.give(self.tensor, busy_until=self._copied)
        else:
            self._copy_engine.pool.give(self.tensor)
        if self._when_finished is not None:
            self._when_finished()

    def _await_copy(self, wait: Callable[[Event], None]) -> None:
        flight, self._flight = self._flight, None
        if flight is None:
            wait(self._copied)
        else:
            flight.wait(partial(wait, self._copied))

    def _fetch(self) -> None:
        if self._unread:
            self._unread = False
            self._copy(self.tensor, self._inner.wait(), self._to_host)

    def _copy(self, target: Tensor, source: Tensor, to_host: bool) -> None:
        device = self._copy_engine.device
        stream = self._copy_engine.outbound if to_host else self._copy_engine.inbound
        name = "to the host" if to_host else "to the device"
        self._copy_engine.copied_bytes += source.nbytes
        self._flight = self._copy_engine.flights("copy", name, source.nbytes)
        self._copied = self._flight.recorded(device.start_copy)(target, source, stream)
        self._inner.busy_until(self._copied)
