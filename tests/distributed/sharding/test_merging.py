"""Merging and unmerging inside `GatheredParameters` leaves frozen weights as they were."""

import copy
import io

import pytest
import torch
from models import square_loss, stack
from oracle import batch, config, sgd
from ranks import on_ranks
from stores import device_for, offloaded
from torch import nn

from zeroimpl import ZeroEngine
from zeroimpl.zero import GatheredParameters


def frozen(stage=3, store="device"):
    model = stack().bfloat16()
    model[:3].requires_grad_(False)
    start = {name: value.clone() for name, value in model.state_dict().items()}
    return ZeroEngine(model, offloaded(config(stage, "bf16"), store), optimizer=sgd), start


def delta(seed, like):
    return (batch(0, seed, *like.shape) / 50).to(like.dtype)


def by_operators(weight, seed):
    weight.data += delta(seed, weight)
    weight.data -= delta(seed, weight)


def two_adapters(weight, seed):
    weight.sub_(delta(seed, weight)).add_(delta(-seed, weight))
    weight.data.sub_(delta(-seed, weight)).add_(delta(seed, weight))


def by_assignment(weight, seed):
    def merge():
        weight.data = weight.data * (1 + delta(seed, weight))

    def unmerge():
        weight.data = weight.data / (1 + delta(seed, weight))

    merge(), unmerge()


@pytest.mark.parametrize(
    ("pair", "stage", "store", "modifier"),
    [
        (by_operators, 3, "nvme", None),
        (by_operators, 3, "device", 1),
        (by_operators, 2, "device", None),
        (two_adapters, 3, "host, simulated", None),
        (by_assignment, 3, "device", None),
        (by_assignment, 1, "device", 0),
    ],
)
@on_ranks(3)
def test_a_pair_leaves_no_trace(pair, stage, store, modifier):
    with device_for(store):
        engine, start = frozen(stage, store)
        weight, plain = engine.module[1].up.weight, start["1.up.weight"].clone()
        for seed in range(1, 4):
            with GatheredParameters(engine.parameters(), modifier):
                if modifier in (None, engine.global_rank):
                    pair(weight, seed)
            pair(plain, seed)
            engine.backward(square_loss(engine, engine.global_rank, seed))
            engine.step()
        assert not torch.equal(plain, start["1.up.weight"])
        assert torch.equal(engine.full_state_dict()["1.up.weight"], start["1.up.weight"])


def average(weight, seed):
    weight.data.mul_(0.4).add_((weight.data + delta(seed, weight) / 50) * 1.5)


def edit_in_between(weight, seed):
    weight.data += delta(seed, weight)
    weight.data.mul_(1.01)
    weight.data -= delta(seed, weight)


def nearly_the_same(weight, seed):
    weight.data += delta(seed, weight)
    weight.data -= delta(seed, weight) * 1.02


def only_merged(weight, seed):
    weight.data += delta(seed, weight)


@pytest.mark.parametrize("stage", [1, 3])
@on_ranks(2)
def test_other_edits_are_kept(stage):
    engine, start = frozen(stage)
    for name, edit in [
        *(("1.up.weight", e) for e in (average, edit_in_between, nearly_the_same, only_merged)),
        ("3.up.weight", by_operators),  # which is trained
    ]:
        with GatheredParameters(engine.parameters()):
            edit(engine.module.get_parameter(name), 1)
        edit(start[name], 1)
        assert torch.equal(engine.full_state_dict()[name], start[name]), edit


@on_ranks(2)
def test_a_watched_tensor_is_an_ordinary_one_to_everything_else():
    engine, start = frozen()
    with GatheredParameters(weight := engine.module[1].up.weight):
        torch.save(weight.data, file := io.BytesIO())
        assert isinstance(nn.Parameter(weight.data), nn.Parameter)
        assert type(weight.data * 2) is torch.Tensor
        kept = weight.data
    assert type(kept) is torch.Tensor
    assert torch.equal(torch.load(io.BytesIO(file.getvalue())), start["1.up.weight"])


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["LoRA", "DoRA", "safe merge", "IA3"])
@on_ranks(2)
def test_pefts_adapters(kind):
    import peft

    if kind == "IA3":
        tuner = peft.IA3Config(target_modules=["up"], feedforward_modules=[])
    else:
        tuner = peft.LoraConfig(r=4, target_modules=["up"], use_dora=kind == "DoRA")
    model = peft.get_peft_model(stack().bfloat16(), tuner)
    start = {
        name: p.detach().clone() for name, p in model.named_parameters() if not p.requires_grad
    }
    engine = ZeroEngine(model, config(3), optimizer=lambda params: torch.optim.Adam(params, 0.01))
    for step in range(3):
        engine.backward(square_loss(engine, engine.global_rank, step))
        engine.step()
        with GatheredParameters(model.parameters()):
            model.merge_adapter(safe_merge=kind == "safe merge")
            assert any(not torch.equal(model.get_parameter(n), w) for n, w in start.items())
            model.unmerge_adapter()
    weights = engine.full_state_dict()
    assert all(torch.equal(weights[name], weight) for name, weight in start.items())

    with GatheredParameters(model.parameters()):  # ReLoRA folds an adapter in like this
        model.merge_adapter(safe_merge=kind == "safe merge")
        for param in (param for param in model.parameters() if param.requires_grad):
            param.data.mul_(0.999)
        plain = copy.deepcopy(model)
        model.unmerge_adapter(), plain.unmerge_adapter()
    torch.testing.assert_close(engine.full_state_dict(), plain.state_dict(), rtol=0, atol=0)
