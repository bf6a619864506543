"""`zeroimpl.testing` reports what goes wrong. The rest of the suite shows that it works."""

import os
import time

import pytest
import torch
import torch.distributed as dist
from models import square_loss, stack
from oracle import Twins, config
from ranks import on_ranks

from zeroimpl.testing import RankError, Ranks, run


def summed(start):
    dist.all_reduce(total := torch.tensor([start + dist.get_rank()]))
    return total, os.getpid()


def troubled(how):
    if dist.get_rank() == 1:
        {"raises": lambda: 1 / 0, "dies": lambda: os._exit(3), "hangs": lambda: time.sleep(99)}[
            how
        ]()


def test_processes_are_kept_until_one_fails():
    with Ranks() as ranks:
        totals, pids = zip(*ranks.run(summed, 3, 10), strict=True)
        assert [total.item() for total in totals] == [33] * 3
        assert tuple(pid for _, pid in ranks.run(summed, 2, 0)) == pids[:2]
        with pytest.raises(RankError, match=r"(?s)rank 1: Traceback.*ZeroDivisionError"):
            ranks.run(troubled, 2, "raises")
        with pytest.raises(RankError, match="rank 1: the process died"):
            ranks.run(troubled, 2, "dies")
        with pytest.raises(RankError, match=r"1\] did not finish"):
            ranks.run(troubled, 2, "hangs", timeout=0.5)
    ((total, pid),) = run(summed, 1, 5)
    assert total.item() == 5
    assert not any(os.path.exists(f"/proc/{dead}") for dead in (*pids, pid))


def test_calls_that_cannot_be_made():
    with pytest.raises(ValueError, match="top of a module"):
        run(lambda: None, 2)
    with pytest.raises(ValueError, match="at least 1"):
        run(summed, 0)


@pytest.mark.parametrize(("fault", "message"), [("scale", "^the gradient of"), ("clip", r"^0\.")])
@on_ranks(2)
def test_twins_notice_a_wrong_gradient_or_update(fault, message):
    twins = Twins(stack(), config(3, torch_autocast={"enabled": True})).train(square_loss)
    if fault == "scale":
        twins.engine._parts.runtime.reducer.share *= 1.01
    twins.plain.clipping = 1e-3
    with pytest.raises(AssertionError, match=message):
        twins.train(square_loss)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@on_ranks(2)
def test_twins_notice_small_steps_that_are_not_taken(precision):
    twins = Twins(stack(), config(3, precision), lambda p: torch.optim.AdamW(p, 1e-5, eps=1e-3))
    twins.train(square_loss, steps=1).engine.optimizer.param_groups[0]["lr"] = 0
    with pytest.raises(AssertionError, match="off by"):
        twins.train(square_loss, steps=1, check_gradients=False)
