"""The CUDA kernels on a real card, against torch.optim there and against the CPU kernels."""

import itertools
import math

import pytest
import torch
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
)

from zeroimpl import FusedAdam
from zeroimpl.kernels import Buffers, Segment, cuda_obstacle, fused_step, squared_norm

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

SIZES = [0, 1, 3, 4, 5, 1023, 4095, 4096, 4097, 8193, 1_000_003]


def on_gpu(buffers, device="cuda"):
    return Buffers(*(None if t is None else t.to(device, copy=True) for t in buffers))


def on_cpu(buffers):
    return Buffers(*(None if t is None else t.cpu() for t in buffers))


def step_whole(buffers, settings=ADAMW, step=3):
    fused_step(*buffers, [Segment(0, len(buffers.master), 0, step)], [settings], 0.3)
    return buffers


def test_the_card_runs_the_kernels_and_not_the_fallback():
    assert cuda_obstacle(0) is None


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("kind", [torch.optim.AdamW, torch.optim.Adam])
def test_a_run_matches_torch_optim(kind, dtype):
    size, settings = 100_003, ADAMW._replace(decoupled=kind is torch.optim.AdamW, eps=1e-3)
    param = randn(size, 0).cuda()
    optimizer = kind([param], settings.lr, eps=settings.eps, weight_decay=settings.weight_decay)
    master, weight = param.clone(), param.to(dtype, copy=True)
    moments = torch.zeros_like(param), torch.zeros_like(param)
    for step in range(1, 21):
        grad = randn(size, step, dtype).cuda()
        param.grad = grad.float() * 0.3
        optimizer.step()
        step_whole(Buffers(master, grad, *moments, weight), settings, step)
    state = optimizer.state[param]
    expected = param, state["exp_avg"], state["exp_avg_sq"]
    torch.testing.assert_close((master, *moments), expected, rtol=1e-5, atol=1e-6)
    assert_same_bits(weight, master.to(dtype))


@pytest.mark.parametrize("weight_dtype", [None, *DTYPES], ids=str)
@pytest.mark.parametrize("grad_dtype", DTYPES, ids=str)
def test_odd_sizes_give_the_cpus_bits(grad_dtype, weight_dtype):
    specials = torch.tensor([0.0, -0.0, 1e-40, 1e-22, 6e-8, 7e4, 1e30, math.inf, math.nan])
    for size in SIZES:
        expected = random_buffers(size, grad_dtype, weight_dtype)
        if size > 1000:
            expected.grad[100:109] = expected.master[200:209] = specials
        actual = step_whole(on_gpu(expected))
        assert_same_buffers(on_cpu(actual), step_whole(expected))


@pytest.mark.parametrize("state_dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", RULES)
def test_every_rule_gives_the_cpus_bits(name, state_dtype):
    for size in SIZES:
        expected = buffers_for(RULES[name], size, state_dtype)
        expected.grad[100:101] = math.nan
        actual = step_whole(on_gpu(expected), RULES[name])
        assert_same_buffers(on_cpu(actual), step_whole(expected, RULES[name]))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("name", RULES)
def test_a_16_bit_master_gets_the_cpus_bits(name, dtype):
    for size in SIZES:
        expected = narrow_buffers(RULES[name], size, dtype, torch.bfloat16)
        expected.grad[100:101], expected.master[200:300] = math.nan, 1e-6
        actual = step_whole(on_gpu(expected), RULES[name])
        assert_same_buffers(on_cpu(actual), step_whole(expected, RULES[name]))


@pytest.mark.parametrize("grad_offset", [0, 1])
def test_hundreds_of_unaligned_segments_with_edits(grad_offset):
    lengths = [1 + 37 * i % 5000 for i in range(400)]
    offsets = list(itertools.accumulate((length + 2 for length in lengths), initial=0))
    segments = [Segment(offsets[i], lengths[i], i % 2, 1 + i) for i in range(400)]
    groups = [ADAMW, ADAMW._replace(decoupled=False, maximize=True)]
    expected = random_buffers(offsets[-1])
    expected.weight[::2] = expected.master[::2]
    actual = on_gpu(expected)
    grad = torch.cat([actual.grad[:grad_offset], actual.grad])[grad_offset:]
    for buffers in (actual._replace(grad=grad), expected):
        fused_step(*buffers, segments, groups, 0.3, keep_edits=True)
    assert_same_buffers(on_cpu(actual), expected)


def test_fused_adam_matches_torch_on_many_parameters():
    ours, theirs = ([randn(size, size).cuda() for size in range(1, 900, 7)] for _ in range(2))
    optimizers = FusedAdam(ours, weight_decay=0.1), torch.optim.AdamW(theirs, weight_decay=0.1)
    for step in range(3):
        for one, other in zip(ours, theirs, strict=True):
            one.grad = other.grad = randn(len(one), step).cuda()
        for optimizer in optimizers:
            optimizer.step()
    torch.testing.assert_close(ours, theirs)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_the_norm_is_accurate_and_repeats_at_any_address(dtype):
    for size in [*SIZES, 2**25 + 4099]:
        tensor = randn(size, 0, dtype).cuda()
        norm = squared_norm(tensor)
        assert (norm.device, norm.dtype, norm.shape) == (tensor.device, torch.float64, ())
        assert norm.item() == pytest.approx(squared_norm(tensor.cpu()).item(), rel=1e-12)
        assert norm == squared_norm(torch.cat([tensor.new_zeros(1), tensor])[1:])


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_the_norm_is_finite_exactly_when_the_elements_are(dtype):
    largest = torch.full((20_001,), torch.finfo(dtype).max, dtype=dtype, device="cuda")
    assert squared_norm(largest).isfinite()
    for position, bad in itertools.product([0, 9999, 20_000], [math.inf, -math.inf, math.nan]):
        tensor = torch.ones_like(largest)
        tensor[position] = bad
        assert not squared_norm(tensor).isfinite()


def test_work_queues_on_the_current_stream_and_the_host_does_not_wait():
    expected = random_buffers(100_003)
    actual, grad = on_gpu(expected), expected.grad.cuda()
    with torch.cuda.stream(side := torch.cuda.Stream()):
        torch.cuda.synchronize()
        squared_norm(step_whole(on_gpu(expected)).grad)  # Loading a kernel may wait for the card.
        actual.grad.zero_()
        torch.cuda._sleep(2_000_000_000)  # clock cycles
        actual.grad.copy_(grad)
        norm = squared_norm(step_whole(actual).grad)
    assert not side.query()
    side.synchronize()
    assert_same_buffers(on_cpu(actual), step_whole(expected))
    assert norm == squared_norm(grad)


def test_a_gpu_other_than_the_current_one():
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    expected = random_buffers(5001)
    with torch.cuda.device(0):
        actual = step_whole(on_gpu(expected, "cuda:1"))
        assert squared_norm(actual.grad).device == actual.grad.device
        assert torch.cuda.current_device() == 0
    assert_same_buffers(on_cpu(actual), step_whole(expected))


def test_a_norm_of_more_than_2_to_the_32_elements():
    if torch.cuda.mem_get_info()[0] < 10 * 2**30:
        pytest.skip("needs 10 GiB")
    tensor = torch.ones(2**32 + 7, dtype=torch.bfloat16, device="cuda")
    tensor[-1] = 3
    assert squared_norm(tensor) == len(tensor) + 8
