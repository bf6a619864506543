"""Forks ranks from a process that has done the imports, which take longer than many a run.

That parent never trains, so every rank starts from the same state. There is one for each set of
libraries, so that nobody pays for a rival's. A forked rank's resident set lacks the pages of the
libraries' code that only importing them reads.
"""

import contextlib
import importlib
import multiprocessing
import os
import signal
import subprocess
import sys
from collections.abc import Iterable, Iterator
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from benchmarks import launch
from benchmarks.launch import CPU_RANKS, Job, Rig, RunFailed

PRELOADED = [
    "benchmarks.rank",
    "torch.distributed.fsdp",
    *(f"transformers.models.{name}.modeling_{name}" for name in ("gpt2", "llama", "mixtral")),
]


class Forker(contextlib.ExitStack):
    """Runs jobs as `launch.run_ranks` does, which with `fresh` it simply calls."""

    def __init__(self, timeout: float, fresh: bool = False) -> None:
        super().__init__()
        self._timeout, self._fresh = timeout, fresh
        self._parents: dict[tuple[str, ...], Connection] = {}

    def run(self, job: Job, packages: Iterable[str] = (), rig: Rig = CPU_RANKS) -> list[Any]:
        if self._fresh:
            return launch.run_ranks(job, self._timeout, rig)
        key = tuple(sorted(set(packages) - {"torch", "zeroimpl"}))
        if key not in self._parents:
            self._parents[key] = self._start(key)
        try:
            self._parents[key].send((job, self._timeout, rig))
            outcome = self._parents[key].recv()
        except (EOFError, OSError):
            del self._parents[key]
            raise RunFailed("the process that forks the ranks has ended") from None
        if isinstance(outcome, RunFailed):
            raise outcome
        return outcome

    def _start(self, packages: tuple[str, ...]) -> Connection:
        ours, theirs = multiprocessing.Pipe()
        with theirs:
            process = subprocess.Popen(
                [sys.executable, "-m", "benchmarks.forking", str(theirs.fileno()), *packages],
                cwd=launch.ROOT,
                env=launch.environment(CPU_RANKS, 0),
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        self.enter_context(ours)
        self.callback(process.wait)
        self.callback(process.terminate)
        return ours


class _Forked(multiprocessing.get_context("fork").Process):
    """A rank, with the two methods of `Popen` that `launch.wait_for` needs."""

    def poll(self) -> int | None:
        return self.exitcode

    def send_signal(self, number: int) -> None:
        os.kill(self.pid, number)


def _become_rank(command: list[str], log: Path, rig: Rig, rank: int) -> None:
    os.setsid()
    with log.open("ab") as file:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(file.fileno(), stream.fileno())
    os.environ.update(launch.environment(rig, rank))
    _, module, *arguments = command
    importlib.import_module(module).main(*arguments)


@contextlib.contextmanager
def _forked(command: list[str], log: Path, rig: Rig, rank: int) -> Iterator[_Forked]:
    log.touch()
    process = _Forked(target=_become_rank, args=(command, log, rig, rank))
    process.start()
    try:
        yield process
    finally:
        if process.is_alive():
            with contextlib.suppress(ProcessLookupError):  # it may not lead a group yet
                os.killpg(process.pid, signal.SIGKILL)
            process.kill()
        process.join()


def serve(connection: Connection, packages: list[str]) -> None:
    for name in (*PRELOADED, *packages):
        importlib.import_module(name)
    with contextlib.suppress(EOFError):
        while True:
            request = connection.recv()
            try:
                connection.send(launch.run_ranks(*request, start=_forked))
            except RunFailed as error:
                connection.send(error)


if __name__ == "__main__":
    launch.stop_ranks_on_signals()
    try:
        serve(Connection(int(sys.argv[1])), sys.argv[2:])
    except SystemExit as stop:
        os._exit(stop.code)  # taking torch apart takes a second
