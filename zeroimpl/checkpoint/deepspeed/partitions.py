"""Stages 1 to 3, where each rank saved flat slices of the masters and the optimizer's state.

Two parameters, of 5 and 4 elements, on two ranks; a dot is padding:

                     rank 0         rank 1
    stages 1, 2    |a a a a a b|  |b b b . . .|     a group is joined, and then cut
    stage 3        |a a a b b|    |a a . b b|       each parameter of a sub-group is cut

Universal checkpoints, which `ds_to_universal` makes: a file for each whole tensor.
"""

import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from zeroimpl.checkpoint.contents import CheckpointError, Series
from zeroimpl.checkpoint.deepspeed.files import Files
from zeroimpl.checkpoint.deepspeed.listing import UNIVERSAL_OPTIMIZER, Listing, unsupported
from zeroimpl.checkpoint.deepspeed.located import Located, joined
from zeroimpl.checkpoint.deepspeed.trained import (
    Trained,
    Weight,
    is_elementwise,
    loss_scale_of,
    stage_of,
)

Shapes = Mapping[str, tuple[int, ...]]


class Slice(NamedTuple):
    """What one rank has of one group or sub-group."""

    master: Series
    state: dict[str, Series]
    scalars: dict[str, Any]


def read_partitions(files: Files, listing: Listing, shapes: list[Any]) -> Trained:
    [first] = listing.optimizer_files(1)
    with files.blaming(first):
        wrapper = files.load(first)["optimizer_state_dict"]
        if "ds_zero_partition_groups" in wrapper or len(_partition_counts(wrapper)) > 1:
            raise unsupported(files.directory / first, "expert parallelism")
        trained = Trained(first, stage_of(wrapper), loss_scale=loss_scale_of(wrapper))
        names = listing.optimizer_files(*_partition_counts(wrapper))
        ranks = [_slices(files, name, rank, shapes, wrapper) for rank, name in enumerate(names)]
        for number, group in enumerate(shapes):
            slices = [of_rank[number] for of_rank in ranks]
            _check_alike(files, names, slices)
            gaps = wrapper.get("param_alignment_paddings")
            _add_weights(trained, group, slices, gaps[number] if gaps else [0] * len(group))
        add_groups(trained, wrapper, shapes)
    return trained


def inner_optimizer(wrapper: Mapping[str, Any]) -> Mapping[str, Any]:
    """Return the state dict of the torch optimizer that DeepSpeed wrapped."""
    inner = wrapper["optimizer_state_dict" if stage_of(wrapper) == 3 else "base_optimizer_state"]
    if not isinstance(inner, list):
        return inner
    # With `elastic_checkpoint`, there is only a state for each group.
    step = wrapper.get("base_optimizer_state_step")
    groups = [{} if step is None else {"step": step} for _ in inner]
    return {"state": dict(enumerate(inner)), "param_groups": groups}


def add_groups(trained: Trained, wrapper: Mapping[str, Any], shapes: list[Any]) -> None:
    groups = wrapper.get("param_groups") or inner_optimizer(wrapper)["param_groups"]
    for number, group in enumerate(groups):
        members = group["params"] if trained.stage == 3 else [number]
        trained.add_group([name for member in members for name in shapes[member]], group)


def chunks(ranks: list[Series], start: int, numel: int) -> Series:
    """Return a parameter of stage 3 from the chunk that each rank has of it, at `start`."""
    span = slice(start, start + -(-numel // len(ranks)))
    return joined([series.cut(span) for series in ranks]).cut(slice(0, numel))


def _partition_counts(wrapper: Mapping[str, Any]) -> set[int]:
    counts = wrapper["partition_count"]
    return set(counts) if isinstance(counts, list) else {counts}


def _slices(
    files: Files, name: str, rank: int, shapes: list[Shapes], first: Mapping[str, Any]
) -> list[Slice]:
    with files.blaming(name):
        wrapper = files.load(name)["optimizer_state_dict"] if rank else first
        stage, [ranks] = stage_of(wrapper), _partition_counts(wrapper)
        if stage != stage_of(first) or {ranks} != _partition_counts(first):
            raise _from_another_save(files, name)
        masters = wrapper["fp32_flat_groups" if stage == 3 else "single_partition_of_fp32_groups"]
        if len(masters) != len(shapes):
            raise _from_another_save(files, name)
        states, slices = inner_optimizer(wrapper)["state"], []
        for number, (master, group) in enumerate(zip(masters, shapes, strict=True)):
            numel = sum(-(-math.prod(shape) // ranks) for shape in group.values())
            slices.append(_slice(files, rank, master, states.get(number, {}), numel * (stage == 3)))
            if stage == 3 and slices[-1].master.numel != numel:
                raise _from_another_save(files, name)
    return slices


def _slice(files: Files, rank: int, master: Located, state: Mapping[str, Any], numel: int) -> Slice:
    """With NVMe offload, a tensor is an empty stand-in for `numel` elements in a swap file."""

    def find(tensor: Located) -> Series:
        if tensor.numel or not numel or tensor.swap_name is None:
            return tensor.series()
        name = f"offloaded_tensors/rank{rank:02}/{tensor.swap_name}.tensor.swp"
        return files.raw(name, tensor.dtype, numel)

    flat = {key: find(value) for key, value in state.items() if is_elementwise(key, value)}
    return Slice(find(master), flat, {k: v for k, v in state.items() if k not in flat})


def _check_alike(files: Files, names: list[str], slices: list[Slice]) -> None:
    """A save that was cut short under an old tag leaves ranks at different steps."""

    def summary(part: Slice) -> tuple[Any, ...]:
        step = part.scalars.get("step")
        return set(part.state), files.tensor(step).item() if isinstance(step, Located) else step

    first = summary(slices[0])
    for name, part in zip(names[1:], slices[1:], strict=True):
        if summary(part) != first:
            raise _from_another_save(files, name)


def _add_weights(trained: Trained, shapes: Shapes, slices: list[Slice], gaps: list[int]) -> None:
    masters = [part.master for part in slices]
    state = {key: [part.state[key] for part in slices] for key in slices[0].state}
    for key, ranks in list(state.items()):
        if any(own.numel < master.numel for own, master in zip(ranks, masters, strict=True)):
            trained.obstacle = f"its {key!r} does not have an element for each of a weight's"
            state = {}
    found = {key: list(_cut(trained.stage, shapes, ranks, gaps)) for key, ranks in state.items()}
    for index, (name, master) in enumerate(
        zip(shapes, _cut(trained.stage, shapes, masters, gaps), strict=True)
    ):
        own = {key: series[index] for key, series in found.items()}
        trained.weights[name] = Weight(shapes[name], master, own, dict(slices[0].scalars))


def _cut(stage: int, shapes: Shapes, ranks: list[Series], gaps: list[int]) -> Iterator[Series]:
    whole, start = joined(ranks), 0
    for shape, gap in zip(shapes.values(), gaps, strict=True):
        numel = math.prod(shape)
        if stage == 3:
            yield chunks(ranks, start, numel)
            start += -(-numel // len(ranks))
        else:
            yield whole.cut(slice(start, start + numel))
            start += numel + gap
    if stage < 3 and not 0 <= whole.numel - start < 16 * len(ranks):
        raise ValueError(f"the ranks have {whole.numel:,} elements of a group of {start:,}")


def _from_another_save(files: Files, name: str) -> CheckpointError:
    return CheckpointError(
        f"{files.directory / name} is not from the same save as the files beside it. Restore them, "
        "or load an older tag."
    )


_MOMENTS = ("exp_avg", "exp_avg_sq")


def read_universal(files: Files, shapes: list[Any]) -> Trained:
    with files.blaming(UNIVERSAL_OPTIMIZER):
        wrapper = files.load(UNIVERSAL_OPTIMIZER)
        trained = Trained(UNIVERSAL_OPTIMIZER, stage_of(wrapper), loss_scale=loss_scale_of(wrapper))
        for number, group in enumerate(shapes):
            for name, shape in group.items():
                master = _tensor(files, name, "fp32", shape)
                state = {key: _tensor(files, name, key, shape) for key in _MOMENTS}
                scalars = _step(files, wrapper, number, name)
                trained.weights[name] = Weight(shape, master, state, scalars)
        add_groups(trained, wrapper, shapes)
    return trained


def _tensor(files: Files, name: str, key: str, shape: tuple[int, ...]) -> Series:
    with files.blaming(file := f"zero/{name}/{key}.pt"):
        saved = files.load(file)
        tensor = saved["param"] if isinstance(saved, dict) else saved  # bare and flat from stage 3
        if tensor.numel != math.prod(shape):
            raise ValueError(f"it has {tensor.numel:,} elements for a weight of shape {shape}")
        return tensor.series()


def _step(files: Files, wrapper: Any, number: int, name: str) -> dict[str, Any]:
    if stage_of(wrapper) == 3:
        state = inner_optimizer(wrapper)["state"][number]
        return {"step": state["step"]} if "step" in state else {}
    file = f"zero/{name}/step.pt"
    counted_by_group = all(group.get("step") for group in wrapper["param_groups"])
    if counted_by_group and not (files.directory / file).exists():
        return {}
    return {"step": files.load(file)}
