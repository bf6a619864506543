"""What `zeroimpl run` makes of a command line, a hostfile and a host. Nothing is started."""

import os
import random
import resource
import shlex
import signal

import pytest
import torch
from launching import OF_A_JOB
from torch.distributed.run import get_args_parser

from zeroimpl import cli
from zeroimpl.launch import agent, program, resources, ssh
from zeroimpl.launch.hosts import read_hostfile
from zeroimpl.launch.job import LaunchError
from zeroimpl.launch.plan import Here, plan
from zeroimpl.launch.signals import signals_of

HOSTFILE = "a slots=4\nb slots=2\nc slots=2\n"


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch):
    clean = {name: value for name, value in os.environ.items() if not name.startswith(OF_A_JOB)}
    monkeypatch.setattr(os, "environ", clean | {"HOME": str(tmp_path), "PATH": ""})
    monkeypatch.setattr(ssh.Ssh, "address_of", lambda self, host: host)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "hosts").write_text(HOSTFILE)


def planned(line):
    return plan(cli._parser().parse_args(["run", *shlex.split(line)]))


def with_gpus(count, visible, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: count)
    os.environ.pop("CUDA_VISIBLE_DEVICES", None)
    os.environ.update({"CUDA_VISIBLE_DEVICES": visible} if visible else {})


def test_the_scripts_arguments_are_never_the_launchers():
    parser = cli._parser()
    flags = sorted(parser._subparsers._actions[-1].choices["run"]._option_string_actions)
    choice = random.Random(0)
    for _ in range(1000):
        scraps = ["".join(choice.choices("--=nhmve 1", k=choice.randrange(5))) for _ in range(50)]
        arguments = choice.choices(
            [*flags, *scraps, *["--"] * 9, "--version"], k=choice.randrange(5)
        )
        before = choice.choice([[], ["--"], ["-q"], ["--num_gpus", "2"]])
        job = plan(parser.parse_args(["run", *before, "train.py", *arguments])).job
        assert (job.script, job.arguments) == ("train.py", arguments)


def test_every_flag_of_torchrun_is_known():
    ours = cli._parser()._subparsers._actions[-1].choices["run"]._option_string_actions
    assert set(get_args_parser()._option_string_actions) <= set(ours)


def test_a_flag_of_a_later_torchrun_is_passed_on_or_refused_with_the_version():
    job = planned("--log-line-prefix-template '${rank}: ' train.py").job
    if "--log-line-prefix-template" in get_args_parser()._option_string_actions:
        assert agent._torchrun_options(job, ["python"]).log_line_prefix_template == "${rank}: "
    else:
        with pytest.raises(LaunchError, match=r"torchrun 2\..*log_line_prefix_template"):
            agent._torchrun_options(job, ["python"])


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("", {"a": ("4", None), "b": ("2", None), "c": ("2", None)}),
        ("--num_nodes -1 --num_gpus -1 --node_rank -1 -e a@c", {"b": ("2", None)}),
        ("--num_nodes 2 --num_gpus=1 --launcher PDSH", {"a": ("1", None), "b": ("1", None)}),
        ("--include c@a:3,1@a:1 --no_ssh_check", {"a": ("2", [1, 3]), "c": ("2", None)}),
        ("--exclude 'a:0, 2@b:0,1'", {"a": ("2", [1, 3]), "c": ("2", None)}),
    ],
)
def test_hosts_and_slots(flags, expected):
    jobs = planned(f"--hostfile hosts {flags} train.py").jobs
    assert [(name, (job.ranks, job.gpus)) for name, job in jobs.items()] == list(expected.items())
    if len(jobs) > 1:
        rendezvous = {"nnodes": str(len(jobs)), "master_addr": "a", "master_port": "29500"}
        for node, job in enumerate(jobs.values()):
            assert job.torchrun == rendezvous | {"node_rank": str(node)}


def test_a_hostfile_of_this_host_needs_no_ssh_unless_it_is_forced(tmp_path):
    (tmp_path / "hosts").write_text("localhost slots=2")
    assert isinstance(planned("-H hosts train.py"), Here)
    assert list(planned("-H hosts --force_multi train.py").jobs) == ["localhost"]
    (tmp_path / "hosts").write_text("localhost slots=2\nb slots=2")
    assert planned("-H hosts train.py").jobs["b"].torchrun["master_addr"] == os.uname().nodename


def test_restarts_on_several_hosts_use_c10d_at_the_first():
    jobs = planned("-H hosts --max_restarts 2 --rdzv_conf join_timeout=9 train.py").jobs
    assert {job.torchrun["rdzv_endpoint"] for job in jobs.values()} == {"a:29500"}
    conf = [job.torchrun["rdzv_conf"] for job in jobs.values()]
    assert conf == [f"is_host={first},join_timeout=9" for first in (1, 0, 0)]


@pytest.mark.parametrize(
    ("flags", "endpoint"),
    [
        ("--master_addr a --master_port 7 --max-restarts 1", "127.0.0.1:7"),
        ("--rdzv-endpoint localhost:8", "127.0.0.1:8"),
        ("--rdzv-backend c10d --rdzv-endpoint localhost:8", "127.0.0.1:0"),
        ("--rdzv-backend etcd --rdzv-endpoint localhost:8", "localhost:8"),
    ],
)
def test_one_host_uses_the_loopback_unless_a_service_is_named(flags, endpoint):
    job = planned(f"{flags} train.py").job
    assert (job.torchrun["rdzv_endpoint"], job.one_host) == (endpoint, "etcd" not in flags)


def test_the_launcher_raises_the_limit_on_open_files_for_its_ranks():
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(soft, hard - 1), hard))
    program.prepare_environment(planned("train.py").job, threads=1)
    assert resource.getrlimit(resource.RLIMIT_NOFILE) == (hard, hard)


def test_torchruns_own_rendezvous_and_variables_are_left_alone():
    os.environ.update(PET_NNODES="2:4", PET_NPROC_PER_NODE="3", PET_RDZV_BACKEND="c10d")
    job = planned("--rdzv-endpoint x:1 train.py").job
    assert job.torchrun == {"nnodes": "2:4", "rdzv_backend": "c10d", "rdzv_endpoint": "x:1"}
    assert job.ranks == "3"
    assert planned("--rdzv-endpoint x:1 --num_gpus 2 train.py").job.ranks == "2"


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--num_gpus 2 --include localhost:0", "--num_gpus and --include cannot go together"),
        ("-m --no_python", "--module and --no_python cannot go together"),
        ("--num_gpus 0", "'0' is not a whole number of at least 1"),
        ("--master_port 70000", "not a port"),
        ("--bind_core_list 3-1", "not a list of cores"),
        ("--signals-to-handle SIGKILL", "SIGKILL is not a signal that can be handled"),
        ("--num_gpu 2", "unrecognized arguments: --num_gpu"),
        ("--autotuning tune", "--autotuning: is not supported"),
        ("--save_pid", "--save_pid: is not supported"),
        ("--launcher_args=-x", "--launcher_args: is not supported"),
        ("--run-path", "--run-path: is not supported"),
        ("--print-completion zsh", "--print-completion: is not supported"),
        ("--launcher slurm", "`srun ... zeroimpl run SCRIPT`"),
        ("--launcher OpenMPI", "`mpirun ... zeroimpl run SCRIPT`"),
        ("--num_nodes 2", "To run on 2 hosts, give --hostfile"),
        ("--node_rank 1", "--node_rank is 1, but there are 1 host(s)"),
        ("--ssh_port 22", "--ssh_port needs --hostfile"),
        ("--include a:0", "--include needs --hostfile"),
        ("--include 0,1", "as in localhost:0,1"),
        ("--include localhost:0-3", "is not like `worker-0@worker-1:0,2`"),
        ("-H absent", "--hostfile absent: No such file"),
        ("-H hosts --include d", "d is not among the hosts: a, b, c"),
        ("-H hosts --exclude b:2", "b has no slot 2"),
        ("-H hosts --exclude a@b@c", "leaves no slot"),
        ("-H hosts --num_nodes 4", "the hostfile gives 3 host(s)"),
        ("-H hosts --num_gpus 3", "3 ranks do not fit the 2 slot(s) of b"),
        ("-H hosts --no_ssh", "--no_ssh needs this host's --node_rank, from 0 to 2"),
        ("-H hosts --node_rank 0", "needs --no_ssh"),
        ("-H hosts --standalone", "--standalone is for one host"),
    ],
)
def test_what_cannot_work_is_refused_by_name(flags, message, capsys):
    with pytest.raises((LaunchError, SystemExit)) as raised:
        planned(f"{flags} train.py")
    assert message in str(raised.value) + capsys.readouterr().err


@pytest.mark.parametrize(
    ("flags", "source", "added"),
    [
        ("--as-deepspeed", "", True),
        ("--as-deepspeed --no_local_rank", "p.add_argument('--local_rank')", False),
        ("--as-deepspeed --nproc-per-node 2", "", False),
        ("--num_gpus 2", "# p.add_argument('--local_rank')", False),
        ("--nproc-per-node 2", 'p.add_argument(\n  "--local-rank", "--local_rank")', True),
    ],
)
def test_who_gets_the_local_rank_argument(flags, source, added, tmp_path):
    (tmp_path / "train.py").write_text(source)
    assert planned(f"{flags} train.py").job.local_rank_argument == added


@pytest.mark.parametrize(
    ("count", "visible", "flags", "ranks", "shown"),
    [
        (4, None, "", "4", None),
        (4, None, "--num_gpus 2", "2", None),
        (4, None, "--include localhost:3,1", "2", "1,3"),
        (3, "5,6,7", "", "3", "5,6,7"),
        (3, "5,6,7", "--exclude localhost:6", "2", "5,7"),
        (2, "GPU-aa,GPU-bb", "--include localhost:1", "1", "GPU-bb"),
        (0, None, "", "1", None),
        (0, None, "--include localhost:0,1,2", "3", None),
    ],
)
def test_gpus(count, visible, flags, ranks, shown, monkeypatch):
    with_gpus(count, visible, monkeypatch)
    options = agent._torchrun_options(planned(f"{flags} train.py").job, ["python"])
    assert (options.nproc_per_node, os.environ.get("CUDA_VISIBLE_DEVICES")) == (ranks, shown)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--num_gpus 3", "3 ranks need a GPU each, and this host shows 2"),
        ("--include localhost:0", r"no slot 0. It has \[4, 5\]"),
        ("-H hosts -i a:0 --no_ssh --node_rank 0", "GPU 0 is not among"),
    ],
)
def test_a_job_stays_on_the_gpus_that_it_was_given(flags, message, monkeypatch):
    with_gpus(2, "4,5", monkeypatch)
    with pytest.raises(LaunchError, match=message):
        resources.claim_gpus(planned(f"{flags} train.py").job)


@pytest.mark.parametrize(
    ("allowed", "quota", "per_rank", "per_task"),
    [(64, "max 100000", 8, 8), (16, "max 100000", 2, 8), (64, "1250000 100000", 3, 8)],
)
def test_threads_for_four_ranks_on_32_cores(
    allowed, quota, per_rank, per_task, tmp_path, monkeypatch
):
    (tmp_path / "cpu.max").write_text(quota)
    monkeypatch.setattr(resources, "_CGROUP", tmp_path)
    monkeypatch.setattr(os, "cpu_count", lambda: 64)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(allowed)))
    monkeypatch.setattr(resources.psutil, "cpu_count", lambda logical: 32)
    assert (resources.threads_per_rank(4), resources.threads_per_task(4)) == (per_rank, per_task)


def test_under_nohup_a_hangup_is_ignored(monkeypatch):
    monkeypatch.setattr(signal, "getsignal", lambda number: signal.SIG_IGN)
    stops, _ = signals_of(planned("train.py").job)
    assert stops == {signal.SIGTERM, signal.SIGINT, signal.SIGQUIT}


def test_a_task_that_is_one_rank_cannot_be_restarted():
    os.environ.update(PMI_RANK="0", PMI_SIZE="2", MPI_LOCALRANKID="0", MPI_LOCALNRANKS="2")
    with pytest.raises(LaunchError, match=r"--max_restarts.*mpirun"):
        planned("--max-restarts 1 train.py")
    with pytest.raises(LaunchError, match="--nnodes is 3, but mpirun has started 2 tasks"):
        planned("--nnodes 3 --num_gpus 1 train.py")


@pytest.mark.parametrize(
    "data",
    [
        HOSTFILE.replace("\n", "\r\n").encode("utf-8-sig"),
        HOSTFILE.encode("utf-16"),
        HOSTFILE.encode("utf-16-le"),
        "# café\n\n a\tSlots = 4 # new\nb slots=2 max_slots=4\nd slots=0\nc slots=2".encode(
            "cp1252"
        ),
    ],
)
def test_hostfiles_as_people_save_them(data, tmp_path):
    (tmp_path / "hosts").write_bytes(data)
    assert read_hostfile("hosts") == {"a": [0, 1, 2, 3], "b": [0, 1], "c": [0, 1]}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("# none", "has no slots"),
        ("a slots=1\nb", "hosts:2: 'b' is not like"),
        ("a slots=1.5", "hosts:1"),
        ("-v slots=1", "hosts:1"),
        ("a slots=1\nA slots=2", "hosts:2: A is listed twice"),
    ],
)
def test_bad_hostfiles(text, message, tmp_path):
    (tmp_path / "hosts").write_text(text)
    with pytest.raises(LaunchError, match=message):
        read_hostfile("hosts")


def test_variables_as_accelerate_appends_them(tmp_path):
    (tmp_path / ".deepspeed_env").write_text("A=1\nodd-name.x=a=b#c\nEMPTY=\n#B=3\nA=2\n")
    found = ssh.shared_variables()
    assert [found.get(n) for n in ("A", "odd-name.x", "EMPTY", "#B")] == ["2", "a=b#c", "", None]


def test_a_bad_file_of_variables_is_named_but_not_quoted(tmp_path):
    (tmp_path / ".deepspeed_env").write_text("A=1\nsecret\n")
    with pytest.raises(LaunchError, match=r"deepspeed_env:2 is not like `NAME=value`.$"):
        ssh.shared_variables()


def test_each_standalone_job_has_a_run_id_of_its_own():
    assert len({planned("--standalone x.py").job.torchrun["rdzv_id"] for _ in range(2)}) == 2
