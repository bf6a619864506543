"""One interface for CUDA and the CPU. The CPU is the device whose events do nothing."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import torch

from zeroimpl.device.pages import HUGE_PAGE, aligned_buffer, outside_inference_mode

Event = torch.cuda.Event | None


@dataclass(frozen=True)
class Device:
    where: torch.device

    @classmethod
    def for_this_rank(cls) -> "Device":
        """Choose the launcher's GPU for this rank if there are GPUs, and the CPU otherwise."""
        if not torch.cuda.is_available():
            return cls(torch.device("cpu"))
        index = torch.cuda.current_device()
        if index == 0:  # anything else is the script's own choice
            index = int(os.environ.get("LOCAL_RANK", "0")) % torch.cuda.device_count()
        torch.cuda.set_device(index)
        return cls(torch.device("cuda", index))

    @cached_property
    def is_cpu(self) -> bool:
        return self.where.type == "cpu"

    @property
    def is_host(self) -> bool:
        """Whether the device works in host memory, so that nothing need be copied between them."""
        return self.is_cpu

    def empty(self, numel: int, dtype: torch.dtype) -> torch.Tensor:
        if self.is_cpu and numel * dtype.itemsize >= HUGE_PAGE:
            return aligned_buffer(numel * dtype.itemsize).view(dtype)
        return self._allocate(torch.empty, numel, dtype)

    def zeros(self, numel: int, dtype: torch.dtype) -> torch.Tensor:
        return self._allocate(torch.zeros, numel, dtype)

    def mark(self) -> Event:
        """Return an event that follows all work queued so far on the current stream."""
        return None if self.is_cpu else torch.cuda.current_stream(self.where).record_event()

    def wait(self, event: Event) -> None:
        """Make the current stream, not the host, wait for an event."""
        if event is not None:
            torch.cuda.current_stream(self.where).wait_event(event)

    def synchronize(self, event: Event) -> None:
        """Make the host wait for an event."""
        if event is not None:
            event.synchronize()

    def free_cache(self) -> None:
        """Give the memory that torch's allocator keeps for reuse back to the driver."""
        if not self.is_cpu:
            torch.cuda.empty_cache()

    def pin(self, address: int, nbytes: int) -> None:
        """Let the device copy to and from this host memory without the host."""
        if not self.is_cpu and (
            code := int(torch.cuda.cudart().cudaHostRegister(address, nbytes, 0))
        ):
            raise MemoryError(
                f"CUDA could not pin {nbytes:,} bytes of host memory (error {code}). Set "
                '"pin_memory": false in the offload blocks.'
            )

    def unpin(self, address: int) -> None:
        if not self.is_cpu:
            torch.cuda.synchronize(self.where)  # a copy may still be using the memory
            torch.cuda.cudart().cudaHostUnregister(address)

    def _allocate(
        self, factory: Callable[..., torch.Tensor], numel: int, dtype: torch.dtype
    ) -> torch.Tensor:
        with outside_inference_mode():
            return factory(numel, dtype=dtype, device=self.where)
