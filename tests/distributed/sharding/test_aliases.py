"""Tensors that share a weight's memory behave as in plain PyTorch. See also the random programs."""

import copy
import multiprocessing
import os

import pytest
import torch
from models import WIDTH, size, square_loss, stack
from oracle import Twins, adamw, assert_released, close, config, sgd
from ranks import on_ranks
from stores import device_for, offloaded
from torch import nn
from torch.nn.utils import parameters_to_vector, vector_to_parameters

from zeroimpl import OneBitAdam, ZeroEngine, utils
from zeroimpl.zero import GatheredParameters, Init

SETTINGS = pytest.mark.parametrize(
    ("stage", "store", "precision"),
    [
        (0, "device", "bf16"),
        (1, "device", "fp32"),
        (2, "nvme", "bf16"),
        (2, "host, simulated", "fp32"),
        (3, "device", "fp32"),
        (3, "nvme", "bf16"),
        (3, "host, simulated", "bf16"),
    ],
)


def train(engine, steps=2):
    for step in range(steps):
        engine.backward(square_loss(engine, engine.global_rank, step))
        engine.step()


def masters(model):
    return [utils.safe_get_full_fp32_param(param) for param in model.parameters()]


def equal(found, expected):
    torch.testing.assert_close(list(found), list(expected), rtol=0, atol=0)


@SETTINGS
@on_ranks(3)
def test_aliases_follow_steps_and_loads(stage, store, precision, tmp_path):
    with device_for(store):
        engine = ZeroEngine(stack(), offloaded(config(stage, precision), store), optimizer=sgd)
        kinds = [p.data for p in engine.parameters()], list(engine.module.state_dict().values())
        engine.save_checkpoint(tmp_path)
        for change in (train, lambda engine: engine.load_checkpoint(tmp_path)):
            before = kinds[0][2].clone()
            change(engine)
            assert not torch.equal(kinds[0][2], before)
            for aliases in kinds:
                weights = [master.to(aliases[0].dtype) for master in masters(engine)]
                equal(map(torch.clone, aliases), weights)
        del kinds, aliases
        train(engine, 1)
        assert_released(engine)


@on_ranks(2)
def test_only_real_views_cost_memory():
    twins = Twins(stack(), config(3))
    lazy = twins.model.state_dict(), [param.detach() for param in twins.model.parameters()]
    twins.train(square_loss)
    row = twins.model[1].up.weight.data[0]
    train(twins.engine)
    assert twins.engine.stats().live_parameters == size(twins.model[1])
    equal([row, lazy[0]["1.up.weight"][0]], [twins.model[1].up.weight[0]] * 2)


@SETTINGS
@pytest.mark.parametrize("back_up", ["data", "detach"])
@on_ranks(2)
def test_swapping_an_average_in_and_out_loses_nothing(back_up, stage, store, precision):
    with device_for(store):
        twins = Twins(stack(), offloaded(config(stage, precision), store))
        twins.train(square_loss, steps=1)
        params, trained = list(twins.model.parameters()), masters(twins.model)
        average = [torch.full_like(param, 0.01) for param in params]
        kept = [param.data if back_up == "data" else param.detach() for param in params]
        for param, value in zip(params, average, strict=True):
            param.data = value
        reference = copy.deepcopy(twins.plain.model)
        vector_to_parameters(parameters_to_vector(average), reference.parameters())
        with torch.no_grad():
            close(square_loss(twins.model, 0, 0), square_loss(reference, 0, 0))
        for param, value in zip(params, kept, strict=True):
            param.data = value
        equal(masters(twins.model), trained)  # with the bits that the weights lack
        del kept, value
        twins.train(square_loss, steps=1)
        assert all(tensor.eq(0.01).all() for tensor in average)


@pytest.mark.parametrize("autocast", [False, True])
@on_ranks(2)
def test_rebinding_between_forward_and_backward(autocast):
    """Autograd has saved a view or a cast of a linear weight, but a norm's weight itself."""
    plain = copy.deepcopy(model := stack())
    engine = ZeroEngine(model, config(3), optimizer=sgd)
    for each, backward in ((model, engine.backward), (plain, torch.Tensor.backward)):
        with torch.autocast("cpu", enabled=autocast):
            loss = square_loss(each, 0, 0)
        for param in each[1].parameters():
            param.data = param.data * 3
        backward(loss)
    for param, expected in zip(model.parameters(), plain.parameters(), strict=True):
        close(param.grad.clone(), expected.grad)


@pytest.mark.parametrize("stage", [0, 2, 3])
@on_ranks(2)
def test_parameters_that_view_a_vector(stage):
    twins = Twins(stack(), config(stage))
    vector = parameters_to_vector(twins.model.parameters()).detach()
    vector_to_parameters(vector, twins.model.parameters())
    train(twins.engine)
    equal([vector], [parameters_to_vector(masters(twins.model))])
    vector.zero_()
    assert not parameters_to_vector(masters(twins.model)).any()
    del vector
    train(twins.engine, 1)
    assert_released(twins.engine)


def tie_transposed(model):
    model[2].down.weight = nn.Parameter(model[0].up.weight.t())


def tie_by_data(model):
    model[2].up.weight.data = model[0].up.weight.data
    model[3].up.weight.data = model[0].up.weight.data


def tie_a_frozen_part(model):
    model[1].norm.weight = nn.Parameter(model[0].up.weight.data[3], requires_grad=False)


def check_like_plain(engine, plain, make_optimizer):
    optimizer = make_optimizer(plain.parameters())
    train(engine, 3)
    for step in range(3):
        for rank in range(engine.world_size):
            (square_loss(plain, rank, step) / engine.world_size).backward()
        optimizer.step(), optimizer.zero_grad()
    torch.testing.assert_close(engine.full_state_dict(), plain.state_dict())


@pytest.mark.parametrize(
    ("tie", "when", "stage", "store", "optimizer"),
    [
        (tie_transposed, "before", 0, "device", sgd),
        (tie_transposed, "before", 3, "nvme", adamw),
        (tie_transposed, "in Init", 3, "device", sgd),
        (tie_by_data, "before", 2, "host, simulated", adamw),
        (tie_by_data, "in Init", 3, "device", adamw),
        (tie_by_data, "after", 1, "device", sgd),
        (tie_by_data, "after", 3, "host, simulated", sgd),
        (tie_a_frozen_part, "before", 3, "device", sgd),
        (tie_a_frozen_part, "in Init", 1, "nvme", adamw),
    ],
)
@on_ranks(3)
def test_weights_that_are_tied_through_their_memory(tie, when, stage, store, optimizer):
    def build(tied):
        torch.manual_seed(0)
        model = stack()
        return (tie(model) if tied else None) or model

    with device_for(store):
        with Init(enabled=when == "in Init"):
            model = build(tied=when != "after")
        engine = ZeroEngine(model, offloaded(config(stage), store), optimizer=optimizer)
        if when == "after":
            tie(model)
        check_like_plain(engine, build(tied=True), optimizer)


@pytest.mark.parametrize("stage", [1, 3])
@on_ranks(2)
def test_tied_weights_share_a_master_and_outlast_the_engine(stage):
    tie_transposed(model := stack())
    engine = ZeroEngine(model, config(stage, "bf16"), optimizer=sgd)
    train(engine)
    one, other = model[0].up.weight, model[2].down.weight
    master = utils.safe_get_full_fp32_param(one)
    assert not torch.equal(master, master.bfloat16().float())
    equal([utils.safe_get_full_fp32_param(other).t()], [master])
    engine.destroy()
    one.data.fill_(2)
    assert other.eq(2).all()


@on_ranks(2)
def test_a_tie_across_dtypes_is_refused():
    tie_transposed(model := stack())
    settings = config(3, "bf16", data_types={"keep_in_fp32_modules": ["down"]})
    with pytest.raises(ValueError, match=r"0\.up\.weight and 2\.down\.weight share their memory"):
        ZeroEngine(model, settings)


@pytest.mark.parametrize("when", ["before", "after"])
@on_ranks(2)
def test_a_compressed_optimizer_refuses_ties(when):
    model, make = stack(), lambda params: OneBitAdam(params, freeze_step=1)
    with pytest.raises(ValueError, match="cannot train parameters that share their memory"):
        if when == "before":
            tie_by_data(model)
        engine = ZeroEngine(model, config(0), optimizer=make)
        tie_by_data(model)
        train(engine)


@on_ranks(2)
def test_swapping_a_parameter_for_another_object_is_refused():
    twins = Twins(stack(), config(3))
    weight, other = twins.model[0].up.weight, nn.Parameter(torch.ones(29, WIDTH))
    with pytest.raises(RuntimeError, match="Cannot swap"):
        torch.utils.swap_tensors(weight, other)
    twins.train(square_loss, steps=1).engine.destroy()
    torch.utils.swap_tensors(weight, other)


def copy_when_asked(pipe, source, target):
    pipe.recv()
    target.numpy()[:] = source.numpy()


@pytest.mark.parametrize("stage", [0, 2, 3])
@pytest.mark.parametrize("when", ["before", "after"])
@on_ranks(2)
def test_another_process_sees_shared_weights(when, stage):
    model = stack().share_memory() if when == "before" else stack()
    engine = ZeroEngine(model, config(stage), optimizer=sgd)
    if when == "after":
        model.share_memory()
    weight, seen = model[1].up.weight, torch.zeros(29, WIDTH).share_memory_()
    ours, theirs = multiprocessing.Pipe()
    view = weight.data
    if (child := os.fork()) == 0:
        copy_when_asked(theirs, view, seen)
        os._exit(0)
    del view
    train(engine)
    ours.send(None)
    os.waitpid(child, 0)
    equal([seen], [utils.safe_get_full_fp32_param(weight)])


@on_ranks(2)
def test_aliases_survive_unfreezing():
    model = stack()
    model[1].requires_grad_(False)
    engine = ZeroEngine(model, config(3), optimizer=sgd)
    aliases = model[1].up.weight.data, model[1].down.weight.detach()
    start = aliases[0].clone()
    model.requires_grad_(True)
    train(engine)
    assert not torch.equal(aliases[0], start)
    equal(map(torch.clone, aliases), masters(model[1])[2::2])


@on_ranks(2)
def test_a_view_of_quantized_weights_is_exact_after_the_step():
    settings = config(3, "bf16", zero={"zero_quantized_weights": True})
    engine = ZeroEngine(model := stack(), settings, optimizer=sgd)
    with GatheredParameters(weight := model[1].up.weight):
        view = weight.data
    train(engine)
    equal([view], [utils.safe_get_full_fp32_param(weight).bfloat16()])
