"""A researcher's store, in place of a swap file."""

import errno
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from torch import Tensor


class Store(ABC):
    """One rank's bytes, by offset. Offsets and lengths are multiples of 4096.

    One thread makes all calls, in order and beside the model. A read need not match the ranges
    of earlier writes. An error ends training on all ranks, with an `OffloadError`.
    """

    @abstractmethod
    def read(self, offset: int, into: memoryview) -> None:
        """Fill in what has been written. `into` comes as zeros, which is right for the rest."""

    @abstractmethod
    def write(self, offset: int, data: memoryview) -> None:
        """Copy `data`, whose memory is reused after the call."""

    def discard(self, offset: int, nbytes: int) -> None:  # noqa: B027
        """This range will never be used again."""

    def close(self) -> None:  # noqa: B027
        """The engine has been destroyed."""


class OwnRequest:
    def __init__(self, future: Future[None], name: str) -> None:
        self._future, self._name = future, name

    def done(self) -> bool:
        return self._future.done()

    def wait(self) -> None:
        if (error := self._future.exception()) is not None:
            raise OSError(errno.EIO, f"The store {self._name} has raised {error!r}.") from error


class OwnFile:
    """What the disk store needs of a `SwapFile`."""

    def __init__(self, store: Store) -> None:
        if not isinstance(store, Store):
            raise TypeError(f"The store extension must return a Store, not {store!r}.")
        self._store: Store | None = store
        self._thread = ThreadPoolExecutor(1, "zeroimpl-store")
        self._dead: deque[tuple[int, int]] = deque()

    def read(self, offset: int, buffer: Tensor) -> OwnRequest:
        return self._start(lambda store: store.read(offset, _bytes(buffer.zero_())))

    def write(self, offset: int, buffer: Tensor) -> OwnRequest:
        return self._start(lambda store: store.write(offset, _bytes(buffer).toreadonly()))

    def reserve(self, offset: int, nbytes: int) -> None:
        """A store says that it is full when a write fails."""

    def discard(self, offset: int, nbytes: int) -> None:
        """The collector calls this anywhere, so it takes no lock."""
        self._dead.append((offset, nbytes))

    def close(self) -> None:
        store, self._store = self._store, None
        if store is not None:
            closed = self._thread.submit(store.close)
            self._thread.shutdown()
            closed.result()

    def _start(self, transfer: Callable[[Store], Any]) -> OwnRequest:
        if (store := self._store) is None:
            raise RuntimeError("This store has been closed, with its engine.")
        jobs, dead = [transfer], [self._dead.popleft() for _ in range(len(self._dead))]

        def run() -> None:
            for offset, nbytes in dead:
                store.discard(offset, nbytes)
            jobs.pop()(store)  # or the buffer would seem to be in use after the wait

        return OwnRequest(self._thread.submit(run), type(store).__name__)


def _bytes(buffer: Tensor) -> memoryview:
    return buffer.numpy().data
