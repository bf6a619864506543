"""The chart of one rank's memory over a step, stacked by kind."""

from collections.abc import Iterator, Sequence
from itertools import groupby

from zeroimpl.tools.report import words
from zeroimpl.tools.report.drawing import GUTTER, Chart, add, ticks
from zeroimpl.tools.report.steps import Share, Step
from zeroimpl.tools.report.trace import MEMORY, Sample

HEIGHT = 170
_COLUMNS = 400


def draw_memory(step: Step, rank: int, span: float, most: int) -> Chart:
    """`most` is the highest total that the scale must hold."""
    share, top = step.shares[rank], max(most, 10) * 1.12
    chart = Chart(f"The memory of rank {rank} over the step, by kind", span)
    chart.name_row(f"rank {rank}", 16, "row strong")
    for event in _distinct_phases(share, span):
        start, end = event[0] - step.start, event[1] - step.start
        chart.bar(start, end, 16, "phase", event[2], event[2])
    chart.y += 20
    for value in ticks(top, 5):
        y = chart.y + HEIGHT * (1 - value / top)
        add(chart.plot, "line", x2="100%", y1=y, y2=y, class_="grid")
        add(chart.gutter, "text", words.size(value), x=GUTTER - 8, y=y + 2, class_="row faint")
    if share.memory:
        _stack(chart, share, step.start, top)
        _mark_peak(chart, max(share.peak.time, share.start) - step.start, share.peak.total, top)
    chart.y += HEIGHT - 4
    chart.time_axis()
    return chart


def _distinct_phases(share: Share, span: float) -> Iterator[tuple[float, float, str]]:
    for event in share.by_kind["phase"]:
        if event.seconds > span / _COLUMNS:
            yield event.start, min(event.end, share.end), event.name


def _stack(chart: Chart, share: Share, origin: float, top: float) -> None:
    """Each kind is painted from the floor up to its top, over those that lie above it."""
    samples = _thinned(share.memory, chart.span / _COLUMNS)
    xs = [chart.grain(max(sample.time, share.start) - origin) for sample in samples]
    highest = {kind: max(s.levels.get(kind, 0) for s in share.memory) for kind in MEMORY}
    place = chart.stretched(HEIGHT)
    for index, kind in reversed(list(enumerate(MEMORY))):
        if highest[kind] <= 0:
            continue
        sums = (sum(s.levels.get(below, 0) for below in MEMORY[: index + 1]) for s in samples)
        ys = (round(HEIGHT * (1 - total / top), 1) for total in sums)
        corners = (next(run) for _, run in groupby(zip(xs, ys, strict=True), lambda at: at[1]))
        outline = "".join(f"H{x}V{y:g}" for x, y in corners)
        d = f"M{xs[0]} {HEIGHT}{outline}H{chart.grain(share.end - origin)}V{HEIGHT}z"
        path = add(place, "path", d=d, class_=f"area m-{kind}")
        add(path, "title", f"{words.KINDS[kind]}: at most {words.size(highest[kind])}")
    chart.legend = {f"m-{kind}": words.KINDS[kind] for kind in MEMORY if highest[kind] > 0}


def _thinned(samples: Sequence[Sample], grain: float) -> list[Sample]:
    """Of each column keep the highest, so that no peak is lost, and the last, which holds on."""
    kept = []
    for _, near in groupby(samples, lambda sample: sample.time // grain):
        column = list(near)
        highest = max(column, key=lambda sample: sample.total)
        kept += [highest] if highest is column[-1] else [highest, column[-1]]
    return kept


def _mark_peak(chart: Chart, time: float, total: int, top: float) -> None:
    x, y = chart.x(time), chart.y + HEIGHT * (1 - total / top)
    side, shift = ("end", -7) if time > chart.span / 2 else ("start", 7)
    add(chart.plot, "circle", cx=x, cy=y, r=3, class_="dot")
    label = f"peak {words.size(total)}"
    add(chart.plot, "text", label, x=x, dx=shift, y=y - 5, class_=f"strong peak {side}")
