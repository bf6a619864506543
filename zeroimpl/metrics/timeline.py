"""What a rank does when. It is shown to a trace and to `torch.profiler`, while either is looking.

    span     |-- forward h.0 --|-- forward h.1 ----|      what the rank is busy with
    flight   |-- gather h.1 -------|                      what runs beside it
             ^ launch          |---| wait

Otherwise nothing is formatted or kept, and only the seconds of waiting are added up.

Timing a device's work without waiting for it.

The host runs ahead of a GPU, so its own clock says little. A span is therefore two stamps in the
device's stream, and its length is read later, once the device has passed both.
"""

import time
from collections import defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Protocol, TypeVar

from zeroimpl.torch_private import after_backward, is_profiling, profiler_range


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


T = TypeVar("T")
Levels = dict[str, dict[str, int]]
Waited = defaultdict[str, float]


@dataclass
class Event:
    kind: str
    name: str
    details: dict[str, Any]
    start: Any
    end: Any = None


@dataclass
class Recording:
    """Events and levels of memory, with stamps of the device's clock that are read at the end."""

    clock: Clock
    levels: Callable[[], Levels]
    events: list[Event] = field(default_factory=list)
    samples: list[tuple[Any, Levels]] = field(default_factory=list)

    def begin(self, kind: str, name: str, **details: Any) -> Event:
        self.events.append(event := Event(kind, name, details, self.clock.stamp()))
        return event

    def end(self, event: Event) -> None:
        event.end = self.clock.stamp()
        if event.kind in ("phase", "forward", "backward", "update", "launch"):
            self.sample()

    def sample(self) -> None:
        self.samples.append((self.clock.stamp(), self.levels()))


class Span:
    """One that nobody is looking at. A span has begun when it is made, and may be ended twice."""

    def end(self) -> None:
        pass

    def end_with_backward(self) -> None:
        """End when the running backward does, at the latest."""

    def __enter__(self) -> None:
        pass

    def __exit__(self, *error: object) -> None:
        self.end()


UNWATCHED = Span()


class _RecordedSpan(Span):
    def __init__(self, recording: Recording | None, kind: str, name: str, cause: str) -> None:
        self._recording, self._range = recording, None
        if recording is not None:
            self._event = recording.begin(kind, name, **({"cause": cause} if cause else {}))
        if is_profiling():
            words = (name,) if kind == "phase" else (kind, cause, name)
            self._range = profiler_range(f"zeroimpl:{' '.join(filter(None, words))}")
            self._range.__enter__()

    def end(self) -> None:
        recording, range_, self._recording, self._range = self._recording, self._range, None, None
        if range_ is not None:
            range_.__exit__(None, None, None)
        if recording is not None:
            recording.end(self._event)

    def end_with_backward(self) -> None:
        after_backward(_Ending(self))


class _Ending:
    """After an error autograd only drops its callbacks. No range may outlive the profiler."""

    def __init__(self, span: Span) -> None:
        self._span = span

    def __call__(self) -> None:
        self._span.end()

    __del__ = __call__


class Timeline:
    """One for each set of ranks, shared by all its engines."""

    def __init__(self) -> None:
        self.recording: Recording | None = None
        self._backward = UNWATCHED

    @property
    def is_watched(self) -> bool:
        return self.recording is not None or is_profiling()

    def span(self, kind: str, name: str) -> Span:
        return _RecordedSpan(self.recording, kind, name, "") if self.is_watched else UNWATCHED

    def backward_reaches(self, name: str | None) -> None:
        """A module's backward lasts until the next one's begins. None is the end of the pass."""
        self._backward.end()
        self._backward = UNWATCHED if name is None else self.span("backward", name)
        self._backward.end_with_backward()

    def call(self, kind: str, name: str, cause: str, function: Callable[..., T], *args: Any) -> T:
        if self.recording is None and not is_profiling():
            return function(*args)
        with _RecordedSpan(self.recording, kind, name, cause):
            return function(*args)

    def wait(self, cause: str, name: str, waited: Waited, finish: Callable[[], T]) -> T:
        began = time.perf_counter()
        result = self.call("wait", name, cause, finish)
        waited[cause] += time.perf_counter() - began
        return result


class Flight:
    """A transfer, from its launch to the end of the wait for it. It may have ended sooner."""

    def __init__(self, timeline: Timeline, waited: Waited, kind: str, name: str, nbytes: int):
        self._timeline, self._waited, self._kind, self._name = timeline, waited, kind, name
        self._recording = recording = timeline.recording
        if recording is not None:
            self._event = recording.begin(kind, name, bytes=nbytes)

    def recorded(self, start: Callable[..., T]) -> Callable[..., T]:
        """Return the function that launches the transfer, in a span if anything is recording."""
        if not self._timeline.is_watched:
            return start
        return partial(self._timeline.call, "launch", self._name, self._kind, start)

    def wait(self, finish: Callable[[], T]) -> T:
        result = self._timeline.wait(self._kind, self._name, self._waited, finish)
        if self._recording is not None:
            self._recording.end(self._event)
        return result


Flights = Callable[[str, str, int], Flight]
"""Makes one engine's flights, from their kind, name and bytes."""
