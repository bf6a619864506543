"""Train a stack of Linear(2048, 2048) layers with all its state in swap files.

It reports each rank's peak memory, construction included, and sets a step's time against the time
that fio needs to read and write the same bytes. Steps and fio take turns.
"""

import contextlib
import os
import statistics
import time
from typing import Any

import psutil
import torch
import torch.distributed as dist
from torch import nn

import zeroimpl
from benchmarks.harness import command, report
from benchmarks.harness.launch import CPU_RANKS, RANKS, Job, RunFailed, run_ranks, swap_directory
from benchmarks.harness.rank import peak_rss
from benchmarks.io.aio import written_file
from zeroimpl.config.offload import Aio

WIDTH, BATCH = 2048, 8
WARMUP = 2  # steps; the first one learns the prefetch order and reads no moments


def config(directory: str) -> dict[str, Any]:
    nvme = {"device": "nvme", "nvme_path": directory}
    offload = {"offload_optimizer": nvme, "offload_param": {**nvme, "max_in_cpu": 0}}
    return {
        "optimizer": {"type": "AdamW", "params": {"lr": 1e-5}},
        "zero_optimization": {"stage": 3, **offload},
    }


class Residual(nn.Linear):
    """Keeps activations and gradients away from zero at any depth."""

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x + 0.1 * super().forward(x)


def build_model(layers: int, directory: str) -> nn.Module:
    torch.manual_seed(0)
    with zeroimpl.zero.Init(config=config(directory)):
        return nn.Sequential(*(Residual(WIDTH, WIDTH) for _ in range(layers)))


def rank_batch() -> torch.Tensor:
    return torch.randn(BATCH, WIDTH, generator=torch.Generator().manual_seed(dist.get_rank()))


def timed_step(engine: zeroimpl.ZeroEngine, x: torch.Tensor) -> dict[str, float]:
    """Return the seconds and the loss, and the bytes that all ranks have read and written."""
    dist.barrier()
    before, start = engine.stats(), time.perf_counter()
    loss = engine(x).square().mean()
    engine.backward(loss)
    engine.step()
    dist.barrier()
    seconds, after = time.perf_counter() - start, engine.stats()
    return {
        "seconds": seconds,
        "loss": loss.item(),
        "read": RANKS * (after.disk_read_bytes - before.disk_read_bytes),
        "write": RANKS * (after.disk_written_bytes - before.disk_written_bytes),
    }


def measure(directory: str, layers: int, steps: int, with_fio: bool) -> dict[str, Any]:
    """Rank 0 runs fio after each timed step, while the other rank waits for the next."""
    start = time.perf_counter()
    engine = zeroimpl.ZeroEngine(build_model(layers, directory), config(directory))
    build_seconds, state_bytes = time.perf_counter() - start, RANKS * engine.memory().on_disk
    x, measured = rank_batch(), []
    runs_fio = with_fio and dist.get_rank() == 0
    fio_file = written_file(directory, state_bytes, RANKS, Aio())
    with fio_file if runs_fio else contextlib.nullcontext() as fio:
        for index in range(WARMUP + steps):
            measured.append(step := timed_step(engine, x))
            if fio and index >= WARMUP:
                step["fio"] = sum(fio.seconds(way, step[way]) for way in ("read", "write"))
    sizes = {"state_bytes": state_bytes, "peak_bytes": peak_rss()}
    return {"build_seconds": build_seconds, "steps": measured} | sizes


def table(steps: list[dict[str, float]]) -> str:
    return report.table(
        {
            "Step": str(number),
            "Loss": f"{step['loss']:.4f}",
            "Read (GB)": f"{step['read'] / 1e9:.2f}",
            "Written (GB)": f"{step['write'] / 1e9:.2f}",
            "Seconds": f"{step['seconds']:.2f}",
            "fio's seconds": f"{step['fio']:.2f}" if "fio" in step else "-",
            "Ratio": f"{step['seconds'] / step['fio']:.2f}" if "fio" in step else "-",
        }
        for number, step in enumerate(steps, start=1)
    )


def main(argv: list[str] | None = None) -> int:
    parser = command.parser("nvme", __doc__)
    add = parser.add_argument
    add("--directory", type=os.path.abspath, help="default: build/swap")
    add("--layers", type=command.positive, default=96, help="default: %(default)s")
    add("--steps", type=command.positive, default=5, help="after the warm-up")
    add("--no-fio", action="store_true", help="leave out the comparison")
    command.add_common(parser, timeout=3600)
    args = parser.parse_args(argv)
    options = [args.directory or swap_directory(), args.layers, args.steps, not args.no_fio]
    try:
        ranks = run_ranks(Job(f"{__name__}:measure", options), args.timeout)
    except RunFailed as error:
        return command.status([str(error)])
    first, ram = ranks[0], psutil.virtual_memory().total
    sections = [
        f"{args.layers} layers, built in {first['build_seconds']:.0f} s; {CPU_RANKS.describe()}. "
        f"{first['state_bytes'] / 1e9:.1f} GB of state on disk, and {ram / 1e9:.1f} GB of RAM.",
        table(first["steps"]),
        f"Peak memory: {max(rank['peak_bytes'] for rank in ranks) / 1e6:.0f} MB a rank.",
    ]
    if ratios := [step["seconds"] / step["fio"] for step in first["steps"] if "fio" in step]:
        sections.append(f"A step takes {statistics.median(ratios):.2f}x fio's time (the median).")
    command.publish(args, sections, ["zeroimpl"], {"kind": "nvme", "ranks": ranks})
    return 0
