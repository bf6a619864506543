"""What surrounds the native kernels: argument checks, the torch fallback, threads and forks."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
from native.cases import (
    ADAMW,
    RULES,
    assert_same_bits,
    assert_same_buffers,
    buffers_for,
    narrow_buffers,
    randn,
    random_buffers,
    threads,
)

from zeroimpl.kernels import (
    AdagradSettings,
    Buffers,
    LionSettings,
    Segment,
    SgdSettings,
    _native,
    fallback,
    force_vector_path,
    fused_step,
    fused_step_many,
    squared_norm,
    vector_path,
    vector_paths,
)
from zeroimpl.kernels.coefficients import Rule
from zeroimpl.kernels.ops import _counter, copy_past_cache

WHOLE = [Segment(0, 8, 0, 1)]


def released(size):
    tensor = torch.zeros(size)
    tensor.untyped_storage().resize_(0)
    return tensor


class Subclass(torch.Tensor):
    """Takes the fallback in any dtype."""


@pytest.mark.parametrize(
    ("name", "make", "error", "message"),
    [
        ("master", lambda: torch.zeros(2, 4), ValueError, "1-D"),
        ("master", lambda: torch.zeros(8).int(), TypeError, "single or double"),
        ("master", lambda: torch.zeros(8).bfloat16(), TypeError, "its own weight"),
        ("exp_avg", lambda: torch.zeros(8).half(), TypeError, "both be torch.float32"),
        ("exp_avg", lambda: torch.zeros(8).bfloat16(), TypeError, "or both bfloat16"),
        ("exp_avg", lambda: None, ValueError, "ADAM needs exp_avg"),
        ("exp_avg_sq", lambda: torch.zeros(7), ValueError, "exp_avg_sq has shape"),
        ("weight", lambda: torch.zeros(9).half(), ValueError, "weight has shape"),
        ("weight", lambda: released(8), ValueError, "weight has been released"),
        ("grad", lambda: torch.zeros(16)[::2], ValueError, "grad must be dense and contiguous"),
        ("grad", lambda: torch.zeros(8).to_sparse(), ValueError, "grad must be dense"),
        ("grad", lambda: torch.zeros(8).int(), TypeError, "floating-point"),
        ("grad", lambda: torch.zeros(8).cfloat(), TypeError, "does not go with"),
        ("grad", lambda: torch.zeros(8, device="meta"), ValueError, "grad is on meta"),
    ],
)
def test_a_bad_tensor_is_refused(name, make, error, message):
    with pytest.raises(error, match=message):
        fused_step(*random_buffers(8)._replace(**{name: make()}), WHOLE, [ADAMW])


@pytest.mark.parametrize(
    ("segment", "message"),
    [
        (Segment(4, 5, 0, 1), "within 8"),
        (Segment(-1, 1, 0, 1), "within 8"),
        (Segment(4, -1, 0, 1), "within 8"),
        (Segment(3, 2, 0, 1), "overlaps"),
        (Segment(4, 4, 2, 1), "none of the 2 groups"),
        (Segment(4, 4, -1, 1), "none of the 2 groups"),
        (Segment(4, 4, 0, 0), "counted from 1"),
        (Segment(4, 4, 1, 1), "betas"),
    ],
)
def test_a_bad_segment_is_refused_before_any_update(segment, message):
    buffers = random_buffers(8)
    with pytest.raises(ValueError, match=message):
        fused_step(*buffers, [Segment(0, 4, 0, 1), segment], [ADAMW, ADAMW._replace(beta1=1.0)])
    assert_same_buffers(buffers, random_buffers(8))


def test_the_norm_refuses_what_is_not_a_run_of_floats():
    with pytest.raises(ValueError, match="contiguous"):
        squared_norm(torch.zeros(4, 4)[:, 0])
    with pytest.raises(ValueError, match="released"):
        squared_norm(released(8))
    with pytest.raises(TypeError, match="floating-point"):
        squared_norm(torch.arange(4))


def test_native_code_raises_on_bad_arguments():
    with pytest.raises(ValueError, match="no vector path"):
        _native.update("mmx", [], 1)
    for addresses, state_dtype, rule, message in [
        ((0, 0, 0, 0), 0, Rule.SGD, "null address"),
        ((0, 8, 8, 8), 0, Rule.SGD, "null address"),
        ((8, 8, 0, 8), 0, Rule.LION, "null address"),
        ((8, 8, 8, 0), 0, Rule.ADAGRAD, "null address"),
        ((8, 8, 8, 8), 0, len(Rule), "rule code"),
        ((8, 8, 8, 8), 2, Rule.ADAM, "float32 or bfloat16"),
    ]:
        row = (*addresses, 0, 4, 0, 0, state_dtype, rule, False, 0, [0.0] * 10)
        with pytest.raises(ValueError, match=message):
            _native.update("scalar", [row], 1)
    with pytest.raises(ValueError, match="null address"):
        _native.squared_norm("scalar", 0, 0, 4, 1)
    with pytest.raises(ValueError, match="dtype code"):
        _native.squared_norm("scalar", 0, 3, 0, 1)


def test_the_forced_path_and_the_thread_count_reach_native_code():
    with (
        mock.patch.object(_native, "update") as adam,
        mock.patch.object(_native, "squared_norm", return_value=0.0) as norm,
        force_vector_path("scalar"),
        threads(3),
    ):
        fused_step(*random_buffers(8), WHOLE, [ADAMW])
        squared_norm(torch.ones(3))
    for call in (adam.call_args, norm.call_args):
        assert (call.args[0], call.args[-1]) == ("scalar", 3)
    assert vector_path() == vector_paths()[0]
    with pytest.raises(ValueError, match="mmx"), force_vector_path("mmx"):
        pass


def test_the_caller_may_choose_the_thread_count():
    with mock.patch.object(_native, "update") as update, threads(3):
        fused_step(*random_buffers(8), WHOLE, [ADAMW], threads=5)
        fused_step(*random_buffers(8), WHOLE, [ADAMW], threads=2, into=torch.zeros(3, 8).unbind())
    assert [call.args[2] for call in update.call_args_list] == [5, 2]
    with pytest.raises(ValueError, match="at least 1"):
        fused_step(*random_buffers(8), WHOLE, [ADAMW], threads=0)


@pytest.mark.parametrize("path", [*vector_paths(), "fallback"])
@pytest.mark.parametrize("state_dtype", [torch.float32, torch.bfloat16], ids=str)
def test_an_update_into_other_tensors_has_the_same_bits(path, state_dtype):
    def make():
        buffers = buffers_for(ADAMW, 601, state_dtype)
        buffers.weight[::2] = buffers.master[::2]
        return (
            Buffers(*(t.as_subclass(Subclass) for t in buffers)) if path == "fallback" else buffers
        )

    segments = [Segment(3, 290, 0, 4, 77), Segment(300, 299, 0, 2)]
    inside = torch.zeros(601, dtype=torch.bool)
    inside[3:293] = inside[300:599] = True
    for settings in RULES.values():
        given, before, expected = (make() for _ in range(3))
        into = tuple(torch.full_like(t, 9.0) for t in (given.master, *given.state))
        with force_vector_path("scalar" if path == "fallback" else path):
            fused_step(*given, segments, [settings], 0.3, keep_edits=True, into=into)
        fused_step(*expected, segments, [settings], 0.3, keep_edits=True)
        assert_same_buffers(given, before._replace(weight=expected.weight))
        news = (expected.master, *expected.state)
        for actual, new, used in zip(into, news, (True, *settings.rule.has), strict=True):
            assert torch.equal(actual, torch.where(inside & used, new, 9.0))


def test_a_16_bit_master_is_updated_into_another():
    given, before, expected = (narrow_buffers(ADAMW, 601, torch.bfloat16) for _ in range(3))
    into = tuple(map(torch.zeros_like, (given.master, *given.state)))
    fused_step(*given, [Segment(0, 601, 0, 2, 77)], [ADAMW], into=into)
    fused_step(*expected, [Segment(0, 601, 0, 2, 77)], [ADAMW])
    assert_same_buffers(given, before)
    assert_same_buffers(Buffers(into[0], given.grad, *into[1:]), expected)


@pytest.mark.parametrize(
    ("into", "error", "message"),
    [
        (lambda: torch.zeros(3, 7).unbind(), ValueError, "has shape"),
        (lambda: torch.zeros(3, 8).double().unbind(), TypeError, "in `into` is torch.float64"),
        (lambda: (*torch.zeros(2, 8), None), ValueError, "needs exp_avg_sq"),
    ],
)
def test_bad_tensors_to_update_into_are_refused(into, error, message):
    with pytest.raises(error, match=message):
        fused_step(*random_buffers(8), WHOLE, [ADAMW], into=into())


def test_autograd_sees_the_writes():
    buffers = random_buffers(8)
    before = [tensor._version for tensor in buffers]
    fused_step(*buffers, WHOLE, [ADAMW])
    moved = [tensor._version > version for tensor, version in zip(buffers, before, strict=True)]
    assert moved == [True, False, True, True, True]


@pytest.mark.parametrize("decoupled", [True, False])
@pytest.mark.parametrize("dtype", [torch.float64, torch.complex64, torch.complex128], ids=str)
def test_wide_and_complex_dtypes_match_torch_optim(dtype, decoupled, monkeypatch):
    monkeypatch.setattr(fallback, "CHUNK", 16)
    generator = torch.Generator().manual_seed(0)
    start = torch.randn(50, dtype=dtype, generator=generator)
    master, param = start.clone(), start[3:44].clone()
    moments = torch.zeros(2, 50, dtype=dtype)
    optimizer = torch.optim.Adam([param], 1e-2, weight_decay=0.1, decoupled_weight_decay=decoupled)
    groups = [ADAMW._replace(decoupled=decoupled)]
    for step in range(1, 6):
        grad = torch.randn(50, dtype=dtype, generator=generator)
        fused_step(master, grad, *moments, None, [Segment(3, 41, 0, step)], groups, 0.3)
        param.grad = grad[3:44] * 0.3
        optimizer.step()
    tolerance = 8 * torch.finfo(dtype).eps
    expected = torch.cat([start[:3], param, start[44:]])
    torch.testing.assert_close(master, expected, rtol=tolerance, atol=tolerance)
    norm = (master.to(torch.complex128).abs() ** 2).sum()
    torch.testing.assert_close(squared_norm(master), norm, rtol=1e-14, atol=0)


@pytest.mark.parametrize("keep_edits", [False, True])
def test_the_fallback_matches_native_code_in_mixed_precision(keep_edits):
    native, other = random_buffers(100), random_buffers(100)
    for buffers in (native, other):
        buffers.weight[::2] = buffers.master[::2]
    fused_step_many([(native, ADAMW, 2)], keep_edits=keep_edits)
    with mock.patch.object(_native, "update", side_effect=AssertionError):
        wrapped = Buffers(*(tensor.as_subclass(Subclass) for tensor in other))
        fused_step_many([(wrapped, ADAMW, 2)], keep_edits=keep_edits)
    torch.testing.assert_close(other, native)


@pytest.mark.parametrize("state_dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", RULES)
def test_the_fallback_has_every_rule_and_the_same_noise(name, state_dtype, monkeypatch):
    monkeypatch.setattr(fallback, "CHUNK", 64)
    native, other = (buffers_for(RULES[name], 201, state_dtype) for _ in range(2))
    native.grad[7] = other.grad[7] = torch.nan
    segments = [Segment(3, 190, 0, 4, in_parameter=2**32 - 100)]
    fused_step(*native, segments, [RULES[name]], 0.3)
    with mock.patch.object(_native, "update", side_effect=AssertionError):
        wrapped = (None if tensor is None else tensor.as_subclass(Subclass) for tensor in other)
        fused_step(*wrapped, segments, [RULES[name]], 0.3)
    torch.testing.assert_close(other[:4], native[:4], rtol=1e-6, atol=1e-6, equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_the_fallback_rounds_a_16_bit_master_as_native_code_does(dtype, monkeypatch):
    monkeypatch.setattr(fallback, "CHUNK", 300)
    size, sgd = 1001, [SgdSettings(lr=1.0)]  # whose arithmetic has one rounding in both
    native = (randn(size, 0) * (4 * randn(size, 1) - 8).exp()).to(dtype)
    other, grad = native.clone(), native.float() * randn(size, 2)
    grad[:3] = torch.tensor([torch.nan, torch.inf, -torch.inf])
    segments = [Segment(0, size, 0, 4, in_parameter=2**32 - 100)]
    fused_step(native, grad, None, None, None, segments, sgd)
    with mock.patch.object(_native, "update", side_effect=AssertionError):
        fused_step(other.as_subclass(Subclass), grad, None, None, None, segments, sgd)
    assert_same_bits(other, native)


def test_the_noise_is_uniform_and_unrelated_between_elements_steps_and_arrays():
    steps, size = 1024, 300
    draws = [
        [fallback._noise(array, _counter(step, 250), size, "cpu") for step in range(1, steps + 1)]
        for array in range(3)
    ]
    noise = torch.stack([torch.stack(rows) for rows in draws])  # (array, step, element)

    def assert_even(cells):
        """A chi-squared test of each column. Chance all but never exceeds the limit."""
        counts = torch.zeros(64, cells.shape[1]).scatter_add_(0, cells.long(), cells * 0 + 1.0)
        expected = len(cells) / 64
        chi_squared = ((counts - expected) ** 2 / expected).sum(0)
        assert chi_squared.max() < 156 and 50 < chi_squared.mean() < 76

    top = noise >> 13
    for array in range(3):
        assert_even(noise[array] >> 10)
        assert_even(noise[array] & 63)
        assert_even(top[array] * 8 + top[array - 1])
        for lag in (1, 2, 3):
            assert_even(top[array, lag:] * 8 + top[array, :-lag])
    for lag in (1, 2, 3, 8, 16, 64, 128, 255, 256):
        assert_even(top[0, :, lag:] * 8 + top[0, :, :-lag])


def test_settings_of_two_rules_with_equal_numbers_are_not_confused():
    lion, adagrad = LionSettings(0.1, 0.5, 0.5), AdagradSettings(0.1, 0.5, 0.5)
    assert lion == adagrad
    actual, expected = random_buffers(8), random_buffers(8)
    fused_step_many([(random_buffers(8), lion, 1), (actual, adagrad, 1)])
    fused_step_many([(expected, adagrad, 1)])
    assert_same_buffers(actual, expected)


def test_the_fallback_reads_nothing_on_the_host():
    # A meta tensor raises when asked for a value.
    buffers = Buffers(*(tensor.to("meta") for tensor in random_buffers(8)))
    fused_step(*buffers, WHOLE, [ADAMW])
    norm = squared_norm(buffers.grad)
    assert (norm.device.type, norm.dtype, norm.shape) == ("meta", torch.float64, ())


def test_threads_do_not_change_the_fallback_norm(monkeypatch):
    monkeypatch.setattr(fallback, "CHUNK", 2**17)
    tensor = randn(300_001, 0, torch.float64).exp()
    norms = set()
    for count in (1, 2, 3):
        with threads(count):
            norms.add(squared_norm(tensor).item())
    assert list(norms) == [pytest.approx(tensor.dot(tensor).item(), rel=1e-13)]


@pytest.mark.parametrize("length", [0, 1, 63, 64, 65, 200, 5 * 2**20 + 77])
def test_copy_past_cache_writes_its_bytes_and_no_others(length):
    source = torch.randint(1, 256, (length + 3,), dtype=torch.uint8)[3:]
    for start in (0, 1, 16, 63):
        target = torch.zeros(length + 128, dtype=torch.uint8)
        with threads(2):
            copy_past_cache(target.numpy().data[start : start + length], source)
        assert torch.equal(target[start : start + length], source)
        assert target.count_nonzero() == length


@pytest.mark.parametrize(
    ("target", "source"),
    [
        (memoryview(bytearray(32)), lambda: torch.zeros(9)),
        (memoryview(bytearray(32)), lambda: torch.zeros(16)[::2]),
        (memoryview(bytearray(32)), lambda: torch.zeros(8, device="meta")),
        (memoryview(bytearray(32)), lambda: released(8)),
        (memoryview(bytearray(64))[::2], lambda: torch.zeros(8)),
        (memoryview(bytes(32)), lambda: torch.zeros(8)),
    ],
)
def test_copy_past_cache_refuses_what_is_not_plain_memory(target, source):
    with pytest.raises((ValueError, BufferError)):
        copy_past_cache(target, source())


def test_callers_may_run_at_once():
    def run(_):
        buffers = random_buffers(2**19)
        fused_step(*buffers, [Segment(0, 2**19, 0, 1)], [ADAMW])
        return buffers

    with threads(2), ThreadPoolExecutor(3) as pool:
        expected = run(None)
        for buffers in pool.map(run, range(3)):
            assert_same_buffers(buffers, expected)


def test_threaded_kernels_work_after_a_fork():
    script = """
import array, importlib.util, os, signal, sys
spec = importlib.util.spec_from_file_location("_native", sys.argv[1])
native = importlib.util.module_from_spec(spec)
spec.loader.exec_module(native)
ones = array.array("f", [1.0]) * 2**22
def works():
    return native.squared_norm("scalar", ones.buffer_info()[0], 0, len(ones), 4) == len(ones)
assert works() and "torch" not in sys.modules
if os.fork() == 0:
    signal.alarm(60)
    os._exit(0 if works() else 1)
assert os.wait()[1] == 0
"""
    subprocess.run([sys.executable, "-c", script, _native.__file__], check=True)
