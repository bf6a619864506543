"""Applying a function to each whole gradient, although the gradients are sharded.

Gathering a tensor on every rank would repeat the work on each. Instead, each tensor is assigned to
one rank, which receives the pieces, applies the function, and sends the pieces of the result back.
In a shard group of two ranks, with the tensors a and b:

                 rank 0       rank 1
    pieces       a0  b0       a1  b1
    all-to-all   a0  a1       b0  b1
    function     A0  A1       B0  B1
    all-to-all   A0  B0       A1  B1

Replicas hold the same gradients, so each works on different tensors, and they all-gather the
results. They therefore all get the same bits, whatever hardware computed them.

To bound the memory, this runs in rounds. Ranks wait for each other in every round, so a round
should cost them all the same. The costliest tensor that is left goes to the rank with the least
work so far, and a new round starts when that rank has no room for it:

    rank 0   | a a a a a a | d d d f |
    rank 1   | b b b c c c | e e g g |
                 round 0     round 1
"""

import heapq
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from zeroimpl.sharding.gradients.gradient import Gradient
from zeroimpl.sharding.shards import Resources

# Assigning tensors to ranks

PIECES_FACTOR = 4
"""In one round, a rank may send this many times the elements that it may work on."""


class TensorTask(NamedTuple):
    """What the assignment needs to know of one tensor."""

    cost: int
    numel: int
    offset: int
    """Where the tensor starts in its unit."""
    shard_numel: int

    def holders(self) -> Iterator[tuple[int, int]]:
        """Yield the shard ranks that have a piece, in order, each with its length."""
        start, stop, size = self.offset, self.offset + self.numel, self.shard_numel
        for rank in range(start // size, -(-stop // size)):
            yield rank, min(stop, (rank + 1) * size) - max(start, rank * size)


class Assignment(NamedTuple):
    replica: int
    shard_rank: int
    task: int
    """An index into the tasks."""


@lru_cache(maxsize=4)
def assign_to_ranks(
    tasks: tuple[TensorTask, ...], shards: int, replicas: int, limit: int
) -> list[list[Assignment]]:
    """Assign each task to one rank, and return the assignments of each round.

    A rank gets at most `limit` elements in a round, or as many as the round's largest tensor has.
    """
    rounds = [_Round(shards, replicas, limit)]
    for index in sorted(range(len(tasks)), key=lambda i: -tasks[i].cost):
        if not rounds[-1].take(index, tasks[index]):
            rounds.append(_Round(shards, replicas, limit))
            rounds[-1].take(index, tasks[index])
    return [sorted(each.assignments) for each in rounds if each.assignments]


class _Round:
    def __init__(self, shards: int, replicas: int, limit: int) -> None:
        self.assignments: list[Assignment] = []
        self._limit = limit
        # Ties go to each replica in turn, so that replicas have equally much to all-gather.
        self._ranks = [(0, rank, r, 0) for rank in range(shards) for r in range(replicas)]
        """A heap of (cost, shard rank, replica, elements)."""
        self._sent: Counter[tuple[int, int]] = Counter()

    def take(self, index: int, task: TensorTask) -> bool:
        """Assign a task, unless the round has no room for it."""
        cost, shard_rank, replica, numel = self._ranks[0]
        pieces = {(replica, rank): length for rank, length in task.holders()}
        limit = max(self._limit, task.numel)
        if numel + task.numel > limit:
            return False
        if any(self._sent[holder] + n > PIECES_FACTOR * limit for holder, n in pieces.items()):
            return False
        self._limit = limit
        heapq.heapreplace(self._ranks, (cost + task.cost, shard_rank, replica, numel + task.numel))
        self._sent.update(pieces)
        self.assignments.append(Assignment(replica, shard_rank, index))
        return True


# Moving the tensors

MAX_ROUND_NUMEL = 2**25
"""The most elements that a rank works on in one round, unless a tensor in it has more."""


class WholeTensorJob(NamedTuple):
    """One parameter's gradient, and the function to apply to it."""

    gradient: Gradient
    position: int
    function: Callable[[Tensor], Tensor]
    """Maps the whole tensor to one of the same shape."""
    cost: int

    @property
    def span(self) -> slice:
        return self.gradient.unit.pieces[self.position].in_shard

    @property
    def length(self) -> int:
        return self.gradient.unit.pieces[self.position].length

    def task(self) -> TensorTask:
        layout, index = self.gradient.unit.layout, self.position
        return TensorTask(
            self.cost, layout.numels[index], layout.offsets[index], layout.shard_numel
        )


def with_full_range(gradient: Tensor) -> Tensor:
    """View fp16 memory as bf16, since unscaled values may be too small for fp16."""
    return gradient.view(torch.bfloat16) if gradient.dtype == torch.float16 else gradient


class WholeGradients:
    """Runs the rounds for tensors that are sent as `dtype`. A `limit` makes the rounds smaller."""

    def __init__(self, resources: Resources, dtype: torch.dtype, limit: int | None) -> None:
        comm, self._device, self._dtype = resources.comm, resources.device, dtype
        self._shard, self._replicas = map(comm.for_optimizer, (comm.shard, comm.replicate))
        self._limit = min(MAX_ROUND_NUMEL, limit or MAX_ROUND_NUMEL)

    def replace(self, jobs: Sequence[WholeTensorJob]) -> None:
        """Replace each job's gradient by its function's result. Call it on all ranks.

        The gradient shards are read and written through `with_full_range`.
        """
        tasks, sizes = tuple(job.task() for job in jobs), (self._shard.size, self._replicas.size)
        for assignments in assign_to_ranks(tasks, *sizes, self._limit):
            by_replica: dict[int, list[WholeTensorJob]] = defaultdict(list)
            for replica, _, index in assignments:
                by_replica[replica].append(jobs[index])
            ours = [each for each in assignments if each.replica == self._replicas.rank]
            pieces = self._read(by_replica[self._replicas.rank])
            if ours:
                self._work_in_shard_group(pieces, ours, jobs)
            self._share_with_replicas(pieces, by_replica)

    def _work_in_shard_group(
        self, pieces: Tensor, assignments: Sequence[Assignment], jobs: Sequence[WholeTensorJob]
    ) -> None:
        """Replace `pieces`, which are ordered by the rank that they go to, by their results."""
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

    def _share_with_replicas(
        self, pieces: Tensor, by_replica: dict[int, list[WholeTensorJob]]
    ) -> None:
        """All-gather the replicas' results, in slices to bound the buffer, and write the shards."""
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

    def _read(self, jobs: Sequence[WholeTensorJob]) -> Tensor:
        pieces = self._device.empty(sum(job.length for job in jobs), self._dtype)
        for job, span, part in _overlaps(jobs, 0, pieces):
            with job.gradient.shard.viewing(span, on_host=False) as stored:
                part.copy_(with_full_range(stored))
        return pieces

    def _write(self, jobs: Sequence[WholeTensorJob], start: int, values: Tensor) -> None:
        for job, span, part in _overlaps(jobs, start, values):
            window = job.gradient.shard.open(span, on_host=False, read=False)
            with_full_range(window.wait()).copy_(part)
            window.close(changed=True)


def _apply(job: WholeTensorJob, parts: Sequence[Tensor]) -> None:
    """Assemble a tensor from its pieces, apply the job's function, and overwrite the pieces."""
    flat = torch.cat(list(parts))
    shape, strides, _ = job.gradient.unit.geometry[job.position]
    whole = flat.as_strided(shape, strides)
    whole.copy_(job.function(whole))
    for part, result in zip(parts, flat.split([len(part) for part in parts]), strict=True):
        part.copy_(result)


def _overlaps(
    jobs: Sequence[WholeTensorJob], start: int, values: Tensor
) -> Iterator[tuple[WholeTensorJob, slice, Tensor]]:
    """Match a slice of a round's buffer to the shards.

    The buffer is this rank's pieces of `jobs`, end to end, and `values` is its part from `start`
    on. For each piece that overlaps it, yield the job, the span of its shard, and the values there.
    """
    offset = -start
    for job in jobs:
        first, last = max(offset, 0), min(offset + job.length, len(values))
        if first < last:
            shift = job.span.start - offset
            yield job, slice(first + shift, last + shift), values[first:last]
        offset += job.length
