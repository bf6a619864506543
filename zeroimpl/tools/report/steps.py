"""A trace cut into steps, with each moment of each rank put down to one activity."""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from statistics import fmean
from typing import NamedTuple

from zeroimpl.tools.report.stalls import Stall, find_stalls
from zeroimpl.tools.report.trace import TRANSFERS, Rank, ReportError, Sample, Trace, TraceEvent

WORK = ("forward", "recompute", "backward", "update", "outside")
HELD = (*TRANSFERS, "vote", "late")
"""`late` is the part of any wait that passed before the last rank had come."""

_NESTED = {"phase", "forward", "backward", "update", "launch", "wait"}
_OF_PHASE = {"backward": "backward", "flush": "backward", "step": "update", "": "outside"}


class Moment(NamedTuple):
    start: float
    end: float
    activity: str
    phase: str
    module: str
    stall: Stall | None = None

    @property
    def seconds(self) -> float:
        return self.end - self.start


@dataclass
class Share:
    """One rank's share of one step."""

    rank: int
    start: float
    end: float
    moments: list[Moment]
    events: list[TraceEvent]
    """Those that begin in it."""
    carried: list[TraceEvent]
    """Transfers that began in an earlier step, and end in this one or later."""
    memory: list[Sample]
    offloaded: list[Sample]

    @cached_property
    def seconds(self) -> dict[str, float]:
        spent = dict.fromkeys(WORK + HELD, 0.0)
        for moment in self.moments:
            spent[moment.activity] += moment.seconds
        return spent

    @cached_property
    def stalled(self) -> list[tuple[Moment, Stall]]:
        return [(m, m.stall) for m in self.moments if m.stall and m.activity != "late"]

    @cached_property
    def peak(self) -> Sample:
        return max(self.memory, key=lambda sample: sample.total, default=Sample(self.start, {}))

    @cached_property
    def votes(self) -> int:
        return sum(event.cause == "vote" for event in self.by_kind["wait"])

    @cached_property
    def by_kind(self) -> defaultdict[str, list[TraceEvent]]:
        events = defaultdict(list)
        for event in self.events:
            events[event.kind].append(event)
        return events


@dataclass
class Step:
    number: int
    shares: list[Share]

    @cached_property
    def start(self) -> float:
        return min(share.start for share in self.shares)

    @cached_property
    def span(self) -> float:
        """From the first rank's start to the last one's end."""
        return max(share.end for share in self.shares) - self.start

    @cached_property
    def seconds(self) -> float:
        return fmean(share.end - share.start for share in self.shares)


class Run:
    """Figures are means over steps and ranks. A trace without a step counts as one."""

    def __init__(self, trace: Trace) -> None:
        self.trace = trace
        if not any(e.kind == "phase" and e.seconds for rank in trace.ranks for e in rank.events):
            remedy = "Run the model inside the `with engine.trace(...)` block."
            raise ReportError(f"{trace.name} has no pass and no step. {remedy}")
        ends = [[e.end for e in rank.events if _is_step(e)] for rank in trace.ranks]
        self.trains = any(ends)
        most = max(ends, key=len) or [max(e.end for rank in trace.ranks for e in rank.events)]
        ends = [own if len(own) == len(most) else most for own in ends]
        by_rank = zip(trace.ranks, ends, find_stalls(trace), strict=True)
        shares = [list(_shares(number, *of_rank)) for number, of_rank in enumerate(by_rank)]
        self.steps = [Step(n, list(step)) for n, step in enumerate(zip(*shares, strict=True), 1)]
        self.shares = [share for step in self.steps for share in step.shares]
        self.passes_left_out = sum(
            event.kind == "phase" and event.start >= ends[0][-1] for event in trace.ranks[0].events
        )

    @cached_property
    def unknown_kinds(self) -> list[str]:
        """Of events, and of the causes of stalls. They are in no figure."""
        events = (event for share in self.shares for event in share.events)
        used = {kind for event in events for kind in (event.kind, event.cause)}
        return sorted(used - {*_NESTED, *TRANSFERS, "vote", ""})

    def mean(self, figure: Callable[[Share], float]) -> float:
        return fmean(map(figure, self.shares))

    def spent(self, *activities: str, rank: int | None = None) -> float:
        shares = self.shares if rank is None else [step.shares[rank] for step in self.steps]
        return fmean(sum(share.seconds[one] for one in activities) for share in shares)

    def held(self, which: Callable[[Moment, Stall], bool]) -> float:
        """The time of some stalls, without what was spent waiting for a later rank."""
        return self.mean(lambda share: sum(m.seconds for m, s in share.stalled if which(m, s)))

    def moved(self, *kinds: str) -> float:
        return self.mean(lambda share: sum(e.nbytes for k in kinds for e in share.by_kind[k]))

    def count(self, *kinds: str) -> float:
        return self.mean(lambda share: sum(len(share.by_kind[kind]) for kind in kinds))

    def offloaded(self, store: str) -> int:
        levels = (sample.levels for share in self.shares for sample in share.offloaded)
        return max((level.get(store, 0) for level in levels), default=0)

    @cached_property
    def seconds(self) -> float:
        return self.mean(lambda share: share.end - share.start)

    @cached_property
    def fullest(self) -> Share:
        return max(self.shares, key=lambda share: share.peak.total)

    @cached_property
    def typical(self) -> Step:
        return sorted(self.steps, key=lambda step: step.seconds)[(len(self.steps) - 1) // 2]

    def ranks_to_draw(self, most: int) -> list[int]:
        """The first, the one that others wait for, the one that waits, and the fullest."""
        ranks = range(len(self.trace.ranks))
        by_lateness = sorted(ranks, key=lambda rank: self.spent("late", rank=rank))
        telling = [0, by_lateness[0], by_lateness[-1], self.fullest.rank, *ranks]
        return sorted(list(dict.fromkeys(telling))[:most])


def _is_step(event: TraceEvent) -> bool:
    return event.kind == "phase" and event.name == "step"


def _shares(
    number: int, rank: Rank, ends: list[float], stalls: dict[TraceEvent, Stall]
) -> Iterator[Share]:
    first = min([ends[0], *(e.start for e in rank.events[:1]), *(s.time for s in rank.memory[:1])])
    starts = [event.start for event in rank.events]
    carried: list[TraceEvent] = []
    for start, end in pairwise([first, *sorted(ends)]):
        events = rank.events[bisect_left(starts, start) : bisect_left(starts, end)]
        moments = list(_moments(events, start, end, stalls))
        memory, offloaded = (_during(s, start, end) for s in (rank.memory, rank.offloaded))
        yield Share(number, start, end, moments, events, carried, memory, offloaded)
        carried = [e for e in (*carried, *events) if e.kind in TRANSFERS and e.end > end]


def _during(samples: list[Sample], start: float, end: float) -> list[Sample]:
    """With the one before, whose level holds at the start."""
    first, last = (bisect_right(samples, time, key=lambda s: s.time) for time in (start, end))
    return samples[max(first - 1, 0) : last]


def _moments(
    events: Iterable[TraceEvent], start: float, end: float, stalls: dict[TraceEvent, Stall]
) -> Iterator[Moment]:
    for begins, ends, around in _stretches([e for e in events if e.kind in _NESTED], start, end):
        phase, module, activity = _work(around)
        stall = stalls.get(around[-1]) if around else None
        if stall is None or stall.event.cause not in HELD:
            yield Moment(begins, ends, activity, phase, module)
            continue
        ready = min(max(stall.ready, begins), ends)
        if ready > begins:
            yield Moment(begins, ready, "late", phase, module, stall)
        if ends > ready:
            yield Moment(ready, ends, stall.event.cause, phase, module, stall)


def _stretches(
    events: Sequence[TraceEvent], now: float, end: float
) -> Iterator[tuple[float, float, list[TraceEvent]]]:
    """Cut the time wherever an event begins or ends, and say which are open, outermost first."""
    around: list[TraceEvent] = []
    for event in (*events, TraceEvent(end, end, "", "")):
        while now < event.start:
            around = [one for one in around if one.end > now]
            until = min([event.start, *(one.end for one in around)])
            yield now, until, around
            now = until
        around = [*around, event]


def _work(around: Sequence[TraceEvent]) -> tuple[str, str, str]:
    phase = module = kind = ""
    for event in around:
        if event.kind == "phase":
            phase = phase or event.name
        elif event.kind not in ("launch", "wait"):
            module, kind = event.name, event.kind
    recomputes = phase == "backward" and kind == "forward"
    return phase, module, "recompute" if recomputes else _OF_PHASE.get(phase, "forward")
