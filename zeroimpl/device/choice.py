"""Which device a rank uses. Each has one object, so that all engines share its streams.

Running several NCCL ranks on one GPU, to test a job on a host that has too few.

NCCL refuses two ranks whose GPU and host are both the same (`initTransportsRank` in its init.cc).
It knows a host by NCCL_HOSTID if that is set. So ranks that each name a host of their own may share
a GPU, and they then talk through sockets, as separate hosts would.
"""

import os
import socket

import torch
import torch.distributed as dist

from zeroimpl.cluster import local_rank
from zeroimpl.device.accelerators import Accelerator, Cuda
from zeroimpl.device.device import Device

_devices: dict[torch.device, Device] = {}


def device_at(where: torch.device) -> Device:
    if where not in _devices:
        other = Accelerator if _has_own_backend(where.type) else Device
        _devices[where] = Cuda(where) if where.type == "cuda" else other(where)
    return _devices[where]


def device_for_this_rank() -> Device:
    """Choose the launcher's GPU for this rank if there are GPUs, and the CPU otherwise.

    A local rank beyond the GPUs wraps around. That alone is no error: gloo lets ranks share a GPU,
    and under Slurm's --gpus-per-task each rank sees only its own. If two ranks really have the
    same GPU, NCCL says so when they connect.
    """
    if (kind := _accelerator_type()) is None:
        return device_at(torch.device("cpu"))
    module = torch.get_device_module(kind)
    index = module.current_device()
    if index == 0:  # anything else is the script's own choice
        index = local_rank() % module.device_count()
    module.set_device(index)
    return device_at(torch.device(kind, index))


def _accelerator_type() -> str | None:
    if torch.cuda.is_available():
        return "cuda"
    found = torch.accelerator.current_accelerator(check_available=True)
    return found.type if found and _has_own_backend(found.type) else None


def _has_own_backend(device_type: str) -> bool:
    """Tell whether torch has collectives for a kind of device. For Apple's, it has none."""
    return dist.Backend.default_device_backend_map.get(device_type, "gloo") != "gloo"


def share_gpus() -> None:
    """Let this rank share a GPU with others over NCCL. Call it on all ranks of a job on one host.

    NCCL reads its variables once, so call it before making a process group or an engine. The GPU
    runs one process at a time, so a collective takes milliseconds: this is for tests only.
    """
    if dist.is_initialized():
        raise RuntimeError(
            "share_gpus() came too late for NCCL. Call it before init_process_group, and before "
            "making an engine."
        )
    ranks = os.environ.get("WORLD_SIZE")
    if ranks and os.environ.get("LOCAL_WORLD_SIZE", ranks) != ranks:
        raise RuntimeError(
            "share_gpus() connects the ranks through the loopback, but this job has several "
            "hosts. Start at most one rank for each GPU, or use gloo."
        )
    if os.environ.get("NCCL_MULTI_RANK_GPU_ENABLE") == "1":
        return  # The user has chosen NCCL's own way to share a GPU, which 2.30 brought.
    os.environ |= {
        "NCCL_HOSTID": f"{socket.gethostname()}-{os.getpid()}",
        "NCCL_NET": "Socket",
        "NCCL_SOCKET_IFNAME": "lo",
        "NCCL_MNNVL_ENABLE": "0",  # or NCCL may merge the "hosts" again, as one NVLink domain
    }
