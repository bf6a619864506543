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
    """Return the free memory plus swap space. A job that needs more cannot run even slowly."""
    return (
        min([psutil.virtual_memory().available, *_headroom_in_cgroups()])
        + psutil.swap_memory().free
    )


def _headroom_in_cgroups() -> Iterator[int]:
    """Yield the headroom in each enclosing cgroup. Containers and Slurm set such limits."""
    with suppress(OSError):
        for line in _MEMBERSHIP.read_text().splitlines():
            _, controller, path = line.split(":", 2)
            if controller in _FILES:
                group = Path(path.lstrip("/"))
                for folder in (group, *group.parents):
                    with suppress(OSError, ValueError, KeyError):  # no limit is set here
                        yield _headroom(_ROOT / controller / folder, *_FILES[controller])


def _headroom(folder: Path, limit: str, usage: str, prefix: str) -> int:
    """Return a cgroup's limit minus its usage. The page cache counts as free."""
    unused = int((folder / limit).read_text()) - int((folder / usage).read_text())
    rows = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
    return unused + sum(int(rows[prefix + cache]) for cache in ("active_file", "inactive_file"))
