"""Tests on GPUs, for `make gpu-test`. The ordinary suite skips them.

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
from layouts import DEVICE, ON_A_CARD, worlds

SECONDS = 90  # for one test, which may have to start CUDA and NCCL, or compile
GRACE = 10


def pytest_addoption(parser):
    parser.addoption("--deadline", type=float, default=math.inf, help="Unix time; later tests fail")
    parser.addoption("--small", action="store_true", help="only the last case of each GPU test")


def pytest_configure(config):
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


def pytest_terminal_summary(terminalreporter):
    if ON_A_CARD:
        card = f"{torch.cuda.device_count()} x {torch.cuda.get_device_name(0)}"
        terminalreporter.write_line(f"On {card}, with torch {torch.__version__}")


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
        item.group = world or "alone", item.path.stem.split("_")[1]
        item.add_marker(pytest.mark.xdist_group("-".join(item.group)))
        last[item.path, item.originalname] = item
    if config.getoption("small"):
        config.hook.pytest_deselected(items=[item for item in ours if item not in last.values()])
        items[:] = [item for item in items if item not in ours or item in last.values()]
    items.sort(key=lambda item: getattr(item, "group", ()))  # a change of world costs time


@pytest.fixture(autouse=True)
def seconds(request, tmp_path_factory):
    """What a test may take. A hang in this very process ends it, and xdist starts another.

    xdist then gives the same test to the new process, which knows it by the file of its stacks.
    """
    folder = tmp_path_factory.getbasetemp()
    shared = folder.parent if hasattr(request.config, "workerinput") else folder
    stacks = shared / f"{zlib.crc32(request.node.nodeid.encode())}.stacks"
    if stacks.exists():
        pytest.fail(f"it hung or crashed its process\n{stacks.read_text()}", pytrace=False)
    allowed = min(SECONDS, request.config.getoption("deadline") - time.time())
    if allowed < 1:
        pytest.fail("not run: the time is up", pytrace=False)
    with stacks.open("w") as file:
        faulthandler.dump_traceback_later(allowed + GRACE, exit=True, file=file)
        yield allowed
        faulthandler.cancel_dump_traceback_later()
    stacks.unlink()
