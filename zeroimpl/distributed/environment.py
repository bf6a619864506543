"""The environment variables and limits that a process needs before gloo or NCCL first connects.

The launcher sets them for its ranks to inherit. Each rank sets them again, in case another launcher
has started it. A variable that the user has set is left alone. This module does not import torch.
"""

import os
import resource
from contextlib import suppress

import psutil

from zeroimpl.cluster import LOOPBACK, this_task

LAUNCH_ORDER = "NCCL_LAUNCH_ORDER_IMPLICIT"


def raise_open_file_limit() -> None:
    """Raise the soft limit, often 1,024, to the hard one. The store has sockets for every rank."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):  # macOS reports no hard limit, and then refuses that
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))


def order_nccl_launches() -> None:
    """Have NCCL start the kernels of all communicators in the order in which they were launched.

    Gathers, reductions and the script's own collectives use three communicators. Without this
    variable, two GPUs may start their kernels in opposite orders and deadlock. NCCL supports it
    from version 2.26, and reads it only once, at its first collective at the latest.
    """
    os.environ.setdefault(LAUNCH_ORDER, "1")


def keep_to_loopback() -> None:
    """Keep gloo and NCCL from listening on an interface that other hosts can reach."""
    for interface, addresses in psutil.net_if_addrs().items():
        if any(one.address == LOOPBACK for one in addresses):
            for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
                os.environ[name] = os.environ.get(name) or interface


def launcher_hosts_store() -> bool:
    """Tell whether torchrun's agent serves the process group's store, rather than rank 0."""
    return os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"


def is_on_one_host(size: int, master: str | None) -> bool:
    """Tell whether all `size` ranks of this job are known to be on this host.

    `master` is the address of rank 0. A loopback address is enough only if the launcher's variables
    do not indicate other hosts, since the first of several hosts may call itself localhost.
    """
    local_size, task = os.environ.get("LOCAL_WORLD_SIZE"), this_task()
    if size == 1 or local_size == str(size):
        return True
    master_is_local = master in ("localhost", LOOPBACK, "::1")
    if task is not None:
        return task.local_size == task.size and (task.size == size or master_is_local)
    return local_size is None and master_is_local
