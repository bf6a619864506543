"""One rank saves or evaluates alone, while the others wait wherever the script has them wait."""

import gc
import io
import threading
import time
import weakref
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from experts import config, mixture, mixture_loss
from oracle import Twins, close
from ranks import on_ranks

from zeroimpl import OutOfStepError, ZeroEngine
from zeroimpl.distributed.hangs import watchdog
from zeroimpl.parallel.experts.stacked import StackedExperts

WAITS = [
    lambda: None,  # the next step
    dist.barrier,
    lambda: dist.all_reduce(torch.ones(1)),
    lambda: dist.broadcast_object_list([0]),
    lambda: dist.all_gather_object([0] * dist.get_world_size(), 0),
    lambda: dist.all_gather_into_tensor(torch.ones(dist.get_world_size()), torch.ones(1)),
    lambda: dist.all_to_all_single(*torch.ones(2, dist.get_world_size())),
]


def save_and_evaluate(twins):
    torch.save(twins.model.state_dict(), file := io.BytesIO())
    saved = torch.load(io.BytesIO(file.getvalue()))
    for name, expected in twins.plain.model.state_dict().items():
        close(saved[name], expected)
    with torch.no_grad():
        close(*(mixture_loss(model, 0, 9) for model in (twins.model, twins.plain.model)))


@pytest.mark.parametrize(("ranks", "stage"), [(2, 0), (4, 2)])
@on_ranks()
def test_the_others_serve_from_their_next_step_or_a_collective(ranks, stage):
    twins = Twins(mixture(1), config(stage))
    for number, wait in enumerate(WAITS):
        if twins.rank == number % ranks:
            save_and_evaluate(twins)
        wait()
        twins.train(mixture_loss, 1, check_gradients=False, check_weights=False)
    twins.check_weights()


@on_ranks(4)
def test_they_serve_from_a_barrier_of_the_engines_own_group():
    group, _ = dist.new_subgroups(2)
    model, plain = mixture(1), mixture(1)
    engine = ZeroEngine(model, config(1), process_group=group)
    if dist.get_rank() == 1:
        close(engine.blocks[0].experts.down_proj + 0, plain.blocks[0].experts.down_proj)
    dist.barrier(group)


@pytest.mark.slow
@on_ranks(2)
def test_a_dropped_model_serves_until_all_ranks_have_met():
    def run():
        twins = Twins(mixture(1), config(2))
        twins.train(mixture_loss, 1)
        if twins.rank == 0:
            save_and_evaluate(twins)
        return weakref.ref(twins.model)

    model = run()
    gc.collect()
    dist.barrier()
    assert model() is None


@on_ranks(2)
def test_only_blocking_calls_take_a_vote_and_only_while_an_engine_has_split_layers():
    methods, other = dict(vars(dist.ProcessGroup)), dist.new_group()
    dense = ZeroEngine(mixture(1), {"zero_optimization": {"stage": 3}})
    assert vars(dist.ProcessGroup) == methods
    engine, schedule = ZeroEngine(mixture(1), config(1)), dense._parts.runtime.passes.schedule
    before = schedule.votes
    dist.barrier(async_op=True).wait()
    dist.barrier(other)
    (thread := threading.Thread(target=dist.barrier)).start()
    thread.join()
    (loss := torch.ones(1, requires_grad=True)).register_hook(lambda _: dist.barrier())
    loss.backward()
    assert schedule.votes == before
    dist.barrier()
    assert schedule.votes == before + 1
    engine.destroy()
    assert vars(dist.ProcessGroup) == methods


@on_ranks(2)
def test_a_rank_cannot_train_alone():
    engine = ZeroEngine(mixture(1), config(1))
    with pytest.raises(OutOfStepError, match=r"Rank 1 is sending tokens to blocks\.0\.experts"):
        mixture_loss(engine, 1, 0) if dist.get_rank() else dist.barrier()


@pytest.mark.slow
@pytest.mark.parametrize("loads", [True, False])
@pytest.mark.parametrize("evaluates", [True, False])
@on_ranks(2)
def test_a_rank_cannot_use_experts_that_it_alone_has_edited(loads, evaluates):
    engine, plain = ZeroEngine(mixture(2), config(1)), mixture(2)

    @torch.no_grad()
    def run(edits):
        for param, new in zip(engine.module.parameters(), plain.parameters(), strict=True):
            new.add_(0.1)
            if edits and not loads:
                param.data.copy_(new)
        if edits and loads:
            engine.module.load_state_dict(plain.state_dict())
        if dist.get_rank() == 0 and evaluates:
            close(mixture_loss(engine, 0, 9), mixture_loss(plain, 0, 9))
        elif dist.get_rank() == 0:
            for own, expected in zip(engine.blocks, plain.blocks, strict=True):
                close(own.experts.down_proj + 0, expected.experts.down_proj)
        dist.barrier()

    run(edits=True)
    with pytest.raises(RuntimeError, match=r"Rank 0 has edited blocks\.0\.experts"):
        run(edits=dist.get_rank() == 0)


@pytest.mark.slow
@on_ranks(2)
def test_a_barrier_keeps_its_own_timeout():
    control = ZeroEngine(mixture(1), config(1))._parts.runtime.passes.control
    usual = control.timeout.total_seconds()
    control.set_timeout(0.2)
    time.sleep(dist.get_rank())
    dist.barrier()
    assert control.timeout.total_seconds() == 0.2
    control.set_timeout(usual)


@pytest.mark.slow
@on_ranks(2)
def test_a_rank_that_is_slow_to_serve_from_a_barrier_is_in_no_deadlock():
    def slowly(*args):
        time.sleep(1.5 * twins.rank)
        return compute(*args)

    twins, compute = Twins(mixture(1), config(1)), StackedExperts._compute
    eager = mock.patch.multiple(watchdog, _FIRST_LOOK_SECONDS=0.1, _CONFIRM_SECONDS=0.1)
    with eager, mock.patch.object(StackedExperts, "_compute", slowly):
        if twins.rank == 0:
            save_and_evaluate(twins)
        dist.barrier()
