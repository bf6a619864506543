"""What a rank alone carries from step to step, such as the errors of compression.

It follows the units and the ranks, and no other layout has a use for it. So a rank saves it as one
run of bytes, under a checksum of the layout.
"""

from collections.abc import Iterator

import torch
import xxhash
from torch import Tensor

from zeroimpl.checkpoint.contents import Checkpoint, Run, Series, chunks
from zeroimpl.checkpoint.job import Job, plain_name
from zeroimpl.checkpoint.rank_file import Record
from zeroimpl.sharding.unit import Unit
from zeroimpl.storage.shard import Shard


class Carried:
    def __init__(self, job: Job) -> None:
        found = {
            (_describe(unit), key, shard.numel, str(shard.dtype)): shard
            for unit, gradient in job.runtime.reducer.gradients.items()
            for key, shard in gradient.carried.items()
        }
        described = sorted(found)
        self.shards: list[Shard] = [found[one] for one in described]
        self.nbytes = sum(shard.numel * shard.dtype.itemsize for shard in self.shards)
        self.layout = xxhash.xxh3_64_hexdigest(repr((_setting(job), described)).encode())

    def record(self) -> Record:
        in_memory = all(shard.store.in_memory for shard in self.shards)
        return Record(self.nbytes, torch.uint8, self._chunks, in_memory)

    def find(self, checkpoint: Checkpoint, rank: int) -> Run | None:
        """Return what a rank saved, if that was in this layout."""
        run = checkpoint.carried(rank, self.layout)
        return run if run is not None and run.nbytes == self.nbytes else None

    def fill(self, checkpoint: Checkpoint, run: Run | None) -> None:
        """Without a run, start from zeros."""
        offset = 0
        for shard in self.shards:
            nbytes = shard.numel * shard.dtype.itemsize
            for span in chunks(slice(0, shard.numel)):
                if run is None:
                    shard.write(0, span)
                else:
                    saved = Series(shard.dtype, (Run(run.file, run.offset + offset, nbytes),))
                    shard.write(checkpoint.read(saved.cut(span)), span)
            offset += nbytes

    def _chunks(self) -> Iterator[Tensor]:
        for shard in self.shards:
            for span in chunks(slice(0, shard.numel)):
                with shard.viewing(span) as tensor:
                    yield tensor


def _setting(job: Job) -> tuple[object, ...]:
    """Besides the units, what gives the carried elements their meaning."""
    optimizer = job.stepper and job.stepper.updater.optimizer
    topology = job.runtime.resources.mesh.topology
    groups = topology.everyone, topology.shard, topology.within
    return *(group.size for group in groups), type(optimizer).__name__


def _describe(unit: Unit) -> str:
    members = zip(unit.plan.parameters, unit.strides, strict=True)
    return repr([(plain_name(p.name), tuple(p.shape), tuple(strides)) for p, strides in members])
