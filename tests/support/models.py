"""Small models with odd sizes."""

import torch
import torch.nn.functional as F
from oracle import DEVICE, batch, seeded
from torch import nn

from zeroimpl.checkpointing import checkpoint

VOCABULARY, WIDTH = 37, 13


class Block(nn.Module):
    def __init__(self, width=WIDTH, hidden=29):
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.up = nn.Linear(width, hidden)
        self.down = nn.Linear(hidden, width)

    def forward(self, x):
        return x + self.down(torch.tanh(self.up(self.norm(x))))


class LanguageModel(nn.Module):
    def __init__(self, layers=4, width=WIDTH, hidden=29, vocabulary=VOCABULARY, tied=True):
        super().__init__()
        self.embed = nn.Embedding(vocabulary, width)
        self.blocks = nn.ModuleList(Block(width, hidden) for _ in range(layers))
        self.norm = nn.LayerNorm(width)
        self.head = nn.Linear(width, vocabulary, bias=False)
        nn.init.normal_(self.embed.weight, std=0.3)
        if tied:
            self.head.weight = self.embed.weight

    def forward(self, tokens):
        x = self.embed(tokens)
        for block in self.blocks:
            x = block(x)
        return self.head(self.norm(x))


def tokens(rank, step):
    return torch.randint(VOCABULARY, (3, 6), generator=seeded(rank, step)).to(DEVICE)


def language_loss(model, rank, step):
    text = tokens(rank, step)
    return F.cross_entropy(model(text[:, :-1]).float().flatten(0, 1), text[:, 1:].flatten())


def stack(layers=4, width=WIDTH):
    return nn.Sequential(*(Block(width) for _ in range(layers)))


class Checkpointed(nn.Sequential):
    def forward(self, x):
        for block in self:
            x = checkpoint(block, x)
        return x


def square_loss(model, rank, step, width=WIDTH):
    dtype = next(p.dtype for p in model.parameters() if p.is_floating_point())
    return model(batch(rank, step, 5, width).to(dtype)).float().square().mean()


def size(module):
    return sum(p.numel() for p in module.parameters())
