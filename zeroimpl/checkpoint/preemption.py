"""Noticing that a job is about to be killed, for `engine.save_before_leaving()`.

A signal or a deadline reaches the ranks at different moments, and a rank that saved at once would
find its peers in the middle of a step. So each rank only records it, and sends it with its vote at
the next update. There all ranks learn of it, and they save after the same step.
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

_previous_handlers: dict[signal.Signals, Any] = {}
"""For each signal that is being listened for, the handler that it had before."""


class PreemptionWatcher:
    """Watches the signals, the time limit and the kill switch of one rank."""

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
        """The name of the last signal that has arrived."""

    def reason(self) -> str | None:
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
        """Replace the signals' handlers for the length of a block."""
        with ExitStack() as stack:
            for number in self._signals:
                before = signal.signal(number, self._on_signal)
                _previous_handlers[number] = signal.SIG_DFL if before is None else before
                stack.callback(_restore, number, _previous_handlers[number])
            yield

    def _on_signal(self, number: int, _: Any) -> None:
        self.signal = signal.Signals(number).name


def _restore(number: signal.Signals, handler: Any) -> None:
    signal.signal(number, handler)
    _previous_handlers.pop(number, None)


def _after_fork() -> None:
    """In a forked child, put the old handlers back and route the signals to `_filter_signals`.

    A launcher signals all processes of a job, and a `DataLoader` worker that died of it would take
    its rank down before the save. At the fork it is not yet known whether the child will be a
    worker.
    """
    if numbers := set(_previous_handlers):
        for number, handler in list(_previous_handlers.items()):
            _restore(number, handler)
        signal.pthread_sigmask(signal.SIG_BLOCK, numbers)
        threading.Thread(target=_filter_signals, args=(numbers, os.getppid()), daemon=True).start()


def _filter_signals(numbers: set[signal.Signals], rank: int) -> None:
    """Let a `DataLoader` worker obey only its rank's signals, and any other child all of them."""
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
