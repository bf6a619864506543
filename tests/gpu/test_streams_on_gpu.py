"""Slow streams change no result, and the host never waits for the card inside a pass.

A tiny model's kernels are over before the host launches the next, so a missing wait shows only if
a stream is held back. The simulated device needs no such help: it raises on any race.
"""

from contextlib import ExitStack, contextmanager
from unittest import mock

import pytest
import torch
from layouts import ON_A_CARD, config, needs_a_card, on_gpus
from models import WIDTH, Checkpointed, stack
from oracle import Twins, adamw, batch
from torch.profiler import ProfilerActivity, profile

from zeroimpl import ZeroEngine

CYCLES = 5_000_000  # 2 to 5 ms: longer than the host takes for a block
POOL = 32  # torch deals out this many streams of each priority in turn, to NCCL too
STEPS, ACCUMULATION = 3, 2


def hold_back(stream, cycles=CYCLES):
    with torch.cuda.stream(stream):
        torch.cuda._sleep(cycles)


@contextmanager
def around_each_block(model, action):
    """Call `action` before each block's forward and backward."""

    def before(module, args):
        action()

    def after(module, args, output):
        if output.requires_grad:
            output.register_hook(lambda grad: action())

    with ExitStack() as hooks:
        for block in model:
            hooks.enter_context(block.register_forward_pre_hook(before))
            hooks.enter_context(block.register_forward_hook(after))
        yield


def slow_compute(model):
    """Shows a side stream or the host reading too early, or overwriting what is still in use."""
    return around_each_block(model, lambda: hold_back(torch.cuda.current_stream()))


def slow_copies(model):
    """Shows a use of a copy that has not arrived, and reuse of a source that has not left."""
    wait_stream = torch.cuda.Stream.wait_stream

    def fork(stream, other):
        wait_stream(stream, other)
        if stream != torch.cuda.default_stream():
            hold_back(stream)

    return mock.patch.object(torch.cuda.Stream, "wait_stream", fork)


def slow_collectives(model):
    """The same for NCCL, whose streams are among those of the highest priority."""
    streams = [torch.cuda.Stream(priority=-100) for _ in range(POOL)]
    return around_each_block(model, lambda: [hold_back(stream) for stream in streams])


@needs_a_card
def test_slow_copies_expose_a_missing_wait():
    source, target, seen = (torch.full((8,), value, device="cuda") for value in (1.0, 0.0, 0.0))
    side = torch.cuda.Stream()
    hold_back(side)  # loading its kernel would make everything wait
    torch.cuda.synchronize()
    with slow_copies(None):
        for _ in range(100):
            side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        target.copy_(source)
    assert not any(seen.copy_(target).tolist())
    side.synchronize()
    assert all(target.tolist())


@pytest.mark.parametrize(
    ("stage", "store"), [(1, "device"), (2, "host"), (3, "device"), (3, "nvme"), (3, "host")]
)
@pytest.mark.parametrize("slow", [slow_compute, slow_collectives, slow_copies])
@on_gpus()
def test_a_slow_stream_changes_no_result(slow, stage, store):
    options = {
        "gradient_accumulation_steps": ACCUMULATION,
        "activation_checkpointing": {"cpu_checkpointing": store == "host"},
    }
    model = Checkpointed(*stack(5)) if store == "host" else stack(5)
    twins = Twins(model, config(stage, store=store, **options), adamw)
    micro_steps, everyone = range(STEPS * ACCUMULATION), range(twins.ranks)
    data = [[batch(rank, step, 5, WIDTH) for step in micro_steps] for rank in everyone]

    def loss(model, rank, step):
        return model(data[rank][step]).square().mean()

    with slow(model) if ON_A_CARD else ExitStack():  # the oracle waits, or streams would catch up
        for step in micro_steps:
            twins.engine.backward(loss(twins.engine, twins.rank, step))
            twins.engine.step()
    for _ in range(STEPS):
        for _ in range(ACCUMULATION):
            twins.plain_backward(loss, 1 / ACCUMULATION)
        twins.plain.step()
    twins.check_weights()


@contextmanager
def host_may_not_wait():
    """torch's debug mode sees streams and blocking copies, but neither events nor the device."""
    refuse = mock.Mock(side_effect=RuntimeError("the host called a synchronizing function"))
    torch.cuda.set_sync_debug_mode("error")
    try:
        with (
            mock.patch.object(torch.cuda.Event, "synchronize", refuse),
            mock.patch.object(torch.cuda, "synchronize", refuse),
        ):
            yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


@needs_a_card
def test_a_wait_of_the_host_is_noticed():
    x, event = torch.ones((), device="cuda"), torch.cuda.current_stream().record_event()
    for wait in (x.item, x.cpu, lambda: event.synchronize(), lambda: torch.cuda.synchronize()):
        with pytest.raises(RuntimeError, match="synchronizing"), host_may_not_wait():
            wait()


@pytest.mark.parametrize(
    ("stage", "store"), [(0, "device"), (1, "device"), (2, "host"), (3, "device"), (3, "host")]
)
@on_gpus(nccl_only=True)
def test_the_host_does_not_wait_inside_a_pass(stage, store):
    settings = config(stage, "bf16", store, gradient_accumulation_steps=ACCUMULATION)
    engine = ZeroEngine(stack(), settings, optimizer=adamw)
    x = batch(engine.global_rank, 0, 5, WIDTH).bfloat16()
    for step in range(STEPS * ACCUMULATION):
        with host_may_not_wait() if ON_A_CARD and step >= ACCUMULATION else ExitStack():
            engine.backward(engine(x).float().square().mean())
        engine.step()
    assert engine.global_steps == STEPS and engine.skipped_steps == 0


@needs_a_card
@on_gpus(nccl_only=True)
def test_nccl_really_runs():
    engine = ZeroEngine(stack(), config(3), optimizer=adamw)
    with profile(activities=[ProfilerActivity.CPU]) as trace:
        engine.backward(engine(batch(0, 0, 5, WIDTH)).sum())
        engine.step()
    names = {event.name for event in trace.events() if event.name.startswith("nccl:")}
    assert any("gather" in name for name in names), names
    assert any("scatter" in name for name in names), names
