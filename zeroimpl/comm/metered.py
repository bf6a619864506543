"""Timing collectives. The meter stands in only while someone is measuring."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from torch import Tensor

from zeroimpl.comm.collectives import Transfer
from zeroimpl.comm.mesh import Mesh
from zeroimpl.observe.stopwatch import Stopwatch
from zeroimpl.observe.timing import Times
from zeroimpl.observe.traffic import Row, TrafficLog


class Meter:
    """Books the time of collectives to the phase that they hold up, and to their row of a log."""

    def __init__(self, stopwatch: Stopwatch, times: Times, log: TrafficLog | None) -> None:
        self._stopwatch, self._times, self._log = stopwatch, times, log
        self.phase: str | None = None

    def install(self, mesh: Mesh) -> None:
        if mesh.everyone.size > 1:
            mesh.launcher = self.measure

    def measure(self, launch: Callable[..., Transfer], full: Tensor, *args: Any) -> Transfer:
        stopwatch, log = self._stopwatch, self._log
        row = log.launched(launch.__name__, full.nbytes, self.phase) if log else None
        launched = stopwatch.start()
        transfer = launch(full, *args)
        stopwatch.stop(launched, partial(self._book, self.phase, row))

        def wait() -> Sequence[Tensor]:
            began = stopwatch.start()
            terms = transfer.wait()
            stopwatch.stop(began, partial(self._book, self.phase, row))
            if log and row:
                stopwatch.stop(launched, partial(log.finished, row))
            return terms

        return _MeteredTransfer(wait)

    def _book(self, phase: str | None, row: Row | None, seconds: float) -> None:
        if phase is not None:
            self._times.add_wait(phase, seconds)
        if row is not None:
            row.waited += seconds


class _MeteredTransfer(Transfer):
    def __init__(self, finish: Callable[[], Sequence[Tensor]]) -> None:
        self._finish = finish

    def wait(self) -> Sequence[Tensor]:
        finish, self._finish = self._finish, tuple
        return finish()
