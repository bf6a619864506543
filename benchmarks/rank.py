"""One rank of one run: do a job, by default timed training, and leave its result in a file."""

import faulthandler
import json
import os
import pkgutil
import resource
import signal
import sys
import time
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from benchmarks.candidates import CANDIDATES
from benchmarks.contestants import EVERYONE, NVME_PATH, Contestant
from benchmarks.gathered import Gathered
from benchmarks.launch import FAKE_RANKS
from benchmarks.workloads import WORKLOADS, Workload


def peak_rss() -> int:
    """The most bytes that this process has had resident, libraries and set-up included."""
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak if sys.platform == "darwin" else peak * 1024


def measure(
    contestant: Contestant, workload: Workload, steps: int, device: str = "cpu"
) -> dict[str, Any]:
    """Steps run back to back: a barrier between them would let deferred work finish untimed."""
    batches = [batch.to(device) for batch in workload.batches(dist.get_rank(), steps)]
    model = workload.model(device)
    step = contestant.prepare(model, workload)
    gathered = Gathered(model, step, contestant, workload)
    setup_peak_bytes = peak_rss()
    if device == "cuda":  # the whole model was built there, whatever the contestant keeps of it
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
    dist.barrier()

    seconds, losses = [], []
    for batch in batches:
        start = time.perf_counter()
        losses.append(step(batch).item())
        seconds.append(time.perf_counter() - start)
        print(f"step {len(losses)}: loss {losses[-1]:.4f}, {seconds[-1]:.3f} s")
    return {
        "gathered": gathered.checked_share(),
        "seconds": seconds,
        "losses": losses,
        "peak_bytes": peak_rss(),
        "setup_peak_bytes": setup_peak_bytes,
        "peak_device_bytes": torch.cuda.max_memory_allocated() if device == "cuda" else 0,
    }


def simulation(device: str, contestant: Contestant) -> AbstractContextManager[Any]:
    """Only zeroimpl knows the simulated device. In a rehearsal, its peers run on the CPU."""
    if device != "simulated" or contestant.package != "zeroimpl":
        return nullcontext()
    sys.path.append(str(Path(__file__).resolve().parent.parent / "tests/support"))
    from simulated import simulated

    return simulated()


def train(name: str, workload: str, steps: int, device: str) -> dict[str, Any]:
    contestant, where = (EVERYONE | CANDIDATES)[name], "cuda" if device == "cuda" else "cpu"
    with simulation(device, contestant):
        return measure(contestant, WORKLOADS[workload], steps, where)


def join(backend: str, folder: str) -> None:
    rank, ranks = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    if backend == "fake":
        from torch.testing._internal.distributed.fake_pg import FakeStore

        store, ranks = FakeStore(), FAKE_RANKS
    else:
        store = dist.FileStore(str(Path(folder, "store")), ranks)
    dist.init_process_group(backend, store=store, rank=rank, world_size=ranks)


def main(function: str, arguments: str, device: str, backend: str, folder: str, swap: str) -> None:
    faulthandler.register(signal.SIGUSR1, all_threads=False)  # sent to a rank that overruns
    os.environ[NVME_PATH] = swap
    torch.set_num_threads(int(os.environ["OMP_NUM_THREADS"]))
    if device == "cuda":
        torch.cuda.set_device(int(os.environ["RANK"]) % torch.cuda.device_count())
    join(backend, folder)
    measured = pkgutil.resolve_name(function)(*json.loads(arguments))
    Path(folder, f"{dist.get_rank()}.json").write_text(json.dumps(measured))
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
