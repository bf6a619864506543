"""The charts of who owns what: the whole model by rank, and the inside of a unit."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import accumulate

from zeroimpl.metrics.text import amount
from zeroimpl.tools.report import words
from zeroimpl.tools.report.drawing import GRAIN, PLOT, Chart, add, brief, spread
from zeroimpl.tools.report.trace import Trace, TraceUnit

MOST_RANKS = 4
MOST_LAYOUTS = 6
MOST_PARAMETERS = 200
MOST_SHARDS = 64
_STATE = ("weights", "gradients", "optimizer")


def padded_numel(trace: Trace) -> int:
    return trace.shards * sum(unit.shard_numel for unit in trace.units)


def draw_owners(trace: Trace, span: int) -> Chart:
    chart = Chart("Which part of the weights, gradients and optimizer state each rank holds", span)
    starts = accumulate((trace.shards * unit.shard_numel for unit in trace.units), initial=0)
    placed = list(zip(starts, trace.units, strict=False))
    chart.name_row("units", 20, "row strong")
    for start, unit in placed:
        end = start + trace.shards * unit.shard_numel
        tip = f"{unit.name}: {unit.numel:,} elements"
        chart.bar(start, end, 20, "phase", tip, brief(unit.name))
    chart.y += 26
    for state in _STATE:
        if having := [(at, unit) for at, unit in placed if unit.trainable or state == "weights"]:
            chart.heading(words.KINDS[state], _summary(trace, state, [u for _, u in having]))
            for rank in spread(len(trace.ranks), MOST_RANKS):
                _draw_rank(chart, trace, state, rank, having)
            chart.y += 3
    chart.axis("elements", amount)
    chart.legend = {"key": "owns this slice"} | chart.legend | {"band": "does not hold it"}
    return chart


def draw_layouts(trace: Trace) -> Chart:
    """Units of the same shapes are drawn once, each at the full width."""
    alike = defaultdict(list)
    for unit in trace.units:
        alike[unit.dtype, tuple(tuple(p.shape) for p in unit.parameters)].append(unit)
    chart = Chart("The parameters in a unit, and the shards that it is cut into", 1)
    largest = sorted(alike.values(), key=lambda units: -len(units) * units[0].numel)
    for unit, *others in largest[:MOST_LAYOUTS]:
        more = f", and {words.several(len(others), 'more unit')} like it" * bool(others)
        chart.heading("unit", f"{unit.name}: {unit.numel:,} elements{more}")
        _draw_parameters(chart, unit, unit.shard_numel * trace.shards)
        _draw_shards(chart, trace, unit)
    chart.y -= 8
    chart.axis("of the unit", lambda share: f"{share:.0%}")
    return chart


def _is_whole(trace: Trace, state: str, unit: TraceUnit) -> bool:
    return unit.persistent if state == "weights" else state == "gradients" and trace.zero.stage < 2


def _summary(trace: Trace, state: str, units: list[TraceUnit]) -> str:
    held = sum(u.shard_numel * (trace.shards if _is_whole(trace, state, u) else 1) for u in units)
    share = held / (trace.shards * sum(unit.shard_numel for unit in units))
    used = {getattr(unit.stores, state) for unit in units}
    where = " and ".join(phrase for store, phrase in words.STORES.items() if store in used)
    return f"each rank holds {'all' if share == 1 else words.percent(share)}, {where}"


def _draw_rank(
    chart: Chart, trace: Trace, state: str, rank: int, placed: list[tuple[int, TraceUnit]]
) -> None:
    position = trace.group_of(rank).index(rank)
    chart.name_row(f"rank {rank}", 14)
    chart.band(14, padded_numel(trace))
    place = chart.stretched(14)
    whole = [(at, u.shard_numel * trace.shards) for at, u in placed if _is_whole(trace, state, u)]
    own = [(at + position * unit.shard_numel, unit.shard_numel) for at, unit in placed]
    if whole and trace.shards > 1:
        chart.legend["key copy-of"] = "holds a copy of it"
        path = add(place, "path", d="".join(_boxes(chart, whole)), class_=f"area m-{state} copy-of")
        add(path, "title", f"rank {rank} holds a copy of these {words.KINDS[state]}")
    path = add(place, "path", d="".join(_boxes(chart, own)), class_=f"area own m-{state}")
    if PLOT * padded_numel(trace) < chart.span * trace.shards * len(placed):
        path.set("class", f"{path.get('class')} thin")  # or the slices would be under a pixel
    add(path, "title", f"rank {rank} owns slice {position + 1} of {trace.shards} of each unit")
    chart.y += 16


def _boxes(chart: Chart, runs: list[tuple[int, int]]) -> Iterator[str]:
    for start, length in runs:
        x, width = (round(GRAIN * value / chart.span, 1) for value in (start, length))
        yield f"M{x:g} 0h{width:g}v14h-{width:g}z"


def _draw_parameters(chart: Chart, unit: TraceUnit, numel: int) -> None:
    chart.name_row("parameters", 20)
    chart.band(20)
    for one in sorted(unit.parameters, key=lambda one: -one.numel)[:MOST_PARAMETERS]:
        tip = f"{one.name}: {' by '.join(map(str, one.shape)) or 'a scalar'}, from {one.offset:,}"
        start, end = one.offset / numel, (one.offset + one.numel) / numel
        chart.bar(start, end, 20, "forward", tip, brief(one.name))
    chart.y += 22


def _draw_shards(chart: Chart, trace: Trace, unit: TraceUnit) -> None:
    chart.name_row("shards", 18)
    chart.band(18)
    for position in spread(trace.shards, MOST_SHARDS):
        owners = [group[position] for group in trace.shard_groups]
        label = f"rank{'s' * (len(owners) > 1)} {words.listed(owners, 4)}"
        first = position * unit.shard_numel
        tip = f"{label}: elements {first:,} to {first + unit.shard_numel - 1:,}"
        start, end = position / trace.shards, (position + 1) / trace.shards
        chart.bar(start, end, 18, "m-weights", tip, label if trace.shards <= 16 else str(owners[0]))
    chart.y += 26
