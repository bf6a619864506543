"""Finding the other ranks."""

import os
from datetime import timedelta

import torch.distributed as dist

from zeroimpl.cluster import DEFAULT_PORT, task_as_rank
from zeroimpl.device.device import Device

_LAUNCHER_VARIABLES = ("RANK", "WORLD_SIZE", "MASTER_ADDR")


def default_group(device: Device, timeout: float, port: int = DEFAULT_PORT) -> dist.ProcessGroup:
    """Adopt torch's default group, or make it: from the launcher's variables, or of one rank."""
    if not dist.is_initialized():
        backend = "gloo" if device.is_cpu else "nccl"
        if task := task_as_rank():
            task.export(port)
        if int(os.environ.get("WORLD_SIZE", "1")) == 1:
            dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
        else:
            if missing := [name for name in _LAUNCHER_VARIABLES if name not in os.environ]:
                raise RuntimeError(
                    f"WORLD_SIZE is {os.environ['WORLD_SIZE']}, but {' and '.join(missing)} is "
                    "not set. Start the script with `zeroimpl run` or torchrun, or unset "
                    "WORLD_SIZE to run one rank."
                )
            os.environ.setdefault("MASTER_PORT", str(port))
            # Ranks start at different speeds, and the script's own collectives use this group.
            patience = max(timedelta(seconds=timeout), dist.default_pg_timeout)
            dist.init_process_group(backend, timeout=patience)
    assert dist.group.WORLD is not None
    return dist.group.WORLD
