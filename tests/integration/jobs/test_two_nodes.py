"""Jobs of 2 x 2 ranks in two network namespaces, started by `zeroimpl run`."""

import json
import os
import re
import shlex
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from typing import NamedTuple

import pytest
from launching import is_gone
from paths import SUPPORT
from two_node_job import SETTINGS, TIMEOUT

from benchmarks.cluster import slow_link
from benchmarks.cluster.two_nodes import (
    ADDRESSES,
    INTERFACE,
    NODES,
    NoNamespaces,
    launcher,
    two_nodes,
)
from benchmarks.harness.results import Run

SCRIPT = str(SUPPORT / "two_node_job.py")
DEADLINE = 400
SSH = """#!/bin/sh
while [ "$1" != -T ]; do [ "$1" = -G ] && echo "hostname $2" && exit; shift; done
case "$2" in {hosts} esac
exec $enter env -i PATH="$PATH" TMPDIR="$TMPDIR" CUDA_VISIBLE_DEVICES= sh -c "$3"
"""


@pytest.fixture(scope="module")
def allowed():
    try:
        with two_nodes():
            pass
    except NoNamespaces as error:
        pytest.skip(str(error))


@pytest.fixture
def nodes(cuts):
    """Depends on `cuts`, so that the jobs with a cut network link time out in the background."""
    with two_nodes() as nodes:
        yield nodes


def logs(folder):
    texts = [path.read_text(errors="replace") for path in sorted(folder.glob("node?"))]
    return [re.sub(r"(?m)^\[rank\d+\]: ", "", text) for text in texts]


def paused(name, folder, launchers):
    """Wait until all ranks pause, and return what they have noted."""
    notes, deadline = [folder / f"{name}.{rank}" for rank in range(4)], time.monotonic() + DEADLINE
    while not all(note.exists() for note in notes):
        running = all(process.poll() is None for process in launchers)
        assert running and time.monotonic() < deadline, "\n".join(logs(folder))
        time.sleep(0.05)
    return [json.loads(note.read_text()) for note in notes]


def succeed(launchers, folder):
    deadline = time.monotonic() + DEADLINE
    while (codes := [process.poll() for process in launchers]) != [0] * len(launchers):
        assert not any(codes) and time.monotonic() < deadline, "\n".join(logs(folder))
        time.sleep(0.05)
    return logs(folder)


# Healthy jobs


def test_a_hostfile_job_matches_plain_pytorch(nodes, tmp_path):
    hosts = [f"{ADDRESSES[n]}) enter={shlex.quote(' '.join(nodes.entrance(n)))};;" for n in NODES]
    (tmp_path / "ssh").write_text(SSH.format(hosts=" ".join(hosts)))
    (tmp_path / "ssh").chmod(0o755)
    (tmp_path / "hosts").write_text("".join(f"{address} slots=2\n" for address in ADDRESSES))
    exact = [name for name in SETTINGS if name != "zero++"]
    command = [sys.executable, "-m", "zeroimpl", "run", "--hostfile", "hosts", SCRIPT, "compare"]
    path = f"{tmp_path}{os.pathsep}{os.environ['PATH']}"
    process = nodes.start(0, [*command, *exact], tmp_path / "node0", PATH=path)
    (log,) = succeed([process], tmp_path)
    matches = re.findall(r"(\S+) matches on rank (\d) of 4", log)
    assert sorted(matches) == sorted((name, str(rank)) for name in exact for rank in range(4))
    assert nodes.bytes_crossed() > 100_000


def test_a_group_of_the_script_without_a_launchers_variables(nodes, tmp_path):
    job = [sys.executable, SCRIPT, "compare_in_a_group_of_the_script"]
    ranks = [
        nodes.start(node, [*job, str(node), ADDRESSES[0], INTERFACE], tmp_path / f"node{node}")
        for node in NODES
    ]
    succeed(ranks, tmp_path)
    assert nodes.bytes_crossed() > 20_000


def test_a_launcher_on_each_node_and_the_bytes_between_them(nodes, tmp_path):
    """Node 0 goes by its own name, which often resolves to the loopback."""
    meetings = socket.gethostname(), ADDRESSES[0]
    job = [SCRIPT, "compare_and_measure", *SETTINGS]
    launchers = [
        nodes.start(node, [*launcher(node, meetings[node]), *job], tmp_path / f"node{node}")
        for node in NODES
    ]
    counted, crossed = {}, {}
    for name in SETTINGS:
        paused(f"before {name}", tmp_path, launchers)
        before = nodes.bytes_crossed()
        (tmp_path / f"before {name}").touch()
        counted[name] = sum(paused(f"after {name}", tmp_path, launchers))
        crossed[name] = nodes.bytes_crossed() - before
        (tmp_path / f"after {name}").touch()
    for node, log in enumerate(succeed(launchers, tmp_path)):
        ranks = re.findall(r"plain matches on rank (\d) of 4", log)
        assert sorted(map(int, ranks)) == [2 * node, 2 * node + 1]
    for name in SETTINGS:
        assert counted[name] < crossed[name] < 1.1 * counted[name], (counted, crossed)
    assert crossed["zero++"] < 0.27 * crossed["plain"]


# A cut link


class Cut(NamedTuple):
    setting: str
    silently: bool
    flags: str = ""


class Outcome(NamedTuple):
    codes: list
    logs: list
    seconds: float
    ranks: list


CUTS = {
    "lost packets": Cut("plain", silently=True),
    "interface down, c10d": Cut("plain", silently=False, flags="--rdzv-backend c10d"),
    "lost packets, ZeRO++": Cut("zero++", silently=True),
}


def start_and_cut(cut, nodes, folder):
    launchers = nodes.launch([*cut.flags.split(), SCRIPT, "be_cut", cut.setting], folder)
    ranks = paused("cut", folder, launchers)
    nodes.cut(silently=cut.silently)
    (folder / "cut").touch()
    start = time.monotonic()
    codes = [process.wait(DEADLINE) for process in launchers]
    return Outcome(codes, logs(folder), time.monotonic() - start, ranks)


@pytest.fixture(scope="module")
def cuts(allowed, request, tmp_path_factory):
    """Run the jobs of all selected tests at once: after the cut they sleep."""
    tests = [item for item in request.session.items if item.module is request.module]
    names = [test.callspec.params["name"] for test in tests if "name" in test.fixturenames]
    with ThreadPoolExecutor(len(CUTS)) as pool, ExitStack() as stack:
        yield {
            name: pool.submit(
                start_and_cut,
                CUTS[name],
                stack.enter_context(two_nodes()),
                tmp_path_factory.mktemp("cut"),
            )
            for name in names
        }


@pytest.mark.parametrize("name", CUTS)
def test_a_cut_link_ends_both_nodes_with_a_diagnosis(cuts, name):
    outcome = cuts[name].result()
    near, far = outcome.logs
    assert outcome.codes == [1, 1], near + far
    assert TIMEOUT - 1 < outcome.seconds < TIMEOUT + 60  # about 10 more, on an idle machine
    assert all(map(is_gone, outcome.ranks))
    expected = [
        f"  ranks 2-3 cannot be reached: node 1 ({socket.gethostname()}) does not answer\n",
        f"  rank 0 cannot be reached: its node, {ADDRESSES[0]}, does not answer.",
    ]
    for log, line in zip(outcome.logs, expected, strict=True):
        errors = [text.partition("Traceback")[0] for text in log.split("PeerError: Rank")[1:]]
        assert errors, log
        for error in errors:
            assert line in error and "Check the network between the nodes." in error, log
    assert ("the rendezvous at 10.0.0.1:29500 does not answer" in far) == bool(CUTS[name].flags)


# The race


def test_the_race_compares_with_plain_stage_3():
    def rounds(seconds, crossed, loss):
        return [slow_link.Result(Run([seconds] * 2, [9.0, loss], 0, 0), 0.9 * crossed, crossed)]

    results = {"plain": rounds(2, 4e8, 8.0), "zero++": rounds(0.5, 1e8, 8.1)}
    cells = [cell.strip() for cell in slow_link.table(results).splitlines()[-1].split("|")]
    assert cells[2:-1] == ["500", "500-500", "4.00x", "90.0", "100.0", "0.250", "8.10000"]
    assert slow_link.check_losses(results, bf16=False) == []
    results |= {"hybrid": rounds(1, 2e8, 8.1), "1-bit": rounds(1, 1e7, float("nan"))}
    wrong, lost = slow_link.check_losses(results, bf16=False)
    assert "hybrid has loss 8.1" in wrong and "1-bit" in lost


# The nodes themselves


def test_the_nodes_and_their_commands_end_with_the_block(allowed, tmp_path):
    with pytest.raises(KeyError), two_nodes() as nodes:
        process = nodes.start(1, ["sleep", "600"], tmp_path / "log")
        names = [nodes.entrance(0)[0], "netns", "list"]
        assert all(name in subprocess.check_output(names, text=True) for name in nodes.names)
        raise KeyError
    assert process.poll() is not None
    assert not any(name in subprocess.check_output(names, text=True) for name in nodes.names)


def test_a_refusal_says_what_two_nodes_need(tmp_path, monkeypatch):
    (tmp_path / "ip").write_text("#!/bin/sh\necho Operation not permitted >&2\nexit 1\n")
    (tmp_path / "ip").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(NoNamespaces, match=r"iproute2 and root.*not permitted"), two_nodes():
        pass
