"""A lane: where a collective of several hops runs, beside the model.

Note [Lanes]
    A second hop can start only when the first has ended. It must not wait for this rank to ask for
    the result, since a peer may need the hop while this rank is in a vote. So the hops are one job,
    which runs to its end by itself. A lane runs its jobs in the order of their launch, which the
    schedule makes the same on all ranks. On a GPU it is a stream, and on a CPU a thread.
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
    """A stream. See Note [Fork and join]."""

    thread = ""
    """Names the connections that its jobs must use."""

    def __init__(self, device: Device, role: Role) -> None:
        self.role, self._device, self._stream = role, device, device.new_stream()
        self._buffers: dict[str, Tensor] = {}

    @property
    def nbytes(self) -> int:
        return sum(map(len, list(self._buffers.values())))

    def run(self, job: Job, terms: Sequence[Tensor] = ()) -> Transfer:
        with self._device.fork(self._stream):
            job()
            return Transfer([partial(self._device.join, self._device.mark())], terms)

    def finish(self) -> None:
        """Wait until the Python of every job has run. On a stream, it has when `run` returns."""

    def buffer(self, name: str, numel: int, dtype: torch.dtype) -> Tensor:
        """Lend the running job some memory. The next job gets the same."""
        nbytes, memory = numel * dtype.itemsize, self._buffers.get(name)
        if memory is None or len(memory) < nbytes:
            memory = self._buffers[name] = self._device.empty(nbytes, torch.uint8)
        return memory[:nbytes].view(dtype)

    def clear(self) -> None:
        self._buffers.clear()


class _CommThread(CommStream):
    def __init__(self, control: ControlGroup, device: Device, role: Role) -> None:
        super().__init__(device, role)
        self._control, self.thread = weakref.proxy(control), role.value
        self._jobs: SimpleQueue[tuple[Job, Future[None]] | None] = SimpleQueue()
        self._last: Future[None] | None = None
        _CommWorker(None, _serve, f"zeroimpl-{self.thread}", [self._jobs], daemon=True).start()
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
        except BaseException as error:  # the rest of its hops will never come
            self._control.fail(error)
            raise

    def _wait(self, done: Future[None]) -> None:
        """Each hop has the link's timeout. The watchdog is to explain only the network's errors."""
        if isinstance(threading.current_thread(), _CommWorker):
            atexit.register(done.exception)  # The collector has run a finalizer inside some job.
            return

        def finish() -> None:
            if isinstance(error := done.exception(), PeerError):
                raise error

        if not done.done() or isinstance(done.exception(), PeerError):
            self._control.launch(finish)
        done.result()


class _CommWorker(threading.Thread):
    pass


def _serve(jobs: SimpleQueue[tuple[Job, Future[None]] | None]) -> None:
    while (item := jobs.get()) is not None:
        job, done = item
        try:
            job()
        except BaseException as error:
            done.set_exception(error)
        del item, job  # or the buffers would seem to be in use
        if not done.done():
            done.set_result(None)


_lanes: weakref.WeakKeyDictionary[ControlGroup, dict[tuple[Device, Role], CommStream]]
_lanes = weakref.WeakKeyDictionary()


def comm_stream_for(control: ControlGroup, device: Device, role: Role) -> CommStream:
    """All engines on these ranks share it, as they share their schedule."""
    lanes = _lanes.setdefault(control, {})
    if (device, role) not in lanes:
        threaded = device.is_host and backend_name(control, device) != "mpi"  # see Note [MPI]
        lanes[device, role] = (
            _CommThread(control, device, role) if threaded else CommStream(device, role)
        )
    return lanes[device, role]
