"""The training benchmark runs, and refuses a race that was not run at the same loss."""

import json
import math
from pathlib import Path

import pytest

from benchmarks import train
from benchmarks.launch import RunFailed, launch
from benchmarks.results import Run, Summary

pytest.importorskip("transformers")

TINY = ["--workload", "tiny", "--rounds", "1", "--steps", "2"]


def run_with(*losses: float) -> Run:
    return Run(seconds=[1.0, 2.0], losses=list(losses), peak_bytes=2**30, setup_peak_bytes=2**29)


def fake_launch(monkeypatch: pytest.MonkeyPatch, outcomes: dict[str, Run | RunFailed]) -> None:
    def replay(name: str, *_: object) -> Run:
        if isinstance(outcome := outcomes[name], RunFailed):
            raise outcome
        return outcome

    monkeypatch.setattr(train, "launch", replay)


def test_zeroimpl_and_ddp_reach_the_same_loss(
    tmp_path: Path, capsys: pytest.CaptureFixture[str]
) -> None:
    path = tmp_path / "bench.json"
    status = train.main([*TINY, "--only", "zeroimpl", "ddp", "--json", str(path)])

    output = capsys.readouterr()
    assert status == 0, output.err
    assert "| zeroimpl stage 3 " in output.out and "| DDP " in output.out
    contestants = json.loads(path.read_text())["contestants"]
    assert list(contestants) == ["zeroimpl", "ddp"]
    for contestant in contestants.values():
        (run,) = contestant["runs"]
        assert len(run["seconds"]) == 2
        assert run["losses"][-1] < run["losses"][0]


@pytest.mark.parametrize(
    ("losses", "status"),
    [((5.0, 4.000001), 0), ((5.0, 4.01), 1), ((5.01, 4.0), 1), ((5.0, math.nan), 1)],
)
def test_losses_must_agree_at_every_step(
    losses: tuple[float, ...],
    status: int,
    monkeypatch: pytest.MonkeyPatch,
    capsys: pytest.CaptureFixture[str],
) -> None:
    outcomes = {"zeroimpl": run_with(*losses), "ddp": run_with(5, 4), "compute": run_with(5, 5)}
    fake_launch(monkeypatch, outcomes)

    assert train.main([*TINY, "--only", *outcomes]) == status
    assert ("losses disagree: zeroimpl" in capsys.readouterr().err) == bool(status)


def test_the_others_are_reported_when_one_fails(
    monkeypatch: pytest.MonkeyPatch, capsys: pytest.CaptureFixture[str]
) -> None:
    fake_launch(monkeypatch, {"zeroimpl": RunFailed("rank 1 crashed"), "ddp": run_with(5, 4)})

    assert train.main([*TINY, "--only", "zeroimpl", "ddp"]) == 1
    output = capsys.readouterr()
    assert "zeroimpl failed: rank 1 crashed" in output.err
    assert "| DDP " in output.out


def test_a_run_past_its_timeout_is_stopped() -> None:
    with pytest.raises(RunFailed, match="raise --timeout"):
        launch("ddp", "tiny", steps=2, warmup=0, timeout=0)


def test_summary_leaves_out_warmup_and_takes_the_largest_rank() -> None:
    ranks = [
        {"seconds": [90, 1, 3], "losses": [9, 8, 6], "peak_bytes": 7, "setup_peak_bytes": 1},
        {"seconds": [90, 1, 3], "losses": [9, 8, 4], "peak_bytes": 9, "setup_peak_bytes": 1},
    ]
    summary = Summary.of([Run.from_ranks(ranks, warmup=1)])
    assert (summary.median_seconds, summary.peak_bytes, summary.final_loss) == (2, 9, 5)
