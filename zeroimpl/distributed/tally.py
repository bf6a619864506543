"""A tally holds one message from every rank, run-length encoded.

If ranks 0-2 send "open", rank 3 sends "ask" and ranks 4-4095 send "open", the tally is

    [("open", 3), ("ask", 1), ("open", 4092)]

Once the order of collectives has been learnt, all ranks send the same message in a vote. A vote
then costs a rank the same number of bytes, and the same time in Python, in a job of any size.
"""

import pickle
from collections.abc import Callable, Sequence
from itertools import chain, repeat, starmap
from typing import Any

Tally = list[tuple[Any, int]]
"""Each run of consecutive ranks that sent the same message, as (message, number of ranks)."""


def take_tally(message: Any, all_reduce: Callable[[Tally, Any], Tally]) -> Tally:
    """Contribute this rank's message, and return the tally of all ranks.

    Messages are compared in their pickled form, because not every object supports `==`.
    """
    runs = all_reduce([(pickle.dumps(message), 1)], _concatenate)
    return [(pickle.loads(pickled), count) for pickled, count in runs]


def by_rank(tally: Tally) -> list[Any]:
    """Expand a tally into a list with one message for each rank."""
    return list(chain.from_iterable(starmap(repeat, tally)))


def _concatenate(parts: Sequence[Tally]) -> Tally:
    """Join the tallies of consecutive ranges of ranks, merging equal runs where they touch."""
    whole = list(parts[0])
    for part in parts[1:]:
        (last, before), (first, after) = whole[-1], part[0]
        if last == first:
            whole[-1:] = (last, before + after), *part[1:]
        else:
            whole += part
    return whole
