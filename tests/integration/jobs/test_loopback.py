"""However it is started, a job on one host listens on the loopback only.

The host's name resolves to a real interface, which gloo and torch's stores would otherwise use.
"""

import pytest
from launching import open_mpi
from one_host_job import seen_by_ranks
from private_host import ADDRESS, JOB, NAME, PYTHON, RUN, assert_one_closed_job, private_host

pytestmark = pytest.mark.slow

BY_HAND = "WORLD_SIZE=2 RANK=$n MASTER_PORT=2000 MASTER_ADDR="
MPIRUN = " ".join(f"{name}={value}" for name, value in open_mpi("$n", 2, "$n", 2).items())
TESTING = """
import one_host_job, zeroimpl.testing
if __name__ == "__main__":
    print(zeroimpl.testing.run(one_host_job.listening, 2))
"""


@pytest.fixture
def host(tmp_path):
    with private_host(tmp_path) as host:
        yield host


def twice(variables, options=""):
    start = f"{variables} {PYTHON} {JOB} {options}"
    return f"n=0; {start} & n=1; {start} && wait $!"


@pytest.mark.parametrize(
    ("line", "ranks"),
    [
        pytest.param(f"{PYTHON} {JOB}", 1, id="python"),
        pytest.param(
            f"{RUN} --nproc-per-node 2 --master_addr {NAME} --master_port 2000 --max-restarts 1 "
            f"{JOB} own-group fail",
            2,
            id="zeroimpl run, restarted, with the script's group",
        ),
        pytest.param(twice(MPIRUN), 2, id="mpirun"),
        pytest.param(twice(f"{BY_HAND}localhost"), 2, id="by hand"),
        pytest.param(twice("NUMBER=$n", "tcp://localhost:2000"), 2, id="init_method"),
    ],
)
def test_nothing_listens_beyond_the_loopback(line, ranks, host):
    host.run(line)
    assert_one_closed_job(host.folder, ranks)


def test_ranks_that_may_be_on_other_hosts_can_be_reached(host):
    host.run(twice(f"{BY_HAND}{NAME}"))
    reports = seen_by_ranks(host.folder)
    assert [report["nccl"] for report in reports] == [[None, "1"]] * 2
    assert all({"::", ADDRESS} <= set(report["listening"]) for report in reports)


def test_the_ranks_of_zeroimpl_testing(host):
    (host.folder / "check.py").write_text(TESTING)
    output = host.run(f"PYTHONPATH=$PYTHONPATH:$(dirname {JOB}) {PYTHON} check.py")
    assert "[['127.0.0.1'], ['127.0.0.1']]" in output


def test_a_trial_of_zeroimpl_tune(host):
    (host.folder / "look.py").write_text(
        "import pathlib, one_host_job, zeroimpl.compat.distributed\n"
        "zeroimpl.compat.distributed.init_distributed()\n"
        "pathlib.Path('listening').write_text(str(one_host_job.listening()))\n"
    )
    tune = f"{PYTHON} -m zeroimpl tune --nproc-per-node 2 look.py"
    host.run(f"PYTHONPATH=$PYTHONPATH:$(dirname {JOB}) {tune}", status=1)  # It makes no step.
    assert (host.folder / "listening").read_text() == "['127.0.0.1']"
