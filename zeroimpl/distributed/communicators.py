"""zeroimpl's own communicators, of whichever back end the script's process group uses.

None is the script's, so none can pair up with one of its collectives. On a GPU, gathers and
reductions have one each, with a stream of its own, so a gather that backward is waiting for never
queues behind a reduction. NCCL needs the same order of launches on all ranks even across
communicators, which the schedule gives.

Note [MPI]
    torch runs all MPI collectives of a process under one lock. Two that are in flight on different
    communicators may take it in different orders on two ranks, and then never end. So under MPI
    every collective blocks, and none runs on a lane's thread. MPI also knows nothing of streams,
    and few builds can read a GPU's memory, so a GPU's tensors go through the host.

Note [Leaving NCCL]
    `shutdown` waits for the peers, which may be waiting for this rank in a vote. So a rank that
    leaves lets its own collectives end, hangs up, and then aborts, which needs nobody. One abort
    waits for the stuck kernels of every other communicator, so all run at once.
"""

import enum
import logging
import signal
import sys
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from functools import partial
from os import getpid
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from zeroimpl.device.device import Device, Event
from zeroimpl.distributed.control_group import ControlGroup, never_destroy
from zeroimpl.torch_private import (
    backend_all_gather,
    backend_reduce_scatter,
    plugin_backend,
    set_backend_timeout,
)

logger = logging.getLogger("zeroimpl")

_DRAIN_SECONDS = 60.0
_DRAIN_SECONDS_AFTER_A_FAILURE = 2.0
_ABORT_SECONDS = 20.0
_EXIT_SECONDS = 30


class Role(enum.Enum):
    GATHERS = "gathers"
    REDUCTIONS = "reductions"


BOTH = (Role.GATHERS, Role.REDUCTIONS)


class Communicator:
    """One back end's connections among the ranks of a link.

    If it `has_stream`, waiting for a collective holds up a stream and not the host. It then keeps
    track of the last one, so that another thread can tell whether the device is still in it.
    """

    def __init__(self, backend: Any, backend_name: str, device: Device) -> None:
        self.backend, self.backend_name, self._device = backend, backend_name, device
        self.has_stream = not device.is_host and backend_name not in ("gloo", "mpi")
        self._in_a_call = False
        self._last_work: dist.Work | None = None
        self._last_joined: Event = None

    def launch(self, start: Callable[..., dist.Work], *tensors: Tensor) -> dist.Work:
        self._in_a_call = True  # which blocks while NCCL connects, or the device's queue is full
        try:
            self._last_work = work = start(self.backend, *tensors)
        finally:
            self._in_a_call = False
        return work

    def join(self, work: dist.Work, tensors: Sequence[Tensor] = ()) -> None:
        """Make the current stream wait. The caller has kept the `tensors` alive until now."""
        self._in_a_call = True
        try:
            work.wait()
            self._last_joined = self._device.mark()
        finally:
            self._in_a_call = False
        if work is self._last_work:  # which must go, since it holds its buffers
            self._last_work = None

    def is_busy(self) -> bool:
        """A work counts as completed once NCCL has noticed an error. Its kernel may still spin."""
        work, event = self._last_work, self._last_joined
        try:
            running = work is not None and not work.is_completed()
            return self._in_a_call or running or (event is not None and not event.query())
        except RuntimeError:  # the device has failed, which the rank's own thread will be told
            return False


_made: weakref.WeakKeyDictionary[ControlGroup, dict[tuple[Device, Role | None], Communicator]]
_made = weakref.WeakKeyDictionary()
_on_streams: weakref.WeakKeyDictionary[ControlGroup, list[Communicator]] = (
    weakref.WeakKeyDictionary()
)
"""By whole link, with those of its sub-links."""


def backend_name(control: ControlGroup, device: Device) -> str:
    """Return the back end that the script's group has for this device, or gloo if it has none."""
    pairs = (pair.split(":") for pair in dist.get_backend_config(control.group).split(","))
    return dict(pairs).get(device.type, "gloo")


def communicator_for(control: ControlGroup, device: Device, role: Role) -> Communicator:
    """The first call for a role connects, so make it on all ranks of the link."""
    name = backend_name(control, device)
    if name == "gloo":
        return Communicator(control.data, name, device)
    key = device, None if device.is_host or name == "mpi" else role
    made = _made.setdefault(control, {})
    if key not in made:
        backend = control.connect(role.value, partial(_new_backend, name, control, role))
        made[key] = communicator = Communicator(backend, name, device)
        if communicator.has_stream:
            _keep_track(control.whole, communicator)
            _greet(control, device, communicator, role)
    return made[key]


def _new_backend(name: str, control: ControlGroup, role: Role, store: dist.Store) -> Any:
    rank, ranks, timeout = control.rank, control.global_ranks, control.timeout
    label = f"zeroimpl-{role.value}-{ranks[0]}-{hash(tuple(ranks)) % 2**32:08x}"
    classes: Any = dist
    if name == "mpi":
        return classes.ProcessGroupMPI.create(ranks)
    if name == "ucc":
        return classes.ProcessGroupUCC(store, rank, len(ranks), timeout=timeout)
    if name == "nccl":  # without priority, its kernels would wait for room among the matmuls
        kind = classes.ProcessGroupNCCL
        options = kind.Options(is_high_priority_stream=True)
    elif name == "xccl":
        kind = classes.ProcessGroupXCCL
        options = kind.Options()
    else:
        return plugin_backend(name, label, store, rank, ranks, timeout)
    options.group_name, options.global_ranks_in_group = label, ranks  # for the flight recorder
    set_backend_timeout(options, timeout)
    return kind(store, rank, len(ranks), options)


def _greet(control: ControlGroup, device: Device, communicator: Communicator, role: Role) -> None:
    """Run each collective that training will, while memory is free and no prefetch is held up.

    NCCL connects at a communicator's first use, and again at that of each algorithm. That blocks
    the host until all ranks are there, and allocates.
    """
    full = device.zeros(control.size * 32, torch.float32)
    mine = device.zeros(32, torch.float32)
    greetings: list[tuple[Any, ...]] = [(backend_all_gather, full, mine)]
    if role is Role.REDUCTIONS:
        greetings = [(backend_reduce_scatter, mine, full), (backend_all_reduce, full)]
    for greeting in greetings:
        control.launch(communicator.join, control.launch(communicator.launch, *greeting))


def backend_all_reduce(backend: Any, tensor: Tensor) -> dist.Work:
    return backend.allreduce([tensor], dist.AllreduceOptions())


# See Note [Leaving NCCL]


def _keep_track(control: ControlGroup, communicator: Communicator) -> None:
    if control not in _on_streams:
        mine = _on_streams.setdefault(control, [])
        control.device_is_busy = lambda: any(each.is_busy() for each in mine)
        weakref.finalize(control, _leave, mine, weakref.ref(control), getpid())
    _on_streams[control].append(communicator)


def _leave(
    communicators: list[Communicator], reference: weakref.ref[ControlGroup], pid: int
) -> None:
    """Close a link's communicators, once it has been collected. At exit, close every link's."""
    if getpid() != pid:  # a forked child inherits finalizers
        return
    groups = []
    if reference() is not None:
        groups = list(_on_streams)
        communicators = [each for control in groups for each in _on_streams.pop(control)]
    failed = hasattr(sys, "last_value") or any(control.failure is not None for control in groups)
    deadline = time.monotonic() + (_DRAIN_SECONDS_AFTER_A_FAILURE if failed else _DRAIN_SECONDS)
    while any(each.is_busy() for each in communicators) and time.monotonic() < deadline:
        time.sleep(0.01)
    for control in groups:
        control.hang_up()
    if not _abort_together([each.backend for each in communicators if each.backend_name == "nccl"]):
        logger.error("NCCL has not let go of its communicators within %g s.", _ABORT_SECONDS)
        if groups:  # CUDA's own exit handlers would wait for the same kernels
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(_EXIT_SECONDS)


def _abort_together(backends: list[Any]) -> bool:
    """Say whether all aborts have ended in time."""
    threads = [threading.Thread(target=backend.abort, daemon=True) for backend in backends]
    for thread in threads:
        try:
            thread.start()
        except RuntimeError:  # Python 3.12.0 to 3.12.2 start no thread at exit
            thread.run()
    deadline = time.monotonic() + _ABORT_SECONDS
    for thread in filter(threading.Thread.is_alive, threads):
        thread.join(max(deadline - time.monotonic(), 0))
    if stuck := any(thread.is_alive() for thread in threads):
        never_destroy(backends)
    return not stuck
