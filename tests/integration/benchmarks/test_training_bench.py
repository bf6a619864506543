"""The training benchmarks: who races, what fails a run, and that real ranks train."""

import json
import math
import re
from contextlib import nullcontext
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from benchmarks.harness.forking import RankLauncher
from benchmarks.harness.launch import Job, RunFailed
from benchmarks.training import overhead, race, scaling, soak
from benchmarks.training.candidates import candidates_of
from benchmarks.training.contestants import CONTESTANTS, pytorch_step
from benchmarks.training.measuring import GatheredShare, training_job
from benchmarks.training.probes import PROBES
from benchmarks.training.workloads import WORKLOADS

TIMEOUT = 300
USUAL = ["--lineup", "usual", "--rounds", "1", "--steps", "2"]


class Replay:
    """Stands in for the launcher. A name's outcome is (seconds, losses, gathered), or an error."""

    def __init__(self, outcomes):
        self.outcomes, self.names = outcomes, []

    def run(self, job, *_):
        name, _, steps, _ = job.arguments
        self.names.append(name)
        outcome = self.outcomes.get(name, (9.0, 5.0, 1.0))
        if isinstance(outcome, RunFailed):
            raise outcome
        seconds, losses, gathered = outcome
        losses = losses if isinstance(losses, list) else [losses] * steps
        memory = {"peak_bytes": 2**30, "setup_peak_bytes": 1, "gathered": gathered}
        return [{"seconds": [seconds] * steps, "losses": losses, **memory}]


@pytest.fixture
def play(monkeypatch, tmp_path):
    """Runs the race on made-up outcomes, and returns its exit status and who ran, in order."""

    def run(outcomes, workload, *flags):
        replay = Replay(outcomes)
        monkeypatch.setattr(race, "RankLauncher", lambda *_: nullcontext(replay))
        monkeypatch.setattr(race.command, "require", lambda *_: None)
        searched = ["--searched", str(tmp_path / "searched.json")]
        return race.main(["--workloads", workload, *searched, *flags]), replay.names

    return run


@pytest.mark.parametrize(
    ("losses", "status"),
    [([5.0, 4.000001], 0), ([5.0, 4.01], 1), ([5.01, 4.0], 1), ([5.0, math.nan], 1)],
)
def test_losses_must_agree_at_every_step(play, capsys, losses, status):
    outcomes = {"zeroimpl": (1, losses, 1), "ddp": (1, [5, 4], 1), "compute": (1, [5, 5], 1)}
    assert play(outcomes, "tiny", *USUAL, "--only", *outcomes)[0] == status
    assert ("losses disagree on tiny: zeroimpl" in capsys.readouterr().err) == bool(status)


def test_one_that_fails_runs_no_more_and_the_others_are_reported(play, capsys):
    flags = ["--lineup", "usual", "--only", "zeroimpl", "ddp"]
    outcome = play({"zeroimpl": RunFailed("rank 1 crashed")}, "tiny", *flags)
    assert outcome == (1, ["zeroimpl", "ddp", "ddp"])
    output = capsys.readouterr()
    assert "error: tiny/zeroimpl failed: rank 1 crashed" in output.err and "| DDP " in output.out


def test_ratios_are_taken_against_zeroimpl_with_the_same_offload(play, capsys):
    seconds = {"zeroimpl": 1, "ddp": 3, "zeroimpl-nvme": 4, "deepspeed-nvme": 10}
    play({name: (s, 5.0, 1) for name, s in seconds.items()}, "tiny", *USUAL, "--only", *seconds)
    speeds = re.findall(r"([\d.]+)x \|", capsys.readouterr().out)
    assert speeds == ["1.00", "3.00", "1.00", "2.50"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("tiny --lineup usual --only dpp", "and not dpp"),
        ("bf16 --lineup usual", "trains in fp32"),
        ("tiny", "only for --lineup usual"),
        ("long --device simulated", "are for CPU ranks"),
        ("long --search --rounds 2", "leave out --rounds"),
        ("ulysses", "FSDP2 cannot split the tokens"),
        ("long --compile", "needs --device"),
        ("long --search --steps 1", "at least 2 steps"),
    ],
)
def test_options_that_do_not_go_together_are_refused(play, capsys, flags, message):
    with pytest.raises(SystemExit):
        play({}, *flags.split())
    assert message in capsys.readouterr().err


def test_the_race_takes_the_fastest_that_trains_right_and_the_fastest_that_releases(play, capsys):
    outcomes = {
        "deepspeed/persistent": (1.0, 5.1, 1.0),
        "deepspeed/leaves": (2.0, 5.0, 1.0),
        "deepspeed/released": (3.0, 5.0, 0.2),
        "deepspeed/released-leaves": (2.5, 5.0, 0.9),
        "fsdp2/grouped": (2.0, 5.0, 0.1),
        "zeroimpl/persistent": (1.0, 5.0, 1.0),
    }
    assert play(outcomes, "llama-deep", "--search")[0] == 0
    assert "DeepSpeed, persistent fails on llama-deep" in capsys.readouterr().out

    ours = ["zeroimpl", "zeroimpl-stock", "zeroimpl-sockets", "zeroimpl/persistent"]
    peers = ["deepspeed/default", "deepspeed/tuned", "deepspeed/released", "deepspeed/leaves"]
    peers += ["fsdp2/default", "fsdp2/grouped", "ddp"]
    assert play(outcomes, "llama-deep") == (0, [*ours, *peers] * 2)


def test_a_peer_that_cannot_run_is_reported_with_its_error(play, capsys):
    crash = RunFailed("rank 0 exited with status 1\n  [rank 0] [rank0]: TypeError: no experts")
    outcomes = dict.fromkeys(candidates_of("fsdp2", WORKLOADS["experts"]), crash)
    play(outcomes, "experts", "--search")
    capsys.readouterr()

    status, names = play(outcomes, "experts")
    assert status == 0 and "zeroimpl-sockets" in names
    assert "FSDP2 cannot run this: TypeError: no experts" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("workload", "loss", "status"), [("long", 5.002, 1), ("bf16", 5.002, 0), ("bf16", 5.05, 1)]
)
def test_the_tolerance_of_the_loss_fits_the_precision(play, workload, loss, status):
    play({}, workload, "--search")
    assert play({"zeroimpl": (1.0, loss, 0.3)}, workload)[0] == status


@pytest.mark.parametrize("text", ["", "[]", '{"long": 1}', '{"long": {"a": {"seconds": 1}}}'])
def test_a_search_leaves_a_file_that_is_not_its_own(play, tmp_path, capsys, text):
    (tmp_path / "searched.json").write_text(text)
    with pytest.raises(SystemExit):
        play({}, "long", "--search")
    assert "is not from --search" in capsys.readouterr().err
    assert (tmp_path / "searched.json").read_text() == text


def test_a_race_needs_a_search(play, capsys):
    with pytest.raises(SystemExit):
        play({}, "long")
    assert "run --search first" in capsys.readouterr().err


@pytest.fixture(scope="module")
def launcher():
    pytest.importorskip("transformers")
    with RankLauncher() as launcher:
        yield launcher


def test_zeroimpl_and_ddp_reach_the_same_loss_in_fresh_processes(tmp_path, capsys):
    pytest.importorskip("transformers")
    path, only = tmp_path / "bench.json", ["zeroimpl", "ddp"]
    status = race.main([*USUAL, "--workloads", "tiny", "--only", *only, "--json", str(path)])

    assert status == 0, capsys.readouterr().err
    contestants = json.loads(path.read_text())["races"]["tiny"]["contestants"]
    assert list(contestants) == only
    for contestant in contestants.values():
        (run,) = contestant["runs"]
        assert len(run["seconds"]) == 2
        assert run["losses"][-1] < run["losses"][0]


def test_a_crash_shows_the_ranks_error(launcher):
    with pytest.raises(RunFailed, match=r"(?s)exited with status 1.*KeyError: 'absent'"):
        launcher.run(training_job("absent", "tiny", steps=2), TIMEOUT)


def test_forked_ranks_accumulate_to_the_same_loss(launcher, monkeypatch, tmp_path, capsys):
    monkeypatch.setattr(race, "RankLauncher", lambda *_: nullcontext(launcher))
    workload, searched, out = "tiny-accumulation", tmp_path / "searched.json", tmp_path / "out.json"
    trials = {name: {"error": "untried"} for name in candidates_of("fsdp2", WORKLOADS[workload])}
    searched.write_text(
        json.dumps({workload: trials | {"fsdp2/kept": {"seconds": 1, "gathered": 1}}})
    )
    flags = f"--workloads {workload} --libraries fsdp2 ddp --rounds 1 --steps 2".split()

    assert race.main([*flags, "--searched", str(searched), "--json", str(out)]) == 0
    found = json.loads(out.read_text())["races"][workload]["contestants"]
    assert {name: row["gathered"] for name, row in found.items()} == {"fsdp2/kept": 1, "ddp": 1}
    assert "| FSDP2, kept " in capsys.readouterr().out


def test_ranks_that_share_a_sequence_reach_the_loss_of_the_whole(launcher):
    split, whole = (
        [rank["losses"] for rank in launcher.run(training_job(name, "ulysses-tiny", 2), TIMEOUT)]
        for name in ("zeroimpl/persistent", "ddp")
    )
    assert split[0] == split[1] == pytest.approx(whole[0], rel=1e-5)


class Bigram(nn.Embedding):
    def forward(self, input_ids, labels):
        logits = super().forward(input_ids[:, :-1]).transpose(1, 2)
        return SimpleNamespace(loss=nn.functional.cross_entropy(logits, labels[:, 1:]))


def test_accumulation_trains_as_one_large_batch():
    accumulating = replace(WORKLOADS["tiny-accumulation"], architecture=lambda n: Bigram(n, n))
    weights = []
    for workload in (accumulating, replace(accumulating, accumulation=1, sequences=4)):
        model = workload.model()
        step = pytorch_step(model, workload)
        weights.append([*(step(batch) for batch in workload.batches(0, 2)), model.weight])
    torch.testing.assert_close(*weights, rtol=0, atol=2e-6)


@pytest.mark.parametrize(("persistent", "live"), [(30, 5), (5, 30)])
def test_stage_3_fails_unless_it_releases(persistent, live):
    units = [
        SimpleNamespace(numel=persistent, persistent=True),
        SimpleNamespace(numel=100 - persistent, persistent=False),
    ]
    stats = SimpleNamespace(peak_live_parameters=live)
    step = SimpleNamespace(
        engine=SimpleNamespace(plan=SimpleNamespace(units=units), stats=lambda: stats)
    )
    gathered = GatheredShare(nn.Module(), step, CONTESTANTS["zeroimpl"], WORKLOADS["llama-deep"])
    with pytest.raises(RuntimeError, match="held 35% of the weights"):
        gathered.checked_share()


@pytest.mark.parametrize("losses", [[3.0, 2.0, 2.0], [3.0, float("nan")]])
def test_a_skipped_update_on_the_fake_group_fails(losses):
    with pytest.raises(RuntimeError, match="skipped"):
        overhead.require_updates(losses)


def test_host_time_subtracts_each_steps_own_neighbour():
    run = {"step": [10, 30], "passes": [2, 22], "plain": [6, 26], "gathered": 0.1}
    found = overhead.host_time_summary("", [run], layers=2)
    assert (found["quartile_seconds"], found["above_plain_seconds"]) == ([4, 4], 2)


def test_scaling_is_given_for_each_layer():
    depths = [scaling.summary(n, [[dict.fromkeys(scaling.COLUMNS, n * n)]]) for n in (2, 6)]
    assert "36,000 (6000.00; 3.00x)" in scaling.table(depths)


@pytest.mark.parametrize(
    ("key", "rise"), [("bytes", 2**16), ("files", 0.05), ("threads", 0.05), ("time", 0.01)]
)
def test_the_soak_fails_on_growth_but_not_on_warm_up_or_a_spike(key, rise):
    flat = [dict.fromkeys(soak.WATCHED, 1) for _ in range(100)]
    flat[0][key], flat[-1][key] = 0, 2**40
    growing = [sample | {key: 1 + index * rise} for index, sample in enumerate(flat)]

    (message,) = soak.growth([flat, growing])
    assert message.startswith(soak.WATCHED[key].heading) and message.endswith("on rank 1")


@pytest.mark.parametrize("name", PROBES)
def test_the_probes_of_the_overhead_run(launcher, name):
    for rank in launcher.run(training_job(name, "tiny", 2), TIMEOUT):
        assert len(set(rank["losses"])) == 2


def test_host_time_runs_on_the_fake_group(launcher, monkeypatch, capsys):
    monkeypatch.setattr(overhead, "RankLauncher", lambda: nullcontext(launcher))
    flags = "--measure host-time --only zeroimpl --layers 16 --rounds 1 --steps 2"
    assert overhead.main(flags.split()) == 0, capsys.readouterr().err


def test_tracing_is_timed_in_each_mode(launcher):
    for seconds in launcher.run(Job(f"{overhead.__name__}:measure_tracing", [1, 2]), TIMEOUT):
        assert [len(values) for values in seconds.values()] == [2, 2, 2]
