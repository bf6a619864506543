"""Record what a rank does when, for a trace and for `torch.profiler`.

There are two kinds of event. Spans nest, and say what the rank is busy with. A `Flight` is a
transfer that overlaps with them, and has two short spans of its own, for its launch and its wait:

    spans    |-- forward h.0 --|-- forward h.1 ----|
    flight   |-- gather h.1 -------|
             ^ launch          |---| wait

These calls are on the hot path. Unless a trace or the profiler is recording, they format and keep
nothing, and only add up the seconds of waiting.

Spans and those seconds are the training thread's. The worker that updates offloaded state has spans
and flights of its own kinds, and makes no others while it is `in_background`.
"""

import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Protocol, TypeVar

from zeroimpl.torch_private import after_backward, is_profiling, profiler_range


class Clock(Protocol):
    """A device's clock. On a GPU a stamp is an event in the current stream, to be read later."""

    def stamp(self) -> Any: ...

    def has_passed(self, stamp: Any) -> bool: ...

    def seconds_between(self, start: Any, end: Any) -> float: ...


T = TypeVar("T")
Levels = dict[str, dict[str, int]]
"""One sample of memory: the bytes by counter ("memory" or "offloaded"), and then by series."""
Waited = defaultdict[str, float]
"""Seconds of waiting, by cause."""


class _ThisThread(threading.local):
    is_background = False


this_thread = _ThisThread()


@contextmanager
def in_background() -> Iterator[None]:
    """Mark this thread as a worker, whose waits in the training thread's code hold up nothing."""
    this_thread.is_background = True
    try:
        yield
    finally:
        this_thread.is_background = False


@dataclass
class Event:
    kind: str
    name: str
    details: dict[str, Any]
    start: Any
    end: Any = None


@dataclass
class Recording:
    """The events and memory samples of a running trace. `Tracer` reads their stamps at the end."""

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
    """A span that records nothing. Any span begins when it is made, and may be ended twice."""

    def end(self) -> None:
        pass

    def end_with_backward(self) -> None:
        """End this span when the running backward ends, unless it has ended before."""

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
        after_backward(_EndSpanCallback(self))


class _BackgroundSpan(Span):
    def __init__(self, recording: Recording, event: Event) -> None:
        self._recording, self._event = recording, event

    def end(self) -> None:
        self._recording.end(self._event)


class _EndSpanCallback:
    """An autograd callback that ends a span when it is called, or else when it is dropped.

    If backward raises, autograd drops its callbacks without calling them. The span must still end,
    because a profiler range that outlives the profiler corrupts memory.
    """

    def __init__(self, span: Span) -> None:
        self._span = span

    def __call__(self) -> None:
        self._span.end()

    __del__ = __call__


class Timeline:
    """Makes the spans of one set of ranks. Their `ControlGroup` owns it, for all their engines.

    The hooks, the passes and the step call it. `recording` is set by a `Tracer` while a trace runs,
    and is None otherwise.
    """

    def __init__(self) -> None:
        self.recording: Recording | None = None
        self._backward = UNWATCHED

    @property
    def is_watched(self) -> bool:
        return self.recording is not None or is_profiling()

    def span(self, kind: str, name: str) -> Span:
        return _RecordedSpan(self.recording, kind, name, "") if self.is_watched else UNWATCHED

    def background(self, name: str, details: dict[str, Any]) -> Span:
        """Return a span of the worker's, in which it updates a tile of the unit `name`.

        The trace shows `details` as they are at its end, so the caller may add to them later.
        """
        if (recording := self.recording) is None:
            return UNWATCHED
        event = recording.begin("overlapped", name)
        event.details = details
        return _BackgroundSpan(recording, event)

    def backward_reaches(self, name: str | None) -> None:
        """End the last module's backward span and begin this one's. None only ends the last."""
        self._backward.end()
        self._backward = UNWATCHED if name is None else self.span("backward", name)
        self._backward.end_with_backward()

    def call(self, kind: str, name: str, cause: str, function: Callable[..., T], *args: Any) -> T:
        """Call `function` inside a span."""
        if (self.recording is None and not is_profiling()) or this_thread.is_background:
            return function(*args)
        with _RecordedSpan(self.recording, kind, name, cause):
            return function(*args)

    def wait(self, cause: str, name: str, waited: Waited, finish: Callable[[], T]) -> T:
        """Call `finish`, which blocks, inside a `wait` span, and add its seconds to `waited`."""
        if this_thread.is_background:
            return finish()
        began = time.perf_counter()
        result = self.call("wait", name, cause, finish)
        waited[cause] += time.perf_counter() - began
        return result


class Flight:
    """The record of one transfer, from its launch to the end of the wait for it.

    Whoever starts a collective, a copy or disk I/O makes one, launches through `recorded`, and
    waits through `wait`. The transfer itself may have finished before the wait.
    """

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


class BackgroundFlight(Flight):
    """A worker's transfer. Launching it and waiting for it do not hold up the training thread."""

    def __init__(self, timeline: Timeline, kind: str, name: str, nbytes: int) -> None:
        super().__init__(timeline, defaultdict(float), kind, name, nbytes)
        if self._recording is not None:
            self._event.details |= {"overlapped": True, "waited": 0.0}

    def recorded(self, start: Callable[..., T]) -> Callable[..., T]:
        return start

    def wait(self, finish: Callable[[], T]) -> T:
        began = time.perf_counter()
        result = finish()
        if self._recording is not None:
            self._event.details["waited"] = round((time.perf_counter() - began) * 1e6, 3)
            self._recording.end(self._event)
        return result


Flights = Callable[[str, str, int], Flight]
"""Makes a `Flight` of one engine from its kind, name and bytes."""
