"""One rank of the race on two nodes: every round of every setting, each with a new engine.

Rank 0 writes each run's results to a file in its working directory, which the command waits for.
"""

import gc
import json
import sys
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

import psutil
import torch.distributed as dist

from benchmarks.cluster.settings import SETTINGS, WARMUP, WORKLOADS, Options, Setting
from benchmarks.cluster.two_nodes import INTERFACE
from zeroimpl import ZeroEngine


def link_bytes() -> int:
    """Read the interface's counters between two barriers, when no step's traffic is under way."""
    dist.barrier()
    link = psutil.net_io_counters(pernic=True)[INTERFACE]
    dist.barrier()
    return link.bytes_sent + link.bytes_recv


def measure(setting: Setting, options: Options) -> dict[str, Any]:
    workload = replace(WORKLOADS[options.workload], bf16=options.bf16)
    batches = iter(
        workload.batches(dist.get_rank(), (WARMUP + options.steps) * options.accumulation)
    )
    engine = ZeroEngine(workload.model(), setting.config(workload, options.accumulation))
    seconds, losses = [], []

    def train(steps: int) -> None:
        for _ in range(steps):
            start, total = time.perf_counter(), 0.0
            for _ in range(options.accumulation):
                loss = workload.loss(engine, next(batches))
                engine.backward(loss)
                engine.step()
                total += loss.item()
            seconds.append(time.perf_counter() - start)
            losses.append(total / options.accumulation)

    def traffic() -> tuple[int, int]:
        engine.fence()
        return engine.stats().internode_bytes, link_bytes()

    train(WARMUP)
    before = traffic()
    train(options.steps)
    counted, crossed = ((b - a) / options.steps for a, b in zip(before, traffic(), strict=True))
    engine.destroy()
    return {"seconds": seconds[WARMUP:], "losses": losses, "counted": counted, "crossed": crossed}


def main(encoded: str) -> None:
    options = Options(**json.loads(encoded))
    dist.init_process_group("gloo")
    for index in range(options.rounds):
        for name in options.only:
            ranks: list[Any] = [None] * dist.get_world_size()
            dist.all_gather_object(ranks, measure(SETTINGS[name], options))
            if dist.get_rank() == 0:
                Path("unfinished").write_text(json.dumps(ranks))
                Path("unfinished").rename(f"{index}-{name}.json")
            gc.collect()
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
