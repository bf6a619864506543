"""What the tests of the swap file share."""

import contextlib
import importlib.util
import multiprocessing
import os
import sys
import traceback
from pathlib import Path
from unittest import mock

import numpy
import pytest
import torch
from native.emulation import require

from zeroimpl.aio import ALIGNMENT as PAGE
from zeroimpl.aio import SwapFile, aligned_buffer, backend
from zeroimpl.config.offload import Aio

BACKENDS = ["libaio", "threads"]
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")


def require_libaio():
    require(importlib.util.find_spec("zeroimpl.aio._libaio"), "libaio-dev, before the build")


def open_file(directory, kind="libaio", **settings):
    """A swap file on the named back end."""
    if kind == "libaio":
        require_libaio()
        file = SwapFile(directory, Aio(**settings))
    else:
        with mock.patch.object(backend, "_load_libaio", lambda: None):
            file = SwapFile(directory, Aio(**settings))
    assert file.backend == kind
    return file


def random_pages(count, seed=0):
    buffer = aligned_buffer(count * PAGE)
    buffer.numpy()[:] = numpy.frombuffer(numpy.random.default_rng(seed).bytes(len(buffer)), "u1")
    return buffer


def read_pages(file, first, count):
    buffer = random_pages(count, seed=999)
    file.read(first * PAGE, buffer).wait()
    return buffer


def assert_round_trip(file, seed=0):
    data = random_pages(5, seed)
    file.write(0, data).wait()
    assert torch.equal(read_pages(file, 0, 5), data)


def descriptors_in(directory, process="self"):
    """The links in /proc to the files that a process has open in a directory."""
    found = []
    for link in Path(f"/proc/{process}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            if os.readlink(link).startswith(f"{directory}/"):
                found.append(link)
    return found


def allocated(directory):
    (link,) = descriptors_in(directory)
    return link.stat().st_blocks * 512


def io_threads():
    found = []
    for task in Path("/proc/self/task").iterdir():
        with contextlib.suppress(OSError):
            if (task / "comm").read_text() == "zeroimpl-aio\n":
                found.append(task)
    return found


def start_child(function):
    """Run `function` in a fork of this process, which spares it the import of torch."""

    def main():
        torch.set_num_threads(1)  # OpenMP's threads stayed in the parent.
        try:
            function()
        except BaseException:
            traceback.print_exc()
            os._exit(1)

    child = multiprocessing.get_context("fork").Process(target=main, daemon=True)
    child.start()
    return child


def assert_succeeds(child):
    child.join(120)
    assert child.exitcode == 0
