"""A lane: where a collective of several hops runs, beside the model.

Note [Lanes]
    A second hop can start only when the first has ended. It must not wait for this rank to ask for
    the result, since a peer may need the hop while this rank is in a vote. So the hops are one job,
    which runs to its end by itself. A lane runs its jobs in the order of their launch, which the
    schedule makes the same on all ranks. On a GPU it is a stream, and on a CPU a thread.
"""

import atexit
import logging
import threading
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from functools import partial
from queue import SimpleQueue

import torch
from torch import Tensor

from zeroimpl.comm.collectives import Transfer
from zeroimpl.comm.link import Link, PeerError
from zeroimpl.device.device import Device

logger = logging.getLogger("zeroimpl")

Job = Callable[[], None]


class Lane:
    """A stream. See Note [Fork and join]."""

    thread = ""
    """Names the connections that its jobs must use."""

    def __init__(self, device: Device) -> None:
        self._device, self._stream = device, device.new_stream()
        self._buffers: dict[str, Tensor] = {}

    @property
    def nbytes(self) -> int:
        return sum(map(len, list(self._buffers.values())))

    def run(self, job: Job, terms: Sequence[Tensor] = ()) -> Transfer:
        with self._device.fork(self._stream):
            job()
            return Transfer([partial(self._device.join, self._device.mark())], terms)

    def buffer(self, name: str, numel: int, dtype: torch.dtype) -> Tensor:
        """Lend the running job some memory. The next job gets the same."""
        nbytes, memory = numel * dtype.itemsize, self._buffers.get(name)
        if memory is None or len(memory) < nbytes:
            memory = self._buffers[name] = self._device.empty(nbytes, torch.uint8)
        return memory[:nbytes].view(dtype)

    def clear(self) -> None:
        self._buffers.clear()


class _ThreadLane(Lane):
    def __init__(self, link: Link, device: Device, name: str) -> None:
        super().__init__(device)
        self._link, self.thread = weakref.proxy(link), name
        self._jobs: SimpleQueue[tuple[Job, Future[None]] | None] = SimpleQueue()
        _Worker(None, _serve, f"zeroimpl-{name}", [self._jobs], daemon=True).start()
        weakref.finalize(self, self._jobs.put, None).atexit = False

    def run(self, job: Job, terms: Sequence[Tensor] = ()) -> Transfer:
        self._jobs.put((job, done := Future[None]()))
        return Transfer([partial(self._wait, done)], terms)

    def _wait(self, done: Future[None]) -> None:
        """Each hop has the link's timeout. The watchdog is to explain only the network's errors."""
        if isinstance(threading.current_thread(), _Worker):
            atexit.register(done.exception)  # The collector has run a finalizer inside some job.
            return

        def finish() -> None:
            if isinstance(error := done.exception(), PeerError):
                raise error

        self._link.launch(finish)
        done.result()


class _Worker(threading.Thread):
    pass


def _serve(jobs: SimpleQueue[tuple[Job, Future[None]] | None]) -> None:
    while (item := jobs.get()) is not None:
        job, done = item
        try:
            job()
        except Exception as error:
            if not isinstance(error, PeerError):  # this rank may now block before it asks
                logger.exception("A collective has failed, and its peers will wait in vain.")
            done.set_exception(error)
        del item, job  # or the buffers would seem to be in use
        if not done.done():
            done.set_result(None)


_lanes: weakref.WeakKeyDictionary[Link, dict[tuple[Device, str], Lane]]
_lanes = weakref.WeakKeyDictionary()


def lane_for(link: Link, device: Device, name: str) -> Lane:
    """All engines on these ranks share it, as they share their schedule."""
    lanes = _lanes.setdefault(link, {})
    if (device, name) not in lanes:
        lanes[device, name] = _ThreadLane(link, device, name) if device.is_host else Lane(device)
    return lanes[device, name]
