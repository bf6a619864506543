"""Finding the parameters that already share memory with something when they are sharded.

Sharding moves a parameter into a unit's buffer, which would end such sharing. The main case is a
*tie* through memory, as made by `b.weight.data = a.weight.data`. As in plain PyTorch, each tied
parameter keeps its own gradient and optimizer state, and here also its own shard. All of them point
at one piece of memory outside their units (see Note [Aliases]), to which `optim/ties.py` applies
their updates in turn.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from operator import itemgetter
from typing import NamedTuple

import torch
from torch import Tensor, nn

from zeroimpl.device.device import Device
from zeroimpl.sharding.parameters.info import param_info
from zeroimpl.sharding.parameters.raw import memory_of
from zeroimpl.sharding.plan import Plan
from zeroimpl.torch_private import (
    is_intercepted,
    lazily_shared_address,
    storage_address,
    storage_users,
    without_overrides,
)


class MemoryRange(NamedTuple):
    """The addresses from a tensor's first byte to its last."""

    device: str
    start: int
    stop: int

    @staticmethod
    def of(tensor: Tensor) -> "MemoryRange":
        with without_overrides():
            last = sum((n - 1) * s for n, s in zip(tensor.shape, tensor.stride(), strict=True))
            start = tensor.data_ptr()
            return MemoryRange(str(tensor.device), start, start + (last + 1) * tensor.itemsize)


def find_ties(params: Iterable[nn.Parameter]) -> list[list[nn.Parameter]]:
    """Return the groups of two or more parameters whose memory overlaps, in the order given.

    A parameter that is on a placeholder has no memory, and so is in no group. Nor is a lazy copy,
    which shares its memory only until it is written.
    """
    with without_overrides():
        dense = (p for p in params if not nn.parameter.is_lazy(p) and p.layout is torch.strided)
        plain = (p for p in dense if type(p).__torch_dispatch__ is Tensor.__torch_dispatch__)
        real = [p for p in plain if not is_intercepted(p) and not p.is_meta and p.numel()]
        storages = Counter(map(storage_address, real))
        real = [p for p in real if not lazily_shared_address(p) or storages[storage_address(p)] > 1]
        extents = {param: MemoryRange.of(param) for param in real}
        # In order of address, a range that starts past all the earlier ones begins a new group.
        group_of, reach = {}, MemoryRange("", 0, 0)
        for param, extent in sorted(extents.items(), key=itemgetter(1)):
            if extent.device != reach.device or extent.start >= reach.stop:
                reach = extent
            reach = reach._replace(stop=max(reach.stop, extent.stop))
            group_of[param] = reach.device, reach.start
        groups = defaultdict(list)
        for param in extents:
            groups[group_of[param]].append(param)
    return [group for group in groups.values() if len(group) > 1]


def laid_out_alike(tensors: Iterable[Tensor], like: Tensor) -> list[Tensor]:
    """Return views of new memory, with the dtype and device of `like`, that overlap as these do."""
    with without_overrides():
        extents = [(tensor, MemoryRange.of(tensor)) for tensor in tensors]
        start, size = min(extent.start for _, extent in extents), extents[0][0].itemsize
        memory = like.new_zeros((max(extent.stop for _, extent in extents) - start) // size)
        return [
            memory.as_strided(t.shape, t.stride(), (e.start - start) // size) for t, e in extents
        ]


def is_in_shared_memory(tensor: Tensor) -> bool:
    """Return whether other processes may have a view. `is_shared` is true of any CUDA tensor."""
    return tensor.is_cpu and tensor.is_shared()


def memory_to_keep(
    owner: object, device: Device, plan: Plan, named: Mapping[str, nn.Parameter], late: bool
) -> dict[nn.Parameter, Tensor]:
    """Return, for each parameter that must go on sharing memory, what to point it at once sharded.

    Tied parameters get new memory, in the training dtype. A parameter keeps the memory that it has
    if it comes from a unit of `owner` that has aliases, if other processes can see it, or if it
    joins a running engine (`late`) and is a view of another tensor.
    """
    dtypes = {named[p.name]: p.dtype for unit in plan.units for p in unit.parameters}
    kept: dict[nn.Parameter, Tensor] = {}
    for group in find_ties(dtypes):
        views = laid_out_alike(group, device.empty(0, dtypes[group[0]]))
        kept.update(zip(group, views, strict=True))
    infos = {param: param_info(param) for param in dtypes}
    own = {info.unit for info in infos.values() if info and info.unit.owner is owner}
    aliased = {unit for unit in own if unit.full is not None and unit.has_live_alias()}
    for param, info in infos.items():
        if is_intercepted(param):
            continue
        memory = memory_of(param)
        stays = (memory.dtype, memory.device) == (dtypes[param], device.where)
        # A new parameter of a running engine may be a view of an old one. Its own users are
        # itself, `memory` and the storage object.
        joins = late and info is None and storage_users(memory.untyped_storage()) > 3
        if (info and info.unit in aliased) or (stays and (joins or is_in_shared_memory(memory))):
            kept[param] = memory
    return kept
