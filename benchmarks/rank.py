"""One rank of one run: train, time every step, and leave the measurements in a file."""

import json
import os
import resource
import sys
import time
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from benchmarks.contestants import CONTESTANTS, NVME_PATH, PROBES, Contestant
from benchmarks.workloads import WORKLOADS, Workload


def peak_rss() -> int:
    """The most bytes that this process has had resident, libraries and set-up included."""
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak if sys.platform == "darwin" else peak * 1024


def measure(contestant: Contestant, workload: Workload, steps: int) -> dict[str, Any]:
    """Steps run back to back: a barrier between them would let deferred work finish untimed."""
    batches = workload.batches(dist.get_rank(), steps)
    step = contestant.prepare(workload.model(), workload)
    setup_peak_bytes = peak_rss()
    dist.barrier()

    seconds, losses = [], []
    for batch in batches:
        start = time.perf_counter()
        losses.append(step(batch).item())
        seconds.append(time.perf_counter() - start)
    return {
        "seconds": seconds,
        "losses": losses,
        "peak_bytes": peak_rss(),
        "setup_peak_bytes": setup_peak_bytes,
    }


def main(contestant: str, workload: str, steps: str, folder: str, swap: str) -> None:
    os.environ[NVME_PATH] = swap
    rank, ranks = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    torch.set_num_threads(1)
    store = dist.FileStore(str(Path(folder, "store")), ranks)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=ranks)
    measured = measure((CONTESTANTS | PROBES)[contestant], WORKLOADS[workload], int(steps))
    Path(folder, f"{rank}.json").write_text(json.dumps(measured))
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
