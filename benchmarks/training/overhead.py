"""The runtime's own time, on models that have next to nothing to compute or to send.

  host-time   the CPU time for each unit, against FSDP2's and DeepSpeed's
  breakdown   how zeroimpl's overhead on GPT-2 divides among its parts
  tracing     what the timeline costs with tracing off, and with tracing on

The exit status is 1 if a run fails.
"""

import argparse
import itertools
import math
import statistics
import time
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import torch
import torch.distributed as dist
from torch import nn

from benchmarks.harness import command, report
from benchmarks.harness.forking import RankLauncher
from benchmarks.harness.launch import FAKE_RANKS, Job, Rig, RunFailed, run_ranks, run_swap_directory
from benchmarks.harness.results import Summary
from benchmarks.training import contestants, probes
from benchmarks.training.candidates import deepspeed
from benchmarks.training.contestants import DEEPSPEED_TUNED, Contestant
from benchmarks.training.measuring import GatheredShare
from benchmarks.training.runner import Entry, Race, RaceRunner
from benchmarks.training.workloads import WORKLOADS, Workload, llama

WARMUP = 3


class Outcome(NamedTuple):
    sections: list[str]
    record: dict[str, Any]
    errors: list[str]


# Host time
#
# One process is a rank of 8 on torch's fake process group, where nothing travels. Its Llama has
# real blocks and almost no width, and each block is a unit for every contestant. The contestant's
# steps alternate with plain PyTorch's on copies of the model, in the same process, and the
# difference in CPU time is divided by the number of blocks.
#
# A fake gather repeats this rank's shard, so the weights are wrong but finite. A run fails unless
# its loss is finite and changes with each step, and unless the weights are really released.

WIDTH, HIDDEN = 32, 96
BLOCK = 4 * WIDTH**2 + 3 * WIDTH * HIDDEN + 2 * WIDTH  # the parameters of one block
HOST_TIME_LEGEND = (
    "Host time is a whole step, less plain PyTorch's forward and backward: each contestant is "
    "charged for its clipping and its optimizer. The next column subtracts those of plain PyTorch "
    f"too, with fused AdamW; that flatters everyone, since it updates {FAKE_RANKS} times the "
    "elements. All make their gathers and reductions through torch's fake group, which copies "
    "slices. zeroimpl's votes cost nothing here. Medians of all steps, with quartiles."
)
_ZEROIMPL = partial(probes.with_torchs_fake_collectives, min_unit_size=BLOCK // 2)
# As in a real model, the norms' weights stay gathered and the matrices do not.
_DEEPSPEED = partial(
    deepspeed,
    **DEEPSPEED_TUNED | {"stage3_prefetch_bucket_size": BLOCK},
    stage3_max_live_parameters=4 * BLOCK,
    stage3_max_reuse_distance=0,
    stage3_param_persistence_threshold=WIDTH,
)
_releasing = partial(Contestant, releases=True)
HOST_TIME_CONTESTANTS = {
    "zeroimpl": _releasing("zeroimpl", _ZEROIMPL, "zeroimpl"),
    "fsdp2": _releasing("FSDP2", contestants.with_fsdp2),
    "deepspeed": _releasing("DeepSpeed", _DEEPSPEED, "deepspeed"),
    "deepspeed-leaves": _releasing(
        "DeepSpeed, each block a leaf module", partial(_DEEPSPEED, leaves=True), "deepspeed"
    ),
}


def narrow_llama(layers: int) -> Workload:
    model = partial(llama, layers=layers, width=WIDTH, hidden=HIDDEN, heads=2)
    title = f"Llama with {layers} layers of width {WIDTH}"
    return Workload(title, model, "model.layers", 256, tokens=8, lr=1e-3, max_gathered=0.5)


def require_updates(losses: list[float]) -> None:
    if not all(map(math.isfinite, losses)) or any(a == b for a, b in itertools.pairwise(losses)):
        raise RuntimeError(f"some update was skipped: one batch had the losses {losses}")


def measure_host_time(name: str, layers: int, steps: int) -> dict[str, Any]:
    torch.set_flush_denormal(True)  # Wrong weights can make gradients so small that they are slow.
    workload, contestant = narrow_llama(layers), HOST_TIME_CONTESTANTS[name]
    model, (batch,) = workload.model(), workload.batches(0, 1)
    torchs_linear = nn.functional.linear
    step = contestant.prepare(model, workload)
    gathered = GatheredShare(model, step, contestant, workload)
    runners = {
        "step": step,
        "passes": contestants.compute_only(workload.model(), workload),
        "plain": contestants.pytorch_step(workload.model(), replace(workload, lr=1e-5)),
    }
    seconds: dict[str, list[float]] = {key: [] for key in runners}
    losses: dict[str, list[float]] = {key: [] for key in runners}
    for _, (key, runner) in itertools.product(range(WARMUP + steps), runners.items()):
        # DeepSpeed puts a slower `linear` into torch, which plain PyTorch must not pay for.
        linear = nn.functional.linear if runner is step else torchs_linear
        with mock.patch.object(nn.functional, "linear", linear):
            start = time.process_time()
            losses[key].append(runner(batch).item())
            seconds[key].append(time.process_time() - start)
    require_updates(losses["step"])
    timed = {key: values[WARMUP:] for key, values in seconds.items()}
    return timed | {"gathered": gathered.checked_share()}


def host_time_summary(title: str, runs: list[dict[str, Any]], layers: int) -> dict[str, Any]:
    """From each step, subtract the plain one that ran next to it, since the machine drifts."""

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


def host_time_table(summaries: dict[str, dict[str, Any]]) -> str:
    ours = summaries.get("zeroimpl", {}).get("median_seconds")
    return report.table(
        {
            "Contestant": found["title"],
            "Host time a unit (µs)": f"{found['median_seconds'] * 1e6:,.0f}",
            "Spread (µs)": " to ".join(f"{s * 1e6:,.0f}" for s in found["quartile_seconds"]),
            "zeroimpl's share": f"{ours / found['median_seconds']:.2f}" if ours else "-",
            "Above a plain step (µs)": f"{found['above_plain_seconds'] * 1e6:,.0f}",
            "Plain passes (µs)": f"{found['passes_seconds'] * 1e6:,.0f}",
            "Gathered": f"{found['gathered']:.0%}",
        }
        for found in summaries.values()
    )


def host_time(args: argparse.Namespace) -> Outcome:
    rounds, steps, errors = args.rounds or 2, args.steps or 10, []
    runs: dict[str, list[Any]] = {name: [] for name in HOST_TIME_CONTESTANTS if name in args.only}
    with RankLauncher() as launcher:
        for index in range(rounds):
            for name in list(runs):
                contestant = HOST_TIME_CONTESTANTS[name]
                command.progress(f"round {index + 1}/{rounds}: {contestant.title}")
                job = Job(f"{__name__}:measure_host_time", [name, args.layers, steps])
                rig = Rig(backend="fake", ranks=1)
                try:
                    runs[name] += launcher.run(job, args.timeout, rig, [contestant.package])
                except RunFailed as error:
                    errors.append(f"{name} failed: {error}")
                    del runs[name]
    summaries = {
        name: host_time_summary(HOST_TIME_CONTESTANTS[name].title, runs[name], args.layers)
        for name in runs
    }
    setting = (
        f"{narrow_llama(args.layers).describe()}, as one rank of {FAKE_RANKS} at stage 3. "
        f"Rounds: {rounds}, each of {WARMUP} warm-up and {steps} timed steps."
    )
    sections = [setting, host_time_table(summaries), HOST_TIME_LEGEND]
    return Outcome(sections, {"setting": setting, "contestants": summaries}, errors)


# The breakdown
#
# The skeleton is a GPT-2 of the same depth and almost no width, so it has the same hooks, saved
# tensors, votes and collectives. All that its step takes under zeroimpl, beyond forward and
# backward alone, is overhead. Each row below switches on one more part of zeroimpl. The third is an
# upper bound on the price of training any model correctly, whatever its ranks do.

BREAKDOWN = {  # contestant -> its row's title, and what it adds to the row before
    "compute": ("Forward + backward alone", ""),
    "no-safety": ("Stage 2, with one message a step", "collecting gradients, and the step"),
    "votes-only": ("Stage 3 without collectives", "release, safety nets, votes and the watchdog"),
    "zeroimpl": ("Stage 3", "launching and awaiting collectives"),
}


def breakdown(args: argparse.Namespace) -> Outcome:
    rounds = args.rounds or 3
    races = {
        "gpt2": Race("gpt2", WARMUP, 3, args.timeout),
        "skeleton": Race("skeleton", WARMUP, args.steps or 100, args.timeout),
    }
    entries = [Entry("gpt2", "zeroimpl"), *(Entry("skeleton", n) for n in reversed(BREAKDOWN))]
    runner = RaceRunner(races, RankLauncher(fresh=True))
    for entry in entries * rounds:
        runner.run(entry)
    record = {name: runner.measurements(name) for name in races}
    if errors := runner.errors():
        return Outcome([], record, errors)
    whole, rows, before = Summary.of(runner.runs[entries[0]]).median_seconds, [], None
    for name, (title, adds) in BREAKDOWN.items():
        seconds = record["skeleton"][name]["median_seconds"]
        share = f"{(seconds - before) / whole:.2%}" if before else ""
        cells = {"Run": title, "Step (ms)": f"{seconds * 1e3:,.1f}", "Adds": adds}
        rows.append(cells | {"Share of GPT-2's step": share})
        before = seconds
    setting = (
        f"GPT-2's skeleton, in {rounds} rounds. GPT-2 124M takes {whole * 1e3:,.1f} ms a step."
    )
    return Outcome([setting, report.table(rows)], record, [])


# Tracing


def measure_tracing(rounds: int, steps: int) -> dict[str, list[float]]:
    """One engine on the skeleton takes turns in three modes. Each turn's first step is untimed."""
    workload = WORKLOADS["skeleton"]
    engine = contestants.with_zeroimpl(workload.model(), workload, stage=3).engine
    modes: dict[str, Callable[[], Any]] = {
        "No timeline": probes.without_timeline,
        "Tracing off": nullcontext,
        "Tracing on": partial(engine.trace, Path(run_swap_directory(), "trace.json")),
    }
    seconds: dict[str, list[float]] = {name: [] for name in modes}
    for _, (name, mode) in itertools.product(range(rounds), modes.items()):
        with mode():
            for index, batch in enumerate(workload.batches(dist.get_rank(), 1 + steps)):
                start = time.perf_counter()
                engine.backward(workload.loss(engine, batch))
                engine.step()
                if index:
                    seconds[name].append(time.perf_counter() - start)
    return seconds


def tracing(args: argparse.Namespace) -> Outcome:
    rounds, steps = args.rounds or 40, args.steps or 3
    try:
        seconds, _ = run_ranks(Job(f"{__name__}:measure_tracing", [rounds, steps]), args.timeout)
    except RunFailed as error:
        return Outcome([], {}, [f"tracing failed: {error}"])
    rows = []
    for name, values in seconds.items():
        low, median, high = (1e3 * each for each in statistics.quantiles(values, n=4))
        rows.append(
            {"": name, "Step (ms)": f"{median:.1f}", "Spread (ms)": f"{low:.1f}-{high:.1f}"}
        )
    setting = f"GPT-2's skeleton at stage 3, in {rounds} interleaved rounds of {steps} steps."
    return Outcome([setting, report.table(rows)], seconds, [])


MEASUREMENTS = {"host-time": host_time, "breakdown": breakdown, "tracing": tracing}


def main(argv: list[str] | None = None) -> int:
    parser = command.parser("overhead", __doc__)
    add, positive, everyone = parser.add_argument, command.positive, list(HOST_TIME_CONTESTANTS)
    add("--measure", nargs="+", choices=MEASUREMENTS, default=MEASUREMENTS, help="default: all")
    add("--rounds", type=positive, help="default: 2, 3 and 40, in the order above")
    add("--steps", type=positive, help="timed steps a run (default: 10, 100 and 3)")
    add("--only", nargs="+", choices=everyone, default=everyone, help="host-time's contestants")
    add("--layers", type=positive, default=48, help="of host-time's model (default: %(default)s)")
    command.add_common(parser)
    args = parser.parse_args(argv)
    if args.layers < 8 or args.steps == 1:
        parser.error("release needs at least 8 layers to show, and a spread at least 2 steps")
    packages = {"transformers", "zeroimpl"}
    if "host-time" in args.measure:
        packages |= {HOST_TIME_CONTESTANTS[name].package for name in args.only}
    command.require(parser, packages)

    sections, record, errors = [], {}, []
    for name in dict.fromkeys(args.measure):
        outcome = MEASUREMENTS[name](args)
        sections += [f"### {name}", *outcome.sections]
        record[name] = outcome.record
        errors += outcome.errors
    command.publish(args, sections, packages, {"kind": "overhead", "errors": errors} | record)
    return command.status(errors)
