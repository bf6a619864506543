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
import tempfile
import time
from dataclasses import asdict, dataclass, fields, replace
from pathlib import Path
from typing import Any

from benchmarks.cluster.settings import SETTINGS, WARMUP, WORKLOADS, Options
from benchmarks.cluster.two_nodes import NODES, NoNamespaces, two_nodes
from benchmarks.harness import command, report
from benchmarks.harness.command import positive, progress
from benchmarks.harness.launch import LOG_LINES, RunFailed
from benchmarks.harness.results import Run, Summary, loss_disagreements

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
    parser = command.parser("cluster", __doc__)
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
    add(
        "--accumulation",
        type=positive,
        default=1,
        help="micro-batches a step (default: %(default)s)",
    )
    add("--rounds", type=positive, default=3, help="runs of each setting (default: %(default)s)")
    add("--steps", type=positive, default=3, help="timed steps a run (default: %(default)s)")
    command.add_common(parser)
    args = parser.parse_args(argv)

    args.only = [name for name in SETTINGS if name in ("plain", *args.only)]
    if args.steps < 2:
        parser.error("a median and its spread need at least 2 steps")
    if not 0 < args.rate < math.inf:
        parser.error("--rate must be positive")
    command.require(parser, ["transformers"])
    return args


def race(args: argparse.Namespace) -> tuple[Results, list[str]]:
    """The runs that finished, and a message if the job failed."""
    options = Options(**{field.name: getattr(args, field.name) for field in fields(Options)})
    job = ["--module", "benchmarks.cluster.rank", json.dumps(asdict(options))]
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
        rows.append(
            {
                "Setting": SETTINGS[name].title,
                **summary.time_cells(),
                "Speed": f"{plain.median_seconds / summary.median_seconds:.2f}x",
                "Counted (MB)": f"{counted / 1e6:,.1f}",
                "On the link (MB)": f"{crossed / 1e6:,.1f}",
                "Traffic": f"{crossed / plain_crossed:.3f}",
                "Final loss": f"{summary.final_loss:.5f}",
            }
        )
    return report.table(rows)


def publish(args: argparse.Namespace, results: Results, errors: list[str]) -> None:
    setting = (
        f"{replace(WORKLOADS[args.workload], bf16=args.bf16).describe()}, accumulation "
        f"{args.accumulation}, 2 nodes of 2 ranks of 1 thread on gloo, {args.rate:g} Gbit/s each "
        f"way. Rounds: {args.rounds}, each of {WARMUP} warm-up and {args.steps} timed steps."
    )
    runs = {name: list(map(asdict, rounds)) for name, rounds in results.items()}
    record = {"kind": "cluster", "setting": setting, "errors": errors, "settings": runs}
    sections = [setting, table(results), LEGEND] if results else []
    command.publish(args, sections, ["transformers", "zeroimpl"], record)


def main(argv: list[str] | None = None) -> int:
    args = parse(argv)
    try:
        results, errors = race(args)
    except NoNamespaces as error:
        return command.status([str(error)])
    errors += check_losses(results, args.bf16)
    publish(args, results, errors)
    return command.status(errors)
