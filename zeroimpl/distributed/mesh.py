"""`Mesh`: an engine's ranks as a grid with named dimensions. It does not import torch.

Config keys, an `mpu` and a user's `DeviceMesh` all become one of these. Its dimensions are

    replicate   ranks that hold the same shard, as at stage 0 and under hybrid sharding
    shard       ranks across which ZeRO shards a unit

A kind of parallelism that splits some parameters *borrows* a dimension from those two, for these
parameters only. On eight ranks, with experts split two ways:

    dense parameters   shard (0 1 2 3 4 5 6 7)
    experts            shard (0 2 4 6) for the first half, and (1 3 5 7) for the second
                       expert (0 1) (2 3) (4 5) (6 7), the groups that exchange tokens

The last dimension varies fastest, so its groups are neighbours, and usually share a node. A user's
mesh may choose other expert groups. The dense parameters' ranks keep their order all the same.

Sequence parallelism splits tokens and no parameter, so it leaves these dimensions as they are:
ZeRO shards over all ranks. It only gathers them into `sequence_groups`, each of which works on one
batch, and so counts as one data-parallel rank.

A user's mesh comes to `Topology` as a `Mesh` too, with its dimensions in the user's order. If it
has no `replicate`, the config says which of its ranks shard and which replicate.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain, product
from math import gcd, prod

REPLICATE, SHARD, EXPERT, SEQUENCE = "replicate", "shard", "expert", "sequence"


@dataclass(frozen=True)
class Mesh:
    """`ranks` in row-major order, along dimensions with these `names` and `sizes`."""

    ranks: tuple[int, ...]
    names: tuple[str, ...]
    sizes: tuple[int, ...]
    expert_groups: tuple[tuple[int, ...], ...] = ()
    """Those that the user has chosen, if any. `borrow` then lends no others."""
    sequence_groups: tuple[tuple[int, ...], ...] = ()
    """The ranks that share each batch, in the order of their tokens. Empty if no two do."""
    script_slices: bool = False
    """The script gives each rank its tokens. Otherwise the engine does: see Note [Whole loss]."""

    @classmethod
    def of_rows(cls, rows: Sequence[Sequence[int]]) -> "Mesh":
        """Make the mesh in which each row is a shard group."""
        ranks = tuple(rank for row in rows for rank in row)
        return cls(ranks, (REPLICATE, SHARD), (len(rows), len(rows[0])))

    @property
    def expert_size(self) -> int | None:
        """The size of the expert groups, if the user has chosen them."""
        return len(self.expert_groups[0]) if self.expert_groups else None

    @property
    def sequence_size(self) -> int:
        return len(self.sequence_groups[0]) if self.sequence_groups else 1

    @property
    def data_size(self) -> int:
        """The number of different batches that the ranks work on at once."""
        return len(self.ranks) // self.sequence_size

    def data_rank(self, rank: int) -> int:
        """Return which of those batches is this rank's."""
        return next((n for n, group in enumerate(self.sequence_groups) if rank in group), rank)

    @property
    def loss_copies(self) -> int:
        """How many ranks have each loss. Those of a script's slices add up to their batch's."""
        return 1 if self.script_slices else self.sequence_size

    def gradient_share(self, mean: bool) -> float:
        """Return the factor on each rank's gradient by which they add up to the sum or mean."""
        return 1 / (self.loss_copies * (self.data_size if mean else 1))

    def size(self, name: str) -> int:
        return self.sizes[self.names.index(name)]

    def groups(self, *names: str) -> list[tuple[int, ...]]:
        """Divide the ranks into the groups whose members differ only along these dimensions."""
        groups: dict[tuple[int, ...], list[int]] = {}
        others = [axis for axis, name in enumerate(self.names) if name not in names]
        for rank, place in zip(self.ranks, product(*map(range, self.sizes)), strict=True):
            groups.setdefault(tuple(place[axis] for axis in others), []).append(rank)
        return [tuple(group) for group in groups.values()]

    def group_of(self, rank: int, *names: str) -> tuple[int, ...]:
        return next(group for group in self.groups(*names) if rank in group)

    def can_lend(self, size: int) -> bool:
        """Return whether `borrow` can make a dimension of this size."""
        if self.expert_groups:
            return size in (1, self.expert_size)
        shard = self.size(SHARD)
        return shard % size == 0 or (size % shard == 0 and prod(self.sizes) % size == 0)

    def borrow(self, name: str, size: int) -> "Mesh":
        """Add a last dimension, with ranks from `shard`, and beyond that from `replicate`."""
        assert self.names == (REPLICATE, SHARD) and self.can_lend(size)
        ranks = self.ranks
        if size == self.expert_size:
            group_of = {rank: group for group in self.expert_groups for rank in group}
            ranks = tuple(chain(*dict.fromkeys(group_of[rank] for rank in ranks)))
        shard = self.size(SHARD) // gcd(self.size(SHARD), size)
        sizes = len(ranks) // (shard * size), shard, size
        return Mesh(ranks, (REPLICATE, SHARD, name), sizes)

    def __str__(self) -> str:
        text = " x ".join(f"{n} {size}" for n, size in zip(self.names, self.sizes, strict=True))
        if list(self.ranks) != sorted(self.ranks):
            text += f", of the ranks {list(self.ranks)}"
        if self.expert_groups:
            text += f", with the expert groups {[list(group) for group in self.expert_groups]}"
        if self.sequence_groups:
            text += f", with the sequence groups {[list(group) for group in self.sequence_groups]}"
            text += ", which the script slices" * self.script_slices
        return text
