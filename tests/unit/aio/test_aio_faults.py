"""What a swap file says about bad input, a poor system and a failing disk."""

import errno
import fcntl
import gc
import importlib
import os
import re
import resource
import signal
import sys
from unittest import mock

import pytest
import torch
from refusing import refuse
from swapping import (
    BACKENDS,
    PAGE,
    allocated,
    assert_round_trip,
    assert_succeeds,
    descriptors_in,
    linux_only,
    open_file,
    random_pages,
    read_pages,
    require_libaio,
    start_child,
)

from zeroimpl.aio import SwapFile, _native, aligned_buffer, backend
from zeroimpl.config.offload import Aio

pytestmark = linux_only
on_both = pytest.mark.parametrize("kind", BACKENDS)


@pytest.fixture(autouse=True)
def forget_earlier_warnings():
    backend.warn_once.cache_clear()


def released():
    buffer = torch.zeros(PAGE)
    buffer.untyped_storage().resize_(0)
    return buffer


def test_bad_arguments(tmp_path):
    good = aligned_buffer(2 * PAGE)
    cases = [
        (512, good, "offset must be"),
        (-PAGE, good, "offset must be"),
        (2**63, good, "No file reaches"),
        (0, good[:100], "length must be"),
        (0, good[8 : 8 + PAGE], "address must be"),
        (0, good[::2], "contiguous"),
        (0, torch.empty(PAGE, device="meta"), "on the CPU"),
        (0, released(), "released"),
    ]
    with SwapFile(tmp_path, Aio()) as file:
        for offset, buffer, message in cases:
            for start in (file.read, file.write):
                with pytest.raises(ValueError, match=message):
                    start(offset, buffer)
        for change in (file.reserve, file.discard):
            for offset, nbytes in ((1, PAGE), (0, 1), (0, -PAGE)):
                with pytest.raises(ValueError, match="multiple of 4096"):
                    change(offset, nbytes)
        with pytest.raises(TypeError, match="plain tensor"):
            file.write(0, bytes(PAGE))
        assert_round_trip(file)


def test_a_bad_directory(tmp_path):
    (tmp_path / "file").touch()
    for directory in (tmp_path / "file", tmp_path / "file" / "below"):
        with pytest.raises(NotADirectoryError, match=f"{directory}: Not a directory. Name a"):
            SwapFile(directory, Aio())


@on_both
def test_a_short_read_raises_and_the_file_goes_on(tmp_path, kind):
    with open_file(tmp_path, kind, block_size=4 * PAGE) as file:
        file.reserve(0, 3 * PAGE)
        request = file.read(PAGE, aligned_buffer(64 * PAGE))
        for _ in range(2):
            with pytest.raises(OSError, match=f"read 262,144 bytes at offset 4,096 .*{tmp_path}"):
                request.wait()
        with pytest.raises(OSError, match="came up short"):
            file.read(PAGE, aligned_buffer(3 * PAGE)).wait()
        assert request.done()
        assert_round_trip(file)


def test_a_failure_that_nothing_waits_for_is_logged(tmp_path, caplog):
    with SwapFile(tmp_path, Aio()) as file:
        file.read(0, aligned_buffer(PAGE))
    assert f"read of the swap file in {tmp_path} failed, and nothing waited" in caplog.text


@on_both
@pytest.mark.parametrize("limit", [6 * PAGE, 6 * PAGE + 512, 6 * PAGE + 1])
def test_a_write_beyond_the_size_limit_raises(tmp_path, kind, limit):
    if kind == "libaio":
        require_libaio()

    def child():
        with open_file(tmp_path, kind) as file:
            resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit))
            with pytest.raises(OSError, match=f"needs 40,960 bytes .* to {limit:,} bytes") as info:
                file.reserve(0, 10 * PAGE)
            assert info.value.errno == errno.EFBIG and allocated(tmp_path) == 0

            signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
            with pytest.raises(OSError, match=f"write 40,960 bytes at offset 0 .* to {limit:,} b"):
                file.write(0, random_pages(10)).wait()
            assert_round_trip(file)

    assert_succeeds(start_child(child))


def test_more_than_the_disk_has_is_refused_without_trying(tmp_path):
    with SwapFile(tmp_path, Aio()) as file, mock.patch.object(_native, "allocate") as allocate:
        message = rf"{tmp_path} needs {2**60:,} bytes .* has [\d,]+ bytes .* free"
        with pytest.raises(OSError, match=message) as info:
            file.reserve(0, 2**60)
        assert info.value.errno == errno.ENOSPC and not allocate.called


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EDQUOT])
def test_a_reservation_that_fails_half_way_is_undone(tmp_path, code):
    def half(fd, offset, length):
        os.posix_fallocate(fd, offset, length // 2)
        return code

    with SwapFile(tmp_path, Aio()) as file:
        file.write(0, data := random_pages(2)).wait()
        before = allocated(tmp_path)
        with mock.patch.object(_native, "allocate", half), pytest.raises(OSError) as info:
            file.reserve(2 * PAGE, 2**22)
        assert info.value.errno == code and "needs 4,194,304 bytes" in str(info.value)
        assert allocated(tmp_path) == before
        assert torch.equal(read_pages(file, 0, 2), data)


def test_without_fallocate_zeros_are_written(tmp_path):
    def unsupported(fd, offset, length):
        return errno.EOPNOTSUPP

    lacking = mock.patch.multiple(_native, allocate=unsupported, punch_hole=unsupported)
    with SwapFile(tmp_path, Aio()) as file, lacking:
        file.write(0, random_pages(4)).wait()
        file.discard(0, PAGE)
        file.reserve(0, 2**24 + PAGE)
        assert allocated(tmp_path) >= 2**24 + PAGE
        assert not read_pages(file, 0, 4).any()


def assert_falls_back(directory, caplog, message, direct=True):
    for _ in range(2):
        with SwapFile(directory, Aio()) as file:
            assert (file.backend, file.direct) == ("threads", direct)
            assert_round_trip(file)
    (said,) = (text for text in caplog.messages if "falls back to threads" in text)
    assert re.search(message, said)


@pytest.mark.parametrize("refused", ["flag", "write"])
def test_a_file_system_that_refuses_direct_io(tmp_path, caplog, monkeypatch, refused):
    real = fcntl.fcntl

    def refuse(*arguments):
        raise OSError(errno.EINVAL, "Invalid argument")

    def picky(fd, command, flags=0):
        return refuse() if flags & os.O_DIRECT else real(fd, command, flags)

    monkeypatch.setattr(*((fcntl, "fcntl", picky) if refused == "flag" else (os, "pwrite", refuse)))
    assert_falls_back(tmp_path, caplog, f"{tmp_path} refuses O_DIRECT.*ext4", direct=False)


def test_a_build_without_libaio(tmp_path, caplog, monkeypatch):
    monkeypatch.setitem(sys.modules, "zeroimpl.aio._libaio", None)
    assert_falls_back(tmp_path, caplog, "built without libaio.*libaio-dev")


def test_a_host_without_the_library(tmp_path, caplog):
    missing = ImportError("libaio.so.1: cannot open shared object file")
    with mock.patch.object(importlib, "import_module", side_effect=missing):
        assert_falls_back(tmp_path, caplog, "libaio.so.1: cannot open.*Install the library")


@pytest.mark.parametrize(
    ("code", "remedy"), [(errno.EAGAIN, "fs.aio-max-nr"), (errno.EPERM, "seccomp")]
)
def test_a_kernel_that_refuses_libaio(tmp_path, caplog, code, remedy):
    def child():
        refuse("io_setup", code)
        assert_falls_back(tmp_path, caplog, f"io_setup: {os.strerror(code)}.*{remedy}")

    require_libaio()
    assert_succeeds(start_child(child))


def test_running_out_of_descriptors_raises_and_leaks_nothing(tmp_path):
    def child():
        gc.freeze()
        before = os.listdir("/proc/self/fd")
        limit = max(map(int, before)) + 3
        resource.setrlimit(resource.RLIMIT_NOFILE, (limit, limit))
        with pytest.raises(OSError, match=r"Too many open files.*ulimit -n"):
            SwapFile(tmp_path, Aio(intra_op_parallelism=256))
        assert os.listdir("/proc/self/fd") == before and not descriptors_in(tmp_path)

    require_libaio()
    assert_succeeds(start_child(child))


@pytest.mark.skipif(not os.access("/dev/shm", os.W_OK), reason="needs /dev/shm")
def test_tmpfs_is_called_ram(caplog):
    with SwapFile("/dev/shm", Aio()) as file:
        assert_round_trip(file)
    assert "/dev/shm is on tmpfs, which is RAM" in caplog.text
