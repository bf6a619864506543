"""Doing something on every rank, so that a failure on one is an error on all."""

from collections.abc import Callable
from typing import Any, TypeVar

from zeroimpl.checkpoint.contents import CheckpointError

T = TypeVar("T")
Exchange = Callable[[Any], list[Any]]


def everywhere(exchange: Exchange, doing: str, action: Callable[[], T]) -> list[T]:
    """Return every rank's result, which must be small. `doing` begins the error's sentence."""
    result, failure = None, None
    cause: Exception | None = None
    try:
        result = action()
    except CheckpointError as error:
        failure, cause = str(error), error
    except Exception as error:
        failure, cause = f"{type(error).__name__}: {error}", error
    results, failures = zip(*exchange((result, failure)), strict=True)
    for rank, failure in enumerate(failures):
        if failure is not None:
            where = f" on rank {rank}" if len(set(failures)) > 1 else ""
            raise CheckpointError(f"{doing} failed{where}. {failure}") from cause
    return list(results)


def on_each(exchange: Exchange, doing: str, action: Callable[[], T]) -> T:
    """Like `everywhere`, but each rank keeps its result to itself."""
    mine: list[T] = []
    everywhere(exchange, doing, lambda: mine.append(action()))
    return mine[0]


def require_same(what: str, values: list[Any], remedy: str) -> None:
    for rank, value in enumerate(values):
        if value != values[0]:
            raise CheckpointError(
                f"Ranks differ in {what}: {values[0]!r} on rank 0, but {value!r} on rank {rank}. "
                f"{remedy}"
            )
