"""Stage 0, whose optimizer is in the model's file and knows parameters by position, not by name.

DeepSpeed pairs the positions with those of the optimizer that loads them, and so does this. An
export has no such optimizer, and pairs each master with the 16-bit weight that it rounds to.
"""

from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from zeroimpl.checkpoint.contents import ElementRange, Series
from zeroimpl.checkpoint.deepspeed.files import Files
from zeroimpl.checkpoint.deepspeed.located import Located, Storage
from zeroimpl.checkpoint.deepspeed.trained import Trained, Weight, is_elementwise, loss_scale_of
from zeroimpl.checkpoint.job import plain_name
from zeroimpl.optim.state import SCALARS

LiveGroups = Sequence[Mapping[str, Tensor]]
"""The parameter groups of the optimizer that is to go on, each from names to parameters."""

_SAMPLE = 4096  # elements that are compared, to tell which weight a master belongs to


class Position(NamedTuple):
    master: Located | None
    state: Mapping[str, Any]

    @property
    def shape(self) -> tuple[int, ...] | None:
        values = [self.master, *(v for key, v in self.state.items() if key != "step")]
        shapes = [value.shape for value in values if isinstance(value, Located)]
        return max(shapes, key=len, default=None)


def read_unsharded(
    files: Files, file: str, wrapper: Any, params: Mapping[str, Located], live: LiveGroups | None
) -> Trained:
    """`params` is the model's state dict without buffers and the later names of tied tensors."""
    trained = Trained(file, 0, loss_scale=loss_scale_of(wrapper))
    inner = wrapper.get("optimizer_state_dict", wrapper)
    masters = wrapper.get("fp32_groups") or [[flat] for flat in wrapper.get("fp32_groups_flat", ())]
    groups = [
        [
            Position(masters[number][index] if masters else None, inner["state"].get(key, {}))
            for index, key in enumerate(group["params"])
        ]
        for number, group in enumerate(inner["param_groups"])
    ]
    if "fp32_groups_flat" in wrapper:
        names = [_add_flat_group(files, trained, params, flat) for [flat] in groups]
    else:
        names = _add_positions(files, trained, params, groups, live)
    for members, group in zip(names, inner["param_groups"], strict=True):
        trained.add_group(members, group)
    return trained


def _add_flat_group(
    files: Files, trained: Trained, params: Mapping[str, Located], flat: Position
) -> list[str]:
    """With FusedAdam, the 16-bit weights of a group are views of a storage like its master's."""
    assert flat.master is not None
    master = flat.master.series()
    for storage in dict.fromkeys(p.storage for n, p in params.items() if n not in trained.weights):
        whole = _whole(storage)
        if whole.numel == master.numel and _rounds_to(files, master, whole):
            break
    else:
        raise ValueError("no weights in it belong to one of its optimizer's groups")
    state = {k: value.series() for k, value in flat.state.items() if is_elementwise(k, value)}
    members = [name for name, param in params.items() if param.storage == storage and param.numel]
    for name in members:
        span = slice(params[name].start, params[name].start + params[name].numel)
        own = {key: series.cut(span) for key, series in state.items()}
        scalars = {key: value for key, value in flat.state.items() if key not in state}
        trained.weights[name] = Weight(params[name].shape, master.cut(span), own, scalars)
    return members


def _add_positions(
    files: Files,
    trained: Trained,
    params: Mapping[str, Located],
    groups: list[list[Position]],
    live: LiveGroups | None,
) -> list[list[str]]:
    names = _by_position(files, params, groups, live or [])
    if names is None:
        names = _by_likeness(files, params, groups)
        if live or any(None in members for members in names):
            trained.obstacle = (
                "stage 0 does not say which parameter a state belongs to, so it loads only into an "
                "optimizer that lists the same parameters in the same groups and order"
            )
    for members, group in zip(names, groups, strict=True):
        for name, position in zip(members, group, strict=True):
            if name in params:
                _add_weight(trained, name, params[name], position)
    return [[name for name in members if name in params] for members in names]


def _by_position(
    files: Files, params: Mapping[str, Located], groups: list[list[Position]], live: LiveGroups
) -> list[list[Any]] | None:
    """Only an optimizer without masters keeps the positions of frozen parameters."""
    saved = {plain_name(name): name for name in params}
    live = [{saved.get(name, name): p for name, p in one.items()} for one in live if one]
    if len(live) != len(groups):  # DeepSpeed drops empty groups too
        return None
    names = []
    for members, group in zip(live, groups, strict=True):
        listed = list(members)
        if len(listed) != len(group):
            listed = [name for name, p in members.items() if p.requires_grad and p.numel()]
        if len(listed) != len(group):
            return None
        if not all(_fits(files, p, params.get(n)) for n, p in zip(listed, group, strict=True)):
            return None
        idle = [
            p.shape is None and not members[n].requires_grad
            for n, p in zip(listed, group, strict=True)
        ]
        names.append([None if skip else name for name, skip in zip(listed, idle, strict=True)])
    return names


def _fits(files: Files, position: Position, param: Located | None) -> bool:
    if param is None or position.shape is None:
        return position.shape is None
    if position.master is None or position.shape != param.shape:
        return position.shape == param.shape
    return _rounds_to(files, position.master.series(param.order), param.series(param.order))


def _by_likeness(
    files: Files, params: Mapping[str, Located], groups: list[list[Position]]
) -> list[list[Any]]:
    """Give a position a name if only that weight is like it, and None otherwise."""
    positions = [position for group in groups for position in group]
    has_masters = any(position.master for position in positions)
    dtypes = {param.dtype for param in params.values()}
    alike: dict[Hashable, list[str]] = defaultdict(list)

    def likeness(tensor: Located, dtype: torch.dtype) -> Hashable:
        return tensor.shape, dtype, _sample(files, tensor.series(tensor.order), dtype)

    for name, param in params.items():
        alike[likeness(param, param.dtype) if has_masters else param.shape].append(name)

    def name_of(position: Position) -> str | None:
        master = position.master
        keys = [likeness(master, dtype) for dtype in dtypes] if master else [position.shape]
        found = [name for key in keys for name in alike.get(key, ())]
        return found[0] if len(found) == 1 else None

    return [[name_of(position) for position in group] for group in groups]


def _add_weight(trained: Trained, name: str, param: Located, position: Position) -> None:
    weight = Weight(param.shape, (position.master or param).series(param.order), order=param.order)
    for key, value in position.state.items():
        if isinstance(value, Located) and value.shape == param.shape and key not in SCALARS:
            weight.state[key] = value.series(param.order)
        elif is_elementwise(key, value):
            trained.obstacle = f"its {key!r} does not have an element for each of a weight's"
        else:
            weight.scalars[key] = value
    trained.weights[name] = weight


def _whole(storage: Storage) -> Series:
    return Series(storage.dtype, (ElementRange(storage.file, storage.offset, storage.nbytes),))


def _rounds_to(files: Files, master: Series, weight: Series) -> bool:
    return _sample(files, master, weight.dtype) == _sample(files, weight, weight.dtype)


def _sample(files: Files, series: Series, dtype: torch.dtype) -> bytes:
    head = series.cut(slice(0, _SAMPLE))
    data = torch.empty(head.numel * head.dtype.itemsize, dtype=torch.uint8, device="cpu")
    for run, part in zip(head.runs, data.split([run.nbytes for run in head.runs]), strict=True):
        files.read_into(run, part)
    return data.view(head.dtype).to(dtype).view(torch.uint8).numpy().tobytes()
