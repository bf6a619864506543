"""Time saving and loading, beside DeepSpeed and torch.distributed.checkpoint.

Each contestant runs in fresh processes. In every round, fio goes just before its save and a memory
copy just before its asynchronous save, so that a change in the machine's load reaches both sides of
a ratio. With --memory, the subject `nvme`'s model saves, loads and exports instead, for the
peak memory. The exit status is 1 if a run fails, or does not resume to the very same losses.
"""

import argparse
import filecmp
import shutil
import statistics
import tempfile
from pathlib import Path
from typing import Any

from benchmarks.checkpoints.savers import SAVERS
from benchmarks.harness import command, report
from benchmarks.harness.command import positive
from benchmarks.harness.launch import CPU_RANKS, Job, Rig, RunFailed, run_ranks, swap_directory
from zeroimpl.cli.arguments import existing_directory

JOBS = "benchmarks.checkpoints.measuring"
RACE_LAYERS, MEMORY_LAYERS, ROUNDS = 16, 96, 9
COLUMNS = (
    "Contestant",
    "Files (GB)",
    "Save (s)",
    "fio (s)",
    "Share of the disk's rate",
    "Load (s)",
    "Stall (ms)",
    "Copy (ms)",
    "Stall in copies",
    "First stall (ms)",
)
LEGEND = (
    "Figures are medians over the rounds of the slowest rank's time, and brackets hold a ratio's "
    "range. A save ends when its files are synced. fio writes the state's bytes to a new file with "
    "O_DIRECT, and syncs it. A load starts with none of its files in the page cache. The stall is "
    "the time that the call for an asynchronous save takes; the first one also allocates the "
    "snapshot. The copy is of each rank's share of the state, in one piece, into mapped memory."
)


def parse(argv: list[str] | None) -> argparse.Namespace:
    parser = command.parser("checkpoint", __doc__)
    add = parser.add_argument
    add("--memory", action="store_true", help="measure peak memory with all state on disk")
    sizes = f"default: {RACE_LAYERS} of 85 MB, or with --memory {MEMORY_LAYERS} of 67 MB"
    add("--layers", type=positive, help=f"the model's size ({sizes})")
    add("--only", nargs="+", choices=SAVERS, metavar="NAME", help="some of %(choices)s")
    add("--rounds", type=positive, help=f"after a warm-up (default: {ROUNDS})")
    add("--directory", type=existing_directory, help="default: build/swap")
    command.add_common(parser)
    args = parser.parse_args(argv)

    if args.memory and (args.only or args.rounds):
        parser.error("--memory runs zeroimpl once, so it takes neither --only nor --rounds")
    args.only = ["zeroimpl"] if args.memory else list(dict.fromkeys(args.only or SAVERS))
    args.layers = args.layers or (MEMORY_LAYERS if args.memory else RACE_LAYERS)
    args.rounds, args.directory = args.rounds or ROUNDS, args.directory or swap_directory()
    args.packages = {SAVERS[name].package for name in args.only}
    command.require(parser, args.packages)
    if not args.memory and not shutil.which("fio"):
        parser.error("this benchmark needs `fio` on PATH; please install it")
    return args


def scratch(args: argparse.Namespace) -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="checkpoints-", dir=Path(args.directory).absolute())


def row(title: str, run: dict[str, Any]) -> list[str]:
    def median(key: str) -> float:
        return statistics.median(seconds[key] for seconds in run["rounds"])

    def ratio(above: str, below: str) -> str:
        ratios = [seconds[above] / seconds[below] for seconds in run["rounds"]]
        return f"{statistics.median(ratios):.2f} ({min(ratios):.2f}-{max(ratios):.2f})"

    cells = [title, f"{run['written'] / 1e9:.2f}", f"{median('save'):.2f}", f"{median('disk'):.2f}"]
    cells += [ratio("disk", "save"), f"{median('load'):.2f}"]
    if run["first_stall"] is None:
        return [*cells, *"----"]
    stall, copy, first = (
        f"{s * 1e3:,.0f}" for s in (median("stall"), median("copy"), run["first_stall"])
    )
    return [*cells, stall, copy, ratio("stall", "copy"), first]


def race(args: argparse.Namespace) -> int:
    runs, errors = {}, []
    for name in args.only:
        command.progress(f"{SAVERS[name].title} ...")
        try:
            with scratch(args) as disk:
                job = Job(f"{JOBS}:race", [disk, name, args.layers, args.rounds])
                runs[name] = run = run_ranks(job, args.timeout)[0]
        except RunFailed as error:
            errors.append(f"{name} failed: {error}")
    sections = []
    if runs:
        setting = (
            f"A transformer of width 768 and depth {args.layers}, fully sharded, with "
            f"{run['bytes'] / 1e9:.2f} GB of fp32 weights and Adam moments. "
            f"{CPU_RANKS.describe()}. Rounds: {args.rounds}."
        )
        rows = (dict(zip(COLUMNS, row(SAVERS[n].title, runs[n]), strict=True)) for n in runs)
        sections = [setting, report.table(rows), LEGEND]
    record = {"kind": "checkpoint", "errors": errors, "contestants": runs}
    command.publish(args, sections, args.packages, record)
    return command.status(errors)


def memory(args: argparse.Namespace) -> int:
    try:
        with scratch(args) as disk:
            ranks = run_ranks(Job(f"{JOBS}:memory", [disk, args.layers]), args.timeout)
            [alone] = run_ranks(Job(f"{JOBS}:export", [disk]), args.timeout, Rig(ranks=1))
            files = (Path(disk, name, "model.safetensors") for name in ("live", "exported"))
            exports_agree = filecmp.cmp(*files, shallow=False)
    except RunFailed as error:
        return command.status([str(error)])
    together = zip(*(rank["phases"] for rank in ranks), strict=True)
    phases = [*(max(phase, key=lambda one: one[2]) for phase in together), *alone["phases"]]
    rows = [
        {
            "Phase": title,
            "Seconds": f"{seconds:.1f}",
            "Peak memory so far (MB)": f"{peak / 1e6:,.0f}",
        }
        for title, seconds, peak in phases
    ]
    sections = [
        f"{args.layers} layers with {ranks[0]['bytes'] / 1e9:.1f} GB of state in swap files, "
        f"{CPU_RANKS.describe()}.",
        report.table(rows),
        f"Peak memory: {max(peak for *_, peak in phases) / 1e6:,.0f} MB a rank, with libraries.",
    ]
    command.publish(args, sections, args.packages, {"kind": "checkpoint-memory", "phases": phases})
    return command.status(
        [] if exports_agree else ["the engine's export and the checkpoint's differ"]
    )


def main(argv: list[str] | None = None) -> int:
    args = parse(argv)
    return memory(args) if args.memory else race(args)
