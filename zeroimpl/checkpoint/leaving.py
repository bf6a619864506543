"""Saving and exiting before the job is killed.

A signal or a deadline reaches the ranks at different moments. Each rank only notes it, and gives
it as its reason when it comes to the next update. There all ranks hear of it, at the same step.
"""

import math
import os
import signal
import time
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any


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
                stack.callback(signal.signal, number, signal.SIG_DFL if before is None else before)
            yield

    def _note(self, number: int, _: Any) -> None:
        self.signal = signal.Signals(number).name
