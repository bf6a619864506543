"""Where one unit's shards lie on a rank, and the size of each use of them."""

from collections.abc import Iterator
from typing import NamedTuple

from zeroimpl.config import Config
from zeroimpl.distributed.codecs import is_quantizable
from zeroimpl.distributed.topology import Route, Sent, Topology
from zeroimpl.optim.updaters import Updater
from zeroimpl.sharding.gradients.gradient import ERROR_DTYPE, error_numel, gradient_storage
from zeroimpl.sharding.plan import UnitPlan
from zeroimpl.sharding.precision import gradient_dtypes, master_dtype
from zeroimpl.storage.placement import CROSSING_TILE, TILE, TILE_ALIGNMENT, Placement
from zeroimpl.tools.estimate.buffers import Use


class Optimizer(NamedTuple):
    updater: Updater
    state_tensors: int


class Gather(NamedTuple):
    numel: int
    itemsize: int
    route: Route

    def price(self, topology: Topology) -> Sent:
        return topology.gather(*self)


class Reduction(NamedTuple):
    numel: int
    itemsize: int
    quantizable: bool
    replicas: bool

    def price(self, topology: Topology) -> Sent:
        return topology.reduce(*self)


class FakeShards:
    def __init__(
        self, plan: UnitPlan, config: Config, topology: Topology, placement: Placement
    ) -> None:
        layout, self._again = plan.layout(topology), plan.secondary_numel(topology)
        self.plan, self.numel, self.part = plan, layout.numel, layout.shard_numel
        self.where = placement.place(self.part, plan.persistent, plan.trainable, self._again)
        storage = gradient_storage(config, plan.dtype, topology)
        self.kept, self.summed = storage.full, storage.shard or storage.full
        self.wire = gradient_dtypes(config, plan.dtype)[1]
        self.reduces_early = (
            storage.reduces_early and plan.trainable and config.zero_optimization.stage < 2
        )
        self._errors = error_numel(config, plan, topology)
        self._quantized = topology.quantizes_weights and is_quantizable(plan.dtype)
        self._tile_limit = config.zero_optimization.sub_group_size
        self.filled = self.secondary_is_valid = False

    def gather(self) -> Gather:
        route = Route.QUANTIZED if self._quantized and not self.plan.persistent else Route.EXACT
        route = Route.SECONDARY if self.secondary_is_valid else route
        return Gather(self.numel, self.plan.dtype.itemsize, route)

    def reduction(self, replicas: bool) -> Reduction:
        return Reduction(self.numel, self.wire.itemsize, is_quantizable(self.wire), replicas)

    def source(self) -> Use:
        """What the next gather reads."""
        numel = self._again if self.secondary_is_valid else self.part
        return Use(self.where.weights, numel * self.plan.dtype.itemsize, False, True, False)

    def fill_secondary(self) -> Use | None:
        if not self._again or self.secondary_is_valid:
            return None
        self.secondary_is_valid = True
        return self.source()._replace(reads=False, writes=True)

    def for_reduction(self) -> list[Use]:
        where = self.where.gradients
        uses = [Use(where, self.part * self.summed.itemsize, False, self.filled, True)]
        if self._errors:
            uses.append(Use(where, self._errors * ERROR_DTYPE.itemsize, False, True, True))
        return uses

    def for_update(self, optimizer: Optimizer, numel: int) -> list[Use]:
        where, dtype = self.where, self.plan.dtype
        on_host, master = where.optimizer.kind != "device", master_dtype(dtype)
        reads_weights = master == dtype or self.plan.persistent
        state = optimizer.updater.state_dtype or master
        kept = [master] * (master != dtype) + [state] * optimizer.state_tensors
        return [
            Use(where.gradients, numel * self.summed.itemsize, on_host, True, False),
            Use(where.weights, numel * dtype.itemsize, on_host, reads_weights, True),
            *(Use(where.optimizer, numel * one.itemsize, on_host, True, True) for one in kept),
        ]

    def tiles(self, optimizer: Optimizer) -> Iterator[list[Use]]:
        """Yield those that may need copies."""
        kinds = {location.kind for location in self.where}
        size = TILE if "disk" in kinds else CROSSING_TILE
        if limit := self._tile_limit:
            size = min(size, limit + -limit % TILE_ALIGNMENT)
        for start in range(0, self.part, size) if kinds != {"device"} else ():
            yield self.for_update(optimizer, min(size, self.part - start))
