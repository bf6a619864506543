"""Race zeroimpl's settings for slow networks on two nodes of two ranks: time, traffic and loss.

The nodes are network namespaces of this machine, so it needs Linux, iproute2 and root. `zeroimpl
run` starts one job, in which a round runs each setting once. The report goes to stdout and progress
to stderr. The exit status is 1 if the job fails, or if an exact setting's losses disagree.
"""

import argparse
import json
import math
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import asdict, dataclass, fields, replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from tabulate import tabulate

from benchmarks import report
from benchmarks.cluster_settings import SETTINGS, WARMUP, WORKLOADS, Race
from benchmarks.launch import LOG_LINES, RunFailed, stop_ranks_on_signals
from benchmarks.results import Run, Summary, loss_disagreements
from benchmarks.train import progress
from benchmarks.two_nodes import NODES, NoNamespaces, two_nodes

COLUMNS = (
    "Setting",
    "Step (ms)",
    "Spread (ms)",
    "Speed",
    "Counted (MB)",
    "On the link (MB)",
    "Traffic",
    "Final loss",
)
LEGEND = (
    "Step time is the median of all timed steps, with the quartiles as its spread. The bytes are "
    "those between the nodes in a step, both ways together: by the engines' counters, and by the "
    "interface, with headers and votes. Speed and traffic are ratios to plain stage 3. 1-bit Adam "
    "is timed after its warm-up."
)


@dataclass(frozen=True)
class Result:
    """One setting in one round."""

    run: Run
    counted: float  # bytes between the nodes a step, by the engines
    crossed: float  # the same, by the interface

    @classmethod
    def from_ranks(cls, ranks: list[dict[str, Any]]) -> "Result":
        run = Run.from_ranks([rank | {"peak_bytes": 0, "setup_peak_bytes": 0} for rank in ranks], 0)
        return cls(run, sum(rank["counted"] for rank in ranks), ranks[0]["crossed"])


Results = dict[str, list[Result]]


def parse(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.cluster", description=__doc__)
    add = parser.add_argument
    add("--rate", type=float, default=1, help="Gbit/s each way (default: %(default)s)")
    add("--workload", choices=WORKLOADS, default="gpt2-15m", help="default: %(default)s")
    add(
        "--only",
        nargs="+",
        choices=SETTINGS,
        default=list(SETTINGS),
        metavar="NAME",
        help="the settings to run beside plain stage 3, out of %(choices)s",
    )
    add("--bf16", action="store_true", help="compute in bf16, with fp32 masters")
    add("--accumulation", type=int, default=1, help="micro-batches a step (default: %(default)s)")
    add("--rounds", type=int, default=3, help="runs of each setting (default: %(default)s)")
    add("--steps", type=int, default=3, help="timed steps a run (default: %(default)s)")
    add("--timeout", type=float, default=600, help="seconds a run may take (default: %(default)s)")
    add("--json", type=Path, metavar="FILE", help="also write every measurement to this file")
    args = parser.parse_args(argv)

    args.only = [name for name in SETTINGS if name in ("plain", *args.only)]
    if args.rounds < 1 or args.steps < 2:
        parser.error("a median and its spread need at least 1 round of 2 steps")
    if not 0 < args.rate < math.inf or args.accumulation < 1:
        parser.error("--rate and --accumulation must be positive")
    if args.json and (args.json.is_dir() or not args.json.parent.is_dir()):
        parser.error(f"--json needs a file in a folder that exists, not {args.json}")
    if not find_spec("transformers"):
        parser.error("transformers must be installed: run `pip install -e '.[bench]'`")
    return args


def race(args: argparse.Namespace) -> tuple[Results, list[str]]:
    """The runs that finished, and a message if the job failed."""
    order = Race(**{field.name: getattr(args, field.name) for field in fields(Race)})
    job = ["--module", "benchmarks.cluster_rank", json.dumps(asdict(order))]
    results: Results = {}
    with (
        tempfile.TemporaryDirectory(prefix="zeroimpl-bench-") as top,
        two_nodes(args.rate) as nodes,
    ):
        launchers = nodes.launch(job, Path(top), TRANSFORMERS_VERBOSITY="error")
        for index in range(args.rounds):
            for name in args.only:
                progress(f"round {index + 1}/{args.rounds}: {SETTINGS[name].title} ... ", end="")
                try:
                    result = collect(Path(top, f"{index}-{name}.json"), launchers, args.timeout)
                except RunFailed as error:
                    progress("failed")
                    return results, [f"{name} failed: {error}{logs(Path(top))}"]
                progress(f"{Summary.of([result.run]).median_seconds * 1e3:,.0f} ms a step")
                results.setdefault(name, []).append(result)
    return results, []


def collect(file: Path, launchers: list[subprocess.Popen[bytes]], timeout: float) -> Result:
    deadline = time.monotonic() + timeout
    while True:
        codes = [launcher.poll() for launcher in launchers]
        if file.exists():
            return Result.from_ranks(json.loads(file.read_text()))
        if any(codes) or None not in codes:
            raise RunFailed(f"the launchers' statuses are {codes}")
        if time.monotonic() > deadline:
            raise RunFailed(f"still running after {timeout:.0f} s; on a slow link, raise --timeout")
        time.sleep(0.2)


def logs(folder: Path) -> str:
    return "".join(
        f"\n  [node {node}] {line}"
        for node in NODES
        for line in (folder / f"node{node}").read_text(errors="replace").splitlines()[-LOG_LINES:]
    )


def check_losses(results: Results, bf16: bool) -> list[str]:
    runs = {name: [result.run for result in rounds] for name, rounds in results.items()}
    exact = {name: runs[name] for name in runs if SETTINGS[name].exact}
    messages = loss_disagreements(exact, "plain", bf16) if exact else []
    return [f"losses disagree: {message}" for message in messages] + [
        f"{name} has a loss that is not finite"
        for name in runs
        if not all(math.isfinite(loss) for run in runs[name] for loss in run.losses)
    ]


def table(results: Results) -> str:
    def figures(name: str) -> tuple[Summary, float, float]:
        counted = statistics.median(result.counted for result in results[name])
        crossed = statistics.median(result.crossed for result in results[name])
        return Summary.of([result.run for result in results[name]]), counted, crossed

    plain, _, plain_crossed = figures("plain")
    rows = []
    for name in results:
        summary, counted, crossed = figures(name)
        low, high = summary.quartile_seconds
        rows.append(
            (
                SETTINGS[name].title,
                f"{summary.median_seconds * 1e3:,.0f}",
                f"{low * 1e3:,.0f}-{high * 1e3:,.0f}",
                f"{plain.median_seconds / summary.median_seconds:.2f}x",
                f"{counted / 1e6:,.1f}",
                f"{crossed / 1e6:,.1f}",
                f"{crossed / plain_crossed:.3f}",
                f"{summary.final_loss:.5f}",
            )
        )
    sides = ["left"] + ["right"] * (len(COLUMNS) - 1)
    return tabulate(rows, COLUMNS, "pipe", colalign=sides, disable_numparse=True)


def publish(args: argparse.Namespace, results: Results, errors: list[str]) -> None:
    hardware, versions = report.hardware(), report.versions(["torch", "transformers", "zeroimpl"])
    setting = (
        f"{replace(WORKLOADS[args.workload], bf16=args.bf16).describe()}, accumulation "
        f"{args.accumulation}, 2 nodes of 2 ranks of 1 thread on gloo, {args.rate:g} Gbit/s each "
        f"way. Rounds: {args.rounds}, each of {WARMUP} warm-up and {args.steps} timed steps."
    )
    if results:
        machine = report.machine(hardware, versions)
        print(setting, table(results), LEGEND, machine, sep="\n\n", flush=True)
    if args.json:
        record = {"setting": setting, "hardware": hardware, "versions": versions, "errors": errors}
        runs = {name: list(map(asdict, rounds)) for name, rounds in results.items()}
        args.json.write_text(json.dumps(record | {"settings": runs}, indent=2) + "\n")


def main(argv: list[str] | None = None) -> int:
    args = parse(argv)
    try:
        results, errors = race(args)
    except NoNamespaces as error:
        progress(f"error: {error}")
        return 1
    errors += check_losses(results, args.bf16)
    publish(args, results, errors)
    for message in errors:
        progress(f"error: {message}")
    return 1 if errors else 0


if __name__ == "__main__":
    stop_ranks_on_signals()
    sys.exit(main())
