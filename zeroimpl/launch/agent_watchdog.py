"""End an agent that is cut off from its rendezvous.

Between two polls of its ranks, torchrun's agent asks a c10d rendezvous whether new hosts are
waiting. On a broken network that call does not return, so the agent never learns that its ranks
have ended. A thread here watches for ranks that have ended and that the agent fails to collect.
"""

import os
import threading
import time
from contextlib import suppress

import psutil

from zeroimpl.launch.job import exit_status, logger
from zeroimpl.launch.signals import SignalRelay, kill_ranks

_PERIOD = 1.0
_MAX_UNCOLLECTED_SECONDS = 5


def watch_agent(place: str, monitor_interval: float, relay: SignalRelay) -> None:
    """Start the watchdog's thread. `place` is the endpoint of the rendezvous, for the message."""
    if hasattr(os, "waitid"):
        arguments = place, _MAX_UNCOLLECTED_SECONDS + monitor_interval, relay
        threading.Thread(target=_watch, args=arguments, daemon=True).start()


def _watch(place: str, seconds: float, relay: SignalRelay) -> None:
    while not ((ended := _uncollected()) and _stay_uncollected(ended, seconds)):
        time.sleep(_PERIOD)
    if relay.stopping:  # The relay holds the agent on purpose, while the other ranks save.
        return
    problem = f"The ranks have ended, and the rendezvous at {place} does not answer."
    logger.error("%s Check the network between the hosts.", problem)
    kill_ranks()
    os._exit(next(filter(None, ended.values()), 0))


def _stay_uncollected(ended: dict[int, int], seconds: float) -> bool:
    """Wait for `seconds`, and return whether the agent has still not collected these ranks."""
    deadline = time.monotonic() + seconds
    while ended.keys() <= _uncollected().keys():
        if time.monotonic() >= deadline:
            return True
        time.sleep(_PERIOD)
    return False


def _uncollected() -> dict[int, int]:
    """Return the statuses of the ranks that have ended, by pid, if one failed or all have ended.

    WNOWAIT reads a status without reaping the process, so the agent can still collect it.
    """
    ranks, ended = psutil.Process().children(), {}
    for rank in ranks:
        with suppress(ChildProcessError):
            if end := os.waitid(os.P_PID, rank.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT):
                exited = end.si_code == os.CLD_EXITED
                ended[rank.pid] = exit_status(end.si_status if exited else -end.si_status)
    return ended if any(ended.values()) or len(ended) == len(ranks) else {}
