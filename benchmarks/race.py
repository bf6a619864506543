"""Race zeroimpl's defaults against the fastest settings of DeepSpeed and FSDP2, at stage 3.

`--search` times every candidate of `benchmarks/candidates.py` once, and notes the times in a file.
The race takes each library's fastest from there. On the two headline workloads, gpt2 and
llama-deep, it also takes each peer's usual settings, and its fastest that really releases the
weights. The exit status is 1 if a contestant fails or the losses disagree, but not if the
search finds a peer unable to run.
"""

import argparse
import json
import sys
from pathlib import Path
from typing import Any

from benchmarks import command, report
from benchmarks.candidates import CANDIDATES, LIBRARIES, candidates_of
from benchmarks.command import progress
from benchmarks.contestants import EVERYONE
from benchmarks.forking import Forker
from benchmarks.launch import CPU_RANKS, RunFailed, stop_ranks_on_signals, training
from benchmarks.results import Run, Summary, loss_disagreements
from benchmarks.train import entry
from benchmarks.workloads import VARIATIONS, WORKLOADS

ENTRANTS = EVERYONE | CANDIDATES
WARMUP = 2  # steps; the first allocates optimizer state, the second follows the learnt order
SEARCH_STEPS = 2
BF16_TOLERANCE = 2e-3  # relative; contestants round gradients and their sums in different places
HEADLINES = {
    "gpt2": ["zeroimpl-sockets", "zeroimpl-2", "zeroimpl-1"],
    "llama-deep": [],
}
USUAL = ["deepspeed/default", "deepspeed/tuned", "fsdp2/default"]
FORKED = "Ranks are forked after the imports, so peak memory leaves out code that only they read."

Trials = dict[str, dict[str, Any]]  # candidate -> its seconds and gathered share, or its error


def parse(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.race", description=__doc__)
    add, everyone = parser.add_argument, [*LIBRARIES, "ddp"]
    on_cpu = [name for name, workload in WORKLOADS.items() if workload.released < 1]
    add("--workloads", nargs="+", choices=on_cpu, default=list(VARIATIONS), metavar="NAME",
        help="out of %(choices)s (default: the six variations of one Llama)")  # fmt: skip
    add("--only", nargs="+", choices=everyone, default=everyone, help="the libraries to run")
    add("--search", action="store_true", help="time the candidates, instead of racing")
    add("--searched", type=command.output_file, default=Path(__file__).with_name("searched.json"),
        metavar="FILE", help="the search's times (default: benchmarks/searched.json)")  # fmt: skip
    add("--fresh", action="store_true", help="start each rank afresh, instead of forking it")
    add("--rounds", type=command.positive, help="runs of each contestant (default: 2)")
    add("--steps", type=command.positive, help="timed steps a run (default: 3, or 2 in a search)")
    command.add_common(parser)
    args = parser.parse_args(argv)

    if args.search and args.rounds:
        parser.error("a search runs each candidate once: leave out --rounds")
    args.rounds, args.steps = args.rounds or 2, args.steps or (SEARCH_STEPS if args.search else 3)
    if args.steps < 2:
        parser.error("a median and its spread need at least 2 steps")
    args.libraries = [library for library in LIBRARIES if library in args.only]
    args.packages = {"transformers", *({"zeroimpl", "deepspeed"} & {*args.only})}
    args.packages |= {package for name in args.workloads for package in WORKLOADS[name].packages}
    command.require(parser, args.packages)
    args.trials = read_trials(parser, args)
    return args


def read_trials(parser: argparse.ArgumentParser, args: argparse.Namespace) -> dict[str, Trials]:
    try:
        found = json.loads(args.searched.read_bytes()) if args.searched.exists() else {}
        trials = {
            workload: {name: _checked(trial) for name, trial in tried.items()}
            for workload, tried in found.items()
        }
    except (OSError, ValueError, AttributeError, KeyError, TypeError) as error:
        parser.error(f"{args.searched} is not from --search ({error!r}): name another file")
    for workload in [] if args.search else args.workloads:
        for library in args.libraries:
            if {*candidates_of(library, WORKLOADS[workload])} - {*trials.get(workload, {})}:
                parser.error(f"{args.searched} lacks {library} on {workload}: run --search first")
    return trials


def _checked(trial: dict[str, Any]) -> dict[str, Any]:
    if "error" in trial:
        return {"error": str(trial["error"])}
    return {key: float(trial[key]) for key in ("seconds", "gathered")}


def run(forker: Forker, name: str, workload: str, steps: int) -> Run | RunFailed:
    progress(f"{workload}: {ENTRANTS[name].title} ... ", end="")
    packages = [ENTRANTS[name].package, *WORKLOADS[workload].packages]
    try:
        ranks = forker.run(training(name, workload, WARMUP + steps), packages)
    except RunFailed as error:
        progress(f"failed: {error}")
        return error
    result = Run.from_ranks(ranks, WARMUP)
    progress(f"{Summary.of([result]).median_seconds * 1e3:,.0f} ms a step")
    return result


def disagreements(results: dict[str, list[Run]], reference: str, workload: str) -> list[str]:
    bf16 = WORKLOADS[workload].bf16
    return loss_disagreements(results, reference, bf16, BF16_TOLERANCE if bf16 else None)


def cause(error: RunFailed) -> str:
    """The line of the ranks' logs that names the exception, or else how they ended."""
    first, *logged = str(error).splitlines()
    named = [line.rpartition("]: ")[2].strip() for line in logged if "Error: " in line]
    return (named or [first])[-1][:300]


def search(forker: Forker, workload: str, args: argparse.Namespace) -> Trials:
    """A candidate that trains to another loss than the first is out. Each keeps its best step."""
    trials: Trials = {}
    runs: dict[str, list[Run]] = {}
    for library in sorted(args.libraries, key=lambda library: library != "fsdp2"):
        for name in candidates_of(library, WORKLOADS[workload]):
            outcome = run(forker, name, workload, args.steps)
            if isinstance(outcome, RunFailed):
                trials[name] = {"error": cause(outcome)}
                continue
            runs[name], first = [outcome], next(iter(runs), name)
            wrong = disagreements({first: runs[first], name: [outcome]}, first, workload)
            timed = {"seconds": min(outcome.seconds), "gathered": outcome.gathered}
            trials[name] = {"error": wrong[-1]} if wrong else timed
    return trials


def fastest(trials: Trials, library: str, workload: str, most: float = 1.0) -> str | None:
    """Of the library's candidates that ran, and gathered at most this share of the weights."""
    names = candidates_of(library, WORKLOADS[workload])
    fit = [name for name in names if trials[name].get("gathered", 2) <= most]
    return min(fit, key=lambda name: trials[name]["seconds"], default=None)


def line_up(trials: Trials, workload: str, only: list[str]) -> list[str]:
    names: list[str | None] = []
    for library in (library for library in LIBRARIES if library in only):
        if library == "zeroimpl":
            names += ["zeroimpl", "zeroimpl-stock", *HEADLINES.get(workload, [])]
        elif workload in HEADLINES:
            names += [name for name in USUAL if name.startswith(library)]
            names.append(fastest(trials, library, workload, WORKLOADS[workload].released))
        names.append(fastest(trials, library, workload))
    if "ddp" in only:
        names.append("ddp-masters" if WORKLOADS[workload].bf16 else "ddp")
    return [name for name in dict.fromkeys(names) if name]


def race(forker: Forker, workload: str, args: argparse.Namespace) -> tuple[str, dict[str, Any]]:
    """The workload's section of the report, and its record."""
    trials, errors = args.trials.get(workload, {}), []
    results: dict[str, list[Run]] = {name: [] for name in line_up(trials, workload, args.only)}
    for _ in range(args.rounds):
        for name in list(results):
            if isinstance(outcome := run(forker, name, workload, args.steps), RunFailed):
                errors.append(f"{name} failed on {workload}: {cause(outcome)}")
                del results[name]
            else:
                results[name].append(outcome)
    if results:
        wrong = disagreements(results, list(results)[-1], workload)
        errors += [f"losses disagree on {workload}: {message}" for message in wrong]
    unable = [
        f"{LIBRARIES[library]} cannot run this: "
        + trials[candidates_of(library, WORKLOADS[workload])[0]]["error"]
        for library in args.libraries
        if not fastest(trials, library, workload)
    ]
    summaries = {name: Summary.of(runs) for name, runs in results.items()}
    rows = [report.row(ENTRANTS[n], s, summaries.get("zeroimpl")) for n, s in summaries.items()]
    setting = WORKLOADS[workload].describe()
    parts = [f"### {workload}", f"{setting}.", report.markdown([report.COLUMNS, *rows]), *unable]
    contestants = {name: entry(ENTRANTS[name].title, runs) for name, runs in results.items()}
    record = {"setting": setting, "errors": errors, "unable": unable, "contestants": contestants}
    return "\n\n".join(parts), record


def settings_table(names: set[str]) -> str:
    rows = [f"| {c.title} | {c.settings} |" for name, c in CANDIDATES.items() if name in names]
    return "\n".join(["| Candidate | Settings |", "|---|---|", *rows])


def search_table(trials: dict[str, Trials]) -> str:
    def cell(trial: dict[str, Any] | None) -> str:
        if trial is None or "error" in trial:
            return "fails" if trial else "-"
        return f"{trial['seconds'] * 1e3:,.0f} ({trial['gathered']:.0%})"

    rows = [
        [candidate.title, *(cell(tried.get(name)) for tried in trials.values())]
        for name, candidate in CANDIDATES.items()
        if any(name in tried for tried in trials.values())
    ]
    return report.markdown([["Best step in ms (gathered)", *trials], *rows])


def search_all(forker: Forker, args: argparse.Namespace) -> int:
    trials = {}
    for workload in args.workloads:
        trials[workload] = search(forker, workload, args)
        args.trials[workload] = args.trials.get(workload, {}) | trials[workload]
        command.write_json(args.searched, args.trials)
    failures = [
        f"{CANDIDATES[name].title} fails on {workload}: {trial['error']}"
        for workload, tried in trials.items()
        for name, trial in tried.items()
        if "error" in trial
    ]
    names = {name for tried in trials.values() for name in tried}
    sections = [search_table(trials), *failures, settings_table(names)]
    command.publish(args, sections, args.packages, {"kind": "search", "trials": trials})
    return command.status([failure for failure in failures if failure.startswith("zeroimpl")])


def race_all(forker: Forker, args: argparse.Namespace) -> int:
    races = {workload: race(forker, workload, args) for workload in args.workloads}
    records = {workload: record for workload, (_, record) in races.items()}
    method = (
        f"{CPU_RANKS.describe()}. Interleaved rounds: {args.rounds}, each of {WARMUP} warm-up and "
        f"{args.steps} timed steps. {report.LEGEND}" + f" {FORKED}" * (not args.fresh)
    )
    names = {name for record in records.values() for name in record["contestants"]}
    sections = [method, *(text for text, _ in races.values()), settings_table(names)]
    command.publish(args, sections, args.packages, {"kind": "race", "workloads": records})
    return command.status([error for record in records.values() for error in record["errors"]])


def main(argv: list[str] | None = None) -> int:
    args = parse(argv)
    with Forker(args.timeout, args.fresh) as forker:
        return (search_all if args.search else race_all)(forker, args)


if __name__ == "__main__":
    stop_ranks_on_signals()
    sys.exit(main())
