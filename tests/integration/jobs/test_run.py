"""`zeroimpl run` with real processes. Other hosts are played by a stand-in for ssh, on loopback."""

import os
import signal
import socket
import sys

import psutil
import pytest
from launching import PRELUDE, REPORT, ROOT, Bench, is_gone, open_mpi, reserved_port, srun, until

from zeroimpl.launch.resources import usable_cores

AWKWARD = [
    *("--", "", "a b", "$$", "${local_rank}", "$HOME", "`id`", "*", "it's", '{"lr": 1e-3}'),
    *("-h", "--n", "--num_gpus=9", "-m", "--", "--=", "\\n\n", "é", "\udcff"),
]
# Each rank has a worker, and leaves with the status in its first argument when it is told to.
PATIENT = (
    PRELUDE
    + """
import subprocess
worker = subprocess.Popen(["sleep", "600"])
heard = []
for name in ("SIGTERM", "SIGINT", "SIGHUP", "SIGUSR1"):
    signal.signal(signal.Signals[name], lambda n, _: (heard.append(n), note(f"heard{n}-")))
note("ready", [os.getpid(), worker.pid])
await_note(f"leave{rank}")
note("saved", [heard, worker.poll()])
sys.exit(int(sys.argv[1]))
"""
)
SLEEPER = PRELUDE + 'note("ready", os.getpid())\ntime.sleep(600)\n'
SSH = """#!/bin/sh
echo "$@" >> ssh-calls
while [ "$1" != -T ]; do [ "$1" = -G ] && echo hostname 127.0.0.1 && exit; shift; done
[ "$2" = down ] && echo "ssh: no route to down" >&2 && exit 255
exec 3<&0
cd /
env -i PATH="$PATH" TMPDIR="$TMPDIR" CUDA_VISIBLE_DEVICES= HOST="$2" sh -c "$3" <&3 &
wait $!
"""


@pytest.fixture
def bench(tmp_path):
    bench = Bench(tmp_path)
    bench.write("report.py", REPORT)
    bench.write("patient.py", PATIENT)
    bench.write("sleeper.py", SLEEPER)
    yield bench
    bench.close()


@pytest.fixture
def port():
    with reserved_port() as port:
        yield port


@pytest.fixture
def ssh(bench):
    bench.write("bin/ssh", SSH)
    return {"PATH": f"{bench.folder / 'bin'}{os.pathsep}{os.environ['PATH']}"}


def columns(seen, names):
    return [" ".join(rank[name] for name in names.split()) for rank in seen]


def release(bench, *ranks):
    for rank in ranks:
        bench.write(f"leave{rank}", "")


# One host


def test_ranks_get_their_variables_and_the_arguments_as_typed(bench):
    bench.run("--num_gpus 3 report.py", *AWKWARD)
    seen = bench.notes("seen", 3)
    assert all(rank["argv"] == ["report.py", *AWKWARD] for rank in seen)
    names = "RANK LOCAL_RANK WORLD_SIZE LOCAL_SIZE CROSS_RANK CROSS_SIZE OMP_NUM_THREADS"
    threads = max(1, usable_cores() // 3)
    assert columns(seen, names) == [f"{n} {n} 3 3 0 1 {threads}" for n in range(3)]


def test_a_module_a_chosen_port_and_chosen_threads(bench, port):
    bench.run(f"--master_port {port} --module report x", OMP_NUM_THREADS="5")
    (seen,) = bench.notes("seen", 1)
    assert seen["argv"] == [str(bench.folder / "report.py"), "x"]
    assert columns([seen], "MASTER_PORT OMP_NUM_THREADS") == [f"{port} 5"]


@pytest.mark.parametrize("flags", ["", "--max-restarts 1"])
def test_a_port_that_is_taken(flags, bench):
    with socket.create_server(("127.0.0.1", 0)) as server:
        output = bench.run(f"{flags} --master_port {server.getsockname()[1]} report.py", status=1)
    assert "port is taken" in output and "--master_port" in output


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("typo.py", "There is no script typo.py in"),
        ("--no_python report.py", "write ./NAME"),
        ("--max-restarts often report.py", "invalid int value: 'often'"),
        ("--tee 9 report.py", "torchrun: 9 does not match"),
        ("--nproc-per-node many report.py", "nproc_per_node value: many"),
        ("--bind_core_list 99999 report.py", "may not use core 99999"),
    ],
)
def test_a_mistake_starts_nothing(flags, message, bench):
    assert message in bench.run(flags, status=1)
    assert not list(bench.folder.glob("seen*"))


@pytest.mark.parametrize(
    ("end", "status", "message"),
    [
        ("sys.exit(7)", 7, "Rank 1 exited with status 7."),
        ("os.kill(os.getpid(), 9)", 137, "Rank 1 was ended by SIGKILL. The usual cause"),
    ],
)
def test_the_first_failure_gives_the_status_and_ends_the_others(end, status, message, bench):
    bench.write("fail.py", f"{PRELUDE}if rank:\n await_note('ready0')\n {end}\n{SLEEPER}")
    assert message in bench.run("--nproc-per-node 2 fail.py", status=status)
    assert is_gone(*bench.notes("ready", 1))


def test_each_rank_has_a_log_and_cores_of_its_own(bench):
    cores = sorted(os.sched_getaffinity(0))[:2]
    bench.write("cores.py", "import os; print(*os.sched_getaffinity(0), os.environ['RANK'])")
    flags = f"--num_gpus {len(cores)} --bind_core_list {','.join(map(str, cores))}"
    bench.run(f"{flags} --bind_cores_to_rank --enable_each_rank_log logs cores.py")
    logs = [path.read_text() for path in sorted(bench.folder.glob("logs/**/stdout.log"))]
    assert logs == [f"{core} {rank}\n" for rank, core in enumerate(cores)]


def test_restarted_ranks_do_not_read_what_the_first_ones_left_in_the_store(bench, port):
    bench.write(
        "restart.py",
        PRELUDE
        + """
import torch.distributed as dist
store, _, _ = next(dist.rendezvous("env://"))
note(f"visit{os.environ['TORCHELASTIC_RESTART_COUNT']}-", [store.add("visits", 1), store.port])
sys.exit(os.environ["TORCHELASTIC_RESTART_COUNT"] == "0")
""",
    )
    bench.run(f"--max-restarts 1 --master_port {port} restart.py")
    assert bench.notes("visit0-", 1) == bench.notes("visit1-", 1) == [[1, port]]


@pytest.mark.parametrize(
    "flags",
    ["", "--standalone", "--master_port {port}", "--rdzv-backend c10d --rdzv-endpoint localhost:0"],
)
def test_the_agent_of_one_host_listens_on_the_loopback_only(flags, bench, port):
    command = bench.start(f"{flags.format(port=port)} sleeper.py")
    bench.notes("ready", 1)
    sockets = psutil.Process(command.process.pid).net_connections()
    assert [one.laddr.ip for one in sockets if one.status == "LISTEN"] == ["127.0.0.1"]


@pytest.mark.parametrize(
    "own", [{}, {"NCCL_LAUNCH_ORDER_IMPLICIT": "0", "NCCL_SOCKET_IFNAME": "ib"}]
)
def test_ranks_get_nccls_variables_unless_the_user_has_set_them(own, bench):
    bench.run("report.py", **own)
    (seen,) = bench.notes("seen", 1)
    expected = own or {"NCCL_LAUNCH_ORDER_IMPLICIT": "1", "NCCL_SOCKET_IFNAME": "lo"}
    assert {name: seen.get(name) for name in expected} == expected


# Signals


@pytest.mark.parametrize(
    ("number", "status"), [(signal.SIGTERM, 0), (signal.SIGINT, 5), (signal.SIGHUP, 0)]
)
def test_a_signal_leaves_ranks_time_to_save_and_their_workers_alive(number, status, bench):
    command = bench.start(f"--nproc-per-node 2 --max-restarts 3 patient.py {status}")
    pids = bench.notes("ready", 2)
    command.signal(signal.SIGUSR1)
    bench.notes(f"heard{signal.SIGUSR1:d}-", 2)
    command.signal(number)
    bench.notes(f"heard{number:d}-", 2)
    command.signal(signal.SIGTERM)  # as a scheduler may, a second time
    release(bench, 0)
    until(lambda: is_gone(pids[0][0]))
    release(bench, 1)
    assert command.wait() == status, command.output
    assert bench.notes("saved", 2) == [[[signal.SIGUSR1, number], None]] * 2
    assert bench.notes("ready", 2) == pids  # no restart
    until(lambda: all(is_gone(worker) for _, worker in pids))


@pytest.mark.parametrize(
    ("flags", "number", "status"),
    [
        ("", signal.SIGTERM, 143),
        ("--signals-to-handle SIGUSR2", signal.SIGUSR2, 128 + signal.SIGUSR2),
        ("", signal.SIGKILL, -9),
    ],
)
def test_a_script_without_a_handler_ends_as_it_would_alone(flags, number, status, bench):
    command = bench.start(f"--nproc-per-node 2 --max-restarts 3 {flags} sleeper.py")
    pids = bench.notes("ready", 2)
    command.signal(number)
    assert command.wait() == status, command.output
    until(lambda: all(map(is_gone, pids)))


@pytest.mark.parametrize("flags", ["--shutdown-timeout 0.1", ""])
def test_ranks_that_stay_are_killed_by_the_timeout_or_a_second_interrupt(flags, bench):
    command = bench.start(f"{flags} patient.py 0")
    (pids,) = bench.notes("ready", 1)
    command.signal(signal.SIGINT)
    if not flags:
        bench.notes(f"heard{signal.SIGINT:d}-", 1)
        command.signal(signal.SIGINT)
    assert command.wait() == 137
    assert ("--shutdown-timeout allows more" in command.output) == bool(flags)
    until(lambda: all(map(is_gone, pids)))


def test_a_signal_reaches_the_python_behind_a_shell_script(bench):
    bench.write("job.sh", f'#!/bin/sh\n"{sys.executable}" patient.py 0\necho done\n')
    command = bench.start("--no_python ./job.sh")
    bench.notes("ready", 1)
    command.signal(signal.SIGTERM)
    bench.notes(f"heard{signal.SIGTERM:d}-", 1)
    release(bench, 0)
    assert command.wait() == 143  # the shell's
    assert bench.notes("saved", 1)[0][0] == [signal.SIGTERM]


def test_a_signal_ends_the_wait_for_a_host_that_never_comes(bench, port):
    command = bench.start(f"--nnodes 2 --master_addr 127.0.0.1 --master_port {port} report.py")
    until(lambda: "Waiting for 2 hosts" in command.output)
    command.signal(signal.SIGINT)
    assert command.wait() == 130


# The alias


def test_as_deepspeed_reaches_the_script_and_its_children(bench):
    bench.write("own/sitecustomize.py", "import sys; sys.customized = True")
    bench.write("deepspeed/__init__.py", "raise SystemExit('the real DeepSpeed')")
    bench.write(
        "train.py",
        PRELUDE
        + """
import deepspeed, multiprocessing
def look():
    return [__name__, deepspeed.__version__, sys.customized, sys.argv]
if __name__ == "__main__":
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        note("seen", [look(), pool.apply(look)])
""",
    )
    search = os.pathsep.join([str(bench.folder / "own"), str(ROOT)])
    bench.run("--as-deepspeed --num_gpus 2 train.py --lr 1", PYTHONPATH=search)
    for rank, (script, child) in enumerate(bench.notes("seen", 2)):
        same = ["0.20.3+zeroimpl", True, ["train.py", f"--local_rank={rank}", "--lr", "1"]]
        assert (script, child) == (["__main__", *same], ["__mp_main__", *same])


def test_a_script_does_not_start_if_the_alias_fails(bench):
    bench.write("own/deepspeed.py", "")
    bench.write("own/sitecustomize.py", "import deepspeed")
    search = os.pathsep.join([str(bench.folder / "own"), str(ROOT)])
    output = bench.run("--as-deepspeed report.py", status=1, PYTHONPATH=search)
    assert "DeepSpeed has been imported already" in output
    assert not list(bench.folder.glob("seen*"))


def test_a_job_script_that_calls_deepspeed_runs_unchanged(bench, ssh):
    bench.write("bin/deepspeed", "#!/bin/sh\necho the real DeepSpeed; exit 1")
    bench.write("job.sh", 'ds_report --help && deepspeed --num_gpus=2 train.py "$@"')
    bench.write(
        "train.py", f"{PRELUDE}import deepspeed as d\nnote('seen', [d.__version__, *sys.argv])"
    )
    command = bench.start_verb("as-deepspeed", "sh", "job.sh", *AWKWARD, **ssh)
    assert command.wait() == 0, command.output
    assert "usage: zeroimpl doctor" in command.output
    assert bench.notes("seen", 2) == [
        ["0.20.3+zeroimpl", "train.py", f"--local_rank={rank}", *AWKWARD] for rank in (0, 1)
    ]


def test_deepspeeds_own_command_becomes_this_one_and_keeps_the_status(bench):
    bench.write("installed.py", "from deepspeed.launcher.runner import main; main()")
    command = bench.start_verb("as-deepspeed", sys.executable, "installed.py", "-H", "absent", "x")
    assert command.wait() == 1
    assert command.output.startswith("zeroimpl run: --hostfile absent: No such file")


# Several hosts


def test_hosts_over_ssh_get_the_job_and_then_the_signals(bench, ssh, port):
    bench.write("hostfile", "one slots=3\nspare slots=8\nme@two slots=1\n")
    bench.write(".deepspeed_env", "# for all hosts\nexport TOKEN='top secret'\n")
    bench.write("venv setup", "export SETUP=read")
    bench.write("both.py", REPORT + "sys.argv[1] = '0'\n" + PATIENT)
    flags = f"-H hostfile -e one:1@spare --ssh_port 2222 --master_port {port} --venv_script"
    command = bench.start(flags, "venv setup", "both.py", *AWKWARD, NCCL_X="1", OWN="1", **ssh)
    seen = bench.notes("seen", 3)
    assert columns(seen, "HOST LOCAL_RANK CROSS_RANK") == ["one 0 0", "one 1 0", "me@two 0 1"]
    assert set(columns(seen, "WORLD_SIZE NCCL_X TOKEN SETUP")) == {"3 1 top secret read"}
    assert all(rank["argv"] == ["both.py", *AWKWARD] and "OWN" not in rank for rank in seen)
    calls = (bench.folder / "ssh-calls").read_bytes()
    assert b"-p 2222 -T one " in calls and b"BatchMode=yes" in calls and b"secret" not in calls

    bench.notes("ready", 3)
    command.signal(signal.SIGTERM)
    bench.notes(f"heard{signal.SIGTERM:d}-", 3)
    release(bench, 0, 1, 2)
    assert command.wait() == 0, command.output
    assert bench.notes("saved", 3) == [[[signal.SIGTERM], None]] * 3


def test_a_host_that_is_down_stops_the_others(bench, ssh, port):
    bench.write("hostfile", "one slots=1\ndown slots=1\n")
    output = bench.run(f"--hostfile hostfile --master_port {port} report.py", status=255, **ssh)
    assert "down ended with status 255" in output and "ssh down true" in output
    assert not list(bench.folder.glob("seen*"))


def test_ranks_on_another_host_do_not_outlive_the_launcher(bench, ssh):
    bench.write("hostfile", "far slots=1\n")
    command = bench.start("--hostfile hostfile sleeper.py", **ssh)
    (pid,) = bench.notes("ready", 1)
    command.signal(signal.SIGKILL)
    until(lambda: is_gone(pid))


def test_a_command_on_each_host_without_ssh(bench, port):
    bench.write("hostfile", "127.0.0.1 slots=1\nother slots=2\n")
    flags = f"--hostfile hostfile --no_ssh --master_port {port} --node_rank"
    commands = [bench.start(f"{flags} {node} report.py") for node in (1, 0)]
    assert [command.wait() for command in commands] == [0, 0]
    seen = bench.notes("seen", 3)
    assert columns(seen, "CROSS_RANK LOCAL_SIZE WORLD_SIZE") == ["0 1 3", "1 2 3", "1 2 3"]
    assert not any("NCCL_SOCKET_IFNAME" in rank for rank in seen)


@pytest.mark.parametrize(("flags", "each"), [("", 1), ("--nproc-per-node 2", 2)])
@pytest.mark.parametrize("starter", ["srun", "mpirun"])
def test_a_task_is_a_rank_or_starts_some(starter, flags, each, bench, port):
    def variables(task):
        return srun(task, 2, task, 0, "2") if starter == "srun" else open_mpi(task, 2, task, 2)

    line = f"{flags} --master_port {port} report.py"
    commands = [bench.start(line, *AWKWARD, RANK="0", **variables(task)) for task in (0, 1)]
    assert [command.wait() for command in commands] == [0, 0]
    seen = bench.notes("seen", 2 * each)
    assert all(rank["argv"] == ["report.py", *AWKWARD] for rank in seen)
    assert columns(seen, "LOCAL_RANK") == ["0", "1"] * each
    assert set(columns(seen, "WORLD_SIZE MASTER_ADDR MASTER_PORT")) == {
        f"{2 * each} 127.0.0.1 {port}"
    }
