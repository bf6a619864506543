"""Calling a function on real rank processes."""

import gc
import multiprocessing
import os
import pickle
import signal
import tempfile
import threading
import time
import traceback
import weakref
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist

from zeroimpl.device.choice import share_gpus
from zeroimpl.distributed import environment
from zeroimpl.distributed.cpu.gloo import threads_that_do_not_preempt
from zeroimpl.schedule.auto_fence import close_fences

T = TypeVar("T")

_PRELOADED = ["torch._dynamo", "zeroimpl.compat.initialize", "zeroimpl.testing", "zeroimpl.utils"]
"""One process imports these, and the ranks are forked from it."""
_GRACE = 0.5
"""Seconds for which the other ranks may still report, once one has failed."""


class RankError(AssertionError):
    """A rank has raised, died or not finished. The message has each rank's traceback."""


class _Group(NamedTuple):
    size: int
    backend: str
    address: str


class _Worker(NamedTuple):
    process: BaseProcess
    pipe: Connection


class Ranks:
    """Rank processes of one thread each, which are kept from call to call until one fails."""

    def __init__(self) -> None:
        self._workers: list[_Worker] = []
        self._group: _Group | None = None
        self._scratch = tempfile.TemporaryDirectory()
        weakref.finalize(self, _stop, self._workers, self._scratch.cleanup)

    def run(
        self,
        function: Callable[..., T],
        ranks: int,
        *args: Any,
        timeout: float = 120,
        backend: str = "gloo",
    ) -> list[T]:
        """Call `function(*args)` on so many ranks of a default group, and return their results.

        Every rank starts from `torch.manual_seed(0)`. The ranks import the function, so define it
        at the top of a module, and start a script under `if __name__ == "__main__":`.
        Ranks take the GPUs in turn, and share them if there are too few, also over NCCL.
        """
        if not isinstance(ranks, int) or ranks < 1:
            raise ValueError(f"The number of ranks must be at least 1, not {ranks!r}.")
        try:
            call = pickle.dumps((function, args))
        except (pickle.PicklingError, AttributeError, TypeError) as error:
            raise ValueError(
                f"The ranks cannot be sent this call: {error}. Define the function at the top of "
                "a module, and build in it what cannot be pickled."
            ) from error
        try:
            group, pipes = self._prepare(ranks, backend)
            for rank, pipe in enumerate(pipes):
                pipe.send((rank, group, call))
            return _results(pipes, time.monotonic() + timeout)
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        """End the processes. A later call starts new ones."""
        self._group = None
        _stop(self._workers)

    def __enter__(self) -> "Ranks":
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def _prepare(self, size: int, backend: str) -> tuple[_Group, list[Connection]]:
        if self._group is None or self._group[:2] != (size, backend):
            if self._group is not None and "nccl" in self._group.backend:
                self.close()  # NCCL may wait for all of its ranks to leave, and only some would
            address = f"file://{self._scratch.name}/{time.monotonic_ns()}"
            self._group = _Group(size, backend, address)
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(_PRELOADED)
        while len(self._workers) < size:
            ours, theirs = context.Pipe()
            process = context.Process(target=_serve, args=(theirs,), daemon=True)
            process.start()
            theirs.close()
            self._workers.append(_Worker(process, ours))
        return self._group, [worker.pipe for worker in self._workers[:size]]


def run(
    function: Callable[..., T], ranks: int, *args: Any, timeout: float = 120, backend: str = "gloo"
) -> list[T]:
    """Like `Ranks.run`, on processes that end with the call."""
    with Ranks() as processes:
        return processes.run(function, ranks, *args, timeout=timeout, backend=backend)


def _results(pipes: Sequence[Connection], deadline: float) -> list[Any]:
    results: dict[Any, Any] = {}
    failures: dict[str, str] = {}  # ranks that fail alike are shown once
    while waiting := [pipe for pipe in pipes if pipe not in results]:
        if not (ready := wait(waiting, max(deadline - time.monotonic(), 0))):
            failures[""] = f"ranks {[pipes.index(pipe) for pipe in waiting]} did not finish"
            break
        for pipe in (pipe for pipe in waiting if pipe in ready):
            try:
                succeeded, results[pipe] = pickle.loads(pipe.recv_bytes())
            except (EOFError, ConnectionError):
                succeeded, results[pipe] = False, "the process died"
            if not succeeded:
                failures.setdefault(results[pipe], f"rank {pipes.index(pipe)}: {results[pipe]}")
                deadline = min(deadline, time.monotonic() + _GRACE)
    if failures:
        raise RankError("\n".join(failures.values()))
    return [results[pipe] for pipe in pipes]


def _stop(workers: list[_Worker], then: Callable[[], None] = lambda: None) -> None:
    while workers:
        process, pipe = workers.pop()
        process.kill()
        process.join()
        pipe.close()
    then()


def _serve(pipe: Connection) -> None:
    gc.freeze()  # or each full collection would walk, and so copy, all objects of the imports
    threading.Thread(target=_end_with_parent, daemon=True).start()
    torch.set_num_threads(1)
    environment.keep_to_loopback()
    environment.order_nccl_launches()
    joined = None
    while True:
        try:
            rank, group, call = pipe.recv()
        except (EOFError, KeyboardInterrupt):
            os._exit(0)
        try:
            if group != joined:
                _join(rank, joined := group)
            function, args = pickle.loads(call)
            torch.manual_seed(0)
            # multiprocessing's own pickler would share tensors, which then die with this process.
            reply = pickle.dumps((True, function(*args)))
        except BaseException:
            reply = pickle.dumps((False, traceback.format_exc()))
        pipe.send_bytes(reply)


def _join(rank: int, group: _Group) -> None:
    if dist.is_initialized():
        close_fences()  # some of the old group's ranks may be idle now
        dist.destroy_process_group()
    if torch.cuda.is_available():
        torch.cuda.set_device(rank % torch.cuda.device_count())
        if "nccl" in group.backend and group.size > torch.cuda.device_count():
            share_gpus()
    with threads_that_do_not_preempt():
        dist.init_process_group(group.backend, group.address, rank=rank, world_size=group.size)


def _end_with_parent() -> None:
    if (parent := multiprocessing.parent_process()) is not None:
        parent.join()
        os.kill(os.getpid(), signal.SIGKILL)
