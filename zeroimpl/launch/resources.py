"""Find this host's GPUs and cores, and divide them among the ranks."""

import os
from contextlib import suppress
from pathlib import Path

import psutil

from zeroimpl.launch.job import Job, LaunchError

_CGROUP = Path("/sys/fs/cgroup")
_QUOTAS = (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"])


def visible_gpus() -> list[int]:
    """Return the GPUs' numbers in CUDA_VISIBLE_DEVICES, or 0, 1, ... if it has no numbers."""
    import torch

    count = torch.cuda.device_count()
    names = _visible_names()[:count]
    return list(map(int, names)) if "".join(names).isdecimal() else list(range(count))


def claim_gpus(job: Job) -> None:
    """Check that the job's GPUs exist, and hide the others. Without GPUs, do nothing."""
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
    """Count the physical cores that the affinity mask and a container's CPU quota allow."""
    cores = max(1, _physical(len(_allowed_cpus())))
    return min(cores, _quota() or cores)


def threads_per_rank(ranks: int) -> int:
    return max(1, usable_cores() // ranks)


def threads_per_task(tasks: int) -> int:
    """Return a task's share of the cores. srun or mpirun may have bound it to that already."""
    return max(1, min(usable_cores(), _physical(os.cpu_count() or 1) // tasks))


def divide_cores(cores: list[int], ranks: int) -> list[list[int]]:
    """Give each rank an equal run of `cores`, or of all physical cores if that is empty."""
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
    """Convert a number of logical CPUs into physical cores."""
    logical = os.cpu_count() or 1
    return cpus * (psutil.cpu_count(logical=False) or logical) // logical


def _quota() -> int | None:
    """Return the cgroup's CPU quota in whole cores, from cgroup v2 or v1, if there is one."""
    for names in _QUOTAS:
        with suppress(OSError, ValueError):  # no limit is set
            quota, period = map(int, " ".join((_CGROUP / n).read_text() for n in names).split())
            if quota > 0:
                return max(1, quota // period)
    return None
