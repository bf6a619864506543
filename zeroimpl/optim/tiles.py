"""The step's walk over the shards: read the next tiles, update this one, write the last ones.

    read     | 0 | 1 | 2 | 3 |
    update       | 0 | 1 | 2 | 3 |
    write            | 0 | 1 | 2 | 3 |

A tile is a run of one unit's shards. In memory on the side of the update its windows are views,
and the same walk copies nothing.

Blocks: the runs of a tile on which LAMB and Muon do their arithmetic.
"""

from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple, TypeVar

from torch import Tensor

from zeroimpl.sharding.gradients.gradient import Gradient
from zeroimpl.storage.placement import CROSSING_TILE, TILE, TILE_ALIGNMENT
from zeroimpl.storage.shard import Shard
from zeroimpl.storage.window import WHOLE

T = TypeVar("T")


class TilePart(NamedTuple):
    """What a tile holds of one parameter that is to be updated."""

    position: int
    group: int
    in_tile: slice
    last: bool
    """This rank's piece of the parameter ends in this tile."""


class Tile:
    def __init__(
        self,
        gradient: Gradient,
        state: Mapping[str, Shard],
        span: slice,
        parts: list[TilePart],
        changes_weights: bool = True,
    ) -> None:
        """Start to read."""
        self._changes_weights = changes_weights
        self.changes_state = True
        """An updater that only reads the state clears this, to spare it the way back."""
        self.changes_gradient = False
        self.unit = unit = gradient.unit
        self.start, self.parts = span.start or 0, parts
        on_host = unit.optimizer_store.on_host
        self._gradient = gradient.shard.open(span, on_host)
        self._master = unit.master.open(span, on_host)
        self._state = {key: shard.open(span, on_host) for key, shard in state.items()}
        # Only persistent weights can hold an edit that the master lacks.
        read = unit.plan.persistent
        wanted = unit.has_master and changes_weights
        self._weights = unit.shard.open(span, on_host, read) if wanted else None
        self.weights_are_blank = self._weights is not None and self._weights.is_copy and not read

    def wait(self) -> "Tensors":
        return Tensors(
            self._gradient.wait(),
            self._master.wait(),
            {key: window.wait() for key, window in self._state.items()},
            None if self._weights is None else self._weights.wait(),
        )

    def close(self, changed: bool) -> None:
        """Start to write."""
        self._gradient.close(changed and self.changes_gradient)
        for window in (self._weights, self._master):
            if window is not None:
                window.close(changed and self._changes_weights)
        for window in self._state.values():
            window.close(changed and self.changes_state)


class Tensors(NamedTuple):
    grad: Tensor
    master: Tensor
    state: dict[str, Tensor]
    weights: Tensor | None
    """None where the master is the weights, or where the weights are not to change."""


def cut(
    gradient: Gradient,
    state: Mapping[str, Shard],
    groups: Mapping[int, int],
    limit: int | None,
    changes_weights: bool = True,
) -> Iterator[Tile]:
    """Open, one after the other, the tiles that hold a piece of a parameter in `groups`."""
    unit = gradient.unit
    size = numel = unit.layout.shard_numel
    shards = (gradient.shard, unit.shard, unit.master, *state.values())
    if any(shard.needs_copy(unit.optimizer_store.on_host) for shard in shards):
        size = CROSSING_TILE if all(shard.store.in_memory for shard in shards) else TILE
    if limit:
        size = min(size, -(-limit // TILE_ALIGNMENT) * TILE_ALIGNMENT)
    tiles: dict[int, list[TilePart]] = {}
    for position, group in groups.items():
        piece = unit.pieces[position].in_shard
        for start in range(piece.start - piece.start % size, piece.stop, size):
            here = slice(max(piece.start - start, 0), min(piece.stop - start, size))
            last = piece.stop <= start + size
            tiles.setdefault(start, []).append(TilePart(position, group, here, last))
    for start, parts in tiles.items():
        span = WHOLE if size >= numel else slice(start, min(start + size, numel))
        yield Tile(gradient, state, span, parts, changes_weights)


def ahead(items: Iterable[T], distance: int) -> Iterator[T]:
    """Yield each item only after `distance` more have been made."""
    made: deque[T] = deque()
    for item in items:
        made.append(item)
        if len(made) > distance:
            yield made.popleft()
    while made:
        yield made.popleft()


HOST_BLOCK = 2**18
"""The most elements in a block on the host, so that it stays in the cache."""
DEVICE_BLOCK = 2**24
"""The same on a GPU, where it only bounds the temporaries."""


class TileBlock(NamedTuple):
    """A run of a tile with one group's settings. Between its members lies only padding."""

    group: int
    in_tile: slice
    members: list[tuple[int, slice]]
    """The positions of its parameters, and where they lie in the block."""


def blocks(parts: Iterable[TilePart], on_host: bool) -> list[TileBlock]:
    """Join small parts and cut large ones, for arithmetic that takes several operations."""
    size = HOST_BLOCK if on_host else DEVICE_BLOCK
    made: list[TileBlock] = []
    for position, group, span, _ in parts:
        for start in range(span.start, span.stop, size):
            stop = min(start + size, span.stop)
            first, members = start, []
            follows = made and (made[-1].group, made[-1].members[-1][0]) == (group, position - 1)
            if follows and stop - made[-1].in_tile.start <= size:
                first, members = made[-1].in_tile.start, made.pop().members
            members.append((position, slice(start - first, stop - first)))
            made.append(TileBlock(group, slice(first, stop), members))
    return made
