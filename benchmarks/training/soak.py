"""Train a small model at stage 3 for a long time, and watch its use of resources for growth.

The run is cut into 100 stretches, each of which ends with a sample and an evaluation. Every fifth
also saves a checkpoint, synchronously and asynchronously in turn. Every fifteenth first loads the
last checkpoint, which must bring back its evaluation loss. Each step is timed against a plain
forward and backward just after it, since a machine's own speed drifts.

The exit status is 1 if the last fifth of the run takes more of anything than the second fifth, by
which time everything has happened once.
"""

import argparse
import math
import statistics
import time
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import psutil
import torch
import torch.distributed as dist

from benchmarks.harness import command, report
from benchmarks.harness.launch import CPU_RANKS, Job, RunFailed, run_ranks, run_swap_directory
from benchmarks.training.contestants import (
    EngineStep,
    Step,
    compute_only,
    engine_config,
    offload_blocks,
)
from benchmarks.training.workloads import Workload, llama

STRETCHES, SAVE_EVERY, LOAD_EVERY = 100, 5, 15
WORKLOAD = Workload(
    "Llama with 3 layers of width 64",
    partial(llama, layers=3, width=64, hidden=176, heads=2),
    "model.layers",
    vocabulary=256,
    tokens=16,
)


class Watched(NamedTuple):
    """A quantity's heading, the factor to the heading's unit, and the growth that is allowed."""

    heading: str
    factor: float
    slack: float = 0
    relative_slack: float = 0


WATCHED = {
    "bytes": Watched("Memory (MiB)", 2**-20, slack=2 * 2**20),
    "files": Watched("Open files", 1),
    "threads": Watched("Threads", 1),
    "time": Watched("Step (% of plain passes)", 100, relative_slack=0.2),
}
Samples = list[dict[str, float]]


def start(store: str | None) -> EngineStep:
    import zeroimpl

    config = engine_config(WORKLOAD, stage=3, **offload_blocks(store))
    engine = zeroimpl.ZeroEngine(WORKLOAD.model(), config | {"checkpoint": {"keep_last": 2}})
    return EngineStep(engine, WORKLOAD)


def evaluate(engine: Any, batch: torch.Tensor) -> float:
    engine.eval()
    with torch.no_grad():
        loss = WORKLOAD.loss(engine, batch).item()
    engine.train()
    if not math.isfinite(loss):
        raise RuntimeError(f"the evaluation loss is {loss}")
    return loss


def train(step: EngineStep, plain: Step, batches: torch.Tensor) -> dict[str, float]:
    seconds, plain_seconds, process = [], [], psutil.Process()
    for batch in batches:
        began = time.perf_counter()
        step(batch)
        seconds.append((stepped := time.perf_counter()) - began)
        plain(batch)
        plain_seconds.append(time.perf_counter() - stepped)
    return {
        "bytes": process.memory_info().rss,
        "files": process.num_fds(),
        "threads": process.num_threads(),
        "seconds": statistics.median(seconds),
        "time": statistics.median(seconds) / statistics.median(plain_seconds),
    }


def measure(steps: int, store: str | None) -> Samples:
    step, folder = start(store), Path(run_swap_directory(), "checkpoints")
    engine, samples, saved_loss = step.engine, [], None
    plain = compute_only(WORKLOAD.model(), WORKLOAD)
    held_out, *batches = WORKLOAD.batches(dist.get_rank(), 1 + steps)
    for index, stretch in enumerate(torch.stack(batches).chunk(STRETCHES), start=1):
        samples.append({"step": index * len(stretch)} | train(step, plain, stretch))
        if index % LOAD_EVERY == 0:
            engine.load_checkpoint(folder)
        loss = evaluate(engine, held_out)
        if index % LOAD_EVERY == 0 and loss != saved_loss:
            raise RuntimeError(f"the loss was {saved_loss} when saved, and is {loss} when loaded")
        if index % SAVE_EVERY == 0:
            engine.save_checkpoint(folder, f"stretch{index}", async_save=index % 2 == 0)
            saved_loss = loss
    engine.wait_for_checkpoint()
    return samples


def levels(samples: Samples, key: str) -> tuple[float, float]:
    """The medians of the second fifth and of the last."""
    values, fifth = [sample[key] for sample in samples], len(samples) // 5
    return statistics.median_low(values[fifth : 2 * fifth]), statistics.median_low(values[-fifth:])


def growth(ranks: list[Samples]) -> list[str]:
    found = []
    for rank, samples in enumerate(ranks):
        for key, (heading, factor, slack, relative_slack) in WATCHED.items():
            early, late = levels(samples, key)
            if late > early * (1 + relative_slack) + slack:
                change = f"from {early * factor:.1f} to {late * factor:.1f}"
                found.append(f"{heading} grew {change} on rank {rank}")
    return found


def table(ranks: list[Samples]) -> str:
    headings, rows = ("Median, on each rank", "Second fifth", "Last fifth", "Allowed growth"), []
    for key, (heading, factor, slack, relative_slack) in WATCHED.items():
        fifths = zip(*(levels(samples, key) for samples in ranks), strict=True)
        cells = [", ".join(f"{round(value * factor, 1):g}" for value in fifth) for fifth in fifths]
        allowed = f"{relative_slack:.0%}" if relative_slack else f"{slack * factor:g}"
        rows.append(dict(zip(headings, [heading, *cells, allowed], strict=True)))
    return report.table(rows)


def parse(argv: list[str] | None) -> argparse.Namespace:
    parser = command.parser("soak", __doc__)
    parser.add_argument("--steps", type=command.positive, default=5000, help="default: %(default)s")
    parser.add_argument("--nvme", action="store_true", help="offload all state to the disk")
    command.add_common(parser)
    args = parser.parse_args(argv)
    if args.steps % STRETCHES:
        parser.error(f"--steps needs a multiple of {STRETCHES}, not {args.steps}")
    command.require(parser, ["transformers"])
    return args


def main(argv: list[str] | None = None) -> int:
    args = parse(argv)
    job = Job(f"{__name__}:measure", [args.steps, "nvme" if args.nvme else None])
    try:
        ranks = run_ranks(job, args.timeout)
    except RunFailed as error:
        return command.status([str(error)])
    setting = (
        f"{WORKLOAD.describe()}, at stage 3{' with NVMe offload' * args.nvme}; "
        f"{CPU_RANKS.describe()}. {args.steps:,} steps, with {STRETCHES} evaluations, "
        f"{STRETCHES // SAVE_EVERY} saves of which half are asynchronous, and "
        f"{STRETCHES // LOAD_EVERY} loads."
    )
    errors = growth(ranks)
    record = {"kind": "soak", "nvme": args.nvme, "setting": setting, "errors": errors}
    record |= {"watched": WATCHED, "ranks": ranks}
    command.publish(args, [setting, table(ranks)], ["transformers", "zeroimpl"], record)
    return command.status(errors)
