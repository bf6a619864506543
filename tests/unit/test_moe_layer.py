"""DeepSpeed's `MoE` layer in one plain process."""

import copy
import json
import weakref

import pytest
import torch
from from_deepspeed import moe_layer
from torch import nn
from torch.utils.checkpoint import checkpoint

from zeroimpl.moe import MoE, TopKGate, gating, utils
from zeroimpl.moe.layer import Experts, MOELayer


def layer(**options):
    torch.manual_seed(0)
    return MoE(3, nn.Linear(3, 3), **{"num_experts": 4, **options})


@pytest.mark.parametrize("case", moe_layer.CASES)
def test_a_seed_gives_deepspeeds_results(case):
    theirs, ours = json.loads(moe_layer.RECORD.read_text())[case], moe_layer.observe(MoE, case)
    assert ours.pop("names") == theirs.pop("names")
    for key, values in theirs.items():
        assert ours[key] == pytest.approx(values, rel=1e-4, abs=1e-5), key


def test_without_random_selection_a_full_expert_takes_the_earliest():
    logits = torch.tensor([[2.0, 0], [0, 1], [1, 0], [9, 0], [3, 0]])
    routing = gating.top1gating(logits, 0.5, 2, use_rts=False, sparse_routes=True)
    assert routing.experts.tolist() == [[0, 1, 0, -1, -1]]
    assert routing.exp_counts.tolist() == [4, 1]
    logits = torch.tensor([[1.0, 0, -9], [2, 0, -9], [3, 0, -9]])
    for policy, kept in (("position", [0, -1, -1]), ("probs", [-1, -1, 0])):
        routing = gating.topkgating(logits, 1, 1.0, 0, drop_policy=policy, sparse_routes=True)
        assert routing.experts.tolist() == [kept]


def test_the_capacity_is_rounded_as_in_fp32():
    assert gating.top1gating(torch.zeros(100, 2), 1.1, 0, sparse_routes=True).capacity == 55


@pytest.mark.parametrize("k", [1, 2, 3])
def test_unused_tokens_take_no_room_and_no_tokens_give_gradients_of_zero(k):
    mixture, used = layer(k=k, drop_tokens=False), torch.tensor([[1, 0, 1], [0, 0, 1]])
    output, _, counts = mixture(torch.randn(2, 3, 3), used)
    assert counts.sum() == 3 * k and torch.equal(output.abs().sum(-1) > 0, used.bool())
    output, l_aux, counts = mixture(torch.randn(2, 0, 3))
    (output.sum() + l_aux).backward()
    assert output.shape == (2, 0, 3) and l_aux == 0 and not counts.any()
    assert not any(param.grad.any() for param in mixture.parameters())


def test_the_gate_computes_in_fp32():
    mixture, x = layer(use_rts=False).bfloat16(), torch.randn(9, 3).bfloat16()
    wide = copy.deepcopy(mixture).float()
    output, l_aux, _ = mixture(x)
    assert output.dtype == torch.bfloat16 and torch.equal(l_aux, wide(x.float())[1])
    with torch.autocast("cpu"):
        assert torch.equal(l_aux, wide(x.float())[1])


def test_l_aux_stays_on_the_layer_but_keeps_no_recompute_alive():
    mixture, seen = layer(), []

    def block(x):
        seen.append(weakref.ref((hidden := x.sin()).untyped_storage()))
        return mixture(hidden)[0].sin()

    output = checkpoint(block, torch.randn(5, 3, requires_grad=True), use_reentrant=False)
    assert mixture.deepspeed_moe.l_aux.requires_grad
    copy.deepcopy(mixture)
    output.sum().backward()
    assert len(seen) == 2 and seen[1]() is None


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_the_copies_of_an_expert_share_no_edit(dtype):
    expert = nn.Linear(3, 3)
    start, outside = expert.weight.detach().to(dtype, copy=True), expert.weight.detach().numpy()
    copies = Experts(expert, 5).to(dtype).deepspeed_experts
    outside += 9
    copies[0].weight.data.add_(1)
    copies[1].weight.detach().numpy()[:] += 2
    copies[2].weight.sum().backward()
    torch.optim.SGD(copies.parameters(), 1).step()
    for twin, change in zip(copies, (1, 2, -1, 0, 0), strict=True):
        assert torch.equal(twin.weight, start + change)
    assert torch.equal(expert.weight, torch.from_numpy(outside))


def test_experts_alone_take_deepspeeds_layout():
    expert, x = nn.Linear(3, 3), torch.randn(1, 2, 5, 3)
    torch.testing.assert_close(Experts(expert, 2)(x), expert(x))


def test_the_helpers_give_experts_groups_of_their_own():
    model = nn.Sequential(layer(ep_size=2, use_residual=True), layer(num_experts=2))
    assert utils.has_moe_layers(model) == (True, 4)
    assert utils.has_moe_layers(nn.ReLU()) == (False, 0)
    given = {"params": model.parameters(), "name": "all", "lr": 0.5}
    groups = utils.split_params_into_different_moe_groups_for_optimizer(given, 36)
    found = [(g["name"], utils.is_moe_param_group(g), g["lr"], len(g["params"])) for g in groups]
    names = "all", "ep_size_2", "ep_size_2", "ep_size_1"
    assert found == [
        (n, n != "all", 0.5, size) for n, size in zip(names, (6, 6, 2, 4), strict=True)
    ]
    assert utils.configure_moe_param_groups(groups) == groups
    assert [len(g["params"]) for g in utils.configure_moe_param_groups(model.parameters())] == [
        6,
        8,
        4,
    ]
    model[1](torch.randn(5, 3))[0].sum().backward()
    grads = utils.split_params_grads_into_shared_and_expert_params(model.parameters())
    assert list(map(len, grads)) == [1, 4]


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda: layer(ep_size=3), r"does not divide 4 experts. Use one of \[1, 2, 4\]"),
        (lambda: layer(num_experts=[4]), "must be a positive integer"),
        (lambda: layer(k=5), "can choose 1 to 4"),
        (lambda: layer(use_tutel=True), "Leave use_tutel out"),
        (lambda: layer(noisy_gate_policy="jitter"), "must be None"),
        (lambda: layer(noisy_gate_policy="RSample", k=2), "is for k=1"),
        (lambda: layer(capacity_factor=-1), "pass drop_tokens=False"),
        (lambda: layer()(torch.ones(4, 3), torch.ones(3)), "one flag for each token"),
        (lambda: layer()(torch.ones(4, 6).view(4, 2, 3)[..., :2]), "last dimension"),
        (lambda: MoE(3, nn.Linear(3, 2), 2)(torch.ones(4, 3)), r"must keep the shape"),
        (lambda: layer().set_deepspeed_parallelism(True), "give the engine a DeviceMesh"),
        (lambda: TopKGate(3, 4, ep_group=object()), "takes no ep_group"),
        (lambda: MOELayer(TopKGate(3, 4), Experts(nn.ReLU(), 2), "", 2, 2), r"Experts\(expert, 4"),
    ],
)
def test_bad_arguments_are_explained(use, message):
    with pytest.raises(ValueError, match=message):
        use()
