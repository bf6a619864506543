"""An `mpu` whose sequence groups are consecutive ranks: DeepSpeed's `parallel_state_sp`.

The module itself is the `mpu`. It describes the job that the process is in now.
"""

import weakref

import torch.distributed as dist

from zeroimpl.distributed.default_group import shared_subgroup

_sizes: weakref.WeakKeyDictionary[object, int] = weakref.WeakKeyDictionary()
"""The size of the sequence groups, by torch's default group."""


def consecutive_group(size: int) -> dist.ProcessGroup:
    """Divide the job into groups of `size` neighbours, and return this rank's. All call it."""
    if not dist.is_initialized():
        raise RuntimeError(
            "Sequence groups need torch's process group. Call deepspeed.init_distributed() or "
            "torch.distributed.init_process_group first."
        )
    ranks, rank = dist.get_world_size(), dist.get_rank()
    if not isinstance(size, int) or size < 1 or ranks % size:
        usable = ", ".join(str(n) for n in range(1, ranks + 1) if ranks % n == 0)
        raise ValueError(
            f"The sequence-parallel size, {size!r}, must divide the number of ranks ({ranks}). Use "
            f"one of {usable}, or start more ranks."
        )
    return shared_subgroup(range(rank - rank % size, rank - rank % size + size))


def initialize_sequence_parallel(sequence_parallel_size: int) -> None:
    """Make the groups, in the place of any earlier ones. Call it on all ranks."""
    size = consecutive_group(sequence_parallel_size).size()
    _sizes[dist.group.WORLD] = size


def destroy_sequence_parallel() -> None:
    _sizes.clear()


def sequence_parallel_is_initialized() -> bool:
    return dist.is_initialized() and dist.group.WORLD in _sizes


def get_sequence_parallel_group() -> dist.ProcessGroup:
    if not sequence_parallel_is_initialized():
        raise RuntimeError(
            "There are no sequence groups yet. Call initialize_sequence_parallel(size), or "
            "UlyssesSPAttentionHF.register_with_transformers, first."
        )
    return consecutive_group(_sizes[dist.group.WORLD])


def get_sequence_parallel_world_size() -> int:
    return get_sequence_parallel_group().size()


def get_sequence_parallel_rank() -> int:
    return get_sequence_parallel_group().rank()


def get_sequence_data_parallel_group() -> dist.ProcessGroup:
    """Return the ranks over which ZeRO shards, which are all."""
    return shared_subgroup(range(dist.get_world_size()))


def get_sequence_data_parallel_world_size() -> int:
    return dist.get_world_size()


def get_sequence_data_parallel_rank() -> int:
    return dist.get_rank()


get_model_parallel_group = get_sequence_parallel_group
get_model_parallel_world_size = get_sequence_parallel_world_size
get_model_parallel_rank = get_sequence_parallel_rank
