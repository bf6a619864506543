"""`Machine`: the host's cores, NUMA nodes and CPU quota, as Linux describes them."""

import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import psutil

from zeroimpl.device.affinity import Cpus, allowed_cpus

_QUOTA_FILES = {"": ["cpu.max"], "cpu": ["cpu.cfs_quota_us", "cpu.cfs_period_us"]}
"""By controller, which cgroup v2 leaves unnamed: the files with the quota and its period."""


class Quota(NamedTuple):
    """A limit on CPU time, which all processes in a cgroup share."""

    cores: float
    cgroup: str


@dataclass
class Machine:
    """The host, as seen by a process that may run on `allowed`.

    Any file may be missing, as in a sandbox or on macOS. There is then one node, and no quota.
    """

    allowed: Cpus
    root: Path = Path("/")
    """The directory that holds `sys` and `proc`."""

    @classmethod
    def here(cls) -> "Machine":
        """Without affinity masks, each physical core counts as one CPU."""
        return cls(allowed_cpus() or frozenset(range(psutil.cpu_count(logical=False) or 1)))

    @cached_property
    def nodes(self) -> dict[int, Cpus]:
        """The CPUs of each NUMA node that has any. A GPU's memory may be a node without."""
        folders = (self.root / "sys/devices/system/node").glob("node[0-9]*")
        found = {int(folder.name[4:]): _read_cpus(folder / "cpulist") for folder in folders}
        return {node: cpus for node, cpus in sorted(found.items()) if cpus}

    @cached_property
    def cores(self) -> list[Cpus]:
        """The CPUs of each physical core that has an allowed one, node by node."""
        folder = self.root / "sys/devices/system/cpu"
        node_of = {cpu: node for node, cpus in self.nodes.items() for cpu in cpus}
        cores = (
            _read_cpus(folder / f"cpu{cpu}/topology/thread_siblings_list") or frozenset([cpu])
            for cpu in sorted(self.allowed, key=lambda cpu: (node_of.get(cpu, 0), cpu))
        )
        return list(dict.fromkeys(cores))

    def cpu_count(self) -> int:
        """Count all CPUs of the host, whether they are allowed or not."""
        return sum(map(len, self.nodes.values())) or os.cpu_count() or 1

    def cpus_near(self, pci_address: str | None) -> Cpus:
        """Return the allowed CPUs on the node of a PCI device, or all if that is of no use.

        It is of no use if the node is unknown, which Linux writes as -1, or if a job scheduler has
        handed out CPUs with so little regard for it that the node has hardly any.
        """
        with suppress(OSError, ValueError, KeyError):
            file = self.root / f"sys/bus/pci/devices/{pci_address}/numa_node"
            near = self.nodes[int(file.read_text())] & self.allowed
            spanned = sum(1 for cpus in self.nodes.values() if cpus & self.allowed)
            if 2 * spanned * len(near) >= len(self.allowed):
                return near
        return self.allowed

    def quotas(self) -> Iterator[Quota]:
        """Yield the quota of each enclosing cgroup that has one. Containers and Slurm set them."""
        with suppress(OSError, ValueError):
            for line in (self.root / "proc/self/cgroup").read_text().splitlines():
                _, controllers, path = line.split(":", 2)
                for controller in _QUOTA_FILES.keys() & controllers.split(","):
                    top, group = self.root / "sys/fs/cgroup" / controller, Path(path.lstrip("/"))
                    for folder in (top / each for each in (group, *group.parents)):
                        if cores := _read_quota(folder, _QUOTA_FILES[controller]):
                            yield Quota(cores, str(folder))


def _read_quota(folder: Path, names: list[str]) -> float | None:
    """Return a quota in cores. Where there is none, the files say "max" or -1, or are missing."""
    with suppress(OSError, ValueError):
        quota, period = map(int, " ".join((folder / name).read_text() for name in names).split())
        if quota > 0 and period > 0:
            return quota / period
    return None


def _read_cpus(file: Path) -> Cpus:
    """Parse a list such as "0-3,64-67". A file that is missing or empty gives no CPUs."""
    with suppress(OSError, ValueError):
        runs = [run.split("-") for run in file.read_text().split(",")]
        return frozenset(cpu for run in runs for cpu in range(int(run[0]), int(run[-1]) + 1))
    return frozenset()
