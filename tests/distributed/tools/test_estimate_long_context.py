"""`zeroimpl estimate` with tiles and sequence groups, against real ranks, and `--longest`."""

import json
from collections import Counter
from itertools import accumulate
from unittest import mock

import pytest
import torch
from clusters import traffic
from estimating import estimator_for, with_weights, write_model
from ranks import run
from simulated import simulated
from tiers import slow

from benchmarks.tools.estimate import MODELS
from zeroimpl import ZeroEngine
from zeroimpl.activations.arena import Arena
from zeroimpl.checkpointing import checkpoint
from zeroimpl.cli import main
from zeroimpl.config import load_config
from zeroimpl.tools.estimate import tiles
from zeroimpl.tools.estimate.configs import config_for
from zeroimpl.tools.estimate.job import Setting
from zeroimpl.tools.estimate.models import loss_of

SMALL_TILES = {"zeroimpl": {"tiling": {"enabled": True, "mlp_tokens": 40, "logits_tokens": 24}}}


@pytest.fixture
def result(capsys):
    def call(*arguments):
        assert main(["estimate", *map(str, arguments), "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    return call


def train(path, config, checkpointing, length):
    """Return the buffers and the traffic of a step, and the most that torch allocates in one."""
    model = with_weights(path, checkpointing)
    engine = ZeroEngine(model, config | {"optimizer": {"type": "Adam"}})

    def step():
        for _ in range(engine.gradient_accumulation_steps()):
            engine.backward(loss_of(model, torch.ones(2, length, dtype=torch.long)))
            engine.step()

    step()
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        counted = traffic(engine, step)
    events = sorted(profile.kineto_results.events(), key=lambda event: event.start_ns())
    peak = max(accumulate(event.nbytes() for event in events if event.name() == "[memory]"))
    return engine.memory().peak_buffers, counted, peak


@pytest.mark.parametrize(
    ("name", "flags", "base", "stage"),
    [
        ("llama", "--cpu-ranks 2 --sequence-size 2 --checkpointing", SMALL_TILES, 3),
        slow("mistral", "--cpu-ranks 2 --sequence-size 2", {}, 2),
        slow("tied llama", "--cpu-ranks 2", SMALL_TILES, 3),
        slow("llama", "--cpu-ranks 2 --sequence-size 2 --accumulation 2", {}, 1),
        slow("llama", "--cpu-ranks 4 --nodes 2 --sequence-size 4 --checkpointing", {}, 2),
    ],
)
def test_peaks_and_traffic_are_those_of_real_ranks(name, flags, base, stage, tmp_path):
    sizes = {"hidden_size": 64, "intermediate_size": 200, "vocab_size": 1001}
    path = write_model(tmp_path, name, **sizes)
    more = "--sequence-length", 256, "--micro-batch", 2, "--config", json.dumps(base)
    estimator = estimator_for(path, *flags.split(), *more)
    job, cluster, row = estimator.job, estimator.job.cluster, estimator.row(Setting(stage))
    config = config_for(job.base, row.setting)
    config.setdefault("zeroimpl", {})["ranks_per_node"] = cluster.per_node
    arguments = {"config": config, "checkpointing": job.checkpointing, "length": 256}
    ranks = run(cluster.ranks, train, path=path, **arguments)

    buffers, counted, peak = ranks[0]
    counted["internode_bytes"] = sum(c["internode_bytes"] for _, c, _ in ranks[: cluster.per_node])
    assert counted.pop("optimizer_bytes") == 0
    assert {key: getattr(row.traffic, key) for key in counted} == counted
    assert row.peak_buffers == buffers
    assert estimator.peak_activations == pytest.approx(peak, rel=0.05)


def test_two_tiles_stand_for_all(tmp_path, monkeypatch):
    def recorded():
        flags = "--sequence-length", 200, "--config", json.dumps(SMALL_TILES)
        estimator = estimator_for(write_model(tmp_path, "llama", num_hidden_layers=1), *flags)
        events, _ = estimator._recorded(estimator.config)
        work = Counter(op.kernel for event in events for op in event.operators if op.kernel)
        return estimator.peak_activations, work

    few = recorded()
    monkeypatch.setattr(tiles, "_TILES_THAT_RUN", 99)
    assert few == recorded()


def bytes_in_arenas(path, config):
    with simulated():
        model = with_weights(path)
        model._set_gradient_checkpointing(gradient_checkpointing_func=checkpoint)
        engine = ZeroEngine(model, config | {"optimizer": {"type": "Adam"}})
        with mock.patch.object(Arena, "take", autospec=True, side_effect=Arena.take) as spy:
            engine.backward(loss_of(model, torch.ones(1, 64, dtype=torch.long)))
        engine.destroy()
    return sum(call.args[1] for call in spy.call_args_list)


@pytest.mark.slow
def test_the_host_holds_as_much_of_the_checkpoints_as_predicted(tmp_path):
    flags = "--gpus", 2, "--sequence-size", 2, "--sequence-length", 64, "--cpu-checkpointing"
    estimator = estimator_for(path := write_model(tmp_path, "llama"), *flags)
    held = run(2, bytes_in_arenas, path=path, config=config_for(estimator.job.base, Setting(1)))
    assert held == [estimator.row(Setting(1)).checkpoints] * 2


@pytest.mark.slow
def test_checkpoints_move_from_the_device_to_the_host(tmp_path):
    flags = write_model(tmp_path, "llama", num_hidden_layers=7), "--sequence-length", 64
    flags += "--gpus", 2, "--accumulation", 3, "--sequence-size", 2
    kept, moved = (
        estimator_for(*flags, flag).row(Setting(1))
        for flag in ("--checkpointing", "--cpu-checkpointing")
    )
    each = 32 * 24 * 2
    assert (moved.checkpoints, moved.needs.host) == (7 * each, 2 * 7 * each)
    assert (kept.traffic.host_bytes, moved.traffic.host_bytes) == (0, 3 * 2 * 7 * each)
    assert 6 * each <= kept.activations - moved.activations <= 7 * each


def test_a_group_counts_as_one_rank_in_the_tokens_a_second(tmp_path):
    flags = write_model(tmp_path, "llama", num_hidden_layers=1), "--card", "L40S"
    flags += "--gpus", 4, "--sequence-size", 2
    estimator = estimator_for(*flags, "--sequence-length", 200_000, "--micro-batch", 3)
    assert estimator.tokens_a_step == 2 * 3 * 200_000
    row = estimator.row(Setting(1))
    assert row.time.tokens == pytest.approx(row.traffic.model_bytes / 31e9, rel=0.05)


def test_without_a_model_a_groups_traffic_is_unknown(result):
    found = result("--params", "2M", "--gpus", 2, "--config", '{"sequence_parallel_size": 2}')
    assert {row["traffic"]["model_bytes"] for row in found["rows"]} == {None}


@pytest.mark.parametrize(
    ("sizes", "gpus", "remedy"),
    [
        slow({"vocab_size": 5000}, 1, "--tiling"),
        slow({"vocab_size": 8}, 2, "--sequence-size 2"),
    ],
)
def test_the_remedy_suits_what_does_not_fit(sizes, gpus, remedy, result, tmp_path):
    tiling = {"zeroimpl": {"tiling": {"enabled": False, "logits_tokens": 64}}}
    flags = write_model(tmp_path, "llama", num_hidden_layers=1, **sizes), "--gpus", gpus
    flags += "--sequence-length", 2048, "--config", json.dumps(tiling)
    enough = estimator_for(*flags, *remedy.split()).row(Setting(gpus - 1)).needs.device / 0.89
    found = result(*flags, "--gpu-memory", f"{enough / 1e3}KB")
    assert found["remedies"][0] == f"stage {gpus - 1}, with {remedy}"


@pytest.mark.slow
def test_each_longest_sequence_fits_and_a_longer_one_does_not(result, tmp_path):
    base = {"train_batch_size": 4, "zero_optimization": {"stage": 2}}
    flags = write_model(tmp_path, "llama", num_hidden_layers=2), "--config", json.dumps(base)
    flags += "--gpus", 2, "--gpu-memory", "40MB", "--host-memory", "1GB"
    found = result(*flags, "--longest", "--output", output := tmp_path / "out.json")
    assert [one["flags"].rpartition("--")[2] for one in found["longest"]] == [
        *("", "checkpointing", "tiling", "sequence-size 2", "cpu-checkpointing")
    ]
    for one in found["longest"][::3]:
        for factor in (1, 1.03):
            length = "--sequence-length", round(one["sequence_length"] * factor)
            row = estimator_for(*flags, *one["flags"].split(), *length).row(Setting(2))
            assert (row.needs.device <= 0.9 * 40e6) == (factor == 1)
    written = load_config(output)
    assert (written.sequence_parallel_size, written.batch_sizes(2)) == (2, (4, 2, 2))
    assert written.zeroimpl.tiling.enabled and written.zero_optimization.stage == 2


def test_the_longest_ends_at_the_models_positions(tmp_path, capsys):
    flags = [write_model(tmp_path, "gpt2", n_layer=1), "--gpu-memory", "1GB", "--longest"]
    assert main(["estimate", *flags]) == 0
    printed = capsys.readouterr().out
    assert "positions" in printed and "Recommended: stage 3. It fits 23 tokens." in printed


@pytest.mark.slow
def test_an_8b_llama_on_one_h100_comes_near_what_deepspeed_has_published(result, tmp_path):
    """That is 500,000 tokens, with tiles and all on the host, but also with Liger's kernels."""
    (path := tmp_path / "config.json").write_text(json.dumps(MODELS["Llama 8B"]))
    flags = "--gpu-memory", "80GiB", "--host-memory", "1.9TB", "--tiling", "--cpu-checkpointing"
    found = result(path, *flags, "--longest")["recommended"]
    assert Setting(**found["row"]["setting"]) == Setting(3, "host", "host")
    assert found["sequence_length"] == pytest.approx(500_000, rel=0.2)
