"""Decide from measured speeds which ranks and links are slow. The callers do the measuring.

Note [Finding stragglers]
    Noise makes a rank slow now and then, and a fault does so always. So whatever is slow against
    the median is measured again, and is named only if it was slow every time.

    A collective takes as long on all its ranks, so it cannot tell who holds it up. Links are
    therefore measured in pairs: each rank of a ring with both its neighbours.

        0 ==== 1 ---- 2 ---- 3 ==== 4 ---- 5 ==== 0          ==== fast    ---- slow

    Rank 2 is slow with both. It gets a third partner, which is known to be fast, in case its two
    neighbours are the slow ones. If it is still slow, it is named. Ranks 4 and 5 are fast with
    others, so there the link between them is named.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from statistics import median_high
from typing import NamedTuple

SLOW = 0.6
"""A speed below this fraction of the median is slow. A link with half its lanes is at 0.5."""
_RETRIES = 2

Pair = tuple[int, int]
MeasurePairs = Callable[[list[Pair]], dict[Pair, float]]
"""Measures pairs, no two of which share a rank, all at the same time."""


class RankSpeeds(NamedTuple):
    speeds: list[float]
    """By rank, the best that was measured."""
    slow: list[int]


class LinkSpeeds(NamedTuple):
    speeds: dict[Pair, float]
    """By pair, the best that was measured."""
    usual: float
    """The median of the ranks' best speeds."""
    slow_ranks: dict[int, float]
    """Those that are slow with every partner, and their best speeds."""
    slow_pairs: list[Pair]
    """The slow links that no slow rank accounts for."""


def find_slow_ranks(measure: Callable[[], list[float]], fraction: float = SLOW) -> RankSpeeds:
    """`measure` returns every rank's speed. All ranks repeat it, so that the load stays equal."""
    best = speeds = measure()
    slow = list(range(len(speeds)))
    for retries_left in range(_RETRIES, -1, -1):
        limit = fraction * median_high(speeds)
        slow = [rank for rank in slow if best[rank] < limit]
        if not (slow and retries_left):
            break
        speeds = measure()
        best = list(map(max, best, speeds))
    return RankSpeeds(best, slow)


def find_slow_links(rings: Sequence[Sequence[int]], measure: MeasurePairs) -> LinkSpeeds:
    """Measure neighbours in rings of two or more ranks, in ten rounds at most."""
    rounds, speeds = _neighbours(rings), dict[Pair, float]()

    def measure_into_speeds(pairs: list[Pair]) -> None:
        for pair, speed in measure(pairs).items() if pairs else ():
            speeds[pair] = max(speed, speeds.get(pair, 0))

    for pairs in rounds:
        measure_into_speeds(pairs)
    # A pair that is measured again has less competition, so those results do not move the median.
    usual = median_high(map(max, _by_rank(speeds).values()))
    limit = SLOW * usual
    for pairs in rounds * _RETRIES:
        measure_into_speeds([pair for pair in pairs if speeds[pair] < limit])

    best = {rank: max(own) for rank, own in _by_rank(speeds).items()}
    third_partners: list[Pair] = []
    for ring in rings:
        suspects = [rank for rank in ring if best[rank] < limit]
        fast = sorted((rank for rank in ring if best[rank] >= limit), key=lambda rank: -best[rank])
        third_partners += [(min(pair), max(pair)) for pair in zip(suspects, fast, strict=False)]
    measure_into_speeds(third_partners)

    by_rank = _by_rank(speeds)
    slow = {rank: max(own) for rank, own in by_rank.items() if len(own) > 1 and max(own) < limit}
    pairs = [pair for pair in speeds if speeds[pair] < limit and slow.keys().isdisjoint(pair)]
    return LinkSpeeds(speeds, usual, slow, pairs)


def _neighbours(rings: Sequence[Sequence[int]]) -> list[list[Pair]]:
    """Split the rings' links into rounds that use no rank twice. An odd ring needs a third."""
    rounds: list[list[Pair]] = [[], [], []]
    for ring in rings:
        for place in range(len(ring) - 1):
            rounds[place % 2].append((ring[place], ring[place + 1]))
        if len(ring) > 2:
            rounds[1 + len(ring) % 2].append((ring[0], ring[-1]))
    return [[(min(pair), max(pair)) for pair in pairs] for pairs in rounds]


def _by_rank(speeds: dict[Pair, float]) -> dict[int, list[float]]:
    by_rank = defaultdict(list)
    for pair, speed in speeds.items():
        for rank in pair:
            by_rank[rank].append(speed)
    return by_rank
