"""DeepSpeed's `get_accelerator()`: this rank's device, behind methods like `torch.cuda`'s."""

import resource
import sys
from typing import Any

import psutil
import torch

from zeroimpl.compat.names import explain_missing
from zeroimpl.device.available import available_host_bytes
from zeroimpl.device.choice import device_for_this_rank
from zeroimpl.device.heap import trim_heap

_FROM_TORCH = """
    Event Stream current_device current_stream default_stream device_count empty_cache get_rng_state
    initial_seed is_available is_bf16_supported manual_seed manual_seed_all max_memory_allocated
    max_memory_reserved memory_allocated memory_reserved memory_stats reset_peak_memory_stats
    set_device set_rng_state stream synchronize
""".split()  # noqa: SIM905
"""The methods that are forwarded to torch's device module, or else to `torch.random`."""


class AcceleratorFacade:
    """A GPU or another accelerator. Most calls go to torch's module for that device."""

    def __init__(self, where: torch.device) -> None:
        self._where = where

    def __getattr__(self, name: str) -> Any:
        if name in _FROM_TORCH:
            for owner in (torch.get_device_module(self._where), torch.random):
                if hasattr(owner, name):
                    return getattr(owner, name)
        raise AttributeError(explain_missing(f"get_accelerator().{name}"))

    def device_name(self, device_index: int | str | None = None) -> str:
        return self._where.type if device_index is None else f"{self._where.type}:{device_index}"

    def current_device_name(self) -> str:
        return str(self._where)

    def communication_backend_name(self) -> str:
        return torch.distributed.get_default_backend_for_device(self._where)

    def is_fp16_supported(self) -> bool:
        return True

    def on_accelerator(self, tensor: torch.Tensor) -> bool:
        return tensor.device.type == self._where.type

    def pin_memory(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.pin_memory()

    def total_memory(self, device_index: int | None = None) -> int:
        return torch.cuda.mem_get_info(device_index)[1]

    def available_memory(self, device_index: int | None = None) -> int:
        return torch.cuda.mem_get_info(device_index)[0]


class CpuAccelerator(AcceleratorFacade):
    """The CPU. It has no caching allocator to ask, so it reports the process's memory."""

    def device_name(self, device_index: int | str | None = None) -> str:
        return "cpu"

    def communication_backend_name(self) -> str:
        return "gloo"

    def is_bf16_supported(self) -> bool:
        return True

    def manual_seed_all(self, seed: int) -> None:
        torch.manual_seed(seed)

    def pin_memory(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor

    def empty_cache(self) -> None:
        trim_heap()

    def total_memory(self, device_index: int | None = None) -> int:
        return psutil.virtual_memory().total

    def available_memory(self, device_index: int | None = None) -> int:
        return available_host_bytes()

    def memory_allocated(self, device_index: int | None = None) -> int:
        return psutil.Process().memory_info().rss

    def max_memory_allocated(self, device_index: int | None = None) -> int:
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        return max(peak * (1 if sys.platform == "darwin" else 1024), self.memory_allocated())

    memory_reserved, max_memory_reserved = memory_allocated, max_memory_allocated


def get_accelerator() -> AcceleratorFacade:
    device = device_for_this_rank()
    return (CpuAccelerator if device.is_cpu else AcceleratorFacade)(device.where)
