"""The jobs that the ranks of the subject `checkpoint` run: `race`, `memory` and `export`."""

import os
import shutil
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import nn

from benchmarks.checkpoints.savers import SAVERS, Saver, Zeroimpl
from benchmarks.harness.rank import peak_rss
from benchmarks.io import nvme
from benchmarks.io.aio import Fio
from zeroimpl import cli
from zeroimpl.config.offload import Aio

WIDTH, HEADS, TOKENS = 768, 12, 8
STATE_BYTES = 12  # of a parameter: the weight and Adam's two moments, in fp32


def timed(action: Callable[[], Any]) -> tuple[float, Any]:
    """The seconds of the slowest rank, and this rank's result."""
    dist.barrier()
    start = time.perf_counter()
    result = action()
    return slowest(time.perf_counter() - start), result


def slowest(seconds: float) -> float:
    dist.all_reduce(most := torch.tensor(seconds, dtype=torch.float64), dist.ReduceOp.MAX)
    return most.item()


def sync(path: Path, evict: bool = False) -> None:
    """Sync a tree, of which each rank takes a part. `evict` also drops it from the page cache."""
    dist.barrier()
    for one in sorted([path, *path.rglob("*")])[dist.get_rank() :: dist.get_world_size()]:
        descriptor = os.open(one, os.O_RDONLY)
        os.fsync(descriptor)
        if evict:
            os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)
        os.close(descriptor)


def remove(path: Path) -> None:
    """Delete a tree and sync its parent, so that the deletion slows no later measurement."""
    dist.barrier()
    if dist.get_rank() == 0:
        shutil.rmtree(path)
    sync(path.parent)


def save_seconds(saver: Saver, path: Path) -> float:
    return timed(lambda: (saver.save(path), sync(path)))[0]


def load_seconds(saver: Saver, path: Path) -> float:
    sync(path, evict=True)
    return timed(partial(saver.load, path))[0]


def disk_seconds(disk: Path, nbytes: int) -> float:
    """fio writes a new file, as a save does, with one job for each rank. Then it is synced."""
    folder, seconds = disk / "fio", 0.0
    if dist.get_rank() == 0:
        folder.mkdir()
        fio = Fio(str(folder), nbytes, dist.get_world_size(), Aio())
        with open(folder / "swap", "wb") as file:
            os.posix_fallocate(file.fileno(), 0, fio.part * fio.jobs)
            seconds, start = fio.seconds("write", nbytes), time.perf_counter()
            os.fsync(file.fileno())
            seconds += time.perf_counter() - start
    remove(folder)
    return slowest(seconds)


def copy_seconds(source: np.ndarray, target: np.ndarray) -> float:
    """All ranks copy at once, into memory that is already mapped. The faster of two ways counts."""
    by_torch = partial(torch.from_numpy(target).copy_, torch.from_numpy(source))
    return min(timed(way)[0] for way in (by_torch, partial(np.copyto, target, source)))


def two_losses(saver: Saver, x: torch.Tensor) -> list[float]:
    """Take two steps. The first loss depends on the weights, and the second on the moments too.

    The inputs vary, since on a constant gradient Adam makes the same update from any state.
    """
    return [saver.step(x.roll(shift, -1)) for shift in (1, 2)]


def require_resumed(saver: Saver, x: torch.Tensor, expected: list[float]) -> None:
    if (losses := two_losses(saver, x)) != expected:
        raise SystemExit(f"After a load the losses are {losses}, where they were {expected}.")


def check_resuming(saver: Saver, x: torch.Tensor, disk: Path) -> float | None:
    """Check that each kind of save resumes to the same losses. This is the warm-up too.

    Return the stall of this first asynchronous save, which has to allocate the snapshot's memory.
    """
    paths, stall, wait = [disk / "at once"], None, None
    saver.save(paths[0])
    if saver.start_save:
        paths.append(disk / "in the background")
        stall, wait = timed(partial(saver.start_save, paths[1]))
    expected = two_losses(saver, x)
    if wait:
        wait()
    for path in paths:
        saver.load(path)
        require_resumed(saver, x, expected)
        remove(path)
    return stall


def race(folder: str, name: str, layers: int, rounds: int) -> dict[str, Any]:
    disk = Path(folder)
    torch.manual_seed(0)
    block = partial(nn.TransformerEncoderLayer, WIDTH, HEADS, 4 * WIDTH, 0.0, norm_first=True)
    model = nn.Sequential(*(block() for _ in range(layers)))
    nbytes = STATE_BYTES * sum(param.numel() for param in model.parameters())
    saver, path, measured = SAVERS[name].prepare(model), disk / "checkpoint", []
    x = torch.randn(TOKENS, WIDTH, generator=torch.Generator().manual_seed(dist.get_rank()))
    saver.step(x)
    first_stall = check_resuming(saver, x, disk)
    own = nbytes // dist.get_world_size() // 4 if saver.start_save else 0
    source, target = np.ones(own, np.float32), np.ones(own, np.float32)
    for _ in range(rounds):
        seconds = {"disk": disk_seconds(disk, nbytes), "save": save_seconds(saver, path)}
        seconds["load"] = load_seconds(saver, path)
        written = sum(one.stat().st_size for one in path.rglob("*") if one.is_file())
        remove(path)
        if saver.start_save:
            seconds["copy"] = copy_seconds(source, target)
            seconds["stall"], wait = timed(partial(saver.start_save, path))
            wait()
            remove(path)
        print(seconds)
        measured.append(seconds)
    return {"bytes": nbytes, "written": written, "first_stall": first_stall, "rounds": measured}


def memory(folder: str, layers: int) -> dict[str, Any]:
    """Leaves a checkpoint and `live/model.safetensors`, of the same weights, for `export`."""
    phases, path = [], Path(folder, "checkpoint")

    def phase(title: str, action: Callable[[], Any]) -> Any:
        seconds, result = timed(action)
        phases.append((title, seconds, peak_rss()))
        print(phases[-1])
        return result

    x, config = nvme.rank_batch(), nvme.config(folder)
    saver = phase("build", lambda: Zeroimpl(nvme.build_model(layers, config), config))
    phase("two steps", partial(two_losses, saver, x))
    phase("asynchronous save, until it is written", lambda: saver.start_save(path)())
    remove(path)
    phase("save", partial(saver.save, path))
    export = partial(saver.engine.save_16bit_model, Path(folder, "live"), "model.safetensors")
    phase("`save_16bit_model`, as safetensors", export)
    expected = phase("two more steps", partial(two_losses, saver, x))
    sync(path, evict=True)
    phase("load", partial(saver.load, path))
    phase("the same two steps again", partial(require_resumed, saver, x, expected))
    return {"bytes": dist.get_world_size() * saver.engine.memory().on_disk, "phases": phases}


def export(folder: str) -> dict[str, Any]:
    disk = Path(folder)
    sync(disk / "checkpoint", evict=True)
    paths = [str(disk / "checkpoint"), str(disk / "exported")]
    command = ["checkpoint", "export", *paths, "--max-shard-size", "1T"]
    seconds, status = timed(partial(cli.main, command))
    if status:
        raise SystemExit(status)
    return {"phases": [("`zeroimpl checkpoint export`, in a new process", seconds, peak_rss())]}
