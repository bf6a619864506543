"""A script moves weights and optimizer state off the GPU itself, through `.data`."""

import copy
import io
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from models import WIDTH, LanguageModel, language_loss, square_loss, stack
from moving_through_data import (
    Gpu,
    offload_model,
    offload_optimizer,
    reload_model,
    reload_optimizer,
    train_with_rollouts,
)
from offloading import nadam
from oracle import Twins, adamw, close, config, sgd
from ranks import on_ranks
from simulated import simulated
from stores import offloaded
from torch import nn

from zeroimpl import ZeroEngine, utils, zero
from zeroimpl.device.choice import device_for_this_rank


def own_piece(whole, param):
    """This rank's run of a whole tensor, going by the lengths of all ranks' `ds_tensor`."""
    lengths = [None] * dist.get_world_size()
    dist.all_gather_object(lengths, param.ds_tensor.numel())
    return whole.detach().flatten().split(lengths)[dist.get_rank()]


@pytest.mark.parametrize(
    ("stage", "precision", "store", "optimizer", "persistent"),
    [
        (0, "bf16", "device", sgd, 0),
        (1, "fp32", "device", nadam, 0),
        (2, "bf16", "device", adamw, 0),
        (2, "bf16", "host", adamw, 0),
        (3, "fp32", "device", adamw, 0),
        (3, "bf16", "device", nadam, 500),
        (3, "bf16", "host", adamw, 0),
    ],
)
@on_ranks(2)
def test_training_goes_on_after_each_offload(stage, precision, store, optimizer, persistent):
    settings = config(stage, precision, zero={"param_persistence_threshold": persistent})
    with simulated():
        twins = Twins(LanguageModel(layers=2), offloaded(settings, store), optimizer)
        train_with_rollouts(twins, language_loss)


@pytest.mark.parametrize("stage", [2, 3])
@on_ranks(2)
def test_offloading_changes_no_bit_and_the_engine_works_meanwhile(stage, tmp_path):
    def trained(offload):
        torch.manual_seed(0)
        engine, gpu = ZeroEngine(stack(2), config(stage, "bf16"), optimizer=adamw), Gpu()
        for step in range(4):
            if offload:
                offload_model(engine, gpu)
                offload_optimizer(engine.optimizer, gpu)
            if step == 1:
                engine.save_checkpoint(tmp_path / str(offload))
                engine.load_checkpoint(tmp_path / str(offload))
            engine.backward(square_loss(engine, dist.get_rank(), step))
            if offload and step == 2:
                reload_model(engine, gpu)
                reload_optimizer(engine.optimizer, gpu)
            engine.step()
        if offload:
            offload_optimizer(engine.optimizer, gpu)
        state = engine.optimizer.state_dict()
        return copy.deepcopy((state["state"], state["masters"]))

    with simulated():
        torch.testing.assert_close(trained(offload=True), trained(offload=False), rtol=0, atol=0)


@on_ranks(2)
def test_a_model_is_offloaded_between_zero_init_and_the_engine():
    with simulated():
        with zero.Init():
            model = stack(2)
        with zero.GatheredParameters(model.parameters()):
            expected = copy.deepcopy(model.state_dict())
        before = (gpu := Gpu()).allocated()
        offload_model(model, gpu)
        assert before - gpu.allocated() >= sum(p.ds_tensor.nbytes for p in model.parameters())
        reload_model(model, gpu)
        found = ZeroEngine(model, config(3)).full_state_dict()
        torch.testing.assert_close(found, expected, rtol=0, atol=0)


@on_ranks(2)
def test_new_values_from_the_host_are_taken_and_the_old_data_stays():
    with simulated():
        twins, gpu = Twins(stack(2), config(2, "bf16"), adamw), Gpu()
        old = twins.model[0].up.weight.data
        kept = old.clone()
        for param in twins.model.parameters():
            param.data = gpu.to_host(param.data).mul_(2)
        assert torch.equal(old, kept)
        for name, param in twins.model.named_parameters():
            close(utils.safe_get_full_fp32_param(param), 2 * twins.plain.params[name].float(), 0)


@on_ranks(2)
def test_ds_tensor_shows_the_current_piece_and_cannot_change_it():
    twins = Twins(stack(2), config(3, zero={"param_persistence_threshold": 20}), adamw)
    handles = {name: param.ds_tensor for name, param in twins.model.named_parameters()}
    twins.train(square_loss, steps=1)
    gathers = twins.engine.stats().gathers
    for name, param in twins.model.named_parameters():
        close(handles[name].clone(), own_piece(twins.plain.params[name], param))
    assert twins.engine.stats().gathers == gathers

    handle = max(handles.values(), key=len)
    assert torch.equal(copy.deepcopy(handle), handle) and "nan" not in repr(handle)
    for edit in (
        lambda: handle.data.mul_(2),
        lambda: handle.__setitem__(0, 1),
        lambda: setattr(handle, "data", handle + 1),
        lambda: setattr(handle, "data", handle.double()),
    ):
        with pytest.raises(RuntimeError, match="safe_set_local_fp32_param"):
            edit()
    with pytest.raises(RuntimeError, match="Inplace update"):
        handle[:1].zero_()
    twins.train(square_loss, steps=1)
    assert not hasattr(ZeroEngine(stack(1), config(2)).module[0].up.weight, "ds_tensor")


@on_ranks(2)
def test_optimizer_state_that_is_pointed_at_other_values():
    twins = Twins(stack(2), config(3), adamw).train(square_loss, steps=1)
    for optimizer in (twins.engine.optimizer, twins.plain.optimizer):
        for state in optimizer.state.values():
            state["exp_avg"].data = state["exp_avg"] * -3
    twins.train(square_loss, steps=2)
    for name, param in twins.model.named_parameters():
        expected = twins.plain.optimizer.state[twins.plain.masters[name]]["exp_avg"]
        close(twins.engine.optimizer.state[param]["exp_avg"], own_piece(expected, param))

    torch.save(twins.engine.optimizer.state_dict(), file := io.BytesIO())
    saved = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    assert {type(state["exp_avg"]) for state in saved["state"].values()} == {torch.Tensor}


@on_ranks(2)
def test_offload_states_twice_without_a_forward_between():
    with simulated():
        twins = Twins(stack(2), config(2), adamw)
        for _ in range(2):
            twins.engine.offload_states()
            assert twins.engine.memory().on_host == twins.engine.memory().model_state
            twins.engine.reload_states()
        twins.train(square_loss, steps=1)


@pytest.mark.parametrize("stage", [2, 3])
@on_ranks(2)
def test_weights_leave_between_a_forward_and_its_backward(stage):
    """Autograd keeps a norm's weight itself, and reads it where no `__torch_function__` runs.

    The simulator would run one, so this device is only said to have memory of its own.
    """
    with mock.patch.object(device_for_this_rank(), "is_host", False):
        model = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH))
        twins = Twins(model, config(stage, zero={"param_persistence_threshold": 30}), adamw)
        loss = square_loss(twins.engine, twins.rank, 0)
        twins.engine.offload_states()
        assert twins.engine.memory().on_host > 0
        twins.engine.backward(loss)
        twins.plain_backward(square_loss)
        twins.step()


@on_ranks(2)
def test_local_steps_are_reconciled_with_state_that_the_script_has_moved():
    def train(offload):
        torch.manual_seed(0)
        options = {"lr": 0.01, "var_freeze_step": 2, "local_step_scaler": 2}
        settings = config(0, optimizer={"type": "ZeroOneAdam", "params": options})
        engine, gpu = ZeroEngine(stack(1), settings), Gpu()
        for step in range(9):
            engine.backward(square_loss(engine, dist.get_rank(), step))
            engine.step()
            if offload:
                offload_optimizer(engine.optimizer, gpu)
                reload_optimizer(engine.optimizer, gpu)
            weights = engine.full_state_dict()
        return weights

    with simulated():
        torch.testing.assert_close(train(offload=True), train(offload=False), rtol=0, atol=0)


@on_ranks(2)
def test_a_plain_backward_brings_back_its_own_weights_and_no_others():
    with mock.patch.object(device_for_this_rank(), "is_host", False):
        twins, asleep = (Twins(stack(1), config(2), adamw) for _ in range(2))
        asleep.engine.offload_states()
        away = asleep.engine.memory().on_host
        square_loss(twins.engine, twins.rank, 0).backward()
        twins.engine.zero_grad()
        twins.train(square_loss, steps=1)
        assert asleep.engine.memory().on_host == away > 0
        loss = square_loss(twins.engine, twins.rank, 0)
        twins.engine.offload_states()
        loss.backward()
        twins.micro_step = 0
        twins.plain_backward(square_loss)
        twins.step()
