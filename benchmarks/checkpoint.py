"""Time saving and loading, beside DeepSpeed and torch.distributed.checkpoint.

Each contestant runs in fresh processes. In every round, fio goes just before its save and a memory
copy just before its asynchronous save, so that a change in the machine's load reaches both sides of
a ratio. With --memory, the model of `benchmarks.nvme` saves, loads and exports instead, for the
peak memory. The exit status is 1 if a run fails, or does not resume to the very same losses.
"""

import argparse
import contextlib
import filecmp
import json
import shutil
import statistics
import sys
import tempfile
from collections.abc import Iterable, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from tabulate import tabulate

from benchmarks import report
from benchmarks.checkpoint_savers import SAVERS
from benchmarks.kernel import positive
from benchmarks.launch import (
    CPU_RANKS,
    Rig,
    RunFailed,
    running,
    stop_ranks_on_signals,
    swap_directory,
    wait_for,
)
from benchmarks.train import progress
from zeroimpl.cli.arguments import duration, existing_directory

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
    parser = argparse.ArgumentParser(prog="python -m benchmarks.checkpoint", description=__doc__)
    add = parser.add_argument
    add("--memory", action="store_true", help="measure peak memory with all state on disk")
    sizes = f"default: {RACE_LAYERS} of 85 MB, or with --memory {MEMORY_LAYERS} of 67 MB"
    add("--layers", type=positive, help=f"the model's size ({sizes})")
    add("--only", nargs="+", choices=SAVERS, metavar="NAME", help="some of %(choices)s")
    add("--rounds", type=positive, help=f"after a warm-up (default: {ROUNDS})")
    add("--directory", type=existing_directory, help="default: build/swap")
    add("--timeout", type=duration, default=600, help="seconds a run may take (default: 600)")
    args = parser.parse_args(argv)

    if args.memory and (args.only or args.rounds):
        parser.error("--memory runs zeroimpl once, so it takes neither --only nor --rounds")
    args.only = ["zeroimpl"] if args.memory else list(dict.fromkeys(args.only or SAVERS))
    args.layers = args.layers or (MEMORY_LAYERS if args.memory else RACE_LAYERS)
    args.rounds, args.directory = args.rounds or ROUNDS, args.directory or swap_directory()
    args.packages = sorted({"torch", *(SAVERS[name].package for name in args.only)})
    if missing := [package for package in args.packages if not find_spec(package)]:
        parser.error(
            f"{' and '.join(missing)} must be installed: run `pip install -e '.[bench]'`, "
            "or choose other contestants with --only"
        )
    if not args.memory and not shutil.which("fio"):
        parser.error("this benchmark needs `fio` on PATH; please install it")
    return args


def run_ranks(arguments: Sequence[object], timeout: float, rig: Rig = CPU_RANKS) -> list[Any]:
    with tempfile.TemporaryDirectory(prefix="zeroimpl-bench-") as name:
        folder, command = Path(name), ["-m", "benchmarks.checkpoint_rank", name, *arguments]
        with contextlib.ExitStack() as stack:
            processes = [
                stack.enter_context(running([*map(str, command)], folder / f"{n}.log", rig, n))
                for n in range(rig.ranks)
            ]
            wait_for(processes, timeout, folder, rig)
        return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(rig.ranks)]


def scratch(args: argparse.Namespace) -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="checkpoints-", dir=Path(args.directory).absolute())


def table(columns: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    alignment = ["left", *["right"] * (len(columns) - 1)]
    return tabulate(rows, columns, "pipe", colalign=alignment, disable_numparse=True)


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


def race(args: argparse.Namespace) -> list[str]:
    """Print the report of those who finished, and return a message for each who did not."""
    rows, errors = [], []
    for name in args.only:
        progress(f"{SAVERS[name].title} ...")
        try:
            with scratch(args) as disk:
                run, *_ = run_ranks(["race", disk, name, args.layers, args.rounds], args.timeout)
        except RunFailed as error:
            errors.append(f"{name} failed: {error}")
        else:
            rows.append(row(SAVERS[name].title, run))
    if rows:
        setting = (
            f"A transformer of width 768 and depth {args.layers}, fully sharded, with "
            f"{run['bytes'] / 1e9:.2f} GB of fp32 weights and Adam moments. "
            f"{CPU_RANKS.describe()}. Rounds: {args.rounds}."
        )
        print(setting, table(COLUMNS, rows), LEGEND, sep="\n\n", end="\n\n")
    return errors


def memory(args: argparse.Namespace) -> list[str]:
    try:
        with scratch(args) as disk:
            ranks = run_ranks(["memory", disk, args.layers], args.timeout)
            [alone] = run_ranks(["export", disk], args.timeout, Rig(ranks=1))
            files = (Path(disk, name, "model.safetensors") for name in ("live", "exported"))
            exports_agree = filecmp.cmp(*files, shallow=False)
    except RunFailed as error:
        return [str(error)]
    together = zip(*(rank["phases"] for rank in ranks), strict=True)
    phases = [*(max(phase, key=lambda one: one[2]) for phase in together), *alone["phases"]]
    rows = [(title, f"{seconds:.1f}", f"{peak / 1e6:,.0f}") for title, seconds, peak in phases]
    print(
        f"{args.layers} layers with {ranks[0]['bytes'] / 1e9:.1f} GB of state in swap files, "
        f"{CPU_RANKS.describe()}.",
        table(("Phase", "Seconds", "Peak memory so far (MB)"), rows),
        f"Peak memory: {max(peak for *_, peak in phases) / 1e6:,.0f} MB a rank, with libraries.",
        sep="\n\n",
        end="\n\n",
    )
    return [] if exports_agree else ["the engine's export and the checkpoint's differ"]


def main(argv: list[str] | None = None) -> int:
    args = parse(argv)
    errors = memory(args) if args.memory else race(args)
    print(report.machine(report.hardware(), report.versions(args.packages)), flush=True)
    for error in errors:
        progress(f"error: {error}")
    return 1 if errors else 0


if __name__ == "__main__":
    stop_ranks_on_signals()
    sys.exit(main())
