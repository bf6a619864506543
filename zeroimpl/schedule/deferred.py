"""Gathers that all ranks have decided on, but that cannot start until a worker has finished.

Note [Deferred gathers]
    A persistent unit is gathered once after each step. If its update runs behind the next forward,
    the step cannot launch that gather, so it queues it here, in the same order on all ranks. The
    queue is launched in rounds. In each, a rank waits for the update of the first unit, and the
    ranks vote on how many they all have finished. The vote also tells of failures, so no rank
    computes with a unit that another has failed to update. Three things start a round:

    - The use of a unit whose gather, or that of the next unit, is still in the queue.
    - Any other vote. Every other collective follows one, so the order of all stays the same.
    - `GRACE_SECONDS` passing after the update has ended. This rank may be blocked in a collective
      of the script's, while a peer evaluates or saves alone, and so the worker serves that peer.

    The worker does not launch them at once, because the order between its collectives and the
    script's would then differ from rank to rank, which NCCL does not guarantee to survive.
"""

import os
import threading
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import count, takewhile
from typing import Protocol

from torch import Tensor

from zeroimpl.distributed.collectives import Transfer
from zeroimpl.distributed.control_group import FORKED_CHILD

GRACE_SECONDS = 0.5


class Prerequisite(Protocol):
    """The update of a unit. Any thread may call these."""

    def is_over(self) -> bool: ...

    def wait_on_host(self) -> None: ...


class DeferredGather(Transfer):
    """The transfer of a gather in the queue. Waiting for it launches it first."""

    def __init__(
        self,
        queue: "DeferredGathers",
        update: Prerequisite,
        launch: Callable[[], Transfer],
        prefetches: bool,
    ) -> None:
        self.queued: tuple[Prerequisite, Callable[[], Transfer]] | None = update, launch
        self.number, self.launched = next(queue.numbers), Transfer()
        self._queue, self._prefetches = queue, prefetches

    def wait(self) -> Sequence[Tensor]:
        self._queue.launch_through(self, and_the_next=self._prefetches)
        return self.launched.wait()


class DeferredGathers:
    """The queue of Note [Deferred gathers], for all engines on one set of ranks.

    `PassManager` owns it. The step calls `add`, and the worker `launch_if_abandoned`.

    Args:
        vote: takes how many updates this rank has finished, and returns the least over all ranks.
        has_peers: without any, there is no order to keep, and the worker need not hold back.
    """

    def __init__(self, vote: Callable[[int], int], has_peers: bool) -> None:
        self._has_peers, self._is_voting = has_peers, False
        self._vote, self._pid, self.numbers = vote, os.getpid(), count()
        self._queue: deque[DeferredGather] = deque()
        self._lock, self._is_empty = threading.RLock(), threading.Event()
        self._is_empty.set()
        _queues.add(self)

    def add(
        self, update: Prerequisite, launch: Callable[[], Transfer], prefetches: bool
    ) -> Transfer:
        """Queue a gather. With `prefetches`, a wait for it also launches the next one."""
        with self._lock:
            self._queue.append(gather := DeferredGather(self, update, launch, prefetches))
            self._is_empty.clear()
        return gather

    def launch_through(self, gather: DeferredGather, and_the_next: bool) -> None:
        if self._is_empty.is_set():
            return
        if os.getpid() != self._pid:
            raise OSError(FORKED_CHILD)
        with self._lock:
            while self._queue and self._queue[0].number <= gather.number + and_the_next:
                self._launch_round()

    def launch_all(self) -> None:
        if not self._is_empty.is_set() and os.getpid() == self._pid:
            with self._lock:
                while self._queue and not self._is_voting:  # a round's own vote leads here too
                    self._launch_round()

    def launch_if_abandoned(self) -> None:
        """Launch a queue whose updates are over, once it has not moved for `GRACE_SECONDS`."""
        if not (length := len(self._queue)) or not self._updates_are_over():
            return  # the worker has more to do, and comes here again
        while not self._is_empty.wait(GRACE_SECONDS * self._has_peers):
            length, before = len(self._queue), length
            if length == before:
                # The control group keeps any error for the training thread.
                with self._lock, suppress(Exception):
                    if self._updates_are_over():  # or these are the gathers of a later step
                        self.launch_all()
                return

    def _updates_are_over(self) -> bool:
        return all((each := g.queued) is None or each[0].is_over() for g in self._queue.copy())

    def _launch_round(self) -> None:
        updates = [gather.queued[0] for gather in self._queue if gather.queued]
        updates[0].wait_on_host()
        over = [updates[0], *takewhile(lambda update: update.is_over(), updates[1:])]
        for update in over[1:]:
            update.wait_on_host()  # which reports a failed write
        try:
            self._is_voting = True
            agreed = self._vote(len(over))
        finally:
            self._is_voting = False
        for _ in range(agreed):
            gather = self._queue.popleft()
            assert gather.queued is not None
            gather.launched, gather.queued = gather.queued[1](), None
        if not self._queue:
            self._is_empty.set()


_queues = weakref.WeakSet[DeferredGathers]()


def launch_everywhere() -> None:
    """Empty all queues before a fork. A child cannot communicate, but can read what has arrived."""
    for queue in list(_queues):
        with suppress(Exception):
            queue.launch_all()


os.register_at_fork(before=launch_everywhere)
