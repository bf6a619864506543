"""Race zeroimpl against DeepSpeed, FSDP2 and plain PyTorch: step time, peak memory and loss.

There are three lineups of contestants:

  the default      each library's fastest settings at stage 3, as --search has found them
  --lineup usual   the settings that users start from, and offload, on GPT-2 in fresh processes
  --device cuda    Llamas of 1B and 3B and a mixture on GPUs, and the CUDA kernels

A round runs each contestant once, so that a machine whose speed drifts treats all alike. What does
not fit in --seconds is named and left out. The report goes to stdout, and progress to stderr.

The exit status is 1 if a contestant fails, if losses disagree, or if a ratio that a GPU is judged
by could not be measured. zeroimpl's stage 3 fails unless it really releases the weights. A ratio
below its bar, or a peer's candidate that fails in a search, is only reported.
"""

import argparse
import math
from dataclasses import replace

from benchmarks.harness import command
from benchmarks.harness.forking import RankLauncher
from benchmarks.training import gpu_races, lineups
from benchmarks.training.candidates import CANDIDATES, LIBRARIES, candidates_of
from benchmarks.training.contestants import library_of
from benchmarks.training.gpu_races import KERNEL, GpuRaceRunner
from benchmarks.training.runner import LEGEND, Entry, Race, RaceRunner
from benchmarks.training.workloads import VARIATIONS, WORKLOADS

GPU_SECONDS = 450
BF16_TOLERANCE = 2e-3  # relative; contestants round gradients and their sums in different places
FORKED = "Ranks are forked after the imports, so peak memory leaves out code that only they read."


def make_parser() -> argparse.ArgumentParser:
    parser = command.parser("race", __doc__)
    add, positive = parser.add_argument, command.positive
    add("--device", choices=["cpu", "cuda", "simulated"], default="cpu", help="default: cpu")
    add("--only", nargs="+", metavar="NAME",
        help=f"contestants, races, or RACE/CONTESTANT; on a GPU, also {KERNEL}")  # fmt: skip
    add("--libraries", nargs="+", choices=[*LIBRARIES, "ddp"], help="only their contestants")
    add("--rounds", type=positive, help="runs of each contestant (default: 2, or 1 on a GPU)")
    add("--steps", type=positive, help="timed steps a run (on the CPU: 3, or 2 in a search)")
    add("--seconds", type=float, help=f"the time for everything (on a GPU: {GPU_SECONDS})")
    command.add_common(parser)
    parser.set_defaults(timeout=None)  # Each race on a GPU has a shorter one of its own.

    add = parser.add_argument_group("on CPU ranks").add_argument
    add("--lineup", choices=["fastest", "usual"], help="default: fastest")
    add("--workloads", nargs="+", choices=WORKLOADS, metavar="NAME",
        help="a race for each, out of %(choices)s (default: six variations, or gpt2). For a quick "
        "try, take tiny with --lineup usual")  # fmt: skip
    add("--fresh", action="store_true", help="start each rank afresh, instead of forking it")
    add("--search", action="store_true", help="time every candidate once, instead of racing")
    add("--searched", type=command.output_file, default=lineups.SEARCHED, metavar="FILE",
        help="the search's results (default: benchmarks/training/searched.json)")  # fmt: skip

    add = parser.add_argument_group("on a GPU").add_argument
    add("--compile", action="store_true", help="only build the operators that DeepSpeed needs")
    return parser


def settle_options(args: argparse.Namespace) -> None:
    """Refuse options that do not go together, and fill in the defaults that depend on others."""
    on_gpu = args.device != "cpu"
    if on_gpu and (args.lineup or args.workloads or args.search):
        raise ValueError("--lineup, --workloads and --search are for CPU ranks: use --only")
    if args.compile and not on_gpu:
        raise ValueError("--compile needs --device cuda or simulated")
    if args.search and (args.rounds or args.lineup == "usual"):
        raise ValueError("a search runs each candidate once: leave out --rounds and --lineup")
    if args.steps == 1:
        raise ValueError("a median and its spread need at least 2 steps")
    args.lineup = "gpu" if on_gpu else args.lineup or "fastest"
    args.fresh |= args.lineup != "fastest"
    args.rounds = args.rounds or (1 if on_gpu else 2)
    if args.seconds is None:
        args.seconds = GPU_SECONDS if on_gpu else math.inf
    args.tuned_libraries = [name for name in LIBRARIES if name in (args.libraries or LIBRARIES)]
    args.trials = lineups.read_trials(args.searched) if args.lineup == "fastest" else {}


def cpu_race(workload: str, args: argparse.Namespace) -> tuple[Race, list[str]]:
    """Return the race on one workload, and its contestants."""
    model = WORKLOADS[workload]
    if args.lineup == "usual":
        if model.bf16:
            raise ValueError(f"the usual lineup trains in fp32, and {workload} is in bf16")
        return Race(workload, warmup=3, steps=3), lineups.USUAL
    if model.max_gathered == 1:
        raise ValueError(f"{workload} is only for --lineup usual or for a GPU")
    if model.split_tokens and "fsdp2" in args.tuned_libraries:
        raise ValueError(f"FSDP2 cannot split the tokens of {workload}: choose --libraries")
    # The first step allocates the optimizer's state, and the second follows the learnt order.
    race = Race(workload, warmup=2, steps=3, tolerance=BF16_TOLERANCE if model.bf16 else None)
    if args.search:  # FSDP2 goes first, since the first candidate's losses are the reference.
        libraries = sorted(args.tuned_libraries, key=lambda library: library != "fsdp2")
        return replace(race, steps=2), [n for one in libraries for n in candidates_of(one, model)]
    trials = args.trials.get(workload, {})
    for library in args.tuned_libraries:
        if not trials.keys() >= set(candidates_of(library, model)):
            raise ValueError(f"{args.searched} lacks {library} on {workload}: run --search first")
    return race, lineups.fastest_lineup(trials, workload, args.tuned_libraries)


def plan(args: argparse.Namespace, gpus: int) -> tuple[dict[str, Race], list[Entry]]:
    """Return the races, and the entries that the options select, in the order of one round."""
    if gpus:
        races, entries = gpu_races.plan(args.device, gpus)
    else:
        races, entries = {}, []
        for workload in args.workloads or (["gpt2"] if args.lineup == "usual" else VARIATIONS):
            if workload not in races:
                races[workload], contestants = cpu_race(workload, args)
                entries += [Entry(workload, contestant) for contestant in contestants]
    given = {key: value for key in ("steps", "timeout") if (value := getattr(args, key))}
    races = {name: replace(race, **given) for name, race in races.items()}

    if args.libraries:
        entries = [entry for entry in entries if library_of(entry.contestant) in args.libraries]
    if args.only:
        known = [*[KERNEL] * bool(gpus), *races, *dict.fromkeys(e.contestant for e in entries)]
        if unknown := sorted(set(args.only) - {*known, *map(str, entries)}):
            choices = f"{', '.join(known)}, or RACE/CONTESTANT"
            raise ValueError(f"--only takes {choices}, and not {', '.join(unknown)}")
        entries = [entry for entry in entries if {*entry, str(entry)} & set(args.only)]
    return races, entries


def search(runner: RaceRunner, entries: list[Entry], args: argparse.Namespace) -> int:
    trials = {}
    for workload in runner.races:
        trials[workload] = lineups.search(runner, [e for e in entries if e.race == workload])
        args.trials[workload] = args.trials.get(workload, {}) | trials[workload]
        command.write_json(args.searched, args.trials)
    failures = [
        f"{CANDIDATES[name].title} fails on {workload}: {trial['error']}"
        for workload, tried in trials.items()
        for name, trial in tried.items()
        if "error" in trial
    ]
    sections = [lineups.search_table(trials), *failures, lineups.settings_table(entries)]
    command.publish(args, sections, runner.packages(entries), {"kind": "search", "trials": trials})
    return command.status([failure for failure in failures if failure.startswith("zeroimpl")])


def publish(
    runner: RaceRunner, entries: list[Entry], args: argparse.Namespace, verdicts: str = ""
) -> int:
    """Print a table for each race, write the record, and return the exit status."""
    sections = [f"Interleaved rounds: {args.rounds}. {LEGEND}" + f" {FORKED}" * (not args.fresh)]
    records = {}
    for name, race in runner.races.items():
        unable = []
        if args.lineup == "fastest":
            unable = lineups.unable_to_run(args.trials.get(name, {}), name, args.tuned_libraries)
        contestants = runner.measurements(name)
        if contestants or unable:
            sections += [f"### {name}", race.describe(), runner.table(name), *unable]
        records[name] = {"setting": race.describe(), "unable": unable, "contestants": contestants}
    sections += [lineups.settings_table(entries), verdicts]
    if runner.left_out:
        rest = f"--only {' '.join(runner.left_out)}"
        again = f'make gpu-bench ARGS="{rest}"' if args.lineup == "gpu" else rest
        sections.append(f"Out of time. For the rest: {again}")
    errors = runner.errors()
    record = {"kind": "race", "lineup": args.lineup, "errors": errors, "races": records}
    command.publish(args, list(filter(None, sections)), runner.packages(entries), record)
    return command.status(errors)


def main(argv: list[str] | None = None) -> int:
    args = (parser := make_parser()).parse_args(argv)
    try:
        settle_options(args)
        gpus, card = gpu_races.find_gpus(args.device) if args.lineup == "gpu" else (0, "")
        races, entries = plan(args, gpus)
    except ValueError as error:
        parser.error(str(error))

    with RankLauncher(args.fresh) as launcher:
        runner = (GpuRaceRunner if gpus else RaceRunner)(races, launcher, args.seconds)
        command.require(parser, runner.packages(entries))
        if args.search:
            return search(runner, entries, args)
        if args.compile:
            return gpu_races.compile_operators(args.device, entries)
        if isinstance(runner, GpuRaceRunner):
            runner.say(f"GPU: {card}")
            kernel = KERNEL in args.only if args.only else not args.libraries
            runner.run_all(args.device, entries * args.rounds, kernel)
            return publish(runner, entries, args, runner.describe_ratios(card))
        for race in races:
            for entry in [entry for entry in entries if entry.race == race] * args.rounds:
                runner.run(entry)
        return publish(runner, entries, args)
