"""The host's time for each unit, on torch's fake process group, where nothing travels.

One process is a rank of 8. Its Llama has real blocks and almost no width, and each block is a unit
for everyone. Steps of the contestant alternate with those of plain PyTorch on copies of the model,
in the same process, and the difference in CPU time is divided by the number of blocks.

A fake gather repeats this rank's shard, so the weights are wrong but finite. A run fails unless its
loss is finite and changes with each step, and unless the weights are really released.
"""

import argparse
import itertools
import math
import statistics
import sys
import time
from dataclasses import replace
from functools import partial
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from torch import nn

from benchmarks import command, contestants, report
from benchmarks.candidates import deepspeed
from benchmarks.command import progress
from benchmarks.contestants import DEEPSPEED_TUNED, Contestant, Step
from benchmarks.forking import Forker
from benchmarks.gathered import Gathered
from benchmarks.launch import FAKE_RANKS, Job, Rig, RunFailed, stop_ranks_on_signals
from benchmarks.workloads import Workload, llama

WIDTH, HIDDEN, WARMUP = 32, 96, 3
BLOCK = 4 * WIDTH**2 + 3 * WIDTH * HIDDEN + 2 * WIDTH
RIG = Rig(backend="fake", ranks=1)
LEGEND = (
    "Host time is a whole step, less plain PyTorch's forward and backward: each contestant is "
    "charged for its clipping and its optimizer. The next column subtracts those of plain PyTorch "
    f"too, with fused AdamW; that flatters everyone, since it updates {FAKE_RANKS} times the "
    "elements. All make their gathers and reductions through torch's fake group, which copies "
    "slices. zeroimpl's five votes a step cost nothing here. Medians of all steps, with quartiles."
)


def with_zeroimpl(model: nn.Module, workload: Workload) -> Step:
    """On a fake group zeroimpl skips torch's collectives. Here it calls them, as its peers must."""
    from zeroimpl.distributed.collectives import FakeCollectives, Transfer

    class ThroughTorch(FakeCollectives):
        def all_gather(self, full: torch.Tensor) -> Transfer:
            dist.all_gather_single(full, self.own_slice(full), async_op=True).wait()
            return Transfer()

        def reduce_scatter(self, full: torch.Tensor, scratch: Any) -> Transfer:
            dist.reduce_scatter_single(self.own_slice(full), full, async_op=True).wait()
            return super().reduce_scatter(full, scratch)

    with mock.patch("zeroimpl.distributed.context.FakeCollectives", ThroughTorch):
        return contestants.with_zeroimpl(model, workload, stage=3, min_unit_size=BLOCK // 2)


# As in a real model, the norms' weights stay gathered and the matrices do not.
_DEEPSPEED = partial(
    deepspeed,
    **DEEPSPEED_TUNED | {"stage3_prefetch_bucket_size": BLOCK},
    stage3_max_live_parameters=4 * BLOCK,
    stage3_max_reuse_distance=0,
    stage3_param_persistence_threshold=WIDTH,
)
_Releasing = partial(Contestant, releases=True)
ENTRANTS = {
    "zeroimpl": _Releasing("zeroimpl", with_zeroimpl, "zeroimpl"),
    "fsdp2": _Releasing("FSDP2", contestants.with_fsdp2),
    "deepspeed": _Releasing("DeepSpeed", _DEEPSPEED, "deepspeed"),
    "deepspeed-leaves": _Releasing(
        "DeepSpeed, each block a leaf module", partial(_DEEPSPEED, leaves=True), "deepspeed"
    ),
}


def narrow_llama(layers: int) -> Workload:
    model = partial(llama, layers=layers, width=WIDTH, hidden=HIDDEN, heads=2)
    title = f"Llama with {layers} layers of width {WIDTH}"
    return Workload(title, model, "model.layers", 256, tokens=8, lr=1e-3, released=0.5)


def check_work(losses: list[float]) -> None:
    if not all(map(math.isfinite, losses)) or any(a == b for a, b in itertools.pairwise(losses)):
        raise RuntimeError(f"some update was skipped: one batch had the losses {losses}")


def measure(name: str, layers: int, steps: int) -> dict[str, Any]:
    torch.set_flush_denormal(True)  # wrong weights can make gradients so small that they are slow
    workload, contestant = narrow_llama(layers), ENTRANTS[name]
    model, (batch,) = workload.model(), workload.batches(0, 1)
    own_linear = nn.functional.linear
    step = contestant.prepare(model, workload)
    gathered = Gathered(model, step, contestant, workload)
    runners = {
        "step": step,
        "passes": contestants.compute_only(workload.model(), workload),
        "plain": contestants.pytorch_step(workload.model(), replace(workload, lr=1e-5)),
    }
    seconds: dict[str, list[float]] = {key: [] for key in runners}
    losses: dict[str, list[float]] = {key: [] for key in runners}
    for _, (key, runner) in itertools.product(range(WARMUP + steps), runners.items()):
        # DeepSpeed puts a slower `linear` into torch, which plain PyTorch must not pay for.
        linear = nn.functional.linear if runner is step else own_linear
        with mock.patch.object(nn.functional, "linear", linear):
            start = time.process_time()
            losses[key].append(runner(batch).item())
            seconds[key].append(time.process_time() - start)
    check_work(losses["step"])
    timed = {key: values[WARMUP:] for key, values in seconds.items()}
    return timed | {"gathered": gathered.checked_share()}


def summary(title: str, runs: list[dict[str, Any]], layers: int) -> dict[str, Any]:
    def above(key: str) -> list[float]:
        return [(a - b) / layers for r in runs for a, b in zip(r["step"], r[key], strict=True)]

    low, median, high = statistics.quantiles(above("passes"), n=4, method="inclusive")
    return {
        "title": title,
        "median_seconds": median,
        "quartile_seconds": [low, high],
        "above_plain_seconds": statistics.median(above("plain")),
        "passes_seconds": statistics.median(s for run in runs for s in run["passes"]) / layers,
        "gathered": max(run["gathered"] for run in runs),
        "runs": runs,
    }


def table(summaries: dict[str, dict[str, Any]]) -> str:
    ours = summaries.get("zeroimpl", {}).get("median_seconds")
    headings = ["Contestant", "Host time a unit (µs)", "Spread (µs)", "zeroimpl's share"]
    rows = [[*headings, "Above a plain step (µs)", "Plain passes (µs)", "Gathered"]]
    rows += [
        [
            found["title"],
            f"{found['median_seconds'] * 1e6:,.0f}",
            " to ".join(f"{seconds * 1e6:,.0f}" for seconds in found["quartile_seconds"]),
            f"{ours / found['median_seconds']:.2f}" if ours else "-",
            f"{found['above_plain_seconds'] * 1e6:,.0f}",
            f"{found['passes_seconds'] * 1e6:,.0f}",
            f"{found['gathered']:.0%}",
        ]
        for found in summaries.values()
    ]
    return report.markdown(rows)


def parse(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.host_time", description=__doc__)
    add = parser.add_argument
    add("--only", nargs="+", choices=ENTRANTS, default=list(ENTRANTS), help="who to run")
    add("--layers", type=command.positive, default=48, help="default: %(default)s")
    add("--rounds", type=command.positive, default=2, help="default: %(default)s")
    add("--steps", type=command.positive, default=10, help="timed, a run (default: %(default)s)")
    command.add_common(parser)
    args = parser.parse_args(argv)
    if args.layers < 8 or args.steps < 2:
        parser.error("release needs at least 8 layers to show, and a spread at least 2 steps")
    args.packages = {"transformers", *(ENTRANTS[name].package for name in args.only)}
    command.require(parser, args.packages)
    return args


def main(argv: list[str] | None = None) -> int:
    args = parse(argv)
    runs: dict[str, list[Any]] = {name: [] for name in ENTRANTS if name in args.only}
    errors = []
    with Forker(args.timeout) as forker:
        for index in range(args.rounds):
            for name in list(runs):
                progress(f"round {index + 1}/{args.rounds}: {ENTRANTS[name].title}")
                job = Job("benchmarks.host_time:measure", [name, args.layers, args.steps])
                try:
                    runs[name] += forker.run(job, [ENTRANTS[name].package], RIG)
                except RunFailed as error:
                    errors.append(f"{name} failed: {error}")
                    del runs[name]
    summaries = {name: summary(ENTRANTS[name].title, runs[name], args.layers) for name in runs}
    setting = (
        f"{narrow_llama(args.layers).describe()}, as one rank of {FAKE_RANKS} at stage 3. "
        f"Rounds: {args.rounds}, each of {WARMUP} warm-up and {args.steps} timed steps."
    )
    record = {"kind": "host-time", "setting": setting, "errors": errors, "contestants": summaries}
    command.publish(args, [setting, table(summaries), LEGEND], args.packages, record)
    return command.status(errors)


if __name__ == "__main__":
    stop_ranks_on_signals()
    sys.exit(main())
