"""Running one trial under the launcher's agent, and leaving nothing of it alive."""

import ctypes
import multiprocessing
import os
import signal
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from zeroimpl.launch import agent, job, rank
from zeroimpl.launch.job import Job, LaunchError, exit_status
from zeroimpl.tools.tune.notes import LAST, Note, of_kind, read_notes
from zeroimpl.tools.tune.verdict import Ending, Terms, is_over_limit

LOG = "output.log"

_PR_SET_CHILD_SUBREAPER = 36
_POLL = 0.2
_GRACE = 2.0  # seconds for the other ranks to say why they have stopped too
_TIME_TO_REPORT = 40.0  # torchrun gives a dead rank's peers 30 s
_TIME_TO_DIE = 60.0


@dataclass
class Trial:
    job: Job
    folder: Path
    terms: Terms
    patience: float
    """The most seconds without a note."""
    check_interrupt: Callable[[], None]
    longest_silence: float = 0.0

    def run(self) -> tuple[dict[int, list[Note]], Ending]:
        _adopt_orphans()
        others = set(psutil.Process().children(recursive=True))
        # A forked agent need not import torch again.
        process = multiprocessing.get_context("fork").Process(
            target=self._be_the_agent, args=(os.getpid(),)
        )
        process.start()
        try:
            ending = self._wait(process)
            return read_notes(self.folder), ending
        finally:
            _kill_all_but(others, process)

    def _be_the_agent(self, tuner: int) -> None:
        rank.die_with(tuner)
        os.setsid()  # so that Ctrl-C reaches only the tuner
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        output = os.open(self.folder / LOG, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
        for stream in (1, 2):
            os.dup2(output, stream)
        sys.stdout, sys.stderr = sys.__stdout__, sys.__stderr__
        tempfile.tempdir = str(self.folder)  # torchrun leaves a folder there
        job.start_logging(self.job.log_level)
        try:
            sys.exit(agent.run_here(self.job))
        except LaunchError as error:
            sys.exit(f"zeroimpl run: {error}")

    def _wait(self, process: multiprocessing.process.BaseProcess) -> Ending:
        heard, count, stopping = time.monotonic(), 0, None
        while (code := process.exitcode) is None:
            time.sleep(_POLL)
            self.check_interrupt()
            notes, now = read_notes(self.folder), time.monotonic()
            if count != (count := sum(map(len, notes.values()))):
                self.longest_silence, heard = max(self.longest_silence, now - heard), now
            if is_over_limit(notes, self.terms) or _all_have_stopped(notes):
                return Ending()
            if stopping is None and of_kind(notes, "ended", "error", "saves", "second engine"):
                stopping = now
            if stopping is not None and now - stopping > _GRACE:
                if not _has_a_dead_rank(notes) or now - stopping > _TIME_TO_REPORT:
                    return Ending()
                _terminate_the_stopped(notes)
            elif stopping is None and now - heard > self.patience:
                return Ending(silence=now - heard)
        return Ending(status=exit_status(code))


def _has_stopped(written: list[Note]) -> bool:
    return any(note["kind"] in LAST for note in written)


def _all_have_stopped(notes: dict[int, list[Note]]) -> bool:
    started = of_kind(notes, "started")
    return bool(started) and sum(map(_has_stopped, notes.values())) == started[0]["ranks"]


def _has_a_dead_rank(notes: dict[int, list[Note]]) -> bool:
    """Only the agent learns how it died."""
    try:
        ranks = (psutil.Process(note["pid"]) for note in of_kind(notes, "started"))
        return any(one.status() == psutil.STATUS_ZOMBIE for one in ranks)
    except psutil.NoSuchProcess:
        return True


def _terminate_the_stopped(notes: dict[int, list[Note]]) -> None:
    """The agent waits for them, and the script may have swallowed its SIGTERM."""
    stopped = {written[0]["pid"] for written in notes.values() if _has_stopped(written)}
    for process in psutil.Process().children(recursive=True):
        if process.pid in stopped:
            with suppress(psutil.Error):
                process.terminate()


def _adopt_orphans() -> None:
    """What a rank has started then stays a descendant of this process when the rank dies."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(1))


def _kill_all_but(others: set[psutil.Process], first: multiprocessing.process.BaseProcess) -> None:
    """Wait for them too, since the next trial needs their memory."""
    deadline = time.monotonic() + _TIME_TO_DIE
    while time.monotonic() < deadline:
        if not (left := set(psutil.Process().children(recursive=True)) - others):
            return
        # Stopped first, none can act on the death of another.
        for number in (signal.SIGSTOP, signal.SIGKILL):
            for process in left:
                with suppress(psutil.Error):
                    process.send_signal(number)
        first.join(1)
        psutil.wait_procs([process for process in left if process.pid != first.pid], timeout=1)
    numbers = ", ".join(str(process.pid) for process in left)
    raise LaunchError(f"A trial's processes do not die ({numbers}). Check the GPUs and the disks.")
