"""The oracle of `zeroimpl.testing`, with this suite's configs, data and optimizers."""

import copy
import os

import torch

from zeroimpl import testing

close = testing.assert_close
DTYPES = {"fp32": None, "bf16": torch.bfloat16, "fp16": torch.float16}
DEVICE = torch.device("cuda" if os.environ.get("ZEROIMPL_TEST_DEVICE") == "cuda" else "cpu")


def config(stage, precision="fp32", *, zero=None, own=None, **top):
    """A config under which stage 3 really releases even a tiny model's parameters."""
    settings = {
        "gradient_clipping": 0,
        "zero_optimization": {"stage": stage, "param_persistence_threshold": 0, **(zero or {})},
        "zeroimpl": {"timeout": 60, "min_unit_size": 0, **(own or {})},
    }
    if precision == "bf16":
        settings["bf16"] = {"enabled": True}
    if precision == "fp16":
        settings["fp16"] = {"enabled": True, "initial_scale_power": 8}
    return {**settings, **top}


def seeded(*key):
    """A generator of its own for each rank, step and micro-batch."""
    return torch.Generator().manual_seed(hash(key) % 2**31)


def batch(rank, step, *shape):
    return torch.randn(*shape, generator=seeded(rank, step)).to(DEVICE)


def sgd(params):
    return torch.optim.SGD(params, lr=0.05, momentum=0.9, weight_decay=0.01)


def adamw(params):
    # A large eps, or Adam would blow up the rounding noise in a gradient that is really zero.
    return torch.optim.AdamW(params, lr=0.01, eps=1e-2, weight_decay=0.1)


def assert_released(engine, but=0):
    """No unit that can be released is in memory, apart from so many elements."""
    assert engine.stats().live_parameters <= but


class Plain(testing.Plain):
    def __init__(self, model, optimizer=sgd, *args, **kwargs):
        super().__init__(copy.deepcopy(model).to(DEVICE), optimizer, *args, **kwargs)


class Twins(testing.Twins):
    def __init__(self, model, settings, optimizer=sgd, tolerance=None, **arguments):
        super().__init__(model, settings, optimizer, tolerance, **arguments)
