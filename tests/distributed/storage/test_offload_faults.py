"""Disks that fill or fail, memory that does not suffice, and jobs that run long or are killed."""

import gc
import os
import signal
import threading
from contextlib import nullcontext
from unittest import mock

import psutil
import pytest
import torch
import torch.distributed as dist
from file_limits import files_of_at_most
from models import LanguageModel, language_loss, size
from offloading import assert_same, layers, swap_files, take_step
from oracle import Twins, adamw, config, sgd
from ranks import _context, on_ranks
from stores import offloaded

from zeroimpl import CheckpointError, OffloadError, ZeroEngine, utils, zero
from zeroimpl.device import available
from zeroimpl.sharding.parameters.info import param_info


def file_size_limit(nbytes, rank=1):
    return files_of_at_most(nbytes) if dist.get_rank() == rank else nullcontext()


def assert_ranks_still_work():
    Twins(LanguageModel(), offloaded(config(3), "nvme")).train(language_loss, steps=1)


@pytest.mark.parametrize(("optimizer", "itemsize"), [(adamw, 16), (sgd, 12)])
@on_ranks(2)
def test_all_space_is_reserved_at_start_up(tmp_path, optimizer, itemsize):
    engine = ZeroEngine(layers(), offloaded(config(3), "nvme", tmp_path), optimizer=optimizer)
    (file,) = swap_files(tmp_path)
    reserved = os.stat(file)
    assert reserved.st_blocks * 512 >= reserved.st_size == itemsize * size(engine) // 2
    take_step(engine)
    memory = engine.memory()
    assert os.stat(file).st_size - memory.spare == reserved.st_size == memory.on_disk
    engine.destroy()
    assert not swap_files(tmp_path)


@on_ranks(2)
def test_too_little_space_on_one_rank_is_refused_on_all_with_the_bytes(tmp_path):
    model = layers()
    needed = f"needs {8 * size(model):,} bytes for each rank"
    with file_size_limit(4096), pytest.raises((OSError, RuntimeError), match=needed):
        ZeroEngine(model, offloaded(config(3), "nvme", tmp_path), optimizer=adamw)
    assert not any(map(param_info, model.parameters())) and not swap_files(tmp_path)
    take_step(ZeroEngine(model, offloaded(config(3), "nvme", tmp_path), optimizer=adamw))


@on_ranks(2)
def test_a_directory_that_one_rank_cannot_use_is_refused_on_all(tmp_path):
    (file := tmp_path / "a file").touch()
    settings = offloaded(config(3), "nvme", file if dist.get_rank() else tmp_path)
    with pytest.raises((OSError, RuntimeError), match="a file"):
        ZeroEngine(layers(), settings)
    with pytest.raises((OSError, RuntimeError), match="a file"), zero.Init(config=settings):
        layers()


@on_ranks(2)
def test_a_disk_that_fills_under_init_raises_on_all_ranks():
    full = pytest.raises(OffloadError, match=r"rank 1.* needs 32,768 bytes")
    with file_size_limit(100_000), full, zero.Init(config=offloaded(config(3), "nvme")):
        layers()
    assert_ranks_still_work()


@pytest.mark.parametrize("stage", [1, 2, 3])
@pytest.mark.parametrize("room", [0, 300_000 // 4096 * 4096], ids=["failed", "short"])
@on_ranks(2)
def test_a_failed_write_raises_on_all_ranks_within_its_step(stage, room):
    engine = ZeroEngine(layers(), offloaded(config(stage), "nvme"), optimizer=adamw)
    take_step(engine)
    with file_size_limit(room), pytest.raises(OffloadError, match=r"rank 1\. Could not write"):
        take_step(engine)
        engine.wait_for_update()
    with pytest.raises(OffloadError, match="rank 1"):
        take_step(engine)
    engine.destroy()
    assert_ranks_still_work()


USES = {
    "forward": lambda engine: engine(torch.ones(128)),
    "on demand": lambda engine: engine.module[5].weight.sum(),
    "state": lambda engine: utils.safe_get_full_optimizer_state(engine.module[5].weight, "exp_avg"),
    "master": lambda engine: utils.safe_get_full_fp32_param(engine.module[5].weight),
}


@pytest.mark.parametrize("use", [*USES, "backward", "step"])
@on_ranks(2)
def test_a_short_read_raises_on_all_ranks_before_any_result(tmp_path, use):
    late = config(3, own={"overlap": {"spare_bytes": 0}})  # an early write would extend the file
    engine = ZeroEngine(layers(), offloaded(late, "nvme", tmp_path), optimizer=adamw)
    take_step(engine)
    engine.wait_for_update()
    if use not in USES:
        loss = engine(torch.ones(128)).sum()
    if use == "step":
        engine.backward(loss)
        engine._parts.runtime.resources.stores.settle()
    if dist.get_rank():
        os.truncate(*swap_files(tmp_path), 4096)
    act = {**USES, "backward": lambda e: e.backward(loss), "step": ZeroEngine.step}[use]
    with pytest.raises(OffloadError, match=r"rank 1\. Could not read .* short"):
        act(engine)
        engine.wait_for_update()
    for again in (*USES.values(), lambda e: utils.safe_get_local_fp32_param(e.module[0].weight)):
        with pytest.raises(OffloadError):
            again(engine)
    assert_ranks_still_work()


def break_disk(directory, *engines):
    for engine in engines:
        engine.stats()  # which waits for this rank's worker
        engine._parts.runtime.resources.stores.settle()
    for file in swap_files(directory):
        os.truncate(file, 0)


@pytest.mark.parametrize("store", ["optimizer on nvme", "nvme"])
@pytest.mark.parametrize("call", ["step", "lerp_"])
@on_ranks(2)
def test_weights_elsewhere_outlive_the_optimizers_disk(tmp_path, call, store):
    settings = offloaded(config(3, "bf16", own={"overlap": {"spare_bytes": 0}}), store)
    settings["zero_optimization"]["offload_optimizer"]["nvme_path"] = str(tmp_path)
    engine = ZeroEngine(layers(2), settings, optimizer=adamw)
    average = ZeroEngine(layers(2), config(3, "bf16"))
    before = [one.full_state_dict() for one in (engine, average)]
    engine.backward(engine(torch.ones(128, dtype=torch.bfloat16)).sum())
    break_disk(tmp_path, engine)
    with pytest.raises(OffloadError, match="rank 0"):
        engine.step() if call == "step" else engine.lerp_(average, 0.5)
        engine.wait_for_update()
    with pytest.raises((OffloadError, CheckpointError), match="rank 0"):
        average.lerp_(engine, 0.5)
    assert_same(average.full_state_dict(), before[1], "a failed disk")
    if call == "lerp_":
        assert_same(engine.full_state_dict(), before[0], "a failed disk")
    engine.destroy()
    assert_same(engine.module.state_dict(), before[0], "a failed disk")


@on_ranks(2)
def test_two_engines_that_lose_a_disk_in_one_pass_both_know(tmp_path):
    settings = offloaded(config(3), "nvme", tmp_path)
    engines = [ZeroEngine(layers(2), settings, optimizer=adamw) for _ in range(2)]
    x = torch.ones(128, requires_grad=True)
    sum(engine(x).sum() for engine in engines).backward()
    loss = sum(engine(x).sum() for engine in engines)
    break_disk(tmp_path, *engines)
    with pytest.raises(OffloadError):
        engines[0].backward(loss)
    for engine in engines:
        with pytest.raises(OffloadError):
            engine.full_state_dict()


@on_ranks(2)
def test_two_jobs_share_a_directory(tmp_path):
    settings = offloaded(config(3), "nvme", tmp_path)
    jobs = [Twins(LanguageModel(), settings, adamw) for _ in range(2)]
    for twins in jobs * 2:
        twins.train(language_loss, steps=1)
    assert len(swap_files(tmp_path)) == 2


def train_until_killed(directory, ready):
    engine = ZeroEngine(layers(), offloaded(config(3), "nvme", directory), optimizer=adamw)
    while True:
        take_step(engine)
        ready.set()


def test_swap_files_vanish_after_sigkill(tmp_path):
    job = _context.Process(target=train_until_killed, args=(tmp_path, ready := _context.Event()))
    job.start()
    try:
        assert ready.wait(60)
        (file,) = swap_files(tmp_path, job.pid)
        assert os.stat(file).st_size > 0 and os.stat(file).st_nlink == 0
    finally:
        os.kill(job.pid, signal.SIGKILL)
        job.join()
    assert not list(tmp_path.iterdir())


# Host memory


@on_ranks(2)
def test_a_configuration_that_cannot_fit_is_refused_with_the_sum():
    model = layers(4, 1000)
    scarce = mock.patch("zeroimpl.monitor.capacity.available_host_bytes", lambda: 10**7)
    expected = r"0.064 GB .* 0.042 GB .*0.004 GB .* 0.004 GB .* 0.008 GB .* 0.016 GB"
    with scarce:
        with pytest.raises(MemoryError, match=expected):
            ZeroEngine(model, offloaded(config(3, "bf16"), "host"), optimizer=adamw)
        take_step(ZeroEngine(model, offloaded(config(3, "bf16"), "nvme"), optimizer=adamw))


@on_ranks(2)
def test_init_stops_before_host_memory_runs_out():
    left = mock.patch("zeroimpl.zero.construction.available_host_bytes", lambda: 10**8)
    with left, pytest.raises(MemoryError, match="nvme"), zero.Init(remote_device="cpu"):
        layers(8, 2048)


@pytest.mark.parametrize(
    ("line", "folder", "files"),
    [
        ("0::/job/rank", "job", ("memory.max", "memory.current", "")),
        ("4:memory:/job", "memory", ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_")),
    ],
)
def test_a_cgroup_limits_what_is_available(tmp_path, monkeypatch, line, folder, files):
    (limit, usage, prefix), group = files, tmp_path / folder
    group.mkdir()
    (group / limit).write_text("1000\n")
    (group / usage).write_text("700\n")
    (group / "memory.stat").write_text(
        f"anon 5\n{prefix}active_file 20\n{prefix}inactive_file 30\n"
    )
    (tmp_path / "cgroup").write_text(f"3:cpu:/\n{line}\n")
    monkeypatch.setattr(available, "_MEMBERSHIP", tmp_path / "cgroup")
    monkeypatch.setattr(available, "_ROOT", tmp_path)
    monkeypatch.setattr(psutil, "swap_memory", lambda: mock.Mock(free=7))
    assert available.available_host_bytes() == 357


def resident(field):
    with open("/proc/self/status") as status:
        return next(int(line.split()[1]) * 1024 for line in status if line.startswith(field))


def peak_growth(store, results):
    torch.set_num_threads(1)
    take_step(ZeroEngine(layers(2), offloaded(config(3), store), optimizer=adamw))  # loads code
    settings, before = offloaded(config(3), store, buffer_count=2), resident("VmRSS")
    with zero.Init(config=settings):
        model = layers(40, 512)
    engine = ZeroEngine(model, settings, optimizer=adamw)
    for step in range(2):
        take_step(engine, step)
    results.put((resident("VmHWM") - before, engine.memory()))


@pytest.mark.parametrize("store", ["host", "nvme"])
def test_peak_memory_is_the_state_in_memory_and_the_buffers(store):
    job = _context.Process(target=peak_growth, args=(store, results := _context.Queue()))
    job.start()
    growth, memory = results.get(timeout=120)
    job.join()
    assert memory.model_state == 16 * 40 * 512**2
    formula = memory.on_host + memory.peak_buffers + memory.peak_staging
    assert growth <= formula + 24 * 2**20  # for autograd's own tensors and the allocator's slack
    assert formula < (1.1 if store == "host" else 0.4) * memory.model_state


@pytest.mark.slow
@pytest.mark.usefixtures("fresh_ranks")
@on_ranks(2)
def test_memory_and_open_files_stay_flat_over_1000_steps():
    """In a heap that earlier tests had left full of holes, resident memory would grow anyway."""
    engine, process = (
        ZeroEngine(layers(1, 64), offloaded(config(3), "nvme"), optimizer=adamw),
        psutil.Process(),
    )

    def after(steps):
        for step in range(steps):
            take_step(engine, step)
        for thread in threading.enumerate():
            if thread.name == "zeroimpl-update":
                thread.join()
        gc.collect()
        held = process.num_fds(), process.num_threads()
        return held, len(gc.get_objects()), resident("VmRSS")

    (held, objects, memory), (held_now, objects_now, memory_now) = after(50), after(1000)
    assert held_now == held and objects_now < objects + 200 and memory_now < memory + 2**21


@pytest.mark.parametrize("in_background", [False, True])
@on_ranks(2)
def test_a_disk_that_fails_in_a_save_stops_its_own_engine_alone(tmp_path, in_background):
    (swap := tmp_path / "swap").mkdir(exist_ok=True)
    engine = ZeroEngine(layers(2), offloaded(config(3), "nvme", swap), optimizer=adamw)
    take_step(engine)
    if dist.get_rank():
        break_disk(swap, engine)
    with pytest.raises(CheckpointError, match="rank 1"):
        engine.save_checkpoint(tmp_path / "saves", async_save=in_background)
        engine.wait_for_checkpoint()
    assert_ranks_still_work()
    with pytest.raises(OffloadError, match="rank 1"):
        take_step(engine)
