"""zeroimpl's own NCCL communicators.

Each has a stream of its own, so a gather that backward is waiting for never queues behind a
reduction. Neither is the script's, so neither can pair up with one of its collectives. NCCL needs
the same order of launches on all ranks even across communicators, which the schedule gives.
"""

import sys
import weakref
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from zeroimpl.comm.link import Link
from zeroimpl.device.device import Device
from zeroimpl.torch_private import set_backend_timeout


class Communicators(NamedTuple):
    gathers: Any
    reductions: Any


_made: weakref.WeakKeyDictionary[Link, dict[Device, Communicators]] = weakref.WeakKeyDictionary()


def nccl_communicators(link: Link, device: Device) -> Communicators | None:
    """Return None unless the script's group uses NCCL. Call it on all ranks."""
    if device.is_host or "nccl" not in dist.get_backend_config(link.group):
        return None
    made = _made.setdefault(link, {})
    if device not in made:
        made[device] = Communicators(_connect(link, device), _connect(link, device))
    return made[device]


def _connect(link: Link, device: Device) -> Any:
    nccl: Any = dist.ProcessGroupNCCL
    options = nccl.Options(is_high_priority_stream=True)  # or it waits for room among the matmuls
    set_backend_timeout(options, link.timeout)
    backend = link.connect(lambda store: nccl(store, link.rank, link.size, options))
    # The first collective blocks the host until all ranks are there, so it must not be a prefetch.
    greeting = device.zeros(1, torch.float32)
    link.join(link.launch(backend.allreduce, [greeting]))
    weakref.finalize(link, _close, backend, weakref.ref(link))
    return backend


def _close(backend: Any, reference: weakref.ref[Link]) -> None:
    """A shutdown finishes what is in flight, which after a failure on any rank may never end."""
    link = reference()
    if hasattr(sys, "last_value") or (link is not None and link.failure is not None):
        backend.abort()
    else:
        backend.shutdown()
