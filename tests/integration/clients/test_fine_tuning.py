"""Training as people do it: changing models, several engines, uneven data."""

import contextlib

import pytest
import torch
import torch.distributed as dist
from models import Block, square_loss, stack
from oracle import Plain, Twins, adamw, assert_released, batch, close, config, sgd
from ranks import on_ranks
from torch import nn
from torch.utils.checkpoint import checkpoint

from zeroimpl import OutOfStepError, ZeroEngine

STAGES = pytest.mark.parametrize("stage", [0, 1, 2, 3])


@pytest.mark.parametrize(
    ("precision", "stage"), [("fp32", 0), ("fp16", 1), ("fp16", 2), ("fp32", 3), ("fp16", 3)]
)
@on_ranks(2)
def test_freezing_and_unfreezing(precision, stage):
    model = stack()
    model[:2].requires_grad_(False)
    twins = Twins(model, config(stage, precision, gradient_accumulation_steps=2), adamw)
    for pattern, trainable in [("", None), ("1.up", True), ("3.", False), ("", True)]:
        for params in (dict(model.named_parameters()), twins.plain.params):
            for name, param in params.items():
                if trainable is not None and name.startswith(pattern):
                    param.requires_grad_(trainable)
        twins.train(square_loss, steps=2)
    assert all(unit.trainable for unit in twins.engine.plan.units)
    memory = twins.engine.memory()  # the frozen units are gone
    widened = 2 if precision == "fp16" and stage >= 2 else 1  # they accumulate in fp32
    assert memory.weights * widened == memory.gradients * (2 if stage == 2 else 1)


@STAGES
@on_ranks(2)
def test_adding_modules_and_groups_later(stage):
    def optimizer(params):
        return sgd(list(params)[6:])

    twins = Twins(stack(3), config(stage), optimizer)
    twins.plain.model[0].requires_grad_(False)
    twins.train(square_loss, steps=2)
    twins.plain.model[0].requires_grad_(True)
    for model, owner in [(twins.model, twins.engine), (twins.plain.model, twins.plain)]:
        torch.manual_seed(1)
        model.append(Block())
        model[1].up = nn.Sequential(model[1].up, nn.Linear(29, 29))
        added = [*model[0].parameters(), *model[1].up[1].parameters(), *model[3].parameters()]
        owner.optimizer.add_param_group({"params": added, "lr": 0.1})
    twins.plain.params = twins.plain.masters = dict(twins.plain.model.named_parameters())
    twins.start = {name: p.detach().clone() for name, p in twins.plain.params.items()}
    twins.train(square_loss)
    assert sum(len(unit.parameters) for unit in twins.engine.plan.units) == 26


@STAGES
@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@on_ranks(2)
def test_plain_backward(precision, stage):
    twins = Twins(stack(), config(stage, precision, gradient_accumulation_steps=2))
    for micro in range(6):
        loss = square_loss(twins.engine, twins.rank, twins.micro_step)
        (twins.engine.scale(loss) if precision == "fp16" else loss).backward()
        dist.barrier()
        twins.plain_backward(square_loss, share=1 / 2)
        twins.step() if micro % 2 else twins.engine.step()


@pytest.mark.parametrize(
    ("stage", "scale"), [(0, {}), (1, {"loss_scale": 64}), (2, {"initial_scale_power": 0}), (3, {})]
)
@on_ranks(2)
def test_in_fp16_an_unscaled_backward_is_an_error_and_adds_nothing(stage, scale):
    settings = config(stage, "fp16")
    settings["fp16"].update(scale)
    twins = Twins(stack(), settings).train(square_loss, steps=1)
    with pytest.raises(RuntimeError, match=r"not scaled.*engine\.scale\(loss\)\.backward"):
        square_loss(twins.engine, twins.rank, 9).backward()
    twins.train(square_loss, steps=1)


@on_ranks(2)
def test_which_backwards_count_as_scaled():
    def build(precision="fp16", **more):
        return ZeroEngine(stack(1), config(2, precision, **more), optimizer=sgd)

    square_loss(build(fp16={"enabled": True, "loss_scale": 1}), 0, 0).backward()
    first, second = build(), build()
    second.backward(square_loss(nn.Sequential(first, second), 0, 0))
    in_fp32 = build("fp32")
    with pytest.raises(RuntimeError, match="not scaled"):
        in_fp32.backward(square_loss(first, 0, 0) + square_loss(in_fp32, 0, 0))
    autocast = build("fp32", torch_autocast={"enabled": True, "dtype": "fp16"})
    with pytest.raises(RuntimeError, match="not scaled"):
        square_loss(autocast, 0, 0).backward()
    autocast.fence()


@pytest.mark.parametrize("stage", [2, 3])
@on_ranks(2)
def test_retained_graphs_and_chosen_inputs(stage):
    twins = Twins(stack(), config(stage))
    for step in range(3):
        loss = square_loss(twins.engine, twins.rank, step)
        twins.engine.backward(loss, retain_graph=True)
        loss.backward(inputs=[twins.model[1].up.weight])
        for rank in range(2):
            loss = square_loss(twins.plain.model, rank, step)
            loss.backward(inputs=[twins.plain.model[1].up.weight], retain_graph=True)
            twins.plain.backward(loss, 1 / 2)
        twins.step()


@pytest.mark.parametrize("stages", [(3, 3), (2, 3), (3, 1), (2, 2)], ids=str)
@pytest.mark.parametrize("how", ["engine", "plain"])
@on_ranks(2)
def test_several_engines_under_one_loss(how, stages):
    first = Twins(stack(2), config(stages[0]))
    second = Twins(stack(3), config(stages[1], gradient_clipping=0.1), adamw)
    teacher = Plain(stack(2)).model
    frozen = ZeroEngine(Plain(teacher).model, config(3))

    def loss(one, two, three, rank, step):
        x = batch(rank, step, 5, 13)
        return (three(two(one(x))) if (rank + step) % 3 else one(two(x))).square().mean()

    for step in range(5):
        total = loss(first.engine, second.engine, frozen, first.rank, step)
        second.engine.backward(total) if how == "engine" else total.backward()
        for rank in range(2):
            first.plain.backward(
                loss(first.plain.model, second.plain.model, teacher, rank, step), 0.5
            )
            second.plain.backward(None, 0.5, backward=lambda _: None)
        first.step(), second.step()
        assert_released(frozen)
    for param, expected in zip(frozen.parameters(), teacher.parameters(), strict=True):
        close(param.grad.clone(), expected.grad / 2)  # nothing has frozen or cleared them


@on_ranks(2)
def test_engines_with_different_loss_scales():
    first = Twins(stack(2), config(3, "fp16"))
    second = Twins(stack(2), config(2, fp16={"enabled": True, "initial_scale_power": 5}))
    second.plain.loss_scale = 2**8
    second.engine.backward(square_loss(nn.Sequential(first.engine, second.engine), first.rank, 0))
    for rank in range(2):
        first.plain.backward(
            square_loss(nn.Sequential(first.plain.model, second.plain.model), rank, 0), 0.5
        )
        second.plain.backward(torch.ones(()), 0.5, backward=lambda _: None)
    first.step(), second.step()


@pytest.mark.parametrize("stage", [2, 3])
@pytest.mark.parametrize("how", ["engine", "plain"])
@pytest.mark.parametrize("error", [KeyError, KeyboardInterrupt])
@on_ranks(2)
def test_training_goes_on_after_an_exception_on_one_rank(error, how, stage):
    def fail(*_):
        raise error

    twins = Twins(stack(), config(stage)).train(square_loss, steps=2)
    engine, block = twins.engine, twins.model[1]
    for register in (block.up.register_forward_hook, block.up.weight.register_hook):
        with register(fail) if twins.rank else contextlib.nullcontext(), contextlib.suppress(error):
            loss = square_loss(engine, 0, 0)
            engine.backward(loss) if how == "engine" else loss.backward()
        engine.fence()
        engine.zero_grad()
        twins.train(square_loss, steps=2)
    assert torch._C._autograd._top_saved_tensors_default_hooks(False) is None


@on_ranks(2)
def test_an_edit_of_a_saved_activation_is_still_an_error():
    class Careless(Block):
        def forward(self, x):
            return super().forward(x).sigmoid().mul_(2)

    engine = ZeroEngine(nn.Sequential(Careless(), Block()), config(3), optimizer=sgd)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        engine.backward(square_loss(engine, 0, 0))


# Uneven data


@STAGES
@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@on_ranks(3)
def test_a_loss_weighted_by_tokens(precision, stage):
    twins = Twins(stack(), config(stage, precision, gradient_accumulation_steps=2))
    dtype = twins.model[0].up.weight.dtype
    for step in range(2):
        rows = [
            [batch(r, 2 * step + m, (r * 2 + m * 3) % 5, 13).to(dtype) for r in range(3)]
            for m in (0, 1)
        ]
        for micro, everyone in enumerate(rows):
            x = everyone[twins.rank]  # one of them is empty, and its mean is NaN
            twins.engine.backward(twins.engine(x).float().square().mean(), weight=len(x))
            if not micro:
                twins.engine.step()
        twins.plain.backward(
            twins.plain.model(torch.cat(rows[0] + rows[1])).float().square().mean(), 1
        )
        twins.step()
    twins.engine.backward(square_loss(twins.engine, 0, 0), weight=1)
    with pytest.raises(ValueError, match="every backward"):
        twins.engine.backward(square_loss(twins.engine, 0, 0))


@pytest.mark.parametrize(
    ("accumulation", "weighted", "stage"),
    [(n, (n + s) % 2 == 0, s) for n in (1, 2) for s in range(4)],
)
@on_ranks(3)
def test_ranks_with_different_numbers_of_batches(accumulation, weighted, stage):
    def schedule(optimizer):
        return torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)

    batches, model = [3, 0, 6], stack()
    plain = Plain(model)
    expected = schedule(plain.optimizer)
    settings = config(stage, gradient_accumulation_steps=accumulation)
    engine = ZeroEngine(model, settings, optimizer=sgd, lr_scheduler=schedule)
    for _ in range(2):
        with engine.join():
            for step in range(batches[engine.global_rank]):
                engine.backward(
                    square_loss(engine, engine.global_rank, step), weight=weighted or None
                )
                engine.step()
        for first in range(0, 6, accumulation):
            window = [
                (r, s)
                for r in range(3)
                for s in range(first, first + accumulation)
                if s < batches[r]
            ]
            for rank, step in window:
                share = 1 / (len(window) if weighted else 3 * accumulation)
                plain.backward(square_loss(plain.model, rank, step), share)
            plain.step(), expected.step()
        torch.testing.assert_close(engine.full_state_dict(), plain.model.state_dict())
        assert engine.get_lr() == expected.get_last_lr()
        batches.reverse()
    assert (engine.micro_steps, engine.global_steps) == (12, 12 // accumulation)


@on_ranks(2)
def test_an_idle_rank_follows_a_rate_that_the_script_sets():
    model = stack()
    plain, engine = Plain(model), ZeroEngine(model, config(3), optimizer=sgd)
    with engine.join():
        for step in range(3 * engine.global_rank):
            engine.optimizer.param_groups[0]["lr"] = step / 10
            engine.backward(square_loss(engine, 1, step))
            engine.step()
    for step in range(3):
        plain.optimizer.param_groups[0]["lr"] = step / 10
        plain.backward(square_loss(plain.model, 1, step), 1 / 2)
        plain.step()
    torch.testing.assert_close(engine.full_state_dict(), plain.model.state_dict())

    with pytest.raises(OutOfStepError, match=r"engine\.fence\(\)"), engine.join():
        if engine.global_rank:
            engine.fence()


@on_ranks(2)
def test_uneven_batches_without_join_are_an_error_that_says_so():
    engine = ZeroEngine(stack(), config(3), optimizer=sgd)
    with pytest.raises(OutOfStepError, match=r"rank 1 is in the step.*engine\.join\(\)"):
        for step in range(1 + engine.global_rank):
            engine.backward(square_loss(engine, 0, step))
            engine.step()
        engine.fence()


# The user's own collectives


class Talkative(nn.Module):
    """Runs a collective in mid-forward and in mid-backward."""

    def __init__(self):
        super().__init__()
        self.before, self.after, self.talk = stack(3), stack(3), lambda *_: None

    def forward(self, x, depth):
        x = self.before[:depth](x)
        self.talk()
        x.register_hook(self.talk)
        return self.after[:depth](x)


@pytest.mark.parametrize("collectives", ["auto", "stock"])
@pytest.mark.parametrize("stage", [2, 3])
@pytest.mark.parametrize("differ", [False, True])
@on_ranks(2)
def test_a_collective_inside_a_pass(differ, stage, collectives):
    twins, heard = Twins(Talkative(), config(stage, own={"collectives": collectives})), []

    def talk(*_):
        if differ:
            twins.engine.fence()
        dist.all_reduce(total := torch.tensor(twins.rank + 1))
        heard.append(total.item())

    def loss(model, rank, step):
        depth = 1 + (rank + step) % 3 if differ else 3
        return model(batch(rank, step, 5, 13), depth).square().mean()

    twins.model.talk = talk
    twins.train(loss, steps=5, check_gradients=False)
    assert heard == [3] * 10


class Heard(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        dist.barrier()
        return x * weight

    @staticmethod
    def backward(ctx, grad):
        x, weight = ctx.saved_tensors
        dist.barrier()
        return grad * weight, (grad * x).sum(0)


class CpuSyncBatchNorm(nn.SyncBatchNorm):
    """torch's own needs a GPU. This one has collectives in the same places."""

    talks = False

    def forward(self, x):
        return Heard.apply(x, self.weight) if self.talks else x * self.weight


@on_ranks(2)
def test_sync_batch_norm_is_fenced():
    model = Talkative()
    model.after = nn.Sequential(CpuSyncBatchNorm(13), *model.after)
    twins = Twins(model, config(3))
    model.after[0].talks = True
    twins.train(lambda m, r, s: m(batch(r, s, 5, 13), 1 + (r + s) % 3).square().mean(), steps=4)


@pytest.mark.parametrize("broadcast", [False, True])
@on_ranks(2)
def test_buffers_stay_per_rank_unless_they_are_broadcast(broadcast):
    model = nn.Sequential(nn.BatchNorm1d(13), Block())
    engine = ZeroEngine(model, config(3, own={"broadcast_buffers": broadcast}), optimizer=sgd)
    engine.backward(square_loss(engine, engine.global_rank, 0))
    engine.step()
    close(
        model[0].running_mean, batch(0 if broadcast else engine.global_rank, 0, 5, 13).mean(0) / 10
    )


@STAGES
@pytest.mark.parametrize("owner", ["engine", "model"])
@on_ranks(2)
def test_zero_grad_after_different_numbers_of_backwards(owner, stage):
    twins = Twins(stack(), config(stage))
    for step in range(1 + twins.rank):
        twins.engine.backward(square_loss(twins.engine, twins.rank, step), weight=30)
    getattr(twins, owner).zero_grad()
    twins.engine.backward(square_loss(twins.engine, twins.rank, 0), weight=10)
    twins.plain_backward(square_loss)
    twins.step()

    twins.engine.backward(square_loss(twins.engine, twins.rank, 0))
    with pytest.raises(OutOfStepError, match="rank 0 is in the step"):
        getattr(twins, owner).zero_grad() if twins.rank else twins.engine.step()


class EndsInACheckpoint(Block):
    def forward(self, x):
        return checkpoint(self.down, self.up(self.norm(x)), use_reentrant=True)


@STAGES
@on_ranks(2)
def test_each_scaled_loss_carries_its_scale(stage):
    twins = Twins(
        nn.Sequential(Block(), Block(), Block(), EndsInACheckpoint()), config(stage, "fp16")
    )
    losses = [twins.engine.scale(square_loss(twins.engine, twins.rank, step)) for step in (0, 1)]
    for loss in losses:
        loss.backward()
        twins.plain_backward(square_loss)
    twins.step()


@pytest.mark.parametrize("weighted", [False, True])
@on_ranks(2)
def test_the_share_of_a_loss_holds_for_every_engine_under_it(weighted):
    first, second = (Twins(stack(2), config(n, gradient_accumulation_steps=4)) for n in (2, 3))
    loss = square_loss(nn.Sequential(first.engine, second.engine), first.rank, 0)
    second.engine.backward(
        loss, scale_wrt_gas=False, weight=1 + 8 * first.rank if weighted else None
    )
    for rank, share in enumerate([0.1, 0.9] if weighted else [0.5, 0.5]):
        both = nn.Sequential(first.plain.model, second.plain.model)
        first.plain.backward(square_loss(both, rank, 0), share)
        second.plain.backward(None, share, backward=lambda _: None)
    first.check_gradients(), second.check_gradients()


@on_ranks(2)
def test_buffers_are_broadcast_from_a_rank_that_is_not_idle():
    model = nn.Sequential(nn.BatchNorm1d(13), Block())
    engine = ZeroEngine(model, config(3, own={"broadcast_buffers": True}), optimizer=sgd)
    with engine.join():
        for step in range(1 + 4 * engine.global_rank):
            engine.backward(square_loss(engine, engine.global_rank, step))
            engine.step()
    assert model[0].num_batches_tracked == 5


@pytest.mark.parametrize("stage", [2, 3])
@on_ranks(2)
def test_batch_norm_in_16_bits(stage):
    model = nn.Sequential(nn.Linear(13, 13), nn.BatchNorm1d(13), nn.Tanh(), nn.Linear(13, 3))
    twins = Twins(model, config(stage, "bf16"))
    twins.plain.model.bfloat16()
    twins.train(square_loss)
    assert model[1].running_mean.dtype == torch.bfloat16 and model[1].running_mean.any()
