"""Measure an overlapped update: how long the worker is busy, and how much of that costs nothing.

compute   | forward |      | forward | backward                  |
held up             | wait |
worker    | update               |        | early | | early |
          |- hidden-|      |-----|        |-------| |-------|
"""

from collections import Counter
from collections.abc import Iterable, Sequence
from statistics import fmean
from typing import NamedTuple

from zeroimpl.tools.report.steps import RankStep, Run, Step

Spans = Sequence[tuple[float, float]]
"""Stretches of time, in order and apart."""


class UpdateTimes(NamedTuple):
    """Seconds of one step on one rank."""

    busy: float = 0.0
    """The worker is on a tile, or has a transfer in flight."""
    hidden: float = 0.0
    """The part of that in which the rank does not wait for its own update, or for a peer's."""
    early: float = 0.0
    """On tiles that were begun during backward."""
    wasted: float = 0.0
    """On those of them whose results were thrown away."""
    for_reads: float = 0.0
    for_writes: float = 0.0
    for_copies: float = 0.0
    """These three are the worker's own waits."""

    @property
    def computing(self) -> float:
        return max(self.busy - self.for_reads - self.for_writes - self.for_copies, 0.0)

    @property
    def share_hidden(self) -> float:
        return self.hidden / self.busy if self.busy else 0.0


def update_times(run: Run) -> UpdateTimes:
    """Return the means over all steps and ranks, which are zero if no update overlaps."""
    if not run.overlaps:
        return UpdateTimes()
    parts = [times for step in run.steps for times in _of_step(step)]
    return UpdateTimes(*map(fmean, zip(*parts, strict=True)))


def obstacles(run: Run) -> Counter[str]:
    """Count the first rank's updates by what kept them from beginning during backward, if anything.

    The first of the worker's tiles that names an obstacle after a step's beginning speaks for it.
    """
    found, is_counted = Counter[str](), True
    for event in run.trace.ranks[0].events:
        if (event.kind, event.name) == ("phase", "step"):
            is_counted = False
        elif event.worker and event.worker.obstacle and not is_counted:
            found[event.worker.obstacle] += 1
            is_counted = True
    return found


def _of_step(step: Step) -> Iterable[UpdateTimes]:
    anyone_waits = _union(span for part in step.by_rank for span in _spans(part, "overlapped"))
    for part in step.by_rank:
        events = [(max(e.start, part.start), min(e.end, part.end), e) for e in part.of_worker]
        busy = _union((start, end) for start, end, _ in events)
        for_peers = _intersection(_spans(part, "late"), anyone_waits)
        exposed = _intersection(busy, _union([*_spans(part, "overlapped"), *for_peers]))
        details = [(end - start, e, e.worker) for start, end, e in events if e.worker]
        yield UpdateTimes(
            _length(busy),
            _length(busy) - _length(exposed),
            sum(seconds for seconds, _, worker in details if worker.early),
            sum(seconds for seconds, _, worker in details if worker.wasted),
            *(
                sum(
                    worker.waited
                    for _, e, worker in details
                    if e.kind == kind and e.end <= part.end
                )
                for kind in ("read", "write", "copy")
            ),
        )


def _spans(part: RankStep, activity: str) -> Spans:
    return [(i.start, i.end) for i in part.intervals if i.activity == activity]


def _length(spans: Spans) -> float:
    return sum(end - start for start, end in spans)


def _union(spans: Iterable[tuple[float, float]]) -> Spans:
    merged: list[tuple[float, float]] = []
    for start, end in sorted(spans):
        if merged and start <= merged[-1][1]:
            merged[-1] = merged[-1][0], max(merged[-1][1], end)
        else:
            merged.append((start, end))
    return merged


def _intersection(first: Spans, second: Spans) -> Spans:
    common, i, j = [], 0, 0
    while i < len(first) and j < len(second):
        start, end = max(first[i][0], second[j][0]), min(first[i][1], second[j][1])
        if start < end:
            common.append((start, end))
        i, j = (i + 1, j) if first[i][1] < second[j][1] else (i, j + 1)
    return common
