"""Jobs under Slurm's real daemons, on one host. Each compares its training with plain PyTorch."""

import pytest
from one_host_job import seen_by_ranks
from private_host import JOB, NAME, PYTHON, RUN, assert_one_closed_job, private_host
from slurm import start_slurm, type_into

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def host(tmp_path_factory):
    with private_host(tmp_path_factory.mktemp("slurm")) as host:
        start_slurm(host)
        yield host


def submit(host, folder, tasks, line, through="{}"):
    """Run a batch script to its end. `sbatch --wait` would look only every half minute."""
    (folder / "job.sh").write_text(f"#!/bin/bash\n{line} && touch succeeded\n")
    sbatch = through.format(f"sbatch --output batch --ntasks {tasks} job.sh")
    host.run(f'{sbatch} && while [ -n "$(squeue --noheader)" ]; do sleep 0.3; done', folder)
    assert (folder / "succeeded").exists(), (folder / "batch").read_text()


@pytest.mark.parametrize(
    ("tasks", "line"),
    [
        (2, f"export MASTER_ADDR={NAME}; srun {PYTHON} {JOB}"),
        (1, f"srun {RUN} --nproc-per-node 2 {JOB}"),
        (2, f"srun {RUN} --nproc-per-node 1 {JOB}"),
        (2, f"srun {RUN} --nproc-per-node 1 --max-restarts 1 {JOB}"),
    ],
    ids=["python", "one agent", "two agents", "two agents that may restart"],
)
def test_sbatch_gives_one_job_of_two_ranks(tasks, line, host, tmp_path):
    submit(host, tmp_path, tasks, line)
    assert_one_closed_job(tmp_path, 2)


@pytest.mark.parametrize(
    ("command", "typed", "ranks"),
    [
        pytest.param("salloc -n 2", f"srun {PYTHON} {JOB}", 2, id="salloc, srun python"),
        pytest.param("salloc -n 2", f"srun {RUN} {JOB}", 2, id="salloc, srun zeroimpl run"),
        pytest.param("salloc -n 2", f"{PYTHON} {JOB}", 1, id="salloc, python"),
        pytest.param("srun --pty bash", f"{PYTHON} {JOB}", 1, id="a shell, python"),
        pytest.param("srun -n 3 --pty bash", f"{PYTHON} {JOB}", 1, id="3 shells, python"),
        pytest.param(
            "srun -n 3 --pty bash", f"{RUN} --nproc-per-node 2 {JOB}", 2, id="3 shells, an agent"
        ),
        pytest.param(
            "srun -n 3 --pty bash", f"srun --overlap -n 2 {PYTHON} {JOB}", 2, id="3 shells, srun"
        ),
        pytest.param(f"srun -n 2 --pty {PYTHON} {JOB}", None, 2, id="python on the terminal"),
    ],
)
def test_an_interactive_allocation(command, typed, ranks, host, tmp_path):
    status, shown = type_into(host, command, typed, tmp_path)
    assert status == 0, shown
    assert_one_closed_job(tmp_path, ranks)


def test_a_batch_script_does_not_wait_for_the_tasks_of_the_step_that_submitted_it(host, tmp_path):
    submit(host, tmp_path, 2, f"{PYTHON} {JOB}", "srun -n 2 bash -c '[ $SLURM_PROCID = 1 ] || {}'")
    assert_one_closed_job(tmp_path, 1)


def test_a_rank_that_fails_ends_the_other_and_the_job(host, tmp_path):
    """By default, Slurm lets the other tasks run on."""
    output = host.run(f"srun -n 2 {PYTHON} {JOB} fail", tmp_path, status=1)
    assert "RuntimeError: rank 1 fails" in output and "PeerError" in output
    assert seen_by_ranks(tmp_path) == []
