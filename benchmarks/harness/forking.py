"""Forks ranks from a server process that has done the imports, which take longer than many a run.

A server never trains, so every rank starts from the same state. There is one for each set of
libraries, so that no contestant's memory includes a rival's library. A forked rank's resident set
is smaller than a fresh one's, by the pages of the libraries' code that only importing them reads.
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

from benchmarks.harness import launch
from benchmarks.harness.launch import CPU_RANKS, Job, Rig, RunFailed

PRELOADED = [
    "benchmarks.harness.rank",
    "torch.distributed.fsdp",
    *(f"transformers.models.{name}.modeling_{name}" for name in ("gpt2", "llama", "mixtral")),
]


class RankLauncher(contextlib.ExitStack):
    """Runs jobs on forked ranks, or with `fresh` on new processes. Closing it ends its servers."""

    def __init__(self, fresh: bool = False) -> None:
        super().__init__()
        self._fresh = fresh
        self._servers: dict[tuple[str, ...], Connection] = {}

    def run(
        self, job: Job, timeout: float, rig: Rig = CPU_RANKS, packages: Iterable[str] = ()
    ) -> list[Any]:
        """As `launch.run_ranks`. `packages` are those that the job imports."""
        if self._fresh:
            return launch.run_ranks(job, timeout, rig)
        key = tuple(sorted(set(packages) - {"torch", "transformers", "zeroimpl"}))
        if key not in self._servers:
            self._servers[key] = self._start_server(key)
        try:
            self._servers[key].send((job, timeout, rig))
            outcome = self._servers[key].recv()
        except (EOFError, OSError):
            del self._servers[key]
            raise RunFailed("the process that forks the ranks has ended") from None
        if isinstance(outcome, RunFailed):
            raise outcome
        return outcome

    def _start_server(self, packages: tuple[str, ...]) -> Connection:
        ours, theirs = multiprocessing.Pipe()
        with theirs:
            process = subprocess.Popen(
                [sys.executable, "-m", __name__, str(theirs.fileno()), *packages],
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
    """A forked rank, with the two methods of `Popen` that `launch.wait_for` needs."""

    def poll(self) -> int | None:
        return self.exitcode

    def send_signal(self, number: int) -> None:
        os.kill(self.pid, number)


def _run_as_rank(command: list[str], log: Path, rig: Rig, rank: int) -> None:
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
    process = _Forked(target=_run_as_rank, args=(command, log, rig, rank))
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
        os._exit(stop.code)  # skips the interpreter's shutdown, which takes a second with torch
