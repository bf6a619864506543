"""Parameters that share their memory with a tensor outside their unit.

Note [Aliases]
    In plain PyTorch `p.data`, `p.detach()` and views of `p` see its updates and can edit it. After
    `p.data = other`, that is true of `other`, and the earlier aliases keep the old values.

    - A unit stays gathered while any tensor points into its buffer, and after a step it is gathered
      into the same buffer again. So a view costs the memory of its unit for as long as it lives.
    - A parameter that `p.data = other` has pointed elsewhere stays there while anything else uses
      that memory. It is *external*: the unit copies it in to look for edits, and out after updates.
    - If its old place in the buffer may have aliases, the unit leaves the whole buffer to them. Its
      other parameters are then external too, until those aliases are gone.

Finding the parameters that are tied through their memory, as by `b.weight.data = a.weight.data`.

Each keeps its own shard, gradient and optimizer state, as in plain PyTorch. They are external to
their units (see Note [Aliases]), and `optim/ties.py` applies all their updates to the one memory.
"""

from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple, TypeVar
from weakref import WeakSet

import torch
from torch import Tensor, nn

from zeroimpl.device.device import Device
from zeroimpl.sharding.parameters.info import param_info
from zeroimpl.sharding.parameters.raw import memory_of
from zeroimpl.sharding.plan import Plan
from zeroimpl.torch_private import is_intercepted, storage_users, without_overrides

Key = TypeVar("Key")

_CLAIMS = "zeroimpl_claims"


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


def overlapping(extents: Mapping[Key, MemoryRange]) -> Iterator[list[Key]]:
    """Yield each group of two or more that overlap, with its keys in the mapping's order."""
    order, groups = {key: number for number, key in enumerate(extents)}, list[list[Key]]()
    reach = MemoryRange("", 0, 0)
    for key in sorted(extents, key=extents.__getitem__):
        extent = extents[key]
        if extent.device != reach.device or extent.start >= reach.stop:
            groups.append([])
            reach = extent
        groups[-1].append(key)
        reach = reach._replace(stop=max(reach.stop, extent.stop))
    found = (sorted(group, key=order.__getitem__) for group in groups if len(group) > 1)
    yield from sorted(found, key=lambda group: order[group[0]])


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
    """Other processes may have a view of it. torch says so of every CUDA tensor."""
    return tensor.is_cpu and tensor.is_shared()


class Claim:
    """An external parameter's use of a storage. The claims on a storage know of each other."""

    def __init__(self, param: Tensor) -> None:
        with without_overrides():
            self._storage, self.extent = param.untyped_storage(), MemoryRange.of(param)
            self._is_cpu = param.is_cpu
            steps = zip(param.shape, param.stride(), strict=True)
            self._is_expanded = any(size > 1 and not stride for size, stride in steps)
        self._claims: WeakSet[Claim] = vars(self._storage).setdefault(_CLAIMS, WeakSet())
        self._claims.add(self)

    def is_needed(self) -> bool:
        """Tell whether anything could notice the parameter leaving this memory."""
        if self._is_expanded:
            return False  # no update can be written to it
        if storage_users(self._storage) > 1 + len(self._claims):
            return True
        if self._is_cpu and self._storage.is_shared():
            return True
        _, start, stop = self.extent
        others = (claim.extent for claim in self._claims if claim is not self)
        return any(other.start < stop and start < other.stop for other in others)


def find_ties(params: Iterable[nn.Parameter]) -> list[list[nn.Parameter]]:
    """Return the groups whose memory overlaps. A released parameter has none, and so no tie."""
    with without_overrides():
        dense = (p for p in params if not nn.parameter.is_lazy(p) and p.layout is torch.strided)
        plain = (p for p in dense if type(p).__torch_dispatch__ is Tensor.__torch_dispatch__)
        real = [p for p in plain if not is_intercepted(p) and not p.is_meta and p.numel()]
        return list(overlapping({param: MemoryRange.of(param) for param in real}))


def memory_to_keep(
    owner: object, device: Device, plan: Plan, named: Mapping[str, nn.Parameter], late: bool
) -> dict[nn.Parameter, Tensor]:
    """Return the memory that some parameters must point at once they are in the plan's units."""
    dtypes = {named[p.name]: p.dtype for unit in plan.units for p in unit.parameters}
    kept: dict[nn.Parameter, Tensor] = {}
    for group in find_ties(dtypes):
        views = laid_out_alike(group, device.empty(0, dtypes[group[0]]))
        kept.update(zip(group, views, strict=True))
    infos = {param: param_info(param) for param in dtypes}
    own = {info.unit for info in infos.values() if info and info.unit.owner is owner}
    aliased = {unit for unit in own if unit.full is not None and unit.keeps_buffer()}
    for param, info in infos.items():
        if is_intercepted(param):
            continue
        memory = memory_of(param)
        stays = (memory.dtype, memory.device) == (dtypes[param], device.where)
        # One that joins a running engine may be a view of another. `memory` is one more user.
        joins = late and info is None and storage_users(memory.untyped_storage()) > 3
        if (info and info.unit in aliased) or (stays and (joins or is_in_shared_memory(memory))):
            kept[param] = memory
    return kept
