"""The `store` extension: a user's `Store`, and the adapter that makes it look like a swap file."""

import errno
from abc import ABC, abstractmethod
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from torch import Tensor


class Store(ABC):
    """Holds one rank's offloaded bytes, by offset. Offsets and lengths are multiples of 4096.

    One background thread makes all calls, in order. A read need not match the ranges of earlier
    writes. An error ends training on all ranks, with an `OffloadError`.
    """

    @abstractmethod
    def read(self, offset: int, into: memoryview) -> None:
        """Fill `into`. It starts as zeros, which is right for ranges that were never written."""

    @abstractmethod
    def write(self, offset: int, data: memoryview) -> None:
        """Copy `data`, whose memory is reused after the call."""

    def discard(self, offset: int, nbytes: int) -> None:  # noqa: B027
        """This range will never be used again."""

    def close(self) -> None:  # noqa: B027
        """The engine has been destroyed."""


class CustomRequest:
    def __init__(self, future: Future[None], name: str) -> None:
        self._future, self._name = future, name

    def done(self) -> bool:
        return self._future.done()

    def wait(self) -> None:
        if (error := self._future.exception()) is not None:
            raise OSError(errno.EIO, f"The store {self._name} has raised {error!r}.") from error


class CustomFile:
    """Gives a `Store` the interface of a `SwapFile`, by running its calls on a thread."""

    def __init__(self, store: Store) -> None:
        if not isinstance(store, Store):
            raise TypeError(f"The store extension must return a Store, not {store!r}.")
        self._store: Store | None = store
        self._thread = ThreadPoolExecutor(1, "zeroimpl-store")
        self._discarded: set[tuple[int, int]] = set()

    def read(self, offset: int, buffer: Tensor) -> CustomRequest:
        return self._start(lambda store: store.read(offset, _bytes(buffer.zero_())))

    def write(self, offset: int, buffer: Tensor) -> CustomRequest:
        return self._start(lambda store: store.write(offset, _bytes(buffer).toreadonly()))

    def reserve(self, offset: int, nbytes: int) -> None:
        """Do nothing: a `Store` reports that it is full by raising from `write`."""

    def free_bytes(self) -> None:
        """A `Store` does not say how much room it has."""

    def discard(self, offset: int, nbytes: int) -> None:
        """Queue the range for the next transfer. The garbage collector calls this, so no locks."""
        self._discarded.add((offset, nbytes))

    def close(self) -> None:
        store, self._store = self._store, None
        if store is not None:
            closed = self._thread.submit(store.close)
            self._thread.shutdown()
            closed.result()

    def _start(self, transfer: Callable[[Store], Any]) -> CustomRequest:
        if (store := self._store) is None:
            raise RuntimeError("This store has been closed, with its engine.")
        jobs = [transfer]
        discarded = self._discarded.copy()  # later ones may still have transfers in the queue

        def run() -> None:
            for extent in discarded:
                if extent in self._discarded:
                    self._discarded.remove(extent)
                    store.discard(*extent)
            jobs.pop()(store)  # drops the closure, or the pool would see its buffer as in use

        return CustomRequest(self._thread.submit(run), type(store).__name__)


def _bytes(buffer: Tensor) -> memoryview:
    return buffer.numpy().data
