"""The learnt order: the collectives that all ranks expect in one kind of pass. Pure logic.

An order lists its collectives twice. `entries` has them as a rank needs them, and `launches` as all
ranks launch them. The two differ by prefetch, which launches a gather while an earlier one is still
in use. For the backward of three blocks, with room to prefetch one unit:

    index      0   1   2   3   4   5
    entries    G3  R3  G2  R2  G1  R1        G: all-gather, R: reduce-scatter
    due        0   1   0   3   2   5         G2 is due as soon as a rank needs G3
    launches   G3  G2  R3  G1  R2  R1        the entries, sorted by when they are due
"""

import enum
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from difflib import SequenceMatcher
from typing import NamedTuple


class Op(enum.IntEnum):
    """What a collective does to its unit."""

    GATHER = 0
    REDUCE = 1
    REDUCE_WITHIN = 2
    """Reduce over the shard group only. Replicas are added up at the accumulation boundary."""
    GATHER_EXACT = 3
    """A gather for the script, outside forward and backward. It bypasses ZeRO++: it reads the
    primary shards, and does not quantize them.
    """
    REDUCE_WHOLE = 4
    """`REDUCE`, with a split unit's gradients of the whole shape: see Note [Whole gradients]."""
    GATHER_DEFERRED = 5
    """A persistent unit's gather after its update: see Note [Deferred gathers in the schedule]."""

    MODEL = 6
    """The roll call before a split layer's own collective: see Note [Model collectives]."""
    MODEL_INFERENCE = 7
    """The same in a forward without gradients, with which a peer can help."""
    MODEL_CONFLICT = 8
    """Never launched. A group asks for it if its ranks have entered for different calls."""
    MODEL_UNEVENLY_FROZEN = 9
    """Nor is this. A group asks for it if its ranks have frozen different weights of the layer."""

    @property
    def is_models(self) -> bool:
        return self >= Op.MODEL

    @property
    def reduces(self) -> bool:
        return self in (Op.REDUCE, Op.REDUCE_WITHIN, Op.REDUCE_WHOLE)


class Collective(NamedTuple):
    """One entry of an order."""

    op: Op
    unit: int
    """The number of a unit or of a model collective. It is unique on one set of ranks."""


MayPrefetch = Callable[[Collective, Sequence[Collective]], bool]
"""Given the gather in use and those that follow it, says whether all may be in memory at once."""

_CREDIT_PER_USE = 2
_MAX_CREDIT = 16


class CollectiveOrder:
    """The collectives of one kind of pass, learnt from the earlier passes of that kind.

    `CollectiveSchedule` owns it. Every rank calls `learn` with the same arguments, so all ranks
    hold the same order. It covers what any rank has needed, so one rank may use only a part of it.

    An entry that no rank needed is not dropped at once, because launching it in vain costs far less
    than the votes that a missing entry takes. Instead, an entry earns credit in each pass that uses
    it, loses one credit in each pass that does not, and is dropped when it has none left.
    """

    def __init__(self, may_prefetch: MayPrefetch) -> None:
        self._may_prefetch = may_prefetch
        self._credit: list[int] = []
        self._set_entries([])

    def find(self, entry: Collective, after: int) -> int | None:
        """Return the first index of `entry` that is greater than `after`."""
        indices = self._indices.get(entry, ())
        found = bisect_right(indices, after)
        return indices[found] if found < len(indices) else None

    def learn(self, used: int, sequences: Iterable[Sequence[Collective]]) -> None:
        """Update the order with what the ranks needed in the pass that has just ended.

        Args:
            used: a bit for each index that was used by a rank that found all it needed in the
                order.
            sequences: for each of the other ranks, all the collectives that it needed, in order.
        """
        rows = [
            _Row(entry, credit, bool(used >> index & 1))
            for index, (entry, credit) in enumerate(zip(self.entries, self._credit, strict=True))
        ]
        for needed in dict.fromkeys(map(tuple, sequences)):
            rows = _merge(rows, needed)
        kept = [
            (entry, min(credit + _CREDIT_PER_USE, _MAX_CREDIT) if was_used else credit - 1)
            for entry, credit, was_used in rows
            if was_used or credit > 1
        ]
        if [entry for entry, _ in kept] != self.entries:
            self._set_entries([entry for entry, _ in kept])
        self._credit = [credit for _, credit in kept]

    def _set_entries(self, entries: list[Collective]) -> None:
        self.due = self._find_due(entries)
        """For each entry, the index that a rank must have reached before it launches the entry."""
        self.entries, self.digest = entries, hash(tuple(self.due))
        self._indices: dict[Collective, list[int]] = defaultdict(list)
        for index, entry in enumerate(entries):
            self._indices[entry].append(index)
        self.launches = sorted(range(len(entries)), key=lambda index: (self.due[index], index))
        self.place = {index: place for place, index in enumerate(self.launches)}

    def _find_due(self, entries: list[Collective]) -> list[int]:
        """Make each gather due at the earliest gather from which `may_prefetch` allows it.

        A reduction is due at its own index, since its gradients do not exist before.
        """
        due = list(range(len(entries)))
        indices = [index for index, entry in enumerate(entries) if entry.op is Op.GATHER]
        gathers = [entries[index] for index in indices]
        first = 0
        for last, index in enumerate(indices):
            while first < last:
                if self._may_prefetch(gathers[first], gathers[first + 1 : last + 1]):
                    break
                first += 1
            due[index] = indices[first]
        return due


class _Row(NamedTuple):
    entry: Collective
    credit: int
    used: bool


def _merge(rows: list[_Row], needed: Sequence[Collective]) -> list[_Row]:
    """Insert entries into `rows` until `needed` is a subsequence, and mark those rows as used.

    This is a diff that never deletes: rows A B C and needs A X C give A B X C, with B unused.
    """
    merged: list[_Row] = []
    matcher = SequenceMatcher(a=[row.entry for row in rows], b=needed, autojunk=False)
    for tag, start, stop, first, last in matcher.get_opcodes():
        if tag == "equal":
            merged += [row._replace(used=True) for row in rows[start:stop]]
        else:
            merged += rows[start:stop]
            merged += [_Row(entry, 0, True) for entry in needed[first:last]]
    return merged
