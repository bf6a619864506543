"""A set of ranks, and the connections that zeroimpl keeps among them.

Small messages, such as votes, travel on a tree of sockets. Tensors travel on gloo connections or
on another back end's communicators, each made when it is first needed. None of these is the
script's, so nothing here can pair up with one of its collectives. Every wait for a peer goes
through `ControlGroup.launch`, where the watchdog sees it.
"""

import copy
import ctypes
import os
import pickle
import re
import socket
import threading
import time
import weakref
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from functools import cached_property, partial
from itertools import chain
from typing import Any, TypeVar

import torch.distributed as dist

from zeroimpl.cluster import LOOPBACK
from zeroimpl.distributed import network
from zeroimpl.distributed.hangs import status
from zeroimpl.distributed.hangs.status import RankState, Status
from zeroimpl.distributed.hangs.watchdog import Watchdog
from zeroimpl.distributed.rendezvous import meeting_host, store_of
from zeroimpl.distributed.tally import by_rank, take_tally
from zeroimpl.distributed.tree import Combine, Tree, TreeError, UnreachableError
from zeroimpl.metrics.timeline import Timeline
from zeroimpl.torch_private import gloo_options, hidden_from_profiler, is_profiling

T = TypeVar("T")

_MOST_IN_A_MESH = 16  # above this many ranks, gloo connects two when they first talk
_FOR_EVER = timedelta(days=36_500)  # back ends count nanoseconds in 64 bits
_OWN_FAULT = re.compile(
    "out of memory|Cannot allocate memory|Too many open files|CUDA error"
    "|nccl(UnhandledCudaError|InvalidUsage|InvalidArgument|InternalError)"
)
"""What a back end says when the cause lies with this rank, and not with a peer."""
_SHARED_GPU = re.compile("Duplicate GPU|using the same GPU")


class PeerError(RuntimeError):
    """A peer has died, or has not come within the timeout. The ranks cannot go on."""


class ControlGroup:
    """It works until a wait fails. From then on, and in a forked child, it raises its `failure`."""

    def __init__(self, group: dist.ProcessGroup, timeout: float) -> None:
        self.group = group
        self.rank, self.size = group.rank(), group.size()
        self.global_ranks: list[int] = dist.get_process_group_ranks(group)
        self.timeout = _duration(timeout)
        self.failure: BaseException | None = None
        self.in_forked_child = False
        self.describe: Callable[[], str] = lambda: "starting up"
        """Says what this rank waits for. Another thread calls it, when a wait grows long."""
        self.device_is_busy: Callable[[], bool] = lambda: False
        """Says whether the device is in a collective. The watchdog asks once a peer has gone."""
        self.timeline = Timeline()
        self.is_fake = dist.get_backend(group) == "fake"
        """In torch's fake group this rank is alone, and takes all others to be like itself."""
        self._store = dist.PrefixStore("zeroimpl", store_of(group))
        self._watchdog: Watchdog | None = None
        self._tree: Tree | None = None
        self._backends: list[Any] = []
        self._subgroups: dict[tuple[tuple[int, ...], str], ControlGroup] = {}
        _groups.add(self)
        if self.size > 1 and not self.is_fake:
            self._watchdog = self._watch(self._store)
            self._connect_tree()
        # Containers may share a host's name, but a launcher numbers its nodes.
        node = socket.gethostname(), os.environ.get("GROUP_RANK")
        self.nodes: list[Hashable] = self.exchange(node)
        self._on_one_host = len(take_tally(network.host_identity(), self.all_reduce)) == 1

    @property
    def whole(self) -> "ControlGroup":
        """The link that has the votes and the watchdog of these ranks."""
        return self

    @cached_property
    def peers(self) -> list[int]:
        return [(self.rank + distance) % self.size for distance in range(1, self.size)]

    @cached_property
    def data(self) -> Any:
        """The gloo connections for tensors. The first use connects, so it needs all ranks."""
        with threads_that_do_not_preempt():
            return self.connect("gloo", self._new_gloo)

    def connect(self, name: str, create: Callable[[dist.Store], Any]) -> Any:
        """Make a back end's connections, with all ranks."""
        backend = self.launch(create, self._fresh_store(name))
        if type(backend).__name__ != "ProcessGroupMPI":  # which has no timeout to keep up to date
            self._backends.append(backend)
        return backend

    def among(self, ranks: tuple[int, ...], thread: str = "") -> "ControlGroup":
        """Return a link for the tensors of some ranks, or of another thread. Call it on those."""
        if not thread and ranks == tuple(range(self.size)):
            return self
        if (ranks, thread) not in self._subgroups:
            self._subgroups[ranks, thread] = _SubGroup(self, ranks, thread)
        return self._subgroups[ranks, thread]

    def for_another_thread(self) -> "ControlGroup":
        """Return a link whose messages cannot pair up with this one's. Call it on all ranks.

        The watchdog follows one wait at a time, so a failure there comes without a report.
        """
        twin = copy.copy(self)
        if self._tree is not None:
            twin._connect_tree()
            twin._watchdog = None
            _groups.add(twin)
        return twin

    def set_timeout(self, seconds: float) -> None:
        self.timeout = _duration(seconds)
        if self._watchdog is not None:
            self._watchdog.timeout = seconds
        for backend in self._backends:
            with suppress(AttributeError, RuntimeError):  # a plugin need not have one
                backend.set_timeout(self.timeout)
        for subgroup in self._subgroups.values():
            subgroup.timeout = self.timeout

    # Python objects. Each call needs all ranks, and takes one round of the tree.

    def all_reduce(self, value: T, combine: Combine[T]) -> T:
        """Return all ranks' values, combined into one that is the same on all to the last bit."""
        if self._tree is None:
            return combine([value] * self.size)
        return self.launch(self._tree.reduce, value, combine, self.timeout.total_seconds())

    def exchange(self, message: Any) -> list[Any]:
        """Send a small object to all ranks, and return every rank's."""
        return by_rank(take_tally(message, self.all_reduce))

    def broadcast(self, message: T, source: int) -> T:
        if self._tree is None:
            return message
        return self.all_reduce([message] if self.rank == source else [], _concatenated)[0]

    def collect(self, message: Any) -> list[Any]:
        """Send a large object to the first rank, which alone gets every rank's back."""
        if self._tree is None:
            return [message]
        mine, seconds = [pickle.dumps(message)], self.timeout.total_seconds()
        everyone = self.launch(self._tree.reduce, mine, _concatenated, seconds, to_all=False)
        return list(map(pickle.loads, everyone)) if self.rank == 0 else [message]

    # Calls into a back end

    def launch(self, operation: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Call a back end under watch. Even a start can fail, on a connection that has closed."""
        if self.failure is not None:
            raise self.failure
        watchdog, wait = self._watchdog, (time.monotonic(), threading.get_ident())
        if watchdog is not None:
            watchdog.wait = wait
        try:
            return operation(*args, **kwargs)
        except (RuntimeError, OSError) as error:
            in_a_round = isinstance(getattr(operation, "__self__", None), Tree)
            if self.size == 1 or (in_a_round and not isinstance(error, TreeError)):
                raise  # no peer is to blame; in a round, it comes from a signal handler
            never_destroy((self, operation))
            self._explain(error, wait)
            assert self.failure is not None
            raise self.failure from (None if self.failure is error else error)
        finally:
            if watchdog is not None:
                watchdog.wait = None

    def start(self, operation: Callable[..., Any], *args: Any) -> Any:
        """Launch a transfer that a thread of the back end runs.

        torch's profiler writes a transfer's end into its record, even after it has stopped and
        freed that. Transfers outlive passes and steps, so it sees only the timeline's ranges.
        """
        if not is_profiling():
            return self.launch(operation, *args)
        with hidden_from_profiler():
            return self.launch(operation, *args)

    def wait(self, work: dist.Work) -> None:
        """Make the host wait for a transfer."""
        if not (self.in_forked_child and _had_ended(work)):
            self.launch(work.wait, self.timeout)

    # Failing

    def fail(self, error: BaseException) -> None:
        """Tell the peers that this rank cannot go on. Any thread may call it."""
        self.failure = self.failure or error
        if self._watchdog is not None:
            self._watchdog.announce(status.of_raising(error))
        self.hang_up()

    def hang_up(self) -> None:
        """End the votes of all ranks: see Note [Hanging up]."""
        if self._tree is not None:
            self._tree.hang_up()

    def _explain(self, error: Exception, wait: tuple[float, int]) -> None:
        """Make a back end's error into the link's failure."""
        text = str(error).strip()
        if _SHARED_GPU.search(text):
            error = RuntimeError(
                f"Rank {self.global_ranks[self.rank]} shares its GPU with another rank, which NCCL "
                "refuses. Start at most one rank for each GPU of a host, and check that LOCAL_RANK "
                "and CUDA_VISIBLE_DEVICES give each its own. To share one in a test, use gloo, or "
                "call zeroimpl.testing.share_gpus()."
            )
        if self.failure is not None or _SHARED_GPU.search(text) or _OWN_FAULT.search(text):
            self.fail(error)
            return
        self.hang_up()
        if self._watchdog is None:
            self.failure = PeerError(text)
        else:
            cause = f"\n{text}" if isinstance(error, UnreachableError) or "NCCL" in text else ""
            self.failure = PeerError(self._watchdog.give_up(wait) + cause)

    def _after_fork_in_child(self) -> None:
        """The back ends' threads have stayed behind, and the sockets are the parent's."""
        if self._tree is not None:
            self._tree.close()  # or this process would keep its parent's death from showing
        if self.whole._tree is not None or self._backends:
            self.failure, self.in_forked_child = forked_child_error(), True

    # Connecting

    def _watch(self, store: dist.Store) -> Watchdog:
        """Start a watchdog that ends with this link, and does not keep it alive."""
        reference = weakref.ref(self)

        def describe() -> str:
            control = reference()
            return "closing" if control is None else control.describe()

        def is_stranded() -> bool:
            control = reference()
            if control is None or control._tree is None:
                return False
            return control._tree.pass_on_hang_up() and control.device_is_busy()

        def hang_up() -> None:
            if (control := reference()) is not None:
                control.hang_up()

        rank, seconds = self.global_ranks[self.rank], self.timeout.total_seconds()
        watchdog = Watchdog(store, rank, self.global_ranks, seconds, describe, is_stranded, hang_up)
        farewell = Status(RankState.EXITED, "left the process group")
        weakref.finalize(self, watchdog.close, farewell).atexit = False
        return watchdog

    def _fresh_store(self, name: str) -> dist.Store:
        """Return a part of the store in which no earlier connections have left their addresses."""
        number = self.launch(self._store.add, f"{name} of {self.rank}", 1)
        return dist.PrefixStore(f"{name} {number}", self._store)

    def _connect_tree(self) -> None:
        store, seconds = self._fresh_store("tree"), self.timeout.total_seconds()
        self._tree = tree = self.launch(Tree, store, self.rank, self.size, seconds)
        weakref.finalize(self, tree.close).atexit = False

    def _new_gloo(self, store: dist.Store) -> Any:
        gloo: Any = dist.ProcessGroupGloo
        create = partial(gloo.create_device, lazy_init=self.size > _MOST_IN_A_MESH)
        if names := os.environ.get("GLOO_SOCKET_IFNAME"):
            devices = [create(interface=name) for name in names.split(",")]
        elif self.whole._on_one_host:
            devices = [create(hostname=LOOPBACK)]
        else:
            devices = [create(hostname=network.own_address(meeting_host(store)))]
        return gloo(store, self.rank, self.size, gloo_options(devices, self.timeout))


class _SubGroup(ControlGroup):
    """It has no votes and no watchdog. Its waits are watched as those of the whole link."""

    def __init__(self, whole: ControlGroup, ranks: tuple[int, ...], thread: str) -> None:
        self.group, self.timeout = whole.group, whole.timeout
        self.rank, self.size = ranks.index(whole.rank), len(ranks)
        self.global_ranks = [whole.global_ranks[rank] for rank in ranks]
        self.failure, self.in_forked_child, self._tree = None, False, None
        self._whole, self._backends, self._watched = whole, whole._backends, not thread
        self._store = dist.PrefixStore(f"{thread} of {hash(ranks)}", whole._store)
        _groups.add(self)

    @property
    def whole(self) -> ControlGroup:
        return self._whole

    def connect(self, name: str, create: Callable[[dist.Store], Any]) -> Any:
        """The rank's own thread connects, also for another."""
        watched, self._watched = self._watched, True
        try:
            return super().connect(name, create)
        finally:
            self._watched = watched

    def launch(self, operation: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """The watchdog follows one thread, and gets this one's error when that waits for it."""
        if self._watched:
            return self._whole.launch(operation, *args, **kwargs)
        if (failure := self.failure or self._whole.failure) is not None:
            raise PeerError(*failure.args)
        try:
            return operation(*args, **kwargs)
        except RuntimeError as error:
            never_destroy((self, operation))
            self.failure = PeerError(*error.args)
            raise self.failure from None


_groups: weakref.WeakSet[ControlGroup] = weakref.WeakSet()


def _after_fork_in_child() -> None:
    for control in list(_groups):
        control._after_fork_in_child()


os.register_at_fork(after_in_child=_after_fork_in_child)


def forked_child_error() -> OSError:
    return OSError(
        "A forked process needs weights that had not come from the other ranks when it was made. "
        "Read them before the fork, as with engine.full_state_dict()."
    )


def _had_ended(work: dist.Work) -> bool:
    """In a forked child, say whether a transfer was complete at the fork.

    gloo tells that of a message only by waiting, and a timeout would close the parent's sockets.
    So a thread waits, which either returns at once or never.
    """
    if not work.is_completed():
        waiter = threading.Thread(target=work.wait, args=[_FOR_EVER], daemon=True)
        waiter.start()
        waiter.join(1)
    return work.is_completed()


def _duration(seconds: float) -> timedelta:
    return timedelta(seconds=min(seconds, _FOR_EVER.total_seconds()))


def _concatenated(parts: Any) -> list[Any]:
    return list(chain.from_iterable(parts))


def never_destroy(connections: object) -> None:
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
