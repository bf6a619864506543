"""Ending a rank of the self-test that has raised or is stuck, with one report for the whole job.

Its peers may be in a collective, so the ranks cannot agree on anything. Each asks the process
group's store whether it is the first to fail, and only the first prints.
"""

import faulthandler
import os
import socket
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NoReturn

from zeroimpl import cluster
from zeroimpl.doctor.finding import NETWORK, PATIENCE, failure

_GRACE = 30.0
"""A wait for a peer fails by itself at the timeout, and then takes seconds to say who is absent."""
_STORE_SECONDS = 3.0
_FRAMES_SHOWN = 3
_LINES_SHOWN = 14


class Supervisor:
    """It imports no torch, so that it can watch that import too."""

    def __init__(self, timeout: float) -> None:
        self._timeout, self._thread = timeout, threading.get_ident()
        self._ending = threading.Lock()

    @contextmanager
    def watch(
        self, subject: str, remedy: str, *, alone: bool = False, joining: bool = False
    ) -> Iterator[None]:
        """End the process if the block raises, or takes too long.

        Args:
            alone: the block waits for no peer, so if it is stuck, this rank is the cause.
            joining: it waits for peers that may not have started, and has no timeout of its own.
        """
        seconds = self._timeout + (0 if alone or joining else _GRACE)
        timer = threading.Timer(seconds, self._time_out, (subject, remedy, seconds, alone))
        timer.daemon = True
        timer.start()
        # A call that is stuck while it holds the GIL stops the timer's thread too.
        faulthandler.dump_traceback_later(seconds + _GRACE, exit=True, file=sys.__stderr__ or 2)
        try:
            yield
        except Exception as error:
            self._report_error(subject, remedy, error)
        finally:
            timer.cancel()
            faulthandler.cancel_dump_traceback_later()

    def _report_error(self, subject: str, remedy: str, error: Exception) -> NoReturn:
        link = sys.modules.get("zeroimpl.comm.link")
        lines = str(error).strip().splitlines()[:_LINES_SHOWN] or [""]
        if link is not None and isinstance(error, link.PeerError):
            # Its last line is a remedy for a training script.
            lines = [*lines[:-1], *str(error.__cause__ or "").splitlines()[:1]] or lines
            remedy = (
                f"Look at the log and the host of any rank that is absent. {NETWORK} {PATIENCE}"
            )
            self._end(subject, ["could not reach its peers", *lines], remedy, is_cause=False)
        frames = _places(traceback.extract_tb(error.__traceback__))
        headline = f"raised {type(error).__name__}: {lines[0]}"
        self._end(subject, [headline, *lines[1:], *frames], remedy, is_cause=True)

    def _time_out(self, subject: str, remedy: str, seconds: float, alone: bool) -> NoReturn:
        frames = _places(traceback.extract_stack(sys._current_frames()[self._thread]))
        lines = [f"did not finish in {seconds:g} s", *frames]
        self._end(subject, lines, f"{remedy} {PATIENCE}", is_cause=alone)

    def _end(self, subject: str, lines: list[str], remedy: str, is_cause: bool) -> NoReturn:
        """Exit at once, since a clean shutdown could wait for peers that never come."""
        self._ending.acquire()
        try:
            if _speaks_for_all(is_cause):
                who = f"rank {_rank()} of {socket.gethostname()}"
                print(failure(subject, f"{who} " + "\n".join(lines), remedy))
                print("\nThe self-test cannot go on.", flush=True)
            else:
                time.sleep(1)  # A launcher kills all ranks when one exits, the speaker too.
        finally:
            os._exit(1)


def _speaks_for_all(is_cause: bool) -> bool:
    """The first rank to fail speaks. So does the first whose failure is its own, if later."""
    answers: list[bool] = []

    def ask() -> None:
        with suppress(Exception):
            dist = sys.modules["torch.distributed"]
            store = sys.modules["zeroimpl.torch_private"].group_store(dist.group.WORLD)
            first = store.add("zeroimpl self-test failures", 1) == 1
            answers.append(store.add("zeroimpl self-test causes", 1) == 1 if is_cause else first)

    thread = threading.Thread(target=ask, daemon=True)  # A call into a store can block for good.
    thread.start()
    thread.join(_STORE_SECONDS)
    # Without a store, two ranks speak for each node, in case one of them is the one that is gone.
    return answers[0] if answers else is_cause or cluster.local_rank() < 2


def _rank() -> str:
    task = cluster.task_as_rank()
    return os.environ.get("RANK", str(task.rank if task else 0))


def _places(frames: traceback.StackSummary) -> list[str]:
    return [f"in {f.name}, {f.filename}:{f.lineno}" for f in reversed(frames[-_FRAMES_SHOWN:])]
