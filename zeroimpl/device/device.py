"""The interface to a rank's device. The CPU is the device whose streams do nothing.

Note [Fork and join]
    The model runs on the compute stream, which is whichever is current. Beside it run two streams
    for copies, and one in each NCCL communicator. All work there has one shape:

        compute   --- fill ---+------ other work ------+--- use ---
        side                  +--- copy or collective -+
                             fork                     join

    The side stream first waits for all that has been queued on the compute stream, and later the
    compute stream waits for the work's event. Buffers are allocated before the fork and kept until
    the join. So the pool and torch's allocator see a single stream, and may reuse memory at once.

    The host runs ahead of all streams. It waits for an event only to use host memory that a copy
    has read or written.

The global random generators that a training script draws from.
"""

import random
import resource
import sys
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import numpy as np
import psutil
import torch

from zeroimpl.device.memory import (
    HUGE_PAGE,
    HeapGuard,
    aligned_buffer,
    heap_in_use,
    mapped_bytes,
    outside_inference_mode,
)

Event = torch.cuda.Event | None
Stream = torch.cuda.Stream | None

_NO_STREAM = nullcontext()


class Usage(NamedTuple):
    """Bytes of memory in use."""

    now: int
    peak: int


def process_memory() -> Usage:
    unit = 1 if sys.platform == "darwin" else 1024
    now = psutil.Process().memory_info().rss
    return Usage(now, max(now, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit))


class Device:
    type = "cpu"
    """As in `torch.device`."""
    is_host = True
    """Whether it works in host memory, so that nothing need be copied between the two."""
    inbound: Stream = None
    """Copies that bring data to where the device will use it."""
    outbound: Stream = None
    """Copies to the host."""

    def __init__(self, where: torch.device) -> None:
        self.where, self.is_cpu = where, where.type == "cpu"
        self._heap = HeapGuard()

    def empty(self, numel: int, dtype: torch.dtype) -> torch.Tensor:
        if self.is_cpu and numel * dtype.itemsize >= HUGE_PAGE:
            return aligned_buffer(numel * dtype.itemsize).view(dtype)
        with outside_inference_mode():
            return torch.empty(numel, dtype=dtype, device=self.where)

    def zeros(self, numel: int, dtype: torch.dtype) -> torch.Tensor:
        with outside_inference_mode():
            return torch.zeros(numel, dtype=dtype, device=self.where)

    def return_free_memory(self) -> None:
        """Give the system the host memory that freed tensors have left with the C allocator."""
        self._heap.check()

    def is_offloaded(self, tensor: torch.Tensor) -> bool:
        """Tell whether a tensor lies in host memory, and that is not this device's own."""
        return not self.is_host and tensor.is_cpu

    def new_stream(self) -> Stream:
        return None

    def fork(self, stream: Stream) -> AbstractContextManager[Any]:
        """Make a side stream current, after all that has been queued on the current one."""
        return _NO_STREAM

    def mark(self) -> Event:
        """Return an event that follows all work queued so far on the current stream."""
        return None

    def join(self, event: Event) -> None:
        """Make the current stream, not the host, wait for an event."""

    def synchronize(self, event: Event) -> None:
        """Make the host wait for an event."""

    def start_copy(self, target: torch.Tensor, source: torch.Tensor, stream: Stream) -> Event:
        """Keep both tensors, and leave them alone, until the event has been joined."""
        with self.fork(stream):
            target.copy_(source, non_blocking=not self.is_host)
            return self.mark()

    def drain(self) -> None:
        """Make the host wait for all streams."""

    def stamp(self) -> Any:
        """Note the time at which the current stream comes to this point."""
        return time.perf_counter()

    def has_passed(self, stamp: Any) -> bool:
        return True

    def seconds_between(self, start: Any, end: Any) -> float:
        """The host waits until the device has passed both stamps."""
        return end - start

    def memory(self) -> Usage:
        return process_memory()

    def allocated(self) -> int:
        """Like `memory().now`, but without what the allocator keeps for reuse."""
        heap = heap_in_use() if self.is_host else None
        return self.memory().now if heap is None else heap + mapped_bytes()

    def free_cache(self) -> None:
        """Give the memory that torch's allocator keeps for reuse back to the driver."""

    def pin(self, address: int, nbytes: int) -> None:
        """Let the device copy to and from this host memory without the host."""

    def unpin(self, address: int) -> None:
        pass


class Generator(NamedTuple):
    get_state: Callable[[], Any]
    set_state: Callable[[Any], object]


def generators(device: Device) -> dict[str, Generator]:
    found = {
        "python": Generator(random.getstate, random.setstate),
        "numpy": Generator(np.random.get_state, np.random.set_state),
        "torch": _of_torch(torch.default_generator),
    }
    if not device.is_cpu:
        module = torch.get_device_module(device.where)
        found[device.type] = _of_torch(module.default_generators[device.where.index])
    return found


def _of_torch(generator: torch.Generator) -> Generator:
    """Equal tensors do not pickle alike, but equal bytes do."""
    return Generator(
        lambda: generator.get_state().numpy().tobytes(),
        lambda state: generator.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8)),
    )
