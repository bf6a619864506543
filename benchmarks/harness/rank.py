"""The program of one rank: join the process group, call a job, and write its result to a file."""

import faulthandler
import json
import os
import pkgutil
import resource
import signal
import sys
from pathlib import Path

import torch
import torch.distributed as dist

from benchmarks.harness.launch import FAKE_RANKS, SWAP_VARIABLE


def peak_rss() -> int:
    """The most bytes that this process has had resident, libraries and set-up included."""
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak if sys.platform == "darwin" else peak * 1024


def memory_status(field: str) -> int:
    """A field of Linux's /proc/self/status in bytes: VmRSS is resident now, and VmHWM its peak."""
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) * 1024 for line in lines if line.startswith(f"{field}:"))


def reset_peak_memory() -> None:
    """Set VmHWM to the memory that is resident now."""
    Path("/proc/self/clear_refs").write_text("5")


def init_process_group(backend: str, folder: str) -> None:
    rank, ranks = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    if backend == "fake":
        from torch.testing._internal.distributed.fake_pg import FakeStore

        store, ranks = FakeStore(), FAKE_RANKS
    else:
        store = dist.FileStore(str(Path(folder, "store")), ranks)
    dist.init_process_group(backend, store=store, rank=rank, world_size=ranks)


def main(function: str, arguments: str, device: str, backend: str, folder: str, swap: str) -> None:
    faulthandler.register(signal.SIGUSR1, all_threads=False)  # sent to a rank that times out
    os.environ[SWAP_VARIABLE] = swap
    torch.set_num_threads(int(os.environ["OMP_NUM_THREADS"]))
    if device == "cuda":
        torch.cuda.set_device(int(os.environ["RANK"]) % torch.cuda.device_count())
    init_process_group(backend, folder)
    measured = pkgutil.resolve_name(function)(*json.loads(arguments))
    Path(folder, f"{dist.get_rank()}.json").write_text(json.dumps(measured))
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
