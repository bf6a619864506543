"""Measure the CUDA kernels' bandwidth against a copy on the same card, beside torch's fused AdamW.

A row's bandwidth is the bytes that it must read and write, over its time. `--device cpu` rehearses
the script with the CPU kernels.
"""

import argparse
import statistics
import time
from typing import NamedTuple

import torch

from benchmarks.harness import command
from benchmarks.harness.command import positive
from benchmarks.kernels.cpu import SETTINGS, State, Step
from zeroimpl.kernels import Buffers, cuda_obstacle, fused_step_many, squared_norm

CALLS = 10  # in a timing, queued back to back so that their launches overlap with the GPU's work
DEFAULT_SIZES = {"cuda": 1 << 27, "cpu": 1 << 20}
TARGET = 0.85
MIXED = "zeroimpl AdamW, bf16"


class Contestant(NamedTuple):
    step: Step
    bytes_per_element: int


def contestants(size: int, device: torch.device) -> dict[str, Contestant]:
    start, grad = torch.randn(size, device=device), torch.randn(size, device=device)
    mixed = State(start, grad.bfloat16())
    wide = Buffers(start.clone(), grad, torch.zeros_like(start), torch.zeros_like(start))
    param = start.clone()
    param.grad = grad
    fused = torch.optim.AdamW([param], SETTINGS.lr, weight_decay=SETTINGS.weight_decay, fused=True)
    source, target = torch.randn(3 * size, device=device), start.new_empty(3 * size)
    return {
        "copy": Contestant(lambda: target.copy_(source), 24),
        MIXED: Contestant(mixed.update, 28),
        "zeroimpl AdamW, fp32": Contestant(lambda: fused_step_many([(wide, SETTINGS, 1)]), 28),
        "torch fused AdamW, fp32": Contestant(fused.step, 28),
        "zeroimpl norm, bf16": Contestant(lambda: squared_norm(mixed.grad), 2),
    }


def seconds_per_call(step: Step, device: torch.device) -> float:
    def now() -> float:
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        return time.perf_counter()

    start = now()
    for _ in range(CALLS):
        step()
    return (now() - start) / CALLS


def describe(device: torch.device) -> str:
    """Name the hardware, or exit if what would be timed is not the kernels."""
    if device.type == "cpu":
        return "A rehearsal on the CPU"
    if not torch.cuda.is_available():
        raise SystemExit("torch finds no GPU. `--device cpu` rehearses the benchmark without one.")
    if obstacle := cuda_obstacle(device.index or 0):
        raise SystemExit(f"The CUDA kernels cannot be measured. {obstacle}")
    return torch.cuda.get_device_name(device)


def device_name(text: str) -> torch.device:
    kind, colon, index = text.partition(":")
    if kind not in DEFAULT_SIZES or (colon and not index.isdigit()):
        raise argparse.ArgumentTypeError("must be cuda, cuda:N or cpu")
    return torch.device(text)


def main(argv: list[str] | None = None) -> None:
    parser = command.parser("kernel-gpu", __doc__)
    parser.add_argument("--device", type=device_name, default="cuda", help="default: %(default)s")
    parser.add_argument("--size", type=positive, help="parameters; default: 2**27 on a GPU")
    parser.add_argument("--rounds", type=positive, default=9, help="default: %(default)s")
    args = parser.parse_args(argv)
    device, size = args.device, args.size or DEFAULT_SIZES[args.device.type]
    print(f"{describe(device)}: {size:,} parameters, medians of {args.rounds} rounds")

    rows = contestants(size, device)
    rounds = [
        {name: seconds_per_call(row.step, device) for name, row in rows.items()}
        for _ in range(1 + args.rounds)
    ][1:]  # The first warms up.
    seconds = {name: statistics.median(times[name] for times in rounds) for name in rows}
    rates = {name: row.bytes_per_element * size / seconds[name] for name, row in rows.items()}
    for name, rate in rates.items():
        share = rate / rates["copy"]
        print(f"  {name:<26}{seconds[name] * 1e3:9.3f} ms{rate / 1e9:9.1f} GB/s{share:7.3f}")
    print(f"The last column is the share of the copy's bandwidth. {MIXED} aims at {TARGET}.")
