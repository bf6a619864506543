"""Timing a device's work without waiting for it.

The host runs ahead of a GPU, so its own clock says little. A span is therefore two stamps in the
device's stream, and its length is read later, once the device has passed both.
"""

from collections import deque
from collections.abc import Callable
from typing import Any, Protocol


class Clock(Protocol):
    def stamp(self) -> Any: ...

    def has_passed(self, stamp: Any) -> bool: ...

    def seconds_between(self, start: Any, end: Any) -> float: ...


class Stopwatch:
    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._unread: deque[tuple[Any, Any, Callable[[float], None]]] = deque()

    def start(self) -> Any:
        return self._clock.stamp()

    def stop(self, start: Any, record: Callable[[float], None]) -> None:
        """End a span. `record` gets its seconds now or later, in the order of these calls."""
        self._unread.append((start, self._clock.stamp(), record))
        while self._unread and self._clock.has_passed(self._unread[0][1]):
            self._read_oldest()

    def read_all(self) -> None:
        """Wait for the device to pass all spans. Not for use inside a pass."""
        while self._unread:
            self._read_oldest()

    def _read_oldest(self) -> None:
        start, end, record = self._unread.popleft()
        record(self._clock.seconds_between(start, end))
