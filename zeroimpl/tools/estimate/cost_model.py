"""The ledger: what a rehearsal's moves cost one rank in buffers and traffic, with given stores."""

from collections import Counter, deque
from collections.abc import Callable, Iterable
from functools import partial
from itertools import islice

from zeroimpl.config import Config
from zeroimpl.distributed.topology import Topology
from zeroimpl.optim.tiles import ahead
from zeroimpl.sharding.gradients.gradient import early_reductions
from zeroimpl.sharding.plan import Plan
from zeroimpl.storage.placement import Placement
from zeroimpl.storage.stores import write_behind_bytes
from zeroimpl.tools.estimate.buffers import Block, FakeWindow, Windows
from zeroimpl.tools.estimate.fakes import Logged, Move
from zeroimpl.tools.estimate.shards import FakeShards, Gather, Optimizer, Reduction

_ENOUGH_TILES = 64
"""The pools have their full size long before so many have gone through them."""


class CostModel:
    def __init__(
        self, plan: Plan, config: Config, topology: Topology, optimizer: Optimizer, on_gpu: bool
    ) -> None:
        zero = self._zero = config.zero_optimization
        self._topology, self._optimizer, self._on_gpu = topology, optimizer, on_gpu
        has_disk = "nvme" in (zero.offload_optimizer.device, zero.offload_param.device)
        self._windows = Windows(on_gpu, has_disk, write_behind_bytes(config))
        self.pool, self.staging = self._windows.pool, self._windows.staging
        placement, batches = Placement(zero), config.batch_sizes(topology.everyone.size)
        self._early_reductions = early_reductions(batches.accumulation)
        self._units = [FakeShards(unit, config, topology, placement) for unit in plan.units]

        self._full: dict[int, Block] = {}
        self._served: Block | None = None
        self._staged: dict[int, Block | None] = {}
        self._gradients: dict[int, Block] = {}
        self._in_flight: deque[tuple[list[Block], list[FakeWindow]]] = deque()
        self._launched: Counter[Gather | Reduction] = Counter()

        self.collectives: Counter[Gather | Reduction] = Counter()
        self.moved: Counter[str] = Counter()
        """Of one step, as are the collectives."""
        self.buffers = self.activations = 0
        """At the moment when their sum is largest. A CPU rank's buffers include its staging."""

    def follow(self, moves: Iterable[Logged]) -> None:
        actions: dict[Move, Callable[[int], None]] = {
            Move.READ_AHEAD: self._read_ahead,
            Move.GATHER: self._gather,
            Move.SERVE: self._serve,
            Move.RELEASE: lambda number: self.pool.give(self._full.pop(number)),
            Move.FILL: self._fill,
            Move.REDUCE: partial(self._reduce, replicas=True),
            Move.REDUCE_WITHIN: partial(self._reduce, replicas=False),
            Move.FINISH: self._finish,
            Move.JOIN: self._join,
            Move.UPDATE: self._update,
            Move.ACTIVATIONS: self._measure,
            Move.COUNT: self._count,
        }
        for move, number in moves:
            actions[move](number)

    def _read_ahead(self, number: int) -> None:
        if (unit := self._units[number]).where.weights.kind == "disk":
            self._staged[number] = self._windows.stage(unit.source())

    def _gather(self, number: int) -> None:
        self._full[number] = self._gather_anew(number)

    def _serve(self, number: int) -> None:
        self._finish_serving()
        self._served = self._gather_anew(number)

    def _finish_serving(self) -> None:
        if self._served is not None:
            self.pool.give(self._served)
            self._served = None

    def _join(self, _: int) -> None:
        self._finish_serving()
        self._windows.join_copies()

    def _gather_anew(self, number: int) -> Block:
        unit, windows = self._units[number], self._windows
        full = self.pool.take(unit.numel * unit.plan.dtype.itemsize)
        self._launched[unit.gather()] += 1
        windows.count(unit.source())
        if staged := self._staged.pop(number, None):
            self.staging.give(staged)
        if use := unit.fill_secondary():
            windows.count(use)
            windows.close(windows.open(use))
        return full

    def _fill(self, number: int) -> None:
        unit = self._units[number]
        self._gradients[number] = self.pool.take(unit.numel * unit.wire.itemsize)

    def _reduce(self, number: int, replicas: bool) -> None:
        unit = self._units[number]
        for use in (uses := unit.for_reduction()):
            self._windows.count(use)
        windows, unit.filled = [self._windows.open(use) for use in uses], True
        if self._zero.stage < 2 and unit.kept != unit.wire:
            self._fill(number)
        borrowed = [self._gradients.pop(number)] if number in self._gradients else []
        if self._needs_scratch(replicas):
            borrowed.append(self.pool.take((unit.numel - unit.part) * unit.wire.itemsize))
        self._launched[unit.reduction(replicas)] += 1
        self._in_flight.append((borrowed, windows))

    def _needs_scratch(self, replicas: bool) -> bool:
        """Only a CPU rank's direct reduction takes it from the pool. A lane has its own."""
        topology = self._topology
        hops = topology.two_hops or topology.quantizes_across
        hops |= replicas and topology.replicate.size > 1
        return topology.shard.size > 1 and not topology.shard.ring and not hops

    def _finish(self, _: int) -> None:
        self._measure(0)
        borrowed, windows = self._in_flight.popleft()
        for window in windows:
            self._windows.close(window)
        for block in borrowed:
            self.pool.give(block)

    def _update(self, _: int) -> None:
        units = [unit for unit in self._units if unit.filled]
        self._walk_tiles(units)
        for unit in units:
            for use in unit.for_update(self._optimizer, unit.part):
                self._windows.count(use)
            unit.filled = unit.secondary_is_valid = False
            if unit.plan.persistent and self._topology.shard.size > 1:
                self._launched[unit.gather()] += 1

    def _walk_tiles(self, units: list[FakeShards]) -> None:
        windows, offload = self._windows, self._zero.offload_optimizer
        tiles = islice((t for unit in units for t in unit.tiles(self._optimizer)), _ENOUGH_TILES)
        opened = ([windows.open(use) for use in tile] for tile in tiles)
        for tile in ahead(opened, offload.buffer_count * offload.pipeline_read):
            self._measure(0)
            for window in tile:
                windows.close(window)
            if not offload.pipeline_write:
                windows.settle()
        windows.settle()

    def _measure(self, activations: int) -> None:
        buffers = self.pool.bytes + (0 if self._on_gpu else self.staging.bytes)
        if buffers + activations > self.buffers + self.activations:
            self.buffers, self.activations = buffers, activations

    def _count(self, times: int) -> None:
        if any(unit.reduces_early for unit in self._units):  # a rehearsal has only the last one
            for key in (key for key in self._launched if isinstance(key, Reduction)):
                self._launched[key] *= 1 + self._early_reductions
        self.collectives.update({key: n * times for key, n in self._launched.items()})
        self.moved.update({key: n * times for key, n in self._windows.moved.items()})
        self._launched.clear()
        self._windows.moved.clear()
