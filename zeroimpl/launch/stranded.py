"""Ending an agent that is cut off from its rendezvous.

Between two looks at its ranks, torchrun's agent asks a c10d rendezvous for new hosts. On a broken
network that call does not return, and so the agent never learns that its ranks have ended.
"""

import logging
import os
import threading
import time
from contextlib import suppress

import psutil

from zeroimpl.launch.job import exit_status
from zeroimpl.launch.signals import Relay, kill_ranks

logger = logging.getLogger("zeroimpl.launch")

_PERIOD = 1.0
_QUIET = 5


def watch_agent(place: str, monitor_interval: float, relay: Relay) -> None:
    if hasattr(os, "waitid"):
        arguments = place, _QUIET + monitor_interval, relay
        threading.Thread(target=_watch, args=arguments, daemon=True).start()


def _watch(place: str, quiet: float, relay: Relay) -> None:
    while not ((ended := _unnoticed()) and _stay_unnoticed(ended, quiet)):
        time.sleep(_PERIOD)
    if relay.stopping:  # It holds the agent while the other ranks save.
        return
    logger.error(
        "The ranks have ended, and the rendezvous at %s does not answer. Check the network "
        "between the hosts.",
        place,
    )
    kill_ranks()
    os._exit(next(filter(None, ended.values()), 0))


def _stay_unnoticed(ended: dict[int, int], seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while ended.keys() <= _unnoticed().keys():
        if time.monotonic() >= deadline:
            return True
        time.sleep(_PERIOD)
    return False


def _unnoticed() -> dict[int, int]:
    """If a rank has failed or all have ended, the statuses that the agent has yet to collect."""
    ranks, ended = psutil.Process().children(), {}
    for rank in ranks:
        with suppress(ChildProcessError):
            if end := os.waitid(os.P_PID, rank.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT):
                exited = end.si_code == os.CLD_EXITED
                ended[rank.pid] = exit_status(end.si_status if exited else -end.si_status)
    return ended if any(ended.values()) or len(ended) == len(ranks) else {}
