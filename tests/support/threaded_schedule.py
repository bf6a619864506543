"""The real schedule on ranks that are threads, with collectives that only log their order."""

import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from itertools import groupby

from zeroimpl.schedule.order import Collective, Op
from zeroimpl.schedule.schedule import CollectiveSchedule

UNITS = 8
FORWARD = [Collective(Op.GATHER, unit) for unit in range(UNITS)]
BACKWARD = [
    Collective(op, unit) for unit in reversed(range(UNITS)) for op in (Op.GATHER, Op.REDUCE)
]


class Network:
    """Votes and collectives both block until every rank has come, as real ones do."""

    def __init__(self, size):
        self.size, self.logs = size, [[] for _ in range(size)]
        self._rounds, self._changed = {}, threading.Condition()

    def post(self, name, rank, message):
        with self._changed:
            posted = self._rounds.setdefault(name, {})
            posted[rank] = message
            if len(posted) == self.size:
                self._changed.notify_all()

    def collect(self, name):
        with self._changed:
            posted = self._rounds[name]
            assert self._changed.wait_for(lambda: len(posted) == self.size, 60), "deadlock"
            return [posted[rank] for rank in range(self.size)]


class Rank:
    def __init__(self, network, rank, depth):
        self.network, self.rank, self.depth = network, rank, depth
        self.log, self.reserved, self.delivered = network.logs[rank], Counter(), {}
        self.gone, self.gathered = set(), ()
        self.schedule = CollectiveSchedule(self.exchange, self)

    def exchange(self, message):
        self.network.post(("vote", self.schedule.votes), self.rank, message)
        said = self.network.collect(("vote", self.schedule.votes))
        return [(message, len(list(run))) for message, run in groupby(said)]

    def launcher(self, entry):
        return self.launch

    def launch(self, entry, wanted):
        if not wanted and self.log:  # scratch is bounded, so serving waits for earlier work
            self.network.collect(len(self.log) - 1)
        self.network.post(len(self.log), self.rank, entry)
        if wanted:
            self.delivered[entry] = len(self.log)
        self.log.append(entry)
        return False

    def reserve(self, entry, reserved):
        self.reserved[entry] += 1 if reserved else -1
        assert self.reserved[entry] >= 0

    def knows(self, entry):
        return entry.unit not in self.gone

    def may_prefetch(self, current, ahead):
        return len(ahead) <= self.depth

    def run(self, kind, key, needs, gathered=()):
        self.delivered.clear()
        self.schedule.open(kind, key, gathered)
        for entry in needs:
            in_memory = entry.op is Op.GATHER and entry.unit in gathered
            held, before = self.reserved[entry] > 0, len(self.log)
            self.schedule.need(entry, in_memory or held)
            if not in_memory:
                assert held or self.delivered[entry] >= before
                assert set(self.network.collect(self.delivered[entry])) == {entry}
            ahead = [e for e in self.reserved.elements() if e.unit not in gathered]
            assert len(ahead) <= self.depth
        self.schedule.close()
        assert not +self.reserved


def simulate(size, program, depth=1):
    network = Network(size)
    with ThreadPoolExecutor(size) as pool:
        results = list(pool.map(lambda rank: program(Rank(network, rank, depth)), range(size)))
    assert all(log == network.logs[0] for log in network.logs)
    return results
