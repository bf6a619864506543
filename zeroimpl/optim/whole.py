"""Applying a function to whole gradients, which lie in pieces. Each is worked on by one rank.

A round, in a shard group of two ranks with the tensors a and b:

                 rank 0       rank 1
    pieces       a0  b0       a1  b1
    all-to-all   a0  a1       b0  b1
    function     A0  A1       B0  B1
    all-to-all   A0  B0       A1  B1

Replicas hold the same gradients, so each works on other tensors, and an all-gather between them
ends the round. They all get the same bits, whatever hardware made them.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from zeroimpl.optim.rounds import Assignment, Task, divide
from zeroimpl.runtime.gradient import Gradient
from zeroimpl.sharding.shards import Resources

ROUND = 2**25
"""The most elements that a rank works on in one round, unless a tensor in it has more."""


class Job(NamedTuple):
    gradient: Gradient
    position: int
    function: Callable[[Tensor], Tensor]
    """From the whole tensor to one of the same shape."""
    cost: int

    @property
    def span(self) -> slice:
        return self.gradient.unit.pieces[self.position].in_shard

    @property
    def length(self) -> int:
        return self.gradient.unit.pieces[self.position].length

    def task(self) -> Task:
        layout, index = self.gradient.unit.layout, self.position
        return Task(self.cost, layout.numels[index], layout.offsets[index], layout.shard_numel)


def with_full_range(gradient: Tensor) -> Tensor:
    """An unscaled gradient can be too small for fp16, so that memory is used as bf16."""
    return gradient.view(torch.bfloat16) if gradient.dtype == torch.float16 else gradient


class WholeGradients:
    def __init__(self, resources: Resources, dtype: torch.dtype, limit: int | None) -> None:
        """The tensors travel as `dtype`. A `limit` makes the rounds smaller."""
        mesh, self._device, self._dtype = resources.mesh, resources.device, dtype
        self._shard, self._replicas = map(mesh.for_optimizer, (mesh.shard, mesh.replicate))
        self._limit = min(ROUND, limit or ROUND)

    def replace(self, jobs: Sequence[Job]) -> None:
        """Replace gradients, seen `with_full_range`, by the results. Call it on all ranks."""
        tasks = tuple(job.task() for job in jobs)
        for assignments in divide(tasks, self._shard.size, self._replicas.size, self._limit):
            by_replica: dict[int, list[Job]] = defaultdict(list)
            for replica, _, index in assignments:
                by_replica[replica].append(jobs[index])
            ours = [each for each in assignments if each.replica == self._replicas.rank]
            pieces = self._read(by_replica[self._replicas.rank])
            if ours:
                self._work_in_shard_group(pieces, ours, jobs)
            self._share_with_replicas(pieces, by_replica)

    def _work_in_shard_group(
        self, pieces: Tensor, assignments: Sequence[Assignment], jobs: Sequence[Job]
    ) -> None:
        """`pieces` lie in the order of the ranks that they go to."""
        peers = self._shard
        sent, received = [0] * peers.size, [0] * peers.size
        for _, rank, index in assignments:
            sent[rank] += jobs[index].length
        mine = [index for _, rank, index in assignments if rank == peers.rank]
        arrivals = sorted(
            (rank, index, length) for index in mine for rank, length in jobs[index].task().holders()
        )
        for rank, _, length in arrivals:
            received[rank] += length

        incoming = self._device.empty(sum(received), self._dtype)
        peers.all_to_all(incoming, pieces, received, sent)
        parts, start = defaultdict(list), 0
        for _, index, length in arrivals:
            parts[index].append(incoming[start : (start := start + length)])
        for index in mine:
            _apply(jobs[index], parts[index])
        peers.all_to_all(pieces, incoming, sent, received)

    def _share_with_replicas(self, pieces: Tensor, by_replica: dict[int, list[Job]]) -> None:
        """Write every replica's results. They come in slices, to bound the buffer."""
        peers = self._replicas
        if peers.size == 1:
            self._write(by_replica[0], 0, pieces)
            return
        longest = max(sum(job.length for job in jobs) for jobs in by_replica.values())
        size = -(-self._limit // peers.size)
        for start in range(0, longest, size):
            length = min(size, longest - start)
            full = self._device.zeros(peers.size * length, self._dtype)
            slices, own = full.split(length), pieces[start : start + length]
            slices[peers.rank][: len(own)] = own
            peers.all_gather(full)
            for replica, jobs in by_replica.items():
                self._write(jobs, start, slices[replica])

    def _read(self, jobs: Sequence[Job]) -> Tensor:
        pieces = self._device.empty(sum(job.length for job in jobs), self._dtype)
        for job, span, part in _overlaps(jobs, 0, pieces):
            with job.gradient.shard.viewing(span, on_host=False) as stored:
                part.copy_(with_full_range(stored))
        return pieces

    def _write(self, jobs: Sequence[Job], start: int, values: Tensor) -> None:
        for job, span, part in _overlaps(jobs, start, values):
            window = job.gradient.shard.open(span, on_host=False, read=False)
            with_full_range(window.wait()).copy_(part)
            window.close(changed=True)


def _apply(job: Job, parts: Sequence[Tensor]) -> None:
    flat = torch.cat(list(parts))
    shape, strides, _ = job.gradient.unit.geometry[job.position]
    whole = flat.as_strided(shape, strides)
    whole.copy_(job.function(whole))
    for part, result in zip(parts, flat.split([len(part) for part in parts]), strict=True):
        part.copy_(result)


def _overlaps(
    jobs: Sequence[Job], start: int, values: Tensor
) -> Iterator[tuple[Job, slice, Tensor]]:
    """Lay this rank's pieces end to end, and `values` over them from `start` on.

    Yield for each piece that they cover the span of its shard, and the values there.
    """
    offset = -start
    for job in jobs:
        first, last = max(offset, 0), min(offset + job.length, len(values))
        if first < last:
            shift = job.span.start - offset
            yield job, slice(first + shift, last + shift), values[first:last]
        offset += job.length
