"""How much more host memory the processes of this job can take before one is killed."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

_MEMBERSHIP, _ROOT = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
_FILES = {  # by controller: the limit, the usage, and the prefix of the rows of memory.stat
    "": ("memory.max", "memory.current", ""),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
}


def available_host_bytes() -> int:
    """Swap space counts, so a job that needs more cannot run at any speed."""
    return min([psutil.virtual_memory().available, *_room_in_groups()]) + psutil.swap_memory().free


def _room_in_groups() -> Iterator[int]:
    """Containers and Slurm limit a job through control groups, which psutil does not see."""
    with suppress(OSError):
        for line in _MEMBERSHIP.read_text().splitlines():
            _, controller, path = line.split(":", 2)
            if controller in _FILES:
                group = Path(path.lstrip("/"))
                for folder in (group, *group.parents):
                    with suppress(OSError, ValueError, KeyError):  # no limit is set here
                        yield _room(_ROOT / controller / folder, *_FILES[controller])


def _room(folder: Path, limit: str, usage: str, prefix: str) -> int:
    room = int((folder / limit).read_text()) - int((folder / usage).read_text())
    rows = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
    return room + sum(int(rows[prefix + cache]) for cache in ("active_file", "inactive_file"))
