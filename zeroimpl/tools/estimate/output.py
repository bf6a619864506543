"""An estimate as text, and as JSON."""

from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

from zeroimpl.metrics.text import amount, table
from zeroimpl.optim.optimizers.fused_updater import FusedUpdater
from zeroimpl.optim.updaters import Updater
from zeroimpl.optim.zenflow import ZenFlowUpdater
from zeroimpl.tools.estimate.advice import USABLE, Advice, demands, fits
from zeroimpl.tools.estimate.experts import expert_size
from zeroimpl.tools.estimate.job import Cluster
from zeroimpl.tools.estimate.longest import MAX_TOKENS, Longest, Reach
from zeroimpl.tools.estimate.rates import HOW_TO_MEASURE
from zeroimpl.tools.estimate.rows import Estimator, Row
from zeroimpl.tools.estimate.timing import NETWORK

_FLAGS = {"device": "--gpu-memory", "host": "--host-memory", "disk": "--disk-space"}


def as_json(estimator: Estimator, advice: Advice, config: dict[str, Any] | None) -> dict[str, Any]:
    return _job_as_json(estimator) | {
        "rows": [_row_as_json(row, estimator.job.cluster) for row in advice.rows],
        "recommended": advice.choice and _setting(advice.choice),
        "config": config,
        "remedies": advice.remedies,
        "notes": list(_notes(estimator, advice)),
    }


def longest_as_json(
    estimator: Estimator, longest: Longest, config: dict[str, Any] | None
) -> dict[str, Any]:
    def described(reach: Reach) -> dict[str, Any]:
        return {
            "sequence_length": reach.length,
            "limit": reach.limit,
            "flags": " ".join(map(str, reach.remedies)),
            "training": _job_as_json(reach.best.estimator)["training"],
            "row": _row_as_json(reach.best.row, estimator.job.cluster),
        }

    return _job_as_json(estimator) | {
        "longest": list(map(described, longest.reaches)),
        "recommended": longest.choice and described(longest.choice),
        "config": config,
        "notes": list(_notes_on_longest(longest)),
    }


def _row_as_json(row: Row, cluster: Cluster) -> dict[str, Any]:
    return {**asdict(row), "setting": _setting(row), "fits": fits(row.needs, cluster)}


def _job_as_json(estimator: Estimator) -> dict[str, Any]:
    job, model, config = estimator.job, estimator.model, estimator.config
    return {
        "model": {
            "name": model.name,
            "parameters": model.parameters,
            "trainable": model.trainable,
            "bits": model.bits,
        },
        "cluster": asdict(job.cluster),
        "training": {
            "precision": _precision(estimator),
            "optimizer": _optimizer(estimator),
            "micro_batch": estimator.micro_batch,
            "accumulation": estimator.sizes.accumulation,
            "sequence_length": job.sequence_length,
            "checkpointing": job.checkpointing,
            "cpu_checkpointing": job.offloads_checkpoints(config),
            "tiling": config.zeroimpl.tiling.enabled,
            "sequence_size": config.sequence_parallel_size,
            "expert_size": expert_size(config),
        },
    }


def _setting(row: Row) -> dict[str, Any]:
    return {key: value for key, value in row.setting._asdict().items() if value is not None}


def as_text(estimator: Estimator, advice: Advice) -> str:
    cluster = estimator.job.cluster
    with_spares = any(row.spare for row in advice.rows)
    memory = [_memory(row, cluster, with_spares) for row in advice.rows]
    with_tokens = any(row.traffic.model_bytes != 0 for row in advice.rows)
    traffic = [_traffic(row, cluster, with_tokens) for row in advice.rows]
    whose = "GPU" if cluster.on_gpus else "rank"
    parts = [
        _heading(estimator),
        f"Memory of each {whose} at its peak, and of each node:\n{_table(memory)}",
        f"Traffic of each {whose} in a step:\n{_table(traffic)}",
        _times(estimator, advice),
        "\n".join(_verdict(advice, cluster)),
        "\n".join(_notes(estimator, advice)),
    ]
    return "\n\n".join(filter(None, parts))


def longest_as_text(estimator: Estimator, longest: Longest) -> str:
    cluster, wanted = estimator.job.cluster, estimator.job.sequence_length
    rows = [_reach(reach, is_first=not number) for number, reach in enumerate(longest.reaches)]
    shown = [key for key in rows[0] if key == "tokens" or any(row[key] for row in rows)]
    whose = "GPU" if cluster.on_gpus else "rank"
    if (choice := longest.choice) is None:
        verdict = f"Nothing is known to fit{f' {wanted:,} tokens' if wanted else ''}."
    else:
        flags = f", with {' '.join(map(str, choice.remedies))}" * bool(choice.remedies)
        verdict = (
            f"Recommended: {choice.best.row.setting}{flags}. It fits {choice.length:,} tokens."
        )
    parts = [
        _heading(estimator, f"{estimator.micro_batch} sequence(s)"),
        f"The longest sequence that fits, and the memory of each {whose} and node with it:\n"
        + _table([{key: row[key] for key in shown} for row in rows]),
        verdict,
        "\n".join(_notes_on_longest(longest)),
    ]
    return "\n\n".join(filter(None, parts))


def _reach(reach: Reach, is_first: bool) -> dict[str, Any]:
    estimator, row = reach.best
    memory = _memory(row, estimator.job.cluster, with_spares=False)
    speed = amount(estimator.tokens_a_step / row.time.step) if row.time and reach.length else 0
    del memory["setting"]
    name = "+ " * (not is_first) + reach.change
    cells = {"setting": name, "tokens": f"{reach.length:,}", "limit": reach.limit}
    return cells | memory | {"tokens/s": speed}


def _notes_on_longest(longest: Longest) -> Iterator[str]:
    reach = longest.choice or longest.reaches[-1]
    estimator, row = reach.best
    if len(longest.reaches) > 1:
        yield "Each line keeps the changes of those above it."
    trained = getattr(estimator.model.module.config, "max_position_embeddings", None)
    if reach.limit == "search":
        yield f"No micro-batch of over {MAX_TOKENS:,} tokens is tried."
    if trained and reach.length > trained:
        yield f"This is about memory alone: the model's config has {trained:,} positions."
    for store, flag in _FLAGS.items():
        found = (demands(one.best.row.needs, estimator.job.cluster) for one in longest.reaches)
        if any(demand.store == store and not demand.limit for each in found for demand in each):
            yield f"Lines that show {store}? are not recommended without {flag}."
    yield from _notes(estimator, Advice([row], row if longest.choice else None, []))


def _heading(estimator: Estimator, batch: str | None = None) -> str:
    model, job, config = estimator.model, estimator.job, estimator.config
    step = f"A step is {estimator.sizes.accumulation} micro-batch(es)"
    if batch or not estimator.unknown:
        step += f" of {batch or f'{estimator.micro_batch} x {job.sequence_length} tokens'}"
        step += ", with activation checkpointing" * job.checkpointing
        step += " to the host" * job.offloads_checkpoints(config)
        step += ", in tiles" * config.zeroimpl.tiling.enabled
    if (sharing := config.sequence_parallel_size) > 1:
        step += f", for each sequence group of {sharing} ranks"
    training = f"in {_precision(estimator)} with {_optimizer(estimator)}"
    ways = expert_size(estimator.config)
    training += f", with experts split {ways} ways" * (ways > 1)
    size = f"{model.parameters:,} parameters"
    size += f", {model.trainable:,} of them trainable" * (model.trainable < model.parameters)
    size += f", on a base in {model.bits} bits" * bool(model.bits)
    return f"{model.name} of {size}, {training}, on {job.cluster}.\n{step}."


def _memory(row: Row, cluster: Cluster, with_spares: bool) -> dict[str, Any]:
    peak = row.needs.device or row.needs.host // cluster.per_node
    cells = {
        "setting": row.setting,
        "model state": row.state.device,
        "buffers": row.buffers,
        "activations": "unknown" if row.activations is None else row.activations,
        "peak": peak,
        "host a node": row.needs.host,
        "disk a node": row.needs.disk,
    }
    if with_spares:
        cells["spare a node"] = row.spare * cluster.per_node
    return cells | {"fits": _fit(row, cluster)} if cluster.has_limits else cells


def _fit(row: Row, cluster: Cluster) -> str:
    found = demands(row.needs, cluster)
    if over := [demand.store for demand in found if demand.load > 1]:
        return f"no: {', '.join(over)}"
    unknown = [demand.store for demand in found if not demand.limit]
    return f"{', '.join(unknown)}?" if unknown else "yes"


def _traffic(row: Row, cluster: Cluster, with_tokens: bool) -> dict[str, Any]:
    traffic = row.traffic
    cells = {"setting": row.setting, "gathers": traffic.gather_bytes}
    cells["reductions"] = traffic.reduce_bytes
    if with_tokens:
        cells["tokens"] = "unknown" if traffic.model_bytes is None else traffic.model_bytes
    if cluster.nodes > 1:
        cells["out of a node"] = traffic.internode_bytes
    if cluster.on_gpus:
        cells["to and from host"] = traffic.host_bytes
    return cells | {
        "disk reads": traffic.disk_read_bytes,
        "disk writes": traffic.disk_written_bytes,
    }


def _times(estimator: Estimator, advice: Advice) -> str:
    rates = estimator.job.rates
    if rates is None or not any(row.time for row in advice.rows):
        return ""
    times = [asdict(row.time) if row.time else {} for row in advice.rows]
    parts = [key for key in next(filter(None, times)) if any(time.get(key) for time in times)]
    rows = []
    for row, time in zip(advice.rows, times, strict=True):
        cells: dict[str, Any] = {"setting": row.setting}
        cells |= {key.replace("_", " "): _duration(time.get(key, 0)) for key in parts}
        cells["tokens/s"] = "-"
        if time:
            cells["tokens/s"] = amount(estimator.tokens_a_step / time["step"])
        rows.append(cells if time else cells | {"step": "unknown"})
    what = "Least time" if rates.are_peaks else "Time"
    overlap = " Its parts overlap." * rates.on_gpus
    return f"{what} of a step, from {rates.source}.{overlap}\n{_table(rows)}"


def _duration(seconds: float) -> str:
    if seconds >= 0.9995:
        return f"{seconds:,.{2 if seconds < 100 else 0}f} s"
    return f"{seconds * 1e3:.{1 if seconds < 0.01 else 0}f} ms" if seconds else "-"


def _size(nbytes: int) -> str:
    return f"{nbytes / 1e9:.1f} GB" if 0.9995e9 <= nbytes < 9.95e9 else amount(nbytes, "B")


def _table(rows: list[dict[str, Any]]) -> str:
    def cell(value: Any) -> str:
        return (_size(value) if value else "-") if isinstance(value, int) else str(value)

    return table(list(rows[0]), ([cell(value) for value in row.values()] for row in rows))


def _verdict(advice: Advice, cluster: Cluster) -> Iterator[str]:
    if advice.choice is not None:
        caveat = " Leave room for the activations." * (advice.choice.activations is None)
        yield f"Recommended: {advice.choice.setting}.{caveat}"
    elif not cluster.has_limits:
        yield f"Give {_FLAGS['device' if cluster.on_gpus else 'host']} to see what fits."
    else:
        undecided = [row for row in advice.rows if fits(row.needs, cluster) is None]
        lacking = [d for row in undecided[:1] for d in demands(row.needs, cluster) if not d.limit]
        flags = " and ".join(_FLAGS[demand.store] for demand in lacking)
        yield f"Nothing {f'is known to fit without {flags}' if flags else 'fits'}. These would:"
        yield from (f"  {remedy}" for remedy in advice.remedies)


def _notes(estimator: Estimator, advice: Advice) -> Iterator[str]:
    job, model, cluster = estimator.job, estimator.model, estimator.job.cluster
    if estimator.unknown:
        yield f"Activations are not known, and the peaks leave them out: {estimator.unknown}."
    yield from model.notes
    splits = expert_size(estimator.config) > 1 or any(row.setting.experts for row in advice.rows)
    if splits and any(row.traffic.model_bytes for row in advice.rows):
        yield (
            "Tokens are taken to spread evenly over the experts. A rank whose experts get more "
            "needs more memory for activations, and the others wait for it."
        )
    yield from _notes_on_time(estimator, advice)
    if isinstance(estimator.optimizer(0)[0], ZenFlowUpdater):
        yield "ZenFlow's traffic is shown as that of a plain Adam. It cannot use a disk."
    elif type(estimator.optimizer(0)[0]) not in (FusedUpdater, Updater):
        yield f"What {_optimizer(estimator)} itself sends, reads or compresses is left out."
    if any(row.spare for row in advice.rows):
        yield (
            "Spare shards let the update begin during backward. On disk they take only free "
            "space, and are not a part of what a setting needs."
        )
        if estimator.config.gradient_clipping:
            yield "The traffic is that of a step that clips. Set gradient_clipping to 0 for others."
    if cluster.has_limits:
        yield f"A setting fits if it takes at most {USABLE:.0%} of each limit."
    if advice.choice is not None:
        if job.optimizer is not None:
            yield f"No config names {job.optimizer}. Pass it to the engine in the script."
        if job.offloads_checkpoints(estimator.config):
            yield (
                "No config turns checkpointing on. Do that in the script, with "
                "zeroimpl.checkpointing.checkpoint, which follows cpu_checkpointing."
            )
        elif job.checkpointing:
            yield "No config turns checkpointing on. Do that in the script."
        whole = 4 * model.parameters * cluster.per_node
        limit = cluster.host_memory
        if (
            advice.choice.setting.stage == 3
            and not model.bits
            and (limit is None or whole > USABLE * limit)
        ):
            yield (
                f"Build the model under zeroimpl.zero.Init: whole, in fp32, it takes "
                f"{_size(whole)} of each node's memory."
            )


def _notes_on_time(estimator: Estimator, advice: Advice) -> Iterator[str]:
    cluster, rates = estimator.job.cluster, estimator.job.rates
    if rates is None:
        return
    if estimator.unknown:
        yield "The time of a step is not known either, since it needs the model's operators."
        return
    for lacking in dict.fromkeys(row.lacks for row in advice.rows if row.lacks):
        remedy = f"give --rates from {HOW_TO_MEASURE} on hardware that has it"
        remedy = "give --network-bandwidth" if lacking == NETWORK else remedy
        yield f"Some times are unknown without the rate of {lacking}: {remedy}."
    if rates.are_peaks:
        left_out = ", and Python's time is left out" * (rates.overheads is None)
        yield f"No real kernel reaches a published peak{left_out}, so real steps take longer."
    if rates.on_gpus:
        yield "Predicted times have never been checked on a GPU."
    if rates.ranks_per_node not in (None, cluster.per_node):
        yield (
            f"The rates were measured with {rates.ranks_per_node} rank(s) a node. With "
            f"{cluster.per_node}, each has another share of the node's cores, memory and links."
        )
    if type(estimator.optimizer(0)[0]) is not FusedUpdater:
        yield "The update is timed at the fused Adam's rate, which this optimizer may not reach."


def _precision(estimator: Estimator) -> str:
    config = estimator.config
    name = "bf16" if config.bf16.enabled else "fp16" if config.fp16.enabled else "fp32"
    return f"{name} under autocast" if config.torch_autocast.enabled else name


def _optimizer(estimator: Estimator) -> str:
    if estimator.job.optimizer is not None:
        return estimator.job.optimizer.rpartition(".")[2]
    return estimator.config.optimizer.type if estimator.config.optimizer else "Adam"
