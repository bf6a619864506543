"""Stacked experts are built and initialised a slice at a time, and get the plain model's values."""

from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from experts import config
from live_bytes import peak_resident
from ranks import on_ranks
from sharded_building import assert_same, assert_sharded
from stores import device_for, offloaded
from torch import nn

from zeroimpl import ZeroEngine, zero
from zeroimpl.sharding.parameters.info import known_info
from zeroimpl.zero import stacks

ELEMENT_WISE = [
    partial(nn.init.normal_, std=0.3),
    partial(nn.init.uniform_, a=-2),
    partial(nn.init.constant_, val=3),
    nn.init.zeros_,
    nn.init.ones_,
    nn.init.xavier_normal_,
    lambda param: nn.init.normal_(param, generator=torch.Generator().manual_seed(5)),
]


def built(shapes, initialisers, dtype=torch.float32):
    """As in Transformers, the initialisers come after all constructors."""
    model = nn.ModuleList(nn.ParameterList([torch.empty(s, dtype=dtype)]) for s in shapes)
    for param, initialise in zip(model.parameters(), initialisers, strict=True):
        assert initialise(param) is param
    return model


def gathers(model):
    return known_info(next(model.parameters())).unit.resources.stats.gathers.total()


@pytest.mark.parametrize(
    ("shape", "dtype", "store"),
    [  # the last slice is too short to stand alone, is no whole number of blocks, or is full
        ((3, 5, 9), torch.float32, None),
        ((3, 7, 7), torch.bfloat16, "nvme"),
        ((4, 4, 8), torch.float64, None),
        ((3, 7, 7), torch.float32, "host, simulated"),
    ],
)
@on_ranks(3)
def test_slices_give_the_plain_values_and_random_state(shape, dtype, store):
    def build():
        return built([shape] * len(ELEMENT_WISE), ELEMENT_WISE, dtype), torch.rand(3)

    plain, after = build()
    torch.manual_seed(dist.get_rank())
    with device_for(store or "host"), mock.patch.object(stacks, "SLICE", 64):
        with zero.Init(config=store and offloaded(config(3), store)):
            model, drawn = build()
        assert gathers(model) == 0 and torch.equal(drawn, after)
        assert_sharded(model)
        assert_same(model, plain)


@on_ranks(2)
def test_any_other_write_and_a_stack_in_memory_take_the_usual_way():
    def while_aliased(param):
        alias = param.data
        assert torch.equal(nn.init.normal_(param), alias)
        return param

    def in_the_constructor():
        return nn.ParameterList([torch.randn(3, 5, 9)])

    def build():
        model = built([(3, 5, 9)] * 2, [nn.init.kaiming_uniform_, while_aliased])
        return model.append(in_the_constructor())

    plain = build()
    torch.manual_seed(0)
    with mock.patch.object(stacks, "SLICE", 64), zero.Init():
        model = build()
        with pytest.raises(RuntimeError, match="leaf Variable that requires grad"):
            model[0][0].normal_()
    assert_same(model, plain)


@on_ranks(2)
def test_ranks_that_draw_different_slices_are_refused():
    with mock.patch.object(stacks, "SLICE", 64):
        with zero.Init():
            model = built([(3, 5, 9)], [nn.init.zeros_])
        torch.manual_seed(dist.get_rank())
        nn.init.normal_(model[0][0])
    with pytest.raises(RuntimeError, match="in a way that another rank has not"):
        ZeroEngine(model, {"zero_optimization": {"stage": 3}})


@on_ranks(4)
def test_a_rank_holds_only_its_piece_of_a_stack():
    with mock.patch.object(stacks, "SLICE", 2**17):
        with zero.Init():
            built([(2, 512, 512)], [nn.init.normal_])  # loads code, and connects
        with peak_resident() as peak, zero.Init():
            model = built([(6, 1024, 1024)], [nn.init.normal_])
    assert peak() < 0.5 * model[0][0].nbytes  # its piece is a quarter
