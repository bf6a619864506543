"""Swap files among processes that share a directory, fork and are killed."""

import errno
import multiprocessing
import os
import signal

import pytest
import torch
from swapping import (
    BACKENDS,
    PAGE,
    assert_round_trip,
    assert_succeeds,
    descriptors_in,
    linux_only,
    open_file,
    random_pages,
    read_pages,
    start_child,
)

from zeroimpl.aio import SwapFile, aligned_buffer
from zeroimpl.config.offload import Aio

pytestmark = linux_only
forking = multiprocessing.get_context("fork")


def test_two_jobs_share_a_directory(tmp_path):
    both = forking.Barrier(2, timeout=120)

    def job():
        data = random_pages(32, seed=os.getpid())
        both.wait()
        with SwapFile(tmp_path / "shared", Aio()) as file:
            file.reserve(0, len(data))
            file.write(0, data).wait()
            both.wait()
            assert torch.equal(read_pages(file, 0, 32), data)

    for child in [start_child(job), start_child(job)]:
        assert_succeeds(child)
    assert not os.listdir(tmp_path / "shared")


def test_without_o_tmpfile_the_name_goes_at_once(tmp_path, monkeypatch):
    real, created = os.open, []

    def older_open(path, flags, *rest):
        if flags & os.O_TMPFILE == os.O_TMPFILE:
            raise OSError(errno.EOPNOTSUPP, "Operation not supported")
        created.append(path)
        return real(path, flags, *rest)

    monkeypatch.setattr(os, "open", older_open)
    with SwapFile(tmp_path, Aio()) as file:
        assert created and not os.listdir(tmp_path)
        assert_round_trip(file)


def test_sigkill_frees_the_space_although_a_forked_worker_lives_on(tmp_path):
    ours, theirs = forking.Pipe()

    def job():
        file = SwapFile(tmp_path, Aio())
        file.reserve(0, 2**24)
        if os.fork() == 0:
            theirs.send(os.getpid())
            theirs.poll(120)
            os._exit(0)
        data = random_pages(256)
        while True:
            file.write(0, data).wait()

    child = start_child(job)
    try:
        assert ours.poll(120)
        worker = ours.recv()
        (link,) = descriptors_in(tmp_path, child.pid)
        assert link.stat().st_blocks * 512 >= 2**24 and link.stat().st_nlink == 0
    finally:
        child.kill()
        child.join()
    # The kernel frees a file that has no name and that no process has open.
    assert child.exitcode == -signal.SIGKILL
    assert not os.listdir(tmp_path) and not descriptors_in(tmp_path, worker)
    ours.send("done")


@pytest.mark.parametrize("kind", BACKENDS)
def test_a_forked_child_leaves_the_parents_file_alone(tmp_path, kind):
    files = [open_file(tmp_path, kind, block_size=PAGE, queue_depth=2)]
    files[0].write(0, data := random_pages(512)).wait()
    requests = [files[0].read(0, back := aligned_buffer(len(data)))]

    def child():
        assert torch.equal(back, data)
        for use in (requests[0].wait, lambda: files[0].write(0, back)):
            with pytest.raises(RuntimeError, match="forked child"):
                use()
        del use
        files[0].discard(0, len(data))
        files[0].close()
        files.clear()
        requests.clear()
        with open_file(tmp_path, kind) as own:
            assert_round_trip(own)

    assert_succeeds(start_child(child))
    requests[0].wait()
    assert torch.equal(read_pages(files[0], 0, 512), data)
    files[0].close()
