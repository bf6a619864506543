"""The charts of ownership: which rank holds which part of the model, and how a unit is sharded."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import accumulate

from matplotlib.figure import Figure

from zeroimpl.metrics.text import amount
from zeroimpl.tools.report import words
from zeroimpl.tools.report.chart import PLOT, Bar, Chart, brief, first_and_last
from zeroimpl.tools.report.trace import Trace, TraceUnit

MAX_RANKS = 4
MAX_LAYOUTS = 6
MAX_PARAMETERS = 200
MAX_SHARDS = 64


def padded_numel(trace: Trace) -> int:
    return trace.shards * sum(unit.shard_numel for unit in trace.units)


def draw_owners(figure: Figure, trace: Trace, span: int) -> Chart:
    """Lay the units side by side, and draw below them what each rank holds of each state."""
    description = "Which part of the weights, gradients and optimizer state each rank holds"
    chart = Chart(figure, description, span)
    starts = accumulate((trace.shards * unit.shard_numel for unit in trace.units), initial=0)
    placed = list(zip(starts, trace.units, strict=False))
    chart.name_row("units", 20, weight="bold")
    bars = []
    for start, unit in placed:
        end, tip = start + trace.shards * unit.shard_numel, f"{unit.name}: {unit.numel:,} elements"
        bars.append(Bar(start, end, "phase", tip, brief(unit.name)))
    chart.bars(bars, 20)
    chart.y += 26
    for state in ("weights", "gradients", "optimizer"):
        if having := [(at, unit) for at, unit in placed if unit.trainable or state == "weights"]:
            chart.heading(words.KINDS[state], _summary(trace, state, [u for _, u in having]))
            for rank in first_and_last(len(trace.ranks), MAX_RANKS):
                _draw_rank(chart, trace, state, rank, having)
            chart.y += 3
    chart.x_axis("elements", amount)
    chart.legend |= {"owned": "owns this slice", "band": "does not hold it"}
    return chart


def draw_layouts(figure: Figure, trace: Trace) -> Chart:
    """Draw the parameters and shards of the largest units. Units of equal shapes are drawn once."""
    alike = defaultdict(list)
    for unit in trace.units:
        alike[unit.dtype, tuple(tuple(p.shape) for p in unit.parameters)].append(unit)
    chart = Chart(figure, "The parameters in a unit, and the shards that it is cut into", 1)
    largest = sorted(alike.values(), key=lambda units: -len(units) * units[0].numel)
    for unit, *others in largest[:MAX_LAYOUTS]:
        more = f", and {words.several(len(others), 'more unit')} like it" * bool(others)
        chart.heading("unit", f"{unit.name}: {unit.numel:,} elements{more}")
        chart.row("parameters", _parameter_bars(unit, unit.shard_numel * trace.shards), 20)
        chart.row("shards", _shard_bars(trace, unit), 18)
        chart.y += 4
    chart.x_axis("of the unit", lambda fraction: f"{fraction:.0%}")
    return chart


def _is_replicated(trace: Trace, state: str, unit: TraceUnit) -> bool:
    return unit.persistent if state == "weights" else state == "gradients" and trace.zero.stage < 2


def _summary(trace: Trace, state: str, units: list[TraceUnit]) -> str:
    shards = trace.shards
    held = sum(u.shard_numel * (shards if _is_replicated(trace, state, u) else 1) for u in units)
    fraction = held / (shards * sum(unit.shard_numel for unit in units))
    used = {getattr(unit.stores, state) for unit in units}
    where = " and ".join(phrase for store, phrase in words.STORES.items() if store in used)
    return f"each rank holds {'all' if fraction == 1 else words.percent(fraction)}, {where}"


def _draw_rank(
    chart: Chart, trace: Trace, state: str, rank: int, placed: list[tuple[int, TraceUnit]]
) -> None:
    position, y, pixel = trace.group_of(rank).index(rank), chart.y, chart.span / PLOT
    chart.name_row(f"rank {rank}", 14)
    chart.band(14, padded_numel(trace))
    copies, own = [], []
    for at, unit in placed:
        if trace.shards > 1 and _is_replicated(trace, state, unit):
            copies.append((at, at + trace.shards * unit.shard_numel, y))
        start = at + position * unit.shard_numel
        own.append((start, start + max(unit.shard_numel, pixel), y))  # at least visible
    if copies:
        chart.legend["copied"] = "holds a copy of it"
        tip = f"rank {rank} holds a copy of these {words.KINDS[state]}"
        chart.segments(copies, 14, f"m-{state}", tip, alpha=0.35)
    tip = f"rank {rank} owns slice {position + 1} of {trace.shards} of each unit"
    chart.segments(own, 14, f"m-{state}", tip)
    chart.y += 16


def _parameter_bars(unit: TraceUnit, numel: int) -> Iterator[Bar]:
    for one in sorted(unit.parameters, key=lambda one: -one.numel)[:MAX_PARAMETERS]:
        tip = f"{one.name}: {' by '.join(map(str, one.shape)) or 'a scalar'}, from {one.offset:,}"
        start, end = one.offset / numel, (one.offset + one.numel) / numel
        yield Bar(start, end, "forward", tip, brief(one.name))


def _shard_bars(trace: Trace, unit: TraceUnit) -> Iterator[Bar]:
    for position in first_and_last(trace.shards, MAX_SHARDS):
        owners = [group[position] for group in trace.shard_groups]
        label = f"rank{'s' * (len(owners) > 1)} {words.listed(owners, 4)}"
        first = position * unit.shard_numel
        tip = f"{label}: elements {first:,} to {first + unit.shard_numel - 1:,}"
        start, end = position / trace.shards, (position + 1) / trace.shards
        yield Bar(start, end, "m-weights", tip, label if trace.shards <= 16 else str(owners[0]))
