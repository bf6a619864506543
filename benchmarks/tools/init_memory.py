"""Measure each rank's peak memory while a model is built, loaded and handed to an engine.

Every figure is the growth of resident memory in a fresh process, as Linux counts it.
"""

import multiprocessing
import tempfile
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
import torch.distributed as dist
from safetensors.torch import save_model
from torch import nn

from benchmarks.harness import command
from benchmarks.harness.rank import memory_status, reset_peak_memory
from zeroimpl import ZeroEngine
from zeroimpl.zero import Init, load_safetensors

WAYS = ("plain", "Init", "Init, bf16", "load_safetensors")
MIB = 2**20
TIMEOUT = 600


class Size(NamedTuple):
    layers: int
    width: int


class Peaks(NamedTuple):
    """In bytes."""

    built: int
    handed_over: int
    """While an engine with no optimizer takes the model, which adds no state."""


class Model(nn.Module):
    """Blocks that their parent initialises once more, as in Transformers."""

    def __init__(self, layers: int, width: int) -> None:
        super().__init__()
        self.blocks = nn.ModuleList(
            nn.Sequential(
                nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.Linear(4 * width, width)
            )
            for _ in range(layers)
        )
        for module in self.modules():
            if isinstance(module, nn.Linear):
                nn.init.uniform_(module.weight, -0.02, 0.02)


def model_bytes(size: Size) -> tuple[int, int]:
    """Return the bytes of the model and of its largest module."""
    with torch.device("meta"):
        model = Model(*size)
    own = [sum(p.nbytes for p in module.parameters(recurse=False)) for module in model.modules()]
    return sum(own), max(own)


def measure(way: str, size: Size, ranks: int) -> Peaks:
    """Return the peaks of the rank that needed most."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch", "torch._dynamo", "zeroimpl"])
    with (
        tempfile.TemporaryDirectory() as name,
        context.Pool(ranks) as pool,
    ):
        folder = Path(name)
        if way == "load_safetensors":
            save_model(Model(*size), str(folder / "model.safetensors"))
            save_model(Model(2, 64), str(folder / "small.safetensors"))
        results = pool.imap_unordered(partial(_rank, way, size, ranks, folder), range(ranks))
        peaks = [results.next(TIMEOUT) for _ in range(ranks)]
    return Peaks(*map(max, zip(*peaks, strict=True)))


def _rank(way: str, size: Size, ranks: int, folder: Path, rank: int) -> Peaks:
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=ranks)
    config = {"zero_optimization": {"stage": 3}, "bf16": {"enabled": "bf16" in way}}
    ZeroEngine(_build(way, Size(2, 64), folder / "small.safetensors"), config)  # pages code in

    start = memory_status("VmRSS")
    reset_peak_memory()
    model = _build(way, size, folder / "model.safetensors")
    built = memory_status("VmHWM") - start
    reset_peak_memory()
    ZeroEngine(model, config)
    handed_over = memory_status("VmHWM") - start
    dist.barrier()
    dist.destroy_process_group()
    return Peaks(built, handed_over)


def _build(way: str, size: Size, checkpoint: Path) -> nn.Module:
    if way == "load_safetensors":
        with torch.device("meta"):
            model = Model(*size)
        load_safetensors(model, checkpoint)
        return model
    with Init(enabled=way != "plain", dtype=torch.bfloat16 if "bf16" in way else None):
        return Model(*size)


def main(argv: list[str] | None = None) -> None:
    parser = command.parser("init-memory", __doc__)
    parser.add_argument("--ranks", type=command.positive, default=4)
    parser.add_argument("--layers", type=command.positive, default=12)
    parser.add_argument("--width", type=command.positive, default=2048)
    options = parser.parse_args(argv)
    size = Size(options.layers, options.width)
    total, largest = model_bytes(size)
    print(
        f"model {total / MIB:.0f} MiB, shard {total / options.ranks / MIB:.0f} MiB, "
        f"largest module {largest / MIB:.0f} MiB\n\n"
        f"{'peak MiB per rank':<18}{'building':>10}{'handing over':>14}"
    )
    for way in WAYS:
        built, handed_over = measure(way, size, options.ranks)
        print(f"{way:<18}{built / MIB:>10.0f}{handed_over / MIB:>14.0f}", flush=True)
