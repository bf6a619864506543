"""Whatever a script does with the gradient of a split parameter, against one plain process."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist
from experts import WIDTH, config, mixture, mixture_loss
from oracle import Plain, Twins, adamw, batch, close, sgd
from ranks import on_ranks
from tiers import slow
from torch import nn
from torch.utils.checkpoint import checkpoint

from zeroimpl import ZeroEngine, utils, zero
from zeroimpl.moe import MoE
from zeroimpl.parallel.experts import loans

STAGES = [0, 1, 2, 3]


def small(stage, precision="fp32", optimizer=sgd, blocks=2, ways=2, **rest):
    return Twins(mixture(blocks), config(stage, ways, precision, **rest), optimizer)


def down(twins, block=1):
    """One split parameter, and its name."""
    return twins.model.blocks[block].experts.down_proj, f"blocks.{block}.experts.down_proj"


def backward(twins, loss=mixture_loss):
    twins.engine.backward(loss(twins.engine, twins.rank, twins.micro_step))
    twins.plain_backward(loss)


def penalty(model):
    return 0.01 * sum((p.float() ** 2).sum() for p in model.parameters())


def penalized(model, rank, step):
    """Some ranks have a penalty from before the forward, some from after it, and some none."""
    before = penalty(model) if (rank + step) % 3 == 0 else 0
    loss = mixture_loss(model, rank, step)
    return loss + before + (rank * penalty(model) if (rank + step) % 3 == 1 else 0)


@pytest.mark.parametrize(
    ("stage", "precision", "shard_size"),
    [
        (0, "fp32", None),
        pytest.param(1, "bf16", None, marks=pytest.mark.slow),
        pytest.param(2, "fp32", 2, marks=pytest.mark.slow),
        (3, "fp16", None),
    ],
)
@on_ranks(4)
def test_each_ranks_weight_penalty_counts(stage, precision, shard_size):
    zero = {"mics_shard_size": shard_size} if shard_size else {}
    small(stage, precision, zero=zero, gradient_accumulation_steps=2).train(penalized, 2)


@pytest.mark.slow
@pytest.mark.parametrize("stage", [1, 3])
@on_ranks(4)
def test_a_parameter_of_a_skipped_layer_moves_only_if_a_penalty_has_it(stage):
    def loss(model, rank, step):
        extra = model.blocks[0].experts.down_proj.square().sum() if rank == 2 else 0
        return mixture_loss(model, rank, step, skip=[0]) + extra

    small(stage, optimizer=adamw, gradient_allreduce_op="sum").train(loss, 2)


@pytest.mark.slow
@pytest.mark.parametrize("stage", [0, 2, 3])
@on_ranks(4)
def test_training_inside_gathered_parameters(stage):
    twins = small(stage).train(mixture_loss, 1)
    with zero.GatheredParameters(twins.model.parameters()):
        backward(twins)
        loss = mixture_loss(twins.engine, twins.rank, twins.micro_step)
    with twins.engine.no_sync():
        twins.engine.backward(loss)
    twins.plain_backward(mixture_loss)
    backward(twins)
    twins.step()


@pytest.mark.slow
@pytest.mark.parametrize("stage", STAGES)
@on_ranks(4)
def test_p_grad_is_read_edited_assigned_and_cleared(stage):
    twins = small(stage)
    (param, name), (other, other_name), grads = down(twins), down(twins, 0), twins.plain.grads
    backward(twins)
    close(param.grad.clone(), twins.plain.grads[name])
    param.grad[1:3].mul_(3)
    grads[name][1:3].mul_(3)
    other.grad = torch.full(other.shape, float(twins.rank))
    grads[other_name] = torch.full(other.shape, 1.5)
    backward(twins)
    norm = nn.utils.clip_grad_norm_(twins.model.parameters(), 0.1)
    close(norm, total := torch.cat([grad.flatten() for grad in grads.values()]).norm())
    twins.plain.grads = {name: grad * 0.1 / total for name, grad in grads.items()}
    twins.step()

    with twins.engine.no_sync():
        twins.engine.backward(penalized(twins.engine, twins.rank, 0))
    twins.engine.zero_grad()
    with twins.engine.no_sync():
        backward(twins, penalized)
    param.grad = None
    del twins.plain.grads[name]
    twins.step()


@pytest.mark.slow
@pytest.mark.parametrize(("stage", "precision"), [(0, "bf16"), (3, "fp32")])
@on_ranks(4)
def test_the_accessors_see_the_whole_parameter(stage, precision):
    twins = small(stage, precision, adamw).train(mixture_loss, 1)
    (param, name), plain = down(twins), twins.plain
    master, state = plain.masters[name], plain.optimizer.state[plain.masters[name]]
    average = utils.safe_get_full_optimizer_state(param, "exp_avg")
    close(average, state["exp_avg"], twins.tolerance)
    utils.safe_set_full_optimizer_state(param, 2 * average, "exp_avg")
    local = utils.safe_get_local_optimizer_state(param, "exp_avg")
    utils.safe_set_local_optimizer_state(param, -local, "exp_avg")
    state["exp_avg"] *= -2
    utils.safe_set_full_fp32_param(param, utils.safe_get_full_fp32_param(param) / 4)
    utils.safe_set_local_fp32_param(param, utils.safe_get_local_fp32_param(param) * 2)
    for tensor in {master, plain.params[name], twins.start[name]}:
        tensor.detach().div_(2)
    backward(twins)
    utils.safe_set_full_grad(param, utils.safe_get_full_grad(param) * 3)
    utils.safe_set_local_grad(param, -utils.safe_get_local_grad(param))
    plain.grads[name] *= -3
    twins.step()


@pytest.mark.slow
@pytest.mark.parametrize("stage", [1, 3])
@on_ranks(4)
def test_another_optimizer_trains_the_experts(stage):
    model = mixture(2)
    plain, rank = Plain(model), dist.get_rank()
    experts = [p for name, p in model.named_parameters() if "experts" in name]
    dense = [p for name, p in model.named_parameters() if "experts" not in name]
    engine, own = ZeroEngine(model, config(stage), optimizer=sgd(dense)), sgd(experts)
    for step in range(2):
        engine.backward(penalized(engine, rank, step))
        own.step()
        own.zero_grad()
        engine.step()
        for other in range(4):
            plain.backward(penalized(plain.model, other, step), 1 / 4)
        plain.step()
    for name, value in engine.named_full_parameters():
        close(value, plain.params[name], what=name)


@pytest.mark.slow
@pytest.mark.parametrize("stage", [0, 3])
@on_ranks(4)
def test_frozen_experts_are_unfrozen(stage):
    model = mixture(2)
    model.blocks[0].requires_grad_(False)
    twins = Twins(model, config(stage), sgd).train(mixture_loss, 1)
    for each in (model, twins.plain.model):
        each.requires_grad_(True)
    twins.train(penalized, 2)


class Tiled(nn.Module):
    """Its forward runs a backward through the mixture, and one through a penalty."""

    def __init__(self):
        super().__init__()
        self.inner = mixture(1)

    def forward(self, x):
        self.inner(x[:2]).square().mean().backward()
        penalty(self.inner).backward()
        return self.inner(x)


@pytest.mark.slow
@pytest.mark.parametrize("stage", [1, 3])
@on_ranks(2)
def test_a_backward_inside_the_forward(stage):
    twins = Twins(Tiled(), config(stage, gradient_accumulation_steps=2)).train(mixture_loss, 1)
    with pytest.raises(RuntimeError, match=r"reached inner.blocks.0.experts.* cannot take a w"):
        twins.engine.backward(mixture_loss(twins.engine, twins.rank, 0), weight=2)


@pytest.mark.slow
@pytest.mark.parametrize("stage", [1, 3])
@on_ranks(2)
def test_a_hook_sees_the_gradient_of_its_ranks_loss(stage):
    twins = small(stage).train(mixture_loss, 1)
    models = twins.model, twins.plain.model
    clamp = lambda grad: grad.clamp(max=0.001)  # noqa: E731
    handles = [m.blocks[0].experts.down_proj.register_hook(clamp) for m in models]
    with pytest.warns(UserWarning, match="has a gradient hook, so its layer runs unsplit"):
        twins.train(mixture_loss, 2)
    for handle in handles:
        handle.remove()
    twins.train(mixture_loss, 1)


@pytest.mark.parametrize("stage", [1, 3])
@on_ranks(2)
def test_differentiating_by_chosen_tensors(stage):
    twins = small(stage)
    models, (param, name) = (twins.engine, twins.plain.model), down(twins)
    x = batch(twins.rank, 0, 3 + twins.rank, WIDTH).requires_grad_()
    close(*(torch.autograd.grad(m(x).square().sum(), x)[0] for m in models))
    message = "cannot differentiate by the parameters of blocks.1.experts"
    with pytest.raises(RuntimeError, match=message):
        torch.autograd.grad(twins.engine(x).sum(), [x, param], allow_unused=True)
    with pytest.raises(RuntimeError, match=message):
        twins.engine(x).sum().backward(inputs=list(twins.model.parameters()))
    twins.engine.fence()
    twins.engine.zero_grad()
    with zero.GatheredParameters(twins.model.parameters()):
        pairs = zip(models, (param, twins.plain.params[name]), strict=True)
        close(*(torch.autograd.grad(m(x).sum(), p)[0] for m, p in pairs))
    twins.train(mixture_loss, 1)


def spoilt_loss(model, rank, step):
    """Its tokens are NaN, infinite, large enough to overflow inside an fp16 expert, and usual."""
    factors = torch.tensor([torch.nan, torch.inf, 3000, 1]).unsqueeze(1)
    return model(batch(rank, step, 4, WIDTH) * factors).float().square().mean()


@pytest.mark.parametrize(("stage", "precision"), [(0, "fp32"), (2, "fp16"), (3, "fp32")])
@on_ranks(4)
def test_a_loss_without_weight_counts_for_nothing_even_if_it_is_nan(stage, precision):
    twins = small(stage, precision, gradient_accumulation_steps=2)
    for weights in ([[0, 3, 1, 2], [0, 0, 0, 4]], [[1, 0, 0, 0], [2, 0, 0, 0]]):
        for micro, each in enumerate(weights):
            weight = each[twins.rank]
            loss = (mixture_loss if weight else spoilt_loss)(twins.engine, twins.rank, micro)
            twins.engine.backward(loss, weight=weight)
            for rank in (rank for rank in range(4) if each[rank]):
                share = each[rank] / sum(map(sum, weights))
                twins.plain.backward(mixture_loss(twins.plain.model, rank, micro), share)
            twins.step() if micro else twins.engine.step()


@pytest.mark.parametrize(
    ("stage", "how"),
    [(1, "own forward"), (3, "checkpoint"), slow(2, "reentrant checkpoint"), slow(2, "loans")],
)
@on_ranks(2)
def test_nan_tokens_spoil_a_step_only_if_their_loss_has_a_weight(stage, how):
    """Only the experts are trained, and under a linear loss, so nothing else could show a NaN."""
    model = mixture(1).requires_grad_(False)
    experts = model.blocks[0].experts.requires_grad_(True)
    experts.config._experts_implementation = "other" if how == "own forward" else "eager"
    with mock.patch.multiple(loans, MIN_ROWS=1 if how == "loans" else 99, MIN_PRODUCTS=1):
        twins = Twins(model, config(stage))
    engine, rank = twins.engine, twins.rank

    def loss(model, is_nan):
        x = batch(0, 0, 40, WIDTH).index_fill(0, torch.arange(30 * is_nan), torch.nan)
        if "checkpoint" in how:
            return checkpoint(model, x.requires_grad_(), use_reentrant="reentrant" in how).mean()
        return model(x).mean()

    with mock.patch.object(loans, "choose_loans", lambda *_: [[2], [0]]):
        engine.backward(loss(engine, is_nan=rank == 0), weight=rank)
    twins.plain.backward(loss(twins.plain.model, is_nan=False), 1)
    twins.step()
    model.blocks[0].gate.register_forward_hook(lambda *args: args[2].nan_to_num())
    engine.backward(loss(engine, is_nan=rank == 1), weight=rank)
    engine.step()
    assert not engine.was_step_applied()


@pytest.mark.parametrize(("stage", "kind"), [(2, "stacked"), slow(3, "modules")])
@on_ranks(4)
def test_experts_that_one_rank_freezes_raise_on_all_ranks(stage, kind):
    if kind == "stacked":
        weight = down(twins := small(stage))[0]
    else:
        twins = Twins(WithMoE(), config(stage) | {"expert_parallel": {}})
        weight = next(twins.model.layer.deepspeed_moe.experts.parameters())
    weight.requires_grad_(twins.rank != 3)
    with torch.no_grad():
        close(*(mixture_loss(model, twins.rank, 0) for model in (twins.engine, twins.plain.model)))
    with pytest.raises(RuntimeError, match=r"rank 2's group .*experts, but have not frozen the s"):
        twins.engine.backward(mixture_loss(twins.engine, twins.rank, 0))
    weight.requires_grad_(True)
    twins.train(mixture_loss, 1)


@pytest.mark.slow
@pytest.mark.parametrize("stage", [0, 3])
@on_ranks(4)
def test_experts_that_a_whole_group_freezes_learn_from_the_other_group(stage):
    def loss(model, rank, step):
        model.blocks[0].experts.down_proj.requires_grad_(rank >= 2)
        return mixture_loss(model, rank, step)

    twins = Twins(mixture(1), config(stage, ways=2))
    for step in range(2):
        twins.engine.backward(loss(twins.engine, twins.rank, step))
        for rank in range(4):
            twins.plain.backward(loss(twins.plain.model, rank, step), 1 / 4)
        twins.step()


@pytest.mark.slow
@pytest.mark.parametrize("stage", [1, 3])
@on_ranks(2)
def test_plain_backwards_of_a_retained_graph(stage):
    twins = small(stage, gradient_accumulation_steps=2)
    for micro in range(2):
        loss = mixture_loss(twins.engine, twins.rank, twins.micro_step)
        loss.backward(retain_graph=True)
        loss.backward()
        twins.plain_backward(mixture_loss)
        twins.step() if micro else twins.engine.step()


@pytest.mark.slow
@on_ranks(4)
def test_two_engines_under_one_weighted_loss():
    first, second = small(1, "fp16", blocks=1), small(3, ways=4, blocks=1)
    second.tolerance, weights = first.tolerance, [2, 0, 1, 5]

    def loss(lower, upper, rank):
        return upper(lower(batch(rank, 0, 3 + rank, WIDTH))).square().mean()

    first.engine.backward(loss(first.engine, second.engine, first.rank), weight=weights[first.rank])
    for rank, weight in enumerate(weights):
        first.plain.backward(loss(first.plain.model, second.plain.model, rank), weight / 8)
        second.plain.backward(torch.zeros(()), weight / 8 / first.plain.loss_scale, lambda _: None)
    first.step()
    second.step()


@pytest.mark.slow
@pytest.mark.parametrize("stage", [0, 3])
@on_ranks(2)
def test_only_one_ranks_input_needs_a_gradient(stage):
    model = mixture(2)
    model.blocks[0].requires_grad_(False)

    def loss(model, rank, step):
        return mixture_loss(model, rank, step, detour=[0] * (rank == step % 2))

    Twins(model, config(stage)).train(loss, 3)


@pytest.mark.slow
@pytest.mark.parametrize(("stage", "reentrant"), [(1, True), (3, False)])
@on_ranks(2)
def test_a_penalty_beside_a_checkpoint(stage, reentrant):
    def loss(model, rank, step):
        x = batch(rank, step, 3 + rank, WIDTH).requires_grad_()
        return checkpoint(model, x, use_reentrant=reentrant).square().mean() + rank * penalty(model)

    small(stage).train(loss, 2)


class WithMoE(nn.Module):
    """Each parameter of an expert is whole on one rank of a group, and absent from the other."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layer = MoE(WIDTH, nn.Linear(WIDTH, WIDTH), 4, 2, drop_tokens=False, use_rts=False)

    def forward(self, x):
        return self.layer(x)[0]


@pytest.mark.slow
@pytest.mark.parametrize("stage", [1, 3])
@on_ranks(4)
def test_penalties_and_weights_with_experts_that_are_modules(stage):
    twins = Twins(WithMoE(), config(stage) | {"expert_parallel": {}}).train(penalized, 2)
    for runs_unsplit in (False, True):
        with zero.GatheredParameters(twins.model.parameters(), enabled=runs_unsplit):
            loss = (mixture_loss if twins.rank else spoilt_loss)(twins.engine, twins.rank, 0)
        twins.engine.backward(loss, weight=twins.rank)
        for rank in range(1, 4):
            twins.plain.backward(mixture_loss(twins.plain.model, rank, 0), rank / 6)
        twins.step()
