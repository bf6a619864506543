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

Note [Deferred gathers in the schedule]
    A forward with split layers votes at the first of them, and would there wait for the whole
    update. Nor can rounds go on beside its collectives, since a rank that waits in a roll call
    takes part in none. So such a forward takes the rest of the queue into the schedule:

        rounds --all ranks are about to open the same forward--> scheduled --it closes--> rounds

    While the queue is scheduled, no vote and no worker launches it. A rank needs a gather of the
    queue as it needs any entry, and all ranks launch it once they have finished its update. That
    takes no vote. A failed update is raised by the vote that closes the pass, as at stage 3.
"""

import os
import threading
import weakref
from collections import deque
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from itertools import count, takewhile
from typing import Protocol

from torch import Tensor

from zeroimpl.distributed.collectives import Transfer
from zeroimpl.distributed.control_group import FORKED_CHILD
from zeroimpl.schedule.order import Collective, Op
from zeroimpl.schedule.schedule import Launch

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
        unit: int | None,
    ) -> None:
        self.unit = unit
        """The number of its unit, if it may go into the schedule."""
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
        vote: takes how many updates this rank has finished, and the key of the pass that it is
            about to open, if any. Returns the least count, and whether all ranks have one key.
        has_peers: without any, there is no order to keep, and the worker need not hold back.
    """

    def __init__(self, vote: Callable[[int, Hashable], tuple[int, bool]], has_peers: bool) -> None:
        self._has_peers, self._is_voting = has_peers, False
        self._vote, self._pid, self.numbers = vote, os.getpid(), count()
        self._queue: deque[DeferredGather] = deque()
        self._lock, self._is_empty = threading.RLock(), threading.Event()
        self._is_empty.set()
        self.need: Callable[[Collective], None] | None = None
        """While the queue is scheduled, the function by which this rank needs an entry."""
        self._units: set[int | None] = set()
        """The units of all gathers since the queue was last empty."""
        _queues.add(self)

    def add(
        self,
        update: Prerequisite,
        launch: Callable[[], Transfer],
        prefetches: bool,
        unit: int | None = None,
    ) -> Transfer:
        """Queue a gather. With `prefetches`, a wait for it also launches the next one.

        With the number of its `unit`, it may go into the schedule.
        """
        with self._lock:
            self._queue.append(gather := DeferredGather(self, update, launch, prefetches, unit))
            self._units.add(unit)
            self._is_empty.clear()
        return gather

    def launch_through(self, gather: DeferredGather, and_the_next: bool) -> None:
        if self._is_empty.is_set():
            return
        if os.getpid() != self._pid:
            raise OSError(FORKED_CHILD)
        with self._lock:
            last = gather.number + and_the_next
            while due := list(takewhile(lambda each: each.number <= last, self._queue)):
                if (unit := due[-1].unit) is None:
                    self._launch_round()
                elif self.need is None:
                    # No more, or the entries that a forward needs would vary with the workers.
                    self._launch_round(most=len(due))
                else:
                    self.need(Collective(Op.GATHER_DEFERRED, unit))

    def launch_all(self) -> None:
        if not self._is_empty.is_set() and os.getpid() == self._pid:
            with self._lock:
                # A round's own vote leads here too.
                while self._queue and not self._is_voting and self.need is None:
                    self._launch_round()

    def awaits_rounds(self) -> bool:
        """Return whether there are gathers that the worker would launch. Any thread may ask."""
        return bool(self._queue) and self.need is None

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

    def meet(self, key: Hashable) -> bool:
        """Serve rounds until all ranks have come with `key`, or the queue is empty. Return which.

        If no rank needs a round on its way here, this waits for no update.
        """
        with self._lock:
            while self._queue:
                if self._take_vote(0, key)[1]:
                    return True
                self._launch_round()
        return False

    # See Note [Deferred gathers in the schedule]

    def enter_schedule(self, key: Hashable, need: Callable[[Collective], None]) -> None:
        """Call it before opening a forward. It serves rounds until all ranks have come here."""
        if self._is_empty.is_set():
            return
        with self._lock:
            while self._queue and all(gather.unit is not None for gather in self._queue):
                if self._take_vote(0, key)[1]:
                    self.need = need
                    return
                self._launch_round()

    def leave_schedule(self) -> None:
        """Launch what the forward has left. Call it on all ranks, after the same vote."""
        if self.need is not None:
            self.need = None
            self.launch_all()

    def launch(self, entry: Collective, wanted: bool) -> bool:
        """Launch the queue up to a unit's gather. Most passes find that done."""
        units = [gather.unit for gather in self._queue]
        self._launch_first(units.index(entry.unit) + 1 if entry.unit in units else 0)
        return False

    def launch_before(self, launch: Launch, entry: Collective, wanted: bool) -> bool:
        """Launch any other entry. If it gathers one of the queue's units, launch the queue first.

        That is a split unit, gathered whole. Its release waits for its deferred gather, and must
        need nothing by then, since the schedule itself may start a release.
        """
        if entry.unit in self._units:
            self._launch_first(len(self._queue))
        return launch(entry, wanted)

    # Rounds

    def _updates_are_over(self) -> bool:
        return all((each := g.queued) is None or each[0].is_over() for g in self._queue.copy())

    def _launch_round(self, most: int | None = None) -> None:
        updates = [gather.queued[0] for gather in self._queue if gather.queued][:most]
        updates[0].wait_on_host()
        over = [updates[0], *takewhile(lambda update: update.is_over(), updates[1:])]
        for update in over[1:]:
            update.wait_on_host()  # which reports a failed write
        self._launch_first(self._take_vote(len(over), None)[0])

    def _take_vote(self, finished: int, key: Hashable) -> tuple[int, bool]:
        try:
            self._is_voting = True
            return self._vote(finished, key)
        finally:
            self._is_voting = False

    def _launch_first(self, count: int) -> None:
        for _ in range(count):
            gather = self._queue[0]
            assert gather.queued is not None
            if self.need is not None:  # or else a round has waited
                gather.queued[0].wait_on_host()
            self._queue.popleft()
            gather.launched, gather.queued = gather.queued[1](), None
        if not self._queue:
            self._units.clear()
            self._is_empty.set()


_queues = weakref.WeakSet[DeferredGathers]()


def launch_everywhere() -> None:
    """Empty all queues before a fork. A child cannot communicate, but can read what has arrived."""
    for queue in list(_queues):
        with suppress(Exception):
            queue.launch_all()


os.register_at_fork(before=launch_everywhere)
