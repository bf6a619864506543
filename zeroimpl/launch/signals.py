"""Forward signals to the ranks, and give them time to save a checkpoint and exit.

torchrun's own handling would signal a rank's whole process group. That kills the rank's DataLoader
workers, whose death raises an error in the rank while it saves. It also drops the ranks' exit
status.
"""

import os
import signal
import threading
import time
from collections.abc import Iterable
from contextlib import suppress
from types import FrameType

import psutil

from zeroimpl.launch.job import Job, exit_status, logger

_POLL = 0.05
_EXIT_SECONDS = 5


def signals_of(job: Job) -> tuple[set[int], set[int]]:
    """Return the signals that stop the job, and those that are only forwarded to the ranks."""
    stops: set[int] = {signal.Signals[name] for name in job.stop_signals}
    if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:  # nohup
        stops.discard(signal.SIGHUP)
    forwarded: set[int] = {signal.SIGUSR1, signal.SIGUSR2}
    return stops, forwarded - stops


class SignalRelay:
    """Owns the signal handlers of the agent's process. `agent.run_here` starts it.

    The main thread may wait in torch's C++ code for minutes, during which no Python handler runs.
    So a thread learns of each signal through `signal.set_wakeup_fd`, and acts on it:

        running     A stop signal is sent to the ranks, and the job is then stopping.
        stopping    The ranks have `shutdown_timeout` to exit. A SIGINT kills them at once.
        stopped     The process exits with the ranks' status.

    While the job is stopping, the main thread is held in its handler, so that torchrun's agent
    neither restarts the ranks nor kills them early. It then leaves by `SystemExit`.
    """

    def __init__(self, job: Job) -> None:
        self.stopping = False
        self._job = job
        self._stops, self._forwarded = signals_of(job)
        self._stopped = threading.Event()
        self._holding = False
        self._status = 1

    def start(self) -> None:
        reader, writer = os.pipe()
        os.set_blocking(writer, False)
        signal.set_wakeup_fd(writer)
        threading.Thread(target=self._listen, args=(reader,), daemon=True).start()
        for number in self._stops | self._forwarded:
            signal.signal(number, self._hold)

    def _hold(self, number: int, frame: FrameType | None) -> None:
        if number in self._stops and not self._holding:
            self._holding = True
            self._stopped.wait()
            raise SystemExit(self._status)

    def _listen(self, reader: int) -> None:
        while True:
            (number,) = os.read(reader, 1)
            if number in self._forwarded:
                _send(number, self._targets())
            elif number in self._stops and not self.stopping:
                self.stopping = True
                threading.Thread(target=self._stop, args=(number,), daemon=True).start()
            elif number == signal.SIGINT:
                kill_ranks()

    def _targets(self) -> list[psutil.Process]:
        """Return the ranks, and under --no_python their descendants: a shell forwards nothing."""
        return psutil.Process().children(recursive=self._job.interpreter is None)

    def _stop(self, number: int) -> None:
        """Stop the ranks, release the main thread, and exit by force if that does not in time."""
        if not psutil.Process().children():
            os._exit(exit_status(-number))
        try:
            self._status = self._stop_ranks(number)
        finally:
            self._stopped.set()
            time.sleep(_EXIT_SECONDS)
            os._exit(self._status)

    def _stop_ranks(self, number: int) -> int:
        """Signal the ranks, wait for them, kill them at the timeout, and return their status."""
        ranks, everyone = psutil.Process().children(), psutil.Process().children(recursive=True)
        targets, seconds = self._targets(), self._job.shutdown_timeout
        _send(number, targets)
        name = signal.Signals(number).name
        logger.info("%s: the ranks have %g s to exit. Ctrl-C kills them now.", name, seconds)
        deadline = time.monotonic() + seconds
        while any(map(_is_alive, targets)) and time.monotonic() < deadline:
            time.sleep(_POLL)
        if any(map(_is_alive, targets)):
            logger.error("Killing the ranks after %g s. --shutdown-timeout allows more.", seconds)
            _send(signal.SIGKILL, [*everyone, *psutil.Process().children(recursive=True)])
        codes = [rank.wait() or 0 for rank in ranks]
        _send(signal.SIGTERM, everyone)
        return exit_status(next(filter(None, codes), 0) if codes else -number)


def kill_ranks() -> None:
    """Kill every descendant of this process."""
    _send(signal.SIGKILL, psutil.Process().children(recursive=True))


def _send(number: int, processes: Iterable[psutil.Process]) -> None:
    for process in processes:
        with suppress(psutil.Error):
            process.send_signal(number)


def _is_alive(process: psutil.Process) -> bool:
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False
