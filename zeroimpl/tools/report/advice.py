"""The section "What to change": each large cost of a step, with its evidence and remedies.

Each `_about_*` function measures one group of costs, however small, and `advise` keeps those that
are worth acting on. The remedies that are config settings come from `remedies.py`.
"""

from collections.abc import Iterable, Iterator
from statistics import fmean, median
from typing import NamedTuple

from zeroimpl.tools.report import remedies, words
from zeroimpl.tools.report.experts import Loads
from zeroimpl.tools.report.overlap import obstacles, update_times
from zeroimpl.tools.report.remedies import ZERO, Remedy, waits
from zeroimpl.tools.report.steps import HELD, WORK, RankStep, Run
from zeroimpl.tools.report.trace import Trace

WORTHWHILE = 0.05
"""A cost is reported from this fraction of a step. A remedy must affect half as much time."""

_LOADER = "Load batches ahead, as a `DataLoader` with `num_workers` does, and log less often."
_SLOW_RANK_REMEDIES = {
    "outside": f"Its script is slow between the engine's calls. {_LOADER}",
    "disk": "Its disk is slower, or shared with more ranks. Measure it with `zeroimpl tune-nvme`.",
    "worker": "Its overlapped update takes longer. Check that its disk and its cores are as fast "
    "as the others', and not shared with more ranks.",
    "link": "Its transfers take longer than the others', so check its link.",
    "compute": "Give it batches as large as the others', and check that its processor is not "
    "shared or throttled.",
}
_OBSTACLES = {
    "clipping": "Clipping",
    "weighted loss": "A weighted loss",
    "settings": "A change of the optimizer's settings",
}


class Recommendation(NamedTuple):
    topic: str
    title: str
    seconds: float
    evidence: str
    remedies: Iterable[Remedy]


def advise(run: Run) -> list[Recommendation]:
    """Return the costs that are worth acting on, the largest first."""
    least = WORTHWHILE * run.seconds
    loads = Loads(run)
    found = [*_about_ranks(run, loads, least), *_about_collectives(run), *_about_offload(run)]
    found += _about_split_layers(run, loads)
    found += [*_about_update(run), *_about_votes(run), *_about_compute(run)]
    return [
        finding._replace(remedies=[one for one in finding.remedies if one.seconds >= least / 2])
        for finding in sorted(found, key=lambda finding: -finding.seconds)
        if finding.seconds >= least
    ]


def to_save_memory(run: Run) -> tuple[int, Remedy] | None:
    """Return the one change that frees most of the peak, after the most bytes that it frees."""
    savings = (saving for saving in _savings(run) if saving[0] > 0)
    return max(savings, key=lambda saving: saving[0], default=None)


def _about_ranks(run: Run, loads: Loads, least: float) -> Iterator[Recommendation]:
    """Tell a rank that is always slow from ranks that take turns at being last.

    The slowest rank is the one that waits least for the others. Waits for a rank whose experts have
    more tokens are left to `_about_split_layers`.
    """
    ranks = range(len(run.trace.ranks))
    if len(ranks) == 1:
        return
    by_step = [[p.seconds["late"] - loads.waited(p) for p in step.by_rank] for step in run.steps]
    late = [fmean(step[rank] for step in by_step) for rank in ranks]
    slowest = late.index(min(late))
    lead = median(late[rank] for rank in ranks if rank != slowest) - late[slowest]
    awaited = sum(_is_awaited(step, slowest) for step in by_step)
    is_slow = lead >= least and awaited >= 0.75 * len(run.steps)
    if is_slow:
        slow = [rank for rank in ranks if late[rank] <= late[slowest] + lead / 4]
        yield _slow_rank(run, slowest, slow, lead, awaited)
    seconds = late[slowest] if is_slow else fmean(late)
    evidence = "In this time another rank had not yet reached a collective or a vote, so a "
    evidence += "faster link would not save it. It is not always the same rank that comes last."
    text = "Give all ranks batches of the same size and length, and each a processor of its own."
    if run.spent("overlapped") >= least:
        evidence += " That rank may have been waiting for its own overlapped update."
    yield Recommendation(
        "turns", "Ranks wait for each other", seconds, evidence, [Remedy(seconds, text, {})]
    )


def _is_awaited(late: list[float], rank: int) -> bool:
    return late[rank] < median([*late[:rank], *late[rank + 1 :]])


def _slow_rank(
    run: Run, slowest: int, slow: list[int], lead: float, awaited: int
) -> Recommendation:
    others = [rank for rank in range(len(run.trace.ranks)) if rank not in slow]
    excess = {
        activity: run.spent(activity, rank=slowest)
        - median(run.spent(activity, rank=rank) for rank in others)
        for activity in WORK + HELD
    }
    where = max(excess, key=excess.__getitem__)
    place = f"{'' if where == 'outside' else 'on '}{words.ACTIVITIES[where]}"
    when = f"in {awaited} of {len(run.steps)} steps" if len(run.steps) > 1 else "in this trace"
    evidence = f"The others wait for rank {slowest} {when}. It spends "
    evidence += f"{words.duration(excess[where])} more than they do {place}."
    who = f"Ranks {words.listed(slow, 8)} are" if len(slow) > 1 else f"Rank {slowest} is"
    title = f"{who} slower than the others"
    remedy = Remedy(lead, _SLOW_RANK_REMEDIES[_likely_cause(run, slowest, where)], {})
    return Recommendation("slow-rank", title, lead, evidence, [remedy])


def _likely_cause(run: Run, rank: int, activity: str) -> str:
    """Return the likely cause of a rank's extra time in an activity, as a key of the remedies.

    Slow launches point to the processor, and so do slow transfers between CPU ranks on one node.
    """
    if activity in WORK:
        return "outside" if activity == "outside" else "compute"
    if activity in ("read", "write"):
        return "disk"
    if activity == "overlapped":
        return "worker"
    stalled = (pair for step in run.steps for pair in step.by_rank[rank].stalled)
    waited = sum(i.seconds for i, s in stalled if (i.activity, s.event.kind) == (activity, "wait"))
    mostly_waits = 2 * waited / len(run.steps) > run.spent(activity, rank=rank)
    return "link" if mostly_waits and _has_links(run) else "compute"


def _has_links(run: Run) -> bool:
    return run.trace.device != "cpu" or len(set(run.trace.nodes)) > 1


def _about_collectives(run: Run) -> Iterator[Recommendation]:
    in_attention = 2 * remedies.in_sequence_groups(run, "model") > run.spent("model")
    who = "Sequence groups" if in_attention else "Split layers"
    for kind, title, helps in (
        ("gather", "Gathers are not hidden behind compute", remedies.for_gathers(run)),
        ("reduce", "Reductions are not hidden behind compute", remedies.for_reductions(run)),
        ("optimizer", "The optimizer waits for its own collectives", []),
        ("model", f"{who} wait for their collectives", remedies.for_model(run)),
    ):
        if run.count(kind):
            if 2 * waits(run, kind) < run.spent(kind):
                title = f"Launching the {words.ACTIVITIES[kind]} takes time"
            yield Recommendation(kind, title, run.spent(kind), _traffic(run, kind), helps)


def _about_split_layers(run: Run, loads: Loads) -> Iterator[Recommendation]:
    if loads.layers:
        seconds, title = run.mean(loads.waited), "Uneven loads of experts make ranks wait"
        evidence = "In a call of a layer, the busiest rank of a group gets "
        evidence += f"{words.times(loads.rank_imbalance)} the mean of the tokens, and the others "
        evidence += f"wait for it. The busiest expert gets {words.times(loads.expert_imbalance)} "
        evidence += f"its layer's mean, and {words.several(loads.idle_experts, 'expert')} got none."
        helps = remedies.for_uneven_load(run, seconds)
        yield Recommendation("uneven-load", title, seconds, evidence, helps)

    seconds = run.spent("roll_call")
    evidence = "Before a split layer sends tensors, its ranks exchange a small message. This time "
    evidence += "passed after all had arrived: it queued behind a transfer, or for a free core."
    text = "The number of roll calls is fixed, so a larger micro-batch makes them count for less."
    yield Recommendation(
        "roll-call", "Roll calls are slow", seconds, evidence, [Remedy(seconds, text, {})]
    )


def _traffic(run: Run, kind: str) -> str:
    count, waited = words.several(run.count(kind), words.TRANSFER[kind]), waits(run, kind)
    text = f"A rank sends {words.size(run.moved(kind))} in {count}. Launching takes "
    text += f"{words.duration(run.spent(kind) - waited)}, and waiting {words.duration(waited)}."
    if len(run.trace.ranks) > 1:
        text += " The last rank waited too, so that wait is for the link, and not for a rank."
        if not _has_links(run):
            text += " Between CPU ranks on one node, the link is a thread that needs a free core."
    return text


def _about_offload(run: Run) -> Iterator[Recommendation]:
    read, written = (words.size(run.moved(kind)) for kind in ("read", "write"))
    in_step = run.held(lambda i, _: i.activity in ("read", "write") and i.phase == "step")
    evidence = f"A rank reads {read} and writes {written}."
    if run.overlaps:
        evidence += " These waits are for gradients and weights, and not for the overlapped update."
    elif run.trains:
        evidence += f" {words.duration(in_step)} of the waiting is in the update."
    seconds = run.spent("read", "write")
    yield Recommendation(
        "disk", "Ranks wait for the disk", seconds, evidence, remedies.for_disks(run)
    )

    title = "Ranks wait for copies to and from the host"
    evidence = f"A rank copies {words.size(run.moved('copy'))}."
    yield Recommendation("copy", title, run.spent("copy"), evidence, remedies.for_copies(run))


def _about_update(run: Run) -> Iterator[Recommendation]:
    if run.overlaps:
        times = update_times(run)
        evidence = f"The worker is busy for {words.duration(times.busy)}, of which "
        evidence += f"{words.percent(times.share_hidden)} is hidden behind the passes."
        if times.early:
            evidence += f" It works {words.duration(times.early)} on early updates, and "
            evidence += f"{words.percent(times.wasted / times.early)} of that is thrown away."
        for obstacle, count in obstacles(run).items():
            if name := _OBSTACLES.get(obstacle):
                evidence += f" {name} rules out an early update in {count} of {run.updates} steps."
        title, seconds = "The passes wait for the update", run.spent("overlapped")
        yield Recommendation("overlapped", title, seconds, evidence, remedies.for_update(run))
    elif run.trace.device != "cpu" and run.trace.zero.offload_optimizer.device != "none":
        seconds = run.spent("update")
        text = "The update uses torch's threads. Set `OMP_NUM_THREADS` to the cores for each rank."
        helps = [*remedies.overlap_update(run, seconds), Remedy(seconds, text, {})]
        helps += remedies.less_offload(run, seconds)
        evidence = "An offloaded optimizer runs on the CPU, and the GPU waits for it."
        yield Recommendation("update", "The update is on the host", seconds, evidence, helps)


def _about_votes(run: Run) -> Iterator[Recommendation]:
    def misses(part: RankStep) -> int:
        """Count the votes beyond those of a learnt order: two a pass, and up to three a step."""
        return max(part.votes - 2 * len(part.by_kind["phase"]) - 1, 0)

    seconds, count = run.spent("vote"), run.mean(lambda part: part.votes)
    evidence = f"Ranks vote {words.several(count, 'time')}"
    if (extra := run.mean(misses)) < count / 4:
        title = "Votes are slow"
        evidence += ", as a learnt schedule does. A vote is a small message, and this time passed "
        evidence += "after all ranks had arrived: it queued behind a transfer, or for a free core."
        text = "The number of votes is fixed, so a larger micro-batch makes them count for less."
    else:
        title = "The schedule misses"
        evidence += f", {words.number(extra)} more than a learnt schedule needs. A unit that it "
        evidence += "does not expect costs a vote, and is not prefetched."
        text = "Trace after three steps or more, since the schedule learns from the first ones."
        if misses(run.rank_steps[-1]) and len(run.steps) > 3:
            text = "The model's path keeps changing. Name the class that chooses, such as a layer "
            text += f"of experts, in `{ZERO}leaf_module.classes`, so that it is one unit."
    yield Recommendation("vote", title, seconds, evidence, [Remedy(seconds, text, {})])


def _about_compute(run: Run) -> Iterator[Recommendation]:
    seconds = min(run.spent("outside", rank=rank) for rank in range(len(run.trace.ranks)))
    evidence = "This is the script's own time on every rank: loading data, the loss, or logging."
    title = "Time passes outside the engine"
    yield Recommendation("outside", title, seconds, evidence, [Remedy(seconds, _LOADER, {})])

    seconds = run.spent("recompute")
    evidence = "Activation checkpointing runs parts of the forward again, to save memory."
    text = "If there is memory to spare, checkpoint fewer modules."
    yield Recommendation(
        "recompute", "Backward recomputes", seconds, evidence, [Remedy(seconds, text, {})]
    )


def _beyond_checkpointing(trace: Trace, activations: int) -> Iterator[tuple[int, Remedy]]:
    """Both keys are for Transformers' models, and a trace does not say whether this is one."""
    ways = trace.sequence.ways if trace.sequence else 1
    if not trace.settings.get("zeroimpl.tiling.enabled"):
        text = "Computes the MLPs and the logits of a Transformers model in tiles of tokens."
        yield activations, Remedy(0, text, {"zeroimpl.tiling.enabled": True})
    elif len(trace.ranks) % (2 * ways) == 0:
        text = "Gives each rank half as many tokens of each sample, at the cost of all-to-alls."
        yield activations // 2, Remedy(0, text, {remedies.SEQUENCE_SIZE: 2 * ways})


def _savings(run: Run) -> Iterator[tuple[int, Remedy]]:
    """Yield each change that would lower the peak of memory, after the bytes that it affects."""
    trace, zero, peak = run.trace, run.trace.zero, run.fullest.peak.levels
    ranks = trace.shards if zero.stage else len(trace.ranks)
    if zero.stage < 3 and ranks > 1 and (zero.stage or not run.count("optimizer")):
        stage = zero.stage + 1 if run.trains else 3
        kind = ("optimizer", "gradients", "weights")[stage - 1]
        text = f"Shards the {words.KINDS[kind]} over {ranks} ranks."
        yield peak.get(kind, 0) * (ranks - 1) // ranks, Remedy(0, text, {f"{ZERO}stage": stage})
    if run.trains and not run.spent("recompute"):
        text = "Checkpoint the blocks' activations, at the cost of a second forward, or use a "
        yield peak.get("activations", 0), Remedy(0, f"{text}smaller micro-batch.", {})
    if run.trains and run.spent("recompute"):
        yield from _beyond_checkpointing(trace, peak.get("activations", 0))
    for name, kind, stage in (("optimizer", "optimizer", 1), ("param", "weights", 3)):
        if getattr(zero, f"offload_{name}").device == "none" and zero.stage >= stage:
            text, store = f"Moves the {words.KINDS[kind]} to host memory.", "cpu"
            if trace.device == "cpu":
                text, store = f"Moves the {words.KINDS[kind]} to the disk at `nvme_path`.", "nvme"
            changes: dict[str, str | int] = {f"{ZERO}offload_{name}.device": store}
            if (name, store) == ("param", "nvme"):
                changes[f"{ZERO}offload_param.max_in_cpu"] = 0
            yield peak.get(kind, 0), Remedy(0, text, changes)
