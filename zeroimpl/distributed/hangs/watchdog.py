"""Noticing a long wait, and explaining a failed one. See Note [Roll call]."""

import atexit
import logging
import os
import threading
import time
import weakref
from collections.abc import Callable

import torch.distributed as dist

from zeroimpl.distributed.hangs import status
from zeroimpl.distributed.hangs.diagnosis import HangDiagnosis
from zeroimpl.distributed.hangs.report import activity, report
from zeroimpl.distributed.hangs.status import RankState, Status

logger = logging.getLogger("zeroimpl")

_LONGEST_QUIET_WAIT = 60.0
_LONGEST_STRANDED = 30.0
_PERIOD = 0.25

Wait = tuple[float, int]
"""When a wait began, by `time.monotonic`, and the thread that is in it."""


class Watchdog:
    """Watches the waits of one link. All that a healthy wait does is to set `wait`.

    `describe` says what the rank waits for. `is_stranded` says whether a peer has gone while this
    rank's device is in a collective. `hang_up` ends the peers' votes. All three are called on
    other threads than the rank's own.
    """

    def __init__(
        self,
        store: dist.Store,
        rank: int,
        ranks: list[int],
        timeout: float,
        describe: Callable[[], str],
        is_stranded: Callable[[], bool],
        hang_up: Callable[[], None],
    ) -> None:
        self.timeout = timeout
        self.wait: Wait | None = None
        self._rank, self._describe, self._is_stranded = rank, describe, is_stranded
        self._hang_up = hang_up
        self._user_thread = threading.get_ident()
        self._gave_up: Status | None = None
        self._closed = False
        self._roll_call = HangDiagnosis(store, rank, ranks, self._status)
        self._thread = threading.Thread(target=self._watch, name="zeroimpl-watchdog", daemon=True)
        self._thread.start()
        _watchdogs.add(self)

    def give_up(self, wait: Wait) -> str:
        """Tell the other ranks that a wait has failed, and return the report."""
        waited = time.monotonic() - wait[0]
        self._gave_up = mine = self._waiting(RankState.GAVE_UP, wait)
        verb = f"gave up after {waited:.0f} s" if waited >= self.timeout else "lost its peers"
        headline = f"Rank {self._rank} {verb} while {activity(mine)}."
        return report(headline, self._roll_call.verdict())

    def announce(self, farewell: Status) -> None:
        """Leave the answer that the peers' reports are to give for this rank."""
        self._roll_call.leave(farewell)

    def close(self, farewell: Status) -> None:
        """Let the threads end. It takes no lock, so a finalizer may call it on any thread."""
        self._closed = True
        self._roll_call.leave(farewell)

    def finish(self) -> None:
        self._roll_call.finish()

    def _watch(self) -> None:
        reported, free_at = None, time.monotonic()
        while not self._closed:
            wait, quiet = self.wait, min(_LONGEST_QUIET_WAIT, self.timeout / 2)
            is_long = wait is not None and time.monotonic() - wait[0] > quiet
            if wait is not None and is_long and wait is not reported and self._gave_up is None:
                reported = wait
                self._warn(wait)
            if not self._is_stranded():
                free_at = time.monotonic()
            elif time.monotonic() - free_at > _LONGEST_STRANDED:
                self._end_process()
            time.sleep(_PERIOD)

    def _end_process(self) -> None:
        """The host is, or soon will be, blocked on the device, where no exception can reach it.

        Aborting the collective would let it go on with garbage, which the script might save.
        """
        self._gave_up = mine = self._gave_up or self._waiting(
            RankState.GAVE_UP, (0, self._user_thread)
        )
        headline = (
            f"Rank {self._rank} exits at {mine.place or 'an unknown line'}: a peer has gone, and "
            f"its device has been stuck in a collective for {_LONGEST_STRANDED:g} s since."
        )
        logger.critical(report(headline, self._roll_call.verdict()))
        logging.shutdown()
        os._exit(1)

    def _warn(self, wait: Wait) -> None:
        mine, roll = self._waiting(RankState.WAITING, wait), self._roll_call.ask()
        waiting = [ranks[0] for answer, ranks in roll.items() if answer.state is RankState.WAITING]
        speaks_for_all = self._rank <= min(waiting, default=self._rank)
        if speaks_for_all and self.wait is wait and self._gave_up is None:
            headline = (
                f"Rank {self._rank} has waited {time.monotonic() - wait[0]:.0f} s while "
                f"{activity(mine)}. It gives up after {self.timeout:g} s."
            )
            logger.warning(report(headline, roll))

    def _status(self) -> Status:
        wait = self.wait
        if self._gave_up is not None:
            return self._gave_up
        if wait is not None:
            return self._waiting(RankState.WAITING, wait)
        if status.is_destroying_the_world(self._user_thread):
            self._hang_up()  # NCCL's shutdown waits for the peers, and one waits for this rank
        return status.of_running(self._user_thread)

    def _waiting(self, state: RankState, wait: Wait) -> Status:
        return status.of_waiting(state, self._describe(), [wait[1], self._user_thread])


_watchdogs: weakref.WeakSet[Watchdog] = weakref.WeakSet()
os.register_at_fork(after_in_child=_watchdogs.clear)  # their threads have stayed behind


@atexit.register
def _say_farewell() -> None:
    """Also ends the threads: one that comes back from torch during shutdown aborts the process."""
    watchdogs, farewell = list(_watchdogs), status.of_exiting()
    for watchdog in watchdogs:
        watchdog.close(farewell)
    for watchdog in watchdogs:
        watchdog.finish()
