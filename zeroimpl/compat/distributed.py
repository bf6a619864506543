"""Where `deepspeed.comm` is not simply `torch.distributed`."""

import os
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from zeroimpl.comm.world import default_group
from zeroimpl.compat.accelerator import get_accelerator
from zeroimpl.config import Config
from zeroimpl.device.choice import device_for_this_rank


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
    """Make torch's default group, unless there is one.

    The ranks are those of whichever launcher started the job, and nothing is printed, so
    `auto_mpi_discovery` and `verbose` have nothing to decide. The engine reads `config` itself.
    """
    if dist.is_initialized():
        return
    if dist_init_required is False:
        raise RuntimeError(
            "dist_init_required is False, but there is no process group. Call "
            "torch.distributed.init_process_group first, or leave the argument out."
        )
    usual = get_accelerator().communication_backend_name()
    if dist_backend in (None, usual) and init_method in (None, "env://") and rank < 0:
        seconds = timeout.total_seconds() if timeout else Config().zeroimpl.timeout
        default_group(device_for_this_rank(), seconds, distributed_port)
    else:
        os.environ.setdefault("MASTER_PORT", str(distributed_port))
        dist.init_process_group(dist_backend or usual, init_method, timeout, world_size, rank)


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
