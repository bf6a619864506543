"""Process groups, and back ends that belong to no process group."""

from contextlib import suppress
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

_COLLECTIVES = """
    _allgather_base _reduce_scatter_base all_gather_single all_to_all_single allgather allreduce
    alltoall alltoall_base barrier broadcast gather reduce reduce_scatter reduce_scatter_single
    scatter
"""
COLLECTIVE_METHODS = [name for name in _COLLECTIVES.split() if name in vars(dist.ProcessGroup)]
"""The methods in which the collectives of `torch.distributed` end. Versions differ in the names."""


def group_store(group: dist.ProcessGroup) -> dist.Store:
    """Return the key-value store through which a group's ranks found each other."""
    return dist.distributed_c10d._get_process_group_store(group)


def backend_timeouts(group: dist.ProcessGroup) -> list[timedelta]:
    """Return the timeout of each of a group's back ends. Some, such as MPI, have none."""
    timeouts = []
    for backend in _backends(group):
        with suppress(AttributeError, RuntimeError):
            timeouts.append(backend.options._timeout)
    return timeouts


def count_collectives(kind: str) -> int:
    """Count this process's collectives on all back ends of the class that `kind` names."""
    found = {one for group in dist.distributed_c10d._world.pg_map for one in _backends(group)}
    return sum(one._get_sequence_number_for_group() for one in found if type(one).__name__ == kind)


def _backends(group: dist.ProcessGroup) -> set[Any]:
    """Return a group's back ends, without the wrapper of TORCH_DISTRIBUTED_DEBUG=DETAIL."""
    backends = (group._get_backend(device) for device in group._device_types)
    return {getattr(backend, "wrapped_pg", backend) for backend in backends}


def backend_all_gather(backend: Any, full: Tensor, mine: Tensor) -> dist.Work:
    """Start an all-gather on a bare back end. The method's name depends on torch's version."""
    start = getattr(backend, "all_gather_single", None) or backend._allgather_base
    return start(full, mine, dist.distributed_c10d.AllgatherOptions())


def backend_reduce_scatter(backend: Any, mine: Tensor, full: Tensor) -> dist.Work:
    start = getattr(backend, "reduce_scatter_single", None) or backend._reduce_scatter_base
    return start(mine, full, dist.ReduceScatterOptions())


def backend_all_reduce(backend: Any, tensor: Tensor) -> dist.Work:
    return backend.allreduce([tensor], dist.AllreduceOptions())


def set_backend_timeout(options: Any, timeout: timedelta) -> None:
    options._timeout = timeout


def gloo_options(devices: list[Any], timeout: timedelta) -> Any:
    """Return torch's usual options, for connections on these network devices."""
    gloo: Any = dist.ProcessGroupGloo
    options = gloo._Options()
    options._devices, options._threads, options._timeout = devices, 2 * len(devices), timeout
    return options


def plugin_backend(
    name: str, label: str, store: dist.Store, rank: int, ranks: list[int], timeout: timedelta
) -> Any:
    """Create a back end that `Backend.register_backend` has added, such as HCCL."""
    create, takes_options = dist.Backend._plugins[name.upper()]
    if not takes_options:
        return create(store, rank, len(ranks), timeout)
    options: Any = torch._C._distributed_c10d._DistributedBackendOptions()
    options.store, options.group_rank, options.group_size = store, rank, len(ranks)
    options.timeout, options.group_id, options.global_ranks_in_group = timeout, label, ranks
    return create(options, None)
