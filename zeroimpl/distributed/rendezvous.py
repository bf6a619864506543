"""The key-value store through which the ranks of a process group find each other."""

import os
from typing import Any

import torch.distributed as dist

from zeroimpl.cluster import LOOPBACK
from zeroimpl.distributed import network
from zeroimpl.torch_private import group_store


def store_of(group: dist.ProcessGroup) -> dist.Store:
    """Return the group's store. An MPI group has none in torch, so its first rank starts one."""
    if group.size() == 1 or dist.get_backend(group) == "fake":
        return dist.HashStore()
    if dist.get_backend() != "mpi":
        return group_store(group)
    hosts: list[str | None] = [None] * group.size()
    dist.all_gather_object(hosts, network.host_identity(), group)
    place: list[Any] = [None]
    store = None
    if group.rank() == 0:
        master = os.environ.get("MASTER_ADDR", "")
        store = serve_store(LOOPBACK if len(set(hosts)) == 1 else network.own_address(master))
        place = [(store.host, store.port)]
    dist.broadcast_object_list(place, group=group, group_src=0)
    host, port = place[0]
    return store or dist.TCPStore(host, port, use_libuv=_uses_libuv())


def serve_store(address: str, port: int = 0) -> dist.TCPStore:
    """Start a store's server that listens at one address only. Port 0 takes a free port.

    Whatever host it is given, torch's TCPStore listens on every interface, without authentication.
    So it is handed a socket that is already bound, which it closes when it is destroyed.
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
    """Some builds of torch lack libuv, and tell their users to set USE_LIBUV=0."""
    return os.environ.get("USE_LIBUV", "1") == "1"


def base_store(store: dist.Store) -> dist.Store:
    """Return the store underneath any prefixes."""
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    return store


def store_host(store: dist.Store) -> str:
    """Return the host of the store, which all ranks can reach, or "" if it is unknown."""
    inner = base_store(store)
    return inner.host if isinstance(inner, dist.TCPStore) else os.environ.get("MASTER_ADDR", "")
