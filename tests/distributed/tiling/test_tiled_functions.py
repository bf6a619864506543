"""DeepSpeed's tiled functions give plain PyTorch's gradients, with and without an engine."""

import pytest
import torch
import torch.nn.functional as F
from oracle import Twins, batch, close, config, seeded
from ranks import on_ranks
from tiers import slow
from torch import nn
from torch.utils.checkpoint import checkpoint

from zeroimpl import ZeroEngine
from zeroimpl.tiling import TiledFusedLogitsLoss, TiledMLP, sequence_tiled_compute

WORDS = 19


class Mlp(nn.Sequential):
    def __init__(self, dropout=0.0):
        super().__init__(nn.Linear(6, 13), nn.GELU(), nn.Dropout(dropout), nn.Linear(13, 6))


def summed_loss(model, x, y, mask=None):
    losses = F.cross_entropy(model.head(x).float(), y, reduction="none")
    return (losses if mask is None else losses * mask).sum()


class Model(nn.Module):
    """With no tiles, it is the plain model."""

    def __init__(self):
        super().__init__()
        self.first, self.head = nn.Linear(6, 6), nn.Linear(6, WORDS)
        self.mlps = nn.ModuleList([Mlp(), Mlp()])

    def forward(self, x, y=None, tiles=0):
        x = self.first(x.to(self.first.weight.dtype))
        for mlp in self.mlps:
            x = x + (TiledMLP.apply(Mlp.forward, mlp, x, tiles, []) if tiles else mlp(x))
        return x if y is None else self.loss(x, y, tiles)

    def loss(self, x, y, tiles):
        if not tiles:
            return summed_loss(self, x.flatten(0, 1), y.flatten())
        weights = self.head.parameters()
        return TiledFusedLogitsLoss.apply(summed_loss, self, x, y, None, tiles, weights, "sum")


def data(rank=0, step=0):
    length = 11 + 2 * rank
    return batch(rank, step, 2, length, 6), torch.randint(
        WORDS, (2, length), generator=seeded(rank)
    )


def gradients(loss, model, *inputs):
    tensors = [*inputs, *(param for param in model.parameters() if param.requires_grad)]
    loss.backward()
    found = [loss.detach(), *(tensor.grad for tensor in tensors)]
    for tensor in tensors:
        tensor.grad = None
    return found


@pytest.mark.parametrize(
    ("stage", "precision", "where"),
    [
        (3, "fp32", "inside"),
        (3, "fp16", "outside"),
        (1, "fp16", "inside"),
        slow(0, "bf16", "outside"),
        slow(2, "fp32", "outside"),
        slow(3, "bf16", "inside"),
    ],
)
@on_ranks(2)
def test_ranks_with_different_numbers_of_tiles_gather_and_reduce_once(stage, precision, where):
    """DeepSpeed leaves the head's gradient without the division, the scale and the accumulation."""

    def loss(model, rank, step):
        (x, y), tiled = data(rank, step), isinstance(model, ZeroEngine)
        tiles = (2 + 3 * rank) * tiled
        if where == "inside":
            return model(x, y, tiles) / 8
        return (model.module if tiled else model).loss(model(x, None, tiles), y, tiles) / 8

    units = {"units": ["Linear"]}  # so that each tile of an MLP uses two
    twins = Twins(Model(), config(stage, precision, own=units, gradient_accumulation_steps=2))
    engine = twins.train(loss, steps=2).engine
    before = engine.stats()
    engine.backward(loss(engine, twins.rank, 0))
    after = engine.stats()
    if stage == 3:
        assert max((after.gathers - before.gathers).values()) == 2  # forward and backward
    if stage >= 2:
        reductions = after.reductions - before.reductions
        assert list(reductions.values()) == [1] * len(engine.plan.units)


@on_ranks(2)
def test_parameters_that_are_not_named_are_trained_too():
    def loss(model, rank, step):
        x, y = data(rank, step)
        x = model(x)
        if not isinstance(model, ZeroEngine):
            return model.loss(x, y, 0) / 3

        def tile(x, y):
            return summed_loss(model.module, x.flatten(0, 1), y.flatten())

        cut = {"x": x, "y": y}
        return sequence_tiled_compute(tile, x.shape[1], 2 + rank, cut, {}, "x", None, 0, "sum") / 3

    Twins(Model(), config(3, gradient_accumulation_steps=2)).train(loss, steps=2)


@pytest.mark.parametrize("frozen", [False, True])
def test_a_later_scaling_of_the_loss_reaches_the_head_and_its_hook_runs_once(frozen):
    model, (x, y) = Model(), data()
    model.first.requires_grad_(not frozen), model.mlps.requires_grad_(not frozen)
    model.head.weight.register_hook(lambda grad: 3 * grad)
    expected = gradients(model(x, y) / 8, model)
    torch.testing.assert_close(gradients(model(x, y, tiles=4) / 8, model), expected)
    found = torch.autograd.grad(model(x, y, tiles=3) / 8, model.head.bias)
    torch.testing.assert_close(found[0], expected[2 if frozen else 4])
    with torch.inference_mode():
        torch.testing.assert_close(model(x, y, tiles=4) / 8, expected[0])


def test_the_mean_is_over_the_tiles_that_there_are():
    """Six tiles of at most two of nine tokens are five."""
    model, x, y = Model(), torch.randn(1, 9, 6, requires_grad=True), torch.randint(WORDS, (1, 9))
    mask = torch.rand(1, 9) < 0.7
    expected = gradients(summed_loss(model, x[0], y[0], mask[0]) / 5, model.head, x)
    tiled = TiledFusedLogitsLoss.apply(summed_loss, model, x, y, mask, 6, None, "mean")
    torch.testing.assert_close(gradients(tiled, model.head, x), expected)


@pytest.mark.parametrize("reduction", [None, "mean", "sum"])
def test_sequence_tiled_compute_differentiates_every_tensor(reduction):
    mlp, x, gate = Mlp(), torch.randn(2, 5, 6), torch.randn(2, 5, 1)
    leaves = [tensor.requires_grad_() for tensor in (x, gate, torch.randn(6), torch.randn(6))]

    def function(x, gate, scale, shift, power):
        return (mlp(x) * gate * scale + shift) ** power

    def passed():
        return {"scale": leaves[2].exp(), "shift": leaves[3], "power": 2}

    whole = function(x, gate, **passed())
    whole = getattr(whole, reduction)() if reduction else whole
    cut, weights = {"x": x, "gate": gate}, list(mlp.parameters())
    tiled = sequence_tiled_compute(function, 5, 4, cut, passed(), "x", weights, 1, reduction)
    found, expected = (gradients(y.sqrt().sum(), mlp, *leaves) for y in (tiled, whole))
    torch.testing.assert_close(found, expected)


def test_backward_draws_the_masks_of_the_forward_and_leaves_the_generator_alone():
    mlp, x = Mlp(dropout=0.5), torch.randn(1, 12, 6, requires_grad=True)
    torch.manual_seed(1)
    expected = gradients(torch.cat([mlp(tile) for tile in x.chunk(3, 1)], 1).norm(), mlp, x)
    following = torch.rand(2)
    torch.manual_seed(1)
    loss = TiledMLP.apply(Mlp.forward, mlp, x, 3, []).norm()
    first = torch.rand(1)
    mlp.eval()  # as for a validation between the forward and its backward
    torch.testing.assert_close(gradients(loss, mlp, x), expected)
    assert torch.equal(torch.cat([first, torch.rand(1)]), following) and not mlp[2].training


def test_an_mlp_at_the_end_of_a_checkpoint_runs_twice_and_not_three_times():
    mlp, x, tokens = Mlp(), torch.randn(1, 12, 6, requires_grad=True), []
    expected = gradients((x + mlp(x.sin())).norm(), mlp, x)
    mlp[0].register_forward_pre_hook(lambda _, args: tokens.append(args[0].shape[1]))

    def block(x):
        return x + TiledMLP.apply(Mlp.forward, mlp, x.sin(), 3, [])

    found = gradients(checkpoint(block, x, use_reentrant=False).norm(), mlp, x)
    torch.testing.assert_close(found, expected)
    assert tokens == [4] * 6


def test_the_gradients_of_many_16_bit_tiles_are_added_in_fp32():
    layer, x = nn.Linear(2, 2).bfloat16(), torch.ones(600, 2, dtype=torch.bfloat16)
    TiledMLP.apply(nn.Linear.forward, layer, x, 300, []).sum().backward()
    close(layer.bias.grad.float(), torch.full([2], 600.0))  # in bf16, the sum would stop at 512


def test_bad_uses_are_refused():
    model, (x, y) = Model(), data()
    mlp, cut = model.mlps[0], {"x": x}
    with pytest.raises(ValueError, match="shards must be a whole number of at least 1, not 0"):
        TiledMLP.apply(Mlp.forward, mlp, x, 0, [])
    with pytest.raises(TypeError, match="must return one tensor, not a tuple"):
        TiledMLP.apply(lambda mlp, x: (mlp(x), None), mlp, x, 2, [])
    with pytest.raises(ValueError, match="one result for each token"):
        TiledMLP.apply(lambda mlp, x: mlp(x)[:, :1], mlp, x, 2, [])
    with pytest.raises(ValueError, match=r"x has \(2, 11, 6\), y has \(2, 10\)"):
        TiledFusedLogitsLoss.apply(summed_loss, model, x, y[:, 1:], None, 2, [], "sum")
    with pytest.raises(ValueError, match="must be a tensor of one element"):
        TiledFusedLogitsLoss.apply(lambda _, x, y: x, model, x, y, None, 2, [], "sum")
    with pytest.raises(ValueError, match="output_reduction must be one of"):
        TiledFusedLogitsLoss.apply(summed_loss, model, x, y, None, 2, [], "none")
    with pytest.raises(ValueError, match=r"needs tensors of \(batch, 12, ...\)"):
        sequence_tiled_compute(torch.sin, 12, 2, cut, {}, "x")
    with pytest.raises(ValueError, match="'y', which is not among"):
        sequence_tiled_compute(torch.sin, 11, 2, cut, {}, "y")
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.grad(model(x, y, tiles=2), model.head.bias, create_graph=True)
    loss = model(x, y, tiles=2)
    mlp[0].weight.detach().add_(1)
    with pytest.raises(RuntimeError, match="Call backward before the step"):
        loss.backward()
