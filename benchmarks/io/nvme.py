"""Train a stack of Linear(2048, 2048) layers with all its state in swap files.

It races the overlapped update against the serial one, with clipping off and with clipping that
bites, each in fresh processes. It also reports each rank's peak memory, construction included, and
the time that fio needs to read and write the bytes of a step.
"""

import itertools
import os
import statistics
import time
from typing import Any

import psutil
import torch
import torch.distributed as dist
from torch import nn

import zeroimpl
from benchmarks.harness import command, report
from benchmarks.harness.launch import RANKS, Job, Rig, RunFailed, run_ranks, swap_directory
from benchmarks.harness.rank import peak_rss
from benchmarks.io.aio import written_file
from zeroimpl.config.offload import Aio

WIDTH, BATCH = 2048, 8
WARMUP = 2  # steps; the first one learns the prefetch order and reads no moments
CLIPPING = {"off": 0.0, "bites": 1e-3}
UPDATES = {"serial": False, "overlapped": True}


def config(directory: str, clipping: str = "bites", update: str = "overlapped") -> dict[str, Any]:
    nvme = {"device": "nvme", "nvme_path": directory}
    offload = {"offload_optimizer": nvme, "offload_param": {**nvme, "max_in_cpu": 0}}
    return {
        "optimizer": {"type": "AdamW", "params": {"lr": 1e-5}},
        "zero_optimization": {"stage": 3, **offload},
        "gradient_clipping": CLIPPING[clipping],
        "zeroimpl": {} if UPDATES[update] else {"overlap": {"update": False}},
    }


class Residual(nn.Linear):
    """Keeps activations and gradients away from zero at any depth."""

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x + 0.1 * super().forward(x)


def build_model(layers: int, settings: dict[str, Any]) -> nn.Module:
    torch.manual_seed(0)
    with zeroimpl.zero.Init(config=settings):
        return nn.Sequential(*(Residual(WIDTH, WIDTH) for _ in range(layers)))


def rank_batch() -> torch.Tensor:
    return torch.randn(BATCH, WIDTH, generator=torch.Generator().manual_seed(dist.get_rank()))


def measure(
    directory: str, layers: int, steps: int, with_fio: bool, clipping: str, update: str
) -> dict[str, Any]:
    """Steps run back to back, so that each includes the end of the update before it."""
    settings, x, ends = config(directory, clipping, update), rank_batch(), []
    engine = zeroimpl.ZeroEngine(build_model(layers, settings), settings)
    for index in range(WARMUP + steps):
        if index == WARMUP - 1:
            before = engine.stats()
        engine.backward(loss := engine(x).square().mean())
        engine.step()
        ends.append(time.perf_counter())
    engine.wait_for_update()
    after, memory = engine.stats(), engine.memory()
    if 0 < engine.get_global_grad_norm() <= CLIPPING[clipping]:
        raise RuntimeError("The clipping was meant to bite, and has not.")
    ranks = dist.get_world_size()
    result = {
        "seconds": [end - start for start, end in itertools.pairwise(ends[WARMUP - 1 :])],
        "loss": loss.item(),
        "read": ranks * (after.disk_read_bytes - before.disk_read_bytes) // (steps + 1),
        "write": ranks * (after.disk_written_bytes - before.disk_written_bytes) // (steps + 1),
        "state_bytes": ranks * memory.on_disk,
        "spare_bytes": ranks * memory.spare,
        "peak_bytes": peak_rss(),
    }
    if with_fio and dist.get_rank() == 0:
        with written_file(directory, result["state_bytes"], ranks, Aio()) as fio:
            result["fio"] = sum(fio.seconds(way, result[way]) for way in ("read", "write"))
    dist.barrier()
    return result


Runs = dict[tuple[str, str], list[list[dict[str, Any]]]]
"""By clipping and update, each round's results by rank."""


def table(runs: Runs) -> str:
    def step_seconds(clipping: str, update: str) -> list[float]:
        return [s for ranks in runs.get((clipping, update), ()) for s in ranks[0]["seconds"]]

    def row(clipping: str, update: str) -> dict[str, str]:
        rounds, seconds = runs[clipping, update], step_seconds(clipping, update)
        first, median, serial = (
            rounds[0][0],
            statistics.median(seconds),
            step_seconds(clipping, "serial"),
        )
        fio = [ranks[0]["fio"] for ranks in rounds if "fio" in ranks[0]]
        peak = max(rank["peak_bytes"] for ranks in rounds for rank in ranks)
        return {
            "Clipping": clipping,
            "Update": update,
            "Step (s)": f"{median:.2f}",
            "Spread (s)": f"{min(seconds):.2f}-{max(seconds):.2f}",
            "Speed-up": f"{statistics.median(serial) / median:.2f}x" if serial else "-",
            "Read + written (GB)": f"{first['read'] / 1e9:.1f} + {first['write'] / 1e9:.1f}",
            "fio (s)": f"{statistics.median(fio):.2f}" if fio else "-",
            "Spares (GB)": f"{first['spare_bytes'] / 1e9:.1f}",
            "Peak memory a rank (MB)": f"{peak / 1e6:.0f}",
            "Final loss": f"{first['loss']:.6f}",
        }

    return report.table(row(*key) for key in runs)


def main(argv: list[str] | None = None) -> int:
    parser = command.parser("nvme", __doc__)
    add = parser.add_argument
    add("--directory", type=os.path.abspath, help="default: build/swap")
    add("--layers", type=command.positive, default=96, help="default: %(default)s")
    add("--steps", type=command.positive, default=5, help="after the warm-up")
    add("--rounds", type=command.positive, default=2, help="default: %(default)s")
    add("--ranks", type=command.positive, default=RANKS, help="default: %(default)s")
    add("--clipping", nargs="+", choices=CLIPPING, default=list(CLIPPING))
    add("--updates", nargs="+", choices=UPDATES, default=list(UPDATES))
    add("--no-fio", action="store_true", help="leave out the comparison")
    command.add_common(parser, timeout=3600)
    args = parser.parse_args(argv)
    options = [args.directory or swap_directory(), args.layers, args.steps, not args.no_fio]
    runs: Runs = {key: [] for key in itertools.product(args.clipping, args.updates)}
    rig = Rig(ranks=args.ranks)
    try:
        for _, key in itertools.product(range(args.rounds), runs):
            job = Job(f"{__name__}:measure", [*options, *key])
            runs[key].append(run_ranks(job, args.timeout, rig))
    except RunFailed as error:
        return command.status([str(error)])
    state, ram = next(iter(runs.values()))[0][0]["state_bytes"], psutil.virtual_memory().total
    sections = [
        f"{args.layers} layers; {rig.describe()}. "
        f"{state / 1e9:.1f} GB of state on disk, and {ram / 1e9:.1f} GB of RAM.",
        table(runs),
    ]
    results = [{"clipping": c, "update": u, "rounds": rounds} for (c, u), rounds in runs.items()]
    command.publish(args, sections, ["zeroimpl"], {"kind": "nvme", "runs": results})
    return 0
