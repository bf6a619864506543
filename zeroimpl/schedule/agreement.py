"""Making all ranks fail together, and checking that they are about to do the same thing.

Some work can fail on one rank alone: a disk is full, a file is missing, an argument is wrong. If
that rank simply raised, its peers would go on into a collective and wait there until the timeout.
`fail_together` therefore ends a block of code with a vote, in which each rank says whether it has
failed. Either all ranks go on, or all raise. `agree` also compares what the ranks have found.
"""

import hashlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

from zeroimpl.schedule.passes import PassManager

T = TypeVar("T")
Facts = Mapping[str, str]
"""What must be equal on all ranks, as names and values that an error can show."""
Exchange = Callable[[Any], list[Any]]
"""Sends a small message to all ranks, and returns every rank's: `PassManager.exchange`, say."""

_MAX_SHOWN = 5


class SharedResult:
    """Lets a `fail_together` block send a small result along with its vote."""

    mine: Any = None
    """Set it inside the block."""
    by_rank: list[Any]
    """Every rank's `mine`, after the block."""


@contextmanager
def fail_together(
    exchange: Exchange,
    purpose: str,
    error_type: type[Exception] | None = None,
    ranks: Sequence[int] = (),
) -> Iterator[SharedResult]:
    """Run a block on every rank, and raise on all of them if it raises on any.

    Args:
        exchange: takes the vote at the end of the block. If a peer may need this rank's gathers to
            get through its own block, pass `barrier_exchange(...)`, which serves them.
        purpose: names the work in the error.
        error_type: all ranks raise this type, with one message: "<purpose> failed on rank 1. ...".
            With None, a rank that has failed keeps its own exception, and its peers raise a
            `RuntimeError` that begins "Rank 1 failed in <purpose>." The tuner tells a peer's
            error from the original by that beginning.
        ranks: the number by which the error calls each rank. By default, its place in the group.
    """
    shared = SharedResult()

    def vote(failure: str | None) -> Exception | None:
        shared.by_rank, failures = map(list, zip(*exchange((shared.mine, failure)), strict=True))
        for rank, text in zip(ranks or range(len(failures)), failures, strict=True):
            if text is not None:
                if error_type is None:
                    return RuntimeError(f"Rank {rank} failed in {purpose}. {text}")
                where = f" on rank {rank}" if len(set(failures)) > 1 else ""
                return error_type(f"{purpose} failed{where}. {text}")
        return None

    try:
        yield shared
    except Exception as error:
        kind = "" if type(error) is error_type else f"{type(error).__name__}: "
        common = vote(f"{kind}{error}")
        if error_type is None or common is None:
            raise
        raise common from error
    if (common := vote(None)) is not None:
        raise common


def barrier_exchange(passes: PassManager, purpose: str) -> Exchange:
    """Return an exchange in which a rank serves its peers' collectives until all have arrived."""
    return lambda message: passes.barrier(purpose, message)[1]


def agree(passes: PassManager, purpose: str, prepare: Callable[[], tuple[T, Facts]]) -> T:
    """Run `prepare` on every rank, and return the first of its two results.

    All ranks raise if it raises on any, or if the facts that it returns differ between ranks. Only
    a digest of the facts is sent, unless there is a difference to show.
    """
    ranks = passes.control.global_ranks
    with fail_together(barrier_exchange(passes, purpose), purpose, ranks=ranks) as digest:
        result, facts = prepare()
        digest.mine = hashlib.sha256(repr(list(facts.items())).encode()).digest()
    for other, theirs in enumerate(digest.by_rank):
        if theirs != digest.by_rank[0]:
            everyone = passes.control.exchange(dict(facts))
            found = list(_differences(everyone[0], everyone[other], ranks[0], ranks[other]))
            lines = "".join(f"\n  {line}" for line in found[:_MAX_SHOWN])
            more = f"\n  and {len(found) - _MAX_SHOWN} more" if len(found) > _MAX_SHOWN else ""
            raise ValueError(
                f"Ranks differ in {purpose}:{lines}{more}\n"
                "Build the same model, optimizer and config on every rank."
            )
    return result


def require_same(what: str, by_rank: Sequence[Any], error_type: type[Exception]) -> None:
    """Raise unless all ranks have passed the same argument to a call."""
    for rank, value in enumerate(by_rank):
        if value != by_rank[0]:
            raise error_type(
                f"Ranks differ in {what}: {by_rank[0]!r} on rank 0, but {value!r} on rank {rank}. "
                "Pass the same on every rank."
            )


def flattened(tree: Mapping[str, Any], prefix: str) -> Iterator[tuple[str, str]]:
    """Turn nested settings into facts with dotted names."""
    for key, value in tree.items():
        if isinstance(value, Mapping):
            yield from flattened(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", repr(value)


def _differences(first: Facts, second: Facts, first_rank: int, second_rank: int) -> Iterator[str]:
    if first == second:
        yield "the same parameters come in a different order"
    for name in {**first, **second}:
        one, other = first.get(name, "missing"), second.get(name, "missing")
        if one != other:
            yield f"{name} is {one} on rank {first_rank}, but {other} on rank {second_rank}"
