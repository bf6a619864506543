"""Train a stack of Linear(2048, 2048) layers with all its state in swap files.

It reports each rank's peak memory, construction included, and sets a step's time against the time
that fio needs to read and write the same bytes. Steps and fio take turns.
"""

import argparse
import contextlib
import os
import statistics
import sys
import tempfile
import time
from typing import Any

import psutil
import torch
import torch.distributed as dist
from torch import nn

import zeroimpl
from benchmarks.aio import written_file
from benchmarks.kernel import positive
from benchmarks.launch import RANKS, swap_directory
from benchmarks.rank import peak_rss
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


def timed_step(engine: zeroimpl.ZeroEngine, x: torch.Tensor) -> tuple[float, float, int, int]:
    """Seconds and loss, and the bytes that all ranks have read and written."""
    dist.barrier()
    before, start = engine.stats(), time.perf_counter()
    loss = engine(x).square().mean()
    engine.backward(loss)
    engine.step()
    dist.barrier()
    seconds, after = time.perf_counter() - start, engine.stats()
    read = after.disk_read_bytes - before.disk_read_bytes
    written = after.disk_written_bytes - before.disk_written_bytes
    return seconds, loss.item(), RANKS * read, RANKS * written


def train(rank: int, args: argparse.Namespace, store: str) -> None:
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=RANKS)
    say = print if rank == 0 else lambda *_, **__: None
    torch.manual_seed(0)
    start = time.perf_counter()
    with zeroimpl.zero.Init(config=config(args.directory)):
        model = nn.Sequential(*(Residual(WIDTH, WIDTH) for _ in range(args.layers)))
    engine = zeroimpl.ZeroEngine(model, config(args.directory))
    state, ram = RANKS * engine.memory().on_disk, psutil.virtual_memory().total
    say(f"{args.layers} layers on {RANKS} ranks, built in {time.perf_counter() - start:.0f} s.")
    say(f"{state / 1e9:.1f} GB of state on disk, and {ram / 1e9:.1f} GB of RAM.\n")
    say("| Step | Loss | Read (GB) | Written (GB) | Seconds | fio's seconds | Ratio |")
    say("|--:|--:|--:|--:|--:|--:|--:|")

    x, ratios = torch.randn(BATCH, WIDTH, generator=torch.Generator().manual_seed(rank)), []
    compares = rank == 0 and not args.no_fio
    beside = written_file(args.directory, state, RANKS, Aio())
    with beside if compares else contextlib.nullcontext() as fio:
        for step in range(WARMUP + args.steps):
            seconds, loss, read, written = timed_step(engine, x)
            traffic = f"{read / 1e9:.2f} | {written / 1e9:.2f}"
            row = f"| {step + 1} | {loss:.4f} | {traffic} | {seconds:.2f}"
            if fio and step >= WARMUP:
                theirs = fio.seconds("read", read) + fio.seconds("write", written)
                ratios.append(seconds / theirs)
                say(f"{row} | {theirs:.2f} | {ratios[-1]:.2f} |", flush=True)
            else:
                say(f"{row} | - | - |", flush=True)
    peaks: list[Any] = [None] * RANKS
    dist.all_gather_object(peaks, peak_rss())
    say(f"\nPeak memory: {max(peaks) / 1e6:.0f} MB a rank.")
    if ratios:
        say(f"A step takes {statistics.median(ratios):.2f}x fio's time (the median).")
    dist.destroy_process_group()


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.nvme", description=__doc__)
    parser.add_argument("--directory", default=swap_directory(), help="default: %(default)s")
    parser.add_argument("--layers", type=positive, default=96, help="default: %(default)s")
    parser.add_argument("--steps", type=positive, default=5, help="after the warm-up")
    parser.add_argument("--no-fio", action="store_true", help="leave out the comparison")
    args = parser.parse_args(arguments)
    os.environ |= {"CUDA_VISIBLE_DEVICES": ""}
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(train, (args, os.path.join(folder, "store")), RANKS)


if __name__ == "__main__":
    main()
