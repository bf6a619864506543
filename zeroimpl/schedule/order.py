"""A script: the list of collectives that all ranks expect in one kind of pass. Pure logic.

A script has two orders. `entries` is the order in which a rank needs them, and `order` the one in
which all ranks launch them. They differ by prefetch, which moves a gather forward:

    needed     G3  R3  G2  R2  G1  R1        G: gather, R: reduce
    launched   G3  G2  R3  G1  R2  R1        G2 is launched once G3 is needed
"""

import enum
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from difflib import SequenceMatcher
from typing import NamedTuple


class Op(enum.IntEnum):
    GATHER = 0
    REDUCE = 1
    REDUCE_WITHIN = 2
    """Over the shard group only. The replicas' sums wait for the accumulation boundary."""
    GATHER_EXACT = 3
    """For the user, outside the model's passes: from the primary shards, and not quantized."""

    @property
    def reduces(self) -> bool:
        return self in (Op.REDUCE, Op.REDUCE_WITHIN)


class Collective(NamedTuple):
    op: Op
    unit: int
    """Units are numbered across all engines of a set of ranks."""


MayPrefetch = Callable[[Collective, Sequence[Collective]], bool]
"""Given the gather in use and those after it, may they all be in memory at once?"""

_CREDIT_PER_USE = 2
_MOST_CREDIT = 16


class CollectiveOrder:
    """Learns from each pass. Every rank feeds it the same facts, so all hold the same script.

    An entry that nobody needed is not dropped at once, since serving it costs far less than
    missing it: it earns credit in each pass that uses it and loses one in each that does not.
    """

    def __init__(self, may_prefetch: MayPrefetch) -> None:
        self._may_prefetch = may_prefetch
        self._credit: list[int] = []
        self._rewrite([])

    def find(self, entry: Collective, after: int) -> int | None:
        """Return the first index of `entry` that is greater than `after`."""
        indices = self._indices.get(entry, ())
        found = bisect_right(indices, after)
        return indices[found] if found < len(indices) else None

    def learn(self, used: int, traces: Iterable[Sequence[Collective]]) -> None:
        """Take in a pass.

        Args:
            used: a bit for each index that a rank used, of the ranks that the script satisfied.
            traces: for each other rank, all that it needed, in order.
        """
        rows = [
            _Row(entry, credit, bool(used >> index & 1))
            for index, (entry, credit) in enumerate(zip(self.entries, self._credit, strict=True))
        ]
        for trace in dict.fromkeys(map(tuple, traces)):
            rows = _weave(rows, trace)
        kept = [
            (entry, min(credit + _CREDIT_PER_USE, _MOST_CREDIT) if was_used else credit - 1)
            for entry, credit, was_used in rows
            if was_used or credit > 1
        ]
        if [entry for entry, _ in kept] != self.entries:
            self._rewrite([entry for entry, _ in kept])
        self._credit = [credit for _, credit in kept]

    def _rewrite(self, entries: list[Collective]) -> None:
        self.due = self._due(entries)
        """For each index, the index whose turn it must be before this one is launched."""
        self.entries, self.digest = entries, hash(tuple(self.due))
        self._indices: dict[Collective, list[int]] = defaultdict(list)
        for index, entry in enumerate(entries):
            self._indices[entry].append(index)
        self.launches = sorted(range(len(entries)), key=lambda index: (self.due[index], index))
        self.place = {index: place for place, index in enumerate(self.launches)}

    def _due(self, entries: list[Collective]) -> list[int]:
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


def _weave(rows: list[_Row], trace: Sequence[Collective]) -> list[_Row]:
    """Insert as little as possible into `rows` to make `trace` a subsequence of them."""
    woven: list[_Row] = []
    matcher = SequenceMatcher(a=[row.entry for row in rows], b=trace, autojunk=False)
    for verdict, start, stop, trace_start, trace_stop in matcher.get_opcodes():
        if verdict == "equal":
            woven += [row._replace(used=True) for row in rows[start:stop]]
        else:
            woven += rows[start:stop]
            woven += [_Row(entry, 0, True) for entry in trace[trace_start:trace_stop]]
    return woven
