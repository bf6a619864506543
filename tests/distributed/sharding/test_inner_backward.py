"""A backward inside a forward, as a tiled loss makes, counts as a part of the next loss."""

import math

import pytest
import torch
from oracle import Twins, batch, config
from ranks import on_ranks
from torch import nn

from zeroimpl.utils import safe_get_full_grad


class TiledLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx, head, x, tiles, scale):
        parts, total = [part.detach().requires_grad_() for part in x.chunk(tiles)], 0
        for part in parts:
            with torch.enable_grad():
                value = head(part).float().square().sum() / len(x)
                scaled = scale(value)
            scaled.backward()
            total += value.detach()
        ctx.save_for_backward(torch.cat([part.grad for part in parts]) / scale(torch.ones(())))
        return total

    @staticmethod
    def backward(ctx, grad):
        return None, ctx.saved_tensors[0] * grad, None, None


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.head = nn.Embedding(13, 11), nn.Linear(11, 5)

    def forward(self, tokens, tiles=0, scale=None):
        x = self.first(tokens)
        if tiles is None:
            return x
        if tiles:
            return TiledLoss.apply(self.head, x, tiles, scale)
        return self.head(x).float().square().sum() / len(x)


def tokens(rank, step):
    return (3 * batch(rank, step, 6)).abs().long().clamp(max=12)


def plain_loss(model, rank, step):
    return model(tokens(rank, step))


def tiled_loss(twins, where="inside", scaled=True):
    scale = twins.engine.scale if scaled and twins.engine.fp16_enabled() else torch.positive
    text, tiles = tokens(twins.rank, twins.micro_step), 2 + twins.rank
    if where == "inside":
        return twins.engine(text, tiles, scale)
    return TiledLoss.apply(twins.model.head, twins.engine(text, None), tiles, scale)


@pytest.mark.parametrize(
    ("stage", "precision", "where"),
    [
        (0, "fp32", "outside"),
        (1, "bf16", "inside"),
        (2, "fp16", "outside"),
        (3, "fp16", "inside"),
        (3, "fp32", "inside"),
        (3, "fp32", "outside"),
    ],
)
@on_ranks(2)
def test_it_gets_the_share_of_its_loss(stage, precision, where):
    twins = Twins(Net(), config(stage, precision, gradient_accumulation_steps=2))
    engine = twins.engine
    for micro, divided in enumerate([False, False, True, False, True, True]):
        engine.backward(tiled_loss(twins, where), scale_wrt_gas=divided)
        twins.plain_backward(plain_loss, share=1 / 2 if divided else 1)
        twins.step() if micro % 2 else engine.step()
    for micro in range(2):
        engine.scale(tiled_loss(twins, where)).backward()
        twins.plain_backward(plain_loss, share=1 / 2)
        twins.step() if micro % 2 else engine.step()


@pytest.mark.parametrize("stage", [1, 3])
@on_ranks(2)
def test_it_gets_the_weight_of_its_loss(stage):
    twins = Twins(Net(), config(stage))
    for weights in [(1, 2), (7, 0)]:
        handles = [
            param.register_hook(lambda grad: grad * math.nan)
            for param in (twins.model.parameters() if not weights[twins.rank] else ())
        ]
        twins.engine.backward(tiled_loss(twins), weight=weights[twins.rank])
        for handle in handles:
            handle.remove()
        for rank, weight in enumerate(weights):
            twins.plain.backward(plain_loss(twins.plain.model, rank, twins.micro_step), weight / 10)
        twins.micro_step += 1
    twins.step()


@pytest.mark.parametrize("owner", ["engine", "model"])
@on_ranks(2)
def test_zero_grad_discards_it(owner):
    twins = Twins(Net(), config(3))
    tiled_loss(twins)
    getattr(twins, owner).zero_grad()
    twins.train(plain_loss, steps=1)


@on_ranks(2)
def test_a_step_takes_it_without_another_backward():
    twins = Twins(Net(), config(2))
    tiled_loss(twins)
    twins.plain.model.first.requires_grad_(False)
    twins.plain_backward(plain_loss)
    twins.step(check_gradients=False)


@on_ranks(2)
def test_in_fp16_an_unscaled_tile_is_an_error():
    twins = Twins(Net(), config(3, "fp16"))
    with pytest.raises(RuntimeError, match="a loss that was not scaled"):
        tiled_loss(twins, scaled=False)
    twins.train(plain_loss, steps=1)


@pytest.mark.parametrize("first", ["a backward", "a read"])
@on_ranks(2)
def test_a_share_that_comes_too_late_is_an_error(first):
    twins = Twins(Net(), config(2, gradient_accumulation_steps=2))
    one, other = tiled_loss(twins), tiled_loss(twins)
    if first == "a read":
        safe_get_full_grad(twins.model.head.weight)
    else:
        twins.engine.backward(one)
    with pytest.raises(RuntimeError, match="already counted"):
        twins.engine.backward(other, scale_wrt_gas=False)
