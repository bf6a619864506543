"""Finding the parameters that are tied through their memory, as by `b.weight.data = a.weight.data`.

Each keeps its own shard, gradient and optimizer state, as in plain PyTorch. They are external to
their units (see Note [Aliases]), and `optim/ties.py` applies all their updates to the one memory.
"""

from collections.abc import Iterable, Mapping

import torch
from torch import Tensor, nn

from zeroimpl.device.device import Device
from zeroimpl.sharding.aliasing import Extent, is_in_shared_memory, laid_out_alike, overlapping
from zeroimpl.sharding.home import Keeper, home_of
from zeroimpl.sharding.plan import Plan
from zeroimpl.sharding.raw import memory_of
from zeroimpl.torch_private import is_intercepted, storage_users, without_overrides


def find_ties(params: Iterable[nn.Parameter]) -> list[list[nn.Parameter]]:
    """Return the groups whose memory overlaps. A released parameter has none, and so no tie."""
    with without_overrides():
        dense = (p for p in params if not nn.parameter.is_lazy(p) and p.layout is torch.strided)
        plain = (p for p in dense if type(p).__torch_dispatch__ is Tensor.__torch_dispatch__)
        real = [p for p in plain if not is_intercepted(p) and not p.is_meta and p.numel()]
        return list(overlapping({param: Extent.of(param) for param in real}))


def memory_to_keep(
    keeper: Keeper, device: Device, plan: Plan, named: Mapping[str, nn.Parameter], late: bool
) -> dict[nn.Parameter, Tensor]:
    """Return the memory that some parameters must point at once they are in the plan's units."""
    dtypes = {named[p.name]: p.dtype for unit in plan.units for p in unit.parameters}
    kept: dict[nn.Parameter, Tensor] = {}
    for group in find_ties(dtypes):
        views = laid_out_alike(group, device.empty(0, dtypes[group[0]]))
        kept.update(zip(group, views, strict=True))
    homes = {param: home_of(param) for param in dtypes}
    own = {home.unit for home in homes.values() if home and home.unit.keeper is keeper}
    aliased = {unit for unit in own if unit.full is not None and unit.keeps_buffer()}
    for param, home in homes.items():
        if is_intercepted(param):
            continue
        memory = memory_of(param)
        stays = (memory.dtype, memory.device) == (dtypes[param], device.where)
        # One that joins a running engine may be a view of another. `memory` is one more user.
        joins = late and home is None and storage_users(memory.untyped_storage()) > 3
        if (home and home.unit in aliased) or (stays and (joins or is_in_shared_memory(memory))):
            kept[param] = memory
    return kept
