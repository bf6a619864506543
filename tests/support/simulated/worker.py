"""A stand-in for the worker thread, which runs as late as it can, and has a clock of its own."""

from contextlib import contextmanager

from simulated.streams import Agent, Event
from zeroimpl.device.worker import Worker


class SimulatedWorker(Worker):
    """It runs inside the training thread's calls, when modelled time or a wait makes it due.

    It never serves a peer by itself, so no rank may use the weights alone right after a step.
    """

    def __init__(self, streams, advance, when_idle):
        super().__init__(advance, when_idle)
        self._streams, self.agent = streams, Agent("the worker")
        streams.workers.add(self)

    @contextmanager
    def changing(self):
        while self.agent.time < self._streams.host.time and self._take_turn():
            pass
        yield
        self.agent.follow(self._streams.host)

    def finish(self, task):
        host = self._streams.host
        task.done, task.end = True, Event(self._streams, dict(host.clock), host.time)

    def wait(self, task):
        while not task.done:
            assert self._take_turn() or task.done, "The worker is idle, and a task is not done."
        self._streams.host.follow(task.end)

    def wait_until_idle(self):
        while self._take_turn():
            pass
        self._streams.host.follow(self.agent)

    def _take_turn(self):
        with self._streams.on_thread(self.agent):
            return self._advance()
