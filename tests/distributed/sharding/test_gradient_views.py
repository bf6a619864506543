"""Whatever shares a gradient's memory has plain PyTorch's values."""

import copy
import gc
import io

import pytest
import torch
from models import WIDTH, square_loss, stack
from oracle import close, config, sgd
from ranks import on_ranks

from zeroimpl import ZeroEngine


class Pair:
    """An engine on two ranks, and a plain model whose gradients stay in `p.grad`."""

    def __init__(self, stage):
        self.model = stack()
        self.plain = copy.deepcopy(self.model)
        self.engine = ZeroEngine(self.model, config(stage), optimizer=sgd)
        self.optimizer, self.rank = sgd(self.plain.parameters()), self.engine.global_rank

    def backward(self, batch):
        self.engine.backward(square_loss(self.engine, self.rank, batch))
        (sum(square_loss(self.plain, rank, batch) for rank in range(2)) / 2).backward()

    def weights(self, block=0):
        return self.model[block].up.weight, self.plain[block].up.weight

    def step(self):
        self.engine.step()
        self.optimizer.step()
        self.optimizer.zero_grad()
        torch.testing.assert_close(self.engine.full_state_dict(), self.plain.state_dict())


@pytest.mark.parametrize("stage", range(4))
@on_ranks(2)
def test_a_view_follows_backwards_and_assignments(stage):
    pair = Pair(stage)
    pair.backward(0)
    views = [weight.grad.data.t()[1:].unbind()[2] for weight in pair.weights()]
    pair.backward(1)
    close(*views)
    for weight, view in zip(pair.weights(1), views, strict=True):
        weight.grad = weight.grad * 0.5
        view.data.mul_(3)
    pair.backward(2)
    for view in views:
        view[0] = 1
    close(*(weight.grad.clone() for weight in pair.weights()))
    last = views[1].clone()
    pair.step()
    close(views[0], last)


@on_ranks(2)
def test_one_rank_alone_can_use_a_view_that_is_up_to_date():
    pair = Pair(3)
    pair.backward(0)
    (ours, plain), _ = ([weight.grad.cpu()[0] for weight in pair.weights(n)] for n in (0, 1))
    if pair.rank == 0:
        torch.save(ours, file := io.BytesIO())
        close(torch.load(io.BytesIO(file.getvalue())), plain)
        assert repr(ours).startswith("tensor([") and f"{ours[0]:.3f}" == f"{plain[0]:.3f}"
    pair.step()


def flat_buffer(weights):
    flat = torch.cat([weight.grad.flatten() for weight in weights])
    for weight, part in zip(weights, flat.chunk(len(weights)), strict=True):
        weight.grad = part.view_as(weight)
    return flat


def assigned(weights):
    weights[0].grad = grad = weights[0].grad.nan_to_num()
    return grad


ALIASES = {
    "numpy": lambda weights: torch.from_numpy(weights[0].grad.cpu().numpy()),
    "assigned": assigned,
    "flat buffer": flat_buffer,
}


@pytest.mark.parametrize("keepers", [(0, 1), (1,), ()])
@pytest.mark.parametrize(("alias", "stage"), list(zip(ALIASES, (1, 2, 3), strict=True)))
@on_ranks(2)
def test_any_alias_follows_a_backward_on_the_ranks_that_keep_it(alias, stage, keepers):
    pair = Pair(stage)
    pair.backward(0)
    ours, plain = (ALIASES[alias](side) for side in zip(*map(pair.weights, (0, 1)), strict=True))
    ours = ours if pair.rank in keepers else None
    square_loss(pair.engine, pair.rank, 1).backward()
    (sum(square_loss(pair.plain, rank, 1) for rank in range(2)) / 2).backward()
    pair.backward(2)
    if ours is not None:
        close(ours, plain)
    pair.step()


@on_ranks(2)
def test_an_array_can_be_edited_after_an_assignment_to_another_gradient():
    pair = Pair(2)
    pair.backward(0)
    arrays = [weight.grad.numpy() for weight in pair.weights()]
    for array, other in zip(arrays, pair.weights(1), strict=True):
        array *= 2
        other.grad = other.grad * 0.5
        array *= 2
    pair.step()


@on_ranks(2)
def test_float_copies_the_gradient_of_a_16_bit_weight():
    engine = ZeroEngine(model := stack(), config(2, "bf16"), optimizer=sgd)
    engine.backward(square_loss(engine, engine.global_rank, 0))
    first = model[0].up.weight.grad.detach().float()
    expected = first.clone()
    engine.backward(square_loss(engine, engine.global_rank, 1))
    assert torch.equal(first, expected)
    first.zero_()
    assert model[0].up.weight.grad.any()


@pytest.mark.parametrize("cleared_by", ["model", "optimizer"])
@pytest.mark.parametrize("stage", range(4))
@on_ranks(2)
def test_zero_grad_can_leave_zeros_which_views_follow_and_the_step_uses(stage, cleared_by):
    pair = Pair(stage)
    optimizers = pair.engine.optimizer, pair.optimizer
    pair.backward(0)
    views = [weight.grad.view(-1) for weight in pair.weights()]
    for batch in (1, 2):
        for optimizer, model in zip(optimizers, (pair.model, pair.plain), strict=True):
            optimizer.step()
            (model if cleared_by == "model" else optimizer).zero_grad(set_to_none=False)
        assert not views[0].any()
        pair.engine.backward(square_loss(pair.model[:2], pair.rank, batch))
        (sum(square_loss(pair.plain[:2], rank, batch) for rank in range(2)) / 2).backward()
        close(*views)
    pair.step()


@on_ranks(2)
def test_an_edit_survives_the_backward_of_another_engine():
    pair, other = Pair(2), Pair(2)
    pair.backward(0)
    for model in (pair.model, pair.plain):
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1e-3, foreach=True)
    other.backward(0)
    pair.step()


@on_ranks(2)
def test_an_engine_that_one_rank_has_dropped_stays_out_of_other_backwards():
    old, pair = Pair(0), Pair(0)
    old.backward(0)
    old.model[0].up.bias.grad.norm()
    if old.rank == 0:
        del old
        gc.collect()
    pair.backward(0)
    close(pair.model[0].up.bias.grad.clone(), pair.plain[0].up.bias.grad)


@pytest.mark.parametrize("stage", [0, 1])
@on_ranks(2)
def test_zeros_that_are_assigned_and_zeros_that_are_kept_share_a_unit(stage):
    pair = Pair(stage)
    for model, optimizer in ((pair.model, pair.engine.optimizer), (pair.plain, pair.optimizer)):
        square_loss(model, 0, 0).backward()
        optimizer.step()
        first, *others = model.parameters()
        first.grad = torch.zeros(first.shape)
        for param in others:
            param.grad.zero_()
    pair.backward(1)
    pair.step()


@on_ranks(2)
def test_a_backward_that_raises_after_a_use_of_a_gradient_leaves_the_engine_usable():
    pair = Pair(2)
    pair.backward(0)
    pair.model[0].up.weight.grad.norm()
    x = pair.model[0](torch.ones(2, WIDTH))
    x.register_hook(lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        pair.model[1](x).sum().backward()
    pair.engine.fence()
    for cleared in (pair.engine, pair.plain):
        cleared.zero_grad()
    pair.backward(1)
    pair.step()


@on_ranks(2)
def test_a_view_outlasts_a_skipped_step():
    engine = ZeroEngine(model := stack(), config(2, "fp16"), optimizer=sgd)
    engine.backward(square_loss(engine, 0, 0) * torch.inf)
    view = model[0].up.weight.grad.view(-1)
    engine.optimizer.step()
    engine.optimizer.zero_grad(set_to_none=False)
    engine.backward(square_loss(engine, 0, 0))
    assert view.any() and torch.equal(view.clone(), model[0].up.weight.grad.flatten())
