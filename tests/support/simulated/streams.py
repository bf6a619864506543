"""Streams and events, with vector clocks to say what is ordered and a model of what takes time."""

import weakref
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple


@dataclass(eq=False)
class Agent:
    """Something that does one thing after another: a stream, the host, or a request to a disk."""

    name: str
    clock: dict = field(default_factory=dict)
    """For each stream, how much of its work is known to come before this agent's next."""
    time: float = 0.0
    busy: float = 0.0

    def follow(self, other):
        for stream, tick in other.clock.items():
            if tick > self.clock.get(stream, 0):
                self.clock[stream] = tick
        self.time = max(self.time, other.time)

    def work(self, seconds):
        self.clock[self] = self.clock.get(self, 0) + 1
        self.time += seconds
        self.busy += seconds


class Event(NamedTuple):
    streams: "Streams"
    clock: dict
    time: float

    def query(self):
        if self.streams.host is not self.streams.training_thread:
            return self.time <= self.streams.host.time
        return self.streams.could_finish(self.clock)

    def synchronize(self):
        self.streams.host_waits += 1
        self.streams.host.follow(self)
        self.streams.finish(self.clock)


class Stream(Agent):
    def __init__(self, streams, name):
        super().__init__(name)
        self._streams = streams

    def record_event(self):
        self.follow(self._streams.host)
        return Event(self._streams, dict(self.clock), self.time)

    def wait_event(self, event):
        self.follow(event)
        if self is self._streams.compute:
            self._streams.finish(event.clock)

    def wait_stream(self, other):
        self.wait_event(other.record_event())


class Streams:
    """The compute stream runs its work at once. The others put it off until it is waited for."""

    def __init__(self):
        self.host, self.all, self.host_waits = Agent("the host"), [], 0
        self.training_thread, self.workers = self.host, weakref.WeakSet()
        self.current = self.compute = self.new("the compute stream")
        self._deferred, self._running = [], []

    def new(self, name):
        self.all.append(Stream(self, name))
        return self.all[-1]

    @contextmanager
    def using(self, stream):
        before, self.current = self.current, stream
        try:
            yield
        finally:
            self.current = before

    @contextmanager
    def on_thread(self, agent):
        """Make another thread the host. Its waits are not counted."""
        before, self.host = (self.host, self.host_waits), agent
        try:
            yield
        finally:
            self.host, self.host_waits = before

    def defer(self, stream, action, is_ready=lambda: True):
        self._deferred.append((stream, stream.clock[stream], action, is_ready))

    def could_finish(self, clock):
        """Whether all that comes before a clock has what it needs from the other ranks."""
        jobs = [*self._deferred, *(job for due in list(self._running) for job in due)]
        return all(job[3]() for job in jobs if job[1] <= clock.get(job[0], 0))

    def finish(self, clock):
        """Carry out all that comes before a clock, in the order in which it was queued."""
        due = [job for job in self._deferred if job[1] <= clock.get(job[0], 0)]
        self._deferred = [job for job in self._deferred if job[1] > clock.get(job[0], 0)]
        self._running.append(due)
        try:
            for _, _, action, _ in due:
                action()
        finally:
            self._running.pop()

    def synchronize(self):
        for stream in self.all:
            stream.record_event().synchronize()
