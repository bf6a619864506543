"""A prefetch policy that counts units, not elements. Run: python examples/prefetch_policy.py"""

import torch
from torch import nn

from zeroimpl.extend import Extensions
from zeroimpl.testing import Twins, run

STEPS = 5


def units_ahead(count):
    """`current` is the unit in use, and `ahead` those that would be gathered beside it."""
    return lambda current, ahead: len(ahead) <= count


def loss(model, rank, step):
    x = torch.randn(32, 383, generator=torch.Generator().manual_seed(100 * step + rank))
    return (model(x) - x).square().mean()


def measure(count):
    model = nn.Sequential(*(nn.Sequential(nn.Linear(383, 383), nn.Tanh()) for _ in range(8)))
    config = {"zero_optimization": {"stage": 3}}
    extensions = Extensions(prefetch=units_ahead(count))
    twins = Twins(model, config, lambda p: torch.optim.SGD(p, lr=0.1), extensions=extensions)
    engine = twins.train(loss).engine  # a policy must not change the result

    before = engine.stats()
    for step in range(STEPS):
        engine.backward(loss(engine, twins.rank, step))
        engine.step()
    after = engine.stats()
    hits = (after.prefetch_hits - before.prefetch_hits) / STEPS
    waited = (after.wait_seconds["gather"] - before.wait_seconds["gather"]) / STEPS
    return count, hits, after.peak_live_parameters, waited * 1e3


def compare():
    return [measure(count) for count in (0, 1, 3)]


if __name__ == "__main__":
    print("units ahead  hits a step  most elements gathered  ms waited a step")
    for row in run(compare, 2)[0]:
        print("{:11}  {:11.0f}  {:22,}  {:16.2f}".format(*row))
