"""Running a test's body on real rank processes, which are reused from test to test."""

import atexit
import contextlib
import faulthandler
import functools
import importlib
import inspect
import multiprocessing
import os
import tempfile
import time
import traceback
import warnings
from multiprocessing.connection import wait
from typing import NamedTuple

import pytest
import torch
import torch.distributed as dist

TIMEOUT = 120

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(
    ["torch", "torch._dynamo", "zeroimpl.compat.initialize", "zeroimpl.utils", "zeroimpl.zero"]
)
_workers = []
_group = None  # (its World, the file of its store)


class World(NamedTuple):
    size: int
    backend: str = "gloo"
    device: str = "cpu"  # or "cuda" or "simulated"


def on_ranks(count=None, timeout=None):
    """Run the test on `count` ranks, or on as many as its `ranks` argument says."""

    def decorate(body):
        @functools.wraps(body)
        def test(**arguments):
            run_in(World(count or arguments["ranks"]), body, arguments, timeout)

        return test

    return decorate


def run(count, body, **arguments):
    """Call a module-level function on each rank, and return the results."""
    return run_in(World(count), body, arguments)


def run_in(world, body, arguments, timeout=None):
    global _group
    timeout = timeout or TIMEOUT
    count, deadline = world.size, time.monotonic() + timeout
    if _group is not None and _group[0] != world and _group[0].backend == "nccl":
        _stop()  # NCCL may wait for all of its ranks to leave a group, and only some would
    while len(_workers) < count:
        ours, theirs = _context.Pipe()
        process = _context.Process(target=_serve, args=(theirs,), daemon=True)
        process.start()
        theirs.close()
        _workers.append((process, ours))
    if _group is None or _group[0] != world:
        _group = world, os.path.join(_scratch().name, str(time.monotonic_ns()))
    pipes = [pipe for _, pipe in _workers[:count]]
    for rank, pipe in enumerate(pipes):
        pipe.send((rank, _group, body.__module__, body.__qualname__, arguments, timeout))

    results, failures = {}, []
    while waiting := [pipe for pipe in pipes if pipe not in results]:
        if not (ready := wait(waiting, max(deadline - time.monotonic(), 0))):
            failures.append(f"ranks {[pipes.index(pipe) for pipe in waiting]} did not finish")
            break
        for pipe in ready:
            try:
                ok, results[pipe] = pipe.recv()
            except EOFError:
                ok, results[pipe] = False, "the process died"
            if not ok:
                failures.append(f"rank {pipes.index(pipe)}: {results[pipe]}")
                deadline = min(deadline, time.monotonic() + 0.5)
    if failures:
        _stop()
        alike = {failure.partition(":")[2]: failure for failure in failures}
        pytest.fail("\n".join(alike.values()), pytrace=False)
    return [results[pipe] for pipe in pipes]


@functools.cache
def _scratch():
    return tempfile.TemporaryDirectory()


@atexit.register
def _stop():
    global _group
    _group = None
    while _workers:
        process, _ = _workers.pop()
        process.kill()
        process.join()


def _serve(pipe):
    torch.set_num_threads(1)
    current = None
    while True:
        try:
            rank, group, module, name, arguments, timeout = pipe.recv()
        except EOFError:
            os._exit(0)
        world, path = group
        try:
            if group != current:
                if dist.is_initialized():
                    dist.destroy_process_group()
                current = group
                if world.device == "cuda":
                    torch.cuda.set_device(rank % torch.cuda.device_count())
                address = f"file://{path}"
                dist.init_process_group(world.backend, address, rank=rank, world_size=world.size)
            body = inspect.unwrap(getattr(importlib.import_module(module), name))
            torch.manual_seed(0)
            with warnings.catch_warnings(), _on(world.device, timeout):
                result = body(**arguments)
            pipe.send((True, result))
        except BaseException:
            pipe.send((False, traceback.format_exc()))


@contextlib.contextmanager
def _on(device, timeout):
    if device == "cpu":
        yield
    elif device == "simulated":
        from simulated import simulated

        with simulated():
            yield
    else:
        torch.backends.cudnn.allow_tf32 = False  # it rounds by more than the oracle allows
        faulthandler.dump_traceback_later(0.75 * timeout)  # where each thread is, if it hangs
        yield
        torch.cuda.synchronize()  # so that a kernel's fault fails this test, and not the next
        faulthandler.cancel_dump_traceback_later()
