"""`zeroimpl doctor --self-test`: on sound jobs, and on jobs with a planted fault."""

import os
import random
import re
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from unittest import mock

import planted_faults
import pytest
import torch
import torch.distributed as dist
from launching import OF_A_JOB, ROOT, open_mpi, reserved_port, srun
from ranks import TIMEOUT, _context, on_ranks
from simulated import Speeds, simulated

from zeroimpl.aio import SwapFile
from zeroimpl.optim.optimizers import fused_updater
from zeroimpl.tools.doctor import parity, self_test, speeds
from zeroimpl.tools.doctor.finding import Verdict, warning
from zeroimpl.tools.doctor.job import MAX_LINES, SelfTestJob
from zeroimpl.tools.doctor.network import Network
from zeroimpl.tools.doctor.parity import Case, Parity
from zeroimpl.tools.doctor.stragglers import find_slow_links, find_slow_ranks

UNSUPERVISED = SimpleNamespace(watch=lambda subject, remedy: ExitStack())


@contextmanager
def short_job(nodes=None, **planted):
    """`planted` has patches for single ranks, such as rank1=..."""
    with ExitStack() as stack:
        for patch in planted_faults.shortened():
            stack.enter_context(patch)
        job = SelfTestJob(1800)
        job.nodes = nodes or job.nodes
        job.hosts = [f"host{n}" for n, ranks in enumerate(job.nodes) for _ in ranks]
        stack.enter_context(planted.get(f"rank{job.rank}", ExitStack()))
        yield job


def delayed(owner, name, seconds):
    original = getattr(owner, name)
    return mock.patch.object(owner, name, lambda *a, **k: time.sleep(seconds) or original(*a, **k))


# Sound jobs


@on_ranks(3)
def test_cpu_ranks_pass_every_check_and_leave_nothing_behind(tmp_path):
    with mock.patch.object(parity, "CASES", parity.CASES[::4]), short_job() as job:
        findings = list(self_test.examine(job, UNSUPERVISED, str(tmp_path)))
    assert {finding.verdict for finding in findings} <= {Verdict.OK, Verdict.WARNING}, findings
    trained = [finding for finding in findings if finding.subject.startswith("stage")]
    assert [finding.subject for finding in trained] == ["stage 0", "stage 2", "stage 3, cpu"]
    assert all(finding.detail.endswith("in fp32 and bf16") for finding in trained)
    measured = [finding.detail.partition(":")[0] for finding in findings[-8:]]
    assert measured == [
        *("all-gather", "reduce-scatter", "all-reduce", "within nodes"),
        *("matmul in fp32", "within memory", "read", "write"),
    ]
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("case", "dtype"), [(Case(3, "nvme"), torch.float16), (Case(2, "cpu"), torch.bfloat16)]
)
@on_ranks(3)
def test_training_passes_on_the_simulated_gpu(case, dtype, tmp_path):
    with simulated(), short_job() as job:
        job.half_dtype = dtype
        finding = Parity(job, str(tmp_path)).check(case)
    assert finding.verdict is Verdict.OK, finding


@on_ranks(3)
def test_a_job_with_more_ranks_than_batches():
    many = mock.patch.multiple(parity, _MAX_BATCHES=2, _MAX_RANKS_IN_16_BITS=2)
    with many, short_job() as job:
        assert Parity(job, "").check(Case(3, "none")).verdict is Verdict.OK


@on_ranks(3)
def test_bandwidths_are_those_of_the_simulated_hardware():
    """Its clock counts only the work that a stream has waited for."""
    with simulated(Speeds(flops=1e12, bus_bytes=20e9, network_bytes=30e9)), short_job() as job:
        job.nodes, network = [[0], [1], [2]], Network(job)
        found = network.collectives(), network.links(), speeds.compute(job), speeds.host_copies(job)
        details = [finding.detail for findings in found for finding in findings]
    gather, scatter, all_reduce, links, matmul, inbound, outbound = details
    assert "30 GB/s bus" in gather and "30 GB/s bus" in scatter and "30 GB/s each way" in links
    assert "40 GB/s bus" in all_reduce  # It is simulated as one pass over the buffer: 30 * 4/3.
    assert "1 TFLOP/s a rank" in matmul
    assert "to the GPU: 20 GB/s" in inbound and "from the GPU: 20 GB/s" in outbound


@on_ranks(3)
def test_tf32_is_off_while_it_trains():
    seen = set()
    spy = planted_faults.in_training(lambda: seen.add(torch.get_float32_matmul_precision()))
    with spy, short_job() as job, ExitStack() as stack:
        stack.callback(torch.set_float32_matmul_precision, "highest")
        torch.set_float32_matmul_precision("high")
        Parity(job, "").check(Case(0, "none"))
        assert (seen, torch.get_float32_matmul_precision()) == ({"highest"}, "high")


# Wrong results


def scaled_gradient(factor, dtype):
    """Adam and clipping would hide this from a comparison of weights."""
    backward = parity.ZeroEngine.backward

    def faulty(engine, loss):
        return backward(engine, loss * (factor if engine.module[0].weight.dtype == dtype else 1))

    return mock.patch.object(parity.ZeroEngine, "backward", faulty)


def never_released():
    config = Parity._config

    def faulty(*arguments):
        settings = config(*arguments)
        settings["zero_optimization"]["param_persistence_threshold"] = 10**6
        return settings

    return mock.patch.object(Parity, "_config", faulty)


WRONG = {
    "in fp32, the loss in step 1 is off by 0.10%.*\non rank 1 of host0$": lambda: {
        "rank1": planted_faults.in_training(lambda: 1.001)
    },
    "in fp32, the gradient of 0.weight in step 1 .*\non all ranks": lambda: {
        "rank2": scaled_gradient(1.01, torch.float32)
    },
    "in bf16, the gradient of 0.weight in step 1 ": lambda: {
        "rank2": scaled_gradient(2, torch.bfloat16)
    },
    "in fp32, the update of 0.weight in step 1 ": lambda: {
        "rank1": mock.patch.object(fused_updater, "fused_step", lambda *arguments, **options: None)
    },
    "in fp32, the loss in step 1 is off by nan.*\non rank 0 of host0$": lambda: {
        "rank0": planted_faults.in_training(lambda: float("nan"))
    },
    "in fp32, the engine has not released": lambda: {
        f"rank{rank}": never_released() for rank in range(3)
    },
}


@pytest.mark.parametrize("message", WRONG, ids=range(len(WRONG)))
@on_ranks(3)
def test_a_wrong_result_fails_on_all_ranks(message):
    with short_job(**WRONG[message]()) as job:
        finding = Parity(job, "").check(Case(3, "none"))
    assert finding.verdict is Verdict.FAILED and re.match(message, finding.detail), finding


@on_ranks(3)
def test_one_wrong_value_in_a_large_collective_is_found():
    gather = Network._all_gather

    def flip(network, full):
        gather(network, full)[-5] += 1
        return full

    with short_job(rank1=mock.patch.object(Network, "_all_gather", flip)) as job:
        corrupt, *others = Network(job).collectives()
    assert corrupt.detail == "all-gather gave up to 1 wrong value(s)\non rank 1 of host0"
    assert [finding.verdict for finding in (corrupt, *others)] == ["FAILED", "ok", "ok"]


@on_ranks(3)
def test_a_directory_that_one_host_lacks_fails_and_the_rest_goes_on(tmp_path):
    path = tmp_path / "absent" if dist.get_rank() == 2 else tmp_path
    with mock.patch.object(parity, "CASES", parity.CASES[-2:]), short_job([[0, 1], [2]]) as job:
        found = {f.subject: f for f in self_test.examine(job, UNSUPERVISED, str(path))}
    assert found["disk"].detail == f"{tmp_path}/absent is not a directory\non rank 2 of host1"
    verdicts = [found[subject].verdict for subject in ("disk", "stage 3, cpu", "stage 3, nvme")]
    assert verdicts == ["FAILED", "ok", "skipped"] and "compute" in found
    assert not list(tmp_path.iterdir())


# Slow ranks


def slow_lines(findings):
    return [re.findall("slow: (.*), at", finding.detail) for finding in findings]


@on_ranks(3)
def test_a_slow_gpu_and_a_narrow_bus_are_named():
    hardware = [Speeds(flops=1e12), Speeds(flops=0.7e12), Speeds(flops=0.9e12, bus_bytes=25e9)]
    with simulated(hardware[dist.get_rank()]), short_job([[0, 1], [2]]) as job:
        findings = [*speeds.compute(job), *speeds.host_copies(job)]
    assert slow_lines(findings) == [["rank 1 of host0"], ["rank 2 of host1"], ["rank 2 of host1"]]
    assert "at 25 GB/s" in findings[1].detail and "PCIe" in findings[1].remedy


@pytest.mark.parametrize(
    ("nodes", "named"),
    [([[0, 1, 2]], "rank 1 of host0"), ([[0], [1], [2]], "rank 1 of host1")],
    ids=["within", "between"],
)
@on_ranks(3)
def test_a_rank_with_a_slow_link_is_named_and_its_partners_are_not(nodes, named):
    hardware = Speeds(network_bytes=25e9 if dist.get_rank() == 1 else 50e9)
    with simulated(hardware), short_job(nodes) as job:
        findings = list(Network(job).links())
    assert slow_lines(findings) == [[named]] and findings[0].verdict is Verdict.WARNING


@on_ranks(3)
def test_a_disk_that_is_slow_to_write_is_named(tmp_path):
    with short_job(rank2=delayed(SwapFile, "write", 0.1)) as job:
        _, writing = speeds.disk(job, str(tmp_path))
    assert "rank 2 of host0" in slow_lines([writing])[0]


def test_only_a_rank_that_is_slow_every_time_is_named():
    rounds = iter([[10, 2, 3, 10, 9], [10, 3, 9, 1, 10], [2, 2, 10, 10, 10]])
    assert find_slow_ranks(lambda: next(rounds)).slow == [1]
    rounds = iter([[10, 4, 10], [4, 4, 4]])  # All are slow for a while.
    assert find_slow_ranks(lambda: next(rounds)).slow == []
    assert find_slow_ranks(iter([[10, 7]]).__next__).slow == []  # One round is enough.
    assert find_slow_ranks(lambda: [10, 5]).slow == [1]


def find_planted_links(rings, slow_ranks=(), slow_pairs=(), hiccups=0):
    """Each pair is slow by chance at most once."""
    noise, rounds, seen = random.Random(0), [], set()

    def speed(pair):
        unlucky = pair not in seen and noise.random() < hiccups
        seen.add(pair)
        slow = unlucky or pair in slow_pairs or set(pair) & set(slow_ranks)
        return noise.uniform(0.9, 1.1) * (0.3 if slow else 1)

    def measure(pairs):
        rounds.append(ranks := [rank for pair in pairs for rank in pair])
        assert len(set(ranks)) == len(ranks)
        return {pair: speed(pair) for pair in pairs}

    found = find_slow_links(rings, measure)
    assert len(rounds) <= 10 and {rank for ring in rings for rank in ring} == set().union(*rounds)
    return sorted(found.slow_ranks), sorted(found.slow_pairs)


@pytest.mark.parametrize("nodes", [3, 4, 5, 511, 512])
def test_a_slow_node_is_named_in_a_bounded_number_of_rounds(nodes):
    rails = [range(rail, 8 * nodes, 8) for rail in range(8)]
    assert find_planted_links(rails, hiccups=0.2) == ([], [])
    for node in (0, 1, nodes - 1):
        ranks = list(range(8 * node, 8 * node + 8))
        assert find_planted_links(rails, ranks, hiccups=0.1) == (ranks, [])


def test_links_that_no_single_rank_explains():
    # Rank 3 has only slow neighbours.
    assert find_planted_links([range(12)], slow_ranks=[2, 4]) == ([2, 4], [])
    assert find_planted_links([range(12)], slow_pairs=[(5, 6)]) == ([], [(5, 6)])
    # In a ring of two, either end may be the slow one.
    assert find_planted_links([[0, 3], [1, 4], [2, 5]], slow_ranks=[4]) == ([], [(1, 4)])


def test_the_report_of_thousands_of_ranks_is_short():
    job = object.__new__(SelfTestJob)
    job.size, job.hosts = 4096, [f"gpu-{rank // 8}" for rank in range(4096)]
    lines = speeds.slow_lines(job, {rank: 1e12 / rank for rank in range(1, 4096, 3)}, "B/s")
    assert lines[0] == "slow: ranks 4090, 4093 of gpu-511, at 244 MB/s"
    assert len(lines) == MAX_LINES + 1 and lines[-1].endswith("more on 496 host(s)")
    job.exchange = lambda _: [[warning("disk", f"{r} GiB", "Buy one.")] for r in range(4096)]
    assert [finding.detail for finding in job.merge([])] == ["0 GiB\non all ranks"]


# Whole processes


def _rank(log, arguments, variables):
    for stream in (1, 2):
        os.dup2(os.open(log, os.O_WRONLY | os.O_APPEND), stream)
    for name in [name for name in os.environ if name.startswith(OF_A_JOB)]:
        del os.environ[name]
    os.environ.update(variables, TMPDIR=str(log.parent), GLOO_SOCKET_IFNAME="lo")
    tempfile.tempdir = None  # It has been looked up before the fork.
    torch.set_num_threads(1)
    sys.exit(planted_faults.main(*arguments))


def as_tasks(folder, line, launcher="srun", size=2, started=None):
    """Start ranks as srun and mpirun do, which let the others live on when one has failed."""
    (log := folder / "log").touch()
    variables = {
        "srun": lambda rank: srun(rank, size, rank, 0, str(size), "localhost"),
        "mpirun": lambda rank: open_mpi(rank, size, rank, size),
    }[launcher]
    with reserved_port() as port, ExitStack() as stack:
        tasks = []
        for rank in started or range(size):
            arguments = log, line.split(), variables(rank) | {"MASTER_PORT": str(port)}
            tasks.append(_context.Process(target=_rank, args=arguments))
            tasks[-1].start()
            stack.callback(tasks[-1].kill)
        for task in tasks:
            task.join(TIMEOUT)
        return [task.exitcode for task in tasks], log.read_text()


def test_alone_it_is_one_rank_and_says_what_it_could_not_test(tmp_path):
    statuses, output = as_tasks(tmp_path, "none 0", size=1)
    assert statuses == [0] and "1 rank(s) on 1 node(s)" in output, output
    assert f"can swap in {tmp_path}; --nvme-path" in output and "skipped  collectives" in output
    assert os.listdir(tmp_path) == ["log"]


def test_a_wrong_result_is_printed_once_and_all_ranks_exit_with_1(tmp_path):
    statuses, output = as_tasks(tmp_path, "wrong 1", "mpirun")
    assert statuses == [1, 1], output
    assert output.count("FAILED   stage 3, nvme in fp32, the loss") == 1
    assert output.count("\n1 failure(s)") == 1 and "bus bandwidth" in output


@pytest.mark.parametrize(
    ("line", "statuses", "report"),
    [
        ("raise all", [1, 1, 1], r"rank \d of \S+ raised MemoryError: tried to allocate 2 GiB"),
        pytest.param("raise 1", [1, 1, 1], r"rank 1 of \S+ raised Memory", marks=pytest.mark.slow),
        pytest.param("die 1", [1, -9, 1], "its peers.*rank 1 does not", marks=pytest.mark.slow),
        pytest.param(
            "hang 1 --timeout 15",
            [1, 1, 1],
            r"rank 1 of \S+ did not finish in 15 s\s+in stuck_in_the_driver.*raise\s+--timeout",
            marks=pytest.mark.slow,
        ),
    ],
)
def test_a_rank_that_cannot_go_on_ends_all_with_one_report(line, statuses, report, tmp_path):
    found, output = as_tasks(tmp_path, line, size=3)
    assert found == statuses and re.search(report, output, re.DOTALL), output
    assert output.count("FAILED") == output.count("Remedy:") == 1 and "Traceback" not in output


@pytest.mark.parametrize("rank", [0, 1])
def test_a_rank_whose_peer_never_starts_gives_up(rank, tmp_path):
    statuses, output = as_tasks(tmp_path, "none 0 --timeout 2", started=[rank])
    assert statuses == [1] and re.search(rf"rank {rank} of \S+ did not finish in 2 s", output)
    assert "MASTER_ADDR" in output


@pytest.mark.slow
def test_the_whole_command_under_torchrun(tmp_path):
    """The troubleshooting guide runs it under `zeroimpl run`."""
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    command = [*launcher, "-m", "zeroimpl", "doctor"]
    variables = {k: v for k, v in os.environ.items() if not k.startswith(OF_A_JOB)}
    result = subprocess.run(
        [*command, "--self-test", "--nvme-path", tmp_path, "--timeout", "300"],
        env=variables | {"PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
        timeout=900,
    )
    assert result.returncode == 0, result.stdout + result.stderr
    assert result.stdout.count("2 rank(s) on 1 node(s)") == result.stdout.count("0 failure(s)") == 1
    stages = [f"{stage}{store}" for stage in (1, 2, 3) for store in ("", ", cpu", ", nvme")]
    assert re.findall("ok +stage (.*?) +losses", result.stdout) == ["0", *stages]
    assert not os.listdir(tmp_path)
