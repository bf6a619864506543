"""The simulator's overlapped update: real jobs on a real `JobQueue`, without a thread.

In training the worker shares the staging pool with the passes, and timing decides which of their
buffers are in use together. Here it has a pool of its own, and the sum of both peaks is the bound.
"""

import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import islice
from typing import Any

from zeroimpl.config.schema import ZeroOptimization
from zeroimpl.device.worker import Worker
from zeroimpl.engine.simulation import fakes
from zeroimpl.optim.overlap.jobs import Job, JobQueue, OpenTile
from zeroimpl.optim.overlap.spares import Spares, allocate_spares, copy_limit, copy_tiles
from zeroimpl.optim.overlap.speculation import into_spares
from zeroimpl.optim.overlap.update import in_place, tile_limit
from zeroimpl.optim.tiles import Tile, UpdateShards, cut_shards
from zeroimpl.sharding.runtime import Runtime
from zeroimpl.sharding.unit import Unit
from zeroimpl.storage.pool import StagingPool
from zeroimpl.storage.window import WHOLE


class _NoArithmetic:
    """Stands for a `UnitUpdate`."""

    def apply(self, *_: object) -> None:
        pass

    into = apply


_UPDATE: Any = _NoArithmetic()


class _InlineWorker(Worker):
    """Does all jobs inside the call that submits them."""

    @contextmanager
    def changing(self) -> Iterator[None]:
        yield
        while self._advance():
            pass


class _InlineQueue(JobQueue):
    worker_type = _InlineWorker


class WorkerSimulation:
    """Owns the queue, the worker's staging pool and the spare shards of one `Simulator`."""

    def __init__(
        self, runtime: Runtime, zero: ZeroOptimization, with_spares: Sequence[UpdateShards]
    ) -> None:
        resources, self._zero = runtime.resources, zero
        self._stores = resources.stores
        self._spares: Mapping[Unit, Spares] = allocate_spares(runtime, with_spares, sys.maxsize)
        self._queue = _InlineQueue(
            resources, runtime.timeline, zero.offload_optimizer, lambda: None
        )
        self._lane, self.copy_engine = self._queue.lane, self._queue.lane.copy_engine
        self.staging = StagingPool(fakes.FakeHost(resources.device, False))
        self.staging.lean, self.copy_engine.staging = self._stores.staging.lean, self.staging

    def has_spares(self, unit: Unit) -> bool:
        return unit in self._spares

    def fill_pool(self, units: Sequence[UpdateShards], max_tiles: int) -> None:
        """Walk over the first tiles of an update in place, and then of one that begins early.

        Any step may clip or not, so the pool sees both.
        """
        self._run((self._late(each, self._cut) for each in units), max_tiles)
        units = [each for each in units if each.unit in self._spares]
        self._run((self._early(each, self._cut) for each in reversed(units)), max_tiles)
        self._run((self._commit(each, whole=False) for each in units), max_tiles)

    def update_whole(self, shards: UpdateShards, clips: bool) -> None:
        """Update one unit as a single tile, which moves as many bytes as all its real tiles."""
        if clips or shards.unit not in self._spares:
            self._run([self._late(shards, _one_tile)])
        else:
            self._run([self._early(shards, _one_tile)])
            self._run([self._commit(shards, whole=True)])

    def _late(self, shards: UpdateShards, cut: "_Cut") -> Iterator[OpenTile]:
        return in_place(cut(shards.lend(self._lane), True), _UPDATE)

    def _early(self, shards: UpdateShards, cut: "_Cut") -> Iterator[OpenTile]:
        spares = self._spares[shards.unit].lend(self._lane)
        return into_spares(shards.lend(self._lane), spares, cut, _UPDATE)

    def _commit(self, shards: UpdateShards, whole: bool) -> Iterator[OpenTile]:
        pairs = self._spares[shards.unit].commit(shards)
        return copy_tiles(pairs, self._lane, None if whole else copy_limit(self._zero), whole)

    def _cut(self, shards: UpdateShards, changes_weights: bool) -> Iterator[Tile]:
        groups = dict.fromkeys(range(len(shards.unit.params)), 0)
        limit = (
            tile_limit(shards.unit, self._zero) if changes_weights else self._zero.sub_group_size
        )
        return cut_shards(shards, groups, limit, changes_weights)

    def _run(self, jobs: Iterable[Iterator[OpenTile]], max_tiles: int | None = None) -> None:
        """Run the tiles of several jobs as one, since the worker reads ahead from job to job."""
        tiles = islice((tile for job in jobs for tile in job), max_tiles)
        self._queue.submit([job := Job(self._queue, "", tiles, urgency=0)])
        job.wait()
        self._stores.check()  # the worker itself never raises


_Cut = Callable[[UpdateShards, bool], Iterator[Tile]]
"""Opens a unit's tiles, given whether they change the weights."""


def _one_tile(shards: UpdateShards, changes_weights: bool) -> Iterator[Tile]:
    yield Tile(shards, WHOLE, [], changes_weights)
