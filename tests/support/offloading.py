"""A model and a step that the tests of offload share."""

import os

import torch
import torch.distributed as dist
from oracle import batch
from torch import nn


def nadam(params):
    """It has scalars that depend on the step, which every tile must start from."""
    return torch.optim.NAdam(params, lr=0.01, eps=1e-2)


def assert_same(actual, expected, what):
    for name, value in expected.items():
        assert torch.equal(actual[name], value), f"{name} differs with {what}"


def layers(count=8, width=128):
    """Each shard is a whole number of blocks, so that traffic can be counted exactly."""
    return nn.Sequential(*(nn.Linear(width, width, bias=False) for _ in range(count)))


def take_step(engine, step=0):
    x = batch(dist.get_rank(), step, 4, engine.module[0].in_features)
    engine.backward(engine(x.to(engine.module[0].weight.dtype).requires_grad_()).square().mean())
    engine.step()


def swap_files(directory, pid="self"):
    """They have no names, so they can be reached only through their descriptors."""
    links = (f"/proc/{pid}/fd/{fd}" for fd in os.listdir(f"/proc/{pid}/fd"))
    ours = (x for x in links if os.path.exists(x) and os.readlink(x).startswith(str(directory)))
    return list({os.stat(link).st_ino: link for link in ours}.values())
