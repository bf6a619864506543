"""Find this process's rank under Slurm's `srun` or an `mpirun`, and set torchrun's variables.

Those launchers call each process that they start a task, and describe it in variables of their own.
`this_task` reads these, and `Task.export` translates them into RANK, WORLD_SIZE and the rest, which
`torch.distributed` reads. This needs no MPI library.
"""

import os
import re
import socket
import sys
import zlib
from typing import NamedTuple

import psutil

DEFAULT_PORT = 29500
LOOPBACK = "127.0.0.1"

_MPI_VARIABLES = [  # in the order of Task's fields
    [f"{prefix}_COMM_WORLD_{name}" for name in ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE")]
    for prefix in ("OMPI", "MV2")
] + [["PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"]]  # MPICH and Intel MPI
_JOB_PORTS = range(20000, 29000)  # below the kernel's range of ephemeral ports


class Task(NamedTuple):
    """One of the processes that `starter`, which is "srun" or "mpirun", has started."""

    starter: str
    rank: int
    size: int
    local_rank: int
    local_size: int

    def address(self) -> str:
        """Return the host of task 0. Every task must call it, since it may broadcast over MPI."""
        if address := os.environ.get("MASTER_ADDR"):
            return address
        if self.local_size == self.size:
            return LOOPBACK
        if self.starter == "srun":
            return _first_host(os.environ["SLURM_STEP_NODELIST"])
        return _ask_mpi_for_the_first_host()

    def port(self) -> int:
        """Return MASTER_PORT, or a port derived from the job's ID, so that jobs seldom collide."""
        if port := os.environ.get("MASTER_PORT"):
            return int(port)
        names = ("SLURM_JOB_ID", "SLURM_STEP_ID") if self.starter == "srun" else ("PMIX_NAMESPACE",)
        job = ".".join(os.environ[name] for name in names if name in os.environ)
        return _JOB_PORTS[zlib.crc32(job.encode()) % len(_JOB_PORTS)] if job else DEFAULT_PORT

    def export(self, port: int = DEFAULT_PORT) -> None:
        """Set those of torchrun's variables that are not set yet."""
        variables = {
            "MASTER_ADDR": self.address(),
            "MASTER_PORT": self.port() if port == DEFAULT_PORT else port,
            "RANK": self.rank,
            "WORLD_SIZE": self.size,
            "LOCAL_RANK": self.local_rank,
            "LOCAL_WORLD_SIZE": self.local_size,
        }
        for name, value in variables.items():
            os.environ.setdefault(name, str(value))


def this_task() -> Task | None:
    """Return None unless this process is one of several that srun or mpirun has started."""
    task = _mpi_task() or _slurm_task()  # mpirun starts its own daemons with srun
    return task if task and task.size > 1 else None


def task_as_rank() -> Task | None:
    """Return this task, unless WORLD_SIZE shows that the ranks are not the tasks themselves."""
    task = this_task()
    return task if task and os.environ.get("WORLD_SIZE") in (None, str(task.size)) else None


def local_rank() -> int:
    """Return this rank's index on its host, under any launcher."""
    if "LOCAL_RANK" in os.environ:
        return int(os.environ["LOCAL_RANK"])
    return task.local_rank if (task := this_task()) else 0


def local_size() -> int:
    """Return the number of ranks on this host, or 1 if the launcher does not tell."""
    if os.environ.get("LOCAL_WORLD_SIZE", "").isdecimal():
        return int(os.environ["LOCAL_WORLD_SIZE"])
    return task.local_size if (task := this_task()) else 1


def _mpi_task() -> Task | None:
    for names in _MPI_VARIABLES:
        if all(name in os.environ for name in names):
            return Task("mpirun", *(int(os.environ[name]) for name in names))
    if {"MPI_LOCALRANKID", "PMI_ID"} <= os.environ.keys() and "WORLD_SIZE" not in os.environ:
        raise ConnectionError(
            "mpiexec has not told this process how many ranks there are. Leave out its -pmi-port, "
            "or set RANK, WORLD_SIZE, LOCAL_RANK and MASTER_ADDR."
        )
    return None


def _slurm_task() -> Task | None:
    """Return this process as a task of an `srun` step, if it is one.

    SLURM_PROCID does not tell: a batch script and an interactive shell have it too, and no peers to
    wait for.
    """
    if "SLURM_STEP_NUM_TASKS" not in os.environ or _is_typed_at_a_prompt():
        return None
    names = ("PROCID", "STEP_NUM_TASKS", "LOCALID", "NODEID")
    rank, size, local, node = (int(os.environ[f"SLURM_{name}"]) for name in names)
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", os.environ["SLURM_STEP_TASKS_PER_NODE"])  # 8(x2),4
    per_node = [int(tasks) for tasks, nodes in runs for _ in range(int(nodes or 1))]
    if per_node[node] > 1 and os.environ.get("SLURM_GTIDS") == "0":
        # A batch script inherits the variables of the step from which it was submitted. But
        # SLURM_GTIDS, the list of the node's tasks, is set anew, and then has only one task.
        return None
    return Task("srun", rank, size, local, per_node[node])


def _is_typed_at_a_prompt() -> bool:
    """Tell whether this process was started from the interactive shell of `srun --pty`.

    Only task 0 of such a step has the terminal, so the other tasks do not run what is typed there.
    SLURM_PTY_PORT alone does not say so: every later srun inherits it from the shell, and
    `srun --pty python train.py` does run on all tasks. So look at the task's own process. An
    interactive shell has a terminal, and runs each command in a process group other than its own.
    """
    if "SLURM_PTY_PORT" not in os.environ or os.environ["SLURM_PROCID"] != "0":
        return False
    try:
        task = psutil.Process(int(os.environ["SLURM_TASK_PID"]))
        is_python_prompt = hasattr(sys, "ps1")
        return bool(task.terminal()) and (is_python_prompt or os.getpgid(task.pid) != os.getpgrp())
    except (psutil.Error, OSError):  # A container with its own process IDs hides the task.
        return os.isatty(0)


def _first_host(node_list: str) -> str:
    """Return the first host of a Slurm list: `rack[1-2]-gpu[07,09],login` gives rack1-gpu07."""
    return re.sub(r"\[([^],-]+)[^]]*\]", r"\1", node_list).partition(",")[0]


def _ask_mpi_for_the_first_host() -> str:
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:  # the second if it finds no MPI library
        raise ConnectionError(
            "mpirun has started ranks on several hosts, and does not tell them where rank 0 is. "
            "Name its host with `-x MASTER_ADDR=HOST` (Open MPI) or `-genv MASTER_ADDR HOST` "
            f"(MPICH), or install mpi4py ({error})."
        ) from None
    return MPI.COMM_WORLD.bcast(socket.gethostname())
