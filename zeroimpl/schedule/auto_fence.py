"""Serving a lone rank from the places where the other ranks of a script wait for it.

Note [Automatic fences]
    Below stage 3, scripts let one rank generate or save, since it has the whole model:

        if rank == 0:
            model.save_pretrained(folder)
        dist.barrier()

    With split layers that rank needs its peers, and they serve it only while they vote. So in such
    a job every rank waits in a barrier of the schedule, as in `engine.fence()`, before it

    - blocks in a collective of the default group or of the engine's, outside a pass or a backward;
    - destroys either group, for which NCCL waits for the peers; or
    - exits.

    All ranks make those calls, so all take the same votes. A thread that served from the side would
    need none of this. But its collectives would come after the script's on one rank and before it
    on another, which NCCL does not survive.

    A rank that leaves because of an exception serves nobody, so a failed job still ends at once.

    The other ranks may also return from the function that has the model, and collect it. So the
    fence keeps it alive, and repeats such a collection at the next barrier, when no rank is behind.
"""

import atexit
import gc
import logging
import multiprocessing
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch.distributed as dist

from zeroimpl.distributed.control_group import PeerError
from zeroimpl.distributed.group_hooks import SHUTDOWN, add_hook, remove_hook
from zeroimpl.schedule.passes import Participant, PassManager
from zeroimpl.schedule.schedule import OutOfStepError
from zeroimpl.torch_private import backend_timeouts, in_backward

logger = logging.getLogger("zeroimpl")

_COLLECTIVE = "a collective of torch.distributed"
_LEAVING = "destroy_process_group() or the end of the script"


class AutoFence:
    """The fences of Note [Automatic fences] for one set of ranks. `keep_fenced` makes it.

    It lasts until each engine that has asked for it has called `remove`, as all ranks do together.
    An engine that is garbage collected does not, since ranks collect at different times.
    """

    def __init__(self, passes: PassManager) -> None:
        self._passes, self._thread, self.world = passes, threading.get_ident(), dist.group.WORLD
        self.engines: dict[int, Participant | None] = {}
        """By number, those that have asked for it. None stands for one that has been collected."""
        self._collections = _full_collections()
        passes.after_barrier = self._collect_dropped_engines
        for group in {passes.control.group, self.world or passes.control.group}:
            add_hook(group, self._before_call)
        # A child of `multiprocessing` catches its exception, so that its exit would look normal.
        if multiprocessing.parent_process() is None:
            atexit.register(self._before_exit)

    def remove(self, number: int) -> None:
        self.engines.pop(number, None)
        if not self.engines:
            self.close()

    def close(self) -> None:
        self.engines.clear()
        remove_hook(self._before_call)
        atexit.unregister(self._before_exit)
        if _fences.get(self._passes) is self:
            del _fences[self._passes]
            self._passes.after_barrier = None

    def _collect_dropped_engines(self, purpose: str) -> None:
        if purpose != _LEAVING and self._collections != _full_collections():
            self.engines = dict.fromkeys(self.engines)
            gc.collect()
            self.engines = {n: self._passes.participants.get(n) for n in self.engines}
            self._collections = _full_collections()

    def _before_call(self, group: dist.ProcessGroup, method: str) -> None:
        passes = self._passes
        if threading.get_ident() != self._thread or passes.control.failure is not None:
            return
        if method == SHUTDOWN:
            self._leave(sys.exc_info()[1], is_exiting=False)
            return
        passes.recover()
        # The pass of a plain backward may begin later on one rank than on another.
        if passes.kind is None and not in_backward():
            with self._as_patient_as(group):
                # A barrier would wait for an overlapped update, which only a lone rank needs.
                if not passes.deferred.meet(_COLLECTIVE):
                    passes.barrier(_COLLECTIVE)

    def _before_exit(self) -> None:
        if self._passes.control.failure is None and dist.group.WORLD in (self.world, None):
            self._leave(getattr(sys, "last_value", None), is_exiting=True)

    def _leave(self, error: BaseException | None, is_exiting: bool) -> None:
        """Serve until all ranks leave. If that fails, it is the others that have an error to raise.

        A rank may still save after it has destroyed the group, so one that exits waits for all to.
        """
        passes = self._passes
        if error is not None and not (isinstance(error, SystemExit) and not error.code):
            passes.control.fail(error if isinstance(error, Exception) else PeerError(repr(error)))
            return
        try:
            while not all(passes.barrier(_LEAVING, is_exiting)[1]) and is_exiting:
                pass
        except Exception as failure:
            if not isinstance(failure, PeerError | OutOfStepError):
                logger.error("This rank has stopped serving its peers: %s", failure)
            passes.control.fail(failure)

    @contextmanager
    def _as_patient_as(self, group: dist.ProcessGroup) -> Iterator[None]:
        """Wait for as long as the script's collective would, if the engine's timeout is shorter."""
        control = self._passes.control
        own, longest = control.timeout, max([control.timeout, *backend_timeouts(group)])
        if longest > own:
            control.set_timeout(longest.total_seconds())
        try:
            yield
        finally:
            if longest > own:
                control.set_timeout(own.total_seconds())


def _full_collections() -> int:
    return gc.get_stats()[-1]["collections"]


class FenceHandle(NamedTuple):
    fence: AutoFence
    number: int

    def remove(self) -> None:
        self.fence.remove(self.number)


_fences: dict[PassManager, AutoFence] = {}


def keep_fenced(passes: PassManager, number: int) -> FenceHandle:
    """Fence the script's waits for a participant, until its `remove`. Call it on all ranks."""
    for stale in [fence for fence in _fences.values() if fence.world is not dist.group.WORLD]:
        stale.close()
    if passes not in _fences:
        _fences[passes] = AutoFence(passes)
    _fences[passes].engines[number] = passes.participants[number]
    return FenceHandle(_fences[passes], number)


def close_fences() -> None:
    """End all fences, for a process that goes on to another job. Call it on all ranks."""
    for fence in list(_fences.values()):
        fence.close()
