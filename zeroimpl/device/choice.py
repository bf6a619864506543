"""Which device each rank uses, and how several ranks can use the same GPU in a test."""

import os
import socket

import torch
import torch.distributed as dist

from zeroimpl.cluster import local_rank
from zeroimpl.device.accelerators import Accelerator, Cuda
from zeroimpl.device.device import Device

_devices: dict[torch.device, Device] = {}


def device_at(where: torch.device) -> Device:
    """Return the one `Device` for a torch device, so that all engines share its streams."""
    if where not in _devices:
        other = Accelerator if _has_own_backend(where.type) else Device
        _devices[where] = Cuda(where) if where.type == "cuda" else other(where)
    return _devices[where]


def device_for_this_rank() -> Device:
    """Return the GPU of this rank's local rank, and make it current. Without GPUs, return the CPU.

    A local rank beyond the number of GPUs wraps around. That alone is not an error: gloo lets ranks
    share a GPU, and under Slurm's --gpus-per-task each rank sees only its own. If two ranks really
    have the same GPU, NCCL reports it when they connect.
    """
    if (kind := _accelerator_type()) is None:
        return device_at(torch.device("cpu"))
    module = torch.get_device_module(kind)
    index = module.current_device()
    if index == 0:  # any other index was set by the script, and stays
        index = local_rank() % module.device_count()
    module.set_device(index)
    return device_at(torch.device(kind, index))


def _accelerator_type() -> str | None:
    if torch.cuda.is_available():
        return "cuda"
    found = torch.accelerator.current_accelerator(check_available=True)
    return found.type if found and _has_own_backend(found.type) else None


def _has_own_backend(device_type: str) -> bool:
    """Tell whether torch has a collective back end for a type of device. Apple's MPS has none."""
    return dist.Backend.default_device_backend_map.get(device_type, "gloo") != "gloo"


def share_gpus() -> None:
    """Let this rank share a GPU with others over NCCL. Call it on all ranks of a job on one host.

    NCCL refuses two ranks that have both the same GPU and the same host (`initTransportsRank` in
    its init.cc), and it identifies a host by NCCL_HOSTID if that is set. So each rank gets a host
    ID of its own, and the ranks then communicate through sockets, as separate hosts would.

    NCCL reads its variables only once, so call this before making a process group or an engine. It
    is for tests only: the GPU runs one process at a time, so a collective takes milliseconds.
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
        return  # the user has chosen NCCL's own way to share a GPU, available from 2.30
    os.environ |= {
        "NCCL_HOSTID": f"{socket.gethostname()}-{os.getpid()}",
        "NCCL_NET": "Socket",
        "NCCL_SOCKET_IFNAME": "lo",
        "NCCL_MNNVL_ENABLE": "0",  # or NCCL may merge the "hosts" again, as one NVLink domain
    }
