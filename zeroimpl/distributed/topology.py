"""Which ranks form which groups, and how many bytes each collective sends.

The ranks form a grid. A row shards the model, and a column holds copies of one shard:

                     node 0   node 1   node 2   node 3
    shard group     | 0  1  |  2  3 |                        mics_shard_size 4
    its replica                       | 4  5  |  6  7 |

For rank 1, `shard` is (0, 1, 2, 3) and `replicate` is (1, 5). A hierarchical collective of the
shard group has two phases, one `within` the node (0, 1) and one `across` nodes (1, 3), so that no
element is sent between two nodes twice. At stage 0 each row is one rank. Plain ZeRO has one row.

This module does not import torch. The engine's counters, `forecast` and the estimator all take
their traffic figures from it.
"""

import enum
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import groupby
from typing import NamedTuple

from zeroimpl.config import Config, ConfigError
from zeroimpl.config.schema import ZeroOptimization
from zeroimpl.distributed.mesh import EXPERT, REPLICATE, SEQUENCE, SHARD, Mesh

BLOCK = 64
"""The number of elements that share a scale when they are quantized."""
WEIGHT_BITS, GRADIENT_BITS = 8, 4


class Packing(NamedTuple):
    """The compression of a codec: each `block` elements are encoded as `row` bytes."""

    block: int
    row: int

    def nbytes(self, numel: int) -> int:
        return numel // self.block * self.row


def quantized(bits: int) -> Packing:
    """Return the packing of the built-in codec: the codes, and two bytes for their scale."""
    return Packing(BLOCK, BLOCK * bits // 8 + 2)


class Packings(NamedTuple):
    """The packing for each kind of traffic. It mirrors `codecs.Codecs`."""

    weights: Packing = quantized(WEIGHT_BITS)
    gradients: Packing = quantized(GRADIENT_BITS)
    sums: Packing = quantized(WEIGHT_BITS)
    """For gradients that have been summed, when they are gathered back to all replicas."""


class Route(enum.Enum):
    """How a unit is gathered: from its shards, exact or quantized, or from its secondary shards."""

    EXACT = enum.auto()
    QUANTIZED = enum.auto()
    SECONDARY = enum.auto()


@dataclass(frozen=True)
class Sent:
    """The bytes that one rank sends, and how many of them go to other nodes."""

    total: int = 0
    internode: int = 0

    def __add__(self, other: "Sent") -> "Sent":
        return Sent(self.total + other.total, self.internode + other.internode)

    def __mul__(self, times: int) -> "Sent":
        return Sent(self.total * times, self.internode * times)


@dataclass(frozen=True)
class RankGroup:
    """A group of ranks as this rank sees it. Its methods return what a collective sends."""

    ranks: tuple[int, ...]
    rank: int
    """This rank's index in `ranks`."""
    remote: tuple[bool, ...]
    """For each of `ranks`, whether it is on another node than this rank."""
    ring: bool
    """Whether slices are passed around a ring, as in NCCL, or sent to each rank directly."""

    @property
    def size(self) -> int:
        return len(self.ranks)

    @cached_property
    def remote_count(self) -> int:
        return sum(self.remote)

    def spread(self, nbytes: int) -> Sent:
        """Return what an all-gather or a reduce-scatter of a full buffer of `nbytes` sends."""
        return self._around_the_ring(nbytes) if self.ring else self.all_to_all(nbytes)

    def all_reduce(self, nbytes: int) -> Sent:
        return self._around_the_ring(nbytes) * 2

    def all_to_all(self, nbytes: int) -> Sent:
        return Sent(nbytes - nbytes // self.size, nbytes // self.size * self.remote_count)

    def uneven(self, nbytes: Sequence[int]) -> Sent:
        """Return what an all-to-all sends that has `nbytes[r]` bytes for rank r."""
        far = (size for size, remote in zip(nbytes, self.remote, strict=True) if remote)
        return Sent(sum(nbytes) - nbytes[self.rank], sum(far))

    def _around_the_ring(self, nbytes: int) -> Sent:
        total = nbytes - nbytes // self.size
        return Sent(total, total * self.remote[(self.rank + 1) % self.size])


class SplitTopology(NamedTuple):
    """The ranks of parameters that are split along one dimension: see Note [Split parameters]."""

    whole: "Topology"
    """Its shard group holds one copy of the whole tensors."""
    local: "Topology"
    """Of the ranks that compute with the same local tensors as this one."""
    group: RankGroup
    """The ranks that compute a layer together with this one."""
    groups: Sequence[Sequence[int]]
    """All such groups."""


class Topology:
    """The groups that one rank belongs to, and the kinds of collective that the config asks for.

    It is computed once, without communication, and does not change. `CommContext` connects its
    groups, and the planner reads the alignment that quantization requires from it.
    """

    def __init__(
        self,
        config: Config,
        rank: int,
        nodes: Sequence[Hashable],
        ring: bool,
        given: Mesh | None = None,
        packings: Packings = Packings(),  # noqa: B008
    ) -> None:
        """`nodes` names each rank's node. `given` is from a `DeviceMesh` or an `mpu`."""
        zero, count = config.zero_optimization, len(nodes)
        if per_node := config.zeroimpl.ranks_per_node:
            nodes = [other // per_node for other in range(count)]
        self._rank, self.nodes, self._ring = rank, nodes, ring
        self._packings = packings
        self.notes: list[str] = []
        """Warnings about config keys that have no effect on these ranks."""

        self.mesh = mesh = self._mesh(config, given)
        self.grid = grid = mesh.groups(SHARD)
        """The shard groups."""
        self._splits: dict[tuple[str, int], SplitTopology] = {}
        row = mesh.group_of(rank, SHARD)
        place = row.index(rank)
        self.everyone, self.shard = self._group(sorted(mesh.ranks)), self._group(row)
        self.replicate = self._group(mesh.group_of(rank, REPLICATE))

        self.within, self.across = self._by_node(self.shard)
        self.replicas_within, self.replicas_across = self._by_node(self.replicate)
        local = self.within.size
        self.hierarchical = zero.mics_hierarchical_params_gather and local > 1
        """Whether exact gathers and reductions are hierarchical."""
        if zero.mics_hierarchical_params_gather and zero.stage and local == 1:
            why = "has one rank on each node, or nodes of unequal size"
            self.notes.append(
                "zero_optimization.mics_hierarchical_params_gather: has no effect: the shard group "
                + (why if self.shard.remote_count else "lies within one node")
            )

        self.secondary: RankGroup | None = None
        """The ranks among which ZeRO++ keeps a second copy of the weights, to gather from."""
        if zero.stage == 3 and zero.zero_hpz_partition_size > 1:
            size = self._divisor("zero_hpz_partition_size", zero.zero_hpz_partition_size, len(row))
            if size < len(row):
                self.secondary = self._group(row[place - place % size :][:size])

        self.quantizes_weights = zero.zero_quantized_weights and zero.stage == 3 and len(row) > 1
        # Gradients are quantized only between nodes, unless the whole job is on one node.
        wanted, one_node = zero.zero_quantized_gradients, not self.everyone.remote_count
        self.quantizes_replicas = wanted and len(grid) > 1
        self.quantizes_replicas &= one_node or self.replicate.remote_count > 0
        self.quantizes_across = wanted and len(row) > 1
        self.quantizes_across &= (one_node and len(grid) == 1) or self.shard.remote_count > 0

        self.block = max(each.block for each in packings) if self.quantizes_weights or wanted else 1
        """Every parameter must start at a multiple of this many elements."""
        self.parts = len(grid) if wanted else 1
        """Every shard must divide into this many equal parts, each of whole blocks."""

    def split(self, dimension: str, ways: int) -> SplitTopology:
        """Return the groups of parameters that are split `ways` ways, on a borrowed dimension.

        Their collectives are flat and exact. ZeRO++ and hierarchical ones are for the other units.
        """
        if (dimension, ways) not in self._splits:
            mesh, rank = self.mesh.borrow(dimension, ways), self._rank
            flat = Config(zero_optimization=ZeroOptimization(stage=3))
            alike = set(mesh.group_of(rank, REPLICATE, SHARD))
            grids = mesh.groups(SHARD, dimension), [g for g in mesh.groups(SHARD) if g[0] in alike]
            whole, local = (
                Topology(flat, rank, self.nodes, self._ring, Mesh.of_rows(rows)) for rows in grids
            )
            group = self._group(mesh.group_of(rank, dimension))
            self._splits[dimension, ways] = SplitTopology(
                whole, local, group, mesh.groups(dimension)
            )
        return self._splits[dimension, ways]

    def model_groups(self, dimension: str, ways: int) -> tuple[RankGroup, Sequence[Sequence[int]]]:
        """Return the ranks that compute a layer together with this one, and all such groups."""
        if dimension != SEQUENCE:
            split = self.split(dimension, ways)
            return split.group, split.groups
        groups = self.mesh.sequence_groups
        return self._group(groups[self.mesh.data_rank(self._rank)]), groups

    def gather(self, numel: int, itemsize: int, route: Route) -> Sent:
        """Return what this rank sends in the all-gather of a unit of `numel` elements."""
        if route is Route.SECONDARY:
            assert self.secondary is not None
            return self.secondary.spread(numel * itemsize)
        if route is Route.EXACT and not self.hierarchical:
            return self.shard.spread(numel * itemsize)
        nbytes = numel * itemsize if route is Route.EXACT else self._packings.weights.nbytes(numel)
        return self.across.spread(nbytes // self.within.size) + self.within.spread(nbytes)

    def reduce(self, numel: int, itemsize: int, quantizable: bool, replicas: bool) -> Sent:
        """Return what this rank sends in the reduction of a gradient of `numel` elements.

        Without `replicas`, the sum covers only the shard group. The phases are those of
        `HierarchicalCollectives._reduce`.
        """
        column, part = numel // self.within.size, numel // self.shard.size
        _, gradients, sums = self._packings
        sent = self.within.spread(numel * itemsize)
        if quantizable and self.quantizes_across:
            sent += self.across.all_to_all(gradients.nbytes(column))
        elif self.hierarchical:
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
        """Count the elements of a gradient that enter a quantized phase, over both such phases."""
        column = numel // self.within.size
        part = numel // self.shard.size // self.replicas_within.size
        return column * self.quantizes_across + part * self.quantizes_replicas

    def _mesh(self, config: Config, given: Mesh | None) -> Mesh:
        """Return the engine's mesh: the user's as far as that goes, and the config's beyond."""
        mesh = Mesh.of_rows(self._rows(config, given))
        if given is not None and EXPERT in given.names:
            mesh = replace(mesh, expert_groups=tuple(given.groups(EXPERT)))
        if given is not None and given.sequence_groups:
            groups = given.sequence_groups
            return replace(mesh, sequence_groups=groups, script_slices=given.script_slices)
        count, size = len(self.nodes), config.sequence_parallel_size
        config.data_size(count)  # which raises unless the size divides the ranks
        groups = tuple(tuple(range(first, first + size)) for first in range(0, count, size))
        return replace(mesh, sequence_groups=groups) if size > 1 else mesh

    def _rows(self, config: Config, given: Mesh | None) -> Sequence[Sequence[int]]:
        zero, count = config.zero_optimization, len(self.nodes)
        width = zero.mics_shard_size if zero.stage else 1
        if given is not None and REPLICATE in given.names and zero.stage:
            rows = given.groups(SHARD, EXPERT)
            if width not in (None, len(rows[0])):
                raise ConfigError(
                    f"zero_optimization.mics_shard_size: is {width}, but the device mesh shards "
                    f"over {len(rows[0])} ranks; remove this key"
                )
            return rows
        if width not in (None, 1, count):
            width = self._divisor("mics_shard_size", width, count)
        width = width or count
        return [range(first, first + width) for first in range(0, count, width)]

    def _divisor(self, key: str, size: int, ranks: int) -> int:
        """Check that a group size from the config divides `ranks`, and return the size to use.

        A config for a large job is often tried on a small one, so a size that is too large only
        warns.
        """
        path = f"zero_optimization.{key}"
        if size >= ranks:
            self.notes.append(f"{path}: has no effect: {size} covers all {ranks} ranks that shard")
            return ranks
        if ranks % size:
            usable = ", ".join(str(d) for d in range(1, ranks + 1) if ranks % d == 0)
            raise ConfigError(f"{path}: {size} does not divide {ranks} ranks; use one of {usable}")
        return size

    def _by_node(self, group: RankGroup) -> tuple[RankGroup, RankGroup]:
        """Return the groups of the intra-node and the inter-node phase.

        If the group lies on one node, or its nodes have unequal numbers of ranks, the first is this
        rank alone and the second is the whole group.
        """
        ranks, place = group.ranks, group.rank
        runs = {len(list(run)) for _, run in groupby(self.nodes[other] for other in ranks)}
        local = runs.pop() if len(runs) == 1 and group.remote_count else 1
        within, across = ranks[place - place % local :][:local], ranks[place % local :: local]
        return self._group(within), self._group(across)

    def _group(self, ranks: Sequence[int]) -> RankGroup:
        remote = tuple(self.nodes[other] != self.nodes[self._rank] for other in ranks)
        return RankGroup(tuple(ranks), ranks.index(self._rank), remote, self._ring)
