"""All ranks' messages, with neighbours that say the same counted and not repeated.

    ranks 0-2 say "open", rank 3 "ask" and ranks 4-4095 "open":
    [("open", 3), ("ask", 1), ("open", 4092)]

In a learnt step all ranks vote alike, so a vote costs a rank the same bytes and the same Python
whatever the size of the job.
"""

import pickle
from collections.abc import Callable, Sequence
from typing import Any

Tally = list[tuple[Any, int]]
"""Runs of ranks, in order: their message, and how many they are."""


def take_tally(message: Any, all_reduce: Callable[[Tally, Any], Tally]) -> Tally:
    """Messages are compared as pickles, since not every object can be compared otherwise."""
    runs = all_reduce([(pickle.dumps(message), 1)], _concatenate)
    return [(pickle.loads(pickled), count) for pickled, count in runs]


def by_rank(tally: Tally) -> list[Any]:
    messages = []
    for message, count in tally:
        messages += [message] * count
    return messages


def _concatenate(parts: Sequence[Tally]) -> Tally:
    whole = list(parts[0])
    for part in parts[1:]:
        (last, before), (first, after) = whole[-1], part[0]
        if last == first:
            whole[-1:] = (last, before + after), *part[1:]
        else:
            whole += part
    return whole
