"""The ranks' side of test_slurm.py and test_loopback.py: python one_host_job.py [OPTION ...]

Each rank trains against plain PyTorch, and then writes what it has seen to seen.RANK.
"""

import gc
import json
import os
import resource
import sys
from pathlib import Path

import psutil

NOT_OF_THE_JOB = ("slurm", "srun", "salloc", "sbatch")


def listening():
    """List the addresses at which any process of this host listens, but for Slurm's own."""
    sockets = [one for one in psutil.net_connections() if one.status == "LISTEN"]
    ours = (one for one in sockets if not psutil.Process(one.pid).name().startswith(NOT_OF_THE_JOB))
    return sorted({one.laddr.ip for one in ours})


def seen_by_ranks(folder):
    """Return the reports of the last job, and remove them."""
    paths = sorted(folder.glob("seen.*"))
    reports = [json.loads(path.read_text()) for path in paths]
    for path in paths:
        path.unlink()
    return reports


def main(*options):
    import torch
    import torch._dynamo
    import torch.distributed as dist
    from models import LanguageModel, language_loss
    from oracle import Twins, assert_released, config

    from zeroimpl import ZeroEngine
    from zeroimpl.compat.distributed import init_distributed

    gc.freeze()  # The collections at exit would run even so.
    if "own-group" in options:
        dist.init_process_group("gloo")
    for url in (option for option in options if "://" in option):
        init_distributed(init_method=url, rank=int(os.environ["NUMBER"]), world_size=2)
    ZeroEngine(torch.nn.Linear(1, 1), {})  # finds the other ranks
    rank, first_attempt = dist.get_rank(), os.environ.get("TORCHELASTIC_RESTART_COUNT", "0") == "0"
    if "fail" in options and rank == 1 and first_attempt:
        raise RuntimeError("rank 1 fails")

    torch.manual_seed(0)
    twins = Twins(LanguageModel(layers=2), config(3)).train(language_loss)
    assert_released(twins.engine)
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    report = {
        "place": f"{rank} of {dist.get_world_size()}",
        "listening": listening(),
        "nccl": [os.environ.get(f"NCCL_{n}") for n in ("SOCKET_IFNAME", "LAUNCH_ORDER_IMPLICIT")],
        "files": soft == hard,
    }
    Path(f"seen.{rank}.{os.getpid()}").write_text(json.dumps(report))
    dist.barrier()


if __name__ == "__main__":
    gc.disable()  # Collecting among torch's objects takes a quarter of a rank's time.
    main(*sys.argv[1:])
