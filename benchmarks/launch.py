"""Runs one contestant once, in fresh processes, and never leaves one of them behind."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import sysconfig
import tempfile
import time
from pathlib import Path

from benchmarks.results import Run

RANKS = 2
ROOT = Path(__file__).resolve().parent.parent
LOG_LINES = 25


class RunFailed(Exception):
    """A rank crashed or did not finish in time."""


def swap_directory() -> str:
    """Where swap files go. It is in the clone by default, since /tmp may be held in RAM."""
    directory = os.environ.get("ZEROIMPL_BENCH_DISK") or str(ROOT / "build" / "swap")
    os.makedirs(directory, exist_ok=True)
    return directory


def launch(contestant: str, workload: str, steps: int, warmup: int, timeout: float) -> Run:
    with tempfile.TemporaryDirectory(prefix="zeroimpl-bench-") as name:
        folder = Path(name)
        arguments = [contestant, workload, str(warmup + steps), name]
        with contextlib.ExitStack() as stack:
            arguments.append(stack.enter_context(tempfile.TemporaryDirectory(dir=swap_directory())))
            processes = []
            for rank in range(RANKS):
                processes.append(_start(rank, arguments, folder))
                stack.callback(_stop, processes[-1])
            _wait(processes, timeout, folder)
        ranks = [json.loads((folder / f"{rank}.json").read_text()) for rank in range(RANKS)]
    return Run.from_ranks(ranks, warmup)


def _environment(rank: int) -> dict[str, str]:
    return os.environ | {
        "RANK": str(rank),
        "LOCAL_RANK": str(rank),
        "WORLD_SIZE": str(RANKS),
        "LOCAL_WORLD_SIZE": str(RANKS),
        "OMP_NUM_THREADS": "1",
        "MKL_NUM_THREADS": "1",
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        "CUDA_VISIBLE_DEVICES": "",
        "DS_ACCELERATOR": "cpu",
        "TRANSFORMERS_VERBOSITY": "error",
        "PYTHONUNBUFFERED": "1",
        # DeepSpeed compiles its operators on first use, and looks for ninja on the PATH.
        "PATH": os.pathsep.join([sysconfig.get_path("scripts"), *os.get_exec_path()]),
    }


def _start(rank: int, arguments: list[str], folder: Path) -> subprocess.Popen[bytes]:
    with (folder / f"{rank}.log").open("wb") as log:
        return subprocess.Popen(
            [sys.executable, "-m", "benchmarks.rank", *arguments],
            cwd=ROOT,
            env=_environment(rank),
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )


def _stop(process: subprocess.Popen[bytes]) -> None:
    if process.poll() is None:
        os.killpg(process.pid, signal.SIGKILL)  # the group includes any compiler it started
        process.wait()


def _wait(processes: list[subprocess.Popen[bytes]], timeout: float, folder: Path) -> None:
    deadline = time.monotonic() + timeout
    while (codes := [process.poll() for process in processes]) != [0] * len(processes):
        if any(codes):
            crashed = [rank for rank, code in enumerate(codes) if code]
            reason = ", ".join(f"rank {rank} {_ending(codes[rank])}" for rank in crashed)
            raise RunFailed(reason + _logs(folder, crashed))
        if time.monotonic() > deadline:
            running = [rank for rank, code in enumerate(codes) if code is None]
            reason = f"still running after {timeout:g} s; on a slow machine, raise --timeout"
            raise RunFailed(reason + _logs(folder, running))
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
