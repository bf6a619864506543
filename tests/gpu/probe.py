"""Whether two ranks can use NCCL here, on one GPU if there is no other.

It uses torch's collectives alone, so that a fault of the engine's cannot pass for one of NCCL's.
"""

import os
import sys
import time

import torch
import torch.distributed as dist

from benchmarks.gpu.plan import PROBE
from benchmarks.harness.notes import Note, record
from zeroimpl.testing import RankError, run

SECONDS = 60
ROUNDS = 10


def collectives(device):
    """Return the seconds for one collective, with two communicators in use as in the engine."""
    groups = dist.group.WORLD, dist.new_group()
    times = []
    for _ in range(1 + ROUNDS):  # The first connects.
        start = time.perf_counter()
        values = [torch.full((4099,), 1.0 + dist.get_rank(), device=device) for _ in groups]
        pairs = zip(values, groups, strict=True)
        for work in [dist.all_reduce(one, group=group, async_op=True) for one, group in pairs]:
            work.wait()
        assert all(one.eq(3).all() for one in values), "the sum is wrong"
        times.append(time.perf_counter() - start)
    return sum(times[1:]) / ROUNDS / len(groups)


def probe(device="cuda"):
    """Return a note whose value is 1 if NCCL works. Without a GPU, it tries gloo on the CPU."""
    backend, where = ("nccl", "cuda") if device == "cuda" else ("gloo", "cpu")
    try:
        seconds = max(run(collectives, 2, where, timeout=SECONDS, backend=backend))
    except RankError as error:
        text = f"two ranks cannot use {backend}, so ranks on one GPU fall back to gloo.\n{error}"
        return Note("measured", text, 0)
    return Note(
        "measured", f"two ranks can use {backend}, at {seconds * 1e3:.1f} ms a collective", 1
    )


if __name__ == "__main__":
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # as in conftest.py
    record(PROBE, note := probe(sys.argv[1]))
    print(note.text)
