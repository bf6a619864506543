"""The CUDA kernels' indexing over an emulated grid, and the fallback where they cannot run.

test_kernels.py checks their arithmetic on the same grid.
"""

import itertools
import math
import subprocess
import sys
from unittest import mock

import pytest
import torch
from native import cuda_emulation
from native.cases import (
    ADAMW,
    DTYPES,
    assert_same_buffers,
    buffers_for,
    narrow_buffers,
    randn,
    random_buffers,
)

import zeroimpl.kernels
from benchmarks.kernels import cuda as kernel_gpu
from zeroimpl.kernels import Buffers, Segment, cuda, fused_step, fused_step_many, squared_norm

BLOCK = 4096  # the update's elements, and those of a round of the fp32 norm
TABLE = 37


@pytest.fixture
def gpu():
    with cuda_emulation.emulated_gpu() as driver:
        yield driver


def assert_same_as_on_the_cpu(make, step):
    actual, expected = make(), make()
    step(actual)
    with mock.patch.object(cuda, "can_run_on", return_value=False):
        step(expected)
    assert_same_buffers(actual, expected)


def shifted(tensor, offset):
    return torch.cat([tensor.new_zeros(offset), tensor])[offset:]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_heads_bodies_and_tails(gpu, dtype):
    lengths = [*range(9), 1023, 1029, BLOCK - 1, BLOCK, BLOCK + 1, 2 * BLOCK + 6]
    segments, end = [], 0
    for phase, length in itertools.product(range(4), lengths):
        segments.append(Segment(end + phase, length, 0, 3))
        end += (phase + length + 8) // 8 * 8

    def make():
        buffers = random_buffers(end, dtype, dtype)
        buffers.weight[::2] = buffers.master[::2]
        return buffers

    assert_same_as_on_the_cpu(make, lambda b: fused_step(*b, segments, [ADAMW], keep_edits=True))


@pytest.mark.parametrize("state_dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", Buffers._fields)
def test_one_array_out_of_phase_with_the_others(gpu, name, state_dtype):
    def make(offset):
        buffers = buffers_for(ADAMW, BLOCK + 9, state_dtype)
        return buffers._replace(**{name: shifted(getattr(buffers, name), offset)})

    for offset in (1, 2, 3):
        assert_same_as_on_the_cpu(
            lambda offset=offset: make(offset), lambda b: fused_step_many([(b, ADAMW, 2)])
        )


def test_noise_follows_the_counter_within_a_pack(gpu):
    segments = [Segment(600 * i + i, 590, 0, 3, in_parameter=250 + 2 * i) for i in range(4)]
    assert_same_as_on_the_cpu(
        lambda: narrow_buffers(ADAMW, 2400, torch.bfloat16, torch.bfloat16),
        lambda b: fused_step(*b, segments, [ADAMW]),
    )


@pytest.mark.parametrize("count", [0, 1, TABLE, TABLE + 1, 400])
def test_many_segments_share_a_few_launches(gpu, count):
    lengths = [BLOCK + i if i % 30 == 5 else 1 + i % 11 for i in range(count)]
    offsets = list(itertools.accumulate(lengths, initial=0))
    segments = [Segment(offsets[i], lengths[i], i % 2, 1 + i) for i in range(count)]
    segments += [Segment(0, 0, 0, 1)] * 50
    groups = [ADAMW, ADAMW._replace(lr=0.5, decoupled=False)]
    assert_same_as_on_the_cpu(
        lambda: random_buffers(offsets[-1] + 1), lambda b: fused_step(*b, segments, groups, 0.3)
    )
    assert gpu.launches == math.ceil(count / TABLE)


def test_interleaved_dtypes_take_a_launch_each(gpu):
    dtypes = list(itertools.product(DTYPES, DTYPES)) * 3
    actual, expected = ([random_buffers(21, *pair) for pair in dtypes] for _ in range(2))
    fused_step_many((buffers, ADAMW, 2) for buffers in actual)
    assert gpu.launches == 9
    with mock.patch.object(cuda, "can_run_on", return_value=False):
        fused_step_many((buffers, ADAMW, 2) for buffers in expected)
    for pair in zip(actual, expected, strict=True):
        assert_same_buffers(*pair)
    assert actual[0].master._version == expected[0].master._version > 0


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_the_norm_does_not_depend_on_the_address(gpu, dtype):
    for size in (BLOCK - 1, BLOCK, 2 * BLOCK, 4 * BLOCK + 11):
        tensor = (randn(size, 0) * randn(size, 1).exp()).to(dtype)
        norms = {squared_norm(shifted(tensor, offset)).item() for offset in (0, 1, 2, 4)}
        assert list(norms) == [pytest.approx(tensor.double().square().sum().item(), rel=1e-14)]
        assert gpu.launches == 2


def test_elements_beyond_32_bits_are_reached():
    assert subprocess.check_output([*cuda_emulation.command(), "far"], text=True) == "3 4 25\n"


def test_float64_takes_the_fallback_without_a_warning(gpu, caplog):
    buffers = Buffers(*(tensor.double() for tensor in random_buffers(8)))
    fused_step_many([(buffers, ADAMW, 1)])
    assert squared_norm(buffers.master) != squared_norm(random_buffers(8).master.double())
    assert not hasattr(gpu, "launches") and not caplog.records


@pytest.mark.parametrize(
    ("obstacle", "words"),
    [
        ("module", ["This install lacks them", "CUDA_HOME"]),
        ("card", ["cudaErrorNoKernelImageForDevice", "ZEROIMPL_CUDA_ARCHS=75"]),
        ("rocm", ["ROCm"]),
    ],
)
def test_a_gpu_without_kernels_falls_back_and_says_so_once(obstacle, words, monkeypatch, caplog):
    module = mock.Mock(spec=["check_device"])
    module.check_device.side_effect = RuntimeError("cudaErrorNoKernelImageForDevice")
    monkeypatch.setattr(zeroimpl.kernels, "_cuda", module, raising=False)
    if obstacle == "module":
        monkeypatch.delattr(zeroimpl.kernels, "_cuda")
        monkeypatch.setitem(sys.modules, "zeroimpl.kernels._cuda", None)
    monkeypatch.setattr(torch.version, "hip", "7.0" if obstacle == "rocm" else None)

    actual, expected = random_buffers(50), random_buffers(50)
    with cuda_emulation.pretend_gpu(), mock.patch.object(torch.Tensor, "is_cpu", False):
        fused_step_many([(actual, ADAMW, 2)])
        norm = squared_norm(actual.grad)
    fused_step_many([(expected, ADAMW, 2)])
    torch.testing.assert_close((actual, norm), (expected, squared_norm(expected.grad)))
    (message,) = caplog.messages
    assert all(word in message for word in ["fall back to torch's operations", *words])


def test_the_gpu_benchmark_rehearses_on_the_cpu(capsys):
    kernel_gpu.main(["--device", "cpu", "--size", "10001", "--rounds", "2"])
    output = capsys.readouterr().out
    rows = [line for line in output.splitlines() if "GB/s" in line]
    assert "rehearsal" in output and len(rows) == 5
    assert rows[0].split()[0] == "copy" and rows[0].split()[-1] == "1.000"
