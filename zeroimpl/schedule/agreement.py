"""Checking that all ranks are about to do the same thing, and saying how they differ if not."""

import hashlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

from zeroimpl.schedule.passes import PassManager

T = TypeVar("T")
Facts = Mapping[str, str]

_MOST_SHOWN = 5


def agree(passes: PassManager, purpose: str, prepare: Callable[[], tuple[T, Facts]]) -> T:
    """Run `prepare` on every rank. If it raises on any, or its facts differ, raise on all."""
    try:
        result, facts = prepare()
    except Exception as error:
        passes.barrier(purpose, (f"{type(error).__name__}: {error}", None))
        raise
    digest = hashlib.sha256(repr(list(facts.items())).encode()).digest()
    _, messages = passes.barrier(purpose, (None, digest))
    ranks = passes.control.global_ranks
    for rank, (failure, _) in zip(ranks, messages, strict=True):
        if failure is not None:
            raise RuntimeError(f"Rank {rank} failed in {purpose}. {failure}")
    for other, (_, their_digest) in enumerate(messages):
        if their_digest != messages[0][1]:
            everyone = passes.control.exchange(dict(facts))
            found = list(_differences(everyone[0], everyone[other], ranks[0], ranks[other]))
            lines = "".join(f"\n  {line}" for line in found[:_MOST_SHOWN])
            more = f"\n  and {len(found) - _MOST_SHOWN} more" if len(found) > _MOST_SHOWN else ""
            raise ValueError(
                f"Ranks differ in {purpose}:{lines}{more}\n"
                "Build the same model, optimizer and config on every rank."
            )
    return result


def flattened(tree: Mapping[str, Any], prefix: str) -> Iterator[tuple[str, str]]:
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
