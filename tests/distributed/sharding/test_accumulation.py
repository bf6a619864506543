"""Long sums of 16-bit gradients keep their precision, and cost at most an fp32 shard."""

from contextlib import nullcontext

import pytest
import torch
import torch.distributed as dist
from clusters import HYBRID
from oracle import config, seeded, sgd
from ranks import on_ranks
from stores import device_for, offloaded
from torch import nn

from zeroimpl import ZeroEngine, forecast
from zeroimpl.utils import safe_get_full_grad

WIDTH = 301


def build(stage, precision="bf16", store="device", **settings):
    torch.manual_seed(0)
    settings = offloaded(config(stage, precision, **settings), store)
    return ZeroEngine(nn.Linear(WIDTH, 1, bias=False), settings, optimizer=sgd)


def inputs(count, rank, dtype=torch.bfloat16):
    """Each is the gradient of its micro-batch."""
    return (1 + 0.3 * torch.randn(count, 1, WIDTH, generator=seeded(rank))).to(dtype)


def accumulate(engine, count, how="counted"):
    """Run a step up to its update, and return the gradient's relative error."""
    weight, announced = engine.module.weight, engine.gradient_accumulation_steps()
    for micro, x in enumerate(inputs(count, dist.get_rank(), weight.dtype)):
        last = micro == count - 1
        if how == "forced":
            engine.set_gradient_accumulation_boundary(last)
        with engine.no_sync() if how == "no_sync" and not last else nullcontext():
            engine.backward(engine(x.to(engine.device)).float().sum() * (announced / count))
        if how == "read":
            safe_get_full_grad(weight)
        if not last and (announced > 1 or how == "forced"):
            engine.step()
    everyone = [inputs(count, rank, weight.dtype) for rank in range(dist.get_world_size())]
    mean = torch.cat(everyone).double().mean(0)
    return ((safe_get_full_grad(weight).cpu() - mean).norm() / mean.norm()).item()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("stage", "ranks", "count"),
    [(0, 8, 128), (0, 2, 1024), (1, 2, 1024), (2, 2, 1024), (3, 8, 128)],
)
@on_ranks(timeout=300)
def test_the_error_grows_with_neither_ranks_nor_micro_batches(stage, ranks, count):
    assert accumulate(build(stage, gradient_accumulation_steps=count), count) < 0.01


@pytest.mark.parametrize(
    ("ranks", "stage", "store", "how", "announced", "zero"),
    [
        (4, 0, "device", "counted", True, {}),
        (4, 0, "device", "read", True, {}),
        (2, 0, "device, simulated", "forced", False, {}),
        (4, 0, "device", "counted", False, {}),
        (2, 1, "host, simulated", "counted", True, {}),
        (4, 1, "device", "no_sync", True, {}),
        (2, 1, "device, simulated", "counted", False, {}),
        (4, 1, "nvme", "forced", False, HYBRID),
        (2, 2, "nvme, simulated", "counted", False, {}),
        (2, 2, "device, simulated", "no_sync", False, {}),
        (4, 2, "device", "read", True, HYBRID),
        (4, 3, "nvme", "counted", True, {}),
        (2, 3, "host, simulated", "forced", False, {}),
        (4, 3, "device", "counted", True, HYBRID),
    ],
)
@on_ranks()
def test_every_way_to_accumulate(ranks, stage, store, how, announced, zero):
    """Sums in 16 bits would be off by more than 1%."""
    with device_for(store):
        batches = 128 if announced else 1
        engine = build(stage, store=store, zero=zero, gradient_accumulation_steps=batches)
        assert accumulate(engine, 128, how) < 0.004
        engine.step()
        assert engine.was_step_applied()
        engine.destroy()


@pytest.mark.parametrize("stage", [1, 2])
@on_ranks(2)
def test_fp16(stage):
    assert accumulate(build(stage, "fp16", gradient_accumulation_steps=128), 128) < 0.0005


@on_ranks(2)
def test_an_fp32_sum_does_not_travel_again_in_16_bits():
    engine = build(1, data_types={"grad_accum_dtype": "fp32"})
    assert accumulate(engine, 128) < 0.004


@pytest.mark.parametrize("stage", range(4))
@on_ranks(2)
def test_memory_and_traffic(stage):
    def after_a_step(count, announced, **settings):
        engine = build(stage, gradient_accumulation_steps=announced, **settings)
        accumulate(engine, count)
        engine.step()
        if count == announced:
            plan = config(stage, "bf16", gradient_accumulation_steps=count, **settings)
            expected = forecast(nn.Linear(WIDTH, 1, bias=False), plan)
            assert expected.gradients == engine.memory().gradients
            assert expected.reduce_bytes == engine.stats().reduce_bytes
        return engine

    engine = after_a_step(1, 1)
    (unit,) = engine._parts.runtime.units.values()
    whole, part = unit.layout.numel, unit.layout.shard_numel
    plain = 2 * (whole if stage < 2 else part)
    assert engine.memory().gradients == plain
    in_16_bits = {"data_types": {"grad_accum_dtype": "bf16"}}
    assert after_a_step(17, 17, **in_16_bits).memory().gradients == plain
    assert after_a_step(17, 1, **in_16_bits).memory().gradients == plain
    assert after_a_step(8, 8).memory().gradients == (plain if stage < 2 else 4 * part)
    assert after_a_step(17, 17).memory().gradients == plain + (4 if stage == 1 else 2) * part

    assert after_a_step(2, 1).memory().gradients == plain
    accumulate(engine, 3)
    assert plain < engine.memory().gradients <= plain + 4 * part
    engine.step()
    accumulate(engine, 1)
    engine.step()
    assert engine.memory().gradients == plain


@pytest.mark.parametrize("stage", [1, 2, 3])
@on_ranks(2)
def test_a_long_no_sync_adds_at_most_an_fp32_shard(stage):
    def held_and_sent(count, **settings):
        engine, held = build(stage, **settings), 0
        with engine.no_sync():
            for x in inputs(count, dist.get_rank()):
                engine.backward(engine(x).sum())
                held = max(held, engine.memory().gradients)
        return held, sum(engine.stats().reductions.values())

    (short, none), (long, some) = held_and_sent(7), held_and_sent(41)
    assert (none, some) == (0, 5)
    assert short < long <= short + 4 * -(-WIDTH // 64) * 32
    assert held_and_sent(41, data_types={"grad_accum_dtype": "bf16"}) == (short, 0)


@on_ranks(2)
def test_at_stage_1_ranks_may_run_different_numbers_of_backwards():
    engine, counts = build(1, managed_gradient_accumulation=False), [29, 3]
    for x in inputs(counts[dist.get_rank()], dist.get_rank()):
        engine.backward(engine(x).sum())
    total = sum(inputs(count, rank).double().sum(0) for rank, count in enumerate(counts))
    assert (safe_get_full_grad(engine.module.weight) - total / 2).norm() < 0.005 * total.norm() / 2


@pytest.mark.parametrize("announced", [True, False])
@pytest.mark.parametrize(("stage", "zero"), [(0, {}), (1, {}), (2, HYBRID), (3, {})])
@on_ranks(4)
def test_a_run_resumed_between_micro_batches_has_the_same_bits(stage, zero, announced, tmp_path):
    def train(engine, micro_batches):
        for micro in micro_batches:
            engine.set_gradient_accumulation_boundary(micro % 20 == 19)
            engine.backward(engine(inputs(60, dist.get_rank())[micro]).sum())
            engine.step()

    settings = {"zero": zero, "gradient_accumulation_steps": 20 if announced else 1}
    first = build(stage, **settings)
    for stop, end in [(range(20), range(20, 25)), (range(25, 41), range(41, 55))]:
        train(first, stop)
        first.save_checkpoint(tmp_path, tag=str(stop.stop))
        (second := build(stage, **settings)).load_checkpoint(tmp_path)
        for engine in (first, second):
            train(engine, end)
        assert torch.equal(*(safe_get_full_grad(e.module.weight) for e in (first, second)))
        assert torch.equal(*(e.full_state_dict()["weight"] for e in (first, second)))


@pytest.mark.parametrize("announced", [20, 1])
@on_ranks(2)
def test_the_sum_survives_offload_states(announced):
    with device_for("device, simulated"):
        engine = build(1, gradient_accumulation_steps=announced)
        engine.set_gradient_accumulation_boundary(False)
        for x in torch.ones(20, 1, WIDTH, dtype=torch.bfloat16):
            engine.backward(engine(x.to(engine.device)).sum(), scale_wrt_gas=False)
            engine.step()
            engine.offload_states()
            engine.reload_states()
        assert safe_get_full_grad(engine.module.weight).cpu().eq(20).all()
