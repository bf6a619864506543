"""This node on the network: what it is called, and by which interface its peers reach it."""

import ipaddress
import os
import socket
from contextlib import suppress
from pathlib import Path

import psutil

_ROUTES = Path("/proc/net/route")


def node_name() -> str:
    """Such as "node 1 (worker-2)". Containers can share a hostname."""
    number = os.environ.get("GROUP_RANK") or os.environ.get("SLURM_NODEID")
    return f"node {number} ({socket.gethostname()})" if number else socket.gethostname()


def is_this_node(host: str) -> bool:
    return bool(_own_addresses(host))


def is_a_second_address(host: str) -> bool:
    """Whether `host` is this node, at another address than the loopback or its hostname's."""
    own = {address for address in _own_addresses(host) if not _is_loopback(address)}
    return bool(own) and own.isdisjoint(_own_addresses(socket.gethostname()))


def choose_interface(meeting: str) -> None:
    """Keep gloo off the loopback, in a job whose nodes meet at the host `meeting`."""
    if not os.environ.get("GLOO_SOCKET_IFNAME") and (address := outward_address(meeting)):
        os.environ["GLOO_SOCKET_IFNAME"] = _interfaces()[address]


def outward_address(meeting: str) -> str | None:
    """The address to tell the other nodes, unless that of the hostname will do.

    Debian and Ubuntu resolve the hostname to 127.0.1.1, and gloo also takes the loopback for a
    name that does not resolve.
    """
    if meeting == "localhost" or _is_loopback(meeting):
        return None
    if (own := _own_addresses(socket.gethostname())) and not _is_loopback(own[0]):
        return None
    interfaces = _interfaces()
    if (address := _address_towards(meeting)) in interfaces:
        return address
    # On the node where they meet, that name may resolve to the loopback too.
    main = _main_interface(set(interfaces.values()))
    return next((address for address, name in interfaces.items() if name == main), None)


def _own_addresses(host: str) -> list[str]:
    """Those of a name's addresses on which this node can listen."""
    own = []
    with suppress(OSError):
        for family, kind, _, _, address in socket.getaddrinfo(host, 0, type=socket.SOCK_STREAM):
            with suppress(OSError), socket.socket(family, kind) as probe:
                probe.bind(address)
                own.append(str(address[0]))
    return own


def _address_towards(host: str) -> str:
    """Connecting a datagram socket looks up the route, and sends nothing."""
    with suppress(OSError):
        for family, kind, _, _, address in socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM):
            with suppress(OSError), socket.socket(family, kind) as probe:
                probe.connect(address)
                return probe.getsockname()[0]
    return ""


def _interfaces() -> dict[str, str]:
    """The interface of each address that another node could reach."""
    return {
        one.address: name
        for name, addresses in psutil.net_if_addrs().items()
        for one in addresses
        if one.family in (socket.AF_INET, socket.AF_INET6)
        and not (_is_loopback(one.address) or one.address.startswith("fe80:"))
    }


def _main_interface(names: set[str]) -> str | None:
    """The only one, or else that of the default route."""
    if len(names) == 1:
        return names.pop()
    routes = map(str.split, _ROUTES.read_text().splitlines()) if _ROUTES.exists() else ()
    return next((row[0] for row in routes if row[0] in names and row[7] == "00000000"), None)


def _is_loopback(address: str) -> bool:
    with suppress(ValueError):  # a name
        return ipaddress.ip_address(address).is_loopback
    return False
