"""Race zeroimpl against DeepSpeed, FSDP2 and DDP: step time, peak memory and final loss.

Every run starts fresh processes. A round runs each contestant once, so that a machine whose speed
drifts treats all alike. The report goes to stdout and progress to stderr. The exit status is 1 if
a contestant fails or if the losses disagree. zeroimpl's stage 3 fails unless it releases weights.
"""

import argparse
import sys
from dataclasses import asdict
from typing import Any

from benchmarks import command, report
from benchmarks.command import progress
from benchmarks.contestants import CONTESTANTS, EVERYONE
from benchmarks.launch import CPU_RANKS, RunFailed, launch, stop_ranks_on_signals
from benchmarks.results import Run, Summary, loss_disagreements
from benchmarks.workloads import WORKLOADS

WARMUP = 3  # steps; the first ones allocate optimizer state and learn prefetch orders


def parse(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.train", description=__doc__)
    add = parser.add_argument
    in_fp32 = [name for name, workload in WORKLOADS.items() if not workload.bf16]
    add("--workload", choices=in_fp32, default="gpt2", help="default: %(default)s")
    add(
        "--only",
        nargs="+",
        choices=CONTESTANTS,
        default=list(CONTESTANTS),
        metavar="NAME",
        help="the contestants to run, out of %(choices)s",
    )
    add("--rounds", type=int, default=2, help="runs of each contestant (default: %(default)s)")
    add("--steps", type=int, default=3, help="timed steps a run (default: %(default)s)")
    command.add_common(parser)
    args = parser.parse_args(argv)

    args.only = [name for name in CONTESTANTS if name in args.only]
    if args.rounds < 1 or args.steps < 2:
        parser.error("a median and its spread need at least 1 round of 2 steps")
    command.require(parser, [*packages(args.only), *WORKLOADS[args.workload].packages])
    return args


def packages(names: list[str]) -> list[str]:
    return sorted({"torch", "transformers", *(EVERYONE[name].package for name in names)})


def race(args: argparse.Namespace) -> tuple[dict[str, list[Run]], list[str]]:
    """The runs of those who finished every round, and a message for each who did not."""
    results: dict[str, list[Run]] = {name: [] for name in args.only}
    failures = []
    for index in range(args.rounds):
        for name in list(results):
            progress(f"round {index + 1}/{args.rounds}: {CONTESTANTS[name].title} ... ", end="")
            try:
                run = launch(name, args.workload, args.steps, WARMUP, args.timeout)
            except RunFailed as error:
                progress("failed")
                failures.append(f"{name} failed: {error}")
                del results[name]
            else:
                progress(f"{Summary.of([run]).median_seconds * 1e3:,.0f} ms a step")
                results[name].append(run)
    return results, failures


def check_losses(results: dict[str, list[Run]], workload: str) -> list[str]:
    """Compare with the plainest way to train, or else with the last who trained."""
    trained = {name: runs for name, runs in results.items() if EVERYONE[name].trains}
    if not trained:
        return []
    reference = next((name for name in ("ddp", "pytorch") if name in trained), list(trained)[-1])
    messages = loss_disagreements(trained, reference, WORKLOADS[workload].bf16)
    return [f"losses disagree: {message}" for message in messages]


def publish(args: argparse.Namespace, results: dict[str, list[Run]], errors: list[str]) -> None:
    summaries = {name: Summary.of(runs) for name, runs in results.items()}
    setting = (
        f"{WORKLOADS[args.workload].describe()}, {CPU_RANKS.describe()}. "
        f"Rounds: {args.rounds}, each of {WARMUP} warm-up and {args.steps} timed steps."
    )
    sections = [setting, report.table(summaries), report.LEGEND] if summaries else []
    contestants = {name: entry(EVERYONE[name].title, runs) for name, runs in results.items()}
    record = {"kind": "train", "workload": args.workload, "setting": setting, "errors": errors}
    command.publish(args, sections, packages(args.only), record | {"contestants": contestants})


def entry(title: str, runs: list[Run]) -> dict[str, Any]:
    return {"title": title} | asdict(Summary.of(runs)) | {"runs": [asdict(run) for run in runs]}


def main(argv: list[str] | None = None) -> int:
    args = parse(argv)
    results, errors = race(args)
    errors += check_losses(results, args.workload)
    publish(args, results, errors)
    return command.status(errors)


if __name__ == "__main__":
    stop_ranks_on_signals()
    sys.exit(main())
