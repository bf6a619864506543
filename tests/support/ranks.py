"""Running a test's body on real rank processes, which are reused from test to test."""

import contextlib
import faulthandler
import functools
import gc
import importlib
import inspect
import multiprocessing
import sys
import warnings
import weakref
from typing import NamedTuple
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from zeroimpl.schedule.auto_fence import close_fences
from zeroimpl.testing import RankError, Ranks
from zeroimpl.testing.ranks import _PRELOADED

TIMEOUT = 120

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(_PRELOADED)
_ranks = Ranks()
_modules_frozen = len(sys.modules)
_groups_seen = weakref.WeakSet()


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
    timeout = timeout or TIMEOUT
    call = body.__module__, body.__qualname__, arguments, world.device, timeout
    try:
        return _ranks.run(_call, world.size, *call, timeout=timeout, backend=world.backend)
    except RankError as error:
        failure = str(error)
    pytest.fail(failure, pytrace=False)


@contextlib.contextmanager
def own_ranks():
    """Use new processes, which end with the block. The usual ones, and their imports, are kept."""
    with Ranks() as ranks, mock.patch(f"{__name__}._ranks", ranks):
        yield


def _freeze_imports():
    """Hide newly imported libraries from the garbage collector, which takes 0.4 s to walk them.

    Whatever is frozen is never collected. So this waits for the first test on a new process group,
    when nothing of the earlier tests is in use.
    """
    global _modules_frozen
    if dist.group.WORLD not in _groups_seen and len(sys.modules) > _modules_frozen + 200:
        while gc.collect():
            pass
        gc.freeze()
        _modules_frozen = len(sys.modules)
    _groups_seen.add(dist.group.WORLD)


def _call(module, name, arguments, device, timeout):
    body = inspect.unwrap(function := getattr(importlib.import_module(module), name))
    if body is not function:  # a test of `on_ranks`, which earlier tests' engines must not affect
        close_fences()
    _freeze_imports()
    torch.manual_seed(0)
    with warnings.catch_warnings(), _on(device, timeout):
        return body(**arguments)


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
