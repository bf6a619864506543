"""On real ranks, the worker runs where it was placed, and that changes no bit."""

import ctypes
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from offloading import assert_same, layers, nadam, take_step
from oracle import adamw, config
from overlapping import SPARES, let_the_worker_finish
from ranks import on_ranks
from stores import device_for, offloaded

from zeroimpl import ZeroEngine
from zeroimpl.device.affinity import cpus_of
from zeroimpl.device.device import Device
from zeroimpl.device.host import Host
from zeroimpl.device.machine import Machine
from zeroimpl.kernels import ops
from zeroimpl.optim.optimizers.fused_updater import UnitUpdate

HERE = Machine.here()
needs_two_cores = pytest.mark.skipif(
    cpus_of() is None or len(HERE.cores) < 2 or any(quota.cores < 2 for quota in HERE.quotas()),
    reason="needs affinity masks, and two cores",
)


@contextmanager
def on_two_cores():
    """Narrow this thread to one CPU of each of two cores, and yield the masks of these."""
    before = cpus_of()
    first, second = (frozenset([min(core & before)]) for core in Machine(before).cores[:2])
    os.sched_setaffinity(0, first | second)
    try:
        yield first, second
    finally:
        os.sched_setaffinity(0, before)


def settings(stage=2, store="host", own=None, offload=None, **zero):
    plain = config(stage, "bf16", zero=zero, own={"overlap": own or {}})
    return offloaded(plain, store, **offload or {})


def train(settings):
    """Return the weights, and for each kernel call: (is early, on the worker, CPUs, threads)."""
    calls, update, into, now = (
        set(),
        ops._native.update,
        UnitUpdate.into,
        SimpleNamespace(early=False),
    )

    def early(*arguments):
        with mock.patch.object(now, "early", True):
            into(*arguments)

    def spy(path, rows, threads, *rest):
        on_worker = threading.current_thread().name == "zeroimpl-update"
        calls.add((now.early, on_worker, cpus_of(), threads))
        update(path, rows, threads, *rest)

    torch.manual_seed(0)
    engine, before = ZeroEngine(layers(2, 515), settings, optimizer=adamw), cpus_of()
    step = engine.step
    with (
        mock.patch.object(ops._native, "update", spy),
        mock.patch.object(UnitUpdate, "into", early),
        mock.patch.object(engine, "step", lambda: (let_the_worker_finish(engine), step())),
    ):
        for number in range(3):
            take_step(engine, number)
        weights = engine.full_state_dict()
    assert cpus_of() == before
    engine.destroy()
    return weights, calls


@needs_two_cores
@on_ranks(1)
def test_the_worker_has_the_chosen_cpus_and_threads():
    with on_two_cores() as (first, second):
        both = first | second
        expected, calls = train(settings())
        assert calls == {(False, False, both, 1)}
        for asked, wanted in [
            (settings(store="nvme"), {(False, True, second, 1), (True, True, second, 1)}),
            (settings(1, reflow={"num_threads": 3}), {(False, True, second, 3)}),
            (settings(own={"update": True, "pin_worker": False}), {(False, True, both, 1)}),
            (
                settings(
                    3,
                    own={"spare_bytes": SPARES},
                    offload={"super_offload": True, "cpuadam_cores_perc": 1},
                    reflow={"bucketwise_cores_per_worker": 1},
                ),
                {(False, True, both, 2), (True, True, second, 1)},
            ),
        ]:
            weights, calls = train(asked)
            assert calls == wanted
            assert_same(weights, expected, asked)


@needs_two_cores
@on_ranks(3)
def test_more_ranks_than_cores_pin_nothing():
    with on_two_cores() as (first, second):
        expected, _ = train(settings(3))
        weights, calls = train(settings(3, offload={"super_offload": True}))
    assert calls == {(False, True, first | second, 1)}
    assert_same(weights, expected, "super_offload")


def a_forked_child_has(cpus):
    """A DataLoader starts its workers this way."""
    if (child := os.fork()) == 0:
        os._exit(cpus_of() != cpus)
    return os.waitpid(child, 0)[1] == 0


@needs_two_cores
@on_ranks(1)
def test_the_main_thread_is_pinned_until_the_last_engine_is_destroyed():
    pinned = settings(reflow={"pin_main_thread": True, "main_thread_cores": 1})
    with on_two_cores() as (first, second), ThreadPoolExecutor(1) as pool:
        torch.set_num_threads(2)
        try:
            engines = [ZeroEngine(layers(1, 32), pinned, optimizer=adamw) for _ in range(2)]
            assert engines[1]._parts.runtime.resources.cores.update.cpus == second
            assert cpus_of() == pool.submit(cpus_of).result() == first
            assert torch.get_num_threads() == 1
            assert a_forked_child_has(first | second)
            for _ in range(2):
                engines[0].destroy()
            assert cpus_of() == first
            engines[1].destroy()
            assert cpus_of() == pool.submit(cpus_of).result() == first | second
            assert torch.get_num_threads() == 2
        finally:
            torch.set_num_threads(1)


@needs_two_cores
@on_ranks(1)
def test_an_unpinned_worker_does_not_inherit_the_main_threads_cores():
    with on_two_cores() as (first, second):
        asked = settings(own={"pin_worker": False}, reflow={"pin_main_thread": True})
        torch.manual_seed(0)
        engine, seen = ZeroEngine(layers(1, 32), asked, optimizer=adamw), []
        with mock.patch.object(ops._native, "update", lambda *_: seen.append(cpus_of())):
            take_step(engine)
            assert cpus_of() == first
            engine.destroy()
        assert seen == [first | second]


@needs_two_cores
@on_ranks(2)
def test_enable_cpu_affinity_confines_every_thread_to_the_ranks_share():
    with on_two_cores() as cores, ThreadPoolExecutor(1) as pool:
        both = pool.submit(cpus_of).result()
        asked = settings(reflow={"enable_cpu_affinity": True})
        engine = ZeroEngine(layers(1, 32), asked, optimizer=adamw)
        assert cpus_of() == pool.submit(cpus_of).result() == cores[torch.distributed.get_rank()]
        take_step(engine)
        engine.destroy()
        assert cpus_of() == pool.submit(cpus_of).result() == both


@needs_two_cores
def test_large_host_buffers_are_first_touched_on_the_devices_node():
    device, events, memset = Device(torch.device("cpu")), [], ctypes.memset
    device.local_cpus = frozenset([max(before := cpus_of())])
    device.pin = lambda address, nbytes: events.append("pin")

    def spy(address, value, nbytes):
        events.append((cpus_of(), address, nbytes))
        memset(address, value, nbytes)

    with mock.patch.object(ctypes, "memset", spy):
        buffer = Host(device, pinned=True).zeros(2**20, torch.float32)
    assert events == [(device.local_cpus, buffer.data_ptr(), 2**22), "pin"]
    assert cpus_of() == before and not buffer.any()


@pytest.mark.parametrize("spare_bytes", [0, SPARES])
@on_ranks(1)
def test_h2d_chunk_size_bounds_the_workers_copies_to_the_device(spare_bytes):
    store, start_copy = "optimizer on host, simulated", Device.start_copy

    def largest_copy(mib):
        sizes = []

        def spy(device, target, source, stream):
            if stream is engine._parts.stepper.overlap.queue.lane.stream:
                sizes.append(target.nbytes * (not device.is_offloaded(target)))
            return start_copy(device, target, source, stream)

        with device_for(store):
            asked = settings(
                3, store, {"spare_bytes": spare_bytes}, reflow={"h2d_chunk_size_mib": mib}
            )
            engine = ZeroEngine(layers(1, 1024), asked, optimizer=adamw)
            step = engine.step
            with (
                mock.patch.object(Device, "start_copy", spy),
                mock.patch.object(engine, "step", lambda: (let_the_worker_finish(engine), step())),
            ):
                for number in range(2):
                    take_step(engine, number)
                engine.wait_for_update()
            assert engine.stats().early_updates == bool(spare_bytes)
            engine.destroy()
        return max(sizes)

    assert (largest_copy(1), largest_copy(16)) == (2**20, 2**21)


@on_ranks(2)
def test_an_optimizer_that_is_not_fused_is_refused_before_the_model_changes():
    for key, asked in [
        ("reflow", settings(3, reflow={})),
        ("super_offload", settings(3, offload={"super_offload": True})),
        ("overlap.update", settings(3, own={"update": True})),
    ]:
        model = layers(1, 32)
        with pytest.raises(ValueError, match=f"{key} asks for an overlapped update.*NAdam"):
            ZeroEngine(model, asked, optimizer=nadam)
        assert type(model[0].weight) is torch.nn.Parameter
        assert model[0].weight.dtype == torch.float32
