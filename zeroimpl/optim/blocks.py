"""Blocks: the runs of a tile on which LAMB and Muon do their arithmetic."""

from collections.abc import Iterable
from typing import NamedTuple

from zeroimpl.optim.tiles import Part

HOST_BLOCK = 2**18
"""The most elements in a block on the host, so that it stays in the cache."""
DEVICE_BLOCK = 2**24
"""The same on a GPU, where it only bounds the temporaries."""


class Block(NamedTuple):
    """A run of a tile with one group's settings. Between its members lies only padding."""

    group: int
    in_tile: slice
    members: list[tuple[int, slice]]
    """The positions of its parameters, and where they lie in the block."""


def blocks(parts: Iterable[Part], on_host: bool) -> list[Block]:
    """Join small parts and cut large ones, for arithmetic that takes several operations."""
    size = HOST_BLOCK if on_host else DEVICE_BLOCK
    made: list[Block] = []
    for position, group, span, _ in parts:
        for start in range(span.start, span.stop, size):
            stop = min(start + size, span.stop)
            first, members = start, []
            follows = made and (made[-1].group, made[-1].members[-1][0]) == (group, position - 1)
            if follows and stop - made[-1].in_tile.start <= size:
                first, members = made[-1].in_tile.start, made.pop().members
            members.append((position, slice(start - first, stop - first)))
            made.append(Block(group, slice(first, stop), members))
    return made
