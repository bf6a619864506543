"""Parameters that were unfrozen, or that another optimizer trains, get the averaged gradient."""

import copy

import pytest
import torch
from models import WIDTH, size, square_loss, stack
from oracle import adamw, close, config, sgd
from ranks import on_ranks
from stores import device_for, offloaded
from torch import nn

from zeroimpl import ZeroEngine

SETTINGS = pytest.mark.parametrize(
    ("stage", "store"),
    [(0, "device"), (1, "host, simulated"), (2, "nvme"), (3, "device"), (3, "nvme")],
)


class Pair:
    """An engine that trains the first blocks of a model, and its plain twin."""

    def __init__(self, settings, trained=2, frozen=()):
        torch.manual_seed(0)
        self.model = stack()
        for index in frozen:
            self.model[index].requires_grad_(False)
        self.plain = copy.deepcopy(self.model)
        self.optimizer = sgd(self.plain[:trained].parameters()) if trained else None
        optimizer = sgd(self.model[:trained].parameters()) if trained else None
        self.engine = ZeroEngine(self.model, settings, optimizer=optimizer)
        self.batches = 0

    def backward(self, loss=square_loss, weights=None):
        engine, self.batches = self.engine, self.batches + 1
        rank, ranks = engine.global_rank, engine.world_size
        if self.optimizer is None:
            loss(self.model, rank, self.batches).backward()
        else:
            engine.backward(loss(self.model, rank, self.batches), weight=weights and weights[rank])
        shares = weights or [1] * ranks
        for other, share in enumerate(shares):
            share /= sum(shares) * engine.gradient_accumulation_steps()
            (loss(self.plain, other, self.batches) * share).backward()

    def step(self):
        self.engine.step()
        self.optimizer.step(), self.optimizer.zero_grad()

    def check(self, tolerance=1e-5):
        found = {name: value.float() for name, value in self.engine.full_state_dict().items()}
        torch.testing.assert_close(found, self.plain.state_dict(), atol=tolerance, rtol=tolerance)


def step_all(optimizers):
    for optimizer in optimizers:
        optimizer.step(), optimizer.zero_grad()


@SETTINGS
@on_ranks(3)
def test_a_second_optimizer_in_any_order(stage, store):
    with device_for(store):
        pair = Pair(offloaded(config(stage, gradient_accumulation_steps=2), store))
        others = [adamw(model[2:].parameters()) for model in (pair.model, pair.plain)]
        for when in ("before", "after", "not", "after"):
            pair.backward(), pair.engine.step(), pair.backward()
            close(pair.model[3].up.weight.grad.clone(), pair.plain[3].up.weight.grad)
            step_all(others if when == "before" else ())
            pair.step()
            step_all(others if when == "after" else ())
        pair.check()


@pytest.mark.parametrize("stage", [1, 3])
@on_ranks(2)
def test_an_engine_without_an_optimizer(stage):
    pair = Pair(config(stage), trained=0)
    others = [sgd(model.parameters()) for model in (pair.model, pair.plain)]
    for _ in range(3):
        pair.backward()
        step_all(others)
    pair.check()


@pytest.mark.parametrize("stage", [0, 3])
@on_ranks(2)
def test_only_what_some_rank_has_used_has_a_gradient(stage):
    def loss(model, rank, step):
        return square_loss(model[: 2 + rank], rank, step)

    pair = Pair(config(stage))
    pair.backward(loss)
    close(pair.model[2].up.bias.grad.clone(), pair.plain[2].up.bias.grad)
    assert pair.model[3].up.bias.grad is None
    pair.engine.optimizer.zero_grad()
    assert pair.model[2].up.bias.grad is not None
    pair.engine.zero_grad()
    assert pair.model[2].up.bias.grad is None


@on_ranks(2)
def test_their_gradients_are_sharded_and_add_nothing_to_the_norm():
    pair = Pair(config(3))
    pair.backward()
    expected = nn.utils.get_total_norm([p.grad for p in pair.plain[:2].parameters()])
    pair.step()
    assert pair.engine.get_global_grad_norm() == pytest.approx(expected.item(), rel=1e-5)
    assert pair.engine.memory().gradients < 0.7 * 4 * size(pair.model)


@pytest.mark.parametrize("stage", [1, 3])
@on_ranks(2)
def test_the_loss_scale_may_change_and_overflow(stage):
    fp16 = {"enabled": True, "initial_scale_power": 4, "loss_scale_window": 1, "hysteresis": 1}
    pair = Pair(config(stage, fp16=fp16))
    for _ in range(4):
        pair.backward(), pair.step()
    assert (scale := pair.engine.optimizer.loss_scale) > 16
    close(pair.model[3].up.weight.grad.float(), pair.plain[3].up.weight.grad, 2e-2)
    with pair.model[3].down.bias.register_hook(
        lambda g: g * torch.inf if pair.engine.global_rank else g
    ):
        pair.backward()
    assert pair.model[3].up.weight.grad is None
    pair.engine.step()
    assert pair.engine.optimizer.loss_scale == scale / 2


@pytest.mark.parametrize("stage", [1, 3])
@on_ranks(2)
def test_weighted_losses(stage):
    pair = Pair(config(stage))
    pair.backward(weights=[3, 11])
    close(pair.model[3].up.weight.grad.clone(), pair.plain[3].up.weight.grad)
    pair.step()
    close(pair.model[3].up.weight.grad.clone(), pair.plain[3].up.weight.grad)
    pair.backward(weights=[5, 2])
    with pytest.raises(RuntimeError, match="Clear it in every step"):
        pair.model[3].up.weight.grad.clone()
    pair.model.zero_grad(), pair.plain.zero_grad()
    pair.backward(weights=[1, 2])
    close(pair.model[3].up.weight.grad.clone(), pair.plain[3].up.weight.grad)


@SETTINGS
@on_ranks(3)
def test_clipping_by_hand_after_unfreezing_and_adding(stage, store):
    with device_for(store):
        pair = Pair(offloaded(config(stage), store), trained=4, frozen=[1, 2])
        pair.backward(), pair.step()
        head = nn.Linear(WIDTH, WIDTH)
        for model, optimizer in ((pair.model, pair.engine.optimizer), (pair.plain, pair.optimizer)):
            model[1].requires_grad_(True)
            model.append(copy.deepcopy(head))
            optimizer.add_param_group({"params": model[-1].parameters()})
        for _ in range(2):
            pair.backward()
            close(
                *(nn.utils.clip_grad_norm_(m.parameters(), 0.1) for m in (pair.model, pair.plain))
            )
            pair.step()
        pair.check()


@pytest.mark.parametrize("stage", [1, 3])
@on_ranks(2)
def test_a_save_between_micro_batches_keeps_their_gradients(stage, tmp_path):
    pairs = [Pair(config(stage, gradient_accumulation_steps=2), 3, [1]) for _ in range(2)]
    saved, resumed = pairs
    for pair in pairs:
        pair.model[1].requires_grad_(True), pair.plain[1].requires_grad_(True)
    saved.backward(), saved.engine.step()
    saved.engine.save_checkpoint(tmp_path)
    resumed.backward()
    resumed.engine.backward(square_loss(resumed.model, 0, 9))  # which the load must drop
    resumed.engine.load_checkpoint(tmp_path)
    for pair in pairs:
        pair.backward()
        step_all(sgd(model[3].parameters()) for model in (pair.model, pair.plain))
        pair.step(), pair.check()


@on_ranks(2)
def test_an_overflow_counts_only_if_someone_wants_that_gradient():
    pair = Pair(config(3, fp16={"enabled": True, "loss_scale": 16}))
    pair.model[3].down.bias.register_hook(lambda grad: grad * torch.inf)
    for _ in range(2):
        pair.backward(), pair.engine.step()
    assert pair.engine.skipped_steps == 0
    with pytest.raises(FloatingPointError, match=r"is 3\.down\.bias"):
        for _ in range(21):
            pair.backward(), pair.engine.step()
            assert pair.model[3].up.bias.grad is None


@on_ranks(2)
def test_freezing_after_a_backward_that_one_rank_made_through_it():
    pair = Pair(config(1, gradient_accumulation_steps=2))
    pair.backward(lambda model, rank, step: square_loss(model[: 3 - rank], rank, step))
    pair.model.requires_grad_(False)
    close(pair.model[2].up.bias.grad.clone(), pair.plain[2].up.bias.grad)


@pytest.mark.parametrize("stage", [1, 3])
@on_ranks(2)
def test_a_module_that_is_added_for_a_second_optimizer(stage):
    pair, head = Pair(config(stage), trained=4), nn.Linear(WIDTH, WIDTH)
    pair.backward(), pair.step()
    models = pair.model, pair.plain
    others = [sgd(model.append(copy.deepcopy(head))[-1].parameters()) for model in models]
    for _ in range(2):
        pair.backward(), step_all(others), pair.step()
    pair.check()


@pytest.mark.parametrize("stage", [0, 3])
@on_ranks(2)
def test_what_no_rank_has_used_has_no_gradient_to_edit(stage):
    pair = Pair(config(stage), trained=4)
    for model in (pair.model, pair.plain):
        model[0].requires_grad_(False)
    for clear in (False, True, False):
        pair.backward(lambda model, rank, step: square_loss(model[: 2 + rank], rank, step))
        for model in (pair.model, pair.plain):
            for param in (param for param in model.parameters() if param.grad is not None):
                param.grad = param.grad.clamp(-0.01, 0.01)
            del model[1].up.bias.grad
            model.zero_grad() if clear else None
        assert pair.engine._parts.runtime.access.had_backward != clear
        pair.step() if not clear else None
    pair.check()


@pytest.mark.parametrize("stage", [1, 3])
@on_ranks(2)
def test_a_wrapper_sees_what_the_optimizers_step_has_moved(stage):
    """As Lookahead does."""
    pair = Pair(config(stage), trained=4)
    for set_to_none in (True, False, True):
        pair.backward(lambda model, rank, step: square_loss(model[:3], rank, step))
        for model, optimizer in ((pair.model, pair.engine.optimizer), (pair.plain, pair.optimizer)):
            optimizer.step()
            for param in (param for param in model.parameters() if param.grad is not None):
                param.data.mul_(0.9)
        with pytest.raises(RuntimeError, match="has been cleared"):
            pair.model[0].up.bias.grad.sum()
        pair.model.zero_grad(set_to_none), pair.plain.zero_grad()
    pair.check()


class Redrawn(nn.Linear):
    def forward(self, x):
        self.noise = nn.Parameter(x.detach().mean(0))
        return super().forward(x * self.noise)


@on_ranks(2)
def test_a_parameter_that_each_forward_makes_is_left_alone():
    model = nn.Sequential(*stack(2), Redrawn(WIDTH, WIDTH))
    plain, engine = copy.deepcopy(model), ZeroEngine(model, config(3), optimizer=sgd)
    units = len(engine.plan.units)
    for step in range(3):
        engine.backward(sum(square_loss(engine, engine.global_rank, s) for s in (step, 9)))
        sum(square_loss(plain, rank, s) / 2 for rank in range(2) for s in (step, 9)).backward()
    close(model[0].up.weight.grad.clone(), plain[0].up.weight.grad)
    assert len(engine.plan.units) == units
