"""A set of ranks, and the connections that zeroimpl keeps among them.

They are gloo connections of their own, so that nothing here can pair up with a collective of the
user's. Every wait for a peer goes through `Link.wait`.
"""

import os
import pickle
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from zeroimpl.torch_private import group_store

_FRAME = 256  # bytes per rank in one round of `exchange`; longer messages take a second round
_HEADER = 8
_MOST_DIRECT = 8  # up to this many ranks, a message to each peer beats gloo's all-gather


class PeerError(RuntimeError):
    """A peer has died, or has not come within the timeout. The ranks cannot go on."""


class Link:
    def __init__(self, group: dist.ProcessGroup, timeout: float) -> None:
        self.group = group
        self.rank = group.rank()
        self.size = group.size()
        self.peers = [(self.rank + distance) % self.size for distance in range(1, self.size)]
        self.global_ranks: list[int] = dist.get_process_group_ranks(group)
        self.timeout = timedelta(seconds=timeout)
        self.failure: PeerError | None = None
        self.describe: Callable[[], str] = lambda: "starting up"
        """Says what this rank waits for. It is called only when something is wrong."""
        if self.size > 1:
            store = dist.PrefixStore("zeroimpl", group_store(group))
            self._control = self._connect(store, "control")
            self.data = self._connect(store, "data")

    def set_timeout(self, seconds: float) -> None:
        self.timeout = timedelta(seconds=seconds)
        if self.size > 1:
            self._control.set_timeout(self.timeout)
            self.data.set_timeout(self.timeout)

    def exchange(self, message: Any) -> list[Any]:
        """Send a small Python object to all ranks, and return every rank's."""
        if self.size == 1:
            return [message]
        body = pickle.dumps(message)
        framed = len(body).to_bytes(_HEADER, "little") + body
        frames = self._all_gather(framed, _FRAME)
        longest = _HEADER + max(int.from_bytes(frame[:_HEADER], "little") for frame in frames)
        if longest > _FRAME:
            frames = self._all_gather(framed, longest)
        decoded = {frame: pickle.loads(frame[_HEADER:]) for frame in set(frames)}
        return [decoded[frame] for frame in frames]

    def launch(self, operation: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Start a transfer, which can already fail on a connection that a peer has closed."""
        if self.failure is not None:
            raise self.failure
        try:
            return operation(*args, **kwargs)
        except RuntimeError as error:
            raise self._fail(error) from error

    def wait(self, work: dist.Work, on_host: bool = True) -> None:
        """Wait for a transfer. Unless `on_host`, NCCL makes only the current stream wait."""
        if self.failure is not None:
            raise self.failure
        try:
            work.wait(self.timeout) if on_host else work.wait()
        except RuntimeError as error:
            raise self._fail(error) from error

    def _fail(self, error: RuntimeError) -> PeerError:
        self.failure = PeerError(
            f"Rank {self.global_ranks[self.rank]} lost its peers while {self.describe()}: {error}"
        )
        return self.failure

    def _connect(self, store: dist.Store, name: str) -> Any:
        gloo: Any = dist.ProcessGroupGloo
        with _threads_that_do_not_preempt():
            return self.launch(
                gloo, dist.PrefixStore(name, store), self.rank, self.size, self.timeout
            )

    def _all_gather(self, message: bytes, length: int) -> list[bytes]:
        mine = bytearray(message[:length].ljust(length, b"\0"))
        everyone = bytearray(length * self.size)
        rows = torch.frombuffer(everyone, dtype=torch.uint8).split(length)
        source = torch.frombuffer(mine, dtype=torch.uint8)
        if self.size > _MOST_DIRECT:
            works = [self.launch(self._control.allgather, [list(rows)], [source])]
        else:
            rows[self.rank].copy_(source)
            works = [self.launch(self._control.recv, [rows[peer]], peer, 0) for peer in self.peers]
            works += [self.launch(self._control.send, [source], peer, 0) for peer in self.peers]
        for work in works:
            self.wait(work)
        return [bytes(everyone[i : i + length]) for i in range(0, len(everyone), length)]


@contextmanager
def _threads_that_do_not_preempt() -> Iterator[None]:
    """Start threads under Linux's batch policy, which they inherit from this one.

    gloo's socket thread spins on a lock that the sender holds. If waking it preempts the sender,
    it spins for a whole scheduler tick, and a small message takes milliseconds.
    """
    if not hasattr(os, "SCHED_BATCH") or os.sched_getscheduler(0) != os.SCHED_OTHER:
        yield
        return
    with suppress(OSError):
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    try:
        yield
    finally:
        with suppress(OSError):
            os.sched_setscheduler(0, os.SCHED_OTHER, os.sched_param(0))
