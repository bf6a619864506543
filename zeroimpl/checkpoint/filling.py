"""From a checkpoint's series into this rank's shards."""

from collections.abc import Iterator
from dataclasses import dataclass

from torch import Tensor

from zeroimpl.checkpoint.contents import Checkpoint, Entry, Series, chunks
from zeroimpl.checkpoint.job import order_of
from zeroimpl.sharding.home import Home
from zeroimpl.storage.shard import Shard


@dataclass
class Source:
    """The part of one series that belongs to this rank's piece of a parameter."""

    home: Home
    entry: Entry
    series: Series

    def needed(self) -> Series:
        piece = self.home.unit.pieces[self.home.position]
        if piece.length and not self._lies_alike():
            return self.series
        return self.series.cut(piece.in_parameter)

    def read(self, checkpoint: Checkpoint) -> Iterator[tuple[slice, Tensor]]:
        """Yield spans of the shard, with their elements."""
        unit, index = self.home
        piece = unit.pieces[index]
        if piece.length and not self._lies_alike():  # the piece is scattered over the saved tensor
            whole = self.entry.shaped(checkpoint.read(self.series))
            yield piece.in_shard, unit.flatten(index, whole)[piece.in_parameter]
            return
        shift = piece.in_shard.start - piece.in_parameter.start
        for span in chunks(piece.in_parameter):
            yield (
                slice(span.start + shift, span.stop + shift),
                checkpoint.read(self.series.cut(span)),
            )

    def copy_to(self, checkpoint: Checkpoint, *shards: Shard, factor: float = 1.0) -> None:
        for span, values in self.read(checkpoint):
            for shard in shards:
                shard.write(values if factor == 1 else values * factor, span)

    def _lies_alike(self) -> bool:
        return self.entry.lies_in(order_of(self.home))
