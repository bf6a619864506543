"""Which device a rank uses. Each has one object, so that all engines share its streams."""

import torch
import torch.distributed as dist

from zeroimpl.cluster import local_rank
from zeroimpl.device.accelerator import Accelerator
from zeroimpl.device.cuda import Cuda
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
