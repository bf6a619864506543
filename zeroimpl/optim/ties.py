"""Updating parameters that are tied through their memory.

A plain optimizer updates them one after the other, each from what the one before has left. So a
step runs in rounds, with at most one of each tie in a round, whose result is copied to the others.
"""

from collections.abc import Iterator, Sized
from typing import NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from zeroimpl.sharding.gradients.access import assemble, shaped
from zeroimpl.sharding.gradients.gradient import Gradient
from zeroimpl.sharding.parameters.aliasing import find_ties, laid_out_alike
from zeroimpl.sharding.parameters.info import ParamInfo, name_of, param_info
from zeroimpl.sharding.runtime import Runtime

Groups = dict[Gradient, dict[int, int]]
"""For each unit's gradient, the optimizer's group of each position that is to be updated."""


class _Tie(NamedTuple):
    views: dict[ParamInfo, Tensor]
    """Of scratch memory at the masters' precision. They overlap as the parameters do."""
    updated: list[ParamInfo]
    """In the optimizer's order."""


def in_rounds(runtime: Runtime, optimizer: Optimizer, groups: Groups) -> Iterator[Groups]:
    """Yield the parts of a step. The caller updates each before it asks for the next."""
    if not any(unit.external for unit in runtime.units.values()):
        yield groups
        return
    ties = list(_ties(runtime, optimizer, groups))
    turns = {info: turn for tie in ties for turn, info in enumerate(tie.updated)}
    for turn in range(1 + max(turns.values(), default=0)):
        part = {
            gradient: {
                i: g for i, g in at.items() if turns.get(ParamInfo(gradient.unit, i), 0) == turn
            }
            for gradient, at in groups.items()
        }
        yield {gradient: positions for gradient, positions in part.items() if positions}
        runtime.resources.stores.settle()
        due = [tie for tie in ties if turn < len(tie.updated)]
        for tie in due:  # all before any write, which takes the memory as it is for an edit
            _read_masters(runtime, tie, tie.updated[turn])
        for (unit, index), view in (pair for tie in due for pair in tie.views.items()):
            unit.write(index, view)


def refuse_ties(optimizer: Optimizer, ties: Sized) -> None:
    """For an optimizer that compresses, whose exchanges cannot be split into rounds."""
    if ties:
        raise ValueError(
            f"{type(optimizer).__name__} cannot train parameters that share their memory. Tie them "
            "as one parameter, with `b.weight = a.weight`, or use an uncompressed optimizer."
        )


def _ties(runtime: Runtime, optimizer: Optimizer, groups: Groups) -> Iterator[_Tie]:
    optimized = [param for group in optimizer.param_groups for param in group["params"]]
    params = dict.fromkeys([*optimized, *runtime.exclusive_parameters()])
    infos = {param: info for param in params if (info := param_info(param))}
    moving = {ParamInfo(gradient.unit, index) for gradient, at in groups.items() for index in at}
    for tied in find_ties(infos):
        members = [infos[param] for param in tied]
        if updated := [info for info in members if info in moving]:
            for unit, index in members:
                unit.sync_master()
                unit.make_external(index)
            precision = torch.promote_types(tied[0].dtype, torch.float32)
            views = laid_out_alike(tied, runtime.resources.device.empty(0, precision))
            yield _Tie(dict(zip(members, views, strict=True)), updated)


def _read_masters(runtime: Runtime, tie: _Tie, updated: ParamInfo) -> None:
    """Fill a tie's scratch memory. Where they overlap, the one just `updated` wins."""
    runtime.passes.barrier(f"the update of the weights that share the memory of {name_of(updated)}")
    for info in sorted(tie.views, key=lambda info: info == updated):
        piece = info.unit.master.read(info.unit.pieces[info.position].in_shard)
        tie.views[info].copy_(shaped(info, assemble(runtime.passes, info, piece)))
