"""The ranks that the machine's GPUs allow, and running a test's body on them."""

import functools
import inspect
import os
import re

import oracle
import pytest
import ranks
from ranks import World
from stores import offloaded

DEVICE = os.environ.get("ZEROIMPL_TEST_DEVICE")
ON_A_CARD = DEVICE == "cuda"
WORLDS = "ZEROIMPL_TEST_WORLDS"

needs_a_card = pytest.mark.skipif(not ON_A_CARD, reason="it observes CUDA itself")


def worlds():
    """The sets of ranks that WORLDS names, such as "nccl1,gloo2". conftest.py gives a default."""
    found, kinds = {}, "nccl|gloo" if ON_A_CARD else "simulated"
    for name in os.environ.get(WORLDS, "simulated1,simulated2").split(","):
        if not (match := re.fullmatch(rf"({kinds})([1-9]\d*)", name)):
            raise pytest.UsageError(f"{WORLDS} takes {kinds} and a number of ranks, not {name!r}.")
        # The simulated NCCL runs on top of gloo.
        kind = (match[1], "cuda") if ON_A_CARD else ("gloo", "simulated")
        found[name] = World(int(match[2]), *kind)
    return found


def on_gpus(max_ranks=None, nccl_only=False, simulate=True):
    """Run the test in each world. A rehearsal simulates the GPU, unless `simulate` is False."""

    def decorate(body):
        @functools.wraps(body)
        def test(world, seconds, **arguments):
            if nccl_only and ON_A_CARD and world.backend != "nccl":
                pytest.skip("gloo goes through the host")
            if max_ranks == 1 < world.size:
                pytest.skip("the world of one rank runs it")
            size = min(world.size, max_ranks or world.size)
            device = world.device if ON_A_CARD or simulate else "cpu"
            ranks.run_in(World(size, world.backend, device), body, arguments, seconds)

        names = ["world", "seconds", *inspect.signature(body).parameters]
        kind = inspect.Parameter.KEYWORD_ONLY
        test.__signature__ = inspect.Signature([inspect.Parameter(name, kind) for name in names])
        return test

    return decorate


def config(stage, precision="fp32", store="device", *, collectives="stock", **options):
    """The oracle's config, under which a single rank runs its collectives too."""
    settings = oracle.config(stage, precision, own={"collectives": collectives}, **options)
    return offloaded(settings, store)


def train(twins, loss):
    """A check makes the host wait, which would hide a race, so the first steps have none."""
    twins.train(loss, steps=2, check_gradients=False, check_weights=False)
    return twins.train(loss, steps=1)
