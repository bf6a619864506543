"""The charts of time: what each rank did when, and what that adds up to."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

from zeroimpl.tools.report import words
from zeroimpl.tools.report.drawing import Chart, add, brief, spread
from zeroimpl.tools.report.steps import HELD, WORK, Moment, Run, Share, Step
from zeroimpl.tools.report.trace import TRANSFERS

MOST_LANES = 4
MOST_STRIPS = 128
_COLUMNS = 300
"""Of a strip."""
_ROWS = words.ACTIVITIES | {"optimizer": "optimizer sends"}


class _Bar(NamedTuple):
    start: float
    end: float
    style: str
    tip: str
    label: str = ""


def draw_timeline(run: Run, step: Step, ranks: Sequence[int], span: float, marks: int) -> Chart:
    """A row has about `marks` bars at most. Beyond that, the shortest ones are merged."""
    chart = Chart("A timeline of compute, stalls and transfers for each rank", span)
    kinds = [kind for kind in TRANSFERS if run.count(kind)]
    for share in (step.shares[rank] for rank in ranks):
        chart.name_row(f"rank {share.rank}", 16, "row strong")
        rows = _Rows(chart, step.start, marks)
        rows.lane(_phases(share), 16)
        rows.row("compute", _work(share), 20)
        rows.row("held up", _stalls(share), 14)
        for kind in kinds:
            rows.side_by_side(_ROWS[kind], _transfers(share, kind))
        chart.y += 9
    chart.y -= 9
    chart.time_axis()
    chart.legend = _legend(run)
    return chart


def draw_strips(run: Run, step: Step, span: float) -> Chart:
    """One thin row for each rank. Where several activities share a column, the longest shows."""
    chart = Chart("What all ranks did over the step", span)
    shares = [step.shares[rank] for rank in spread(len(step.shares), MOST_STRIPS)]
    height = max(2, min(12, 256 // len(shares)))
    paths = defaultdict(list)
    chart.y = 5
    place = chart.stretched(height * len(shares))
    place.set("viewBox", f"0 -0.5 {_COLUMNS} {len(shares)}")
    for row, share in enumerate(shares):
        if row % -(-16 // height) == 0:
            chart.name_row(f"rank {share.rank}", height)
        for activity, line in _lines(_columns(share.moments, step.start, span)).items():
            paths[activity].append(f"M0 {row}{line}")
        chart.y += height
    for activity in filter(None, paths):
        path = add(place, "path", d="".join(paths[activity]), class_=f"strip {activity}")
        add(path, "title", _tip(activity))
    chart.time_axis()
    chart.legend = _legend(run)
    return chart


def draw_breakdown(rows: Sequence[tuple[str, Run, int | None]]) -> Chart:
    """A row is its name, a run, and a rank or None for the mean of all."""
    longest = max(run.spent(*WORK, *HELD, rank=rank) for _, run, rank in rows)
    chart = Chart("The time of a step, by activity", longest)
    for name, run, rank in rows:
        chart.name_row(name, 24)
        at, whole = 0.0, run.spent(*WORK, *HELD, rank=rank)
        for activity in WORK + HELD:
            if seconds := run.spent(activity, rank=rank):
                share = words.percent(seconds / whole)
                tip = f"{_tip(activity)}: {words.duration(seconds)}, {share}"
                chart.bar(at, at := at + seconds, 24, activity, tip, share)
        chart.y += 28
        chart.legend |= _legend(run)
    chart.y -= 4
    chart.time_axis()
    return chart


class _Rows:
    def __init__(self, chart: Chart, origin: float, marks: int) -> None:
        self._chart, self._origin, self._marks = chart, origin, marks

    def row(self, name: str, bars: Iterable[_Bar], height: float) -> None:
        self._chart.name_row(name, height)
        self._chart.band(height)
        self.lane(bars, height)

    def side_by_side(self, name: str, bars: Iterable[_Bar]) -> None:
        lanes: list[list[_Bar]] = []
        for bar in bars:
            free = next((lane for lane in lanes if lane[-1].end <= bar.start), None)
            if free is None and len(lanes) < MOST_LANES:
                lanes.append(free := [])
            (min(lanes, key=lambda lane: lane[-1].end) if free is None else free).append(bar)
        height = 13 if len(lanes) < MOST_LANES else 7
        whole = max(len(lanes), 1) * height
        self._chart.name_row(name, whole)
        self._chart.band(whole)
        for lane in lanes or [[]]:
            self.lane(lane if height > 10 else [bar._replace(label="") for bar in lane], height, 0)
        self._chart.y += 2

    def lane(self, bars: Iterable[_Bar], height: float, gap: float = 2) -> None:
        chart, origin, bars = self._chart, self._origin, list(bars)
        if len(bars) > self._marks:
            bars = list(_merged(bars, 2 * chart.span / self._marks))
        for bar in bars:
            if bar.end - bar.start > chart.span / (20 * self._marks):
                chart.bar(bar.start - origin, bar.end - origin, height, *bar[2:])
        chart.y += height + gap


def _merged(bars: Sequence[_Bar], grain: float) -> Iterator[_Bar]:
    """Short bars that begin within one grain become one, as long as they are together."""
    for _, near in groupby(bars, lambda b: b if b.end - b.start > grain else b.start // grain):
        first, *rest = group = list(near)
        if not rest:
            yield first
            continue
        seconds: dict[str, float] = defaultdict(float)
        for bar in group:
            seconds[bar.style] += bar.end - bar.start
        length = min(sum(seconds.values()), max(bar.end for bar in group) - first.start)
        tip = f"{len(group)} short events, {words.duration(length)} in all"
        yield _Bar(first.start, first.start + length, max(seconds, key=seconds.__getitem__), tip)


def _phases(share: Share) -> Iterator[_Bar]:
    for event in share.by_kind["phase"]:
        tip = f"{event.name}: {words.duration(event.seconds)}"
        yield _Bar(event.start, min(event.end, share.end), "phase", tip, event.name)


def _work(share: Share) -> Iterator[_Bar]:
    """A stall makes a gap, unless it is too short to see."""
    unseen = (share.end - share.start) / 1000
    moments = (m for m in share.moments if m.stall is None or m.seconds > unseen)
    for (activity, module), alike in groupby(moments, lambda m: (m.activity, m.module)):
        if activity in WORK:
            group = list(alike)
            seconds = words.duration(sum(moment.seconds for moment in group))
            tip = f"{words.ACTIVITIES[activity]}{f' of {module}' * bool(module)}: {seconds}"
            yield _Bar(group[0].start, group[-1].end, activity, tip, brief(module))


def _stalls(share: Share) -> Iterator[_Bar]:
    for moment in share.moments:
        if (stall := moment.stall) is not None:
            what = words.transfer(stall.event.cause, stall.event.name)
            verb = "launches" if stall.event.kind == "launch" else "waits for"
            late = f"rank {stall.last_rank}" if moment.activity == "late" else ""
            tip = f"{verb} {f'{late} to come to ' * bool(late)}{what}"
            tip += f": {words.duration(moment.seconds)}"
            yield _Bar(moment.start, moment.end, moment.activity, tip, late)


def _transfers(share: Share, kind: str) -> Iterator[_Bar]:
    for event in (e for e in (*share.carried, *share.by_kind[kind]) if e.kind == kind):
        tip = f"{words.transfer(kind, event.name)}: {words.size(event.nbytes)}, "
        tip += f"in flight for {words.duration(event.seconds)}"
        start, end = max(event.start, share.start), min(event.end, share.end)
        yield _Bar(start, end, f"{kind} flight", tip, brief(event.name))


def _columns(moments: Iterable[Moment], origin: float, span: float) -> list[str]:
    columns: list[dict[str, float]] = [defaultdict(float) for _ in range(_COLUMNS)]
    for moment in moments:
        start, end = (_COLUMNS * (time - origin) / span for time in moment[:2])
        for column in range(int(start), min(int(end) + 1, _COLUMNS)):
            columns[column][moment.activity] += min(end, column + 1) - max(start, column)
    return [max(column, key=column.__getitem__, default="") for column in columns]


def _lines(columns: list[str]) -> dict[str, str]:
    """For each activity, a path that skips to each of its runs and draws it."""
    lines: dict[str, str] = defaultdict(str)
    ends: dict[str, int] = defaultdict(int)
    at = 0
    for activity, alike in groupby(columns):
        width = len(list(alike))
        lines[activity] += f"m{at - ends[activity]} 0h{width}"
        at = ends[activity] = at + width
    return lines


def _tip(activity: str) -> str:
    return f"{'held up by ' * (activity in HELD)}{words.ACTIVITIES[activity]}"


def _legend(run: Run) -> dict[str, str]:
    names = words.ACTIVITIES | {"late": "waiting for a later rank"}
    return {key: names[key] for key in WORK + HELD if run.spent(key)}
