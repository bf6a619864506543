"""Windows: a run of a shard, opened for use on the device or on the host.

Note [Windows]
    Nothing above this room knows where a shard lies. It opens a window, says on which side it
    wants to work, and gets a tensor:

        the shard lies   window on the device         window on the host
        on the device    a view                       a copy in a staging buffer
        on the host      a copy in a device buffer    a view
        on disk          read, then copied            read into a staging buffer

    Opening starts the transfer and returns, `wait` gives the tensor, and `close` starts the way
    back. On a CPU the device is the host, so only the disk needs a copy.
"""

from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Protocol

from torch import Tensor

from zeroimpl.device.device import Device, Event
from zeroimpl.metrics.timeline import Flight, Flights
from zeroimpl.storage.pool import BufferPool, StagingPool

WHOLE = slice(None)

MOST_LEAVING = 2
"""So many closed windows may be on their way back before the oldest is joined."""


class Window:
    """A view. Subclasses stand for copies."""

    is_copy = False

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor
        """Unless it is a view, `wait` for it."""

    def wait(self) -> Tensor:
        return self.tensor

    def close(self, changed: bool) -> None:
        """End the use of the tensor. Only a window that has been waited for can be `changed`."""

    def busy_until(self, event: Event) -> None:
        """Take note of a copy that reads or writes the tensor. Only host memory needs to."""

    def await_copies(self) -> None:
        """Make the host wait for those copies, also of earlier windows on the same memory."""


class Extent(Protocol):
    """The space that a store has given to a shard. It goes back when this object dies."""

    def open(self, span: slice, read: bool) -> Window: ...

    def prefetch(self) -> None: ...


class CopyEngine:
    """What it takes to copy between the device and the host: a pool on each side."""

    def __init__(
        self, device: Device, pool: BufferPool, staging: StagingPool, flights: Flights
    ) -> None:
        self.device, self.pool, self.staging, self.flights = device, pool, staging, flights
        self._leaving: deque[StagedCopy] = deque()
        self.vacated: list[Extent] = []
        """Host memory that a copy may still read. To free it now, the host would have to wait."""

    def see_off(self, crossing: "StagedCopy") -> None:
        self._leaving.append(crossing)
        if len(self._leaving) > MOST_LEAVING:
            self._leaving.popleft().finish()

    def settle(self, extent: Extent | None = None) -> None:
        """Join the copies back into one extent, or into all."""
        while self._leaving and any(extent in (None, c.extent) for c in self._leaving):
            self._leaving.popleft().finish()


class StagedCopy(Window):
    """A copy of the store's own window, on the other side."""

    is_copy = True

    def __init__(
        self, copy_engine: CopyEngine, extent: Extent, inner: Window, tensor: Tensor, to_host: bool
    ) -> None:
        """`tensor` is from the pool of the other side."""
        super().__init__(tensor)
        self._copy_engine, self.extent, self._inner, self._to_host = (
            copy_engine,
            extent,
            inner,
            to_host,
        )
        self._unread = self._changed = False
        self._copied: Event = None
        self._flight: Flight | None = None

    def start_reading(self) -> None:
        self._unread = True
        if not self._inner.is_copy:  # or else the disk comes first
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
            self._copy_engine.see_off(self)
        else:
            self.finish()

    def finish(self) -> None:
        self._await_copy(self._copy_engine.device.join)
        self._inner.close(self._changed)
        if self._to_host:
            self._copy_engine.staging.give(self.tensor, busy_until=self._copied)
        else:
            self._copy_engine.pool.give(self.tensor)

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
        stream = device.outbound if to_host else device.inbound
        name = "to the host" if to_host else "to the device"
        self._flight = self._copy_engine.flights("copy", name, source.nbytes)
        self._copied = self._flight.recorded(device.start_copy)(target, source, stream)
        self._inner.busy_until(self._copied)
