"""The sequence and data-parallel getters of `deepspeed.utils.groups`.

They describe the latest engine that has sequence groups or a part of a model, for as long as it
lives. Without one they describe `parallel_state`, or else a job whose ranks are all data-parallel.

An engine has connections of its own. Unless the script slices, torch's group is made only when the
script first asks for it, and all ranks of that group must then ask.
"""

import weakref
from typing import NamedTuple

import torch.distributed as dist

from zeroimpl.distributed.control_group import ControlGroup
from zeroimpl.distributed.default_group import shared_subgroup
from zeroimpl.distributed.mesh import Mesh
from zeroimpl.parallel.ulysses import parallel_state
from zeroimpl.sharding.runtime import Runtime


class Layout(NamedTuple):
    """This rank's groups, by the ranks' numbers in the whole job."""

    sequence: tuple[int, ...]
    data: tuple[int, ...]
    """The ranks that have the same slice of the other batches."""
    both: tuple[int, ...]
    model_size: int = 1

    @classmethod
    def of_engine(cls, runtime: Runtime) -> "Layout":
        return cls.of(runtime.resources.comm.topology.mesh, runtime.passes.control)

    @classmethod
    def of(cls, mesh: Mesh, control: ControlGroup) -> "Layout":
        groups = mesh.sequence_groups or [(rank,) for rank in range(control.size)]
        own = groups[mesh.data_rank(control.rank)]
        data = [group[own.index(control.rank)] for group in groups]
        found = own, data, range(control.size)
        sequence, column, both = (tuple(control.global_ranks[r] for r in each) for each in found)
        return cls(sequence, column, both)


_engines: weakref.WeakKeyDictionary[Runtime, Layout] = weakref.WeakKeyDictionary()


def register(runtime: Runtime, model_size: int) -> None:
    """Note an engine's groups. A reference model's plain engine leaves the getters as they are."""
    if runtime.resources.comm.topology.mesh.sequence_size > 1 or model_size > 1:
        _engines[runtime] = Layout.of_engine(runtime)._replace(model_size=model_size)


def _layout() -> Layout:
    if live := [layout for runtime, layout in _engines.items() if not runtime.closed]:
        return live[-1]
    ranks, rank, size = tuple(range(dist.get_world_size())), dist.get_rank(), 1
    if parallel_state.sequence_parallel_is_initialized():
        size = parallel_state.get_sequence_parallel_world_size()
    return Layout(ranks[rank - rank % size :][:size], ranks[rank % size :: size], ranks)


def _get_sequence_parallel_group() -> dist.ProcessGroup:
    if len(ranks := _layout().sequence) == 1:
        raise KeyError(
            "There is no sequence group. Build the engine first, with sequence_parallel_size, "
            "mesh_param or an mpu that has one."
        )
    return shared_subgroup(ranks)


def _get_sequence_parallel_world_size() -> int:
    return len(_layout().sequence)


def _get_sequence_parallel_rank() -> int:
    return _layout().sequence.index(dist.get_rank())


def _get_sequence_data_parallel_group() -> dist.ProcessGroup:
    return shared_subgroup(_layout().both)


def _get_sequence_data_parallel_world_size() -> int:
    return len(_layout().both)


def _get_sequence_data_parallel_rank() -> int:
    return _layout().both.index(dist.get_rank())


def _get_data_parallel_group() -> dist.ProcessGroup:
    return shared_subgroup(_layout().data)


def _get_data_parallel_group_ranks() -> list[int]:
    return list(_layout().data)


def _get_data_parallel_world_size() -> int:
    return len(_layout().data)


def _get_data_parallel_rank() -> int:
    return _layout().data.index(dist.get_rank())


def _get_model_parallel_world_size() -> int:
    return _layout().model_size
