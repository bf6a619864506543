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
from zeroimpl.tools.tune.messages import LAST, TrialRecord, of_kind, read_records
from zeroimpl.tools.tune.verdict import Ending, TrialSettings, is_over_limit

LOG = "output.log"

_PR_SET_CHILD_SUBREAPER = 36
_POLL = 0.2
_GRACE = 2.0  # seconds for the other ranks to say why they have stopped too
_TIME_TO_REPORT = 40.0  # torchrun gives a dead rank's peers 30 s
_TIME_TO_DIE = 60.0


@dataclass
class Trial:
    """One run of the script. `run` starts it, reads its records until it stops, and kills it."""

    job: Job
    folder: Path
    settings: TrialSettings
    timeout: float
    """The most seconds without a record."""
    check_interrupt: Callable[[], None]
    longest_silence: float = 0.0

    def run(self) -> tuple[dict[int, list[TrialRecord]], Ending]:
        _adopt_orphans()
        others = set(psutil.Process().children(recursive=True))
        # A forked agent need not import torch again.
        process = multiprocessing.get_context("fork").Process(
            target=self._run_agent, args=(os.getpid(),)
        )
        process.start()
        try:
            ending = self._wait(process)
            return read_records(self.folder), ending
        finally:
            _kill_all_but(others, process)

    def _run_agent(self, tuner: int) -> None:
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
            records, now = read_records(self.folder), time.monotonic()
            if count != (count := sum(map(len, records.values()))):
                self.longest_silence, heard = max(self.longest_silence, now - heard), now
            if is_over_limit(records, self.settings) or _all_have_stopped(records):
                return Ending()
            if stopping is None and of_kind(records, "ended", "error", "saves", "second engine"):
                stopping = now
            if stopping is not None and now - stopping > _GRACE:
                if not _has_a_dead_rank(records) or now - stopping > _TIME_TO_REPORT:
                    return Ending()
                _terminate_the_stopped(records)
            elif stopping is None and now - heard > self.timeout:
                return Ending(silence=now - heard)
        return Ending(status=exit_status(code))


def _has_stopped(written: list[TrialRecord]) -> bool:
    return any(record["kind"] in LAST for record in written)


def _all_have_stopped(records: dict[int, list[TrialRecord]]) -> bool:
    started = of_kind(records, "started")
    return bool(started) and sum(map(_has_stopped, records.values())) == started[0]["ranks"]


def _has_a_dead_rank(records: dict[int, list[TrialRecord]]) -> bool:
    """Tell whether a rank has died, in which case only the agent can say how."""
    try:
        ranks = (psutil.Process(record["pid"]) for record in of_kind(records, "started"))
        return any(one.status() == psutil.STATUS_ZOMBIE for one in ranks)
    except psutil.NoSuchProcess:
        return True


def _terminate_the_stopped(records: dict[int, list[TrialRecord]]) -> None:
    """End the ranks that have stopped. The agent waits for them, and they may ignore it."""
    stopped = {written[0]["pid"] for written in records.values() if _has_stopped(written)}
    for process in psutil.Process().children(recursive=True):
        if process.pid in stopped:
            with suppress(psutil.Error):
                process.terminate()


def _adopt_orphans() -> None:
    """Become the parent of any process whose rank dies, so that it can be found and killed."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(1))


def _kill_all_but(others: set[psutil.Process], first: multiprocessing.process.BaseProcess) -> None:
    """Kill a trial's processes, and wait for them, since the next trial needs their memory."""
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
