"""A task of srun or mpirun works out its rank from its launcher's variables."""

import os
import pty
import shlex
import subprocess
import sys
from types import SimpleNamespace

import pytest
from launching import BATCH_SCRIPT, ROOT, open_mpi, srun

from zeroimpl import cluster


def mpich(*values):
    names = ("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS")
    return dict(zip(names, map(str, values), strict=True))


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        (srun(), "17 20 1 4 gpu08"),
        (srun() | {"SLURM_PTY_PORT": "4000"}, "17 20 1 4 gpu08"),  # srun inside salloc
        (srun(0, 2, 0, 0, "1(x2)") | {"SLURM_GTIDS": "0"}, "0 2 0 1 gpu08"),
        (srun(nodes="r[3-4]-n[07,09],x"), "17 20 1 4 r3-n07"),
        (srun(nodes="a-1,b[2-3]"), "17 20 1 4 a-1"),
        (srun() | {"PMI_RANK": "17", "PMI_SIZE": "20"}, "17 20 1 4 gpu08"),
        (srun() | {"WORLD_SIZE": "20", "MASTER_ADDR": "head"}, "17 20 1 4 head"),
        (srun() | open_mpi(2, 3, 2, 3), "2 3 2 3 127.0.0.1"),
        (mpich(5, 8, 1, 4) | {"MASTER_ADDR": "head"}, "5 8 1 4 head"),
    ],
)
def test_a_task_gets_torchs_variables(variables, expected, monkeypatch):
    monkeypatch.setattr(os, "environ", dict(variables))
    assert cluster.local_rank() == int(expected.split()[2])
    cluster.task_as_rank().export()
    names = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "MASTER_ADDR")
    assert " ".join(os.environ[name] for name in names) == expected


@pytest.mark.parametrize(
    "variables",
    [
        BATCH_SCRIPT,
        srun(0, 2, 0, 0, "2") | {"SLURM_GTIDS": "0"},  # a batch script, submitted from a step
        srun() | {"WORLD_SIZE": "1"},
        srun() | {"WORLD_SIZE": "160", "RANK": "3"},
        open_mpi(0, 1, 0, 1),
    ],
)
def test_a_process_that_is_no_rank_waits_for_no_other_task(variables, monkeypatch):
    monkeypatch.setattr(os, "environ", variables)
    assert cluster.task_as_rank() is None


@pytest.mark.parametrize(
    ("script", "on_terminal", "is_rank"),
    [
        ("set -m; CHECK; true", True, False),  # job control, as at the prompt of srun --pty bash
        ("CHECK; true", True, True),  # srun --pty job.sh
        ("set -m; CHECK; true", False, True),  # a later srun, which has inherited the variable
        ("CHECK prompt", True, False),  # srun --pty python
        ("SLURM_TASK_PID=99999999 CHECK", True, False),  # in a container
        ("SLURM_TASK_PID=99999999 CHECK", False, True),
    ],
)
def test_task_0_is_alone_only_at_a_prompt(script, on_terminal, is_rank):
    code = "import sys, zeroimpl.cluster as c; sys.argv[1:] and setattr(sys, 'ps1', '>')"
    check = shlex.join([sys.executable, "-c", f"{code}; print(c.this_task() is not None)"])
    script = f"export SLURM_TASK_PID=$$; {script.replace('CHECK', check)}"
    variables = srun(0, 2, 0, 0, "2") | {"SLURM_PTY_PORT": "4000", "PYTHONPATH": str(ROOT)}
    ours, theirs = pty.openpty()
    with open(ours), open(theirs) as terminal:
        answer = subprocess.check_output(
            ["setsid", "--wait", *(["--ctty"] * on_terminal), "bash", "-c", script],
            stdin=terminal if on_terminal else subprocess.DEVNULL,
            env=variables | {"PATH": os.environ["PATH"]},
            text=True,
        )
    assert answer == f"{is_rank}\n"


def test_mpiexec_that_hides_the_number_of_ranks_is_refused(monkeypatch):
    variables = {"PMI_ID": "1", "PMI_PORT": "a:1", "MPI_LOCALRANKID": "1", "MPI_LOCALNRANKS": "2"}
    monkeypatch.setattr(os, "environ", variables)
    with pytest.raises(ConnectionError, match="Leave out its -pmi-port"):
        cluster.this_task()
    variables["WORLD_SIZE"] = "2"
    assert cluster.this_task() is None


def test_tasks_agree_on_a_port_and_jobs_do_not(monkeypatch):
    def port(variables, *chosen):
        monkeypatch.setattr(os, "environ", variables)
        cluster.this_task().export(*chosen)
        return variables["MASTER_PORT"]

    assert port(srun()) == port(srun(0, 20, 0, 0))
    others = [port(srun() | {name: "9"}) for name in ("SLURM_JOB_ID", "SLURM_STEP_ID")]
    assert len({port(srun()), *others}) == 3
    assert (port(srun(), 123), port(srun() | {"MASTER_PORT": "5"}, 123)) == ("123", "5")


def test_mpirun_on_several_hosts_needs_an_address_or_mpi4py(monkeypatch):
    monkeypatch.setattr(os, "environ", open_mpi(5, 8, 1, 4))
    monkeypatch.setitem(sys.modules, "mpi4py", None)
    with pytest.raises(ConnectionError, match="-x MASTER_ADDR=HOST"):
        cluster.this_task().export()
    mpi = SimpleNamespace(COMM_WORLD=SimpleNamespace(bcast=lambda own: "head"))
    monkeypatch.setitem(sys.modules, "mpi4py", SimpleNamespace(MPI=mpi))
    assert cluster.this_task().address() == "head"
