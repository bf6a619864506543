"""The logger that DeepSpeed's scripts write their own messages to."""

import logging
import os
import sys
from collections.abc import Container

import torch.distributed as dist

from zeroimpl.compat.accelerator import get_accelerator

logger = logging.getLogger("DeepSpeed")  # the name by which scripts set its level
logger.addHandler(logging.StreamHandler(sys.stdout))
logger.propagate = False


def log_dist(message: str, ranks: Container[int] | None = None, level: int = logging.INFO) -> None:
    """Log on the given ranks. A -1 among them stands for all."""
    if not dist.is_initialized() or any(rank in (ranks or ()) for rank in (-1, _rank())):
        logger.log(level, "[Rank %d] %s", _rank(), message)


def see_memory_usage(message: str, force: bool = False) -> None:
    """With `force`, print on rank 0 how much of its device's memory is in use."""
    if force and _rank() == 0:
        device = get_accelerator()
        now, peak = device.memory_allocated() / 2**30, device.max_memory_allocated() / 2**30
        print(f"{message}: {now:.2f} GiB on {device.current_device_name()}, at most {peak:.2f} GiB")


def _rank() -> int:
    return dist.get_rank() if dist.is_initialized() else int(os.environ.get("RANK", "0"))
