"""Making torch's default process group, and preparing a rank's process to connect.

The timeout that a script has chosen, which counts wherever the config sets none.

Half an hour is never taken for a choice: it is torch's default, and Trainer and Lightning pass it
when their user has said nothing. Nor are NCCL's default ten minutes, on a group that uses NCCL.
"""

import errno
import logging
import math
import os
import time
import weakref
from collections.abc import Iterator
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

DEFAULT = Config().zeroimpl.timeout

_NCCL_DEFAULT = timedelta(minutes=10)
_LONGEST = timedelta(days=100 * 365)  # torch's deadlines overflow after 292 years

_given: weakref.WeakKeyDictionary[dist.ProcessGroup, float] = weakref.WeakKeyDictionary()
"""What `init_distributed` was told, by the default group of that time."""


def of_the_script(*groups: dist.ProcessGroup | None) -> float | None:
    """Return the seconds chosen for the first of `groups` that has a choice.

    After them comes the default group, and then DEEPSPEED_TIMEOUT.
    """
    for group in (*groups, dist.group.WORLD):
        if group is not None and (seconds := _given.get(group) or _of_group(group)):
            return seconds
    return _of_variable()


def from_argument(timeout: timedelta | None) -> float | None:
    """Check the argument of `init_distributed`, and return its seconds if it is a choice."""
    if timeout is None or timeout == dist.default_pg_timeout:
        return None
    if not isinstance(timeout, timedelta) or timeout <= timedelta(0):
        raise ValueError(
            f"timeout must be a positive timedelta, such as timedelta(hours=2), not {timeout!r}."
        )
    return min(timeout, _LONGEST).total_seconds()


def choose_for_default_group(seconds: float) -> None:
    assert dist.group.WORLD is not None
    _given[dist.group.WORLD] = seconds


def as_timedelta(seconds: float) -> timedelta:
    return timedelta(seconds=min(seconds, _LONGEST.total_seconds()))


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


logger = logging.getLogger("zeroimpl")

_used_ports: set[int] = set()
"""Those of earlier groups, whose engines may keep the store up with its old addresses."""


def join_or_make(device: Device, timeout: float, port: int = DEFAULT_PORT) -> dist.ProcessGroup:
    """Adopt torch's default group, or make it: from the launcher's variables, or of one rank."""
    if dist.is_initialized():
        prepare_beside_the_script()
    else:
        # Ranks start at different speeds, and the script's own collectives use this group.
        patience = max(as_timedelta(timeout), dist.default_pg_timeout)
        make_default_group(dist.get_default_backend_for_device(device.where), patience, port)
    assert dist.group.WORLD is not None
    return dist.group.WORLD


def make_default_group(
    backend: str, timeout: timedelta, port: int, rank: int = -1, size: int = -1
) -> None:
    """Make the group at MASTER_ADDR. A negative `rank` or `size` is read from the environment."""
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
    serves = one_host and not _launcher_has_the_store()
    if serves:
        os.environ["MASTER_ADDR"] = LOOPBACK
    with serving_on_loopback(port, serves and rank == 0):
        if _launcher_has_the_store() or port in _used_ports:
            store, _, _ = next(dist.rendezvous("env://", rank, size, timeout=timeout))
            store = _of_this_attempt(store, rank, size, timeout)
            dist.init_process_group(backend, None, timeout, size, rank, store)
        else:
            dist.init_process_group(backend, "env://", timeout, size, rank)
    _used_ports.add(port)


def make_default_group_at(url: str, backend: str, timeout: timedelta, rank: int, size: int) -> None:
    """Make the group by one of torch's `init_method`s, such as tcp://HOST:PORT or file://PATH."""
    parts = urlsplit(url)
    query = parse_qs(parts.query)
    own_rank = int(query.get("rank", [rank])[0])
    address = parts.hostname if parts.scheme == "tcp" else None
    one_host = _prepare(int(query.get("world_size", [size])[0]), address)
    serves = False
    if one_host and address and parts.port and not _launcher_has_the_store():
        url, serves = parts._replace(netloc=f"{LOOPBACK}:{parts.port}").geturl(), own_rank == 0
    with serving_on_loopback(parts.port or 0, serves):
        dist.init_process_group(backend, url, timeout, size, rank)


def prepare_beside_the_script() -> None:
    """Prepare for zeroimpl's own connections, in a process that has its default group already."""
    was_ordered = environment.LAUNCH_ORDER in os.environ
    _prepare(dist.get_world_size(), os.environ.get("MASTER_ADDR"), is_connected=True)
    if not was_ordered and dist.get_rank() == 0 and count_collectives("ProcessGroupNCCL"):
        logger.warning(
            "The script has used NCCL before zeroimpl could set %s=1, and NCCL reads it only once. "
            "Without it, collectives of different communicators can deadlock. Export it, or start "
            "the script with `zeroimpl run`.",
            environment.LAUNCH_ORDER,
        )


def _prepare(size: int, meeting: str | None, is_connected: bool = False) -> bool:
    """Set this process's limits and variables, and return whether all ranks are on this host."""
    environment.raise_open_file_limit()
    environment.order_nccl_launches()
    # If the script has made the group, rank 0's store is open to other hosts, whatever it calls it.
    if one_host := environment.is_on_one_host(size, None if is_connected else meeting):
        environment.keep_to_loopback()
    elif meeting:
        choose_interface(meeting)
    return one_host


def _launcher_has_the_store() -> bool:
    return os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"


@contextmanager
def serving_on_loopback(port: int, enabled: bool = True) -> Iterator[None]:
    """Have the store that torch serves at `port` within this block listen on the loopback only.

    torch shares one server among a process's stores on the same port, so it will take this one.
    """
    server = None
    try:
        server = serve_store(LOOPBACK, port) if enabled else None
    except OSError as error:
        # If an earlier group of this process has the port, torch shares its server. If another
        # process has it, torch says so.
        if error.errno != errno.EADDRINUSE:
            raise
    yield
    del server


def _of_this_attempt(store: dist.Store, rank: int, size: int, patience: timedelta) -> dist.Store:
    """Return a part of a store that holds no addresses from before a restart, or of an old group.

    Hosts may count their restarts differently. So each rank draws a ticket, which is new, and rank
    0 answers all tickets with its own.
    """
    store = dist.PrefixStore("zeroimpl attempts", store)
    attempt = store.add("tickets", 1)
    if rank != 0:
        attempt = int(store.get(f"answer {attempt}"))
        store.add(f"arrived {attempt}", 1)
    answered, deadline = 0, time.monotonic() + patience.total_seconds()
    while rank == 0 and (missing := size - 1 - store.add(f"arrived {attempt}", 0)):
        if time.monotonic() > deadline:
            raise TimeoutError(f"{missing} of {size} ranks have not started. See their logs.")
        for ticket in range(answered + 1, (answered := store.add("tickets", 0)) + 1):
            store.set(f"answer {ticket}", str(attempt))
        time.sleep(0.01)
    return dist.PrefixStore(str(attempt), store)
