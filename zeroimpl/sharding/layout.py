"""Where each parameter lies in a unit's flat buffer. It deals in integers only.

Here are three parameters on two ranks. The dots are padding, which is always zero:

    | a a a a a . | b b b b b b b b b b . . | c c c . . . |      the full buffer
    |          rank 0          |          rank 1          |      the shards

Each parameter starts on a multiple of `ALIGNMENT`, and so does each shard. Unlike in FSDP2, which
splits every parameter across all ranks, the buffer is split as a whole. So a parameter may lie in
one shard or span several, and a shard may hold nothing but padding.
"""

from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

ALIGNMENT = 32
"""In elements: a cache line of 16-bit weights."""


class ShardPiece(NamedTuple):
    """The part of one parameter that one rank owns."""

    in_parameter: slice
    in_shard: slice

    @property
    def length(self) -> int:
        return self.in_shard.stop - self.in_shard.start


def _round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


class Layout:
    """The offsets of parameters of `numels` elements, in a buffer that splits into equal `shards`.

    The last parameter's padding stops at `end`. The padding from there to `numel` only evens out
    the shards, and is long if there are many.

    Args:
        block: the size of a codec's blocks, none of which may span two parameters.
        parts: each shard must divide into this many parts, of whole blocks.
    """

    def __init__(self, numels: Sequence[int], shards: int, block: int = 1, parts: int = 1) -> None:
        alignment = max(ALIGNMENT, block)
        self.numels = list(numels)
        *self.offsets, self.end = accumulate((_round_up(n, alignment) for n in numels), initial=0)
        self.numel = _round_up(self.end, alignment * shards * parts)
        self.shard_numel = self.numel // shards

    def piece(self, index: int, rank: int) -> ShardPiece:
        """Intersect a parameter with a rank's shard. The piece may be empty."""
        offset, first = self.offsets[index], rank * self.shard_numel
        start = max(offset, first)
        stop = min(offset + self.numels[index], first + self.shard_numel)
        if start >= stop:
            return ShardPiece(slice(0, 0), slice(0, 0))
        return ShardPiece(slice(start - offset, stop - offset), slice(start - first, stop - first))

    def index_at(self, position: int) -> int:
        """Return the index of the parameter that an offset in the full buffer belongs to."""
        return bisect_right(self.offsets, position) - 1

    def padding(self) -> list[int]:
        """List the positions before `end` that belong to no parameter."""
        ends = [*self.offsets[1:], self.end]
        spans = zip(self.offsets, self.numels, ends, strict=True)
        return [position for offset, numel, end in spans for position in range(offset + numel, end)]
