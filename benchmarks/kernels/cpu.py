"""Time the Adam kernel against the memory it must move, and a bf16 step against DeepSpeed's.

Contestants take turns within each round, so a change in the machine's load reaches them all.
"""

import ctypes
import importlib.util
import itertools
import os
import platform
import shlex
import statistics
import subprocess
import sysconfig
import tempfile
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor

from benchmarks.harness import command
from benchmarks.harness.command import positive
from zeroimpl.kernels import (
    AdagradSettings,
    AdamSettings,
    LionSettings,
    Segment,
    Settings,
    SgdSettings,
    fused_step,
    squared_norm,
    vector_path,
)

Step = Callable[[], object]

SETTINGS = AdamSettings(lr=1e-3, beta1=0.9, beta2=0.999, eps=1e-8, weight_decay=0.1, decoupled=True)
MAX_NORM = 1.0

# The baseline: the kernel's reads and writes with next to no arithmetic, built for this processor.
STREAM_SOURCE = """
#include <cstddef>
#include <cstdint>

extern "C" void stream(std::uint32_t* __restrict master, const std::uint16_t* __restrict grad,
                       std::uint32_t* __restrict exp_avg, std::uint32_t* __restrict exp_avg_sq,
                       std::uint16_t* __restrict weight, std::size_t begin, std::size_t end) {
  for (std::size_t i = begin; i < end; ++i) {
    master[i] ^= grad[i];
    exp_avg[i] ^= grad[i];
    exp_avg_sq[i] ^= grad[i];
    weight[i] = grad[i];
  }
}
"""
STREAM_PIECE = 1 << 21


class State:
    """The arrays of a mixed-precision step, with every page already faulted in."""

    def __init__(self, start: Tensor, grad: Tensor) -> None:
        self.master = start.clone()
        self.grad = grad
        self.exp_avg = torch.zeros_like(start)
        self.exp_avg_sq = torch.zeros_like(start)
        self.weight = start.bfloat16()
        self.arrays = (self.master, self.grad, self.exp_avg, self.exp_avg_sq, self.weight)
        self.steps = itertools.count(1)

    def update(self, grad_scale: float = 0.5) -> None:
        segment = Segment(0, len(self.master), group=0, step=next(self.steps))
        fused_step(*self.arrays, [segment], [SETTINGS], grad_scale)

    def whole_step(self) -> None:
        self.update(clip_factor(squared_norm(self.grad).sqrt()))


class DeepSpeedState:
    """DeepSpeedCPUAdam on fp32 masters, with every buffer allocated ahead."""

    def __init__(self, start: Tensor, grad: Tensor) -> None:
        from deepspeed.ops.adam import DeepSpeedCPUAdam  # type: ignore[import-untyped]

        self.master = start.clone()
        self.master.grad = self.wide_grad = torch.zeros_like(start)
        self.grad = grad
        self.weight = start.bfloat16()
        self.optimizer = DeepSpeedCPUAdam(
            [self.master],
            lr=SETTINGS.lr,
            betas=(SETTINGS.beta1, SETTINGS.beta2),
            eps=SETTINGS.eps,
            weight_decay=SETTINGS.weight_decay,
        )

    def whole_step(self) -> None:
        """Cast, take the norm, scale, update and copy, in one pass over memory for each."""
        self.wide_grad.copy_(self.grad)
        self.wide_grad.mul_(clip_factor(self.wide_grad.norm()))
        self.optimizer.step()
        self.weight.copy_(self.master)

    def tuned_step(self) -> None:
        """Take the norm with BLAS, and scale inside the update. It copies too, if it can."""
        self.wide_grad.copy_(self.grad)
        scale = clip_factor(self.wide_grad.dot(self.wide_grad).sqrt())
        if self.optimizer.copy_supported():
            pieces = (
                len(self.master),
                lambda _, start, count: self.weight[start : start + count],
                lambda *_: None,
            )
            self.optimizer.step(grad_scale=scale, bf16_copy=pieces)
        else:
            self.optimizer.step(grad_scale=scale)
            self.weight.copy_(self.master)


def clip_factor(norm: Tensor) -> float:
    return min(1.0, MAX_NORM / (float(norm) + 1e-6))


def streaming_pass(state: State, pool: ThreadPoolExecutor) -> Step:
    """Compile the baseline, and return a function that runs it over `state` on the pool."""
    native = "-march=native" if platform.machine() == "x86_64" else "-mcpu=native"
    with tempfile.TemporaryDirectory() as directory:
        library = os.path.join(directory, "stream.so")
        compiler = shlex.split(os.environ.get("CXX", "c++"))
        build = [*compiler, "-O3", native, "-shared", "-fPIC", "-xc++", "-", "-o", library]
        subprocess.run(build, input=STREAM_SOURCE, text=True, check=True)
        stream = ctypes.CDLL(library).stream
    stream.argtypes = [ctypes.c_void_p] * 5 + [ctypes.c_size_t] * 2
    stream.restype = None
    size = len(state.master)

    def piece(begin: int) -> None:
        stream(
            *(array.data_ptr() for array in state.arrays), begin, min(begin + STREAM_PIECE, size)
        )

    return lambda: list(pool.map(piece, range(0, size, STREAM_PIECE)))


def median_times(steps: Mapping[str, Step], rounds: int) -> dict[str, float]:
    """Each step's median time in seconds, after a round to warm up. The order rotates."""
    names = list(steps)
    times: dict[str, list[float]] = {name: [] for name in names}
    for turn in range(rounds + 1):
        first = turn % len(names)
        for name in names[first:] + names[:first]:
            time.sleep(0.05)  # OpenMP threads spin for a while after the previous contestant.
            start = time.perf_counter()
            steps[name]()
            times[name].append(time.perf_counter() - start)
    return {name: statistics.median(samples[1:]) for name, samples in times.items()}


def print_table(title: str, times: Mapping[str, float]) -> None:
    """Print times, and their ratios to the first."""
    reference = next(iter(times.values()))
    print(f"\n{title}")
    for name, seconds in times.items():
        print(f"  {name:<28}{seconds * 1e3:9.1f} ms{seconds / reference:8.2f}x")


def against_streaming(start: Tensor, grad: Tensor, rounds: int) -> None:
    # The baseline scrambles its arrays, so it has its own.
    ours, scratch = State(start, grad), State(start, grad)
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        steps = {"streaming the same arrays": streaming_pass(scratch, pool), "kernel": ours.update}
        print_table("The update alone", median_times(steps, rounds))


def across_rules(start: Tensor, grad: Tensor, rounds: int) -> None:
    state = State(start, grad)
    narrow = state.exp_avg.bfloat16(), state.exp_avg_sq.bfloat16()

    def update(settings: Settings, first: Tensor, second: Tensor, has_master: bool = True) -> Step:
        master, weight = (state.master, state.weight) if has_master else (state.weight, None)
        arrays = master, grad, first, second, weight
        return lambda: fused_step(*arrays, [Segment(0, len(start), 0, 2)], [settings], 0.5)

    wide = state.exp_avg, state.exp_avg_sq
    steps = {
        "AdamW": update(SETTINGS, *wide),
        "AdamW, bf16 state": update(SETTINGS, *narrow),
        "AdamW, bf16 master": update(SETTINGS, *wide, has_master=False),
        "AdamW, all in bf16": update(SETTINGS, *narrow, has_master=False),
        "Lion": update(LionSettings(1e-4, 0.9, 0.99), *wide),
        "Adagrad": update(AdagradSettings(1e-2, 1e-10), *wide),
        "SGD with momentum": update(SgdSettings(1e-3, 0.9), *wide),
    }
    print_table("The update, by rule", median_times(steps, rounds))


def against_deepspeed(start: Tensor, grad: Tensor, rounds: int) -> None:
    # DeepSpeed compiles its kernel on first use, and looks for ninja on PATH.
    os.environ["PATH"] += os.pathsep + sysconfig.get_path("scripts")
    ours, plain, tuned = (
        State(start, grad),
        DeepSpeedState(start, grad),
        DeepSpeedState(start, grad),
    )
    steps = {
        "zeroimpl": ours.whole_step,
        "DeepSpeed CPU Adam": plain.whole_step,
        "DeepSpeed CPU Adam, tuned": tuned.tuned_step,
    }
    print_table("A whole bf16 step: norm, clip, update, bf16 write", median_times(steps, rounds))
    moved = (ours.master - start).abs().mean()
    apart = max(float((ours.master - other.master).abs().mean()) for other in (plain, tuned))
    print(f"  The masters moved by {moved:.1e} on average, and differ by {apart:.1e}.")


def main(argv: list[str] | None = None) -> None:
    parser = command.parser("kernel", __doc__)
    parser.add_argument("--size", type=positive, default=100_000_000, help="parameters")
    parser.add_argument("--threads", type=positive, default=torch.get_num_threads())
    parser.add_argument("--rounds", type=positive, default=15)
    args = parser.parse_args(argv)

    torch.set_num_threads(args.threads)
    torch.manual_seed(0)
    start, grad = torch.randn(args.size), torch.randn(args.size).bfloat16()
    print(
        f"{args.size:,} parameters, bf16 gradients and weights, {args.threads} thread(s), "
        f"{vector_path()} path, medians of {args.rounds} rounds"
    )
    against_streaming(start, grad, args.rounds)
    across_rules(start, grad, args.rounds)
    if importlib.util.find_spec("deepspeed"):
        against_deepspeed(start, grad, args.rounds)
    else:
        print("\nDeepSpeed is not installed; the `bench` extra adds it to the comparison.")
