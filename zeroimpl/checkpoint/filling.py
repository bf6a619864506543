"""Copying saved tensors into this rank's shards."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from torch import Tensor

from zeroimpl.checkpoint.contents import Checkpoint, Entry, Series, chunks
from zeroimpl.checkpoint.engine_state import order_of
from zeroimpl.sharding.parameters.info import ParamInfo
from zeroimpl.sharding.runtime import Runtime
from zeroimpl.sharding.unit import Unit
from zeroimpl.storage.shard import Shard


class PieceSource(NamedTuple):
    """Where a checkpoint has this rank's piece of a parameter's weight, gradient or state.

    Usually the piece is one interval of the series, and is read a chunk at a time. If the parameter
    was saved in another memory format, such as channels-last, the piece is scattered over the
    series, so the whole tensor is read and rearranged.
    """

    info: ParamInfo
    entry: Entry
    series: Series

    def needed(self) -> Series:
        """Return the part of the series that `read` reads."""
        piece = self.info.unit.pieces[self.info.position]
        return self.series if self._is_scattered() else self.series.cut(piece.in_parameter)

    def read(self, checkpoint: Checkpoint) -> Iterator[tuple[slice, Tensor]]:
        """Yield spans of the shard, each with the elements that belong there."""
        unit, index = self.info
        piece = unit.pieces[index]
        if self._is_scattered():
            whole = self.entry.shaped(checkpoint.read(self.series))
            yield piece.in_shard, unit.flatten(index, whole)[piece.in_parameter]
            return
        for there, here in zip(chunks(piece.in_parameter), chunks(piece.in_shard), strict=True):
            yield here, checkpoint.read(self.series.cut(there))

    def copy_to(self, checkpoint: Checkpoint, *shards: Shard, factor: float = 1.0) -> None:
        for span, values in self.read(checkpoint):
            for shard in shards:
                shard.write(values if factor == 1 else values * factor, span)

    def _is_scattered(self) -> bool:
        piece = self.info.unit.pieces[self.info.position]
        return piece.length > 0 and not self.entry.has_order(order_of(self.info))


@contextmanager
def overwriting_weights(infos: Iterable[ParamInfo], *others: Runtime) -> Iterator[list[Runtime]]:
    """Let a block overwrite these parameters' shards. Enter it on every rank.

    Before the block, gathered units are released and pending edits are written back. After it, the
    units that have to stay in memory are gathered again, so that they show the new weights. Yields
    the runtimes that own the parameters, and the `others`, whose units are released too.
    """
    changed: dict[Unit, list[int]] = {}
    for unit, position in infos:
        changed.setdefault(unit, []).append(position)
    runtimes = list(dict.fromkeys([*(unit.owner for unit in changed), *others]))
    staying = {runtime: runtime.gatherer.release_all() for runtime in runtimes}
    for unit in changed:
        unit.wait()
        unit.sync_master()
    yield runtimes
    for unit, positions in changed.items():
        unit.finish_update(positions, wait=True)
    for runtime, units in staying.items():
        runtime.gatherer.refresh(units)
