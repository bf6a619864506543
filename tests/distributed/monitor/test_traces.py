"""Traces, the profiler's ranges and the seconds waited."""

import gc
import json
import logging
import time
from collections import Counter, defaultdict
from itertools import pairwise
from unittest import mock

import pytest
import torch.distributed as dist
from models import Block, Checkpointed, LanguageModel, language_loss, square_loss, stack
from oracle import Twins, adamw, batch, config, sgd
from ranks import on_ranks
from stores import device_for, offloaded
from torch.profiler import ProfilerActivity, profile

from zeroimpl import ZeroEngine
from zeroimpl.metrics import timeline
from zeroimpl.optim.optimizers.lamb import Lamb

NAMES = ["embed", *(f"blocks.{n}" for n in range(4)), "norm", "head"]


def step(engine, loss=language_loss):
    engine.backward(loss(engine, dist.get_rank(), 0))
    engine.step()


def own(path, *kinds, phase="X"):
    """This rank's events, in the order of their starts."""
    events = json.loads(path.read_text())["traceEvents"]
    mine = (e for e in events if e["pid"] == dist.get_rank() and e["ph"] == phase)
    return [e for e in mine if not kinds or e["cat"] in kinds]


def names(path, *kinds):
    return [event["name"] for event in own(path, *kinds)]


def assert_rows_nest(events):
    rows = defaultdict(list)
    for event in events:
        start, ends = round(event["ts"] * 1e3), rows[event["tid"]]
        ends[:] = [end for end in ends if end > start]
        end = start + round(event["dur"] * 1e3)
        assert 0 <= start <= end <= min(ends, default=end), event
        ends.append(end)


@pytest.mark.parametrize(
    ("stage", "store", "optimizer"),
    [
        (0, "device", adamw),
        (1, "device", Lamb),
        (2, "host", adamw),
        (3, "device", adamw),
        (3, "nvme", adamw),
        (3, "host, simulated", adamw),
    ],
)
@on_ranks(3)
def test_a_trace_agrees_with_the_counters_and_changes_nothing(stage, store, optimizer, tmp_path):
    path = tmp_path / "new" / "trace.json"
    with device_for(store):
        twins = Twins(LanguageModel(), offloaded(config(stage), store), optimizer, 1e-3)
        engine = twins.train(language_loss).engine
        before = engine.stats()
        with engine.trace(path):
            twins.train(language_loss, 1, check_gradients=False, check_weights=False)
        after, memory = engine.stats(), engine.memory()
        twins.train(language_loss, 1)

    counters = {"read": "disk_read", "write": "disk_written"}
    for kind in ("gather", "reduce", "optimizer", "read", "write"):
        name = f"{counters.get(kind, kind)}_bytes"
        traced = sum(event["args"]["bytes"] for event in own(path, kind))
        assert traced == getattr(after, name) - getattr(before, name), kind
    assert Counter(names(path, "gather")) == after.gathers - before.gathers
    assert Counter(names(path, "reduce")) == after.reductions - before.reductions
    assert bool(names(path, "copy")) == ("simulated" in store)
    assert [n for n in names(path, "phase") if n != "on_demand"] == ["forward", "backward", "step"]
    assert names(path, "forward") == NAMES == names(path, "backward")[::-1]
    overlaps = store in ("nvme", "host, simulated")
    updated = names(path, "overlapped" if overlaps else "update")
    assert updated and set(updated) <= set(after.reductions)
    assert not names(path, "update" if overlaps else "overlapped")
    assert_rows_nest(own(path))

    levels = {event["name"]: event["args"] for event in own(path, phase="C")}
    state = sum(levels["memory"][kind] for kind in ("weights", "gradients", "optimizer"))
    assert state == memory.model_state - memory.on_host - memory.on_disk
    offloaded_bytes = [levels["offloaded"][series] for series in ("host", "disk", "spare")]
    assert offloaded_bytes == [memory.on_host, memory.on_disk, memory.spare]
    facts = json.loads(path.read_text())["zeroimpl"]
    assert facts["shard_groups"] == ([[0, 1, 2]] if stage else [[0], [1], [2]])
    assert [unit["name"] for unit in facts["units"]] == [unit.name for unit in engine.plan.units]
    assert [file.name for file in path.parent.iterdir()] == ["trace.json"]


@on_ranks(2)
def test_activations_and_gathered_weights_are_measured(tmp_path):
    engine, path = ZeroEngine(stack(4, 64), config(3), optimizer=sgd), tmp_path / "trace.json"

    def loss(model, rank, _):
        return model(batch(rank, 0, 2**14, 64)).sum()

    step(engine, loss), step(engine, loss)
    with engine.trace(path):
        step(engine, loss)
    levels = [event["args"] for event in own(path, phase="C") if event["name"] == "memory"]
    saved = 4 * 2**14 * (64 + 64 + 29) * 4  # a block keeps its input, its norm and its tanh
    assert saved < max(level["activations"] for level in levels) < 1.5 * saved
    assert levels[-1]["activations"] < saved / 20
    unit = 4 * 2 * json.loads(path.read_text())["zeroimpl"]["units"][0]["shard_numel"]
    assert {level["gathered"] for level in levels} == {0, unit, 2 * unit}


@on_ranks(2)
def test_a_late_rank_shows_as_its_peers_wait_on_one_clock(tmp_path):
    engine, path = ZeroEngine(stack(), config(3), optimizer=sgd), tmp_path / "trace.json"
    with engine.trace(path):
        before = engine.stats().wait_seconds["vote"]
        time.sleep(0.2 * dist.get_rank())
        step(engine, square_loss)
        waited = engine.stats().wait_seconds
    assert set(waited) == {"vote", "gather", "reduce"}
    votes = [event for event in own(path, "wait") if event["args"]["cause"] == "vote"]
    assert votes[0]["ts"] + votes[0]["dur"] >= 0.2e6  # neither ends before rank 1 has come
    assert waited["vote"] - before >= sum(event["dur"] for event in votes) / 1e6


@pytest.mark.parametrize("plain_backward", [False, True])
@on_ranks(2)
def test_the_profiler_has_the_same_ranges(plain_backward, tmp_path):
    model, path = Checkpointed(*(Block() for _ in range(3))), tmp_path / "trace.json"
    engine = Twins(model, config(3)).train(square_loss).engine
    with engine.trace(path), profile(activities=[ProfilerActivity.CPU]) as profiler:
        loss = square_loss(engine, dist.get_rank(), 0)
        loss.backward() if plain_backward else engine.backward(loss)
        engine.step()
    expected = [
        " ".join([e["cat"], *e["args"].values(), e["name"]]).removeprefix("phase ")
        for e in own(path, "phase", "forward", "backward", "update", "launch", "wait")
    ]
    ranges = [event.name.partition("zeroimpl:")[2] for event in profiler.events()]
    assert Counter(filter(None, ranges)) == Counter(expected)
    assert expected.count("forward 0") == 2 and "wait gather 1" in expected
    assert all(a["ts"] + a["dur"] <= b["ts"] for a, b in pairwise(own(path, "backward")))


@on_ranks(1)
def test_no_range_outlives_a_backward_that_raises():
    engine, ranges = ZeroEngine(stack(), config(3), optimizer=sgd), []

    def spied(name):
        ranges.append(mock.MagicMock())
        return ranges[-1]

    with (
        profile(activities=[ProfilerActivity.CPU]),
        mock.patch.object(timeline, "profiler_range", spied),
    ):
        x = batch(0, 0, 5, 13).requires_grad_()
        x.register_hook(lambda _: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            engine(x).sum().backward()
    assert {each.__exit__.call_count for each in ranges} == {1}
    engine.destroy()


@on_ranks(2)
def test_no_event_is_made_without_a_trace_or_a_profiler():
    with (
        mock.patch.object(timeline, "_RecordedSpan", None),
        mock.patch.object(timeline, "Event", None),
        mock.patch("zeroimpl.sharding.hooks.tree_leaves", None),  # which finds outputs to hook
    ):
        Twins(LanguageModel(), offloaded(config(3), "nvme")).train(language_loss, steps=2)


@pytest.mark.parametrize("skip", [0, 2])
@on_ranks(2)
def test_the_config_asks_for_a_trace(skip, tmp_path):
    path = tmp_path / "trace.json"
    trace = {"path": str(path), "skip_steps": skip, "steps": 2}
    twins = Twins(stack(), config(2, own={"trace": trace}, gradient_accumulation_steps=2))
    with twins.engine.join():  # one rank has run out of batches
        for _ in range(2 * (skip + 2) - 2 * dist.get_rank()):
            assert not path.exists()
            step(twins.engine, square_loss)
    phases = Counter(names(path, "phase"))
    assert (phases["forward"], phases["step"]) == [(4, 2), (2, 1)][dist.get_rank()]


@on_ranks(2)
def test_a_trace_that_cannot_be_written_raises_or_warns(tmp_path):
    (tmp_path / "file").touch()
    for path in (tmp_path, tmp_path / "file" / "trace.json"):
        with pytest.raises((OSError, RuntimeError), match="Cannot write a trace to"):
            ZeroEngine(stack(), config(3, own={"trace": {"path": str(path)}}))
    path = tmp_path / "trace.json"
    twins = Twins(stack(), config(3, own={"trace": {"path": str(path), "skip_steps": 9}}))
    with pytest.raises((OSError, RuntimeError), match="Cannot write"), twins.engine.trace(tmp_path):
        pass
    nested = pytest.raises(RuntimeError, match="already being traced")
    with nested, twins.engine.trace(path), twins.engine.trace(path):
        pass
    twins.train(square_loss, steps=1)
    with mock.patch.object(logging.getLogger("zeroimpl"), "warning") as warning:
        del twins, nested
        gc.collect()
    assert warning.call_count == (dist.get_rank() == 0) and not path.exists()


@on_ranks(2)
def test_engines_that_share_a_config(tmp_path):
    settings = config(3, own={"trace": {"path": str(tmp_path / "t.json"), "skip_steps": 0}})
    with mock.patch.object(logging.getLogger("zeroimpl"), "warning") as warning:
        step(ZeroEngine(stack(), settings, optimizer=sgd), square_loss)  # dropped in mid-trace
        gc.collect()
        engines = [ZeroEngine(stack(), settings, optimizer=each) for each in (None, sgd, sgd)]
        for engine in engines[1:] * 2:
            step(engine, square_loss)
    assert warning.call_count == 3 * (dist.get_rank() == 0)
    assert names(tmp_path / "t.json", "phase").count("step") == 3

    alone, _ = dist.new_subgroups(1)
    engine = ZeroEngine(stack(), settings, optimizer=sgd, process_group=alone)
    step(engine, square_loss), step(engine, square_loss)
    assert (tmp_path / f"t-from-rank-{dist.get_rank()}.json").exists()
