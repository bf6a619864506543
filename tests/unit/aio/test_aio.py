"""A swap file returns what it was given, and each setting has its effect."""

import ctypes
import gc
import itertools
import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from swapping import (
    BACKENDS,
    PAGE,
    allocated,
    assert_round_trip,
    descriptors_in,
    io_threads,
    linux_only,
    open_file,
    random_pages,
    read_pages,
)
from torch.multiprocessing.reductions import StorageWeakRef

from zeroimpl.aio import Request, SwapFile, aligned_buffer
from zeroimpl.config.offload import Aio

pytestmark = linux_only
on_both = pytest.mark.parametrize("kind", BACKENDS)


@on_both
@pytest.mark.parametrize(
    ("block_size", "depth", "threads"), [(PAGE, 1, 1), (3 * PAGE, 5, 3), (2**20, 64, 2)]
)
@pytest.mark.parametrize(("single", "overlap"), list(itertools.product([False, True], repeat=2)))
def test_round_trips(tmp_path, kind, block_size, depth, threads, single, overlap):
    settings = {"block_size": block_size, "queue_depth": depth, "intra_op_parallelism": threads}
    sizes = [1, 2, 3, 7, 257, 1, 40]
    starts = list(itertools.accumulate(sizes, initial=0))
    data, back = random_pages(sum(sizes)), aligned_buffer(sum(sizes) * PAGE)
    ranges = [slice(a * PAGE, b * PAGE) for a, b in itertools.pairwise(starts)]
    with open_file(
        tmp_path, kind, single_submit=single, overlap_events=overlap, **settings
    ) as file:
        file.reserve(0, len(data))
        reads = []
        for part, write in [(part, file.write(part.start, data[part])) for part in ranges]:
            write.wait()
            reads.append(file.read(part.start, back[part]))
        for read in reads:
            read.wait()
    assert torch.equal(back, data)


@on_both
def test_any_dtype_and_offsets_beyond_4_gib(tmp_path, kind):
    weight = aligned_buffer(2 * PAGE).view(torch.bfloat16).view(64, 64).normal_()
    back = torch.nn.Parameter(aligned_buffer(2 * PAGE).view(torch.bfloat16).view(64, 64))
    with open_file(tmp_path, kind) as file:
        file.write(2**32 + PAGE, weight).wait()
        file.read(2**32 + PAGE, back).wait()
        assert not read_pages(file, 1, 2).any()
        file.write(0, torch.empty(0)).wait()
    assert torch.equal(back, weight)


@on_both
def test_many_threads_share_a_file(tmp_path, kind):
    def swap(index):
        data = random_pages(4, seed=index)
        file.write(index * len(data), data).wait()
        return torch.equal(read_pages(file, index * 4, 4), data)

    with open_file(tmp_path, kind, block_size=PAGE) as file, ThreadPoolExecutor(4) as pool:
        assert all(pool.map(swap, range(40)))


def kernel_rings():
    """The addresses of the rings in which the kernel reports finished asynchronous I/O."""
    lines = Path("/proc/self/maps").read_text().splitlines()
    return {int(line.split("-")[0], 16) for line in lines if "/[aio]" in line}


def test_libaio_really_runs(tmp_path):
    gc.collect()
    others = kernel_rings()
    with open_file(tmp_path, "libaio", block_size=PAGE, queue_depth=64) as file:
        (ring,) = kernel_rings() - others
        assert_round_trip(file)
        _id, _size, _head, tail = (ctypes.c_uint * 4).from_address(ring)
        assert tail == 10
        (link,) = descriptors_in(tmp_path)
        flags = Path(f"/proc/self/fdinfo/{link.name}").read_text().split()[3]
        assert file.direct and int(flags, 8) & os.O_DIRECT


def counters_after_writing(directory, kind, **settings):
    with open_file(directory, kind, **{"block_size": PAGE, **settings}) as file:
        file.write(0, aligned_buffer(96 * PAGE)).wait()
        return file.counters()


@on_both
def test_the_block_size_cuts_a_request(tmp_path, kind):
    for pages, blocks in ((1, 96), (5, 20), (256, 1)):
        (thread,) = counters_after_writing(tmp_path, kind, block_size=pages * PAGE)
        assert thread.blocks == blocks


@on_both
def test_the_queue_is_filled_to_its_depth(tmp_path, kind):
    for depth in (1, 7, 48):
        (thread,) = counters_after_writing(tmp_path, kind, queue_depth=depth)
        assert thread.deepest == depth


@on_both
def test_batches_and_single_submission(tmp_path, kind):
    (batched,) = counters_after_writing(tmp_path, kind, overlap_events=False)
    (single,) = counters_after_writing(tmp_path, kind, overlap_events=False, single_submit=True)
    assert (batched.submissions, single.submissions) == (96 // 8, 96)
    assert batched.refills == single.refills == 0


def until(condition):
    """Poll for something that the scheduler decides the moment of."""
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.001)


@on_both
def test_overlap_refills_a_queue_that_is_not_empty(tmp_path, kind):
    def has_refilled():
        for request in [file.write(2 * i * 2**16, data[i]) for i in range(len(data))]:
            request.wait()
        return file.counters()[0].refills

    data = aligned_buffer(2**21).view(32, -1)
    with open_file(tmp_path, kind) as file:
        file.reserve(0, 2**22)
        until(has_refilled)


@on_both
def test_every_thread_submits(tmp_path, kind):
    def all_have_worked():
        file.write(0, aligned_buffer(64 * PAGE)).wait()
        return [thread.blocks > 0 for thread in file.counters()] == [True] * 3

    with open_file(tmp_path, kind, block_size=PAGE, queue_depth=2, intra_op_parallelism=3) as file:
        until(all_have_worked)


@on_both
def test_idle_threads_sleep(tmp_path, kind):
    def states():
        return {(task / "stat").read_text().split()[2] for task in io_threads()}

    with open_file(tmp_path, kind, intra_op_parallelism=2) as file:
        assert_round_trip(file)
        until(lambda: states() == {"S"})


def test_new_settings_keep_the_contents(tmp_path):
    data = random_pages(8)
    with SwapFile(tmp_path, Aio()) as file:
        request = file.write(0, data)
        file.configure(Aio(block_size=2 * PAGE))
        assert request.done()
        assert torch.equal(read_pages(file, 0, 8), data)
        assert file.counters()[0].blocks == 4
    assert not descriptors_in(tmp_path)


@pytest.fixture
def stuck(tmp_path):
    """A swap file whose disk is a pipe, and a function that lets it serve one read of a page."""
    file = open_file(tmp_path)
    (link,) = descriptors_in(tmp_path)
    outlet, inlet = os.pipe()
    os.dup2(outlet, int(link.name))
    os.close(outlet)
    yield file, lambda value: os.write(inlet, bytes([value]) * PAGE)
    os.close(inlet)
    file.close()


def test_requests_return_at_once_and_are_served_in_order(stuck):
    file, serve = stuck
    buffers = aligned_buffer(20 * PAGE).view(20, PAGE)
    requests = [file.read(0, buffer) for buffer in buffers]
    assert not any(request.done() for request in requests)
    for value in range(20):
        serve(value)
    for request in requests:
        request.wait()
        request.wait()
    assert buffers[:, -1].tolist() == list(range(20))


def test_waiting_lets_other_threads_run_and_ctrl_c_ends_it(stuck):
    file, serve = stuck
    request = file.read(0, buffer := aligned_buffer(PAGE))
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGINT)).start()
            request.wait()
    finally:
        signal.signal(signal.SIGINT, previous)
    assert not request.done()
    serve(7)
    request.wait()
    assert (buffer == 7).all()


def test_memory_lives_as_long_as_its_transfer_and_no_longer(stuck):
    file, serve = stuck
    dropped, repointed = aligned_buffer(PAGE), aligned_buffer(PAGE).detach()
    memories = [StorageWeakRef(tensor.untyped_storage()) for tensor in (dropped, repointed)]
    file.read(0, dropped)
    request = file.read(0, repointed)
    del dropped
    repointed.set_()
    gc.collect()
    assert [memory.expired() for memory in memories] == [False, False]

    serve(1), serve(2)
    request.wait()
    assert memories[1].expired()
    file.close()
    assert memories[0].expired()


@on_both
def test_dropping_tensors_with_writes_in_flight(tmp_path, kind):
    with open_file(tmp_path, kind, block_size=PAGE, queue_depth=2) as file:
        for index in range(50):
            file.write(index * 16 * PAGE, random_pages(16, seed=index))
        file.configure(Aio())
        for index in range(50):
            assert torch.equal(read_pages(file, index * 16, 16), random_pages(16, seed=index))


@on_both
@pytest.mark.parametrize("how", ["close", "collect"])
def test_the_end_of_a_file_waits_for_its_transfers(tmp_path, kind, how):
    file = open_file(tmp_path, kind, block_size=PAGE)
    file.write(0, data := random_pages(200)).wait()
    request = file.read(0, back := aligned_buffer(len(data)))
    if how == "close":
        file.close()
        file.close()
        file.discard(0, PAGE)
        for use in (lambda f: f.read(0, back), lambda f: f.reserve(0, PAGE)):
            with pytest.raises(ValueError, match="is closed"):
                use(file)
    else:
        del file
    assert request.done() and torch.equal(back, data)
    request.wait()
    assert not descriptors_in(tmp_path)


def test_space_is_reserved_as_zeros_and_given_back(tmp_path):
    with SwapFile(directory := tmp_path / "made" / "here", Aio()) as file:
        file.reserve(0, 2**22)
        assert allocated(directory) >= 2**22
        assert not read_pages(file, 0, 1024).any()

        file.write(0, data := random_pages(1024)).wait()
        file.discard(2**21, 2**21)
        assert 2**21 <= allocated(directory) < 2**22
        file.reserve(2**20, 2**22)
        assert allocated(directory) >= 2**20 + 2**22
        assert torch.equal(read_pages(file, 0, 256), data[: 2**20])
        assert not read_pages(file, 256, 1024).any()
        assert not os.listdir(directory)


def usage():
    gc.collect()
    resident = int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE")
    return len(os.listdir("/proc/self/fd")), len(io_threads()), resident


@on_both
def test_files_threads_and_memory_stay_flat_over_1000_swaps(tmp_path, kind):
    def swap(times):
        for _ in range(times):
            buffer = aligned_buffer(8 * PAGE).fill_(1)
            file.write(0, buffer).wait()
            file.read(0, buffer)
            file.read(0, buffer).wait()

    with open_file(tmp_path, kind, block_size=4 * PAGE, intra_op_parallelism=2) as file:
        swap(50)
        *before, memory_before = usage()
        swap(1000)
        *after, memory_after = usage()
        assert sum(type(thing) is Request for thing in gc.get_objects()) <= 3
    assert after == before
    assert memory_after - memory_before < 2**22


@on_both
def test_closing_gives_back_descriptors_and_threads(tmp_path, kind):
    descriptors, threads, _ = usage()
    rings = kernel_rings()
    with open_file(tmp_path, kind, intra_op_parallelism=3) as file:
        assert_round_trip(file)
    assert (len(os.listdir("/proc/self/fd")), kernel_rings()) == (descriptors, rings)
    until(lambda: len(io_threads()) <= threads)
