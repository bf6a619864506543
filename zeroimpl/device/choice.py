"""Which device a rank uses. Each has one object, so that all engines share its streams."""

import torch

from zeroimpl.cluster import local_rank
from zeroimpl.device.cuda import Cuda
from zeroimpl.device.device import Device

_devices: dict[torch.device, Device] = {}


def device_at(where: torch.device) -> Device:
    if where not in _devices:
        _devices[where] = Cuda(where) if where.type == "cuda" else Device(where)
    return _devices[where]


def device_for_this_rank() -> Device:
    """Choose the launcher's GPU for this rank if there are GPUs, and the CPU otherwise.

    A local rank beyond the GPUs wraps around. That alone is no error: gloo lets ranks share a GPU,
    and under Slurm's --gpus-per-task each rank sees only its own. Whether two ranks really have
    the same GPU shows when they compare notes, which they do before connecting NCCL.
    """
    if not torch.cuda.is_available():
        return device_at(torch.device("cpu"))
    index = torch.cuda.current_device()
    if index == 0:  # anything else is the script's own choice
        index = local_rank() % torch.cuda.device_count()
    torch.cuda.set_device(index)
    return device_at(torch.device("cuda", index))
