"""End a rank of the self-test that has raised or is stuck, with one report for the whole job.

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
from zeroimpl.tools.doctor.finding import NETWORK, PATIENCE, failure

_GRACE = 30.0
"""Extra seconds for a rank that waits for peers: its own timeout error will say who is absent."""
_STORE_SECONDS = 5.0
_DISTRIBUTED = os.path.join(os.path.dirname(cluster.__file__), "distributed", "")
_STDERR = 2
_FRAMES_SHOWN = 3
_LINES_SHOWN = 14


class Supervisor:
    """Runs each check of the self-test under a time limit, and ends the process if one fails.

    Each rank has one. It imports no torch itself, so that it can supervise that import too.
    """

    def __init__(self, timeout: float) -> None:
        self._timeout, self._thread = timeout, threading.get_ident()
        self._ending = threading.Lock()
        self._joined = False
        faulthandler.enable(_STDERR)
        # If the store's host exits, torch would print a C++ stack on every other rank.
        os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")

    @contextmanager
    def watch(self, subject: str, remedy: str, *, joining: bool = False) -> Iterator[None]:
        """End the process if the block raises, or takes too long.

        Args:
            joining: the block waits for peers that may not have started, and torch would wait for
                half an hour.
        """
        done, grace = threading.Event(), 0 if joining else _GRACE
        arguments = subject, remedy, done, grace
        threading.Thread(target=self._watchdog, args=arguments, daemon=True).start()
        # A call that is stuck while it holds the GIL stops that thread too.
        faulthandler.dump_traceback_later(self._timeout + 2 * _GRACE, exit=True, file=_STDERR)
        try:
            yield
            self._joined |= joining
        except Exception as error:
            self._report_error(subject, remedy, error)
        finally:
            done.set()
            faulthandler.cancel_dump_traceback_later()

    def _watchdog(self, subject: str, remedy: str, done: threading.Event, grace: float) -> None:
        """End the rank at the timeout, or after `grace` more if it is only waiting for peers."""
        if done.wait(self._timeout):
            return
        frames = traceback.extract_stack(sys._current_frames()[self._thread])
        waits_for_peers = any(frame.filename.startswith(_DISTRIBUTED) for frame in frames)
        if not done.wait(grace if waits_for_peers else 0):
            lines = [f"did not finish in {self._timeout:g} s", *_describe_frames(frames)]
            self._end(subject, lines, f"{remedy} {PATIENCE}", is_cause=not waits_for_peers)

    def _report_error(self, subject: str, remedy: str, error: Exception) -> NoReturn:
        control = sys.modules.get("zeroimpl.distributed.control_group")
        lines = str(error).strip().splitlines()[:_LINES_SHOWN] or [""]
        if control is not None and isinstance(error, control.PeerError):
            # Its last line is a remedy for a training script.
            lines = [*lines[:-1], *str(error.__cause__ or "").splitlines()[:1]] or lines
            remedy = (
                f"Look at the log and the host of any rank that is absent. {NETWORK} {PATIENCE}"
            )
            self._end(subject, ["could not reach its peers", *lines], remedy, is_cause=False)
        frames = _describe_frames(traceback.extract_tb(error.__traceback__))
        headline = f"raised {type(error).__name__}: {lines[0]}"
        self._end(subject, [headline, *lines[1:], *frames], remedy, is_cause=True)

    def _end(self, subject: str, lines: list[str], remedy: str, is_cause: bool) -> NoReturn:
        """Exit without a clean shutdown, which could wait for peers that never come."""
        self._ending.acquire()
        try:
            rank, size = _rank_and_size()
            if self._should_print(is_cause, rank, size):
                who = f"rank {rank} of {socket.gethostname()}"
                report = failure(subject, f"{who} " + "\n".join(lines), remedy)
                print(f"{report}\n\nThe self-test cannot go on.", flush=True)
            time.sleep(1)  # A launcher kills all ranks when one exits, even one that is printing.
            # Rank 0 may host the store, which ranks that fail a moment later have yet to ask.
            deadline = time.monotonic() + _STORE_SECONDS * (rank == 0)
            while time.monotonic() < deadline and (_add("failures", 0) or size) < size:
                time.sleep(0.1)
        finally:
            os._exit(1)

    def _should_print(self, is_cause: bool, rank: int, size: int) -> bool:
        """The first rank to fail prints. So does the first that is itself a cause, if later."""
        if (place := _add("failures", 1)) is not None:
            return (_add("causes", 1) if is_cause else place) in (1, None)
        # There is no store. Two ranks print, in case one of them is gone: two of the job, or if
        # the ranks never connected, two of each node.
        if self._joined:
            return rank in (0, size - 1)
        return is_cause or cluster.local_rank() < 2


def _add(counter: str, amount: int) -> int | None:
    """Add to a counter in the store, and return its value. None if there is no answer."""
    answers: list[int] = []

    def ask() -> None:
        with suppress(Exception):
            import torch.distributed as dist

            from zeroimpl.torch_private import group_store

            if dist.group.WORLD is not None:
                answers.append(group_store(dist.group.WORLD).add(f"self-test {counter}", amount))

    thread = threading.Thread(target=ask, daemon=True)  # A call to a store can block for good.
    thread.start()
    thread.join(_STORE_SECONDS)
    return answers[0] if answers else None


def _rank_and_size() -> tuple[int, int]:
    """Read them from the launcher's variables, since there may be no process group."""
    task = cluster.task_as_rank()
    rank, size = (task.rank, task.size) if task else (0, 1)
    with suppress(ValueError):  # which may be the very error to report
        rank, size = int(os.environ.get("RANK", rank)), int(os.environ.get("WORLD_SIZE", size))
    return rank, size


def _describe_frames(frames: traceback.StackSummary) -> list[str]:
    return [f"in {f.name}, {f.filename}:{f.lineno}" for f in reversed(frames[-_FRAMES_SHOWN:])]
