"""Race zeroimpl against DeepSpeed, FSDP2 and DDP: step time, peak memory and final loss.

Every run starts fresh processes. A round runs each contestant once, so that a machine whose speed
drifts treats all alike. The report goes to stdout and progress to stderr. The exit status is 1 if
a contestant fails or if the losses disagree. zeroimpl's stage 3 fails unless it releases weights.
"""

import argparse
import json
import sys
from dataclasses import asdict
from importlib.util import find_spec
from pathlib import Path

from benchmarks import report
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
    add("--timeout", type=float, default=600, help="seconds a run may take (default: %(default)s)")
    add("--json", type=Path, metavar="FILE", help="also write every measurement to this file")
    args = parser.parse_args(argv)

    args.only = [name for name in CONTESTANTS if name in args.only]
    if args.rounds < 1 or args.steps < 2:
        parser.error("a median and its spread need at least 1 round of 2 steps")
    if args.json and (args.json.is_dir() or not args.json.parent.is_dir()):
        parser.error(f"--json needs a file in a folder that exists, not {args.json}")
    if missing := [package for package in packages(args.only) if not find_spec(package)]:
        parser.error(
            f"{' and '.join(missing)} must be installed: run `pip install -e '.[bench]'`, "
            "or choose other contestants with --only"
        )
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
    hardware, versions = report.hardware(), report.versions(packages(args.only))
    setting = (
        f"{WORKLOADS[args.workload].describe()}, {CPU_RANKS.describe()}. "
        f"Rounds: {args.rounds}, each of {WARMUP} warm-up and {args.steps} timed steps."
    )
    if summaries:
        machine = report.machine(hardware, versions)
        print(setting, report.table(summaries), report.LEGEND, machine, sep="\n\n", flush=True)
    if args.json:
        record = {
            "setting": setting,
            "hardware": hardware,
            "versions": versions,
            "errors": errors,
            "contestants": {
                name: asdict(summaries[name]) | {"runs": [asdict(run) for run in runs]}
                for name, runs in results.items()
            },
        }
        args.json.write_text(json.dumps(record, indent=2) + "\n")


def progress(text: str, end: str = "\n") -> None:
    print(text, end=end, file=sys.stderr, flush=True)


def main(argv: list[str] | None = None) -> int:
    args = parse(argv)
    results, errors = race(args)
    errors += check_losses(results, args.workload)
    publish(args, results, errors)
    for error in errors:
        progress(f"error: {error}")
    return 1 if errors else 0


if __name__ == "__main__":
    stop_ranks_on_signals()
    sys.exit(main())
