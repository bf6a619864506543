"""Chapter 8's model: blocks of causal attention and an MLP, on one long sequence."""

import torch
import torch.nn.functional as F
from torch import nn

BLOCKS, TOKENS, HEADS, WIDTH = 2, 600, 6, 48
P = BLOCKS * 12 * WIDTH**2  # parameters


def attend(query, key, value):  # each: [1, tokens, heads, 8]
    by_head = (x.transpose(1, 2) for x in (query, key, value))
    return F.scaled_dot_product_attention(*by_head, is_causal=True).transpose(1, 2)


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.attend = attend  # the only place where one token sees another
        self.qkv = nn.Linear(width, 3 * width, bias=False)
        self.out = nn.Linear(width, width, bias=False)
        self.up = nn.Linear(width, 4 * width, bias=False)
        self.down = nn.Linear(4 * width, width, bias=False)

    def forward(self, x):  # [1, tokens, 48]
        query, key, value = self.qkv(x).unflatten(-1, (3, HEADS, -1)).unbind(2)
        x = x + self.out(self.attend(query, key, value).flatten(2))
        return x + self.down(self.up(x).tanh())


def model(width=WIDTH):
    torch.manual_seed(0)
    return nn.Sequential(*(Block(width) for _ in range(BLOCKS)))


def loss(model, step, part=0, parts=1, shape=(TOKENS, WIDTH)):
    """Return what one of so many slices of the tokens adds to the whole sequence's mean loss."""
    whole = torch.randn(1, *shape, generator=torch.Generator().manual_seed(step))
    x = whole.chunk(parts, 1)[part].clone()
    return (model(x) - x.sin()).square().sum() / whole.numel()
