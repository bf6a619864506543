"""The pure schedule, on up to 64 simulated ranks that each go their own way."""

import random
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from itertools import groupby

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from zeroimpl.schedule.order import Collective, CollectiveOrder, Op
from zeroimpl.schedule.schedule import IDLE, CollectiveSchedule, OutOfStepError, PassKind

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
        self.gone, self.resident = set(), ()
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

    def run(self, kind, key, needs, resident=()):
        self.delivered.clear()
        self.schedule.open(kind, key, resident)
        for entry in needs:
            in_memory = entry.op is Op.GATHER and entry.unit in resident
            held, before = self.reserved[entry] > 0, len(self.log)
            self.schedule.need(entry, in_memory or held)
            if not in_memory:
                assert held or self.delivered[entry] >= before
                assert set(self.network.collect(self.delivered[entry])) == {entry}
            ahead = [e for e in self.reserved.elements() if e.unit not in resident]
            assert len(ahead) <= self.depth
        self.schedule.close()
        assert not +self.reserved


def simulate(size, program, depth=1):
    network = Network(size)
    with ThreadPoolExecutor(size) as pool:
        results = list(pool.map(lambda rank: program(Rank(network, rank, depth)), range(size)))
    assert all(log == network.logs[0] for log in network.logs)
    return results


def perturb(needs, chaos, rng):
    needs = [entry for entry in needs if rng.random() >= chaos]
    while needs and rng.random() < chaos:
        needs.insert(
            rng.randrange(len(needs)), Collective(rng.choice(list(Op)), rng.randrange(UNITS))
        )
    return needs


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.integers(1, 24), st.integers(0, 4), st.sampled_from([0.02, 0.2, 0.6]), st.integers())
@example(64, 2, 0.2, 0)
def test_all_ranks_launch_the_same_and_get_what_they_need(size, depth, chaos, seed):
    def program(rank):
        rng = random.Random(f"{seed} {rank.rank}")
        for step in range(4):
            passes = [(PassKind.FORWARD, 0, FORWARD), (PassKind.BACKWARD, 0, BACKWARD)]
            if step % 2:
                while rng.random() < chaos / 2:
                    extra = rng.choice(list(PassKind)), rng.choice([None, 0, 1]), FORWARD
                    passes.insert(rng.randrange(len(passes) + 1), extra)
            for kind, key, needs in passes:
                resident = [UNITS - 1] * (step > 1) + [0] * (rng.random() < chaos)
                rank.run(kind, key, perturb(needs, chaos, rng), resident)
            assert rank.schedule.barrier("step", rank.rank) == ("step", list(range(size)))

    simulate(size, program, depth)


def costs(rank, passes):
    """The votes and collectives of each pass."""
    found = []
    for needs in passes:
        votes, launched = rank.schedule.votes, len(rank.log)
        rank.run(PassKind.FORWARD, 0, needs)
        found.append((rank.schedule.votes - votes, len(rank.log) - launched))
    return found


def test_a_learnt_pass_takes_two_votes_even_where_ranks_skip_different_entries():
    def program(rank):
        return costs(rank, [FORWARD] + [FORWARD[(rank.rank + n) % 3 :: 3] for n in range(3)])

    assert simulate(3, program) == [[(10, 8), (2, 8), (2, 8), (2, 8)]] * 3


def test_an_entry_used_every_other_pass_stays_and_an_unused_one_goes():
    (found,) = simulate(
        1, lambda rank: costs(rank, [FORWARD, FORWARD[:4]] * 10 + [FORWARD[:4]] * 17)
    )
    assert set(found[1:20]) == {(2, 8)}
    assert found[-1] == (2, 4)


def test_an_order_that_names_a_unit_that_is_gone_is_dropped():
    def program(rank):
        costs(rank, [FORWARD])
        rank.gone = {7} if rank.rank else set()
        return costs(rank, [FORWARD[:7]] * 2)

    assert simulate(2, program) == [[(9, 7), (2, 7)]] * 2


def test_prefetch_moves_a_gather_before_the_reduction_ahead_of_it():
    order = CollectiveOrder(lambda current, ahead: len(ahead) <= 1)
    order.learn(0, [BACKWARD[-6:]])
    launched = [order.entries[index] for index in order.launches]
    assert [f"{op.name[0]}{unit}" for op, unit in launched] == ["G2", "G1", "R2", "G0", "R1", "R0"]


def test_a_mismatch_is_an_error_on_every_rank():
    def program(rank):
        rank.schedule._digest = rank.rank
        with pytest.raises(OutOfStepError, match="different collectives"):
            rank.schedule.barrier("step")
        rank.schedule._digest = 0
        with pytest.raises(OutOfStepError, match="rank 0 is in step; rank 1 is in save"):
            rank.schedule.barrier(["step", "save"][rank.rank])
        return rank.schedule.barrier(["step", IDLE][rank.rank], idle_may_join=not rank.rank)

    assert simulate(2, program) == [("step", [None, None])] * 2
