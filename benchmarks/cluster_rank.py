"""One rank of the race on two nodes: every round of every setting, each with a new engine."""

import gc
import json
import sys
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

import psutil
import torch.distributed as dist

from benchmarks.cluster_settings import SETTINGS, WARMUP, WORKLOADS, Race, Setting
from benchmarks.two_nodes import INTERFACE
from zeroimpl import ZeroEngine


def link_bytes() -> int:
    """Between two barriers, so that all of a step's traffic lies on one side of the reading."""
    dist.barrier()
    link = psutil.net_io_counters(pernic=True)[INTERFACE]
    dist.barrier()
    return link.bytes_sent + link.bytes_recv


def measure(setting: Setting, race: Race) -> dict[str, Any]:
    workload = replace(WORKLOADS[race.workload], bf16=race.bf16)
    batches = iter(workload.batches(dist.get_rank(), (WARMUP + race.steps) * race.accumulation))
    engine = ZeroEngine(workload.model(), setting.config(workload, race.accumulation))
    seconds, losses = [], []

    def train(steps: int) -> None:
        for _ in range(steps):
            start, total = time.perf_counter(), 0.0
            for _ in range(race.accumulation):
                loss = workload.loss(engine, next(batches))
                engine.backward(loss)
                engine.step()
                total += loss.item()
            seconds.append(time.perf_counter() - start)
            losses.append(total / race.accumulation)

    def traffic() -> tuple[int, int]:
        engine.fence()
        return engine.stats().internode_bytes, link_bytes()

    train(WARMUP)
    before = traffic()
    train(race.steps)
    counted, crossed = ((b - a) / race.steps for a, b in zip(before, traffic(), strict=True))
    engine.destroy()
    return {"seconds": seconds[WARMUP:], "losses": losses, "counted": counted, "crossed": crossed}


def main(encoded: str) -> None:
    race = Race(**json.loads(encoded))
    dist.init_process_group("gloo")
    for index in range(race.rounds):
        for name in race.only:
            ranks: list[Any] = [None] * dist.get_world_size()
            dist.all_gather_object(ranks, measure(SETTINGS[name], race))
            if dist.get_rank() == 0:
                Path("unfinished").write_text(json.dumps(ranks))
                Path("unfinished").rename(f"{index}-{name}.json")
            gc.collect()
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
