"""TiledLinear is nn.Linear, and stage 3 never holds more than a few of its tiles."""

import math
import weakref

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from models import WIDTH, size, square_loss
from oracle import Twins, close, config, sgd
from ranks import on_ranks
from torch import nn

from zeroimpl import ZeroEngine
from zeroimpl.checkpointing import checkpoint
from zeroimpl.zero import GatheredParameters, Init, TiledLinear, TiledLinearReturnBias

HIDDEN = 101
TILE = 7 * 17
"""The largest of 2 x 6 tiles of a layer from WIDTH to HIDDEN."""


def whole(layer, of=lambda param: param):
    rows = [torch.cat([of(tile.weight) for tile in row], 1) for row in layer.linears]
    return torch.cat(rows), torch.cat([of(row[-1].bias) for row in layer.linears])


class ReturnsBias(nn.Linear):
    def forward(self, x):
        return F.linear(x, self.weight), self.bias


class TiledBlock(nn.Module):
    def __init__(self, returns_bias=False, checkpointed=False):
        super().__init__()
        self.returns_bias, self.checkpointed = returns_bias, checkpointed
        self.norm = nn.LayerNorm(WIDTH)
        cls, tile = (
            (TiledLinearReturnBias, ReturnsBias) if returns_bias else (TiledLinear, nn.Linear)
        )
        self.up = cls(WIDTH, HIDDEN, in_splits=2, out_splits=6, linear_cls=tile)

    def forward(self, x):
        return checkpoint(self.compute, x) if self.checkpointed else self.compute(x)

    def compute(self, x):
        y = self.up(self.norm(x))
        y = sum(y) if self.returns_bias else y
        return x + F.adaptive_avg_pool1d(y.tanh(), WIDTH)


def blocks(**options):
    return nn.Sequential(*(TiledBlock(**options) for _ in range(2)))


@pytest.mark.parametrize(("in_splits", "out_splits"), [(1, 1), (3, 1), (1, 4), (4, 3), (11, 7)])
def test_values_and_gradients_are_the_whole_layers(in_splits, out_splits):
    plain = nn.Linear(11, 7, dtype=torch.float64)
    tiled = TiledLinear(11, 7, True, in_splits, out_splits, init_linear=plain, dtype=torch.float64)
    x = torch.randn(2, 3, 11, dtype=torch.float64, requires_grad=True)
    results = []
    for layer in (plain, tiled):
        (y := layer(x)).square().sum().backward()
        results.append([y, x.grad])
        x.grad = None
    torch.testing.assert_close(*results)
    torch.testing.assert_close(whole(tiled, lambda p: p.grad), (plain.weight.grad, plain.bias.grad))


def test_the_state_dict_has_deepspeeds_keys_and_shapes():
    state = TiledLinear(5, 3, in_splits=2, out_splits=2).state_dict()
    assert {key: tuple(value.shape) for key, value in state.items()} == {
        "linears.0.0.weight": (2, 3),
        "linears.0.1.weight": (2, 2),
        "linears.0.1.bias": (2,),
        "linears.1.0.weight": (1, 3),
        "linears.1.1.weight": (1, 2),
        "linears.1.1.bias": (1,),
    }


@pytest.mark.parametrize("bias", [True, False])
def test_split_inputs_and_outputs_and_a_returned_bias(bias):
    first, second, x = nn.Linear(5, 7, bias), nn.Linear(7, 4, bias), torch.randn(3, 5)
    up = TiledLinear(5, 7, bias, 1, 3, True, combine_out_splits=False, init_linear=first)
    down = TiledLinearReturnBias(7, 4, bias, 3, 2, True, linear_cls=ReturnsBias, init_linear=second)
    assert [part.shape[1] for part in up(x)] == [3, 2, 2]
    torch.testing.assert_close(down(up([x])), (F.linear(first(x), second.weight), second.bias))


def test_initial_values_follow_the_whole_fan_in():
    torch.manual_seed(0)
    layer, bound = TiledLinear(203, 400, in_splits=9, out_splits=2), 1 / math.sqrt(203)
    for _ in range(2):
        for values in whole(layer):
            assert 0.98 * bound < values.abs().max() <= bound * 1.0001
            assert math.isclose(values.std().item(), bound / math.sqrt(3), rel_tol=0.08)
        layer.reset_parameters()

    class Ones(nn.Linear):
        def reset_parameters(self):
            nn.init.ones_(self.weight)

    assert TiledLinear(4, 2, False, 2, linear_cls=Ones)(torch.ones(4)).tolist() == [4, 4]


def test_bad_input():
    for splits in ({"in_splits": 0}, {"out_splits": 4}, {"in_splits": 1.5}):
        with pytest.raises(ValueError, match="_splits"):
            TiledLinear(5, 3, **splits)
    for other in (nn.Linear(3, 5), nn.Linear(5, 3, bias=False), nn.ReLU()):
        with pytest.raises(ValueError, match=r"weight \(3, 5\) and bias \(3,\). Build it with"):
            TiledLinear(5, 3, init_linear=other)
    with pytest.raises(ValueError, match=r"last dimensions \[5\], but got shapes \[\(2, 4\)\]"):
        TiledLinear(5, 3, in_splits=2)(torch.ones(2, 4))
    with pytest.raises(ValueError, match=r"split=True.*last dimensions \[3, 2\]"):
        TiledLinear(5, 3, in_splits=2, input_is_already_split=True)(torch.ones(2, 5))
    with pytest.raises(TypeError, match="Use TiledLinear for it"):
        TiledLinearReturnBias(5, 3)(torch.ones(2, 5))


@pytest.mark.parametrize(
    ("stage", "options", "autocast"),
    [(2, {}, False), (3, {"returns_bias": True}, False), (3, {"checkpointed": True}, True)],
)
@on_ranks(2)
def test_training(stage, options, autocast):
    loss = torch.autocast("cpu", enabled=autocast)(square_loss)
    Twins(TiledBlock(**options), config(stage)).train(loss, steps=2)


@pytest.mark.parametrize(
    ("own", "returns_bias"),
    [({}, False), ({"units": ["TiledBlock"]}, True), ({"min_unit_size": 10**4}, False)],
)
@on_ranks(2)
def test_tiles_are_gathered_two_at_a_time_inside_a_block(own, returns_bias):
    model = blocks(returns_bias=returns_bias)
    options = {"zero_optimization": {"stage": 3}, "zeroimpl": own}
    engine = ZeroEngine(model, options, optimizer=sgd)
    for step in range(2):
        engine.backward(square_loss(engine, dist.get_rank(), step))
        engine.step()
    stats = engine.stats()
    assert TILE < stats.peak_live_parameters <= 2 * TILE + 2 * size(model[0].norm)
    assert stats.gathers["1.up.linears.3.1"] == 4


@on_ranks(2)
def test_a_recompute_does_not_keep_all_tiles():
    layer, buffers, most = TiledLinear(WIDTH, 30 * 9, out_splits=30), weakref.WeakSet(), []
    engine = ZeroEngine(layer, config(3), optimizer=sgd)

    def count_buffers(tile, args):
        buffers.add(tile.weight.untyped_storage())
        most.append(len(buffers))

    for (tile,) in layer.linears:
        tile.register_forward_pre_hook(count_buffers)
    for _ in range(2):
        engine.backward(checkpoint(engine, torch.ones(WIDTH, requires_grad=True)).sum())
        engine.step()
    assert len(most) == 2 * 2 * 30 and max(most) < 15  # with those that wait in the pool
    assert engine.stats().peak_live_parameters <= 6 * size(tile)


@on_ranks(2)
def test_under_init_and_from_a_sharded_layer():
    def build():
        torch.manual_seed(0)
        source = nn.Sequential(nn.Linear(WIDTH, 9))
        copied = TiledLinear(WIDTH, 9, in_splits=3, out_splits=2, init_linear=source[0])
        return source[0], nn.Sequential(copied, TiledLinear(9, 5, in_splits=2, out_splits=2))

    plain_source, plain = build()
    with Init():
        source, model = build()
    assert all("Sharded" in repr(p) for p in (source.weight, *model.parameters()))
    engine = ZeroEngine(model, config(3), optimizer=sgd)
    torch.testing.assert_close(engine.full_state_dict(), plain.state_dict(), rtol=0, atol=0)

    torch.manual_seed(dist.get_rank())
    model[0].copy_params_from(nn.Linear(WIDTH, 9))
    torch.manual_seed(0)
    with GatheredParameters(model.parameters()):
        close(whole(model[0])[0], nn.Linear(WIDTH, 9).weight, tolerance=0)
    outside = TiledLinear(WIDTH, 9, out_splits=2, init_linear=source)
    torch.testing.assert_close(whole(outside), (plain_source.weight, plain_source.bias))
