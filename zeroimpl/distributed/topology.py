"""Which ranks talk to which, and how many bytes that takes. Integers only.

The ranks form a grid. A row shards the model, and a column holds copies of one shard:

                     node 0   node 1   node 2   node 3
    shard group     | 0  1  |  2  3 |                        mics_shard_size 4
    its replica                       | 4  5  |  6  7 |

For rank 1, `shard` is (0, 1, 2, 3) and `replicate` is (1, 5). A collective of the shard group may
take two hops, `within` its node (0, 1) and `across` nodes (1, 3), so that no element crosses
between two nodes twice. Stage 0 has rows of one rank, and plain ZeRO has one row.
"""

import enum
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from typing import NamedTuple

from zeroimpl.config import Config, ConfigError

BLOCK = 64
"""So many elements share a scale when they are quantized."""
WEIGHT_BITS, GRADIENT_BITS = 8, 4

Grid = Sequence[Sequence[int]]


class Packing(NamedTuple):
    """A codec makes so many bytes of each block of so many elements."""

    block: int
    row: int

    def nbytes(self, numel: int) -> int:
        return numel // self.block * self.row


def quantized(bits: int) -> Packing:
    return Packing(BLOCK, BLOCK * bits // 8 + 2)


class Packings(NamedTuple):
    weights: Packing = quantized(WEIGHT_BITS)
    gradients: Packing = quantized(GRADIENT_BITS)
    sums: Packing = quantized(WEIGHT_BITS)
    """Of gradients, on their way back to the replicas."""


class Route(enum.Enum):
    """How a unit is gathered."""

    EXACT = enum.auto()
    QUANTIZED = enum.auto()
    SECONDARY = enum.auto()


@dataclass(frozen=True)
class Sent:
    """The bytes that one rank sends."""

    total: int = 0
    internode: int = 0

    def __add__(self, other: "Sent") -> "Sent":
        return Sent(self.total + other.total, self.internode + other.internode)

    def __mul__(self, times: int) -> "Sent":
        return Sent(self.total * times, self.internode * times)


@dataclass(frozen=True)
class RankGroup:
    ranks: tuple[int, ...]
    rank: int
    """This rank's place among them."""
    remote: tuple[bool, ...]
    """For each, whether it is on another node than this rank."""
    ring: bool
    """Slices are passed round a ring, and not sent to each rank directly."""

    @property
    def size(self) -> int:
        return len(self.ranks)

    @cached_property
    def remote_count(self) -> int:
        return sum(self.remote)

    def spread(self, nbytes: int) -> Sent:
        """An all-gather or a reduce-scatter, of a buffer of `nbytes`."""
        return self._round_the_ring(nbytes) if self.ring else self.all_to_all(nbytes)

    def all_reduce(self, nbytes: int) -> Sent:
        return self._round_the_ring(nbytes) * 2

    def all_to_all(self, nbytes: int) -> Sent:
        return Sent(nbytes - nbytes // self.size, nbytes // self.size * self.remote_count)

    def uneven(self, nbytes: Sequence[int]) -> Sent:
        """An all-to-all with so many bytes for each rank."""
        far = (size for size, remote in zip(nbytes, self.remote, strict=True) if remote)
        return Sent(sum(nbytes) - nbytes[self.rank], sum(far))

    def _round_the_ring(self, nbytes: int) -> Sent:
        total = nbytes - nbytes // self.size
        return Sent(total, total * self.remote[(self.rank + 1) % self.size])


class Topology:
    def __init__(
        self,
        config: Config,
        rank: int,
        nodes: Sequence[Hashable],
        ring: bool,
        grid: Grid | None = None,
        packings: Packings = Packings(),  # noqa: B008
    ) -> None:
        """`nodes` names each rank's node. A `grid` is a device mesh's choice of rows."""
        zero, count = config.zero_optimization, len(nodes)
        if per_node := config.zeroimpl.ranks_per_node:
            nodes = [other // per_node for other in range(count)]
        self._rank, self.nodes, self._ring = rank, nodes, ring
        self._packings = packings
        self.notes: list[str] = []
        """Keys that do less on these ranks than they may seem to."""

        self.grid = grid = self._grid(config, grid)
        row = next(row for row in grid if rank in row)
        place = row.index(rank)
        self.everyone, self.shard = self._group(range(count)), self._group(row)
        self.replicate = self._group([other[place] for other in grid])

        self.within, self.across = self._split(self.shard)
        self.replicas_within, self.replicas_across = self._split(self.replicate)
        local = self.within.size
        self.two_hops = zero.mics_hierarchical_params_gather and local > 1
        if zero.mics_hierarchical_params_gather and zero.stage and local == 1:
            why = "has one rank on each node, or nodes of unequal size"
            self.notes.append(
                "zero_optimization.mics_hierarchical_params_gather: has no effect: the shard group "
                + (why if self.shard.remote_count else "lies within one node")
            )

        self.secondary: RankGroup | None = None
        if zero.stage == 3 and zero.zero_hpz_partition_size > 1:
            size = self._divisor("zero_hpz_partition_size", zero.zero_hpz_partition_size, len(row))
            if size < len(row):
                self.secondary = self._group(row[place - place % size :][:size])

        self.quantizes_weights = zero.zero_quantized_weights and zero.stage == 3 and len(row) > 1
        # Gradients stay exact inside a node, unless the job has no slower link than that.
        wanted, one_node = zero.zero_quantized_gradients, not self.everyone.remote_count
        self.quantizes_replicas = wanted and len(grid) > 1
        self.quantizes_replicas &= one_node or self.replicate.remote_count > 0
        self.quantizes_across = wanted and len(row) > 1
        self.quantizes_across &= (one_node and len(grid) == 1) or self.shard.remote_count > 0

        self.block = max(each.block for each in packings) if self.quantizes_weights or wanted else 1
        """Every parameter must start on a multiple of this."""
        self.parts = len(grid) if wanted else 1
        """Every shard must split into so many runs of whole blocks."""

    def gather(self, numel: int, itemsize: int, route: Route) -> Sent:
        if route is Route.SECONDARY:
            assert self.secondary is not None
            return self.secondary.spread(numel * itemsize)
        if route is Route.EXACT and not self.two_hops:
            return self.shard.spread(numel * itemsize)
        nbytes = numel * itemsize if route is Route.EXACT else self._packings.weights.nbytes(numel)
        return self.across.spread(nbytes // self.within.size) + self.within.spread(nbytes)

    def reduce(self, numel: int, itemsize: int, quantizable: bool, replicas: bool) -> Sent:
        """Without `replicas`, the sum covers the shard group only."""
        column, part = numel // self.within.size, numel // self.shard.size
        _, gradients, sums = self._packings
        sent = self.within.spread(numel * itemsize)
        if quantizable and self.quantizes_across:
            sent += self.across.all_to_all(gradients.nbytes(column))
        elif self.two_hops:
            sent += self.across.spread(column * itemsize)
        else:
            sent = self.shard.spread(numel * itemsize)
        if replicas and quantizable and self.quantizes_replicas:
            near, far = self.replicas_within, self.replicas_across
            sent += near.spread(part * itemsize)
            sent += far.all_to_all(gradients.nbytes(part // near.size))
            sent += far.spread(sums.nbytes(part // near.size))
            sent += near.spread(sums.nbytes(part))
        elif replicas:
            sent += self.replicate.all_reduce(part * itemsize)
        return sent

    def quantized_elements(self, numel: int) -> int:
        """Say how many elements of a gradient go through a quantized hop, over both hops."""
        column = numel // self.within.size
        part = numel // self.shard.size // self.replicas_within.size
        return column * self.quantizes_across + part * self.quantizes_replicas

    def _grid(self, config: Config, given: Grid | None) -> Grid:
        zero, count = config.zero_optimization, len(self.nodes)
        width = zero.mics_shard_size if zero.stage else 1
        if given is not None and zero.stage:
            if width not in (None, len(given[0])):
                raise ConfigError(
                    f"zero_optimization.mics_shard_size: is {width}, but the device mesh shards "
                    f"over {len(given[0])} ranks; remove this key"
                )
            return given
        if width not in (None, 1, count):
            width = self._divisor("mics_shard_size", width, count)
        width = width or count
        return [range(first, first + width) for first in range(0, count, width)]

    def _divisor(self, key: str, size: int, ranks: int) -> int:
        """A config for a large job is often tried on a small one, so too large a size passes."""
        path = f"zero_optimization.{key}"
        if size >= ranks:
            self.notes.append(f"{path}: has no effect: {size} covers all {ranks} ranks that shard")
            return ranks
        if ranks % size:
            usable = ", ".join(str(d) for d in range(1, ranks + 1) if ranks % d == 0)
            raise ConfigError(f"{path}: {size} does not divide {ranks} ranks; use one of {usable}")
        return size

    def _split(self, group: RankGroup) -> tuple[RankGroup, RankGroup]:
        """Return the hops within a node and across nodes. If one will do, it is the second."""
        ranks, place = group.ranks, group.rank
        runs = {len(list(run)) for _, run in groupby(self.nodes[other] for other in ranks)}
        local = runs.pop() if len(runs) == 1 and group.remote_count else 1
        within, across = ranks[place - place % local :][:local], ranks[place % local :: local]
        return self._group(within), self._group(across)

    def _group(self, ranks: Sequence[int]) -> RankGroup:
        remote = tuple(self.nodes[other] != self.nodes[self._rank] for other in ranks)
        return RankGroup(tuple(ranks), ranks.index(self._rank), remote, self._ring)
