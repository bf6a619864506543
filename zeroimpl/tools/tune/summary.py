"""What the user reads: a line for each trial, the table, and the conclusion."""

import json
import textwrap
from collections.abc import Iterator

from zeroimpl.metrics.text import table
from zeroimpl.tools.tune.candidates import mebibytes
from zeroimpl.tools.tune.changes import STAGE, describe, usual_path
from zeroimpl.tools.tune.search import Candidate, Search
from zeroimpl.tools.tune.verdict import Outcome, Result

_HEADER = ("", "changes", "trials", "ms a step", "range", "peak MiB", "")


def in_words(result: Result) -> str:
    if result.seconds is not None and result.peak is not None:
        return f"{_ms(result.seconds)} ms a step, {mebibytes(result.peak)}"
    return ": ".join(filter(None, [result.outcome.value, result.reason]))


def table_of(search: Search) -> str:
    winner = search.winner()
    rows = [_row(candidate, candidate is winner) for candidate in search.candidates]
    lines = table(_HEADER[:-1], (row[:-1] for row in rows), labels=3).splitlines()
    width = max(map(len, lines))
    notes = ["", *(row[-1] for row in rows)]
    return "\n".join(f"{a:<{width}}  {b}".rstrip() for a, b in zip(lines, notes, strict=True))


def conclusion(search: Search, winner: Candidate) -> Iterator[str]:
    own = search.candidates[0]
    if winner is own:
        yield "Nothing was clearly faster than your config, so it is kept."
    else:
        if own.works:
            yield f"The winner (*) is {own.seconds / winner.seconds:.2f}x as fast as your config:"
        else:
            yield f"Your config is out of the race ({own.last.outcome.value}). The winner (*):"
        for path, value in winner.changes.items():
            yield f"  {usual_path(path)}: {'removed' if value is None else json.dumps(value)}"
    if not search.is_confirmed():
        yield "The leaders were not all timed again, so this may be noise."
    if winner.changes.get(STAGE) == 3:
        yield (
            "At stage 3, all ranks must take part in evaluating and saving. The trials have "
            "stopped before the script's end, so check that it does."
        )
    if search.ran_out_of_trials:
        yield "Some candidates were not tried. --trials allows more."
    yield "The batch sizes and the precision were left as they are."


def _row(candidate: Candidate, has_won: bool) -> tuple[str, ...]:
    last, times = candidate.last, candidate.times
    numbers = " ".join(filter(None, (result.trial for result in candidate.results)))
    peak = max(result.peak or 0 for result in candidate.results)
    return (
        "*" * has_won,
        describe(candidate.changes),
        numbers,
        _ms(candidate.seconds) if candidate.works else "",
        f"{_ms(min(times))}-{_ms(max(times))}" if candidate.works and len(times) > 1 else "",
        f"{peak / 2**20:,.0f}" if peak else "",
        "" if last.outcome is Outcome.TIMED else textwrap.shorten(in_words(last), 100),
    )


def _ms(seconds: float) -> str:
    return f"{seconds * 1e3:,.{1 if seconds < 0.1 else 0}f}"
