"""A job that is told to leave, or loses a rank, goes on later as if it had not."""

import itertools
import multiprocessing
import os
import signal
import subprocess
import sys
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from counting import build, count, counted
from oracle import config
from paths import SUPPORT
from ranks import on_ranks, run
from restarted_job import STEPS, settings
from resuming import Run, assert_identical


@pytest.mark.parametrize("reason", ["signal", "kill switch", "time limit"])
@on_ranks(2)
def test_all_ranks_save_the_same_step_and_exit(tmp_path, reason):
    """Only rank 1 has the reason, and it comes in the middle of an accumulation window."""
    this, rank = Run(config(3, gradient_accumulation_steps=2)), dist.get_rank()
    engine, handler = this.engine, signal.getsignal(signal.SIGTERM)
    this.train(2 * (reason == "time limit"))
    leaving = engine.save_before_leaving(
        tmp_path / "run",
        time_limit=0 if rank and reason == "time limit" else 3600,
        kill_switch=tmp_path / f"stop{rank}",
        client_state=lambda: {"at": engine.micro_steps},
        exit_code=3,
    )
    with pytest.raises(SystemExit, match="3"), leaving:
        for _ in range(10):
            if rank and engine.micro_steps == 2 and reason == "signal":
                signal.raise_signal(signal.SIGTERM)
            if rank and engine.micro_steps == 2 and reason == "kill switch":
                (tmp_path / "stop1").touch()
            this.train(1)
    assert signal.getsignal(signal.SIGTERM) == handler
    assert sorted(os.listdir(tmp_path / "run")) == ["global_step2", "latest"]
    resumed = Run(config(3, gradient_accumulation_steps=2), seed=1)
    assert resumed.engine.load_checkpoint(tmp_path / "run")[1] == {"at": 4}
    losses = resumed.train(2)
    unbroken = Run(config(3, gradient_accumulation_steps=2))
    assert unbroken.train(6)[4:] == losses
    assert_identical(resumed.state(), unbroken.state())


@on_ranks(2)
def test_without_a_reason_nothing_is_saved_and_a_late_signal_is_one(tmp_path):
    engine = build(async_save=True)
    with engine.save_before_leaving(tmp_path, kill_switch=tmp_path / "stop"):
        count(engine, 2)
    assert not os.listdir(tmp_path)
    with pytest.raises(SystemExit), engine.save_before_leaving(tmp_path, signals=[signal.SIGUSR1]):
        count(engine)
        if dist.get_rank() == 0:
            signal.raise_signal(signal.SIGUSR1)
    assert (tmp_path / "latest").read_text() == "global_step3"
    assert counted(count(engine)) == 4


@on_ranks(2)
def test_a_failed_save_in_the_background_does_not_prevent_the_last(tmp_path):
    (tmp_path / "file").touch()
    (engine := build()).save_checkpoint(tmp_path / "file", async_save=True)
    with pytest.raises(SystemExit), engine.save_before_leaving(tmp_path, time_limit=0):
        count(engine)
    assert (tmp_path / "latest").read_text() == "global_step1"


@on_ranks(2)
def test_bad_arguments_raise_on_every_rank(tmp_path):
    engine = build()
    for arguments, message in [
        ({"time_limit": -1}, "time_limit must be"),
        ({"client_state": {}}, "must be a function"),
        ({"signals": [signal.SIGKILL]}, "SIGKILL"),
        ({"save_dir": "s3://bucket"}, "not a directory's path"),
    ]:
        given = {"save_dir": tmp_path} | (arguments if dist.get_rank() else {})
        with pytest.raises(Exception, match=message), engine.save_before_leaving(**given):
            pass
    assert counted(count(engine)) == 1


def fork_and_terminate():
    if (child := os.fork()) == 0:
        os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(60)
        os._exit(0)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


class Pids(torch.utils.data.Dataset):
    def __getitem__(self, _):
        return os.getpid()


@on_ranks(1)
def test_a_loaders_workers_outlast_a_signal_to_the_whole_job(tmp_path):
    engine, loader = (
        build(),
        torch.utils.data.DataLoader(
            Pids(), sampler=range(99), num_workers=1, multiprocessing_context="fork"
        ),
    )
    may_have_children = mock.patch.dict(multiprocessing.current_process()._config, daemon=False)
    with may_have_children, pytest.raises(SystemExit), engine.save_before_leaving(tmp_path):
        assert fork_and_terminate() == -signal.SIGTERM
        worker = next(batches := iter(loader)).item()
        subprocess.run(f"kill {worker} {os.getpid()}", shell=True, check=True)
        assert [pid.item() for pid in itertools.islice(batches, 9)] == [worker] * 9
        count(engine)
    assert (tmp_path / "latest").read_text() == "global_step1"
    (process,) = multiprocessing.active_children()
    process.terminate()
    process.join(60)
    assert process.exitcode == 0


def unbroken():
    (this := Run(settings())).train(STEPS)
    return this.state()


def test_torchrun_restarts_a_job_that_loses_a_rank(tmp_path):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    script = SUPPORT / "restarted_job.py"
    done = subprocess.run(
        [*launcher, "--max-restarts=1", script, tmp_path],
        capture_output=True,
        text=True,
        timeout=400,
    )
    assert done.returncode == 0, done.stderr
    resumed_at, state = torch.load(tmp_path / "end.pt")
    assert resumed_at in (2, 4)
    assert_identical(state, run(2, unbroken)[0])
