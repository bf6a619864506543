"""The command that a rank runs, and the environment that it gets."""

import os
import shutil
import sys
from pathlib import Path
from typing import NoReturn

from zeroimpl.cluster import Task
from zeroimpl.distributed import environment
from zeroimpl.distributed.network import choose_interface
from zeroimpl.launch import rank, resources
from zeroimpl.launch.job import Job, LaunchError

_STARTUP = str(Path(__file__).with_name("startup"))


def command_head(job: Job) -> list[str]:
    """Return a rank's command up to the script's arguments. Raise if the script is missing."""
    if job.interpreter is None:
        if not shutil.which(job.script):
            raise LaunchError(
                f"--no_python: {job.script} is no executable on the PATH. "
                "For a file in this directory, write ./NAME and allow it to be executed."
            )
        return [job.script]
    if "-m" not in job.interpreter and not os.path.exists(job.script):
        raise LaunchError(f"There is no script {job.script} in {os.getcwd()}.")
    return [os.environ.get("PYTHON_EXEC", sys.executable), *job.interpreter, job.script]


def prepare_environment(job: Job, threads: int) -> None:
    """Set this process's variables and limits, which the ranks inherit."""
    environment.raise_open_file_limit()
    environment.order_nccl_launches()
    if job.one_host:
        environment.keep_to_loopback()
    if not os.environ.get("OMP_NUM_THREADS"):
        os.environ["OMP_NUM_THREADS"] = str(threads)
    if job.as_deepspeed:
        os.environ["PYTHONPATH"] = os.pathsep.join(
            filter(None, [_STARTUP, os.environ.get("PYTHONPATH")])
        )


def run_as_task(job: Job, task: Task) -> NoReturn:
    """Execute the script in this process, which srun or mpirun has started and supervises."""
    head = command_head(job)
    prepare_environment(job, resources.threads_per_task(task.local_size))
    for name in job.torchrun.keys() & {"master_addr", "master_port"}:
        os.environ[name.upper()] = str(job.torchrun[name])
    for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"):
        os.environ.pop(name, None)  # A batch script exports the same value to every task.
    task.export()
    if not job.one_host:
        choose_interface(os.environ["MASTER_ADDR"])
    rank.exec_script(head, job.arguments, job.local_rank_argument)
