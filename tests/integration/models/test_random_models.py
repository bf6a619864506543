"""Seeded random module trees, control flow, budgets and stores, against plain PyTorch.

ZEROIMPL_RANDOM_CASES sets how many are drawn.
"""

import os
import random

import pytest
import torch
import torch.nn.functional as F
from clusters import HIERARCHICAL, HYBRID, SECONDARY
from oracle import Twins, adamw, batch, config, sgd
from ranks import on_ranks
from stores import STORES, device_for, offloaded
from torch import nn
from torch.utils.checkpoint import checkpoint

CASES = int(os.environ.get("ZEROIMPL_RANDOM_CASES", "30"))
WIDTH = 7


class Leaf(nn.Module):
    def __init__(self, rng):
        super().__init__()
        hidden = rng.choice([WIDTH, WIDTH, 1, 5, 19])
        self.norm = nn.LayerNorm(WIDTH) if rng.random() < 0.4 else nn.Identity()
        self.up = nn.Linear(WIDTH, hidden, bias=rng.random() < 0.7)
        self.down = nn.Linear(hidden, WIDTH)
        self.unused = nn.Parameter(torch.ones(rng.choice([0, 3]))) if rng.random() < 0.2 else None

    def forward(self, x, path):
        return x + self.down(self.up(self.norm(x)).tanh())


class Branch(nn.Module):
    """Runs its children in a way that `path`, a seed that may differ by rank and step, decides."""

    def __init__(self, rng, depth):
        super().__init__()
        self.flow = rng.choice(["all", "all", "one", "some", "shuffled", "loop"])
        self.call = rng.choice(["plain"] * 3 + ["forward", "read", "checkpoint", "reentrant"])
        self.salt = rng.random()
        self.gain = nn.Parameter(torch.rand(WIDTH) + 0.5) if rng.random() < 0.4 else None
        self.parts = nn.ModuleList(
            Branch(rng, depth - 1) if depth and rng.random() < 0.5 else Leaf(rng)
            for _ in range(rng.randint(1, 4))
        )

    def forward(self, x, path):
        rng, parts = random.Random(f"{path} {self.salt}"), list(self.parts)
        chosen = {
            "all": parts,
            "one": [rng.choice(parts)],
            "some": [part for part in parts if rng.random() < 0.6],
            "shuffled": rng.sample(parts, len(parts)),
            "loop": parts[:2] * rng.randint(0, 2),
        }
        for part in chosen[self.flow]:
            x = self.run(part, x, path)
        return x if self.gain is None else x * self.gain

    def run(self, part, x, path):
        if self.call == "forward":
            return part.forward(x, path)
        if self.call == "read" and isinstance(part, Leaf):
            return x + F.linear(x @ part.up.weight.t(), part.down.weight).tanh()
        if self.call in ("checkpoint", "reentrant") and x.requires_grad:
            return checkpoint(part, x, path, use_reentrant=self.call == "reentrant")
        return part(x, path)


def draw_model(rng):
    model = nn.ModuleDict({"body": Branch(rng, depth=2), "head": nn.Linear(WIDTH, WIDTH)})
    if rng.random() < 0.7:
        model = Root(model)
    squares = [
        m for m in model.modules() if isinstance(m, nn.Linear) and m.weight.shape == (WIDTH,) * 2
    ]
    for _ in range(rng.choice([0, 1, 3])):
        rng.choice(squares).weight = rng.choice(squares).weight
    frozen = rng.choice([0, 0, 0.3, 0.8])
    for param in model.body.parameters():
        param.requires_grad_(rng.random() >= frozen)
    return model


class Root(nn.Module):
    def __init__(self, parts):
        super().__init__()
        self.body, self.head = parts["body"], parts["head"]

    def forward(self, x, path):
        return self.head(self.body(x, path))


def draw_settings(rng):
    def budget(*extra):
        return rng.choice([None, None, 1, 100, 400, 10**9, *extra])

    keys = "prefetch_bucket_size max_live_parameters max_reuse_distance sub_group_size"
    zero = {key: budget(0) for key in keys.split()}
    zero["param_persistence_threshold"] = rng.choice([0, 0, 0, None, 7])
    zero["reduce_bucket_size"], zero["overlap_comm"] = budget(), rng.random() < 0.85
    own = {
        "min_unit_size": rng.choice([0, 0, None, 60]),
        "max_unit_size": rng.choice([60, 200, 10**9]),
        "collectives": rng.choice(["auto"] * 7 + ["stock"]),
    }
    return config(
        rng.choice([0, 1, 2, 2, 3, 3, 3, 3, 3, 3]),
        zero=zero,
        own=own,
        gradient_accumulation_steps=rng.choice([1, 1, 2]),
        gradient_clipping=rng.choice([0, 0.5]),
    )


def on_two_nodes(settings, rng):
    zero = settings["zero_optimization"]
    ways = [{}, HYBRID, {"mics_shard_size": 1}, HIERARCHICAL] if zero["stage"] else [{}]
    ways += [SECONDARY, SECONDARY, SECONDARY | HIERARCHICAL] * (zero["stage"] == 3)
    own = settings["zeroimpl"] | {"ranks_per_node": 2}
    return settings | {"zero_optimization": zero | rng.choice(ways), "zeroimpl": own}


@pytest.mark.parametrize("seed", range(CASES))
def test_random_case(seed):
    check_case(ranks=[2, 3, 2, 4, 1][seed // 6 % 5], seed=seed)


@on_ranks()
def check_case(ranks, seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    model, settings, optimizer = draw_model(rng), draw_settings(rng), rng.choice([sgd, adamw])
    store = rng.choice(["device"] * len(STORES) + list(STORES))
    if ranks == 4:
        settings = on_two_nodes(settings, random.Random(f"nodes {seed}"))
    with device_for(store):
        train(Twins(model, offloaded(settings, store), optimizer, tolerance=1e-3), rng, seed)


def train(twins, rng, seed):
    by_rank, by_step = rng.random() < 0.75, rng.choice([1, 2, 99])
    detours = rng.choice([0, 0, 0.3])

    def loss(model, rank, step):
        path = f"{rank * by_rank} {step % by_step}"
        x, local = batch(rank, step, 4, WIDTH).requires_grad_(), random.Random(f"{seed} {path}")

        def run(path):
            if isinstance(twins.model, Root):
                return model(x, path).tanh().square().mean()
            return model.head(model.body(x, path)).tanh().square().mean()

        total = run(path)
        if local.random() < detours:
            with torch.no_grad():
                factor = 1 + run(f"{path} evaluation")
            total = total * factor
        if local.random() < detours:
            total = total + run(f"{path} again")
        if local.random() < detours:
            total = total + local.choice(list(model.parameters())).square().sum() / 50
        return total

    twins.train(loss, steps=3, check_gradients=False, check_weights=False).train(loss, steps=1)
