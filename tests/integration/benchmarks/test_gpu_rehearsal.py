"""`make gpu`, `make gpu-test` and `make gpu-bench` run, small, on the simulated device."""

import ast
import json
import os
import re
import subprocess
import sys
from contextlib import nullcontext
from types import SimpleNamespace

import pytest
from paths import ROOT

from benchmarks.harness.launch import RunFailed, RunTimedOut
from benchmarks.training import gpu_races, race, runner

pytest.importorskip("transformers")


def rehearse(target, arguments):
    settings = ["DEVICE=simulated", f"GPU_PYTHON={sys.executable}", f"ARGS={arguments}"]
    outer = ("MAKE", "MFLAGS", "PYTEST_")
    environment = {key: value for key, value in os.environ.items() if not key.startswith(outer)}
    done = subprocess.run(
        ["make", *target.split(), *settings],
        cwd=ROOT,
        env=environment,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_the_wheels_hold_every_dependency_that_the_machine_may_lack():
    listed = re.search(r"(?ms)^dependencies = (\[.*?\])", (ROOT / "pyproject.toml").read_text())
    needed = {one for one in ast.literal_eval(listed[1]) if not one.startswith(("torch", "numpy"))}
    words = rehearse("gpu-wheels --dry-run", "").replace("'", "").split()
    assert needed and needed <= set(words)


def test_gpu_runs_real_cases_and_resumes_down_to_the_test(tmp_path):
    name, state = "simulated1/clusters", tmp_path / "state.json"
    output = rehearse(f"gpu RESULTS={tmp_path}", f"--only {name} bench/kernel")
    count = int(re.search(rf"passed +{name} .* (\d+) passed", output)[1])
    assert re.search(r"(?s)Bars for simulated.*over a copy's: \d", output)

    saved = json.loads(state.read_text())  # as if the time had run out before the last test
    saved["cases"][name]["status"] = "unfinished"
    saved["cases"][name]["notes"].popitem()
    state.write_text(json.dumps(saved))
    output = rehearse(f"gpu RESULTS={tmp_path} RESUME={state}", f"--only {name} bench/kernel")
    assert "passed: bench/kernel" not in output
    assert re.search(rf"passed +{name} .* {count} passed", output)
    assert f"1 passed, {count - 1} deselected" in (tmp_path / "output.log").read_text()


def test_gpu_trains_a_long_sequence(tmp_path):
    output = rehearse(f"gpu RESULTS={tmp_path}", "--only long-context/256k")
    assert "A step of 136 tokens: " in output and "passed: long-context/256k" in output


def test_gpu_test():
    chosen = "not compile and not scripts"  # The lost peer's test starts the same script.
    output = rehearse("gpu-test", f"--small -k '{chosen}' -p no:cacheprovider")
    assert int(re.search(r"(\d+) passed", output)[1]) >= 10


def test_gpu_bench():
    output = rehearse("gpu-bench", "--only kernel 1b/zeroimpl-stock 1b/pytorch")
    assert re.search(r"bandwidth over a copy's: \d", output)
    assert re.search(r"collectives forced on: \d", output)
    assert "| Plain PyTorch" in output and "GPU: simulated" in output


@pytest.fixture
def play(monkeypatch, capsys):
    """Runs the benchmark on made-up outcomes and a clock of its own. Each run takes 40 s."""

    def run_race(outcomes, *arguments):
        clock = [0.0]

        def run(job, timeout, *_):
            name, _, steps, _ = job.arguments
            outcome = outcomes.get(name, 1.0)
            if outcome == "hangs" or timeout < 40:
                clock[0] += timeout
                raise RunTimedOut("still running")
            clock[0] += 40
            if isinstance(outcome, Exception):
                raise outcome
            seconds, loss = outcome if isinstance(outcome, tuple) else (outcome, 5.0)
            memory = {"peak_bytes": 2**30, "setup_peak_bytes": 1, "peak_device_bytes": 3 * 2**30}
            return [{"seconds": [seconds] * steps, "losses": [loss] * steps, **memory}]

        monkeypatch.setattr(race, "RankLauncher", lambda _: nullcontext(SimpleNamespace(run=run)))
        monkeypatch.setattr(race.command, "require", lambda *_: None)
        monkeypatch.setattr(runner, "monotonic", lambda: clock[0])
        monkeypatch.setattr(gpu_races, "find_gpus", lambda _: (1, "a card"))
        monkeypatch.setattr(gpu_races, "BUILD", "")
        status = race.main(["--device", "cuda", "--only", "1b", "3b", *arguments])
        return status, "".join(capsys.readouterr()), clock[0]

    return run_race


def test_ratios_are_taken_against_the_fastest_rival(play):
    seconds = {"pytorch": 0.99, "pytorch-autocast": 2.0, "zeroimpl-stock": 1.1}
    status, output, _ = play(seconds | {"deepspeed-gpu-host": 3.0, "deepspeed-reflow": 1.6})
    assert status == 0
    assert "plain PyTorch: 0.990, meets" in output and "forced on: 0.900, MISSES" in output
    assert "DeepSpeed's: 1.600, meets" in output
    assert "GPU: a card" in output and "3,072 |" in output


@pytest.mark.parametrize("outcome", ["hangs", RunFailed("rank 0 crashed"), (1.0, 5.2)], ids=str)
def test_a_bad_run_fails_the_benchmark_and_spares_the_others(play, outcome):
    status, output, _ = play({"zeroimpl-stock": outcome})
    assert status == 1
    assert re.search(r"^error: .*zeroimpl-stock", output, re.MULTILINE)
    assert "plain PyTorch: 1.000" in output and "| FSDP2, host offload" in output


@pytest.mark.parametrize(("seconds", "status"), [(230, 0), (130, 1)])
def test_what_does_not_fit_in_the_time_is_named(play, seconds, status):
    actual, output, taken = play({}, "--seconds", str(seconds))
    assert taken <= seconds and actual == status
    assert re.search(r"--only .*1b/deepspeed-gpu .*3b/fsdp2-gpu-host", output)
    assert ("not measured: Host offload" in output) == bool(status)


def test_gpus_get_a_rank_each_and_a_single_one_is_also_shared():
    def rigs(gpus):
        return {
            (one.rig.backend, one.rig.ranks) for one in gpu_races.plan("cuda", gpus)[0].values()
        }

    assert rigs(4) == {("nccl", 4)} and rigs(1) == {("nccl", 1), ("gloo", 2)}
    assert gpu_races.plan("cuda", 1)[1] == gpu_races.ORDER
