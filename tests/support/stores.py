"""Every store, on a CPU and on the simulated GPU."""

import functools
import tempfile
from contextlib import nullcontext

from simulated import simulated

# Where the optimizer and the weights go, and whether the device is the simulated GPU.
STORES = {
    "device": ("none", "none", False),
    "host": ("cpu", "cpu", False),
    "nvme": ("nvme", "nvme", False),
    "optimizer on nvme": ("nvme", "none", False),
    "weights on nvme": ("none", "nvme", False),
    "device, simulated": ("none", "none", True),
    "host, simulated": ("cpu", "cpu", True),
    "nvme, simulated": ("nvme", "nvme", True),
    "optimizer on host, simulated": ("cpu", "none", True),
    "weights on host, simulated": ("none", "cpu", True),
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


def device_for(store):
    return simulated() if STORES[store][2] else nullcontext()
