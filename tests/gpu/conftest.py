"""Tests on GPUs, for `make gpu` and `make gpu-test`. The ordinary suite skips them.

Each file runs in a process of its own for each world, so a hang or a poisoned CUDA context holds
up only the tests that are most like it.
"""

import faulthandler
import math
import os
import time
import zlib
from pathlib import Path

import pytest
import torch
from layouts import DEVICE, ON_A_CARD, WORLDS, worlds
from probe import probe

from benchmarks.gpu import plan as gpu_plan
from benchmarks.harness import notes as gpu_notes

SECONDS = 60 if ON_A_CARD else 180  # for one test, which may have to start CUDA and NCCL
GRACE = 10


def pytest_addoption(parser):
    parser.addoption("--deadline", type=float, default=math.inf, help="Unix time; later tests fail")
    parser.addoption("--small", action="store_true", help="only the last case of each GPU test")


def pytest_configure(config):
    config.addinivalue_line("markers", "takes_long: a GPU test that gets twice the time")
    config.addinivalue_line("markers", "xdist_group: `make gpu` runs pytest without its plugins")
    if DEVICE not in (None, "cuda", "simulated"):
        raise pytest.UsageError(f"The device must be cuda or simulated, not {DEVICE!r}.")
    if ON_A_CARD:
        if not torch.cuda.is_available():
            raise pytest.UsageError("torch finds no GPU. DEVICE=simulated rehearses the tests.")
        os.environ |= {
            "GLOO_SOCKET_IFNAME": "lo",
            "NCCL_SOCKET_IFNAME": "lo",
            "CUDA_DEVICE_MAX_CONNECTIONS": "32",  # streams that share a queue cannot race
            "PYTORCH_NVML_BASED_CUDA_CHECK": "1",  # ranks are forked after torch's import
            "TORCHINDUCTOR_COMPILE_THREADS": "1",
        }
        if WORLDS not in os.environ:  # xdist's workers inherit the answer
            print(f"Probe: {(note := probe()).text}", flush=True)
            found = gpu_plan.worlds(DEVICE, torch.cuda.device_count(), note.value == 1)
            os.environ[WORLDS] = ",".join(map(str, found))


def pytest_runtest_logreport(report):
    """Tell `make gpu` at once, which may stop this process before pytest's own summary."""
    if DEVICE is not None and (report.when == "call" or not report.passed):
        text = report.longreprtext if report.failed else ""
        gpu_notes.record(report.nodeid.partition("::")[2], gpu_notes.Note(report.outcome, text))


def pytest_sessionfinish(session):
    """It is no error if a file has no test for a world, or if all passed in an earlier run."""
    if (
        gpu_notes.VARIABLE in os.environ
        and session.exitstatus == pytest.ExitCode.NO_TESTS_COLLECTED
    ):
        session.exitstatus = pytest.ExitCode.OK


def pytest_terminal_summary(terminalreporter):
    if ON_A_CARD:
        card = f"{torch.cuda.device_count()} x {torch.cuda.get_device_name(0)}"
        ranks = " and ".join(worlds())
        terminalreporter.write_line(f"On {card} as {ranks}, with torch {torch.__version__}")


def pytest_generate_tests(metafunc):
    if "world" in metafunc.fixturenames:
        metafunc.parametrize("world", worlds().values(), ids=list(worlds()))


@pytest.hookimpl(tryfirst=True)  # xdist reads the groups in the same hook
def pytest_collection_modifyitems(config, items):
    ours = [item for item in items if item.path.parent == Path(__file__).parent]
    if DEVICE is None:
        for item in ours:
            item.add_marker(pytest.mark.skip(reason="`make gpu-test` runs it"))
        return
    names, last = {world: name for name, world in worlds().items()}, {}
    for item in ours:
        world = names.get(item.callspec.params.get("world")) if hasattr(item, "callspec") else None
        item.group = world or "alone", item.path.stem.removeprefix("test_").removesuffix("_on_gpu")
        item.add_marker(pytest.mark.xdist_group("-".join(item.group)))
        last[item.path, item.originalname] = item
    done, has_one_rank = gpu_notes.recorded(), any(world.size == 1 for world in names)
    dropped = [
        item
        for item in ours
        if item.nodeid.partition("::")[2] in done
        or (item.group[0] == "alone" and not has_one_rank)
        or (config.getoption("small") and item not in last.values())
    ]
    config.hook.pytest_deselected(items=dropped)
    items[:] = [item for item in items if item not in dropped]
    items.sort(key=lambda item: getattr(item, "group", ()))  # a change of world costs time


@pytest.fixture(autouse=True)
def seconds(request, tmp_path_factory):
    """Return the seconds that a test may take, and end this process if the test hangs in it.

    xdist then starts a new process and gives it the same test. That process finds the file with the
    stacks of the first attempt, and fails the test with them.
    """
    folder = tmp_path_factory.getbasetemp()
    shared = folder.parent if hasattr(request.config, "workerinput") else folder
    stacks = shared / f"{zlib.crc32(request.node.nodeid.encode())}.stacks"
    if stacks.exists():
        pytest.fail(f"it hung or crashed its process\n{stacks.read_text()}", pytrace=False)
    most = SECONDS * (2 if request.node.get_closest_marker("takes_long") else 1)
    allowed = min(most, request.config.getoption("deadline") - time.time())
    if allowed < 1:
        pytest.fail("not run: the time is up", pytrace=False)
    with stacks.open("w") as file:
        faulthandler.dump_traceback_later(allowed + GRACE, exit=True, file=file)
        yield allowed
        faulthandler.cancel_dump_traceback_later()
    stacks.unlink()
