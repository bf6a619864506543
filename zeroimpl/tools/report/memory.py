"""The chart of one rank's memory over a step, stacked by kind."""

from itertools import groupby

from matplotlib.figure import Figure

from zeroimpl.tools.report import words
from zeroimpl.tools.report.chart import COLOURS, INK, Chart, round_values
from zeroimpl.tools.report.steps import RankStep, Step
from zeroimpl.tools.report.svg import attributes
from zeroimpl.tools.report.timeline import phase_bars
from zeroimpl.tools.report.trace import MEMORY

_COLUMNS = 400
"""The resolution in time. At most two samples are drawn in each column."""
_HEADROOM = 1.25
"""The top of the y axis over the highest total. The phases and the peak's label lie in between."""


def draw_memory(figure: Figure, step: Step, rank: int, span: float, most: int) -> Chart:
    """`span` and `most` are the seconds and bytes that the axes must hold."""
    part, most = step.by_rank[rank], max(most, 10)
    chart = Chart(figure, f"The memory of rank {rank} over the step, by kind", span)
    chart.name_row(f"rank {rank}", 16, weight="bold")
    phases = phase_bars(part, step.start)
    chart.bars((bar for bar in phases if bar.end - bar.start > span / _COLUMNS), 16)
    chart.y += 190

    axes, sizes = chart.axes, round_values(1.1 * most, 5)
    axes.set_yticks(sizes, [words.size(size) for size in sizes])
    axes.set_ylim(0, _HEADROOM * most)
    axes.grid(axis="y")
    if part.memory:
        _draw_areas(chart, part, step.start, 0.002 * most)
        time, total = max(part.peak.time, part.start) - step.start, part.peak.total
        axes.vlines(time, total, total + 0.04 * most, color=INK)
        side = "right" if time > span / 2 else "left"
        axes.text(time, total + 0.06 * most, f"peak {words.size(total)}", ha=side, weight="bold")
    chart.time_axis()
    return chart


def _draw_areas(chart: Chart, part: RankStep, origin: float, resolution: float) -> None:
    """Fill each kind from the floor up to its top, in front of the kinds that are stacked on it.

    Unlike `stackplot`, that draws each outline once, and only the corners that can be seen.
    """
    samples = []  # Each column's highest, so that no peak is lost, and its last, which persists.
    for _, near in groupby(part.memory, lambda sample: sample.time * _COLUMNS // chart.span):
        column = list(near)
        samples += [max(column, key=lambda sample: sample.total), column[-1]]
    times = [max(sample.time, part.start) - origin for sample in samples]
    for index, kind in enumerate(MEMORY):
        if (highest := max(sample.levels.get(kind, 0) for sample in part.memory)) <= 0:
            continue
        tops = (sum(s.levels.get(below, 0) for below in MEMORY[: index + 1]) for s in samples)
        levels = groupby(zip(times, tops, strict=True), lambda corner: corner[1] // resolution)
        starts, heights = zip(*(next(level) for _, level in levels), strict=True)
        style, name = f"m-{kind}", words.KINDS[kind]
        url = attributes(f"area {style}", title=f"{name}: at most {words.size(highest)}")
        area = chart.axes.stairs(heights, [*starts, part.end - origin], fill=True, url=url)
        area.set(color=COLOURS[style], zorder=1 - index / 100)
        chart.legend[style] = name
