"""Read hostfiles, and apply DeepSpeed's --include and --exclude filters to them.

A slot is the index of a GPU. On a host without GPUs, slots only count the ranks.
"""

import json
import re
import socket
from pathlib import Path

import psutil

from zeroimpl.launch.job import LaunchError

Hosts = dict[str, list[int]]

_NAME = r"\w[\w.@:%-]*"  # no leading hyphen, which ssh would take for a flag
_LINE = re.compile(
    rf"({_NAME})\s+slots\s*=\s*([0-9]{{1,4}})(?:\s+max[-_]slots\s*=\s*[0-9]+)?", re.IGNORECASE
)


def read_hostfile(path: str) -> Hosts:
    """Read lines like `worker-1 slots=8`, in order. Hosts with no slots are left out."""
    try:
        lines = read_text(Path(path)).splitlines()
    except OSError as error:
        raise LaunchError(
            f"--hostfile {path}: {error.strerror}. Leave the flag out to run on this host alone."
        ) from None
    hosts: Hosts = {}
    for number, line in enumerate(lines, start=1):
        if not (line := line.partition("#")[0].strip()):
            continue
        if not (match := _LINE.fullmatch(line)):
            raise LaunchError(f"{path}:{number}: {line[:80]!r} is not like `worker-1 slots=8`.")
        if match[1].lower() in map(str.lower, hosts):
            raise LaunchError(f"{path}:{number}: {match[1]} is listed twice. Keep one line.")
        hosts[match[1]] = list(range(int(match[2])))
    if not any(hosts.values()):
        raise LaunchError(f"{path} has no slots. Give it lines like `worker-1 slots=8`.")
    return {name: slots for name, slots in hosts.items() if slots}


def parse_filter(flag: str, text: str) -> Hosts:
    """Parse `a@b:0,2` into {"a": [], "b": [0, 2]}. An empty list stands for all slots."""
    named: Hosts = {}
    whole = set()
    for part in "".join(text.split()).split("@"):
        if not (match := re.fullmatch(r"([^:]+)(?::([0-9]+(?:,[0-9]+)*))?", part)):
            raise LaunchError(f"{flag}: {text!r} is not like `worker-0@worker-1:0,2`.")
        name, slots = match.groups()
        if slots is None:
            whole.add(name)
        named.setdefault(name, []).extend(map(int, slots.split(",")) if slots else ())
    return {name: [] if name in whole else sorted(set(slots)) for name, slots in named.items()}


def include(hosts: Hosts, named: Hosts) -> Hosts:
    _check_known("--include", hosts, named)
    return {name: named[name] or slots for name, slots in hosts.items() if name in named}


def exclude(hosts: Hosts, named: Hosts) -> Hosts:
    _check_known("--exclude", hosts, named)
    left = {
        name: [slot for slot in slots if name not in named or slot not in (named[name] or slots)]
        for name, slots in hosts.items()
    }
    if not any(left.values()):
        raise LaunchError("--exclude leaves no slot to run on.")
    return {name: slots for name, slots in left.items() if slots}


def is_this_host(name: str) -> bool:
    """Compare with this host's own names and addresses, without asking a name server."""
    own = socket.gethostname().lower()
    addresses = (one.address for card in psutil.net_if_addrs().values() for one in card)
    return name.lower() in {"localhost", own, own.partition(".")[0], *addresses}


def read_text(path: Path) -> str:
    """Read a text file in UTF-8, or in UTF-16 as PowerShell's `>` writes it, or in UTF-32."""
    data = path.read_bytes()
    return data.decode(json.detect_encoding(data), errors="replace")


def _check_known(flag: str, hosts: Hosts, named: Hosts) -> None:
    for name, slots in named.items():
        if name not in hosts:
            raise LaunchError(f"{flag}: {name} is not among the hosts: {', '.join(hosts)}.")
        if absent := [slot for slot in slots if slot not in hosts[name]]:
            raise LaunchError(f"{flag}: {name} has no slot {absent[0]}. It has {hosts[name]}.")
