"""One rank of `benchmarks.checkpoint`: measure, and leave the measurements in a file."""

import faulthandler
import json
import os
import shutil
import signal
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import nn

import zeroimpl
from benchmarks import nvme
from benchmarks.aio import Fio
from benchmarks.checkpoint_savers import SAVERS, Saver, Zeroimpl
from benchmarks.rank import peak_rss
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
    """The ranks share out the files and directories. With `evict`, the page cache forgets them."""
    dist.barrier()
    for one in sorted([path, *path.rglob("*")])[dist.get_rank() :: dist.get_world_size()]:
        descriptor = os.open(one, os.O_RDONLY)
        os.fsync(descriptor)
        if evict:
            os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)
        os.close(descriptor)


def remove(path: Path) -> None:
    """The file system has finished with it before the next clock starts."""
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
    """The first depends on the weights, and the second on the optimizer's state too.

    The inputs vary, since on a constant gradient Adam makes the same update from any state.
    """
    return [saver.step(x.roll(shift, -1)) for shift in (1, 2)]


def require_resumed(saver: Saver, x: torch.Tensor, expected: list[float]) -> None:
    if (losses := two_losses(saver, x)) != expected:
        raise SystemExit(f"After a load the losses are {losses}, where they were {expected}.")


def check_resuming(saver: Saver, x: torch.Tensor, disk: Path) -> float | None:
    """This is the warm-up too. Return the first stall, in which the snapshot's memory is new."""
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


def race(disk: Path, name: str, layers: str, rounds: str) -> dict[str, Any]:
    torch.manual_seed(0)
    block = partial(nn.TransformerEncoderLayer, WIDTH, HEADS, 4 * WIDTH, 0.0, norm_first=True)
    model = nn.Sequential(*(block() for _ in range(int(layers))))
    nbytes = STATE_BYTES * sum(param.numel() for param in model.parameters())
    saver, path, measured = SAVERS[name].prepare(model), disk / "checkpoint", []
    x = torch.randn(TOKENS, WIDTH, generator=torch.Generator().manual_seed(dist.get_rank()))
    saver.step(x)
    first_stall = check_resuming(saver, x, disk)
    own = nbytes // dist.get_world_size() // 4 if saver.start_save else 0
    source, target = np.ones(own, np.float32), np.ones(own, np.float32)
    for _ in range(int(rounds)):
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


def memory(disk: Path, layers: str) -> dict[str, Any]:
    """A checkpoint and `live/model.safetensors` stay behind, both of the same weights."""
    phases, path = [], disk / "checkpoint"

    def phase(title: str, action: Callable[[], Any]) -> Any:
        seconds, result = timed(action)
        phases.append((title, seconds, peak_rss()))
        print(phases[-1])
        return result

    def build(swap: str) -> Zeroimpl:
        torch.manual_seed(0)
        with zeroimpl.zero.Init(config=nvme.config(swap)):
            stack = [nvme.Residual(nvme.WIDTH, nvme.WIDTH) for _ in range(int(layers))]
        return Zeroimpl(nn.Sequential(*stack), nvme.config(swap))

    x = torch.randn(
        nvme.BATCH, nvme.WIDTH, generator=torch.Generator().manual_seed(dist.get_rank())
    )
    saver = phase("build", partial(build, str(disk)))
    phase("two steps", partial(two_losses, saver, x))
    phase("asynchronous save, until it is written", lambda: saver.start_save(path)())
    remove(path)
    phase("save", partial(saver.save, path))
    export = partial(saver.engine.save_16bit_model, disk / "live", "model.safetensors")
    phase("`save_16bit_model`, as safetensors", export)
    expected = phase("two more steps", partial(two_losses, saver, x))
    sync(path, evict=True)
    phase("load", partial(saver.load, path))
    phase("the same two steps again", partial(require_resumed, saver, x, expected))
    return {"bytes": dist.get_world_size() * saver.engine.memory().on_disk, "phases": phases}


def export(disk: Path) -> dict[str, Any]:
    sync(disk / "checkpoint", evict=True)
    paths = [str(disk / "checkpoint"), str(disk / "exported")]
    command = ["checkpoint", "export", *paths, "--max-shard-size", "1T"]
    seconds, status = timed(partial(cli.main, command))
    if status:
        raise SystemExit(status)
    return {"phases": [("`zeroimpl checkpoint export`, in a new process", seconds, peak_rss())]}


def main(folder: str, task: str, disk: str, *arguments: str) -> None:
    faulthandler.register(signal.SIGUSR1, all_threads=False)  # sent to a rank that overruns
    rank, ranks = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    torch.set_num_threads(int(os.environ["OMP_NUM_THREADS"]))
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=ranks)
    measured = {"race": race, "memory": memory, "export": export}[task](Path(disk), *arguments)
    Path(folder, f"{rank}.json").write_text(json.dumps(measured))
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
