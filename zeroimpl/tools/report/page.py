"""One run or two as a page that needs no other file, and may ask for none."""

import base64
import hashlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jinja2

from zeroimpl.tools.report import advice, tables, words
from zeroimpl.tools.report.drawing import GUTTER, Chart, joint_legend, palette
from zeroimpl.tools.report.files import SIGNATURE, asset
from zeroimpl.tools.report.memory import draw_memory
from zeroimpl.tools.report.slices import draw_layouts, draw_owners, padded_numel
from zeroimpl.tools.report.steps import HELD, WORK, Run, Step
from zeroimpl.tools.report.timeline import draw_breakdown, draw_strips, draw_timeline

MOST_RANKS = 4
MOST_STEPS = 6
MOST_MARKS = 5000
"""A further step is drawn only if the timelines then stay within so many."""
_ROW_MARKS = 400


class Panel(NamedTuple):
    """One step of one run."""

    step: Step
    timeline: Chart
    strips: Chart | None
    memory: dict[int, Chart]


class Side(NamedTuple):
    """All that is shown of one run."""

    letter: str
    run: Run
    ranks: list[int]
    panels: list[Panel]
    owners: Chart
    layouts: Chart
    findings: list[advice.Recommendation]


def render_page(runs: Sequence[Run]) -> str:
    dark = f"@media screen and (prefers-color-scheme: dark){{{palette(dark=True)}}}"
    style = asset("page.css") + asset("chart.css") + palette(dark=False) + dark
    script = asset("page.js")
    environment = jinja2.Environment(
        loader=jinja2.FunctionLoader(asset),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals |= {"words": words, "tables": tables, "advice": advice, "GUTTER": GUTTER}
    environment.globals |= {"WORK": WORK, "HELD": HELD, "joint_legend": joint_legend}
    letters = "AB" if len(runs) > 1 else [""]
    return environment.get_template("page.html").render(
        signature=SIGNATURE,
        style=style,
        script=script,
        policy=f"default-src 'none'; base-uri 'none'; form-action 'none'; "
        f"style-src {_hash(style)}; script-src {_hash(script)}",
        runs=runs,
        sides=[_side(letter, run, runs) for letter, run in zip(letters, runs, strict=True)],
        breakdown=draw_breakdown(_breakdown_rows(runs)),
    )


def _side(letter: str, run: Run, runs: Sequence[Run]) -> Side:
    ranks = run.ranks_to_draw(MOST_RANKS // len(runs))
    owners = draw_owners(run.trace, max(padded_numel(one.trace) for one in runs))
    panels = list(_panels(run, runs, ranks))
    return Side(letter, run, ranks, panels, owners, draw_layouts(run.trace), advice.advise(run))


def _panels(run: Run, runs: Sequence[Run], ranks: list[int]) -> Iterator[Panel]:
    """The typical step comes first, and then the slowest. Two runs show only the former."""
    others = sorted((s for s in run.steps if s is not run.typical), key=lambda s: -s.seconds)
    most, marks = max(one.fullest.peak.total for one in runs), 0
    for step in [run.typical, *others][: MOST_STEPS if len(runs) == 1 else 1]:
        span = max([step.span, *(one.typical.span for one in runs if one is not run)])
        timeline = draw_timeline(run, step, ranks, span, _ROW_MARKS)
        strips = draw_strips(run, step, span) if len(step.shares) > len(ranks) else None
        memory = {rank: draw_memory(step, rank, span, most) for rank in ranks}
        yield Panel(step, timeline, strips, memory)
        marks += len(timeline.plot)
        if marks + len(timeline.plot) > MOST_MARKS:
            return


def _breakdown_rows(runs: Sequence[Run]) -> list[tuple[str, Run, int | None]]:
    if len(runs) > 1:
        return [(letter, run, None) for letter, run in zip("AB", runs, strict=True)]
    ranks = runs[0].ranks_to_draw(MOST_RANKS)
    rows: list[tuple[str, Run, int | None]] = [(f"rank {rank}", runs[0], rank) for rank in ranks]
    return [("all ranks", runs[0], None), *rows] if len(ranks) < len(runs[0].trace.ranks) else rows


def _hash(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"
