"""Kill a job of two ranks that saves after every step, again and again.

    python killed_jobs.py FOLDER KILLS

Each job resumes from what the last one left, which must be whole and no older than its last
completed save. Ranks are forked from this process, to share the import of torch. It prints the
kills, and how many of them left half a save behind.
"""

import gc
import mmap
import os
import random
import signal
import sys
import time
import traceback
from pathlib import Path

import numpy as np
import torch
import torch._dynamo
import torch.distributed as dist
from counting import build, count, counted

RANKS = 2
LAPS = 2000
"""Past so many steps, the weights would no longer be exact."""


def rank_of_job(rank, job, folder, shared):
    completed, begun = shared[:RANKS], shared[RANKS:]
    oldest = completed.max()
    store = dist.FileStore(str(folder / f"store{job}"), RANKS)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=RANKS)
    engine = build(stage=job % 4, size=20_011, keep_last=1, async_save=job % 3 == 0)
    engine.load_checkpoint(folder / "run")
    assert counted(engine) in (oldest, oldest + 1), (oldest, engine.global_steps)
    completed[rank] = engine.global_steps
    while engine.global_steps < LAPS:
        count(engine)
        begun[rank] += 1
        engine.save_checkpoint(folder / "run", f"step{engine.global_steps // 2}")
        engine.wait_for_checkpoint()
        completed[rank] = engine.global_steps
    signal.pause()


def fork(rank, job, folder, shared):
    if pid := os.fork():
        return pid
    try:
        rank_of_job(rank, job, folder, shared)
    except BaseException:
        traceback.print_exc()
    os._exit(1)


def warm_up(folder):
    """Whatever is imported or built at its first use."""
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    count(engine := build()).save_checkpoint(folder / "warm")
    engine.load_checkpoint(folder / "warm")
    engine.destroy()
    dist.destroy_process_group()


def wait_until_begun(shared, saves):
    """Return the seconds that it took."""
    start = time.monotonic()
    while shared[RANKS:].min() < saves:
        assert not os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT), "a rank failed"
        time.sleep(0.002)
    return time.monotonic() - start


def main(folder, kills):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    warm_up(folder)
    gc.collect()
    gc.freeze()
    shared, in_mid_save = np.frombuffer(mmap.mmap(-1, 16 * RANKS), np.int64), 0
    for job in range(kills + 1):
        shared[RANKS:] = 0
        pids = [fork(rank, job, folder, shared) for rank in range(RANKS)]
        try:
            wait_until_begun(shared, saves=1)
            if job % 5 == 0:  # the others die in their first save, among the last one's remains
                lap = wait_until_begun(shared, saves=2)
            time.sleep(random.uniform(0, 1.5 * lap))
        finally:
            for pid in random.sample(pids, RANKS):
                os.kill(pid, signal.SIGKILL)
                os.waitpid(pid, 0)
        in_mid_save += job < kills and len(list((folder / "run").rglob("*"))) != 3 + RANKS
    assert shared[0] > 0
    print(kills, in_mid_save)


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
