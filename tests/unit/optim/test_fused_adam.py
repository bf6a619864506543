"""FusedAdam as a standalone optimizer, beside torch.optim."""

import copy
import io

import pytest
import torch
from torch import nn

from zeroimpl.kernels import AdamSettings
from zeroimpl.optim.optimizers.fused import FusedAdam, adam_settings

SIXTEEN_BIT = [torch.bfloat16, torch.float16]


def make_params(dtype=torch.float32):
    torch.manual_seed(0)
    return [nn.Parameter(torch.randn(shape, dtype=dtype)) for shape in [(7, 5), (33,), (), (0, 3)]]


def clones(params, dtype=None):
    return [nn.Parameter(param.detach().clone().to(dtype)) for param in params]


def train(optimizer, steps, seed=0):
    """Step on contiguous gradients that every dtype holds exactly."""
    generator = torch.Generator().manual_seed(seed)
    for _ in range(steps):
        for group in optimizer.param_groups:
            for param in group["params"]:
                grad = torch.randint(-64, 64, param.shape, generator=generator) / 32
                param.grad = (grad * (1 - 2j) if param.is_complex() else grad).to(param.dtype)
        optimizer.step()


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=2e-6, atol=2e-7)


def saved_and_loaded(state_dict):
    file = io.BytesIO()
    torch.save(state_dict, file)
    file.seek(0)
    return torch.load(file)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.complex64], ids=str)
@pytest.mark.parametrize("maximize", [False, True])
@pytest.mark.parametrize("adam_w_mode", [False, True])
def test_groups_and_a_scheduler_match_torch(adam_w_mode, maximize, dtype):
    def run(optimizer_class, **options):
        params = make_params(dtype)
        groups = [{"params": params[:1]}, {"params": params[1:], "lr": 0.1, "betas": (0.8, 0.9)}]
        optimizer = optimizer_class(groups, 1e-2, weight_decay=0.1, maximize=maximize, **options)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.7)
        for seed in range(5):
            train(optimizer, 1, seed)
            scheduler.step()
        return params

    expected = run(torch.optim.AdamW if adam_w_mode else torch.optim.Adam)
    assert_close(run(FusedAdam, adam_w_mode=adam_w_mode), expected)


def test_without_bias_correction_the_first_step_uses_the_raw_moments():
    param = nn.Parameter(torch.zeros(3))
    param.grad = torch.ones(3)
    FusedAdam([param], lr=1.0, betas=(0.5, 0.99), bias_correction=False).step()
    assert_close(param, torch.full((3,), -0.5 / 0.01**0.5))


def test_a_parameter_without_a_gradient_has_no_state_and_keeps_its_own_count():
    def run(optimizer_class):
        params = make_params()
        optimizer = optimizer_class(params, 0.1, weight_decay=0.1)
        params[0].grad = torch.ones_like(params[0])
        optimizer.step()
        assert len(optimizer.state) == 1
        train(optimizer, 2)
        return params

    assert_close(run(FusedAdam), run(torch.optim.AdamW))


@pytest.mark.parametrize("dtype", SIXTEEN_BIT, ids=str)
def test_sixteen_bit_parameters_follow_an_fp32_run(dtype):
    params = make_params(dtype)
    wide = clones(params, torch.float32)
    optimizer = FusedAdam(params, 1e-4)  # Too small a step for 16 bits to hold.
    train(optimizer, 30)
    train(torch.optim.Adam(wide, 1e-4), 30)
    masters = [optimizer.state[param]["master"] for param in params]
    assert_close(masters, wide)
    torch.testing.assert_close(params, [master.to(dtype) for master in masters], rtol=0, atol=0)


@pytest.mark.parametrize("dtype", SIXTEEN_BIT, ids=str)
def test_an_edit_survives_and_other_masters_keep_their_precision(dtype):
    edited, untouched = make_params(dtype), make_params(dtype)
    optimizers = [FusedAdam(edited), FusedAdam(untouched)]
    for optimizer in optimizers:
        train(optimizer, 3)
    edited[1].data[:10] = 5.0  # Moves no version counter.
    for optimizer in optimizers:
        train(optimizer, 1)
    master, other = optimizers[0].state[edited[1]], optimizers[1].state[untouched[1]]
    assert (edited[1][:10] - 5).abs().max() < 0.01
    assert torch.equal(master["master"][10:], other["master"][10:])


@pytest.mark.parametrize("dtype", [torch.float32, *SIXTEEN_BIT], ids=str)
def test_a_resumed_run_has_the_same_bits(dtype):
    params = make_params(dtype)
    optimizer = FusedAdam(params, 1e-2, weight_decay=0.1, adam_w_mode=False)
    train(optimizer, 3)
    resumed_params = clones(params)
    resumed = FusedAdam(resumed_params)
    resumed.load_state_dict(saved_and_loaded(optimizer.state_dict()))
    copied = copy.deepcopy(optimizer)
    for each in (optimizer, resumed, copied):
        train(each, 3, seed=1)
    expected = optimizer.state_dict()["state"]
    for each in (resumed, copied):
        torch.testing.assert_close(each.state_dict()["state"], expected, rtol=0, atol=0)
    torch.testing.assert_close(resumed_params, params, rtol=0, atol=0)


def test_load_hooks_see_and_set_full_precision_state():
    params = make_params(torch.bfloat16)
    optimizer = FusedAdam(params)
    train(optimizer, 1)

    def replace_exp_avg(_, state_dict):
        state_dict["state"][2]["exp_avg"] = torch.tensor(1.0001)

    seen = []
    optimizer.register_load_state_dict_pre_hook(replace_exp_avg)
    optimizer.register_load_state_dict_post_hook(
        lambda _: seen.append(optimizer.state[params[2]]["exp_avg"])
    )
    optimizer.load_state_dict(saved_and_loaded(optimizer.state_dict()))
    assert_close(seen, [torch.tensor(1.0001)])


@pytest.mark.parametrize(
    ("first", "second"),
    [(torch.optim.Adam, FusedAdam), (torch.optim.AdamW, FusedAdam), (FusedAdam, torch.optim.AdamW)],
)
def test_state_moves_to_and_from_torch(first, second):
    params = make_params()
    optimizer = first(params, 1e-2, weight_decay=0.1)
    train(optimizer, 3)
    moved_params = clones(params)
    moved = second(moved_params)
    moved.load_state_dict(saved_and_loaded(optimizer.state_dict()))
    train(optimizer, 3, seed=1)
    train(moved, 3, seed=1)
    assert_close(moved_params, params)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    "lay_out",
    [
        lambda tensor: tensor.contiguous(memory_format=torch.channels_last),
        lambda tensor: tensor.transpose(0, 3),
        lambda tensor: tensor[:, ::2, 1:],
    ],
    ids=["channels-last", "transposed", "sliced"],
)
def test_layout_does_not_change_the_result(lay_out, dtype):
    param = nn.Parameter(lay_out(torch.randn(2, 3, 4, 5, dtype=dtype)))
    plain, strides = nn.Parameter(param.detach().contiguous()), param.stride()
    train(FusedAdam([param], 0.1), 3)
    train(FusedAdam([plain], 0.1), 3)
    assert torch.equal(param, plain)
    assert param.stride() == strides


def test_a_tensor_lr_is_read_at_every_step():
    params, expected = make_params(), make_params()
    lr = torch.tensor(0.5)
    optimizer = FusedAdam(params, lr)
    lr.fill_(0.125)
    train(optimizer, 2)
    train(torch.optim.Adam(expected, 0.125), 2)
    assert_close(params, expected)


def test_a_closure_runs_first_and_with_gradients_on():
    param = nn.Parameter(torch.ones(3))

    def closure():
        loss = param.sum()
        loss.backward()
        return loss

    with torch.no_grad():
        assert FusedAdam([param], 0.25).step(closure) == 3
    assert_close(param, torch.full((3,), 0.75))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.complex64], ids=str)
def test_autograd_notices_a_step_between_forward_and_backward(dtype):
    params = make_params(dtype)
    loss = (params[0] * params[0]).abs().sum()
    train(FusedAdam(params), 1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_sparse_gradient_is_refused_before_any_update():
    dense, embedding = nn.Parameter(torch.ones(2)), nn.Embedding(4, 2, sparse=True)
    (embedding(torch.tensor([1])) + dense).sum().backward()
    optimizer = FusedAdam([dense, embedding.weight])
    with pytest.raises(RuntimeError, match="sparse gradients"):
        optimizer.step()
    assert torch.equal(dense, torch.ones(2))
    assert optimizer.state[dense].get("step", 0) == 0


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("lr", -1.0),
        ("lr", float("nan")),
        ("lr", torch.ones(2)),
        ("betas", (1.0, 0.9)),
        ("betas", (0.9, -0.1)),
        ("betas", (0.9,)),
        ("eps", -1e-8),
        ("weight_decay", -0.1),
    ],
)
def test_a_bad_setting_is_refused_as_an_argument_and_in_a_group(name, value):
    with pytest.raises(ValueError, match=name):
        FusedAdam(make_params(), **{name: value})
    with pytest.raises(ValueError, match=name):
        FusedAdam([{"params": make_params(), name: value}])


@pytest.mark.filterwarnings("ignore:optimizer contains a parameter group with duplicate")
def test_a_parameter_listed_twice_is_refused():
    with pytest.raises(ValueError, match="twice"):
        FusedAdam(make_params() * 2)


def test_settings_are_read_from_each_kind_of_group():
    def settings(optimizer_class, **options):
        optimizer = optimizer_class(make_params(), 0.5, (0.25, 0.75), 1e-3, 0.1, **options)
        return adam_settings(optimizer.param_groups[0])

    adamw = AdamSettings(0.5, 0.25, 0.75, 1e-3, 0.1, decoupled=True)
    adam = adamw._replace(decoupled=False)
    assert settings(FusedAdam) == settings(torch.optim.AdamW) == adamw
    assert settings(torch.optim.Adam, decoupled_weight_decay=True) == adamw
    assert settings(FusedAdam, adam_w_mode=False) == settings(torch.optim.Adam) == adam
    assert settings(torch.optim.Adam, maximize=True) == adam._replace(maximize=True)
    with pytest.raises(ValueError, match="amsgrad"):
        settings(torch.optim.Adam, amsgrad=True)
