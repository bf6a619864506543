"""The functions of `deepspeed.comm` that differ from `torch.distributed`, and rank-aware logging.

`names` maps the rest of `deepspeed.comm` directly to torch's functions.
"""

import logging
import os
import sys
from collections.abc import Callable, Container, Mapping
from datetime import timedelta
from typing import Any

import torch.distributed as dist
from torch import Tensor

from zeroimpl.compat.accelerator import get_accelerator
from zeroimpl.device.choice import device_for_this_rank
from zeroimpl.distributed import default_group
from zeroimpl.distributed.default_group import make_default_group, make_default_group_at


def init_distributed(
    dist_backend: str | None = None,
    auto_mpi_discovery: bool = True,
    distributed_port: int = 29500,
    verbose: bool = True,
    timeout: timedelta | None = None,
    init_method: str | None = None,
    dist_init_required: bool | None = None,
    config: Any = None,
    rank: int = -1,
    world_size: int = -1,
) -> None:
    """Create torch's default process group, unless it exists.

    The ranks come from whichever launcher started the job, and nothing is printed, so
    `auto_mpi_discovery` and `verbose` are ignored. So is `config`, which the engine reads itself.
    `timeout` applies to the new group, and to every engine whose config sets no timeout.
    """
    chosen = default_group.from_argument(timeout)
    check_group_exists(dist_init_required)
    if not dist.is_initialized():
        usual = get_accelerator().communication_backend_name()
        backend = dist_backend or usual
        seconds = chosen or default_group.of_the_script() or default_group.DEFAULT
        wait = default_group.as_timedelta(seconds)
        if backend == "mpi":  # It finds its ranks by itself, and needs no store.
            dist.init_process_group(backend, init_method, wait, world_size, rank)
        elif init_method is None or init_method == "env://":
            if backend == usual and rank < 0:
                device_for_this_rank()  # makes this rank's GPU the current one
            make_default_group(backend, wait, distributed_port, rank, world_size)
        else:
            make_default_group_at(init_method, backend, wait, rank, world_size)
    if chosen is not None:
        default_group.choose_for_default_group(chosen)


def check_group_exists(dist_init_required: bool | None) -> None:
    if dist_init_required is False and not dist.is_initialized():
        raise RuntimeError(
            "dist_init_required is False, but there is no process group. Call "
            "torch.distributed.init_process_group first, or leave the argument out."
        )


def get_world_group() -> dist.ProcessGroup:
    init_distributed()
    assert dist.group.WORLD is not None
    return dist.group.WORLD


def get_rank(group: dist.ProcessGroup | None = None) -> int:
    return dist.get_rank(group or get_world_group())


def get_world_size(group: dist.ProcessGroup | None = None) -> int:
    return dist.get_world_size(group or get_world_group())


def get_local_rank() -> int:
    return int(os.environ.get("LOCAL_RANK", "0"))


logger = logging.getLogger("DeepSpeed")  # the name by which scripts set its level
logger.addHandler(logging.StreamHandler(sys.stdout))
logger.propagate = False


def log_dist(message: str, ranks: Container[int] | None = None, level: int = logging.INFO) -> None:
    """Log a script's message on the given ranks. A -1 among them stands for all ranks."""
    if not dist.is_initialized() or any(rank in (ranks or ()) for rank in (-1, _rank())):
        logger.log(level, "[Rank %d] %s", _rank(), message)


def see_memory_usage(message: str, force: bool = False) -> None:
    """With `force`, print on rank 0 how much of its device's memory is in use."""
    if force and _rank() == 0:
        device = get_accelerator()
        now, peak = device.memory_allocated() / 2**30, device.max_memory_allocated() / 2**30
        print(f"{message}: {now:.2f} GiB on {device.current_device_name()}, at most {peak:.2f} GiB")


def move_to_device(
    item: Any, device: Any, criterion_func: Callable[[Any], bool] | None = None
) -> Any:
    """Return a batch with its tensors on `device`. Those that meet the criterion move in place."""
    if criterion_func is not None and criterion_func(item):
        item.data = item.to(device).data
    elif isinstance(item, Mapping):
        return {key: move_to_device(each, device, criterion_func) for key, each in item.items()}
    elif isinstance(item, list | tuple):
        moved = [move_to_device(each, device, criterion_func) for each in item]
        return moved if isinstance(item, list) else tuple(moved)
    return item.to(device) if isinstance(item, Tensor) else item


def _rank() -> int:
    return dist.get_rank() if dist.is_initialized() else int(os.environ.get("RANK", "0"))
