"""Lion, Adagrad and SGD on the kernel, and bf16 optimizer state, with and without an engine."""

import copy
from functools import partial

import pytest
import torch
import torch.distributed as dist
from models import square_loss, stack
from native.lion import Lion
from oracle import Twins, close, config, seeded
from ranks import on_ranks, run
from stores import device_for, offloaded
from torch import nn
from torch.optim import SGD, Adagrad

from zeroimpl import ZeroEngine
from zeroimpl.checkpoint import CheckpointError
from zeroimpl.config import load_config
from zeroimpl.optim.optimizers.fused import FusedAdam, FusedLion
from zeroimpl.optim.optimizers.fused_updater import updater_for
from zeroimpl.utils import safe_get_full_fp32_param, safe_get_full_optimizer_state

LION = {"lr": 0.01, "betas": (0.83, 0.91), "weight_decay": 0.1}
ADAGRAD = {"lr_decay": 0.3, "weight_decay": 0.1, "initial_accumulator_value": 0.1}
OPTIMIZERS = {
    "adam": (partial(FusedAdam, lr=0.01, weight_decay=0.1), ["exp_avg", "exp_avg_sq"]),
    "lion": (partial(FusedLion, **LION), ["exp_avg"]),
    "adagrad": (partial(Adagrad, lr=0.05, **ADAGRAD), ["sum"]),
    "momentum": (partial(SGD, lr=0.05, momentum=0.9, dampening=0.5), ["momentum_buffer"]),
    "nesterov": (
        partial(SGD, lr=0.01, momentum=0.9, nesterov=True, weight_decay=0.1, maximize=True),
        ["momentum_buffer"],
    ),
    "sgd": (partial(SGD, lr=0.05, weight_decay=0.1), []),
}
WITH_STATE = ["adam", "lion", "adagrad", "momentum"]


def bf16_state(settings):
    return {**settings, "bf16": {"enabled": "bf16" in settings, "bf16_optimizer_states": True}}


def assert_same_state(twins):
    for name, param in twins.model.named_parameters():
        expected = twins.plain.optimizer.state[twins.plain.masters[name]]
        assert twins.engine.optimizer.state[param].keys() - {"step"} == expected.keys() - {"step"}
        for key in expected.keys() - {"step"}:
            torch.testing.assert_close(safe_get_full_optimizer_state(param, key), expected[key])


@pytest.mark.parametrize(
    ("stage", "store"), [(0, "device"), (1, "nvme"), (2, "host"), (3, "device"), (3, "nvme")]
)
@on_ranks(3)
def test_each_rule_matches_plain_pytorch(stage, store):
    settings = config(stage, gradient_accumulation_steps=2, gradient_clipping=0.3)
    for name in [name for name in OPTIMIZERS if name != "adam"]:
        torch.manual_seed(0)
        twins = Twins(stack(1), offloaded(settings, store), OPTIMIZERS[name][0])
        if name == "lion":
            twins.plain.optimizer = Lion(twins.plain.masters.values(), **LION)
        twins.train(square_loss, steps=2)
        assert_same_state(twins)


@on_ranks(2)
def test_momentum_may_differ_between_groups_and_start_late():
    def grouped(params):
        first, *others = params
        return SGD([{"params": [first]}, {"params": others}], lr=0.05, dampening=0.5)

    twins = Twins(stack(1), config(2), grouped)
    for number in (0, 1):
        twins.train(square_loss, steps=1)
        assert_same_state(twins)
        for optimizer in (twins.engine.optimizer, twins.plain.optimizer):
            optimizer.param_groups[number]["momentum"] = 0.9
    assert_same_state(twins.train(square_loss, steps=2))
    state = twins.engine.optimizer.state.values()
    assert {key for keys in state for key in keys} == {"momentum_buffer"}


@on_ranks(2)
def test_a_parameter_that_joins_adagrad_starts_from_the_initial_accumulator():
    model = stack(1)
    twins = Twins(model, config(3), lambda params: OPTIMIZERS["adagrad"][0](list(params)[1:]))
    twins.engine.optimizer.add_param_group({"params": [next(model.parameters())]})
    twins.plain.optimizer.add_param_group({"params": [next(iter(twins.plain.masters.values()))]})
    first = next(iter(twins.plain.masters.values()))
    twins.plain.optimizer.state[first] = {"step": torch.tensor(0.0), "sum": first.data * 0 + 0.1}
    assert_same_state(twins.train(square_loss, steps=2, check_gradients=False))


# bf16 state


class Linear(nn.Module):
    """Its gradient is exact in any dtype and on 1 or 2 ranks. A shard has several tiles."""

    def __init__(self):
        super().__init__()
        self.weights = nn.ParameterList(eighths(0, size) for size in (45, 13001, 7))

    def forward(self, step, tilt=0):
        grads = (eighths(step, len(w)) + tilt * eighths(-step, len(w)) for w in self.weights)
        return sum((w * grad.to(w)).sum() for w, grad in zip(self.weights, grads, strict=True))


def eighths(seed, size):
    return torch.randint(-15, 16, (size,), generator=seeded(seed)) / 8


def train_linear(name, settings, steps, store="device", load=None, save=None):
    """Return the masters and the state."""
    with device_for(store):
        (build, keys), model = OPTIMIZERS[name], Linear()
        engine = ZeroEngine(model, offloaded(settings, store), optimizer=build)
        if load:
            engine.load_checkpoint(load)
        for step in steps:
            engine.backward(engine(step, 2 * dist.get_rank() + 1 - dist.get_world_size()))
            engine.step()
        if save:
            engine.save_checkpoint(save)
        found = {f"master {i}": safe_get_full_fp32_param(w) for i, w in enumerate(model.weights)}
        for i, w in enumerate(model.weights):
            found |= {f"{key} {i}": safe_get_full_optimizer_state(w, key) for key in keys}
        return {key: value.clone() for key, value in found.items()}


def resume_elsewhere(settings, steps, store="device", load=None, save=None):
    results = {}
    for name in WITH_STATE:
        paths = (path and path / name for path in (load, save))
        for key, value in train_linear(name, bf16_state(settings), steps, store, *paths).items():
            results[f"{name} {key}"] = str(value.dtype), value.tolist()
    return results


def test_bf16_state_has_the_same_bits_in_any_layout_and_across_resumes(tmp_path):
    first, second, tiles = tmp_path / "first", tmp_path / "second", {"sub_group_size": 1}
    (expected,) = run(1, resume_elsewhere, settings=config(0), steps=range(1, 7))
    for key, (dtype, _) in expected.items():
        assert dtype == ("torch.float32" if "master" in key else "torch.bfloat16")
    run(1, resume_elsewhere, settings=config(2, "fp16"), steps=[1, 2], save=first)
    later = {"steps": [3, 4], "store": "nvme", "load": first, "save": second}
    run(2, resume_elsewhere, settings=config(3, "bf16", zero=tiles), **later)
    last = {"steps": [5, 6], "store": "host, simulated", "load": second}
    actual, _ = run(2, resume_elsewhere, settings=config(1, zero=tiles), **last)
    assert [key for key in expected if actual[key] != expected[key]] == []


@pytest.mark.parametrize("name", WITH_STATE)
@on_ranks(2)
def test_a_checkpoint_loads_into_state_of_the_other_dtype(name, tmp_path):
    wide, narrow = config(3), bf16_state(config(2))
    expected = train_linear(name, wide, [1, 2, 3, 4])
    train_linear(name, wide, [1, 2], save=tmp_path / "wide")
    train_linear(name, narrow, [3], load=tmp_path / "wide", save=tmp_path / "narrow")
    actual = train_linear(name, wide, [4], load=tmp_path / "narrow")
    for key, value in expected.items():
        assert actual[key].dtype == torch.float32
        if name != "lion" or "master" not in key:  # a sign may flip
            close(actual[key], value, 2e-3 if "master" in key else 2e-2, key)


@on_ranks(2)
def test_bf16_state_takes_half_the_memory_and_torchs_own_adam_can_load_it(tmp_path):
    block = {"type": "AdamW", "params": {"fp32_optimizer_states": False}}
    narrow = ZeroEngine(stack(1), config(3, optimizer=block))
    wide = ZeroEngine(stack(1), config(3, optimizer={"type": "AdamW"}))
    assert 2 * narrow.memory().optimizer == wide.memory().optimizer
    narrow.backward(square_loss(narrow, dist.get_rank(), 0))
    narrow.step()
    narrow.save_checkpoint(tmp_path)
    block = {"type": "AdamW", "params": {"torch_adam": True}}
    torchs = ZeroEngine(stack(1), config(2, optimizer=block))
    torchs.load_checkpoint(tmp_path)
    for engine in (narrow, torchs):
        engine.backward(square_loss(engine, dist.get_rank(), 1))
        engine.step()
    torch.testing.assert_close(torchs.full_state_dict(), narrow.full_state_dict())
    lion = ZeroEngine(stack(1), config(2, optimizer={"type": "Lion"}))
    with pytest.raises(CheckpointError, match=r"exp_avg_sq.*FusedLion"):
        lion.load_checkpoint(tmp_path)


def test_which_optimizers_run_on_the_kernel():
    class Subclass(SGD):
        pass

    params, plain, narrow = [nn.Parameter(torch.ones(3))], *map(load_config, ({}, bf16_state({})))
    for build, _ in OPTIMIZERS.values():
        assert updater_for(build(params), plain).state_dtype is None
        assert updater_for(build(params), narrow).state_dtype == torch.bfloat16
    for other in (Subclass(params), SGD(params, differentiable=True), torch.optim.RMSprop(params)):
        assert updater_for(other, plain) is None
        other.fp32_optimizer_states = False
        with pytest.raises(ValueError, match="does not run on the fused kernel"):
            updater_for(other, plain)
    with pytest.raises(ValueError, match="complex parameter"):
        updater_for(FusedAdam([nn.Parameter(torch.ones(3).cfloat())]), narrow)


# Without an engine


def take_steps(optimizer, steps):
    (param,) = optimizer.param_groups[0]["params"]
    for step in steps:
        param.grad = eighths(step, len(param)).to(param.dtype)
        optimizer.step()
    return optimizer.state[param].get("master", param)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64], ids=str)
def test_lion_carries_on_from_a_plain_lion(dtype):
    plain = Lion([nn.Parameter(eighths(0, 33).double())], **LION | {"lr": 0})
    fused = FusedLion([nn.Parameter(take_steps(plain, [1]).detach().to(dtype, copy=True))])
    plain.param_groups[0]["lr"] = LION["lr"]
    fused.load_state_dict(plain.state_dict())
    actual, expected = (take_steps(optimizer, range(2, 9)) for optimizer in (fused, plain))
    torch.testing.assert_close(actual.float(), expected.float())


@pytest.mark.parametrize("kind", [FusedAdam, FusedLion])
def test_bf16_state_resumes_and_is_copied_with_the_same_bits(kind):
    optimizer = kind([nn.Parameter(eighths(0, 33))], fp32_optimizer_states=False)
    param = take_steps(optimizer, [1, 2])
    resumed = kind([nn.Parameter(param.detach().clone())], fp32_optimizer_states=False)
    resumed.load_state_dict(optimizer.state_dict())
    copied = copy.deepcopy(optimizer)
    copied.load_state_dict(optimizer.state_dict())
    take_steps(optimizer, [3, 4])
    assert optimizer.state[param]["exp_avg"].dtype == torch.bfloat16
    for other in (resumed, copied):
        assert torch.equal(take_steps(other, [3, 4]), param)
