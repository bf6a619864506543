"""`wall_clock_breakdown`: where the time of a step goes.

`comms_logger`: the engine's collectives, by kind and size.

Timing collectives. The meter stands in only while someone is measuring.
"""

import weakref
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor

from zeroimpl.config.monitoring import CommsLogger
from zeroimpl.distributed.collectives import Transfer
from zeroimpl.distributed.context import CommContext
from zeroimpl.metrics.text import amount, milliseconds, table
from zeroimpl.metrics.timeline import Stopwatch

PHASES = ("forward", "backward", "step")


class Times:
    """Seconds by phase, added up over micro-batches or steps."""

    def __init__(self) -> None:
        self.total: defaultdict[str, float] = defaultdict(float)
        self.waited: defaultdict[str, float] = defaultdict(float)
        """The part of each phase for which collectives held up the computation."""

    def add(self, phase: str, seconds: float) -> None:
        self.total[phase] += seconds

    def add_wait(self, phase: str, seconds: float) -> None:
        self.waited[phase] += seconds

    def move_to(self, other: "Times") -> None:
        for phase in PHASES:
            other.add(phase, self.total.pop(phase, 0.0))
            other.add_wait(phase, self.waited.pop(phase, 0.0))

    def scalars(self) -> dict[str, float]:
        """Under DeepSpeed's names, in which every collective of a backward is an "allreduce"."""
        seconds = {phase: self.total[phase] for phase in PHASES}
        seconds["backward_allreduce"] = self.waited["backward"]
        seconds["backward_inner"] = self.total["backward"] - self.waited["backward"]
        return {f"elapsed_time_ms_{name}": value * 1e3 for name, value in seconds.items()}

    def line(self, steps: int) -> str:
        return ", ".join(
            f"{phase} {milliseconds(self.total[phase] / steps)} "
            f"({milliseconds(self.waited[phase] / steps)} in collectives)"
            for phase in PHASES
        )


_logs: weakref.WeakSet["TrafficLog"] = weakref.WeakSet()


@dataclass
class TrafficRow:
    """All collectives of one kind and size."""

    name: str
    nbytes: int
    calls: int = 0
    in_flight: float = 0.0
    """Seconds from launch to the end of the wait. The transfer may have ended sooner."""
    waited: float = 0.0
    """Seconds for which launching and waiting held up the computation."""


class TrafficLog:
    def __init__(self, settings: CommsLogger, stopwatch: Stopwatch) -> None:
        self._settings, self._stopwatch = settings, stopwatch
        self._rows: dict[tuple[str, int], TrafficRow] = {}
        _logs.add(self)

    def launched(self, collective: str, nbytes: int, phase: str | None) -> TrafficRow | None:
        """Count a collective and return its row, unless the config leaves it out."""
        if not self._settings.logs(collective):
            return None
        name = f"{collective} in {phase}" if self._settings.debug and phase else collective
        row = self._rows.setdefault((name, nbytes), TrafficRow(name, nbytes))
        row.calls += 1
        return row

    def finished(self, row: TrafficRow, seconds: float) -> None:
        row.in_flight += seconds
        if self._settings.verbose:
            print(f"{row.name} of {amount(row.nbytes, 'B')}: {milliseconds(seconds)}", flush=True)

    def print_summary(self) -> None:
        self._stopwatch.read_all()
        header = ["collective", "bytes", "calls", "waited", "in flight", "at least"]
        cells = (_cells(self._rows[key]) for key in sorted(self._rows))
        print(f"Collectives of the first rank:\n{table(header, cells)}", flush=True)

    def close(self) -> None:
        _logs.discard(self)
        self.print_summary()


def log_summary(show_straggler: bool = False, return_dict: bool = False) -> None:
    """Print the summary so far of each engine whose collectives this process logs."""
    if show_straggler or return_dict:
        raise NotImplementedError(
            "zeroimpl times the first rank's collectives only, and prints them. Leave out "
            "show_straggler and return_dict; engine.stats() returns the counts on every rank."
        )
    for log in _logs:
        log.print_summary()


def _cells(row: TrafficRow) -> list[str]:
    rate = amount(row.calls * row.nbytes / row.in_flight, "B/s") if row.in_flight else ""
    times = milliseconds(row.waited), milliseconds(row.in_flight)
    return [row.name, f"{row.nbytes:,}", str(row.calls), *times, rate]


class CollectiveTimer:
    """Books the time of collectives to the phase that they hold up, and to their row of a log."""

    def __init__(self, stopwatch: Stopwatch, times: Times, log: TrafficLog | None) -> None:
        self._stopwatch, self._times, self._log = stopwatch, times, log
        self.phase: str | None = None

    def install(self, comm: CommContext) -> None:
        if comm.everyone.size > 1:
            comm.timer = self.measure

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

    def _book(self, phase: str | None, row: TrafficRow | None, seconds: float) -> None:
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
