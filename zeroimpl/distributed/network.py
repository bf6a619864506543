"""This node's name and addresses, and the interface through which its peers can reach it.

Throughout, `master` is the host at which the ranks rendezvous, usually MASTER_ADDR.
"""

import hashlib
import ipaddress
import os
import socket
from contextlib import suppress
from functools import cache
from pathlib import Path

import psutil

from zeroimpl.cluster import LOOPBACK

_ROUTES = Path("/proc/net/route")
_FAMILIES = (socket.AF_INET, socket.AF_INET6)


def node_name() -> str:
    """Name this node for a report, as in "node 1 (worker-2)". Containers can share a host name."""
    number = os.environ.get("GROUP_RANK") or os.environ.get("SLURM_NODEID")
    return f"node {number} ({socket.gethostname()})" if number else socket.gethostname()


@cache
def host_identity() -> str:
    """Return a name that two processes share only if they can reach each other on the loopback."""
    facts = [socket.gethostname(), *sorted(_interfaces())]
    with suppress(OSError):  # only Linux has these
        facts.append(Path("/proc/sys/kernel/random/boot_id").read_text())
        facts.append(os.readlink("/proc/self/ns/net"))
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:16]


def listen_at(address: str, port: int = 0) -> socket.socket:
    """Listen at one address. Port 0 takes a free one."""
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    return socket.create_server((address, port), family=family, backlog=socket.SOMAXCONN)


def own_address(master: str) -> str:
    """Return the address at which other nodes can reach this one."""
    if name := os.environ.get("GLOO_SOCKET_IFNAME", "").partition(",")[0]:
        addresses = psutil.net_if_addrs().get(name, [])
        for one in sorted(addresses, key=lambda one: one.family):  # IPv4 first
            if one.family in _FAMILIES and not one.address.startswith("fe80:"):
                return one.address
        raise ValueError(
            f"GLOO_SOCKET_IFNAME is {name}, but {socket.gethostname()} has no such interface with "
            f"an address. It has {', '.join(sorted(set(_interfaces().values()))) or 'only lo'}."
        )
    return next(iter(_usable_addresses(master)), LOOPBACK)


def is_this_node(host: str) -> bool:
    return bool(_own_addresses(host))


def is_a_second_address(host: str) -> bool:
    """Tell whether `host` is this node, at neither the loopback nor its host name's address."""
    own = {address for address in _own_addresses(host) if not _is_loopback(address)}
    return bool(own) and own.isdisjoint(_own_addresses(socket.gethostname()))


def choose_interface(master: str) -> None:
    """Set GLOO_SOCKET_IFNAME if gloo's own choice would be unreachable from other nodes."""
    if not os.environ.get("GLOO_SOCKET_IFNAME") and (address := outward_address(master)):
        os.environ["GLOO_SOCKET_IFNAME"] = _interfaces()[address]


def outward_address(master: str) -> str | None:
    """Return the address to give other nodes, or None if the host name's address will do."""
    if master == "localhost" or _is_loopback(master):
        return None
    best, by_name = _usable_addresses(master)[:1], _own_addresses(socket.gethostname())[:1]
    return best[0] if best and best != by_name else None


def _usable_addresses(master: str) -> list[str]:
    """Return this node's addresses other than the loopback, with the best first.

    The host name's address is the usual choice, but Debian and Ubuntu resolve it to 127.0.1.1. Next
    comes the address from which this node reaches `master`, which on that node itself may be the
    loopback too. Last come the addresses of the main interface.
    """
    interfaces = _interfaces()
    main = _main_interface(set(interfaces.values()))
    preferred = [*_own_addresses(socket.gethostname())[:1], _address_towards(master)]
    preferred += [address for address, name in interfaces.items() if name == main]
    usable = [address for address in preferred if address in interfaces]
    # A job that is set up for NCCL may name its network only in NCCL_SOCKET_IFNAME.
    for_nccl = [a for a in (*usable, *interfaces) if _is_named_for_nccl(interfaces[a])]
    return for_nccl or usable


def _is_named_for_nccl(interface: str) -> bool:
    """Tell whether NCCL_SOCKET_IFNAME selects an interface.

    The variable lists prefixes. A leading `^` excludes them, and a leading `=` makes them exact
    names.
    """
    if not (setting := os.environ.get("NCCL_SOCKET_IFNAME")):
        return False
    excludes, setting = setting.startswith("^"), setting.removeprefix("^")
    exact, names = setting.startswith("="), setting.removeprefix("=").split(",")
    names = [name.partition(":")[0] for name in names if name]  # a port may follow
    return excludes != (interface in names if exact else interface.startswith(tuple(names)))


def _own_addresses(host: str) -> list[str]:
    """Return those of `host`'s addresses on which this node can listen."""
    own = []
    with suppress(OSError):
        for family, kind, _, _, address in socket.getaddrinfo(host, 0, type=socket.SOCK_STREAM):
            with suppress(OSError), socket.socket(family, kind) as probe:
                probe.bind(address)
                own.append(str(address[0]))
    return own


def _address_towards(host: str) -> str:
    """Return the source address of the route to `host`. Connecting by UDP sends no packet."""
    with suppress(OSError):
        for family, kind, _, _, address in socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM):
            with suppress(OSError), socket.socket(family, kind) as probe:
                probe.connect(address)
                return probe.getsockname()[0]
    return ""


def _interfaces() -> dict[str, str]:
    """Map each address that another node could reach to the name of its interface."""
    return {
        one.address: name
        for name, addresses in psutil.net_if_addrs().items()
        for one in addresses
        if one.family in _FAMILIES
        and not (_is_loopback(one.address) or one.address.startswith("fe80:"))
    }


def _main_interface(names: set[str]) -> str | None:
    """Return the only one of `names`, or else the one that has the default route."""
    if len(names) == 1:
        return names.pop()
    routes = map(str.split, _ROUTES.read_text().splitlines()) if _ROUTES.exists() else ()
    return next((row[0] for row in routes if row[0] in names and row[7] == "00000000"), None)


def _is_loopback(address: str) -> bool:
    with suppress(ValueError):  # it is a host name
        return ipaddress.ip_address(address).is_loopback
    return False
