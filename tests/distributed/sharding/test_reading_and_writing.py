"""Weights, gradients and optimizer state, read and written from outside a step."""

import io
import pickle
from unittest import mock

import pytest
import safetensors.torch
import torch
import torch.distributed as dist
from models import LanguageModel, language_loss, size, square_loss, stack
from oracle import Twins, adamw, assert_released, close, config, sgd
from ranks import on_ranks
from torch import nn

from zeroimpl import OutOfStepError, PeerError, ZeroEngine, utils
from zeroimpl.schedule.passes import PassManager
from zeroimpl.zero import GatheredParameters

STAGES = pytest.mark.parametrize("stage", [0, 1, 2, 3])
PRECISIONS = pytest.mark.parametrize("precision", ["fp32", "bf16"])


def edit_both(twins, edit):
    """Make an edit in the sharded model and in the plain one, whose masters follow it."""
    with torch.no_grad():
        edit(twins.model)
        edit(twins.plain.model)
        follow_edits(twins)


@torch.no_grad()
def follow_edits(twins):
    for name, master in twins.plain.masters.items():
        param = twins.plain.params[name]
        master.copy_(torch.where(master.to(param.dtype) == param, master, param))


# GatheredParameters


@pytest.mark.parametrize(
    ("modifier", "precision", "stage"),
    [(m, ["fp32", "bf16"][(n + s) % 2], s) for n, m in enumerate([None, 0, 2]) for s in range(4)],
)
@on_ranks(3)
def test_edits_inside_gathered_parameters(modifier, precision, stage):
    twins = Twins(stack(), config(stage, precision)).train(square_loss, steps=2)

    def edit(model):
        model[1].up.weight.data[3:20] = 0.25
        model[1].up.bias.data = torch.full_like(model[1].up.bias, 0.5)
        nn.init.constant_(model[2].down.bias, -1)

    params = [*twins.model[1:3].parameters(), torch.ones(2), None]
    with GatheredParameters(params[:: 1 if twins.rank else -1] + params, modifier_rank=modifier):
        if modifier in (None, twins.rank):
            edit(twins.model)
        else:
            twins.model[1].norm.bias.data.fill_(9)  # not the modifier, so this is lost
    assert_released(twins.engine)
    edit(twins.plain.model)
    follow_edits(twins)
    twins.check_weights()
    twins.train(square_loss, steps=1)


@on_ranks(2)
def test_a_gather_keeps_the_masters_precision():
    twins = Twins(stack(), config(3, "bf16")).train(square_loss, steps=2)
    weight = twins.model[0].up.weight
    before = utils.safe_get_full_fp32_param(weight)
    with GatheredParameters(weight, modifier_rank=0):
        weight.data[0] = 1
    assert not torch.equal(before, before.bfloat16().float())
    assert torch.equal(utils.safe_get_full_fp32_param(weight)[1:], before[1:])


@on_ranks(2)
def test_gathers_nest_and_span_engines_and_passes():
    one, other = (Twins(LanguageModel(), config(3)).train(language_loss, steps=2) for _ in "12")
    with GatheredParameters([*one.model.parameters(), *other.model.parameters()]):
        assert one.engine.stats().live_parameters == size(one.model)
        with GatheredParameters(one.model.head.weight, modifier_rank=0):
            close(one.model.head.weight, one.plain.model.head.weight)
        gathers = one.engine.stats().gathers
        with torch.no_grad():
            for _ in range(3):
                close(language_loss(one.model, 0, 0), language_loss(one.plain.model, 0, 0))
        assert one.engine.stats().gathers == gathers
        if one.rank == 0:
            torch.save(other.model.state_dict(), file := io.BytesIO())
            saved = torch.load(io.BytesIO(file.getvalue()))
            torch.testing.assert_close(saved, other.plain.model.state_dict())
        for _ in range(2):
            one.engine.backward(language_loss(one.engine, one.rank, one.micro_step))
            one.engine.step()
            one.plain_backward(language_loss)
            one.plain.step()
            close(one.model.head.weight, one.plain.model.head.weight)
    assert_released(one.engine), assert_released(other.engine)
    one.train(language_loss, steps=1)

    with GatheredParameters(one.model.parameters(), enabled=False), GatheredParameters([]):
        assert_released(one.engine)
    with pytest.raises(ValueError, match="modifier_rank must be"):
        GatheredParameters(one.model.parameters(), modifier_rank=2).__enter__()


class GathersInForward(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks, self.norm = stack(), nn.LayerNorm(13)

    def forward(self, x):
        x = self.blocks[:2](x)
        with GatheredParameters(self.norm.parameters(), modifier_rank=0, fwd_module=self):
            x = torch.layer_norm(x, [13], self.norm.weight, self.norm.bias)
        return self.blocks[2:](x)


@on_ranks(2)
def test_gathers_inside_and_after_a_forward():
    def loss(model, rank, step):
        with GatheredParameters(model.norm.parameters()):
            extra = torch.layer_norm(torch.arange(13.0), [13], model.norm.weight).sum()
        return square_loss(model, rank, step) + extra

    Twins(GathersInForward(), config(3)).train(loss, steps=4)


@pytest.mark.parametrize("stage", [2, 3])
@on_ranks(2)
def test_gathering_after_a_forward_that_stopped_early(stage):
    twins = Twins(stack(6), config(stage)).train(square_loss, steps=2)
    with (
        twins.model[2].up.register_forward_hook(lambda *_: 1 / 0),
        pytest.raises(ZeroDivisionError),
    ):
        square_loss(twins.engine, 0, 0)
    with GatheredParameters(twins.model.parameters()):
        torch.testing.assert_close(twins.model.state_dict(), twins.plain.model.state_dict())
    twins.train(square_loss, steps=1)


# On-demand gathers


def swap_and_restore(model):
    kept = [p.data for p in model.parameters()]
    for param in model.parameters():
        param.data = torch.zeros_like(param)
    assert model(torch.ones(1, 13, dtype=kept[0].dtype)).eq(1).all()
    for param, value in zip(model.parameters(), kept, strict=True):
        param.data = value


def through_views_kept_for_later(model):
    for row in [param.data[0] for param in model.parameters()]:
        row.fill_(0.125)


EDITS = {
    "an initialiser": lambda model: nn.init.constant_(model[1].up.weight, 0.1),
    "data": lambda model: model[1].up.weight.data.mul_(2),
    "a slice": lambda model: model[1].up.weight[5:].zero_(),
    "numpy": lambda model: model[1].up.bias.data.view(torch.uint8).numpy().fill(0),
    "state_dict": lambda model: model.state_dict()["1.up.weight"].mul_(0.5),
    "state_dict data": lambda model: model.state_dict()["2.up.bias"].data.fill_(0.5),
    "a collective": lambda model: dist.all_reduce(model[2].down.bias),
    "foreach": lambda model: torch._foreach_mul_(list(model.parameters()), 0.5),
    "out": lambda model: torch.neg(model[0].up.bias, out=model[3].up.bias),
    "copy_": lambda model: model[0].up.bias.copy_(torch.tensor(0.5)),
    "apply": lambda model: model.apply(lambda m: [p.data.clamp_(max=0.1) for p in m.parameters()]),
    "swap": swap_and_restore,
    "views": through_views_kept_for_later,
}


@pytest.mark.parametrize(
    ("precision", "stage"), [("bf16", 1), ("fp32", 2), ("fp32", 3), ("bf16", 3)]
)
@on_ranks(2)
def test_edits_need_no_gather(precision, stage):
    twins = Twins(stack(), config(stage, precision)).train(square_loss, steps=1)
    for name, edit in EDITS.items():
        print(name)
        edit_both(twins, edit)
        twins.train(square_loss, steps=1, check_gradients=False)


@on_ranks(2)
def test_an_on_demand_gather_on_one_rank_is_served_at_the_next_engine_call():
    twins = Twins(stack(), config(3))

    def loss(model, rank, step):
        if rank == step % 2:
            close(getattr(model, "module", model)[1].up.bias, twins.plain.model[1].up.bias)
        return square_loss(model, rank, step)

    twins.train(loss, steps=4)


@on_ranks(2)
def test_metadata_repr_and_state_dict_never_communicate():
    model = stack()
    engine = ZeroEngine(model, config(3), optimizer=sgd)
    before, weight = engine.stats(), model[0].up.weight
    assert (weight.shape, weight.ndim, weight.numel(), len(weight)) == ((29, 13), 2, 377, 29)
    assert (weight.stride(), weight.is_contiguous(), weight.is_leaf) == ((13, 1), True, True)
    assert torch.zeros_like(weight).shape == weight.new_ones(29, 13).shape
    assert "(29, 13)" in repr(weight)
    assert "Linear" in repr(engine)
    state = model.state_dict()
    assert state["0.up.weight"].shape == (29, 13)
    assert "(29, 13)" in repr(state)
    for thing in (weight, state, model):
        with pytest.raises(TypeError, match="full_state_dict"):
            torch.save(thing, io.BytesIO())
        with pytest.raises(TypeError, match="full_state_dict"):
            pickle.dumps(thing)
    assert engine.stats() == before

    plain = stack()
    plain.load_state_dict(state)
    torch.testing.assert_close(plain.state_dict(), engine.full_state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("stage", [1, 2])
@on_ranks(2)
def test_one_rank_can_save_right_after_a_step(stage):
    twins = Twins(stack(), config(stage))
    twins.engine.backward(square_loss(twins.engine, twins.rank, 0))
    twins.engine.step()
    twins.plain_backward(square_loss)
    twins.plain.step()
    if twins.rank == 0:
        state = twins.model.state_dict()
        torch.testing.assert_close(state, twins.plain.model.state_dict())
        assert state["0.up.bias"].untyped_storage().nbytes() == 29 * 4
        close(
            square_loss(pickle.loads(pickle.dumps(twins.model)), 0, 0),
            square_loss(twins.model, 0, 0),
        )
    dist.barrier()


@STAGES
@PRECISIONS
@on_ranks(3)
def test_load_state_dict_reaches_the_masters(precision, stage):
    twins = Twins(LanguageModel(), config(stage, precision)).train(language_loss, steps=1)
    other, gathers = LanguageModel().state_dict(), twins.engine.stats().gathers
    twins.model.load_state_dict(other)
    assert twins.engine.stats().gathers == gathers
    twins.engine.optimizer.param_groups[0]["lr"] = 0
    twins.engine.backward(language_loss(twins.engine, twins.rank, 0))
    twins.engine.step()
    for name, param in twins.model.named_parameters():
        assert torch.equal(utils.safe_get_full_fp32_param(param), other[name])
        assert torch.equal(param, other[name].to(param.dtype))
    with pytest.raises(RuntimeError, match="assign=False"):
        twins.model.load_state_dict(other, assign=True)


@on_ranks(2)
def test_streaming_and_whole_state_dicts():
    model = LanguageModel(layers=8)
    model.register_buffer("table", torch.arange(3))
    model.norm.requires_grad_(False)
    twins = Twins(model, config(3))
    engine, expected = twins.engine, twins.plain.model.state_dict()
    for name, weight in engine.named_full_parameters():
        assert torch.equal(weight, expected[name])
    assert engine.stats().peak_live_parameters == size(model.blocks[0])
    assert set(engine.stats().gathers.values()) == {1}

    state = engine.full_state_dict()
    torch.testing.assert_close(state, expected, rtol=0, atol=0)
    assert state["head.weight"] is state["embed.weight"]
    state = engine._zero3_consolidated_16bit_state_dict(exclude_frozen_parameters=True)
    assert (
        state is None if twins.rank else set(expected) - set(state) == {"norm.weight", "norm.bias"}
    )


@pytest.mark.parametrize(
    "target", [config(3, "bf16"), config(2), config(0), config(3, own={"min_unit_size": 1500})]
)
@on_ranks(3)
def test_an_ema_is_updated_from_shard_to_shard(target):
    twins = Twins(stack(), config(3, "bf16"))
    ema = ZeroEngine(stack(), target)
    ema.lerp_(twins.engine, 1)
    expected = {name: value.clone() for name, value in twins.start.items()}
    for _ in range(3):
        twins.train(square_loss, steps=1)
        gathers = twins.engine.stats().gathers
        ema.lerp_(twins.engine, 0.01)
        assert twins.engine.stats().gathers == gathers
        for name, param in twins.model.named_parameters():
            expected[name].lerp_(utils.safe_get_full_fp32_param(param), 0.01)
    for name, param in ema.module.named_parameters():
        assert torch.allclose(utils.safe_get_full_fp32_param(param), expected[name], atol=1e-7)
        assert torch.equal(param, utils.safe_get_full_fp32_param(param).to(param.dtype))
    with pytest.raises(ValueError, match=r"differ in 3\.norm"):
        ema.lerp_(ZeroEngine(stack(3), target), 0.5)


# Gradients and optimizer state


def clip_by_hand(params):
    for param in params:
        param.grad.data.clamp_(-0.02, 0.02)


def edit_views_later(params):
    for row in [param.grad.view(-1)[:3] for param in params]:
        row.fill_(0.5)


def assign(params):
    params[0].grad = torch.full(params[0].shape, 0.5)
    params[1].grad *= 2
    params[2].grad = params[2].grad + 1


def assign_data(params):
    for param in params[:2]:
        param.grad.data = param.grad.data.clamp(-0.01, 0.01)
    (grad := params[2].grad).set_(grad * 3)
    grad.data /= 2


def edit_what_was_assigned(params):
    given = [torch.full(param.shape, 0.25) for param in params[:3]]
    for param, value in zip(params, given, strict=False):
        param.grad = value
    given[0].mul_(2)
    params[1].grad.add_(params[0].grad.mean())
    given[2].zero_()


GRADIENT_EDITS = {
    "what was assigned": edit_what_was_assigned,
    "assignment to data": assign_data,
    "clip_grad_norm_": lambda params: nn.utils.clip_grad_norm_(params, 0.1),
    "clip_grad_value_": lambda params: nn.utils.clip_grad_value_(params, 0.01),
    "by hand": clip_by_hand,
    "views": edit_views_later,
    "assignment": assign,
    "None": lambda params: setattr(params[2], "grad", None),
}


@pytest.mark.parametrize(
    ("precision", "stage"), [("fp16", 0), ("fp32", 1), ("fp16", 2), ("fp32", 3), ("fp16", 3)]
)
@on_ranks(3)
def test_p_grad_can_be_read_and_edited(precision, stage):
    twins = Twins(stack(2), config(stage, precision))
    params, masters = list(twins.model.parameters()), twins.plain.masters
    for name, edit in GRADIENT_EDITS.items():
        print(name)
        assert params[0].grad is None
        twins.engine.backward(square_loss(twins.engine, twins.rank, twins.micro_step))
        twins.plain_backward(square_loss)
        close(params[2].grad.clone(), twins.plain.grads["0.up.weight"], twins.tolerance)
        for key, master in masters.items():
            master.grad = twins.plain.grads.pop(key)
        edit(params), edit(list(masters.values()))
        twins.step(check_gradients=False)


@on_ranks(2)
def test_reading_a_gradient_on_one_rank_alone_is_an_error_and_no_hang():
    twins = Twins(stack(), config(2))
    twins.engine.backward(square_loss(twins.engine, twins.rank, 0))
    twins.plain_backward(square_loss)
    with pytest.raises(OutOfStepError, match=r"rank 0 .*gradient of 1\.up\.bias"):
        twins.engine.step() if twins.rank else twins.model[1].up.bias.grad.norm()
    twins.step()


@STAGES
@pytest.mark.parametrize(("optimizer", "key"), [(adamw, "exp_avg"), (sgd, "momentum_buffer")])
@on_ranks(3)
def test_safe_get_and_set(optimizer, key, stage):
    twins = Twins(stack(2), config(stage, "fp16"), optimizer)
    plain, name = twins.plain, "1.up.weight"
    param, master = twins.model.get_parameter(name), plain.masters[name]
    assert utils.safe_get_full_grad(param) is None
    assert utils.safe_get_full_optimizer_state(param, key) is None
    with pytest.raises(RuntimeError, match="Take a step first"):
        utils.safe_set_full_optimizer_state(param, master.detach(), key)
    twins.train(square_loss, steps=1)
    twins.engine.backward(square_loss(twins.engine, twins.rank, twins.micro_step))
    twins.plain_backward(square_loss)

    for kind, args, expected in [
        ("fp32_param", (), master.data),
        ("grad", (), plain.grads[name]),
        ("optimizer_state", (key,), plain.optimizer.state[master][key]),
    ]:
        get_full, set_full, get_local, set_local = (
            getattr(utils, f"safe_{verb}_{part}_{kind}")
            for part in ("full", "local")
            for verb in ("get", "set")
        )
        close(get_full(param, *args), expected, 1e-2)
        set_full(param, expected.copy_(torch.randn(29, 13) / 8), *args)
        piece, pieces = get_local(param, *args), [None] * 3
        dist.all_gather_object(pieces, piece)
        close(
            torch.cat([p for p in pieces[: 3 if stage else 1] if p is not None]),
            expected.flatten(),
            1e-3,
        )
        set_local(param, torch.empty(0) if piece is None else piece * 2, *args)
        close(get_full(param, *args), expected.mul_(2), 1e-3)
        with pytest.raises(ValueError, match=r"must have shape \(29, 13\)"):
            set_full(param, torch.ones(3), *args)
    with pytest.raises(ValueError, match=f'no optimizer state "nope".*{key}'):
        utils.safe_get_full_optimizer_state(param, "nope")
    twins.step()


@on_ranks(2)
def test_a_state_dict_that_is_read_by_address_holds_the_weights():
    twins = Twins(stack(), config(3))
    saved = safetensors.torch.load(safetensors.torch.save(twins.model.state_dict()))
    torch.testing.assert_close(saved, twins.plain.model.state_dict(), rtol=0, atol=0)

    probe = twins.model[0].up.bias.detach()
    probe.requires_grad = True
    probe.square().sum().backward()
    assert torch.equal(probe.grad, 2 * twins.plain.model[0].up.bias)


def load_others(model):
    model.load_state_dict(stack().state_dict())


def halve(model):
    for param in model.parameters():
        param.data.mul_(0.5)


def normalise(model):
    with GatheredParameters(model.parameters()):
        for param in model.parameters():
            param.div_(param.norm() + 1)


@pytest.mark.parametrize("edit", [load_others, normalise, halve], ids=["load", "norm", "data"])
@on_ranks(2)
def test_an_edit_waits_for_a_rank_that_is_still_generating(edit):
    twins = Twins(stack(), config(3))
    for seed in range(2):
        with torch.no_grad():
            for step in range(3 * ((twins.rank + seed) % 2)):
                close(square_loss(twins.engine, 0, step), square_loss(twins.plain.model, 0, step))
            for model in (twins.model, twins.plain.model):
                torch.manual_seed(seed + 1)
                edit(model)
    torch.testing.assert_close(twins.engine.full_state_dict(), twins.plain.model.state_dict())
    dist.barrier()


@on_ranks(2)
def test_an_edit_waits_for_a_rank_that_has_more_backwards():
    twins = Twins(stack(), config(3))
    for step in range(3):
        for rank, count in enumerate((1, 3)):
            for micro in range(count):
                twins.plain.backward(square_loss(twins.plain.model, step, micro), 1 / 2)
                if rank == twins.rank:
                    twins.engine.backward(square_loss(twins.engine, step, micro))
        edit_both(twins, halve)
        twins.step()


@on_ranks(2)
def test_after_a_fence_all_ranks_gather_on_demand_alike():
    twins = Twins(stack(), config(3))
    weight = twins.model[1].up.weight
    if twins.rank == 0:
        weight.norm()
    twins.engine.fence()
    dist.all_reduce(total := weight.detach().norm())
    close(total, 2 * twins.plain.model[1].up.weight.norm())


@pytest.mark.parametrize("stage", [2, 3])
@on_ranks(2)
def test_one_rank_generates_while_the_whole_model_is_gathered(stage):
    twins = Twins(stack(), config(stage))
    for _ in range(3):
        twins.train(square_loss, steps=1)
        with GatheredParameters(twins.model.parameters()), torch.no_grad():
            if twins.rank == 0:
                close(square_loss(twins.model, 0, 0), square_loss(twins.plain.model, 0, 0))
            dist.barrier()


@on_ranks(2)
def test_a_gradient_that_was_kept_past_its_time_raises():
    twins = Twins(stack(), config(2))
    param = twins.model[0].up.bias
    for clear in (twins.engine.zero_grad, twins.model.zero_grad, twins.engine.step):
        twins.engine.backward(square_loss(twins.engine, twins.rank, 0))
        kept = param.grad.detach()
        clear()
        twins.engine.backward(square_loss(twins.engine, twins.rank, 1))
        with pytest.raises(RuntimeError, match=r"p\.grad\.clone\(\)"):
            kept.norm()


@on_ranks(2)
def test_a_use_after_a_failed_gather_gathers_again():
    """safetensors catches the error of a first use, and tries another."""
    engine = ZeroEngine(model := stack(2), config(3))
    expected = engine.full_state_dict()
    failure = mock.patch.object(PassManager, "open", side_effect=PeerError("a peer is gone"))
    for name in ("0.up.weight", "1.up.weight"):
        with failure:
            for _ in range(2):
                with pytest.raises(PeerError, match="a peer is gone"):
                    model.get_parameter(name).sum()
    assert torch.equal(model[0].up.weight, expected["0.up.weight"])
    square_loss(engine, 0, 0)
    torch.testing.assert_close(engine.full_state_dict(), expected)
