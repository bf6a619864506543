"""The stores of one engine."""

from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

from zeroimpl.aio import SwapFile
from zeroimpl.config import Config
from zeroimpl.device.device import Device
from zeroimpl.device.host import Host
from zeroimpl.metrics.counters import Stats
from zeroimpl.metrics.timeline import Flights
from zeroimpl.storage.custom_store import OwnFile
from zeroimpl.storage.disk import DiskStore
from zeroimpl.storage.in_memory import MemoryStore
from zeroimpl.storage.placement import DEVICE, TILE, Location, Placement
from zeroimpl.storage.pool import BufferPool, StagingPool
from zeroimpl.storage.shard import Content, ShardStore
from zeroimpl.storage.window import CopyEngine

_WRITTEN_PER_ELEMENT = 12  # bytes that Adam writes back: the master and two moments


class OffloadError(OSError):
    """A swap file could not be read or written, so part of the training state is lost."""


class Failure(NamedTuple):
    message: str
    weights_lost: bool


class Stores:
    def __init__(
        self,
        device: Device,
        pool: BufferPool,
        config: Config,
        stats: Stats,
        flights: Flights,
        report: Callable[[Failure], None],
        own_store: Callable[[str], Any] | None = None,
    ) -> None:
        """`report` must pass a failure on to all ranks: see Note [Failures]."""
        zero = config.zero_optimization
        blocks = zero.offload_param, zero.offload_optimizer
        pinned = all(block.pin_memory for block in blocks if block.device != "none")
        self.staging = StagingPool(Host(device, pinned))
        self.placement = Placement(zero)
        self.copy_engine = CopyEngine(device, pool, self.staging, flights)
        self._config, self._stats, self._own_store = config, stats, own_store
        self._health = _Health(report)
        self._stores: dict[Location, ShardStore] = {}
        self.disks: list[DiskStore] = []

    def __getitem__(self, location: Location) -> ShardStore:
        """A disk that is asked for the first time opens its swap file, which may raise."""
        if location not in self._stores:
            self._stores[location] = self._make(location)
        return self._stores[location]

    def bytes(self, *kinds: str) -> Counter[Content]:
        """Count what lies in the stores of these kinds, or in all."""
        chosen = (s for where, s in self._stores.items() if where.kind in kinds or not kinds)
        return sum((store.bytes for store in chosen), Counter())

    @property
    def failure(self) -> str | None:
        return self._health.failure

    def fail(self, message: str) -> None:
        """Take note that a rank's swap file has failed."""
        self._health.failure = message

    def check(self) -> None:
        """Raise on this rank alone. For calls that hand out a shard's values without a vote."""
        if self.failure is not None:
            raise OffloadError(self.failure)

    def settle(self) -> None:
        """Join all copies, and finish all writes."""
        self.copy_engine.settle()
        self.copy_engine.vacated.clear()
        for disk in self.disks:
            disk.settle()

    def close(self) -> None:
        for disk in self.disks:
            disk.close()
        self.staging.clear()

    def _make(self, location: Location) -> ShardStore:
        copy_engine, config = self.copy_engine, self._config
        if location.directory is None:
            memory = (
                copy_engine.device
                if location == DEVICE
                else Host(copy_engine.device, location.pinned)
            )
            return MemoryStore(copy_engine, memory)
        own, path = self._own_store, location.directory
        file = SwapFile(path, config.aio) if own is None else OwnFile(own(path))
        copy_engine.pool.lean = self.staging.lean = (
            copy_engine.device.is_host
        )  # on a GPU, pinning is slow
        behind = write_behind_bytes(config)
        self.disks.append(DiskStore(copy_engine, file, behind, self._stats, self._health.note))
        return self.disks[-1]


def write_behind_bytes(config: Config) -> int:
    return config.zero_optimization.offload_optimizer.buffer_count * TILE * _WRITTEN_PER_ELEMENT


class _Health:
    """Apart from `Stores`, so that a disk keeps no cycle alive."""

    def __init__(self, report: Callable[[Failure], None]) -> None:
        self._report, self._weights_lost = report, False
        self.failure: str | None = None

    def note(self, error: OSError, holds_weights: bool) -> None:
        if self.failure is None or holds_weights > self._weights_lost:
            self._weights_lost = holds_weights
            self.failure = (
                f"{error.strerror or error} Part of the training state is lost. Repair the disk "
                "or choose another nvme_path, and start again from saved weights."
            )
            self._report(Failure(self.failure, holds_weights))
