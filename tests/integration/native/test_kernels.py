"""The kernels' results, on every vector path and CUDA: native where possible, else emulated."""

import math
from unittest import mock

import numpy as np
import pytest
import torch
from native import cuda_emulation, emulation
from native.cases import (
    ADAMW,
    DTYPES,
    RULES,
    assert_same_bits,
    assert_same_buffers,
    buffers_for,
    narrow_buffers,
    randn,
    random_buffers,
    threads,
)
from native.lion import Lion

from zeroimpl.kernels import (
    AdamSettings,
    Buffers,
    LionSettings,
    Segment,
    SgdSettings,
    _native,
    cuda,
    force_vector_path,
    fused_step,
    fused_step_many,
    squared_norm,
    vector_paths,
)

EMULATED = {"neon-qemu": emulation.neon_command, "avx512-simde": emulation.portable_avx512_command}
IN_PROCESS = {"update": _native.update, "squared_norm": _native.squared_norm}

SETTINGS = {
    "adamw": ADAMW,
    "adam-l2": ADAMW._replace(decoupled=False),
    "maximize-l2": ADAMW._replace(decoupled=False, maximize=True),
    "no-momentum": AdamSettings(3e-3, 0.0, 0.5, eps=0.1, weight_decay=0.0, decoupled=False),
    "uncorrected": ADAMW._replace(bias_correction=False),
}
# Around each vector width, the norm's row and the update's strip.
SIZES = [0, 1, 3, 4, 5, 7, 8, 9, 15, 16, 17, 31, 32, 33, 255, 256, 257, 1001]
SIXTEEN_BIT = [torch.bfloat16, torch.float16]


@pytest.fixture(scope="module", autouse=True, params=[*vector_paths(), *EMULATED, "cuda-emulated"])
def path(request):
    name = request.param
    if name == "cuda-emulated":
        context = cuda_emulation.emulated_gpu()
    elif name in EMULATED:
        context = emulation.emulated(EMULATED[name]())
    else:
        context = force_vector_path(name)
    with context:
        yield name


def on_scalar_path(function, *args):
    with (
        mock.patch.multiple(_native, **IN_PROCESS),
        mock.patch.object(cuda, "can_run_on", return_value=False),
        force_vector_path("scalar"),
    ):
        return function(*args)


def step_whole(buffers, settings=ADAMW, step=3, grad_scale=0.3):
    fused_step(*buffers, [Segment(0, len(buffers.master), 0, step)], [settings], grad_scale)
    return buffers


def reference(buffers, s, step, grad_scale):
    """Algorithm 1 of Kingma and Ba, with both kinds of weight decay, in float64."""
    p, g, m, v = (tensor.double().numpy() for tensor in buffers[:4])
    g = g * grad_scale * (-1 if s.maximize else 1)
    if not s.decoupled:
        g = g + s.weight_decay * p
    m = s.beta1 * m + (1 - s.beta1) * g
    v = s.beta2 * v + (1 - s.beta2) * g**2
    m_hat = m / (1 - s.beta1**step) if s.bias_correction else m
    v_hat = v / (1 - s.beta2**step) if s.bias_correction else v
    change = m_hat / (np.sqrt(v_hat) + s.eps) + (s.weight_decay * p if s.decoupled else 0)
    return p - s.lr * change, m, v


def assert_matches_reference(buffers, settings, step):
    expected = reference(buffers, settings, step, 0.3)
    step_whole(buffers, settings, step)
    actual = (buffers.master, buffers.exp_avg, buffers.exp_avg_sq)
    for got, want in zip(actual, expected, strict=True):
        np.testing.assert_allclose(got.numpy(), want, rtol=5e-7, atol=5e-8)
    if buffers.weight is not None:
        assert_same_bits(buffers.weight, buffers.master.to(buffers.weight.dtype))


def assert_same_norm(path, norm, on_scalar):
    """CUDA adds in an order of its own."""
    tolerance = 1e-13 if path == "cuda-emulated" else 0
    assert norm.item() == pytest.approx(on_scalar.item(), rel=tolerance, abs=0)


def every_value(dtype):
    return torch.arange(-(2**15), 2**15).short().view(dtype)


@pytest.mark.parametrize("step", [1, 7, 100_000])
@pytest.mark.parametrize("name", SETTINGS)
def test_settings_match_float64(name, step):
    assert_matches_reference(random_buffers(1001), SETTINGS[name], step)


@pytest.mark.parametrize("weight_dtype", [None, *DTYPES], ids=str)
@pytest.mark.parametrize("grad_dtype", DTYPES, ids=str)
def test_dtypes_and_sizes_match_float64(grad_dtype, weight_dtype):
    for size in SIZES:
        assert_matches_reference(random_buffers(size, grad_dtype, weight_dtype), ADAMW, 2)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("name", [name for name, s in SETTINGS.items() if s.bias_correction])
def test_a_run_matches_torch_optim(name, dtype):
    s, size = SETTINGS[name], 333
    param = randn(size, 0)
    optimizer = (torch.optim.AdamW if s.decoupled else torch.optim.Adam)(
        [param], s.lr, (s.beta1, s.beta2), s.eps, s.weight_decay, maximize=s.maximize
    )
    master, exp_avg, exp_avg_sq = param.clone(), torch.zeros(size), torch.zeros(size)
    for step in range(1, 21):
        grad = randn(size, step, dtype)
        param.grad = grad.float() * 0.3
        optimizer.step()
        step_whole(Buffers(master, grad, exp_avg, exp_avg_sq), s, step)
    state = optimizer.state[param]
    torch.testing.assert_close(master, param, rtol=1e-6, atol=2e-7)
    torch.testing.assert_close(exp_avg, state["exp_avg"], rtol=2e-6, atol=1e-7)
    torch.testing.assert_close(exp_avg_sq, state["exp_avg_sq"], rtol=2e-6, atol=0)


def test_segments_use_their_own_group_and_step_and_touch_nothing_else():
    groups = [ADAMW, SETTINGS["no-momentum"]]
    segments = [Segment(301, 290, 1, 9), Segment(3, 17, 0, 1), Segment(20, 1, 0, 5)]
    segments += [Segment(10, 0, 1, 1), Segment(599, 1, 1, 1)]
    buffers, expected = random_buffers(600), random_buffers(600)
    fused_step(*buffers, segments, groups, 0.3)

    for offset, length, group, step, _ in segments:
        part = Buffers(*(tensor[offset : offset + length].clone() for tensor in expected))
        assert_matches_reference(part, groups[group], step)
        for name in ("master", "exp_avg", "exp_avg_sq", "weight"):
            getattr(expected, name)[offset : offset + length] = getattr(part, name)
    assert_same_buffers(buffers, expected)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("name", ["adamw", "adam-l2"])
def test_bits_depend_on_neither_the_path_nor_the_cuts(name, dtype):
    def awkward():
        buffers = random_buffers(sum(SIZES), dtype, dtype)
        specials = torch.tensor([0.0, -0.0, 1e-40, 1e-22, 6e-8, 1e30, math.inf, math.nan])
        buffers.grad[100:108] = buffers.master[200:208] = buffers.exp_avg[300:308] = specials
        buffers.exp_avg_sq[100:104] = 0
        return buffers

    cut = awkward()
    segments = [Segment(sum(SIZES[:i]), size, 0, 3) for i, size in enumerate(SIZES)]
    fused_step(*cut, segments, [SETTINGS[name]], 0.3)
    assert_same_buffers(cut, on_scalar_path(step_whole, awkward(), SETTINGS[name]))


@pytest.mark.parametrize("name", [name for name in RULES if name != "adam"])
def test_a_run_of_another_rule_matches_its_optimizer_in_float64(name):
    settings, size = RULES[name], 83
    param, options = randn(size, 0).double(), settings._asdict()
    if name == "lion":
        optimizer = Lion([param], settings.lr, settings[1:3], settings.weight_decay)
    else:
        kind = torch.optim.Adagrad if name == "adagrad" else torch.optim.SGD
        optimizer = kind([param], **options)
    buffers = buffers_for(settings, size, torch.float32)
    state = [tensor.zero_() for tensor in buffers.state if tensor is not None]
    for step in range(1, 7):
        param.grad = buffers.grad.copy_(randn(size, step)).double() * 0.3
        optimizer.step()
        step_whole(buffers, settings, step)
    expected = [param, *(value for key, value in optimizer.state[param].items() if key != "step")]
    actual = [buffers.master, *state]
    torch.testing.assert_close(actual, expected, rtol=1e-6, atol=3e-7, check_dtype=False)
    assert_same_bits(buffers.weight, buffers.master.bfloat16())


def test_lion_stays_at_a_zero_and_passes_on_a_nan():
    grad = torch.tensor([0.0, -0.0, 1e-40, -math.inf, math.nan])
    buffers = step_whole(Buffers(torch.ones(5), grad, torch.zeros(5), None), LionSettings(1, 0, 0))
    assert_same_bits(buffers.master, torch.tensor([1, 1, 0, 2, math.nan]))


@pytest.mark.parametrize("state_dtype", [torch.float32, torch.bfloat16], ids=str)
def test_each_rule_gives_the_same_bits_on_any_path_and_touches_only_its_state(state_dtype):
    def awkward(buffers):
        buffers.grad[100:105] = torch.tensor([0.0, 1e-40, 1e30, math.inf, math.nan])
        return buffers

    starts = [sum(SIZES[:i]) for i in range(len(SIZES))]
    segments = [Segment(at, n, 0, 3, 2**32 + at) for at, n in zip(starts, SIZES, strict=True)]
    for settings in RULES.values():
        cut, before = (awkward(buffers_for(ADAMW, sum(SIZES), state_dtype)) for _ in range(2))
        fused_step(*cut, segments, [settings], 0.3)
        whole = awkward(buffers_for(settings, sum(SIZES), state_dtype))
        on_scalar_path(step_whole, whole, settings)
        expected = (old if new is None else new for new, old in zip(whole, before, strict=True))
        assert_same_buffers(cut, Buffers(*expected))


@pytest.mark.parametrize("name", RULES)
def test_bf16_state_is_a_neighbour_of_the_fp32_result(name):
    narrow = buffers_for(RULES[name], 301, torch.bfloat16)
    wide = Buffers(*(None if t is None else t.to(torch.float32, copy=True) for t in narrow))
    for buffers in (narrow, wide):
        step_whole(buffers, RULES[name])
    assert_same_bits(narrow.master, wide.master)
    for rounded, exact in zip(narrow.state, wide.state, strict=True):
        if exact is not None:
            up = rounded.view(torch.int16) - (exact.view(torch.int32) >> 16)
            assert set(up.tolist()) == {0, 1}


def test_bf16_state_decays_by_less_than_its_spacing():
    size, steps = 1001, 40
    buffers = Buffers(*torch.zeros(2, size), *torch.full((2, size), 1.5, dtype=torch.bfloat16))
    for step in range(1, steps + 1):
        step_whole(buffers, ADAMW._replace(beta1=0.999), step)
    state = torch.stack(buffers.state).double()
    assert state.mean(1).tolist() == pytest.approx([1.5 * 0.999**steps] * 2, abs=2e-3)
    # Noise that repeated from step to step would spread the elements several times as far.
    assert state.std(1).max() < 0.02 and state.corrcoef()[0, 1].abs() < 0.12


def test_bf16_state_keeps_exact_values_infinities_and_nans():
    full_nans = torch.tensor([0x7FFFFFFF, -1] * 8, dtype=torch.int32).view(torch.float32)
    grad = torch.cat([every_value(torch.bfloat16)[::16].float(), full_nans])
    buffers = Buffers(torch.zeros_like(grad), grad, torch.full_like(grad, -0.0).bfloat16(), None)
    step_whole(buffers, SgdSettings(0.0, momentum=1.0), grad_scale=1.0)
    assert_same_bits(buffers.exp_avg.float(), grad)


@pytest.mark.parametrize("state_dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("dtype", SIXTEEN_BIT, ids=str)
def test_a_16_bit_master_is_a_neighbour_of_the_fp32_result_on_any_path(dtype, state_dtype):
    segments = [Segment(0, 3, 0, 3), Segment(3, 290, 0, 3, 3), Segment(293, 308, 0, 3, 293)]
    for settings in RULES.values():
        cut, whole, wide = (narrow_buffers(settings, 601, dtype, state_dtype) for _ in range(3))
        fused_step(*cut, segments, [settings], 0.3, keep_edits=True)
        assert_same_buffers(cut, on_scalar_path(step_whole, whole, settings))
        wide = on_scalar_path(step_whole, wide._replace(master=wide.master.float()), settings)
        assert_same_buffers(cut._replace(master=wide.master), wide)
        nearest = wide.master.to(dtype)
        toward = torch.where(wide.master > nearest, math.inf, -math.inf).to(dtype)
        is_other = cut.master == nearest.nextafter(toward)
        assert (is_other | (cut.master == nearest)).all() and 0.15 < is_other.float().mean() < 0.35


@pytest.mark.parametrize(
    ("dtype", "start", "spacing"),
    [(torch.bfloat16, 1.5, 2**-7), (torch.float16, -1.5, 2**-10), (torch.float16, 0.0, 2**-24)],
    ids=str,
)
def test_updates_far_below_a_16_bit_masters_spacing_add_up(dtype, start, spacing):
    size, steps, share = 2048, 25, 1 / 50
    signs = torch.tensor([1.0, -1.0]).repeat(size // 2)
    buffers = Buffers(torch.full((size,), start, dtype=dtype), signs, None, None)
    for step in range(1, steps + 1):
        step_whole(buffers, SgdSettings(share * spacing), step, grad_scale=-1.0)
    # In spacings, each element's move is a binomial. Rounding to nearest would give 0.
    moves = (buffers.master.double() - start) * signs / spacing
    variance = steps * share * (1 - share)
    assert moves.mean().item() == pytest.approx(steps * share, abs=4 * (variance / size) ** 0.5)
    assert moves.var().item() == pytest.approx(variance, rel=0.2)


@pytest.mark.parametrize("dtype", SIXTEEN_BIT, ids=str)
def test_a_16_bit_master_keeps_exact_values_infinities_and_nans(dtype):
    full_nans = torch.tensor([0x7FFFFFFF, -1] * 8, dtype=torch.int32).view(torch.float32)
    values = torch.cat([every_value(dtype)[1::7].float(), torch.tensor([math.inf]), full_nans])
    buffers = Buffers(torch.zeros_like(values, dtype=dtype), values, None, None)
    step_whole(buffers, SgdSettings(1.0), grad_scale=-1.0)
    assert_same_bits(buffers.master, values.to(dtype))


def test_threads_do_not_change_the_update():
    size = 3 * 2**18 + 11
    with threads(1):
        expected = random_buffers(size)
        on_scalar_path(assert_matches_reference, expected, ADAMW, 3)
    with threads(3):
        assert_same_buffers(step_whole(random_buffers(size)), expected)


@pytest.mark.parametrize("dtype", SIXTEEN_BIT, ids=str)
def test_weights_round_as_torch_does(dtype):
    exact = every_value(dtype).double()
    ties = ((exact[:-1] + exact[1:]) / 2).float()
    largest = torch.finfo(dtype).max
    overflow_tie = torch.tensor([largest + (2 ** math.ceil(math.log2(largest)) - largest) / 2])
    ties = torch.cat([ties, overflow_tie, -overflow_tie]).view(torch.int32)
    nans_and_extremes = torch.tensor([0x7FFFFFFF, -1, 0x7F800001, 0x7F7FFFFF, 1], dtype=torch.int32)
    near = torch.cat([ties - 1, ties, ties + 1, nans_and_extremes]).view(torch.float32)
    values = torch.cat([exact.float(), near])

    master, weight = values.clone(), torch.zeros_like(values, dtype=dtype)
    step_whole(Buffers(master, *torch.zeros(3, len(values)), weight), ADAMW._replace(lr=0.0))
    assert_same_bits(master, values)
    assert_same_bits(weight, values.to(dtype))


@pytest.mark.parametrize("dtype", SIXTEEN_BIT, ids=str)
def test_every_gradient_value_is_read_exactly(dtype):
    grad = every_value(dtype)
    master, exp_avg_sq = torch.zeros(2, len(grad))
    exp_avg = torch.full_like(master, -0.0)
    copy_into_exp_avg = ADAMW._replace(beta1=0.0)
    step_whole(Buffers(master, grad, exp_avg, exp_avg_sq), copy_into_exp_avg, grad_scale=1.0)
    assert_same_bits(exp_avg, grad.float())


@pytest.mark.parametrize("dtype", SIXTEEN_BIT, ids=str)
def test_an_edited_weight_replaces_just_its_own_master(dtype):
    buffers, expected = random_buffers(301, dtype, dtype), random_buffers(301, dtype, dtype)
    buffers.weight.copy_(buffers.master)
    buffers.weight[::3] = expected.master[::3] = 7.0
    fused_step_many([(buffers, ADAMW, 3)], keep_edits=True)
    assert_same_buffers(buffers, step_whole(expected, grad_scale=1.0))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_norm_matches_float64_and_the_scalar_path(dtype, path):
    for size in SIZES:
        tensor = (randn(size + 5, size) * randn(size + 5, 0).exp()).to(dtype)[3:-2]
        result = squared_norm(tensor)
        assert (result.dtype, result.shape) == (torch.float64, ())
        assert result.item() == pytest.approx(np.sum(tensor.double().numpy() ** 2), rel=1e-14)
        assert_same_norm(path, result, on_scalar_path(squared_norm, tensor))


def test_threads_do_not_change_the_norm(path):
    tensor = randn(3 * 2**20 + 5, 0)
    with threads(1):
        expected = on_scalar_path(squared_norm, tensor)
    assert expected.item() == pytest.approx(np.sum(tensor.double().numpy() ** 2), rel=1e-13)
    with threads(3):
        assert_same_norm(path, squared_norm(tensor), expected)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_norm_is_finite_exactly_when_the_elements_are(dtype):
    largest, smallest = torch.finfo(dtype).max, torch.finfo(dtype).tiny / 4
    for value in (largest, smallest):
        norm = squared_norm(torch.full((37,), value, dtype=dtype)).item()
        assert norm == pytest.approx(37 * value**2, rel=1e-14, abs=0)
    for position in range(37):
        for bad in (math.inf, -math.inf, math.nan):
            tensor = torch.ones(37, dtype=dtype)
            tensor[position] = bad
            assert not squared_norm(tensor).isfinite()
