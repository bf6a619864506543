"""The variables and limits that a process needs before gloo or NCCL makes its first connection.

The launcher sets them for its ranks to inherit, and a rank sets them again in case something else
has started it. A variable that the user has set stays as it is. Nothing here imports torch.
"""

import os
import resource
from contextlib import suppress

import psutil

from zeroimpl.cluster import LOOPBACK, this_task

LAUNCH_ORDER = "NCCL_LAUNCH_ORDER_IMPLICIT"


def raise_open_file_limit() -> None:
    """Raise the soft limit, often 1,024, to the hard one. A store has sockets for every rank."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):  # macOS reports no hard limit, and then refuses that
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))


def order_nccl_launches() -> None:
    """Have NCCL start the kernels of all communicators in the order in which they were launched.

    Gathers, reductions and the script's own collectives use three communicators. Without this, two
    GPUs may start their kernels in opposite orders, and deadlock. NCCL has the variable from 2.26
    on, and reads it once, by its first collective at the latest.
    """
    os.environ.setdefault(LAUNCH_ORDER, "1")


def keep_to_loopback() -> None:
    """Keep gloo and NCCL from listening on an interface that other hosts can reach."""
    for interface, addresses in psutil.net_if_addrs().items():
        if any(one.address == LOOPBACK for one in addresses):
            for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
                os.environ[name] = os.environ.get(name) or interface


def is_on_one_host(size: int, meeting: str | None) -> bool:
    """Tell whether all `size` ranks of this job are known to be on this host.

    `meeting` is the address of rank 0. A loopback address counts only if the launcher does not
    speak of other hosts, since the first of several may well call itself localhost.
    """
    local_size, task = os.environ.get("LOCAL_WORLD_SIZE"), this_task()
    if size == 1 or local_size == str(size):
        return True
    meets_here = meeting in ("localhost", LOOPBACK, "::1")
    if task is not None:
        return task.local_size == task.size and (task.size == size or meets_here)
    return local_size is None and meets_here
