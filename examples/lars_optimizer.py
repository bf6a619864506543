"""LARS, which scales a step by norms of whole tensors. Run: python examples/lars_optimizer.py"""

import math
from functools import partial

import torch
from torch import nn

from zeroimpl.extend import PieceOptimizer
from zeroimpl.testing import Twins, run


class Lars(PieceOptimizer):
    state_names = ("velocity",)

    def __init__(self, params, lr, momentum=0.9):
        super().__init__(params, {"lr": lr, "momentum": momentum})

    def measure(self, piece):
        return piece.weights.square().sum(), piece.grad.square().sum()

    def update(self, piece, totals):
        weights, grad = map(math.sqrt, totals)  # the norms of the whole parameter
        trust = weights / grad if weights and grad else 1.0
        velocity = piece.state["velocity"].mul_(piece.group["momentum"])
        piece.weights.sub_(velocity.add_(piece.grad, alpha=trust), alpha=piece.group["lr"])


def loss(model, rank, step):
    x = torch.randn(64, 15, generator=torch.Generator().manual_seed(100 * step + rank))
    return (model(x) - x.roll(1, 1)).square().mean()


def train(optimizer):
    """The twins check every step of the shards against the same optimizer on whole tensors."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(15, 63), nn.Tanh(), nn.Linear(63, 15))
    twins = Twins(model, {"zero_optimization": {"stage": 3}}, optimizer, tolerance=1e-3)
    engine = twins.train(loss, steps=20).engine
    with torch.no_grad():
        return engine.stats().optimizer_bytes // engine.global_steps, loss(engine, 0, 999).item()


def compare():
    kinds = {"SGD": partial(torch.optim.SGD, momentum=0.9), "LARS": Lars}
    rates = (0.003, 0.03, 0.3)
    return [(name, lr, *train(partial(kinds[name], lr=lr))) for name in kinds for lr in rates]


if __name__ == "__main__":
    print("optimizer   rate  its bytes a step  held-out loss")
    for row in run(compare, 2)[0]:
        print("{:9}  {:5}  {:16}  {:13.4f}".format(*row))
