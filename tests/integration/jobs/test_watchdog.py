"""No hang is silent: the ranks that are left exit, and say who held them up, where and why."""

import gc
import itertools
import json
import os
import re
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress
from typing import NamedTuple

import pytest
import torch.distributed as dist
from paths import SUPPORT
from ranks import on_ranks

from zeroimpl.distributed.control_group import ControlGroup
from zeroimpl.distributed.hangs import diagnosis
from zeroimpl.distributed.hangs.diagnosis import HangDiagnosis
from zeroimpl.distributed.hangs.report import report
from zeroimpl.distributed.hangs.status import RankState, Status

SCRIPT = SUPPORT / "troubled_job.py"


class Outcome(NamedTuple):
    codes: list
    logs: list

    def error(self, rank):
        """The report with which a rank ended."""
        log = re.sub(r"(?m)^\[rank\d+\]: ", "", self.logs[rank])
        assert self.codes[rank] == 1, log
        assert "PeerError: " in log, log
        return log.rpartition("PeerError: ")[2]


def job(body, **arguments):
    """A test parameter for which `outcome` is the result of running `body` of troubled_job.py."""
    name = "-".join(map(str, [body, *arguments.values()]))
    return pytest.param({"name": name, "body": body, "arguments": arguments}, id=name)


def runs(*jobs):
    return pytest.mark.parametrize("spec", jobs)


@pytest.fixture(scope="module")
def jobs(request, tmp_path_factory):
    """Run the jobs of all selected tests, several at a time: they mostly sleep."""
    folder = tmp_path_factory.mktemp("jobs")
    tests = [item for item in request.session.items if item.module is request.module]
    specs = [test.callspec.params["spec"] for test in tests if "outcome" in test.fixturenames]
    command = [sys.executable, SCRIPT, folder, *map(json.dumps, specs)]
    process = subprocess.Popen(command, start_new_session=True)
    yield folder, process
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()


@pytest.fixture
def outcome(jobs, spec):
    folder, process = jobs[0] / spec["name"], jobs[1]
    while process.poll() is None and not (folder / "codes").exists():
        time.sleep(0.1)
    logs = [(folder / str(rank)).read_text() for rank in range(3)]
    return Outcome(json.loads((folder / "codes").read_text()), logs)


def place(code):
    """The file and line of a piece of the script."""
    lines = SCRIPT.read_text().splitlines()
    (number,) = [number for number, line in enumerate(lines, 1) if line.endswith(code)]
    return f"{SCRIPT.name}:{number}"


def blamed(message):
    return re.findall(r"(?m)^  (ranks? [-\d, ]+) (?:do(?:es)? not|raised|ha(?:s|ve) )", message)


# Real jobs


@runs(job("slow"))
def test_a_slow_rank_is_reported_once_and_the_job_goes_on(outcome):
    assert outcome.codes == [0, 0, 0], outcome.logs
    warning = outcome.logs[0]
    assert re.match(r"Rank 0 has waited \d+ s while gathering .* gives up after 20 s", warning)
    assert re.search(r"rank 2 is busy at troubled_job.py:\d+\n  ranks 0-1 are gathering", warning)
    assert "raise zeroimpl.timeout" in warning
    assert warning.count("has waited") == 1
    assert outcome.logs[1:] == ["", ""]


@runs(
    *(
        job("accident", fate=fate, victim=victim, phase=phase, collectives=collectives)
        for fate, kinds in {
            "stop": ["auto", "stock", "stock", "auto"],
            "kill": ["stock", "auto", "auto", "stock"],
            "raise": ["auto", "stock", "stock", "auto"],
        }.items()
        for (victim, phase), collectives in zip(
            itertools.product([0, 1], ["forward", "backward"]), kinds, strict=True
        )
    ),
    *(
        job("accident", fate=fate, victim=1, phase="backward", collectives="peer_memory")
        for fate in ["stop", "kill", "raise"]
    ),
)
def test_an_accident_ends_the_others_and_names_the_rank(spec, outcome):
    """Only a stopped rank causes a timeout. In the other jobs, the timeout outlasts the test."""
    fate, victim = spec["arguments"]["fate"], spec["arguments"]["victim"]
    raised = place('    raise ValueError("a bad batch")')
    expected = f"raised at {raised} and exited: ValueError: a bad batch"
    for rank in {0, 1, 2} - {victim}:
        message = outcome.error(rank)
        assert re.match(rf"Rank {rank} .* while .*, at (troubled_job|models).py:\d+\.\n", message)
        assert blamed(message) == [f"rank {victim}"], message
        assert (expected if fate == "raise" else "killed or stopped") in message


@runs(job("lone_weight"))
def test_a_weight_used_on_one_rank_before_a_barrier(outcome):
    waiting = f"gathering 1.norm.weight, at {place('weight.norm())')}"
    warning = outcome.logs[0].partition("Traceback")[0]
    assert warning.startswith("Rank 0 has waited")
    assert outcome.error(0).startswith("Rank 0 gave up after")
    for message in warning, outcome.error(0):
        assert f"rank 0 is {waiting}" in message
        assert (
            f"ranks 1-2 are in torch.distributed.barrier, called at {place('barrier()')}" in message
        )
        assert "engine.fence()" in message
    assert outcome.codes == [1, 1, 1]


@runs(job("collective_in_forward"))
def test_a_collective_inside_forward_while_ranks_differ(outcome):
    message = outcome.error(1)
    assert re.search(r"rank 1 is gathering blocks.1.norm.weight.*, at models.py:\d+", message)
    called = place("all_reduce(torch.ones(1))")
    assert f"ranks 0, 2 are in torch.distributed.all_reduce, called at {called}" in message
    assert "Call engine.fence() on every rank just before it" in message
    assert outcome.codes == [1, 1, 1]


@runs(job("fewer_batches", short=0), job("fewer_batches", short=2))
def test_a_rank_with_fewer_batches_exits(spec, outcome):
    short = spec["arguments"]["short"]
    assert outcome.codes[short] == 0
    for rank in {0, 1, 2} - {short}:
        message = outcome.error(rank)
        assert blamed(message) == [f"rank {short}"], message
        assert f"rank {short} has exited" in message
        assert "with engine.join():" in message


@runs(job("fewer_batches", short=1, then_barrier=True))
def test_a_rank_with_fewer_batches_goes_on_to_a_barrier(outcome):
    for rank in 0, 2:
        message = outcome.error(rank)
        called = place("# after the loop")
        assert f"rank 1 is in torch.distributed.barrier, called at {called}" in message
        assert "with engine.join():" in message


@runs(job("collective_inside_a_split_model"))
def test_a_deadlock_over_experts_is_an_error_long_before_the_timeout(outcome):
    message = outcome.error(1)
    assert message.startswith("Rank 1 has found a deadlock while ")
    assert "rank 1 is sending tokens to blocks.0.experts" in message
    called = place("inside the mixture")
    assert f"ranks 0, 2 are in torch.distributed.barrier, called at {called}" in message
    assert "engine.fence()" in message


@runs(
    job("lone_rank_saves_last", saver=0, destroys="never"),
    job("lone_rank_saves_last", saver=0, destroys="before"),
    job("lone_rank_saves_last", saver=1, destroys="after"),
)
def test_ranks_that_have_finished_serve_one_that_saves_experts(outcome):
    assert outcome.codes == [0, 0, 0] and "Traceback" not in "".join(outcome.logs), outcome.logs


@runs(*(job("a_rank_leaves_a_split_job", how=how) for how in ("raise", "finally", "exit")))
def test_a_rank_that_leaves_a_split_job_early_still_ends_it(spec, outcome):
    exits = spec["arguments"]["how"] == "exit"
    assert outcome.codes == [1, 3 if exits else 1, 1], outcome.logs
    for rank in 0, 2:
        assert ("but rank 1, which holds" if exits else "a bad batch") in outcome.logs[rank]


@runs(*(job("accident_in_a_split_layer", fate=fate) for fate in ("kill", "memory", "interrupt")))
def test_an_accident_inside_a_split_layer_ends_the_others(spec, outcome):
    fate = spec["arguments"]["fate"]
    assert None not in outcome.codes and 0 not in outcome.codes, outcome.logs
    for rank in 0, 2:
        if fate == "interrupt":
            assert "returning tokens from blocks.1.experts, but rank 1" in outcome.logs[rank]
            continue
        assert blamed(message := outcome.error(rank)) == ["rank 1"], message
        assert re.match(rf"Rank {rank} lost its peers while .* blocks.\d.experts", message)
        assert ("OutOfMemoryError has stopped this rank" in message) == (fate == "memory")


@runs(job("no_engine"))
def test_a_rank_that_never_builds_its_engine(outcome):
    for rank in 0, 1:
        message = outcome.error(rank)
        assert "while starting up" in message
        assert blamed(message) == ["rank 2"], message
        assert "has not built its engine" in message


@runs(job("tidy_up", fate="stop", victim=1))
def test_a_stuck_gloo_worker_does_not_hold_up_the_exit(outcome):
    for rank in 0, 2:
        assert outcome.codes[rank] is not None, outcome.logs[rank]
        assert "rank 1 does not answer" in outcome.logs[rank]


@runs(job("subgroup"))
def test_a_subgroup_reports_global_ranks(outcome):
    assert outcome.error(1).startswith("Rank 1 lost its peers")
    assert blamed(outcome.error(1)) == ["rank 2"]


@runs(job("lingering"))
def test_a_busy_rank_passes_on_that_a_peer_has_left(outcome):
    assert blamed(outcome.error(2)) == ["rank 1"]
    assert outcome.codes == [0, 0, 1]


@runs(job("stuck_in_teardown"))
def test_a_rank_that_waits_in_destroy_process_group_ends_its_peers_waits(outcome):
    for rank in 0, 2:
        assert "rank 1 is in torch.distributed.destroy_process_group" in outcome.error(rank)


@runs(job("nccl_caught_error", victim=0), job("nccl_caught_error", victim=1))
def test_an_exit_under_nccl_ends_the_job(spec, outcome):
    victim = spec["arguments"]["victim"]
    assert outcome.codes == [1, 1, 1], outcome.logs
    for rank in {0, 1, 2} - {victim}:
        assert f"rank {victim} has exited" in outcome.error(rank)


@runs(job("nccl_stuck_device"))
def test_a_rank_whose_device_waits_for_a_dead_peer_reports_and_exits(outcome):
    assert outcome.codes == [1, -signal.SIGKILL, 1], outcome.logs
    for log in outcome.logs[::2]:
        assert "its device has been stuck in a collective" in log
        assert blamed(log) == ["rank 1"], log


@runs(job("nccl_stuck_communicators"))
def test_stuck_communicators_are_aborted_together(outcome):
    for rank in 0, 2:
        assert blamed(outcome.error(rank)) == ["rank 1"]
        assert "not finished aborting" not in outcome.logs[rank]


@runs(job("lone_weight", fenced=True), job("host_leaves_first"), job("nccl_clean_exit"))
def test_a_healthy_job_ends_without_a_word(outcome):
    assert outcome.codes == [0, 0, 0], outcome.logs
    assert [re.sub(r"tensor\(.*\n", "", log) for log in outcome.logs] == ["", "", ""]


# Control groups


def _resources():
    gc.collect()
    return set(threading.enumerate()), len(os.listdir("/proc/self/fd"))


@on_ranks(2)
def test_dropped_control_groups_leave_no_thread_or_socket():
    threads, files = _resources()
    for number in range(10):
        control = ControlGroup(dist.group.WORLD, 60)
        assert control.exchange(number) == [number, number]
        dist.barrier()
    assert _resources()[0] - threads
    del control
    deadline = time.monotonic() + 30
    while (now := _resources())[0] - threads or now[1] > files:
        assert time.monotonic() < deadline, f"{now} after {threads, files}"
        time.sleep(0.1)


@on_ranks(2)
def test_a_signal_handlers_error_in_a_vote_is_not_blamed_on_a_peer():
    def handle(*_):
        raise RuntimeError("DataLoader worker is killed")

    control = ControlGroup(dist.group.WORLD, 60)
    if dist.get_rank() == 0:
        before = signal.signal(signal.SIGALRM, handle)
        signal.setitimer(signal.ITIMER_REAL, 0.5)
        with pytest.raises(RuntimeError, match=r"^DataLoader worker is killed$"):
            control.exchange("first")
        signal.signal(signal.SIGALRM, before)
    dist.barrier()
    if dist.get_rank() == 1:
        control.exchange("first")
    assert control.exchange("second") == ["second"] * 2


# Hang diagnoses


def diagnoses(statuses, ranks):
    store = dist.HashStore()
    return [HangDiagnosis(store, r, ranks, lambda r=r: statuses[r]) for r in statuses]


def test_a_rank_that_leaves_after_the_first_failure_is_not_blamed():
    in_barrier = Status(RankState.IN_COLLECTIVE, "torch.distributed.barrier", "train.py:40")
    gave_up = Status(RankState.GAVE_UP, "gathering w")
    statuses = {0: gave_up, 1: in_barrier, 2: Status(RankState.BUSY)}
    first, second, late = diagnoses(statuses, [0, 1, 2])
    final = first.final_statuses()
    second.leave(Status(RankState.RAISED, "RuntimeError: Connection closed by peer"))
    second.finish()
    statuses[2] = gave_up
    assert late.final_statuses() == final
    assert final[in_barrier] == [1]


def test_diagnoses_repeat_with_fresh_answers():
    statuses = dict.fromkeys(range(32), Status(RankState.BUSY, place="a.py:1"))
    members = diagnoses(statuses, list(statuses))
    for line in range(2, 6):
        statuses[7] = odd = Status(RankState.BUSY, place=f"a.py:{line}")
        assert members[0].ask() == {statuses[0]: [r for r in statuses if r != 7], odd: [7]}
    for each in members:
        each.leave(Status(RankState.EXITED))
        each.finish()


def test_only_a_node_without_any_answer_is_called_unreachable(monkeypatch):
    """Ranks 1 to 3 fall silent, and rank 4 never says where it is."""
    store, stuck = dist.HashStore(), threading.Event()
    gave_up = Status(RankState.GAVE_UP, "gathering w")
    members = []
    for rank, node in enumerate("aabb"):
        monkeypatch.setattr(diagnosis, "node_name", lambda node=node: node)
        status = (lambda: stuck.wait() and gave_up) if rank else (lambda: gave_up)
        members.append(HangDiagnosis(store, rank, list(range(5)), status))
    lines = report("Headline.", members[0].final_statuses()).splitlines()
    stuck.set()
    assert lines[1:3] == [
        "  ranks 2-3 cannot be reached: b does not answer",
        "  ranks 1, 4 do not answer",
    ]
    assert lines[-1].startswith("Check the network")
    for each in members:
        each.finish()


@pytest.mark.parametrize("own", [True, False])
def test_a_store_that_has_closed_is_not_blamed_on_the_network(monkeypatch, own):
    monkeypatch.setattr(diagnosis, "is_this_node", lambda host: own)
    server = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    client = HangDiagnosis(
        dist.TCPStore("127.0.0.1", server.port), 1, [0, 1], lambda: Status(RankState.BUSY)
    )
    client.ask()
    del server
    message = report("Headline.", client.final_statuses())
    assert "rank 0 does not answer" in message and "network" not in message
    assert ("its node, 127.0.0.1, has closed" in message) != own
