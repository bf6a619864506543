"""One chart of a typical step as a file of its own, for documents and slides."""

from collections.abc import Sequence
from xml.etree.ElementTree import Element, tostring

from zeroimpl.tools.report import words
from zeroimpl.tools.report.drawing import (
    GUTTER,
    PLOT,
    Chart,
    add,
    joint_legend,
    palette,
    text_width,
)
from zeroimpl.tools.report.files import SIGNATURE, asset
from zeroimpl.tools.report.memory import draw_memory
from zeroimpl.tools.report.slices import draw_owners, padded_numel
from zeroimpl.tools.report.steps import HELD, Run
from zeroimpl.tools.report.timeline import draw_timeline

_MARGIN = 14
_MARKS = 120


def render_picture(runs: Sequence[Run], which: str) -> str:
    width = GUTTER + PLOT + 2 * _MARGIN
    root = Element("svg", {"xmlns": "http://www.w3.org/2000/svg", "class": "chart", "role": "img"})
    charts = [_chart(run, runs, which) for run in runs]
    add(root, "title", charts[0].description)
    add(root, "style", asset("chart.css") + palette(dark=False))
    add(root, "rect", width="100%", height="100%", fill="#fff")
    y = float(_MARGIN)
    for run, chart in zip(runs, charts, strict=True):
        caption = add(root, "text", x=_MARGIN, y=y + 12, class_="caption")
        add(caption, "tspan", run.trace.name, class_="strong")
        add(caption, "tspan", _caption(run, which), dx=10, class_="faint")
        y += 24
        add(root, "svg", x=_MARGIN, y=y, width=GUTTER, height=chart.y).append(chart.gutter)
        add(root, "svg", x=_MARGIN + GUTTER, y=y, width=PLOT, height=chart.y).append(chart.plot)
        y += chart.y + 10
    legend = joint_legend(charts)
    height = round(_draw_legend(root, legend, y) + _MARGIN)
    root.attrib |= {"width": str(width), "height": str(height), "viewBox": f"0 0 {width} {height}"}
    return f"{SIGNATURE}\n{tostring(root, encoding='unicode')}\n"


def _chart(run: Run, runs: Sequence[Run], which: str) -> Chart:
    span = max(one.typical.span for one in runs)
    if which == "slices":
        return draw_owners(run.trace, max(padded_numel(one.trace) for one in runs))
    if which == "memory":
        most = max(one.typical.shares[0].peak.total for one in runs)
        return draw_memory(run.typical, 0, span, most)
    return draw_timeline(run, run.typical, run.ranks_to_draw(2 // len(runs)), span, _MARKS)


def _caption(run: Run, which: str) -> str:
    trace, shares = run.trace, run.typical.shares
    facts = [f"stage {trace.zero.stage} on {words.several(len(trace.ranks), 'rank')}"]
    if which == "timeline":
        held = sum(share.seconds[activity] for share in shares for activity in HELD) / len(shares)
        facts.append(f"{words.duration(run.typical.seconds)}, held up for {words.duration(held)}")
    if which == "memory":
        stored = {store: run.offloaded(store) for store in ("host", "disk")}
        facts += [f"{words.size(n)} more {words.STORES[at]}" for at, n in stored.items() if n]
    return " · ".join(facts)


def _draw_legend(root: Element, legend: dict[str, str], y: float) -> float:
    x = left = float(_MARGIN + GUTTER)
    for style, name in legend.items():
        width = 30 + text_width(name)
        if x + width > left + PLOT:
            x, y = left, y + 18
        add(root, "rect", x=x, y=y, width=11, height=11, rx=2, class_=f"swatch {style}")
        add(root, "text", name, x=x + 16, y=y + 10)
        x += width
    return y + 12
