"""The model, the data and the optimizer of all chapters. Nothing here knows of other ranks."""

import torch
from torch import nn

N = 3  # ranks
BLOCKS, WIDTH, HIDDEN = 6, 81, 613  # a block has 100,000 parameters, which 3 does not divide
P = BLOCKS * (2 * WIDTH * HIDDEN + WIDTH + HIDDEN)  # parameters
LR, BETA1, BETA2, EPS = 1e-3, 0.9, 0.999, 1e-5


class Block(nn.Module):
    def __init__(self, width, hidden):
        super().__init__()
        self.up, self.down = nn.Linear(width, hidden), nn.Linear(hidden, width)

    def forward(self, x):  # x: [rows, 81]
        return x + self.down(self.up(x).tanh())


class Model(nn.Module):
    def __init__(self, seed=0, blocks=BLOCKS, width=WIDTH, hidden=HIDDEN):
        super().__init__()
        torch.manual_seed(seed)
        self.blocks = nn.ModuleList(Block(width, hidden) for _ in range(blocks))

    def forward(self, x, skip=None):
        for number, block in enumerate(self.blocks):
            if number != skip:
                x = block(x)
        return x


def loss(model, rank, step, skips=None, shape=(5, WIDTH)):
    """Each rank has its own data at each step. `skips` maps ranks to a block to leave out."""
    x = torch.randn(shape, generator=torch.Generator().manual_seed(1000 * step + rank))
    return (model(x, (skips or {}).get(rank)) - x.sin()).square().mean()


def adam(weights, grads, moments, step):
    """Update in place. weights, grads: [n]; moments: [2, n]; steps count from 1."""
    mean, square = moments
    mean.lerp_(grads, 1 - BETA1)
    square.lerp_(grads * grads, 1 - BETA2)
    spread = (square / (1 - BETA2**step)).sqrt_().add_(EPS)
    weights.addcdiv_(mean, spread, value=-LR / (1 - BETA1**step))
