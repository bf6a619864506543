"""The expert getters of `deepspeed.utils.groups`, for the layers that engines have split.

A group's name is a layer's `expert_group_name`, such as "ep_size_2". Its *expert-parallel* ranks
exchange tokens, and its *expert-data-parallel* ranks compute with the same experts.

An engine has connections of its own. So torch's group is made only when a script first asks for
it, and all ranks of that group must then ask.
"""

import weakref
from typing import NamedTuple

import torch.distributed as dist

from zeroimpl.distributed.default_group import shared_subgroup
from zeroimpl.distributed.mesh import EXPERT, REPLICATE, SHARD
from zeroimpl.sharding.runtime import Runtime


class _Ranks(NamedTuple):
    """This rank's two groups, by the ranks' numbers in the whole job."""

    expert: tuple[int, ...]
    data: tuple[int, ...]


_by_world: weakref.WeakKeyDictionary[object, dict[str, _Ranks]] = weakref.WeakKeyDictionary()
"""By torch's default group, since a process may join one job after another."""


def register(name: str, ways: int, runtime: Runtime) -> None:
    """Note a layer's groups. Those of a later engine take the place of an earlier one's."""
    control, mesh = runtime.passes.control, runtime.resources.comm.topology.mesh
    mesh = mesh.borrow(EXPERT, ways)
    found = mesh.group_of(control.rank, EXPERT), mesh.group_of(control.rank, REPLICATE, SHARD)
    _known()[name] = _Ranks(*(tuple(control.global_ranks[r] for r in g) for g in found))


def _known() -> dict[str, _Ranks]:
    return {} if dist.group.WORLD is None else _by_world.setdefault(dist.group.WORLD, {})


def _ranks(name: str) -> _Ranks:
    if name not in (known := _known()):
        raise ValueError(
            f"There is no expert group named {name!r}, only {list(known)}. Build the engine "
            "first, and pass an MoE layer's expert_group_name."
        )
    return known[name]


def _get_expert_parallel_group(group_name: str) -> dist.ProcessGroup:
    return shared_subgroup(_ranks(group_name).expert)


def _get_expert_data_parallel_group(group_name: str) -> dist.ProcessGroup:
    return shared_subgroup(_ranks(group_name).data)


def _get_expert_parallel_group_dict() -> dict[str, dist.ProcessGroup]:
    return {name: _get_expert_parallel_group(name) for name in _known()}


def _get_expert_data_parallel_group_dict() -> dict[str, dist.ProcessGroup]:
    return {name: _get_expert_data_parallel_group(name) for name in _known()}


def _get_expert_parallel_group_ranks(group_name: str) -> list[int]:
    return list(_ranks(group_name).expert)


def _get_expert_data_parallel_group_ranks(group_name: str) -> list[int]:
    return list(_ranks(group_name).data)


def _get_expert_parallel_world_size(group_name: str) -> int:
    return len(_ranks(group_name).expert)


def _get_expert_data_parallel_world_size(group_name: str) -> int:
    return len(_ranks(group_name).data)


def _get_expert_parallel_rank(group_name: str) -> int:
    return _ranks(group_name).expert.index(dist.get_rank())


def _get_expert_data_parallel_rank(group_name: str) -> int:
    return _ranks(group_name).data.index(dist.get_rank())


def _get_expert_parallel_src_rank(group_name: str) -> int:
    return _ranks(group_name).expert[0]


def _get_max_expert_size() -> int | None:
    return max((len(ranks.expert) for ranks in _known().values()), default=None)


def _get_max_expert_size_name() -> str:
    return f"ep_size_{_get_max_expert_size()}"


def _get_max_expert_parallel_group() -> dist.ProcessGroup:
    return _get_expert_parallel_group(_get_max_expert_size_name())
