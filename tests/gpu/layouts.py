"""The ranks that the machine's GPUs allow, and running a test's body on them."""

import functools
import inspect
import os

import oracle
import pytest
import ranks
import torch
from ranks import World
from stores import offloaded

DEVICE = os.environ.get("ZEROIMPL_TEST_DEVICE")
ON_A_CARD = DEVICE == "cuda"

needs_a_card = pytest.mark.skipif(not ON_A_CARD, reason="it observes CUDA itself")


def worlds():
    """NCCL across all GPUs. One GPU gets one rank on NCCL, and two that share it over gloo."""
    if not ON_A_CARD:  # the simulated NCCL runs on top of gloo
        return {f"simulated{size}": World(size, "gloo", "simulated") for size in (1, 2)}
    if (gpus := torch.cuda.device_count()) > 1:
        return {f"nccl{gpus}": World(gpus, "nccl", "cuda")}
    return {"nccl1": World(1, "nccl", "cuda"), "gloo2": World(2, "gloo", "cuda")}


def on_gpus(most_ranks=None, nccl_only=False, simulate=True):
    """Run the test once in each world. Unless `simulate`, a rehearsal runs it on CPU ranks."""

    def decorate(body):
        @functools.wraps(body)
        def test(world, seconds, **arguments):
            if nccl_only and ON_A_CARD and world.backend != "nccl":
                pytest.skip("gloo goes through the host")
            size = min(world.size, most_ranks or world.size)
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
