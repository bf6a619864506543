"""The contents of the page's headlines and tables. `assets/body.html` calls these functions."""

import json
from collections.abc import Callable, Iterable, Sequence
from heapq import nlargest
from typing import Any, NamedTuple

from zeroimpl.metrics.text import amount
from zeroimpl.tools.report import words
from zeroimpl.tools.report.experts import Loads
from zeroimpl.tools.report.overlap import update_times
from zeroimpl.tools.report.stalls import Stall
from zeroimpl.tools.report.steps import HELD, Interval, Run, Step
from zeroimpl.tools.report.trace import COLLECTIVES, MEETINGS, MEMORY, OFFLOADED, Trace

MAX_STALLS = 8
_OFFLOADED = {
    "host": "offloaded to the host",
    "disk": "offloaded to disk",
    "spare": "spare shards",
    "staging": "staging",
}
_OF_UPDATE = {
    "busy": ("the worker is busy", ""),
    "hidden": ("hidden behind the passes", ""),
    "early": ("begun during backward", "early"),
    "wasted": ("of that, thrown away", "wasted"),
    "computing": ("the worker computes", ""),
    "for_reads": ("waits for disk reads", ""),
    "for_writes": ("waits for disk writes", ""),
    "for_copies": ("waits for copies", ""),
}
_MOVED = {
    "gather": "sent in gathers",
    "reduce": "sent in reductions",
    "optimizer": "sent by the optimizer",
    "model": "sent by the model",
    "read": "read from disk",
    "write": "written to disk",
    "copy": "copied",
}
_PRECISIONS = {"fp16.enabled": "fp16", "bf16.enabled": "bf16", "torch_autocast.enabled": "autocast"}


class Metric(NamedTuple):
    """One row of a table. `write` formats a value, and `style` names its colour in the charts."""

    key: str
    name: str
    values: Sequence[float]
    """One for each run."""
    write: Callable[[float], str]
    style: str = ""

    @property
    def change(self) -> str:
        """How the last run's value differs from the first's, as in "+1.2 ms (+5%)"."""
        first, last = self.values[0], self.values[-1]
        if abs(last - first) <= 1e-9 * abs(first):
            return "the same"
        sign = "+" if last > first else "\N{MINUS SIGN}"
        percent = f" ({sign}{words.percent(abs(last / first - 1))})" if first else ""
        return f"{sign}{self.write(abs(last - first))}{percent}"


class LongStall(NamedTuple):
    step: int
    rank: int
    start: float
    """From the start of its step."""
    seconds: float
    what: str
    during: str
    why: str
    style: str


def headlines(runs: Sequence[Run]) -> list[Metric]:
    whole = "a step" if any(run.trains for run in runs) else "the trace"
    hidden = [update_times(run).share_hidden for run in runs]
    return [
        Metric("time", f"time of {whole}", [run.seconds for run in runs], words.duration),
        Metric("held", "held up", [run.spent(*HELD) for run in runs], words.duration),
        Metric("sent", "sent by a rank", [run.moved(*COLLECTIVES) for run in runs], words.size),
        Metric("peak", "peak memory", [run.fullest.peak.total for run in runs], words.size),
        *[Metric("hidden", "update hidden", hidden, words.percent)]
        * any(run.overlaps for run in runs),
    ]


def overlapped_update(runs: Sequence[Run]) -> list[Metric]:
    measured = [update_times(run) for run in runs]
    return _nonzero(
        Metric(
            f"update-{key}", name, [getattr(one, key) for one in measured], words.duration, style
        )
        for key, (name, style) in _OF_UPDATE.items()
    )


def times(runs: Sequence[Run], activities: Sequence[str]) -> list[Metric]:
    return _nonzero(
        Metric(key, words.ACTIVITIES[key], [run.spent(key) for run in runs], words.duration, key)
        for key in activities
    )


def traffic(runs: Sequence[Run]) -> list[Metric]:
    moved = (
        Metric(f"{kind}-bytes", name, [run.moved(kind) for run in runs], words.size)
        for kind, name in _MOVED.items()
    )
    counts = (
        Metric(f"{kind}-count", words.ACTIVITIES[kind], [r.count(kind) for r in runs], words.number)
        for kind in COLLECTIVES
    )
    votes = Metric("votes", "votes", [r.mean(lambda s: s.votes) for r in runs], words.number)
    return _nonzero([*moved, *counts, votes])


def expert_load(runs: Sequence[Run]) -> list[Metric]:
    loads = [Loads(run) for run in runs]
    experts, ranks = [one.expert_imbalance for one in loads], [one.rank_imbalance for one in loads]
    waited = [run.mean(one.waited) for run, one in zip(runs, loads, strict=True)]
    return [
        Metric("expert-imbalance", "busiest expert, over its layer's mean", experts, words.times),
        Metric("rank-imbalance", "busiest rank in a call, over the mean", ranks, words.times),
        Metric("idle", "experts without a token", [x.idle_experts for x in loads], words.number),
        Metric("uneven", "waiting for a busier rank", waited, words.duration, "late"),
    ]


def peaks(runs: Sequence[Run]) -> list[Metric]:
    levels = [run.fullest.peak.levels for run in runs]
    return _nonzero(
        Metric(kind, words.KINDS[kind], [at.get(kind, 0) for at in levels], words.size, f"m-{kind}")
        for kind in MEMORY
    )


def undrawn(runs: Sequence[Run]) -> list[Metric]:
    """The memory that the chart leaves out: what is constant, and what is offloaded."""
    other = [run.fullest.peak.levels.get("other", 0) for run in runs]
    stored = (
        Metric(store, _OFFLOADED[store], [run.offloaded(store) for run in runs], words.size)
        for store in OFFLOADED
    )
    return _nonzero([Metric("other", "constant, and not the engine's", other, words.size), *stored])


def describe(trace: Trace) -> list[str]:
    ranks = words.several(len(trace.ranks), f"{'CPU' if trace.device == 'cpu' else 'GPU'} rank")
    nodes, replicas = len(set(trace.nodes)), len(trace.shard_groups)
    numel = amount(sum(unit.numel for unit in trace.units))
    facts = [f"stage {trace.zero.stage}", ranks + f" on {nodes} nodes" * (nodes > 1)]
    facts += [f"{numel} parameters in {words.several(len(trace.units), 'unit')}"]
    facts += [name for key, name in _PRECISIONS.items() if trace.settings.get(key)]
    facts += [f"{replicas} shard groups of {trace.shards}"] * (replicas > 1 and trace.shards > 1)
    facts += [f"split {split.ways} ways by {split.dimension}" for split in trace.splits]
    facts += [f"sequence groups of {trace.sequence.ways}"] if trace.sequence else []
    facts += ["tiled layers"] * bool(trace.settings.get("zeroimpl.tiling.enabled"))
    facts += [f"{trace.accumulation} micro-batches a step"] * (trace.accumulation > 1)
    for state in ("weights", "optimizer"):
        stores = {getattr(unit.stores, state) for unit in trace.units} - {"device"}
        facts += [f"{words.KINDS[state]} {words.STORES[store]}" for store in sorted(stores)]
    return facts


def settings(runs: Sequence[Run]) -> dict[str, list[str]]:
    """Return each config key with its value in each run, except for those of the trace itself."""
    everything = [_settings(run.trace) for run in runs]
    keys = dict.fromkeys(key for one in everything for key in one)
    return {
        key: [as_json(one[key]) if key in one else "unset" for one in everything]
        for key in keys
        if not key.startswith("zeroimpl.trace.")
    }


def as_json(value: Any) -> str:
    return "unset" if value is None else json.dumps(value, ensure_ascii=False)


def longest_stalls(run: Run) -> list[LongStall]:
    """A collective that held up several ranks is listed once, for the one that waited longest."""
    longest: dict[Any, tuple[float, Step, list[Interval], Stall]] = {}
    for step in run.steps:
        by_stall: dict[int, tuple[Stall, list[Interval]]] = {}
        for interval in (interval for part in step.by_rank for interval in part.intervals):
            if interval.stall is not None:
                by_stall.setdefault(id(interval.stall), (interval.stall, []))[1].append(interval)
        for stall, intervals in by_stall.values():
            seconds = sum(interval.seconds for interval in intervals)
            key = (stall.key, stall.number) if stall.is_shared else id(stall)
            if key not in longest or seconds > longest[key][0]:
                longest[key] = seconds, step, intervals, stall
    found = nlargest(MAX_STALLS, longest.values(), key=lambda one: one[0])
    return [_explained(*one) for one in found]


def _explained(seconds: float, step: Step, intervals: list[Interval], stall: Stall) -> LongStall:
    event, first = stall.event, intervals[0]
    late = sum(interval.seconds for interval in intervals if interval.activity == "late")
    style = "late" if late > seconds / 2 else stall.activity
    if style == "late":
        why = f"rank {stall.last_rank} came {words.duration(late)} later"
    elif event.kind == "launch":
        why = "the launch itself took that long"
    elif event.cause in MEETINGS:
        why = "the message was slow, though all ranks had arrived"
    elif event.cause == "update":
        why = "the worker had not yet finished that unit"
    elif (transfer := stall.transfer) is None:
        why = "it was launched before the trace began"
    else:
        lead = words.duration(event.start - transfer.start)
        why = f"{words.size(transfer.nbytes)}, launched {lead} before it was awaited"
    during = f"{first.phase} of {first.module}" if first.phase and first.module else first.phase
    what, start = words.transfer(event.cause, event.name), event.start - step.start
    return LongStall(
        step.number, stall.rank, start, seconds, what, during or "between passes", why, style
    )


def _settings(trace: Trace) -> dict[str, Any]:
    return {
        "ranks": len(trace.ranks),
        "nodes": len(set(trace.nodes)),
        "device": trace.device,
        "parameters": sum(unit.numel for unit in trace.units),
        "units": len(trace.units),
        **trace.settings,
        "gradient_accumulation_steps": trace.accumulation,
    }


def _nonzero(metrics: Iterable[Metric]) -> list[Metric]:
    return [metric for metric in metrics if any(metric.values)]
