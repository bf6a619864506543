"""`comms_logger`: the engine's collectives, by kind and size."""

import weakref
from dataclasses import dataclass

from zeroimpl.config.monitoring import CommsLogger
from zeroimpl.observe.stopwatch import Stopwatch
from zeroimpl.observe.text import amount, milliseconds, table

_logs: weakref.WeakSet["TrafficLog"] = weakref.WeakSet()


@dataclass
class Row:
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
        self._rows: dict[tuple[str, int], Row] = {}
        _logs.add(self)

    def launched(self, collective: str, nbytes: int, phase: str | None) -> Row | None:
        """Count a collective and return its row, unless the config leaves it out."""
        if not self._settings.logs(collective):
            return None
        name = f"{collective} in {phase}" if self._settings.debug and phase else collective
        row = self._rows.setdefault((name, nbytes), Row(name, nbytes))
        row.calls += 1
        return row

    def finished(self, row: Row, seconds: float) -> None:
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


def _cells(row: Row) -> list[str]:
    rate = amount(row.calls * row.nbytes / row.in_flight, "B/s") if row.in_flight else ""
    times = milliseconds(row.waited), milliseconds(row.in_flight)
    return [row.name, f"{row.nbytes:,}", str(row.calls), *times, rate]
