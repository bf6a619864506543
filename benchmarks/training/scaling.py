"""How zeroimpl's start-up time, step time and memory grow with the depth of the deep Llama.

Each rank first trains a model of 2 layers, so that no figure includes an import or a first call,
whose fixed cost would hide growth. Plain PyTorch's passes show what depth does to the model itself.
"""

import argparse
import gc
import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import psutil
import torch.distributed as dist

from benchmarks.harness import command, report
from benchmarks.harness.forking import RankLauncher
from benchmarks.harness.launch import CPU_RANKS, Job, RunFailed
from benchmarks.harness.rank import peak_rss
from benchmarks.training.contestants import CONTESTANTS, compute_only
from benchmarks.training.measuring import GatheredShare
from benchmarks.training.workloads import deep_llama

ZEROIMPL = CONTESTANTS["zeroimpl"]
COLUMNS = {  # a measurement's key -> its heading, and the factor to the heading's unit
    "start_seconds": ("Start-up (ms)", 1e3),
    "first_seconds": ("First step (ms)", 1e3),
    "step_seconds": ("Step (ms)", 1e3),
    "passes_seconds": ("Plain passes (ms)", 1e3),
    "bytes": ("Memory (MiB)", 2**-20),
}
LEGEND = (
    "Start-up is the construction of the engine from a built model. Plain passes are forward and "
    "backward without zeroimpl. Memory is the peak resident set, less the process's before the "
    "model is built. Each figure is the larger rank's, and the median of the rounds. Brackets hold "
    "the same for each layer, and its ratio to the first row's."
)


def timed(function: Callable[[], Any]) -> tuple[float, Any]:
    start = time.perf_counter()
    result = function()
    return time.perf_counter() - start, result


def warm_up() -> None:
    workload = deep_llama(2)
    step: Any = ZEROIMPL.prepare(workload.model(), workload)
    for batch in workload.batches(dist.get_rank(), 2):
        step(batch)
    step.engine.destroy()


def measure(layers: int, steps: int) -> dict[str, float]:
    warm_up()
    gc.collect()
    workload = deep_llama(layers)
    batches = workload.batches(dist.get_rank(), 2 + steps)
    baseline = psutil.Process().memory_info().rss
    model = workload.model()
    dist.barrier()
    start_seconds, step = timed(partial(ZEROIMPL.prepare, model, workload))
    seconds = [timed(partial(step, batch))[0] for batch in batches]
    peak = peak_rss()
    GatheredShare(model, step, ZEROIMPL, workload).checked_share()
    plain = compute_only(workload.model(), workload)
    passes = [timed(partial(plain, batch))[0] for batch in batches[:3]]
    return {
        "start_seconds": start_seconds,
        "first_seconds": seconds[0],
        "step_seconds": statistics.median(seconds[2:]),
        "passes_seconds": statistics.median(passes),
        "bytes": peak - baseline,
    }


def summary(layers: int, rounds: list[list[dict[str, float]]]) -> dict[str, Any]:
    medians = {
        key: statistics.median(max(rank[key] for rank in ranks) for ranks in rounds)
        for key in COLUMNS
    }
    return {"layers": layers, **medians, "runs": rounds}


def table(depths: list[dict[str, Any]]) -> str:
    def cell(depth: dict[str, Any], key: str) -> str:
        each, first = (found[key] / found["layers"] for found in (depth, depths[0]))
        factor = COLUMNS[key][1]
        return f"{depth[key] * factor:,.0f} ({each * factor:.2f}; {each / first:.2f}x)"

    return report.table(
        {"Layers": str(depth["layers"])}
        | {heading: cell(depth, key) for key, (heading, _) in COLUMNS.items()}
        for depth in depths
    )


def parse(argv: list[str] | None) -> argparse.Namespace:
    parser = command.parser("scaling", __doc__)
    add = parser.add_argument
    depths = [48, 120, 480]
    add("--layers", type=command.positive, nargs="+", default=depths, help="default: %(default)s")
    add("--rounds", type=command.positive, default=2, help="default: %(default)s")
    add("--steps", type=command.positive, default=3, help="timed, a run (default: %(default)s)")
    command.add_common(parser)
    args = parser.parse_args(argv)
    if min(args.layers) < 16:
        parser.error("release needs at least 16 layers to show")
    command.require(parser, ["transformers"])
    return args


def main(argv: list[str] | None = None) -> int:
    args = parse(argv)
    runs: dict[int, list[Any]] = {layers: [] for layers in sorted(args.layers)}
    with RankLauncher() as launcher:
        for layers in list(runs) * args.rounds:
            command.progress(f"{layers} layers")
            job = Job(f"{__name__}:measure", [layers, args.steps])
            try:
                runs[layers].append(launcher.run(job, args.timeout))
            except RunFailed as error:
                return command.status([f"{layers} layers failed: {error}"])
    depths = [summary(layers, rounds) for layers, rounds in runs.items()]
    setting = (
        f"{deep_llama(min(runs)).describe()}, and deeper ones, at stage 3; {CPU_RANKS.describe()}. "
        f"Interleaved rounds: {args.rounds}, each of 2 warm-up and {args.steps} timed steps."
    )
    record = {"kind": "scaling", "setting": setting, "columns": COLUMNS, "depths": depths}
    command.publish(args, [setting, table(depths), LEGEND], ["transformers", "zeroimpl"], record)
    return 0
