"""A set of ranks, and the connections that zeroimpl keeps among them.

They are gloo connections of their own, so that nothing here can pair up with a collective of the
user's. Every wait for a peer, on these or on any other back end, goes through `Link.wait` or
`Link.launch`, where the watchdog sees it.
"""

import copy
import ctypes
import os
import pickle
import socket
import threading
import time
import weakref
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from functools import cached_property
from typing import Any

import torch
import torch.distributed as dist

from zeroimpl.comm.status import State, Status
from zeroimpl.comm.watchdog import Watchdog
from zeroimpl.observe.timeline import Timeline
from zeroimpl.torch_private import group_store, hidden_from_profiler, is_profiling

_FRAME = 256  # bytes per rank in one round of `exchange`; longer messages take a second round
_HEADER = 8
_MOST_DIRECT = 8  # up to this many ranks, a message to each peer beats gloo's all-gather


class PeerError(RuntimeError):
    """A peer has died, or has not come within the timeout. The ranks cannot go on."""


class Link:
    def __init__(self, group: dist.ProcessGroup, timeout: float) -> None:
        self.group = group
        self.rank, self.size = group.rank(), group.size()
        self.global_ranks: list[int] = dist.get_process_group_ranks(group)
        self.timeout = timedelta(seconds=timeout)
        self.failure: PeerError | None = None
        self.describe: Callable[[], str] = lambda: "starting up"
        """Says what this rank waits for. Another thread calls it, when a wait grows long."""
        self.timeline = Timeline()
        self._watchdog: Watchdog | None = None
        self._store = dist.PrefixStore("zeroimpl", group_store(group))
        self._backends: list[Any] = []
        self._sublinks: dict[tuple[tuple[int, ...], str], Link] = {}
        self.is_fake = dist.get_backend(group) == "fake"
        """In torch's fake group this rank is alone, and takes all others to be like itself."""
        if self.size > 1 and not self.is_fake:
            self._watchdog = self._watch(self._store)
            self._control, self.data = self._gloo(), self._gloo()
        # Containers may share a host's name, but a launcher numbers its nodes.
        node = socket.gethostname(), os.environ.get("GROUP_RANK")
        self.nodes: list[Hashable] = self.exchange(node)

    @cached_property
    def peers(self) -> list[int]:
        return [(self.rank + distance) % self.size for distance in range(1, self.size)]

    @cached_property
    def data(self) -> Any:
        """The gloo connections for tensors. A single rank seldom needs them."""
        return self._gloo()

    def connect(self, backend: Callable[[dist.Store], Any]) -> Any:
        """Make more connections, with all ranks, from a part of the store of their own."""
        # Earlier connections of these ranks have left their addresses in the store.
        number = self.launch(self._store.add, f"connections of {self.rank}", 1)
        self._backends.append(self.launch(backend, dist.PrefixStore(str(number), self._store)))
        return self._backends[-1]

    def among(self, ranks: tuple[int, ...], thread: str = "") -> "Link":
        """Return a link for the tensors of some ranks, or of another thread. Call it on those."""
        if not thread and ranks == tuple(range(self.size)):
            return self
        if (ranks, thread) not in self._sublinks:
            self._sublinks[ranks, thread] = _SubLink(self, ranks, thread)
        return self._sublinks[ranks, thread]

    def for_another_thread(self) -> "Link":
        """Return a link whose `exchange` cannot pair up with this one's. Call it on all ranks.

        The watchdog follows one wait at a time, so a failure there is gloo's own error.
        """
        twin = copy.copy(self)
        if self._watchdog is not None:
            twin._watchdog, twin._control = None, self._gloo()
        return twin

    def set_timeout(self, seconds: float) -> None:
        self.timeout = timedelta(seconds=seconds)
        if self._watchdog is not None:
            self._watchdog.timeout = seconds
        for backend in self._backends:
            backend.set_timeout(self.timeout)
        for sublink in self._sublinks.values():
            sublink.timeout = self.timeout

    def exchange(self, message: Any) -> list[Any]:
        """Send a small Python object to all ranks, and return every rank's."""
        if self.size == 1 or self.is_fake:
            return [message] * self.size
        body = pickle.dumps(message)
        framed = len(body).to_bytes(_HEADER, "little") + body
        frames = self._all_gather(framed, _FRAME)
        longest = _HEADER + max(int.from_bytes(frame[:_HEADER], "little") for frame in frames)
        if longest > _FRAME:
            frames = self._all_gather(framed, longest)
        decoded = {frame: pickle.loads(frame[_HEADER:]) for frame in set(frames)}
        return [decoded[frame] for frame in frames]

    def collect(self, message: Any) -> list[Any]:
        """Send a large Python object to the first rank, which alone gets every rank's back."""
        if self.size == 1 or self.is_fake:
            return [message]
        body = bytearray(pickle.dumps(message))
        lengths, messages = self.exchange(len(body)), [message]
        for peer in self.peers if self.rank == 0 else [0]:
            move = self._control.send if self.rank else self._control.recv
            body = body if self.rank else bytearray(lengths[peer])
            self.wait(self.start(move, [torch.frombuffer(body, dtype=torch.uint8)], peer, 0))
            if self.rank == 0:
                messages.append(pickle.loads(body))
        return messages

    def launch(self, operation: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Call a back end under watch. Even a start can fail, on a connection that has closed."""
        if self.failure is not None:
            raise self.failure
        watchdog = self._watchdog
        if watchdog is None:
            return operation(*args, **kwargs)
        watchdog.wait = wait = time.monotonic(), threading.get_ident()
        try:
            return operation(*args, **kwargs)
        except RuntimeError as error:
            _never_destroy((self, operation))
            self.failure = PeerError(watchdog.give_up(wait))
            raise self.failure from error
        finally:
            watchdog.wait = None

    def start(self, operation: Callable[..., Any], *args: Any) -> Any:
        """Launch a transfer of gloo's.

        torch's profiler writes a transfer's end into its record, even after it has stopped and
        freed that. Transfers outlive passes and steps, so it sees only the timeline's ranges.
        """
        if not is_profiling():
            return self.launch(operation, *args)
        with hidden_from_profiler():
            return self.launch(operation, *args)

    def wait(self, work: dist.Work) -> None:
        """Make the host wait for a transfer."""
        self.launch(work.wait, self.timeout)

    def join(self, work: dist.Work) -> None:
        """Make only the current stream wait for one of NCCL's, as it does without a timeout."""
        self.launch(work.wait)

    def _watch(self, store: dist.Store) -> Watchdog:
        """Start a watchdog that ends with this link, and does not keep it alive."""
        reference = weakref.ref(self)

        def describe() -> str:
            link = reference()
            return "closing" if link is None else link.describe()

        rank, seconds = self.global_ranks[self.rank], self.timeout.total_seconds()
        watchdog = Watchdog(store, rank, self.global_ranks, seconds, describe)
        farewell = Status(State.EXITED, "left the process group")
        weakref.finalize(self, watchdog.close, farewell).atexit = False
        return watchdog

    def _gloo(self) -> Any:
        gloo: Any = dist.ProcessGroupGloo
        with threads_that_do_not_preempt():
            return self.connect(lambda store: gloo(store, self.rank, self.size, self.timeout))

    def _all_gather(self, message: bytes, length: int) -> list[bytes]:
        mine = bytearray(message[:length].ljust(length, b"\0"))
        everyone = bytearray(length * self.size)
        rows = torch.frombuffer(everyone, dtype=torch.uint8).split(length)
        source = torch.frombuffer(mine, dtype=torch.uint8)
        if self.size > _MOST_DIRECT:
            works = [self.start(self._control.allgather, [list(rows)], [source])]
        else:
            rows[self.rank].copy_(source)
            works = [self.start(self._control.recv, [rows[peer]], peer, 0) for peer in self.peers]
            works += [self.start(self._control.send, [source], peer, 0) for peer in self.peers]
        for work in works:
            self.wait(work)
        return [bytes(everyone[i : i + length]) for i in range(0, len(everyone), length)]


class _SubLink(Link):
    """It has no votes and no watchdog. Its waits are watched as those of the whole link."""

    def __init__(self, whole: Link, ranks: tuple[int, ...], thread: str) -> None:
        self.group, self.timeout = whole.group, whole.timeout
        self.rank, self.size = ranks.index(whole.rank), len(ranks)
        self.failure, self._whole, self._backends = None, whole, whole._backends
        self._store = dist.PrefixStore(f"{thread} of {hash(ranks)}", whole._store)
        self._watched = True
        self.data = self._gloo()
        self._watched = not thread

    def launch(self, operation: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """The watchdog follows one thread, and gets this one's error when that waits for it."""
        if self._watched:
            return self._whole.launch(operation, *args, **kwargs)
        if (failure := self.failure or self._whole.failure) is not None:
            raise PeerError(*failure.args)
        try:
            return operation(*args, **kwargs)
        except RuntimeError as error:
            _never_destroy((self, operation))
            self.failure = PeerError(*error.args)
            raise self.failure from None


def _never_destroy(connections: object) -> None:
    """Keep an object alive through the interpreter's shutdown.

    gloo's destructor joins its workers. One that is stuck on a stopped peer would hold up the exit
    for the process group's own timeout, which is half an hour by default.
    """
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(connections))


@contextmanager
def threads_that_do_not_preempt() -> Iterator[None]:
    """Start threads under Linux's batch policy, which they inherit from this one.

    gloo's socket thread spins on a lock that the sender holds. If waking it preempts the sender,
    it spins for a whole scheduler tick, and a small message takes milliseconds.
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
