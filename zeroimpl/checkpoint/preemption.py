"""Saving and exiting before the job is killed.

A signal or a deadline reaches the ranks at different moments. Each rank only notes it, and gives
it as its reason when it comes to the next update. There all ranks hear of it, at the same step.
"""

import math
import os
import signal
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch.utils.data import get_worker_info

_displaced: dict[signal.Signals, Any] = {}
"""The handlers from before, of the signals that are listened for."""


class Reasons:
    def __init__(
        self,
        signals: Iterable[int],
        time_limit: float | None,
        kill_switch: str | os.PathLike[str] | None,
    ) -> None:
        if time_limit is not None and not 0 <= time_limit <= math.inf:
            raise ValueError(f"time_limit must be a number of seconds, not {time_limit!r}.")
        self._signals = [signal.Signals(number) for number in signals]
        for number in {signal.SIGKILL, signal.SIGSTOP}.intersection(self._signals):
            raise ValueError(f"No process can catch {number.name}. Name a signal that comes first.")
        self._deadline = math.inf if time_limit is None else time.monotonic() + time_limit
        self._switch = None if kill_switch is None else os.path.abspath(kill_switch)
        self.signal: str | None = None

    def __call__(self) -> str | None:
        """Say why this rank wants to leave, if it does."""
        if self.signal is not None:
            return self.signal
        if time.monotonic() >= self._deadline:
            return "the time limit"
        if self._switch is not None and os.path.exists(self._switch):
            return f"the kill switch {self._switch}"
        return None

    @contextmanager
    def listening(self) -> Iterator[None]:
        with ExitStack() as stack:
            for number in self._signals:
                before = signal.signal(number, self._note)
                _displaced[number] = signal.SIG_DFL if before is None else before
                stack.callback(_restore, number, _displaced[number])
            yield

    def _note(self, number: int, _: Any) -> None:
        self.signal = signal.Signals(number).name


def _restore(number: signal.Signals, handler: Any) -> None:
    signal.signal(number, handler)
    _displaced.pop(number, None)


def _after_fork() -> None:
    """Launchers signal all of a job's processes, but a rank needs its loader's until it leaves."""
    if numbers := set(_displaced):
        for number, handler in list(_displaced.items()):
            _restore(number, handler)
        signal.pthread_sigmask(signal.SIG_BLOCK, numbers)
        threading.Thread(target=_shield, args=(numbers, os.getppid()), daemon=True).start()


def _shield(numbers: set[signal.Signals], rank: int) -> None:
    """A loader's worker heeds only its rank. Any other child gets its signals as usual."""
    while True:
        sent = signal.sigwaitinfo(numbers)
        if get_worker_info() is None:
            signal.pthread_sigmask(signal.SIG_UNBLOCK, numbers)
            signal.pthread_kill(threading.get_ident(), sent.si_signo)
            signal.pthread_sigmask(signal.SIG_BLOCK, numbers)
        elif sent.si_pid == rank or os.getppid() != rank:
            os._exit(0)


if hasattr(signal, "sigwaitinfo"):
    os.register_at_fork(after_in_child=_after_fork)
