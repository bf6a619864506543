"""The communication stream, on which a hierarchical collective runs beside the model.

Note [Communication streams]
    The second phase of a hierarchical collective can start only when the first has finished. It
    must not be put off until this rank asks for the result, because a peer may need that phase
    while this rank is blocked in a vote. So all phases form one job, which runs to its end without
    further help. Jobs run in the order of their launch, which the schedule makes the same on all
    ranks. On a GPU they run on a CUDA stream, and on a CPU rank on a thread.
"""

import atexit
import threading
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from functools import partial
from queue import SimpleQueue

import torch
from torch import Tensor

from zeroimpl.device.device import Device
from zeroimpl.distributed.collectives import Transfer
from zeroimpl.distributed.communicators import Role, backend_name
from zeroimpl.distributed.control_group import ControlGroup, PeerError

Job = Callable[[], None]


class CommStream:
    """Runs jobs on a side stream of the device, and owns the temporary buffers that they use.

    `HierarchicalCollectives` submits the jobs. There is one for gathers and one for reductions. See
    Note [Fork and join] for how a side stream is ordered with the compute stream.
    """

    thread = ""
    """The name of the thread that runs the jobs, if any. A thread needs its own connections."""

    def __init__(self, device: Device, role: Role) -> None:
        self.role, self._device, self._stream = role, device, device.new_stream()
        self._buffers: dict[str, Tensor] = {}

    @property
    def nbytes(self) -> int:
        return sum(map(len, list(self._buffers.values())))

    def run(self, job: Job, terms: Sequence[Tensor] = ()) -> Transfer:
        """Start a job after all earlier ones. Waiting for the result returns `terms`."""
        with self._device.fork(self._stream):
            job()
            return Transfer([partial(self._device.join, self._device.mark())], terms)

    def finish(self) -> None:
        """Wait until the Python code of every job has run. On a stream, `run` has done that."""

    def buffer(self, name: str, numel: int, dtype: torch.dtype) -> Tensor:
        """Return a temporary for the running job. Every use of `name` gets the same memory."""
        nbytes, memory = numel * dtype.itemsize, self._buffers.get(name)
        if memory is None or len(memory) < nbytes:
            memory = self._buffers[name] = self._device.empty(nbytes, torch.uint8)
        return memory[:nbytes].view(dtype)

    def clear(self) -> None:
        self._buffers.clear()


class _CommThread(CommStream):
    """The same interface for CPU ranks, which have no streams: a thread runs the jobs."""

    def __init__(self, control: ControlGroup, device: Device, role: Role) -> None:
        super().__init__(device, role)
        self._control, self.thread = weakref.proxy(control), role.value
        self._jobs: SimpleQueue[tuple[Job, Future[None]] | None] = SimpleQueue()
        self._last: Future[None] | None = None
        _WorkerThread(None, _run_jobs, f"zeroimpl-{role.value}", [self._jobs], daemon=True).start()
        weakref.finalize(self, self._jobs.put, None).atexit = False

    def run(self, job: Job, terms: Sequence[Tensor] = ()) -> Transfer:
        self._last = done = Future[None]()
        self._control.start(self._jobs.put, (partial(self._run_job, job), done))
        return Transfer([partial(self._wait, done)], terms)

    def finish(self) -> None:
        if self._last is not None:
            self._wait(self._last)

    def _run_job(self, job: Job) -> None:
        try:
            job()
        except PeerError:
            raise
        except BaseException as error:  # the peers would wait forever for its remaining phases
            self._control.fail(error)
            raise

    def _wait(self, done: Future[None]) -> None:
        """Wait for a job, and raise its error if it failed.

        No timeout is needed here, since each phase has the control group's. Only a `PeerError` is
        raised inside `launch`, where the watchdog diagnoses it. Other errors are raised as they
        are.
        """
        if isinstance(threading.current_thread(), _WorkerThread):
            # The garbage collector has run a finalizer in the middle of a job. Waiting here for a
            # later job would deadlock, so wait for it at exit instead.
            atexit.register(done.exception)
            return

        def finish() -> None:
            if isinstance(error := done.exception(), PeerError):
                raise error

        if not done.done() or isinstance(done.exception(), PeerError):
            self._control.launch(finish)
        done.result()


class _WorkerThread(threading.Thread):
    """The thread of a `_CommThread`. It has a class of its own so that `_wait` can recognize it."""


def _run_jobs(jobs: SimpleQueue[tuple[Job, Future[None]] | None]) -> None:
    while (item := jobs.get()) is not None:
        job, done = item
        try:
            job()
        except BaseException as error:
            done.set_exception(error)
        del item, job  # the job's references would make its buffers look as if they were in use
        if not done.done():
            done.set_result(None)


_streams = weakref.WeakKeyDictionary[ControlGroup, dict[tuple[Device, Role], CommStream]]()


def comm_stream_for(control: ControlGroup, device: Device, role: Role) -> CommStream:
    """Return the stream for a role. All engines on these ranks share it, like their schedule."""
    streams = _streams.setdefault(control, {})
    if (device, role) not in streams:
        threaded = device.is_host and backend_name(control, device) != "mpi"  # see Note [MPI]
        stream = _CommThread(control, device, role) if threaded else CommStream(device, role)
        streams[device, role] = stream
    return streams[device, role]
