"""Progress lines, breakdowns, monitors, the profiler, and the note on out-of-memory errors."""

import csv
import gc
import json
import math
import re
import sys
import tempfile
import weakref
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from models import WIDTH, Checkpointed, LanguageModel, language_loss, square_loss, stack
from monitoring import ON, everything, into, printed
from oracle import Twins, batch, config, sgd
from ranks import on_ranks
from simulated import simulated
from stores import offloaded
from torch import nn

from zeroimpl import ConfigError, ZeroEngine
from zeroimpl.metrics.text import amount
from zeroimpl.monitor.timers import log_summary

BLOCK_FLOPS = 2 * 2 * 5 * WIDTH * 29  # two products on five rows
needs_notes = pytest.mark.skipif(sys.version_info < (3, 11), reason="the note is logged instead")


def train(engine, micro_steps, loss=square_loss):
    losses = []
    for step in range(micro_steps):
        losses.append(loss(engine, dist.get_rank(), step))
        engine.backward(losses[-1])
        engine.step()
    return [loss.item() for loss in losses]


def cells(line):
    return re.split(r"\s{2,}", line.strip())


def series(folder, name):
    with open(folder / "job" / f"Train_Samples_{name}.csv", newline="") as file:
        header, *rows = csv.reader(file)
    assert header == ["step", name]
    return {int(samples): float(value) for samples, value in rows}


@pytest.mark.parametrize(("stage", "precision"), [(0, "fp32"), (1, "fp16"), (2, "bf16"), (3, "")])
@on_ranks(2)
def test_reports_change_no_bit_and_come_from_one_rank(stage, precision, tmp_path):
    results = []
    for reports in ({}, everything(tmp_path)):
        torch.manual_seed(0)
        settings = config(stage, precision, gradient_accumulation_steps=2, **reports)
        with printed() as lines:
            engine = ZeroEngine(LanguageModel(), settings, optimizer=sgd)
            results.append((train(engine, 6, language_loss), engine.stats().gather_bytes))
            engine.destroy()
        assert bool(lines) == (bool(reports) and dist.get_rank() == 0)
    assert results[0] == results[1]


@on_ranks(2)
def test_nothing_is_measured_unless_it_is_asked_for():
    engine = ZeroEngine(stack(), config(3), optimizer=sgd)
    device = type(engine._parts.runtime.resources.device)
    assert engine._parts.runtime.resources.comm.timer is None
    with mock.patch.object(device, "stamp") as stamp, mock.patch.object(device, "memory") as memory:
        train(engine, 2)
    assert not stamp.called and not memory.called


@on_ranks(2)
def test_on_a_gpu_the_host_waits_in_no_pass(tmp_path):
    with simulated() as simulator, printed() as lines:
        twins = Twins(stack(), config(3, **everything(tmp_path))).train(square_loss, steps=3)
        waits = simulator.streams.host_waits
        with mock.patch.object(torch.Tensor, "item") as item:
            twins.engine.backward(square_loss(twins.engine, 0, 0))
        assert simulator.streams.host_waits == waits and not item.called
        twins.engine.step()
        twins.engine.destroy()
    if dist.get_rank() == 0:
        for name in ("forward", "backward_inner", "backward_allreduce", "step"):
            assert min(series(tmp_path, f"elapsed_time_ms_{name}").values()) > 0
        assert any(cells(line)[0] == "device" for line in lines)


@on_ranks(2)
def test_csv_and_tensorboard_get_the_values_of_each_step(tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    settings = config(2, "fp16", train_micro_batch_size_per_gpu=5, gradient_accumulation_steps=2)
    settings["scheduler"] = {"type": "StepLR", "params": {"step_size": 1, "gamma": 0.5}}
    monitors = {"csv_monitor": into(tmp_path), "tensorboard": into(tmp_path)}
    engine = ZeroEngine(stack(), {**settings, **monitors}, optimizer=sgd)
    losses = train(engine, 4)
    norm = engine.get_global_grad_norm()
    engine.destroy()
    if dist.get_rank() == 0:
        expected = {
            "train_loss": {0: sum(losses[:2]) / 2, 20: sum(losses[2:]) / 2},
            "lr": {20: 0.025, 40: 0.0125},
            "loss_scale": {20: 256, 40: 256},
        }
        events = EventAccumulator(str(tmp_path / "job")).Reload()
        for name, values in expected.items():
            assert series(tmp_path, name) == pytest.approx(values)
            found = [
                (e.step, pytest.approx(e.value)) for e in events.Scalars(f"Train/Samples/{name}")
            ]
            assert found == list(values.items())
        assert series(tmp_path, "grad_norm")[40] == norm


@on_ranks(1)
def test_the_loss_counts_as_its_gradient_does(tmp_path):
    settings = config(1, managed_gradient_accumulation=False, csv_monitor=into(tmp_path))
    engine = ZeroEngine(stack(), {**settings, "gradient_accumulation_steps": 4}, optimizer=sgd)

    def loss(value):
        return square_loss(engine, 0, 0) * 0 + value

    engine.backward(loss(100))
    engine.zero_grad()
    for value, weight in ((1, 3), (math.nan, 0), (5, 1)):
        engine.backward(loss(value), weight=weight)
    engine.step()
    for value in (1, 2):
        engine.backward(loss(value), scale_wrt_gas=False)
    engine.step()
    loss(7).backward()
    engine.step()
    assert series(tmp_path, "train_loss") == {0: 2, 1: 3}
    assert list(series(tmp_path, "lr")) == [1, 2, 3]


@pytest.mark.parametrize("has_run", [False, True])
@on_ranks(1)
def test_wandb(has_run):
    run = mock.Mock(spec=["log", "define_metric"])
    wandb = SimpleNamespace(run=run if has_run else None, init=mock.Mock(return_value=run))
    settings = config(0, train_batch_size=5, wandb={**ON, "project": "p", "team": "t"})
    sys.modules["wandb"], before = wandb, sys.modules.pop("wandb", None)
    try:
        (loss,) = train(ZeroEngine(stack(), settings, optimizer=sgd), 1)
    finally:
        del sys.modules["wandb"]
        sys.modules.update({"wandb": before} if before else {})
    started = [] if has_run else [mock.call(project="p", group=None, entity="t")]
    assert wandb.init.call_args_list == started
    first, second = (call.args[0] for call in run.log.call_args_list)
    assert first == {"Train/Samples/train_loss": loss, "Train/Samples/samples": 0}
    assert (second["Train/Samples/lr"], second["Train/Samples/samples"]) == (0.05, 5)


@on_ranks(2)
def test_a_monitor_that_cannot_start_is_an_error_on_every_rank(tmp_path):
    (tmp_path / "file").touch()
    model, kinds = stack(), (ConfigError, RuntimeError)
    for block in ("csv_monitor", "flops_profiler"):
        key = "output_path" if block == "csv_monitor" else "output_file"
        settings = config(3, **{block: {**ON, key: str(tmp_path / "file" / "logs")}})
        with pytest.raises(kinds, match=f"{block}.*file.*another path"):
            ZeroEngine(model, settings, optimizer=sgd)
    missing = mock.patch("zeroimpl.monitor.writers.import_module", side_effect=ImportError("gone"))
    with missing, pytest.raises(kinds, match="wandb: gone; run `pip install wandb`"):
        ZeroEngine(model, config(3, wandb=ON), optimizer=sgd)
    assert all(type(param) is nn.Parameter for param in model.parameters())


@on_ranks(1)
def test_a_monitor_that_fails_later_stops_with_one_warning():
    with tempfile.TemporaryDirectory() as folder:
        engine = ZeroEngine(stack(), config(0, csv_monitor=into(folder)), optimizer=sgd)
    with mock.patch("zeroimpl.monitor.writers.logger") as logger:
        train(engine, 3)
    assert engine.global_steps == 3 and logger.warning.call_count == 1


@on_ranks(1)
def test_printed_reports_follow_steps_per_print():
    settings = config(3, steps_per_print=2, wall_clock_breakdown=True, memory_breakdown=True)
    engine = ZeroEngine(stack(), offloaded(settings, "optimizer on nvme"), optimizer=sgd)
    with printed() as lines:
        losses = train(engine, 3)
    progress, times, memory, header, *rows = lines
    norm = r"gradient norm [\d.]+, 0 skipped"
    assert re.match(f"step 2: loss {losses[1]:.4g}, lr 0.05, {norm}", progress)
    assert re.match(r"step 2: forward .* ms .*, backward .*, step .*", times)
    assert re.match("step 2: memory .* after forward, .* after step, .* at most", memory)
    assert cells(header) == ["host", "disk"]
    held = {name: places for name, *places in map(cells, rows)}
    assert held["weights"] == [amount(engine.memory().weights, "B"), "0 B"]
    assert held["optimizer state"] == ["0 B", amount(engine.memory().optimizer, "B")]


@on_ranks(1)
def test_an_evaluation_and_a_recompute_are_no_forward(tmp_path):
    settings = config(3, wall_clock_breakdown=True, csv_monitor=into(tmp_path))
    engine = ZeroEngine(stack(), settings, optimizer=sgd)
    ticks = iter(range(100))
    device = type(engine._parts.runtime.resources.device)
    with mock.patch.object(device, "stamp", lambda _: next(ticks)), printed():
        with torch.no_grad():
            square_loss(engine, 0, 0)
        output = torch.utils.checkpoint.checkpoint(engine, batch(0, 0, WIDTH), use_reentrant=False)
        engine.backward(output.sum())
        engine.step()
    for phase in ("forward", "backward", "step"):
        assert series(tmp_path, f"elapsed_time_ms_{phase}") == {1: 1000}


@on_ranks(1)
def test_dump_state():
    with printed() as lines:
        engine = ZeroEngine(stack(), config(3, dump_state=True))
    text = "\n".join(lines)
    state, end = json.JSONDecoder().raw_decode(text)
    assert state["zero_optimization"]["stage"] == 3
    assert text[end:].strip() == f"mesh: replicate 1 x shard 1\n{engine.plan}"


@pytest.mark.parametrize("only_gathers", [False, True])
@on_ranks(2)
def test_the_comms_logger_counts_every_collective(only_gathers):
    logger = {**ON, "verbose": True}
    if only_gathers:
        logger |= {"prof_all": False, "prof_ops": ["all_gather_into_tensor"], "debug": True}
    engine = ZeroEngine(stack(), config(3, comms_logger=logger), optimizer=sgd)
    with printed() as each:
        train(engine, 2)
    stats = engine.stats()
    with pytest.raises(NotImplementedError, match="show_straggler"):
        log_summary(show_straggler=True)
    with printed() as so_far:
        log_summary()
    with printed() as at_the_end:
        engine.destroy()
        engine.destroy()
        log_summary()
    if dist.get_rank() == 0:
        calls = {row[0]: int(row[2]) for row in map(cells, so_far[2:])}
        if only_gathers:
            assert set(calls) == {"all_gather in forward", "all_gather in backward"}
            assert sum(calls.values()) == stats.gathers.total()
        else:
            assert calls == {"all_gather": stats.gathers.total(), "reduce_scatter": 8}
        assert len(each) == sum(calls.values())
        assert at_the_end.count(so_far[0]) == 1


@on_ranks(2)
def test_a_dropped_engine_is_freed_and_prints_its_summary(tmp_path):
    with printed() as lines:
        engine = ZeroEngine(stack(), config(2, **everything(tmp_path)), optimizer=sgd)
        train(engine, 2)
        runtime = weakref.ref(engine._parts.runtime)
        del engine
        gc.collect()
    assert runtime() is None
    assert ("Collectives of the first rank:" in lines) == (dist.get_rank() == 0)


def profile_of(model, steps=2, loss=square_loss, **settings):
    with printed() as lines:
        engine = ZeroEngine(model, config(3, **{"flops_profiler": ON, **settings}), optimizer=sgd)
        train(engine, steps, loss)
    found = (re.fullmatch(r"  (\w+): ([\d,]+)", line) for line in lines)
    return {match[1]: int(match[2].replace(",", "")) for match in found if match}, lines


@on_ranks(1)
def test_flops_of_one_step():
    totals, lines = profile_of(stack(), 8, gradient_accumulation_steps=2, steps_per_print=4)
    forward = 2 * 4 * BLOCK_FLOPS
    assert totals == {"forward": forward, "backward": 2 * forward, "total": 3 * forward}
    assert [line for line in lines if "operations" in line] == [lines[0]] and "step 2" in lines[0]
    rows = list(map(cells, lines))
    assert ["1", "Block", amount(forward), "100.0%"] in rows
    assert ["3.up", "Linear", str(14 * 29), amount(BLOCK_FLOPS), "12.5%"] in rows
    assert lines[-1].endswith("FLOP/s a rank")


@on_ranks(1)
def test_a_profile_step_of_minus_one_never_comes():
    assert profile_of(stack(1), flops_profiler={**ON, "profile_step": -1}) == ({}, [])


@on_ranks(1)
def test_flops_of_recomputes_attention_and_containers():
    def with_gradient(model, rank, step):
        return model(batch(rank, step, 5, WIDTH).requires_grad_()).sum()

    totals, _ = profile_of(Checkpointed(*stack()), loss=with_gradient)
    assert 2 * totals["forward"] < totals["backward"] <= 3 * totals["forward"]

    class Attention(nn.LayerNorm):
        def forward(self, x):
            x = super().forward(x)[None, None]
            return F.scaled_dot_product_attention(x, x, x)

    assert profile_of(Attention(WIDTH))[0]["forward"] == 2 * 2 * 5 * 5 * WIDTH
    _, lines = profile_of(LanguageModel(), loss=language_loss)
    (row,) = (row for row in map(cells, lines) if row[0] == "blocks")
    assert row[3] == amount(4 * 3 * BLOCK_FLOPS)


@on_ranks(1)
def test_the_profilers_options(tmp_path):
    path = Path(tmp_path, "new", "flops.txt")
    options = {"profile_step": 0, "module_depth": 1, "top_modules": 0, "output_file": path}
    assert profile_of(stack(), 1, flops_profiler={**ON, **options}) == ({}, [])
    report = path.read_text()
    assert "step 1" in report and "Block" in report
    assert "Linear" not in report and "costliest" not in report
    _, lines = profile_of(stack(), flops_profiler={**ON, "detailed": False, "top_modules": 2})
    assert [row[1] for row in map(cells, lines[-2:])] == ["Linear", "LayerNorm"]


@pytest.mark.parametrize("whole", [False, True])
@on_ranks(1)
def test_a_compiled_model_is_counted_and_stays_compiled(whole):
    runs = []

    def backend(graph, inputs):
        return lambda *args: (runs.append(1), graph(*args))[1]

    torch.compiler.reset()
    model = stack()
    for block in () if whole else model:
        block.compile(backend=backend)

    def loss(engine, rank, step):
        runs.clear()
        return square_loss(torch.compile(engine, backend=backend) if whole else engine, rank, step)

    totals, _ = profile_of(model, loss=loss, flops_profiler={**ON, "profile_step": 0})
    assert totals["forward"] == 4 * BLOCK_FLOPS and len(runs) == 4


def too_much(*_):
    torch.empty(2**60, dtype=torch.uint8)


def cuda_is_full(*_):
    raise torch.OutOfMemoryError("CUDA out of memory.")


def note_for(engine, fail, phase="forward"):
    """The note's heading, and the line for each holder."""
    if phase == "forward":
        engine.module[1].register_forward_hook(fail)
    elif phase == "step":
        engine.optimizer.register_step_pre_hook(fail)
    with pytest.raises(RuntimeError) as caught:
        loss = square_loss(engine, 0, 0)
        loss.register_hook(fail if phase == "backward" else lambda _: None)
        engine.backward(loss)
        engine.step()
    assert "zeroimpl" not in str(caught.value)
    (note,) = caught.value.__notes__
    heading, *lines = note.splitlines()
    return heading, {re.search(" of (.*?):", line)[1]: line.strip() for line in lines}


@needs_notes
@pytest.mark.parametrize("phase", ["forward", "backward", "step"])
@on_ranks(2)
def test_out_of_host_memory(phase):
    engine = ZeroEngine(stack(), config(1), optimizer=sgd)
    heading, holders = note_for(engine, too_much, phase)
    assert f"rank {dist.get_rank()} ran out of host memory in the {phase}" in heading
    weights = amount(engine.memory().weights, "B")
    assert holders["weights"].startswith(f"{weights} of weights: set zero_optimization.stage to 3")
    assert "stage to 2" in holders["gradients"]
    assert re.search(
        r'\(0 B so far\).*offload_optimizer.device to "nvme"', holders["optimizer state"]
    )
    rest = holders["activations and all else"]
    assert "micro-batch" in rest and rest.endswith("tiling.enabled or set sequence_parallel_size")


@needs_notes
@on_ranks(1)
def test_out_of_device_memory():
    settings = config(3, zero={"max_live_parameters": 1e9})
    with simulated():
        engine = ZeroEngine(
            stack(), offloaded(settings, "optimizer on host, simulated"), optimizer=sgd
        )
        heading, holders = note_for(engine, cuda_is_full)
    assert "ran out of device memory" in heading
    assert "optimizer state" not in holders and "gradients" not in holders
    assert 'offload_param.device to "cpu"' in holders["weights"]
    assert "remove max_live_parameters" in holders["gathered units and buffers"]


@needs_notes
@on_ranks(1)
def test_out_of_memory_at_start_up_and_other_errors():
    full = mock.patch("zeroimpl.device.device.Device.zeros", too_much)
    with full, pytest.raises(RuntimeError, match=r"in the start-up(.|\n)*so far\) of weights"):
        ZeroEngine(stack(), config(3), optimizer=sgd)
    with printed(), pytest.raises(RuntimeError, match="normalized_shape") as caught:
        profile_of(stack(width=3), flops_profiler={**ON, "profile_step": 0})
    assert not hasattr(caught.value, "__notes__")
    assert profile_of(stack())[0]["forward"] == 4 * BLOCK_FLOPS
