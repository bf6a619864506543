"""Runs a job on fresh rank processes, and never leaves one of them behind.

`run_ranks` starts `rank.py` once for each rank, in a temporary folder that holds the rendezvous
file, the logs and the results. If a rank fails or time runs out, it kills the others and raises.
"""

import contextlib
import json
import os
import signal
import subprocess
import sys
import sysconfig
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

RANKS = 2
FAKE_RANKS = 8  # the size of the job that one process on the fake backend is a rank of
ROOT = Path(__file__).resolve().parents[2]
LOG_LINES = 25  # of each failed rank, in the error
SWAP_VARIABLE = "ZEROIMPL_BENCH_SWAP"


class RunFailed(Exception):
    """A rank crashed or did not finish in time."""


class RunTimedOut(RunFailed):
    """The ranks were still running at the timeout, and have been killed."""


@dataclass(frozen=True)
class Rig:
    """The number of ranks in a run, and what they run on."""

    device: str = "cpu"  # or "cuda" or "simulated"
    backend: str = "gloo"
    ranks: int = RANKS
    threads: int = 1

    def describe(self) -> str:
        ranks = f"{self.ranks} rank{'s' * (self.ranks > 1)}"
        return f"{ranks} of {self.threads} thread{'s' * (self.threads > 1)} on {self.backend}"


CPU_RANKS = Rig()


class Job(NamedTuple):
    """The function that each rank calls. Its arguments and its result travel as JSON."""

    function: str  # as "module:name"
    arguments: list[Any]


def swap_directory() -> str:
    """Where swap files go. It is in the clone by default, since /tmp may be held in RAM."""
    directory = os.environ.get("ZEROIMPL_BENCH_DISK") or str(ROOT / "build" / "swap")
    os.makedirs(directory, exist_ok=True)
    return directory


def run_swap_directory() -> str:
    """On a rank: this run's own folder in `swap_directory`, which is removed after the run."""
    return os.environ[SWAP_VARIABLE]


def run_ranks(job: Job, timeout: float, rig: Rig = CPU_RANKS, start: Any = None) -> list[Any]:
    """Return each rank's result. `start` replaces `running` as the way to start a rank."""
    with tempfile.TemporaryDirectory(prefix="zeroimpl-bench-") as name:
        folder = Path(name)
        arguments = [job.function, json.dumps(job.arguments), rig.device, rig.backend, name]
        with contextlib.ExitStack() as stack:
            arguments.append(stack.enter_context(tempfile.TemporaryDirectory(dir=swap_directory())))
            command = ["-m", "benchmarks.harness.rank", *arguments]
            processes = [
                stack.enter_context((start or running)(command, folder / f"{rank}.log", rig, rank))
                for rank in range(rig.ranks)
            ]
            wait_for(processes, timeout, folder, rig)
        return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(rig.ranks)]


@contextlib.contextmanager
def running(
    arguments: list[str], log: Path, rig: Rig, rank: int = 0
) -> Iterator[subprocess.Popen[bytes]]:
    """Start Python with a rank's environment. It is killed if it outlasts the block."""
    with log.open("wb") as file:
        process = subprocess.Popen(
            [sys.executable, *arguments],
            cwd=ROOT,
            env=environment(rig, rank),
            stdin=subprocess.DEVNULL,
            stdout=file,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
    try:
        yield process
    finally:
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGKILL)  # the group includes any compiler it started
            process.wait()


def stop_ranks_on_signals() -> None:
    """Turn signals into SystemExit, whose unwinding kills the ranks.

    They have sessions of their own, so a signal from the terminal does not reach them.
    """
    for number in (signal.SIGHUP, signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda received, _: sys.exit(128 + received))


def environment(rig: Rig, rank: int) -> dict[str, str]:
    on_gpu = {"DS_ACCELERATOR": "cuda", "NCCL_SOCKET_IFNAME": "lo"}
    on_cpu = {"DS_ACCELERATOR": "cpu", "CUDA_VISIBLE_DEVICES": ""}
    return {
        **os.environ,
        **(on_gpu if rig.device == "cuda" else on_cpu),
        "RANK": str(rank),
        "LOCAL_RANK": str(rank),
        "WORLD_SIZE": str(rig.ranks),
        "LOCAL_WORLD_SIZE": str(rig.ranks),
        "OMP_NUM_THREADS": str(rig.threads),
        "MKL_NUM_THREADS": str(rig.threads),
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        "TRANSFORMERS_VERBOSITY": "error",
        "PYTHONUNBUFFERED": "1",
        # DeepSpeed compiles its operators on first use, and looks for ninja on the PATH.
        "PATH": os.pathsep.join([sysconfig.get_path("scripts"), *os.get_exec_path()]),
    }


def wait_for(
    processes: list[subprocess.Popen[bytes]], timeout: float, folder: Path, rig: Rig
) -> None:
    """Wait until all ranks have succeeded, or raise with the end of the logs in `folder`."""
    deadline = time.monotonic() + timeout
    while (codes := [process.poll() for process in processes]) != [0] * len(processes):
        if any(codes):
            crashed = [rank for rank, code in enumerate(codes) if code]
            reason = ", ".join(f"rank {rank} {_ending(codes[rank])}" for rank in crashed)
            raise RunFailed(reason + _logs(folder, crashed))
        if time.monotonic() > deadline:
            late = [rank for rank, code in enumerate(codes) if code is None]
            for rank in late:
                processes[rank].send_signal(signal.SIGUSR1)  # which makes it log its stack
            time.sleep(0.2)
            reason = f"still running after {timeout:.0f} s"
            reason += "; on a slow machine, raise --timeout" * (rig == CPU_RANKS)
            raise RunTimedOut(reason + _logs(folder, late))
        time.sleep(0.1)


def _ending(code: int) -> str:
    if code == -signal.SIGKILL:
        return "was killed, perhaps for lack of memory"
    return f"died of signal {-code}" if code < 0 else f"exited with status {code}"


def _logs(folder: Path, ranks: list[int]) -> str:
    return "".join(
        f"\n  [rank {rank}] {line}"
        for rank in ranks
        for line in (folder / f"{rank}.log").read_text(errors="replace").splitlines()[-LOG_LINES:]
    )
