"""The config settings that shorten each kind of stall.

Each `for_*` function yields the changes that apply to a run and are not yet in its config. A remedy
carries the time of the stalls that it affects, which is an upper bound on what it gains.
"""

import math
from bisect import bisect_left
from collections.abc import Iterable, Iterator
from itertools import accumulate
from typing import Any, NamedTuple

from zeroimpl.config.offload import Aio
from zeroimpl.tools.report import words
from zeroimpl.tools.report.overlap import obstacles, update_times
from zeroimpl.tools.report.steps import RankStep, Run
from zeroimpl.tools.report.trace import Trace, TraceEvent, TraceUnit

ZERO = "zero_optimization."
SPARE_BYTES = "zeroimpl.overlap.spare_bytes"
EXPERT_SIZE = "expert_parallel.autoep_size"
SEQUENCE_SIZE = "sequence_parallel_size"
SMALL_UNIT = 2**18
"""In elements. For a smaller unit, a launch costs a fixed time, so merging units saves time."""


class Remedy(NamedTuple):
    seconds: float
    text: str
    changes: dict[str, Any]
    """The new values by dotted config key. Empty if the remedy is not a setting."""


def waits(run: Run, *causes: str) -> float:
    """Return the seconds spent waiting for these kinds of transfer, as opposed to launching."""
    return run.held(lambda i, stall: i.activity in causes and stall.event.kind == "wait")


def for_gathers(run: Run) -> Iterator[Remedy]:
    zero, seconds = run.trace.zero, waits(run, "gather")
    if len(run.trace.ranks) == 1 and zero.stage == 3 and zero.offload_param.device == "none":
        text = "One rank has nobody to share with, so a gather only copies the weights."
        yield Remedy(run.spent("gather"), text, {f"{ZERO}stage": 2})
        return
    if not zero.overlap_comm:
        yield _overlap(seconds)
    if zero.stage == 3:
        yield from _prefetch(run, seconds)
        yield from _reuse(run)
    yield from _gathers_between_nodes(run, seconds)
    yield from _split_further(run, "gather")
    yield from _fewer_launches(run, "gather")
    if zero.stage < 3:
        yield from _accumulate(run, seconds, "The weights are gathered once a step")


def for_reductions(run: Run) -> Iterator[Remedy]:
    trace, zero, seconds = run.trace, run.trace.zero, waits(run, "reduce")
    yield from _deeper_reductions(run) if zero.overlap_comm else [_overlap(seconds)]
    if zero.stage == 2 and trace.accumulation > 1:
        whole = _bytes(unit for unit in trace.local_units if unit.trainable)
        text = f"Reduces once a step, and not after each of {trace.accumulation} micro-batches. "
        text += f"Each rank then holds whole gradients, of {whole}."
        yield Remedy(seconds * (1 - 1 / trace.accumulation), text, {f"{ZERO}stage": 1})
    if zero.stage >= 2 and trace.accumulation > 1:
        yield from _hybrid(trace, seconds, "Gradients then leave the node once a step.")
    yield from _hierarchical(trace, seconds)
    yield from _split_further(run, "reduce")
    yield from _fewer_launches(run, "reduce")
    if len(set(trace.nodes)) > 1 and not zero.zero_quantized_gradients:
        text = "Sends gradients between nodes in 4 bits. That is lossy, so watch the loss."
        yield Remedy(seconds, text, {f"{ZERO}zero_quantized_gradients": True})
    if _reduces_in_fp32(run):
        text = "Halves the bytes of each reduction, and rounds the gradients to 16 bits."
        yield Remedy(seconds / 2, text, {"communication_data_type": "bf16"})
    if zero.stage < 2:
        yield from _accumulate(run, seconds, "Gradients are reduced once a step")


def for_model(run: Run) -> Iterator[Remedy]:
    """Keep the tokens within a node, if the config lets them leave it."""
    trace = run.trace
    ways, per_node = trace.settings.get(EXPERT_SIZE), trace.nodes.count(trace.nodes[0])
    if isinstance(ways, int) and 1 < (size := math.gcd(ways, per_node)) < ways:
        text = "Tokens then stay within the node. Each rank computes with "
        text += f"{ways // size} times as many experts, whose gradients then cross the network."
        seconds = waits(run, "model") - in_sequence_groups(run, "model", "wait")
        yield Remedy(seconds, text, {EXPERT_SIZE: size})
    if trace.sequence is None:
        return
    ways = trace.sequence.ways
    crosses = any(len({trace.nodes[rank] for rank in group}) > 1 for group in trace.sequence.groups)
    size = math.gcd(ways, per_node) if crosses else 1
    if size < ways:
        text = "The all-to-alls then stay within the node." if size > 1 else "Ends the all-to-alls."
        text += f" Each rank holds {ways // size} times the activations of a sample, and a step "
        text += "needs as many times fewer samples or micro-batches on it."
        seconds = in_sequence_groups(run, "model", "wait" if size > 1 else None)
        yield Remedy(seconds, text, {SEQUENCE_SIZE: size})


def in_sequence_groups(run: Run, activity: str, kind: str | None = None) -> float:
    """Return the seconds of the stalls within sequence groups: launches, waits or both."""
    names = set(run.trace.sequence.collectives if run.trace.sequence else ())
    return run.held(
        lambda i, stall: (
            i.activity == activity
            and stall.event.name in names
            and kind in (None, stall.event.kind)
        )
    )


def for_uneven_load(run: Run, seconds: float) -> Iterator[Remedy]:
    text = "Balance the router: add its auxiliary loss, or raise the weight of that. In "
    text += "Transformers those are `output_router_logits` and `router_aux_loss_coef`. It changes "
    yield Remedy(seconds, f"{text}the training.", {})
    ways = run.trace.settings.get(EXPERT_SIZE)
    if isinstance(ways, int) and ways % 2 == 0:
        text = "Each rank then computes with twice as many experts, so its load is more even. It "
        text += "holds or gathers twice their weights."
        yield Remedy(seconds, text, {EXPERT_SIZE: ways // 2})


def _split_further(run: Run, kind: str) -> Iterator[Remedy]:
    trace, ways = run.trace, run.trace.settings.get(EXPERT_SIZE)
    if not isinstance(ways, int) or ways < 2 or not trace.expert_layers:
        return
    size = math.gcd(len(trace.ranks), *(layer.experts for layer in trace.expert_layers))
    names = {one.name for unit in trace.units if unit.local for one in (unit, unit.local)}
    if size > ways and (size % trace.shards == 0 or trace.shards % size == 0):
        text = f"Each rank then computes with 1/{size} of the experts, so less of them is gathered "
        text += "and reduced. More tokens travel, and loads are less even."
        seconds = run.held(lambda i, stall: i.activity == kind and stall.event.name in names)
        yield Remedy(seconds, text, {EXPERT_SIZE: size})


def for_disks(run: Run) -> Iterator[Remedy]:
    """The training thread's own waits. Those of an overlapped update are in `for_update`."""
    trace, seconds = run.trace, run.spent("read", "write")
    reads = run.held(lambda i, _: i.activity == "read" and i.phase == "step")
    writes = run.held(lambda i, _: i.activity == "write" and i.phase == "step")
    weights = run.held(lambda i, s: i.activity in ("read", "write") and s.event.name == "weights")
    if not run.overlaps:
        yield from _pipelines(trace, reads, writes)
        yield from overlap_update(run, reads + writes)
    elif 2 * (times := update_times(run)).wasted > times.early:
        text = "Most early updates are thrown away, and take the disk from the passes. This "
        yield Remedy(min(seconds, times.wasted), f"{text}stops them.", {SPARE_BYTES: 0})
    if swapped := [unit for unit in trace.units if unit.stores.weights == "disk"]:
        cost = words.size(sum(unit.shard_numel * unit.itemsize for unit in swapped))
        text = f"Keeps the weights off the disk, for {cost} more of host memory a rank."
        yield Remedy(weights, text, {f"{ZERO}offload_param.device": "cpu"})
    yield from _off_the_disk(run, seconds - weights)
    yield from _tune_disk(trace, seconds)
    if not run.overlaps:
        yield from _accumulate(run, reads + writes, "The update goes to the disk once a step")


def for_update(run: Run) -> Iterator[Remedy]:
    """Shorten the waits for an overlapped update: begin it sooner, or make the worker faster."""
    trace, times, seconds = run.trace, update_times(run), run.spent("overlapped")
    if run.is_too_short:
        yield Remedy(seconds, "Trace two steps or more, so that a forward follows an update.", {})
        return
    yield from _needless_waits(run)
    yield from _begin_in_backward(run, min(seconds, run.spent("backward", "recompute")))
    yield from _faster_worker(trace, min(seconds, times.computing))
    if trace.zero.offload_optimizer.device == "nvme":
        on_disk = min(seconds, times.for_reads + times.for_writes)
        yield from _pipelines(trace, min(seconds, times.for_reads), min(seconds, times.for_writes))
        yield from _off_the_disk(run, on_disk)
        yield from _tune_disk(trace, on_disk)
    if times.for_copies:
        yield from _pinned(trace, min(seconds, times.for_copies))
    for remedy in less_offload(run, times.busy):
        yield remedy._replace(seconds=min(seconds, remedy.seconds))
    yield from _accumulate(run, seconds, "The update runs once a step")


def overlap_update(run: Run, seconds: float) -> Iterator[Remedy]:
    if run.trace.settings.get("zeroimpl.overlap.update") is False:
        text = "Lets a fused optimizer update offloaded state behind the passes. No bit changes."
        yield Remedy(seconds, text, {"zeroimpl.overlap.update": None})


def _faster_worker(trace: Trace, seconds: float) -> Iterator[Remedy]:
    """On a CPU rank, only lift a limit: more cores for the worker are fewer for the passes."""
    keys = ("num_threads", "state_update_cores", "bucketwise_cores_per_worker")
    limits = ("zeroimpl.overlap.threads", *(f"{ZERO}reflow.{key}" for key in keys))
    if lifted := {key: None for key in limits if trace.settings.get(key)}:
        yield Remedy(seconds, "Gives the worker a thread for each of its cores.", lifted)
    elif trace.device != "cpu":
        text = "The worker has a thread for each of its cores. Give each rank more cores, on the "
        yield Remedy(seconds, f"{text}NUMA node of its GPU.", {})


def _needless_waits(run: Run) -> Iterator[Remedy]:
    """Address the waits that come before the next forward has even begun."""

    def during(*phases: str) -> float:
        return run.held(lambda i, _: i.activity == "overlapped" and i.phase in phases)

    trace, between = run.trace, during("", "on_demand")
    persistent = any(unit.persistent and unit.trainable for unit in trace.local_units)
    if persistent and not trace.zero.overlap_comm:
        text = "Lets the step return before the new weights have arrived."
        yield Remedy(during("step"), text, {f"{ZERO}overlap_comm": True})
    if persistent and trace.settings.get("zeroimpl.broadcast_buffers"):
        text = "Copying buffers after each step waits for the update. Without it, each rank keeps "
        yield Remedy(between, f"{text}its own.", {"zeroimpl.broadcast_buffers": False})
    elif between:
        text = (
            "The script waits for the update between passes, as it does to read weights or state, "
        )
        text += "or in `engine.stats()`. Do that less often, or after the next backward."
        yield Remedy(between, text, {})


def _begin_in_backward(run: Run, seconds: float) -> Iterator[Remedy]:
    """An update begins early if the unit has spare shards, and the step can be guessed."""
    trace, needed, found = run.trace, run.trace.spare_bytes_for_all, obstacles(run)
    if not needed or 2 * found["weighted loss"] > run.updates:
        return
    on_disk, limit = trace.zero.offload_optimizer.device == "nvme", trace.settings.get(SPARE_BYTES)
    has_room = limit >= needed if isinstance(limit, int) else on_disk
    changes = {} if has_room else {SPARE_BYTES: _round_up(needed)}
    cost = (
        f" Spare shards take {words.size(needed)} {'of disk' if on_disk else 'of host memory'} a "
    )
    cost = f"{cost}rank." * (not has_room)
    if found["clipping"]:
        text = (
            "An update cannot begin during backward if the step then clips. This, or a limit that "
        )
        text += f"the norm stays under, lets it. It changes the training.{cost}"
        yield Remedy(seconds, text, {"gradient_clipping": 0} | changes)
    if found["settings"]:
        text = "The optimizer's settings change between backward and the step. Step the scheduler "
        yield Remedy(seconds, f"{text}afterwards, so that the update can begin sooner.", {})
    if changes and found.total() < run.updates:
        yield Remedy(seconds, f"Lets the update begin during backward.{cost}", changes)
    elif on_disk and limit is None and not found and 2 * run.offloaded("spare") < needed:
        text = f"Make room on the disk. Spare shards of {words.size(needed)} a rank let the update "
        yield Remedy(seconds, f"{text}begin during backward, and take half of what is free.", {})


def _pipelines(trace: Trace, reads: float, writes: float) -> Iterator[Remedy]:
    offload, key = trace.zero.offload_optimizer, f"{ZERO}offload_optimizer."
    if not offload.pipeline_read:
        text = "Reads the next tiles while one is updated."
        yield Remedy(reads, text, {f"{key}pipeline_read": True})
    if not offload.pipeline_write:
        text = "Writes the last tiles while one is updated."
        yield Remedy(writes, text, {f"{key}pipeline_write": True})


def _off_the_disk(run: Run, seconds: float) -> Iterator[Remedy]:
    if run.trace.zero.offload_optimizer.device == "nvme":
        most = words.size(run.offloaded("disk"))
        text = f"Keeps the optimizer off the disk, for up to {most} more of host memory a rank."
        yield Remedy(seconds, text, {f"{ZERO}offload_optimizer.device": "cpu"})


def _tune_disk(trace: Trace, seconds: float) -> Iterator[Remedy]:
    tuned = Aio().model_dump(exclude={"use_gds"})
    if all(trace.settings.get(f"aio.{name}", value) == value for name, value in tuned.items()):
        text = "The aio block has its defaults. `zeroimpl tune-nvme` finds the best for this disk."
        yield Remedy(seconds, text, {})


def for_copies(run: Run) -> Iterator[Remedy]:
    yield from _pinned(run.trace, run.spent("copy"))
    yield from less_offload(run, run.spent("copy"))


def _pinned(trace: Trace, seconds: float) -> Iterator[Remedy]:
    zero = trace.zero
    for name, stage in (("offload_optimizer", 0), ("offload_param", 3)):
        offload = getattr(zero, name)
        if offload.device != "none" and zero.stage >= stage and not offload.pin_memory:
            text = "Copies of pinned memory are faster, and overlap with compute."
            yield Remedy(seconds, text, {f"{ZERO}{name}.pin_memory": True})


def less_offload(run: Run, seconds: float) -> Iterator[Remedy]:
    offload = run.trace.zero.offload_optimizer
    if offload.device != "none" and offload.ratio > 0 and run.trace.device != "cpu":
        most = words.size((run.offloaded("host") + run.offloaded("disk")) / 2)
        text = f"Updates half of what is offloaded on the GPU, for up to {most} of its memory."
        yield Remedy(seconds / 2, text, {f"{ZERO}offload_optimizer.ratio": offload.ratio / 2})


def _fewer_launches(run: Run, kind: str) -> Iterator[Remedy]:
    trace, dense = run.trace, [unit for unit in run.trace.units if unit.local is None]
    typical = _median_size(dense)
    current, limit = (trace.settings.get(f"zeroimpl.{end}_unit_size") for end in ("min", "max"))
    larger = _round_up(4 * max(typical, current if isinstance(current, int) else 0))
    is_allowed = isinstance(limit, int) and larger <= limit
    if typical < SMALL_UNIT and 4 * larger <= sum(u.numel for u in dense) and is_allowed:
        text = f"A typical unit has only {typical:,} elements. This merges neighbours, so that "
        text += "there are fewer collectives to launch."
        yield Remedy(run.spent(kind) - waits(run, kind), text, {"zeroimpl.min_unit_size": larger})


def _overlap(seconds: float) -> Remedy:
    text = "Lets collectives overlap with compute. Now each is waited for as soon as it starts."
    return Remedy(seconds, text, {f"{ZERO}overlap_comm": True})


def _prefetch(run: Run, seconds: float) -> Iterator[Remedy]:
    zero, units = run.trace.zero, _non_persistent(run.trace)
    if not units or (not zero.overlap_comm and zero.prefetch_bucket_size != 0):
        return
    typical, ahead = _median_size(units), zero.prefetch_bucket_size
    ahead = typical * 3 // 2 if ahead is None else ahead
    firsts = {(part.rank, first) for part in run.rank_steps for first in _first_gathers(part)}
    hideable = seconds - run.held(lambda _, stall: (stall.rank, stall.transfer) in firsts)
    if ahead == 0:
        wanted = _round_up(typical * 3 // 2)
        text = "Prefetch is off. This gathers the next unit while one computes."
    elif _raise_live_limit(run.trace, typical):
        text = "The limit leaves no room to gather a unit ahead of its use."
        yield Remedy(hideable, text, _raise_live_limit(run.trace, ahead))
        return
    elif ahead < sum(unit.numel for unit in units) and _some_finish_early(run):
        wanted = _round_up(2 * max(ahead, typical * 3 // 2))
        cost = words.size((wanted - ahead) * max(unit.itemsize for unit in units))
        text = "Some gathers arrive early and others late, so starting sooner can even them out. "
        text += f"It takes up to {cost} more memory."
    else:
        return
    changes = {f"{ZERO}prefetch_bucket_size": wanted} | _raise_live_limit(run.trace, wanted)
    yield Remedy(hideable, text, changes)


def _first_gathers(part: RankStep) -> Iterator[TraceEvent]:
    """Yield the first gather of each pass, which no prefetch can hide."""
    gathers = iter(part.by_kind["gather"])
    for phase in part.by_kind["phase"]:
        if first := next((gather for gather in gathers if gather.start >= phase.start), None):
            yield first


def _some_finish_early(run: Run) -> bool:
    """Say whether over a third of the gathers are hardly waited for.

    If all are waited for, the link is never idle, and launching them sooner gains nothing.
    """
    events = (event for part in run.rank_steps for event in part.by_kind["wait"])
    lengths = [event.seconds for event in events if event.cause == "gather"]
    brief = sum(lengths) / max(len(lengths), 1) / 10
    return 3 * sum(length < brief for length in lengths) > len(lengths)


def _reuse(run: Run) -> Iterator[Remedy]:
    units = _non_persistent(run.trace)
    total = sum(unit.numel for unit in units)
    distance = 2 * (total + sum(unit.numel for unit in units if unit.tied))
    changes = _raise_live_limit(run.trace, 2 * total)
    if (run.trace.zero.max_reuse_distance or 0) < distance:
        changes = {f"{ZERO}max_reuse_distance": _round_up(distance)} | changes
    if changes and (repeats := _repeated_gathers(run)):
        count = words.number(len(repeats) / len(run.rank_steps))
        text = f"{count} of {words.number(run.count('gather'))} gathers fetch weights that have "
        text += f"not changed since the last. This keeps them, in up to {_bytes(units)} a rank."
        yield Remedy(_waits_for(run, repeats), text, changes)


def _repeated_gathers(run: Run) -> set[tuple[int, TraceEvent]]:
    repeats = set()
    for part in run.rank_steps:
        first: dict[str, TraceEvent] = {}
        gathers = part.by_kind["gather"]
        repeats |= {(part.rank, e) for e in gathers if first.setdefault(e.name, e) is not e}
    return repeats


def _gathers_between_nodes(run: Run, seconds: float) -> Iterator[Remedy]:
    trace, zero, near = run.trace, run.trace.zero, run.trace.ranks_per_node
    if near is None:
        return
    yield from _hybrid(trace, seconds, "No gather then leaves the node.")
    if zero.stage == 3 and zero.zero_hpz_partition_size == 1 and near > 1:
        cost = words.size(sum(unit.numel * unit.itemsize for unit in _non_persistent(trace)) / near)
        text = f"Repeated gathers then stay within the node, for {cost} more a rank."
        changes = {f"{ZERO}zero_hpz_partition_size": near}
        yield Remedy(_waits_for(run, _repeated_gathers(run)), text, changes)
    if not zero.zero_quantized_weights:
        yield from _hierarchical(trace, seconds)
    if zero.stage == 3 and not zero.zero_quantized_weights:
        text = "Gathers weights in 8 bits. That is lossy, so watch the loss."
        yield Remedy(seconds, text, {f"{ZERO}zero_quantized_weights": True})


def _hybrid(trace: Trace, seconds: float, effect: str) -> Iterator[Remedy]:
    near = trace.ranks_per_node or 1
    if near > 1 and trace.zero.zero_hpz_partition_size == 1:
        text = f"Shards within each node. {effect} Each shard is {trace.shards // near} times "
        yield Remedy(seconds, f"{text}as large.", {f"{ZERO}mics_shard_size": near})


def _hierarchical(trace: Trace, seconds: float) -> Iterator[Remedy]:
    """Offer hierarchical collectives on CPU ranks. NCCL's rings already cross each link once."""
    zero = trace.zero
    is_on = zero.mics_hierarchical_params_gather or zero.zero_quantized_gradients
    if trace.device == "cpu" and (trace.ranks_per_node or 1) > 1 and not is_on:
        text = "Each element then crosses between two nodes once, and not once for each rank."
        yield Remedy(seconds, text, {f"{ZERO}mics_hierarchical_params_gather": True})


def _deeper_reductions(run: Run) -> Iterator[Remedy]:
    """Offer a larger bucket, which only saves the waits that made room for another reduction."""
    trained = [unit for unit in run.trace.local_units if unit.trainable]
    wanted = 4 * _median_size(trained)
    if not trained or (run.trace.zero.reduce_bucket_size or 0) >= wanted:
        return
    early = set()
    for part in run.rank_steps:
        for phase in part.by_kind["phase"]:
            within = [e for e in part.by_kind["reduce"] if phase.start <= e.start < phase.end]
            early |= {(part.rank, event) for event in within if event.end <= within[-1].start}
    cost = words.size(wanted * max(unit.itemsize for unit in trained))
    text = f"Lets backward go on while up to four reductions, of {cost}, are in flight."
    yield Remedy(_waits_for(run, early), text, {f"{ZERO}reduce_bucket_size": _round_up(wanted)})


def _reduces_in_fp32(run: Run) -> bool:
    """Infer the reduce dtype from the bytes: in 16 bits, even with all replicas, they are fewer."""
    trace, replicas = run.trace, len(run.trace.shard_groups)
    split = {unit.name for unit in trace.units if unit.local}
    sent = {e.name: e.nbytes for e in run.rank_steps[0].by_kind["reduce"] if e.name not in split}
    shards = trace.shards - 1 + 2 * (replicas - 1) / replicas
    in_16_bits = 2 * shards * sum(unit.shard_numel for unit in trace.units if unit.name in sent)
    return sum(sent.values()) > 1.5 * in_16_bits and not trace.zero.zero_quantized_gradients


def _accumulate(run: Run, seconds: float, because: str) -> Iterator[Remedy]:
    if run.trains:
        text = f"{because}, so this halves the cost for each sample. It doubles the batch, which "
        text += "changes the training. Double `train_batch_size` too, if it is set."
        yield Remedy(seconds / 2, text, {"gradient_accumulation_steps": 2 * run.trace.accumulation})


def _waits_for(run: Run, transfers: set[tuple[int, TraceEvent]]) -> float:
    return run.held(lambda _, stall: (stall.rank, stall.transfer) in transfers)


def _raise_live_limit(trace: Trace, numel: int) -> dict[str, Any]:
    """Return the `max_live_parameters`, if higher, that fits `numel` beside the units in use."""
    units, limit = _non_persistent(trace), trace.zero.max_live_parameters
    in_use = max((unit.numel for unit in units if not unit.tied), default=0)
    needed = numel + in_use + sum(unit.numel for unit in units if unit.tied)
    fits = limit is None or limit >= needed
    return {} if fits else {f"{ZERO}max_live_parameters": _round_up(needed)}


def _non_persistent(trace: Trace) -> list[TraceUnit]:
    return [unit for unit in trace.local_units if not unit.persistent]


def _median_size(units: list[TraceUnit]) -> int:
    """Return the size of the unit with the median element, on which the default prefetch rests."""
    sizes = sorted(unit.numel for unit in units)
    return sizes[bisect_left(list(accumulate(sizes)), sum(sizes) / 2)] if sizes else 0


def _bytes(units: Iterable[TraceUnit]) -> str:
    return words.size(sum(unit.numel * unit.itemsize for unit in units))


def _round_up(value: int) -> int:
    """Round up to two significant digits, so that the value is easy to type."""
    power = 10 ** max(len(str(value)) - 2, 0)
    return -(-value // power) * power
