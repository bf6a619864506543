"""Every store, and a device whose memory is not the host's."""

import functools
import tempfile
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from unittest import mock

import torch

from zeroimpl.device.device import Device

# Where the optimizer and the weights go, and whether the device has memory of its own.
STORES = {
    "device": ("none", "none", False),
    "host": ("cpu", "cpu", False),
    "nvme": ("nvme", "nvme", False),
    "optimizer on nvme": ("nvme", "none", False),
    "weights on nvme": ("none", "nvme", False),
    "host, apart": ("cpu", "cpu", True),
    "nvme, apart": ("nvme", "nvme", True),
    "optimizer on host, apart": ("cpu", "none", True),
    "weights on host, apart": ("none", "cpu", True),
}


@functools.cache
def _scratch():
    return tempfile.TemporaryDirectory()


def offloaded(settings, store, path=None, **options):
    """A config with offload blocks added. `options` are more keys for the optimizer's."""
    optimizer, weights, _ = STORES[store]
    zero, path = dict(settings["zero_optimization"]), str(path or _scratch().name)
    zero["offload_optimizer"] = {"device": optimizer, "nvme_path": path, **options}
    if zero["stage"] == 3:
        zero["offload_param"] = {"device": weights, "nvme_path": path, "max_in_cpu": 0}
    return {**settings, "zero_optimization": zero}


@dataclass(frozen=True)
class Apart(Device):
    """Makes the engine copy between the sides as it does on a GPU. Fresh buffers hold NaN."""

    pinned: dict = field(default_factory=dict)
    is_host = False

    def empty(self, numel, dtype):
        tensor = super().empty(numel, dtype)
        tensor.view(torch.uint8).fill_(255)
        return tensor

    def pin(self, address, nbytes):
        self.pinned[address] = nbytes

    def unpin(self, address):
        del self.pinned[address]


@contextmanager
def apart():
    device = Apart(torch.device("cpu"))
    with mock.patch.object(Device, "for_this_rank", lambda: device):
        yield device


def device_for(store):
    return apart() if STORES[store][2] else nullcontext()
