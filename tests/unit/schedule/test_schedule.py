"""What the schedule learns, what that costs in votes, and how it reports a mismatch."""

import pytest
from threaded_schedule import BACKWARD, FORWARD, simulate

from zeroimpl.schedule.order import CollectiveOrder
from zeroimpl.schedule.schedule import IDLE, OutOfStepError, PassKind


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
