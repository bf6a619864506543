"""Opening gloo connections, and working around the threads on which gloo runs its transfers."""

import os
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import TYPE_CHECKING, Any

import torch.distributed as dist
from torch import Tensor

from zeroimpl.cluster import LOOPBACK
from zeroimpl.device.memory import with_own_storage
from zeroimpl.distributed.default_group import MAX_TIMEOUT
from zeroimpl.distributed.network import own_address
from zeroimpl.distributed.rendezvous import store_host
from zeroimpl.torch_private import gloo_options

if TYPE_CHECKING:
    from zeroimpl.distributed.control_group import ControlGroup

_MAX_EAGER_RANKS = 16
"""In a larger group, gloo connects two ranks only when they first exchange data."""
_MAX_RELEASE_SECONDS = 1.0
"""How long to wait for gloo to drop its tensors. A profiler may keep them forever."""


def connect_gloo(control: "ControlGroup", store: dist.Store) -> Any:
    """Create a gloo back end among the group's ranks. All of them must call it."""
    gloo: Any = dist.ProcessGroupGloo
    create = partial(gloo.create_device, lazy_init=control.size > _MAX_EAGER_RANKS)
    with threads_that_do_not_preempt():
        if names := os.environ.get("GLOO_SOCKET_IFNAME"):
            devices = [create(interface=name) for name in names.split(",")]
        else:
            host = LOOPBACK if control.whole.on_one_host else own_address(store_host(store))
            devices = [create(hostname=host)]
        return gloo(store, control.rank, control.size, gloo_options(devices, control.timeout))


@contextmanager
def threads_that_do_not_preempt() -> Iterator[None]:
    """Give Linux's batch scheduling policy to the threads that are started inside the block.

    gloo's socket thread spins on a lock that the sender holds. If waking that thread preempts the
    sender, it spins for a whole scheduler tick, and a small message takes milliseconds.
    """
    if not hasattr(os, "SCHED_BATCH") or os.sched_getscheduler(0) != os.SCHED_OTHER:
        yield
        return
    with suppress(OSError):
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    try:
        yield
    finally:
        with suppress(OSError):
            os.sched_setscheduler(0, os.SCHED_OTHER, os.sched_param(0))


class HostWork:
    """A collective that runs on a thread of gloo or MPI, so that the host has to wait for it.

    gloo reports a collective as done before its thread has dropped the tensors. Until it has, they
    look like a user's views of the buffer, which prevent the unit's release. So gloo is given
    aliases with storage objects of their own, and `wait` returns only once those have been freed.
    Counting a storage's users would not be enough, because gloo's thread may still need the GIL to
    free it.
    """

    def __init__(self, control: "ControlGroup", start: Callable, tensors: Sequence[Tensor]) -> None:
        aliases = [with_own_storage(tensor) for tensor in tensors]
        self._storages = [weakref.ref(alias.untyped_storage()) for alias in aliases]
        self._control, self._works = control, [control.start(start, *aliases)]

    def wait(self) -> None:
        if self._works:
            self._control.wait(self._works[0])
            self._works.clear()
        deadline = time.monotonic() + _MAX_RELEASE_SECONDS
        while any(s() is not None for s in self._storages) and time.monotonic() < deadline:
            time.sleep(0)


def was_complete_at_fork(work: dist.Work) -> bool:
    """In a forked child, tell whether a transfer had finished when the process was forked.

    gloo updates the state of a send or receive only in `wait`, and a timeout there would close the
    parent's sockets. So a throwaway thread waits, which returns either at once or never.
    """
    if not work.is_completed():
        waiter = threading.Thread(target=work.wait, args=[MAX_TIMEOUT], daemon=True)
        waiter.start()
        waiter.join(1)
    return work.is_completed()
