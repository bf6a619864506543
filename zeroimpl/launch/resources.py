"""This host's GPUs and cores, and each rank's part of them."""

import os
from contextlib import suppress
from pathlib import Path

import psutil

from zeroimpl.launch.job import Job, LaunchError

_CGROUP = Path("/sys/fs/cgroup")
_QUOTAS = (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"])


def visible_gpus() -> list[int]:
    """The GPUs by the numbers that CUDA_VISIBLE_DEVICES has for them, or else counted from 0."""
    import torch

    count = torch.cuda.device_count()
    names = _visible_names()[:count]
    return list(map(int, names)) if "".join(names).isdecimal() else list(range(count))


def claim_gpus(job: Job) -> None:
    """Hide the GPUs that the job is not to use. Without any, slots only count ranks."""
    if not (visible := visible_gpus()):
        return
    if job.ranks_are_gpus and int(job.ranks or 0) > len(visible):
        raise LaunchError(
            f"{job.ranks} ranks need a GPU each, and this host shows {len(visible)}. "
            "Ask for fewer, or check CUDA_VISIBLE_DEVICES."
        )
    if job.gpus is not None:
        if absent := sorted(set(job.gpus) - set(visible)):
            raise LaunchError(
                f"GPU {absent[0]} is not among those that this host shows, {visible}. "
                "Choose others, or check CUDA_VISIBLE_DEVICES."
            )
        names = dict(zip(visible, _visible_names(), strict=False))
        os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(names.get(n, str(n)) for n in job.gpus)


def usable_cores() -> int:
    """Physical cores, as far as the affinity mask and a container's quota allow their use."""
    cores = max(1, _physical(len(_allowed_cpus())))
    return min(cores, _quota() or cores)


def threads_per_rank(ranks: int) -> int:
    return max(1, usable_cores() // ranks)


def threads_per_task(tasks: int) -> int:
    """srun and mpirun may have bound this task to its part of the cores already."""
    return max(1, min(usable_cores(), _physical(os.cpu_count() or 1) // tasks))


def divide_cores(cores: list[int], ranks: int) -> list[list[int]]:
    """Give each rank as many of `cores`, or of all cores if there are none."""
    if not hasattr(os, "sched_setaffinity"):
        raise LaunchError("--bind_cores_to_rank needs Linux.")
    allowed = _allowed_cpus()
    if absent := sorted(set(cores) - set(allowed)):
        raise LaunchError(f"--bind_core_list: this process may not use core {absent[0]}.")
    cores = cores or _one_thread_of_each_core(allowed)
    if not (each := len(cores) // ranks):
        raise LaunchError(f"--bind_cores_to_rank: {ranks} ranks cannot share {len(cores)} core(s).")
    return [cores[rank * each :][:each] for rank in range(ranks)]


def _visible_names() -> list[str]:
    return os.environ.get("CUDA_VISIBLE_DEVICES", "").replace(",", " ").split()


def _allowed_cpus() -> list[int]:
    if hasattr(os, "sched_getaffinity"):
        return sorted(os.sched_getaffinity(0))
    return list(range(os.cpu_count() or 1))


def _one_thread_of_each_core(cpus: list[int]) -> list[int]:
    first: dict[str, int] = {}
    for cpu in cpus:
        siblings = Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list")
        first.setdefault(siblings.read_text() if siblings.exists() else str(cpu), cpu)
    return list(first.values())


def _physical(cpus: int) -> int:
    logical = os.cpu_count() or 1
    return cpus * (psutil.cpu_count(logical=False) or logical) // logical


def _quota() -> int | None:
    for names in _QUOTAS:
        with suppress(OSError, ValueError):  # no limit is set
            quota, period = map(int, " ".join((_CGROUP / n).read_text() for n in names).split())
            if quota > 0:
                return max(1, quota // period)
    return None
