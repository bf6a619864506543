"""Which rank works on which whole tensor, and when. Integers only.

Ranks wait for each other in every round, so a round should cost them all the same. The costliest
tensor that is left goes to the rank that has least to do, until a rank's memory would be full:

    rank 0   | a a a a a a | d d d f |
    rank 1   | b b b c c c | e e g g |
                 round 0     round 1
"""

import heapq
from collections import Counter
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

PIECES_FACTOR = 4
"""The pieces that a rank sends in a round may be so many times as large as what it works on."""


class Task(NamedTuple):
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
def divide(
    tasks: tuple[Task, ...], shards: int, replicas: int, limit: int
) -> list[list[Assignment]]:
    """Give each task to one rank. A round gives it `limit` elements, or as many as its largest."""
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
        # Among equals the replicas take turns, so that they have equally much to tell each other.
        self._ranks = [(0, rank, r, 0) for rank in range(shards) for r in range(replicas)]
        """A heap of (cost, shard rank, replica, elements)."""
        self._sent: Counter[tuple[int, int]] = Counter()

    def take(self, index: int, task: Task) -> bool:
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
