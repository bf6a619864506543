"""The key-value store through which the ranks of a process group find each other."""

import os
from typing import Any

import torch.distributed as dist

from zeroimpl.cluster import LOOPBACK
from zeroimpl.distributed import network
from zeroimpl.torch_private import group_store


def store_of(group: dist.ProcessGroup) -> dist.Store:
    """Return the group's store. torch gives an MPI group none, so its first rank then hosts one."""
    if group.size() == 1 or dist.get_backend(group) == "fake":
        return dist.HashStore()
    if dist.get_backend() != "mpi":
        return group_store(group)
    hosts: list[str | None] = [None] * group.size()
    dist.all_gather_object(hosts, network.host_identity(), group)
    place: list[Any] = [None]
    store = None
    if group.rank() == 0:
        meeting = os.environ.get("MASTER_ADDR", "")
        store = serve_store(LOOPBACK if len(set(hosts)) == 1 else network.own_address(meeting))
        place = [(store.host, store.port)]
    dist.broadcast_object_list(place, group=group, group_src=0)
    host, port = place[0]
    return store or dist.TCPStore(host, port, use_libuv=_uses_libuv())


def serve_store(address: str, port: int = 0) -> dist.TCPStore:
    """Serve a store at one address only. Port 0 takes a free one.

    Whatever host torch's TCPStore is given, it listens on every interface, and it asks for no
    password. So it gets a socket that is already bound, and closes that when it is dropped.
    """
    listener = network.listen_at(address, port)
    return dist.TCPStore(
        address,
        listener.getsockname()[1],
        is_master=True,
        wait_for_workers=False,
        multi_tenant=True,
        master_listen_fd=listener.detach(),
        use_libuv=_uses_libuv(),
    )


def _uses_libuv() -> bool:
    """Some builds of torch lack it, and tell their users to set this variable."""
    return os.environ.get("USE_LIBUV", "1") == "1"


def innermost(store: dist.Store) -> dist.Store:
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    return store


def meeting_host(store: dist.Store) -> str:
    """Return a host that all ranks have reached, or "" if none is known."""
    inner = innermost(store)
    return inner.host if isinstance(inner, dist.TCPStore) else os.environ.get("MASTER_ADDR", "")
