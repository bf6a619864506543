"""The secondary shard: gathered weights, kept split over a few near ranks to gather again.

Note [Secondary]
    Which shard a gather reads must be the same on all ranks, so `valid` changes only with what
    all ranks do together. A gather from the primary shards sets it. A step or a load clears it.

    An edit is known to one rank. That rank writes it to both of its shards, which serves for the
    rest of the pass. It tells its peers in the first vote of the next one, and all clear `valid`.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from torch import Tensor

from zeroimpl.comm.collectives import Transfer
from zeroimpl.storage.shard import Shard


class Secondary:
    def __init__(self, shard: Shard, span: slice) -> None:
        """`span` is where it lies in the full buffer."""
        self.shard, self._span = shard, span
        self.valid = False
        self._filling = Transfer()

    def fill_after(self, gather: Transfer, full: Tensor) -> Transfer:
        """Return a transfer that also keeps this rank's part of what a gather brings."""
        self._filling.wait()
        self._filling = Transfer([gather.wait, partial(self._write, full, 0)])
        self.valid = True
        return self._filling

    @contextmanager
    def copying_to(self, full: Tensor) -> Iterator[None]:
        """See `Shard.copying_to`."""
        self._filling.wait()
        self.shard.store.bridge.settle()
        with self.shard.copying_to(full[self._span]):
            yield

    def follow(self, values: Tensor, offset: int = 0) -> None:
        """Take this rank's part of an edit, which begins at an offset of the full buffer."""
        self._filling.wait()
        self._write(values, offset)

    def _write(self, values: Tensor, offset: int) -> None:
        first = self._span.start
        start, stop = max(offset, first), min(offset + len(values), self._span.stop)
        if start < stop:
            window = self.shard.open(slice(start - first, stop - first), on_host=False, read=False)
            window.wait().copy_(values[start - offset : stop - offset])
            window.close(changed=True)
