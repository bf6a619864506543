"""Creating or adopting torch's default process group, and finding the timeout that it was given.

If the config sets no timeout, zeroimpl uses the one that the script has chosen for its process
group. Thirty minutes never counts as a choice, because it is torch's default, which Trainer and
Lightning pass when their user has set nothing. Nor do ten minutes on an NCCL group, for the same
reason.
"""

import errno
import logging
import math
import os
import time
import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from urllib.parse import parse_qs, urlsplit

import torch.distributed as dist

from zeroimpl.cluster import DEFAULT_PORT, LOOPBACK, task_as_rank
from zeroimpl.config import Config
from zeroimpl.device.device import Device
from zeroimpl.distributed import environment
from zeroimpl.distributed.network import choose_interface
from zeroimpl.distributed.rendezvous import serve_store
from zeroimpl.torch_private import backend_timeouts, count_collectives

logger = logging.getLogger("zeroimpl")

DEFAULT = Config().zeroimpl.timeout
"""The timeout in seconds if neither the config nor the script has chosen one."""

_NCCL_DEFAULT = timedelta(minutes=10)
MAX_TIMEOUT = timedelta(days=100 * 365)  # back ends count nanoseconds, which overflow at 292 years

_init_timeouts = weakref.WeakKeyDictionary[dist.ProcessGroup, float]()
"""The timeout that was passed to `init_distributed`, by the default group at that time."""
_subgroups = weakref.WeakKeyDictionary[object, dict[tuple[int, ...], dist.ProcessGroup]]()
"""By torch's default group, since a process may join one job after another."""
_used_ports: set[int] = set()
"""The ports of earlier groups. An engine may keep such a store alive, with stale addresses."""


# The timeout


def of_the_script(*groups: dist.ProcessGroup | None) -> float | None:
    """Return the timeout in seconds that the script has chosen, or None.

    It looks at each of `groups` in turn, then at the default group, and then at DEEPSPEED_TIMEOUT.
    """
    for group in (*groups, dist.group.WORLD):
        if group is not None and (seconds := _init_timeouts.get(group) or _of_group(group)):
            return seconds
    return _of_variable()


def from_argument(timeout: timedelta | None) -> float | None:
    """Check the `timeout` of `init_distributed`. Return its seconds, or None for the default."""
    if timeout is None or timeout == dist.default_pg_timeout:
        return None
    if not isinstance(timeout, timedelta) or timeout <= timedelta(0):
        raise ValueError(
            f"timeout must be a positive timedelta, such as timedelta(hours=2), not {timeout!r}."
        )
    return min(timeout, MAX_TIMEOUT).total_seconds()


def choose_for_default_group(seconds: float) -> None:
    """Record a timeout for the default group, which may already have been made with another."""
    assert dist.group.WORLD is not None
    _init_timeouts[dist.group.WORLD] = seconds


def as_timedelta(seconds: float) -> timedelta:
    return timedelta(seconds=min(seconds, MAX_TIMEOUT.total_seconds()))


def _of_group(group: dist.ProcessGroup) -> float | None:
    defaults = {dist.default_pg_timeout}
    if dist.get_backend(group) == "nccl":
        defaults.add(_NCCL_DEFAULT)
    chosen = set(backend_timeouts(group)) - defaults
    return max(chosen).total_seconds() if chosen else None


def _of_variable() -> float | None:
    if not (text := os.environ.get("DEEPSPEED_TIMEOUT")):
        return None
    try:
        minutes = float(text)
    except ValueError:
        minutes = math.nan
    if not minutes > 0:
        raise ValueError(f"DEEPSPEED_TIMEOUT must be a positive number of minutes, not {text!r}.")
    return as_timedelta(60 * minutes).total_seconds()


# Creating or adopting the group


def join_or_make(device: Device, timeout: float, port: int = DEFAULT_PORT) -> dist.ProcessGroup:
    """Return the default group. If there is none, make it from the launcher's variables, if any."""
    if dist.is_initialized():
        prepare_beside_the_script()
    else:
        # Never go below torch's default: ranks start at different speeds, and the script's own
        # collectives use this group too.
        limit = max(as_timedelta(timeout), dist.default_pg_timeout)
        make_default_group(dist.get_default_backend_for_device(device.where), limit, port)
    assert dist.group.WORLD is not None
    return dist.group.WORLD


def make_default_group(
    backend: str, timeout: timedelta, port: int, rank: int = -1, size: int = -1
) -> None:
    """Make the group at MASTER_ADDR. A negative `rank` or `size` is read from the environment.

    If all ranks are on this host, the store listens on the loopback interface only.
    """
    if rank < 0 and (task := task_as_rank()):
        task.export(port)
    size = int(os.environ.get("WORLD_SIZE", "1")) if size < 0 else size
    if rank >= size:
        raise ValueError(f"rank is {rank}, but the world size is {size}. Pass world_size too.")
    one_host = _prepare(size, os.environ.get("MASTER_ADDR"))
    if size == 1:
        dist.init_process_group(backend, None, timeout, 1, 0, dist.HashStore())
        return
    needed = ("RANK", "MASTER_ADDR") if rank < 0 else ("MASTER_ADDR",)
    if missing := [name for name in needed if name not in os.environ]:
        raise RuntimeError(
            f"WORLD_SIZE is {size}, but {' and '.join(missing)} is not set. Start the script with "
            "`zeroimpl run` or torchrun, or unset WORLD_SIZE to run one rank."
        )
    rank = int(os.environ["RANK"]) if rank < 0 else rank
    port = int(os.environ.setdefault("MASTER_PORT", str(port)))
    serves = one_host and not environment.launcher_hosts_store()
    if serves:
        os.environ["MASTER_ADDR"] = LOOPBACK
    with serving_on_loopback(port, serves and rank == 0):
        if environment.launcher_hosts_store() or port in _used_ports:
            store, _, _ = next(dist.rendezvous("env://", rank, size, timeout=timeout))
            store = _of_this_attempt(store, rank, size, timeout)
            dist.init_process_group(backend, None, timeout, size, rank, store)
        else:
            dist.init_process_group(backend, "env://", timeout, size, rank)
    _used_ports.add(port)


def make_default_group_at(url: str, backend: str, timeout: timedelta, rank: int, size: int) -> None:
    """Make the group from one of torch's `init_method` URLs, such as tcp://HOST:PORT."""
    parts = urlsplit(url)
    query = parse_qs(parts.query)
    own_rank = int(query.get("rank", [rank])[0])
    address = parts.hostname if parts.scheme == "tcp" else None
    one_host = _prepare(int(query.get("world_size", [size])[0]), address)
    serves = False
    if one_host and address and parts.port and not environment.launcher_hosts_store():
        url, serves = parts._replace(netloc=f"{LOOPBACK}:{parts.port}").geturl(), own_rank == 0
    with serving_on_loopback(parts.port or 0, serves):
        dist.init_process_group(backend, url, timeout, size, rank)


def new_subgroup(ranks: list[int]) -> dist.ProcessGroup:
    """Make a group of torch's, with the script's timeout. Only its own ranks need to call this."""
    prepare_beside_the_script()
    seconds = of_the_script()
    timeout = None if seconds is None else as_timedelta(seconds)
    return dist.new_group(ranks, timeout, use_local_synchronization=True)


def shared_subgroup(ranks: Iterable[int]) -> dist.ProcessGroup:
    """Return torch's group of these ranks, for a script. They all make it when they first ask."""
    world, members = dist.group.WORLD, tuple(sorted(ranks))
    assert world is not None
    if len(members) == world.size():
        return world
    if members not in (groups := _subgroups.setdefault(world, {})):
        groups[members] = new_subgroup(list(members))
    return groups[members]


def prepare_beside_the_script() -> None:
    """Prepare for zeroimpl's own connections, when the script has already made the group."""
    was_ordered = environment.LAUNCH_ORDER in os.environ
    _prepare(dist.get_world_size(), os.environ.get("MASTER_ADDR"), is_connected=True)
    if not was_ordered and dist.get_rank() == 0 and count_collectives("ProcessGroupNCCL"):
        logger.warning(
            "The script has used NCCL before zeroimpl could set %s=1, and NCCL reads it only once. "
            "Without it, collectives of different communicators can deadlock. Export it, or start "
            "the script with `zeroimpl run`.",
            environment.LAUNCH_ORDER,
        )


def _prepare(size: int, master: str | None, is_connected: bool = False) -> bool:
    """Set this process's limits and variables, and return whether all ranks are on this host."""
    environment.raise_open_file_limit()
    environment.order_nccl_launches()
    # If the script has made the group, its store listens on every interface. So a MASTER_ADDR of
    # localhost does not prove that all ranks are on this host.
    if one_host := environment.is_on_one_host(size, None if is_connected else master):
        environment.keep_to_loopback()
    elif master:
        choose_interface(master)
    return one_host


@contextmanager
def serving_on_loopback(port: int, enabled: bool = True) -> Iterator[None]:
    """Make the store that torch opens at `port` inside this block listen on the loopback only.

    torch shares one server among all of a process's stores on the same port. So this starts a
    server on the loopback first, and torch then reuses it.
    """
    server = None
    try:
        server = serve_store(LOOPBACK, port) if enabled else None
    except OSError as error:
        # If an earlier group of this process has the port, torch shares that group's server. If
        # another process has it, torch raises its own error.
        if error.errno != errno.EADDRINUSE:
            raise
    yield
    del server


def _of_this_attempt(store: dist.Store, rank: int, size: int, limit: timedelta) -> dist.Store:
    """Return a prefix of `store` that holds no addresses from before a restart or an earlier group.

    The ranks must agree on a new prefix, but their hosts may have counted restarts differently. So
    each rank takes a number from a counter in the store, which no rank has had before. Rank 0
    answers every number with its own, which becomes the prefix.
    """
    store = dist.PrefixStore("zeroimpl attempts", store)
    attempt = store.add("counter", 1)
    if rank != 0:
        attempt = int(store.get(f"answer {attempt}"))
        store.add(f"arrived {attempt}", 1)
    answered, deadline = 0, time.monotonic() + limit.total_seconds()
    while rank == 0 and (missing := size - 1 - store.add(f"arrived {attempt}", 0)):
        if time.monotonic() > deadline:
            raise TimeoutError(f"{missing} of {size} ranks have not started. See their logs.")
        for number in range(answered + 1, (answered := store.add("counter", 0)) + 1):
            store.set(f"answer {number}", str(attempt))
        time.sleep(0.01)
    return dist.PrefixStore(str(attempt), store)
