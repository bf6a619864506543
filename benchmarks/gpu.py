"""Measure the CUDA kernels, and race zeroimpl against DeepSpeed, FSDP2 and plain PyTorch on GPUs.

Each result is printed as it comes, and the report last. What does not fit in --seconds is named
and left out. The exit status is 1 if a run fails, if losses disagree, or if a ratio that was asked
for could not be measured. A ratio that is below its bar is only reported.
"""

import argparse
import re
import subprocess
import sys
import tempfile
from contextlib import ExitStack, suppress
from importlib.util import find_spec
from pathlib import Path
from time import monotonic

import torch

from benchmarks import report
from benchmarks.contestants import EVERYONE
from benchmarks.gpu_notes import Note, record
from benchmarks.gpu_races import (
    BARS,
    KERNEL_BAR,
    KERNEL_TITLE,
    ORDER,
    Entry,
    Race,
    entries_for,
    races,
)
from benchmarks.launch import (
    Rig,
    RunFailed,
    RunTimedOut,
    environment,
    launch,
    running,
    stop_ranks_on_signals,
)
from benchmarks.results import Run, Summary
from benchmarks.train import check_losses, packages
from benchmarks.workloads import WORKLOADS

KERNEL = "kernel"
KERNEL_SECONDS = 60
KERNEL_SHARE = re.compile(r"zeroimpl AdamW, bf16 .* (\d+\.\d+)$", re.MULTILINE)
LEAST_SECONDS = 15  # no run starts with less
BUILD = "import deepspeed.ops.op_builder as builders; builders.{}().load()"


class Meet:
    """Runs things one after another until a deadline, and keeps what came of them."""

    def __init__(self, device: str, races: dict[str, Race], seconds: float, logs: Path) -> None:
        self.races = races
        self.runs: dict[Entry, Run] = {}
        self.kernel_share: float | None = None
        self.errors: list[str] = []
        self.left_out: list[str] = []
        self._alone, self._logs = Rig(device, ranks=1), logs
        self._start, self._seconds = monotonic(), seconds

    def hold(self, entries: list[Entry], kernel: bool) -> None:
        """DeepSpeed's operators are compiled while the first runs keep only the GPU busy."""
        with ExitStack() as stack:
            builds = [
                stack.enter_context(
                    running(["-c", BUILD.format(name)], self._logs / name, self._alone)
                )
                for name in operators_of(entries)
            ]
            if kernel:
                self._measure_kernel()
                self._note_ratios(entries, kernel)
            for entry in entries:
                if entry.race == "3b":  # its Adam needs every core
                    for build in builds:
                        with suppress(subprocess.TimeoutExpired):
                            build.wait(min(self.races[entry.race].seconds, self._left()))
                self._run(entry)
                self._note_ratios(entries, kernel)

    def _note_ratios(self, entries: list[Entry], kernel: bool) -> None:
        for title, note in verdicts(self, entries, kernel).items():
            if note is not None:
                record(title, note)

    def _left(self) -> float:
        return max(self._start + self._seconds - monotonic(), 0)

    def _say(self, text: str) -> None:
        print(f"[{monotonic() - self._start:3.0f} s] {text}", flush=True)

    def _fail(self, what: object, why: object) -> None:
        self._say(f"{what} failed: {why}")
        record(str(what), Note("failed", str(why)))
        self.errors.append(f"{what} failed: {str(why).splitlines()[-1].strip()}")

    def _leave_out(self, what: object) -> None:
        self._say(f"{what}: out of time")
        self.left_out.append(str(what))

    def _measure_kernel(self) -> None:
        if self._left() < LEAST_SECONDS:
            return self._leave_out(KERNEL)
        rehearsal = ["--device", "cpu", "--size", "65536"] * (self._alone.device != "cuda")
        log, command = self._logs / KERNEL, ["-m", "benchmarks.kernel_gpu", *rehearsal]
        with running(command, log, self._alone) as process, suppress(subprocess.TimeoutExpired):
            process.wait(min(KERNEL_SECONDS, self._left()))
        output = log.read_text(errors="replace").strip()
        if process.returncode or not (share := KERNEL_SHARE.search(output)):
            return self._fail(KERNEL, f"exit status {process.returncode}\n{output}".strip())
        self.kernel_share = float(share[1])
        self._say(output)

    def _run(self, entry: Entry) -> None:
        race, left = self.races[entry.race], self._left()
        if left < LEAST_SECONDS:
            return self._leave_out(entry)
        timeout = min(race.seconds, left)
        try:
            run = launch(
                entry.contestant, race.workload, race.steps, race.warmup, timeout, race.rig
            )
        except RunFailed as error:
            if isinstance(error, RunTimedOut) and timeout < race.seconds:
                return self._leave_out(entry)
            return self._fail(entry, error)
        self.runs[entry] = run
        losses = " ".join(f"{loss:.3f}" for loss in run.losses)
        text = f"{Summary.of([run]).median_seconds * 1e3:,.1f} ms a step; losses {losses}"
        self._say(f"{entry}: {text}")
        record(str(entry), Note("measured", text))


def verdicts(meet: Meet, entries: list[Entry], kernel: bool) -> dict[str, Note | None]:
    """By title, each comparison that was asked for, or None if it has not been measured."""

    def verdict(ratio: float, least: float, against: str = "") -> Note:
        text = f"{ratio:.3f}, {'meets' if ratio >= least else 'MISSES'} {least:.3f}{against}"
        return Note("measured", text, ratio)

    seconds = {entry: Summary.of([run]).median_seconds for entry, run in meet.runs.items()}
    found: dict[str, Note | None] = {}
    if kernel:
        share = meet.kernel_share
        found[KERNEL_TITLE] = None if share is None else verdict(share, KERNEL_BAR)
    for bar in BARS:
        rivals = [Entry(bar.entry.race, rival) for rival in bar.rivals]
        if bar.entry in entries and any(rival in entries for rival in rivals):
            found[bar.title] = None
            best = min(filter(seconds.get, rivals), key=seconds.get, default=None)
            if best and bar.entry in seconds:
                against = f", against {best.contestant}"
                found[bar.title] = verdict(seconds[best] / seconds[bar.entry], bar.least, against)
    return found


def publish(meet: Meet, entries: list[Entry], kernel: bool, card: str) -> list[str]:
    """Print the report, and return the errors."""
    errors = list(meet.errors)
    for name, race in meet.races.items():
        if results := {e.contestant: [run] for e, run in meet.runs.items() if e.race == name}:
            summaries = {contestant: Summary.of(runs) for contestant, runs in results.items()}
            field = [entry.contestant for entry in ORDER if entry.race == name]
            print(
                f"\n{name}: {WORKLOADS[race.workload].describe()}, {race.rig.describe()}, "
                f"{race.warmup} warm-up and {race.steps} timed steps.\n"
            )
            print(report.table(summaries, [field]))
            errors += [f"{name}: {error}" for error in check_losses(results, race.workload)]
    versions = report.versions(packages([entry.contestant for entry in entries]))
    print(f"\n- GPU: {card}", report.machine(report.hardware(), versions), sep="\n")
    for title, note in verdicts(meet, entries, kernel).items():
        if note is None:
            errors.append(f"not measured: {title}")
        else:
            print(f"- {title}: {note.text}")
    if meet.left_out:
        print(
            f'\nOut of time. For the rest: make gpu-bench ARGS="--only {" ".join(meet.left_out)}"'
        )
    return errors


def compile_operators(device: str, entries: list[Entry]) -> int:
    """Build what DeepSpeed would build at first use. It keeps the results for later runs."""
    variables = environment(Rig(device, ranks=1), 0)
    builds = [
        subprocess.Popen([sys.executable, "-c", BUILD.format(name)], env=variables)
        for name in operators_of(entries)
    ]
    return max((abs(build.wait()) for build in builds), default=0)


def operators_of(entries: list[Entry]) -> set[str]:
    return set(filter(None, (EVERYONE[entry.contestant].operator for entry in entries)))


def find_gpus(parser: argparse.ArgumentParser, device: str) -> tuple[int, str]:
    if device != "cuda":
        return 1, "simulated, so no time or ratio here says anything about a card"
    if not torch.cuda.is_available():
        parser.error("torch finds no GPU; `--device simulated` rehearses the benchmark without one")
    count = torch.cuda.device_count()
    nccl = ".".join(map(str, torch.cuda.nccl.version()))
    return (
        count,
        f"{count} x {torch.cuda.get_device_name(0)}, CUDA {torch.version.cuda}, NCCL {nccl}",
    )


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    add = parser.add_argument
    add("--device", choices=["cuda", "simulated"], default="cuda", help="default: %(default)s")
    add("--seconds", type=float, default=450, help="the time for all (default: %(default)s)")
    add("--only", nargs="+", metavar="NAME", help=f"{KERNEL}, a race, or race/contestant")
    add("--compile", action="store_true", help="only build the operators that DeepSpeed needs")
    args = parser.parse_args(argv)

    gpus, card = find_gpus(parser, args.device)
    held = races(args.device, gpus)
    entries = entries_for(args.device, held)
    known = [KERNEL, *held, *map(str, entries)]
    only = set(args.only or known)
    if unknown := sorted(only - set(known)):
        parser.error(f"--only takes {', '.join(known)}, and not {', '.join(unknown)}")
    entries = [entry for entry in entries if only & {entry.race, str(entry)}]
    if missing := [p for p in packages([e.contestant for e in entries]) if not find_spec(p)]:
        parser.error(f"install {' and '.join(missing)}, or choose other contestants with --only")

    if args.compile:
        return compile_operators(args.device, entries)
    print(f"GPU: {card}", flush=True)
    with tempfile.TemporaryDirectory(prefix="zeroimpl-bench-") as logs:
        meet = Meet(args.device, held, args.seconds, Path(logs))
        meet.hold(entries, KERNEL in only)
    errors = publish(meet, entries, KERNEL in only, card)
    for error in errors:
        print(f"error: {error}")
    return 1 if errors else 0


if __name__ == "__main__":
    stop_ranks_on_signals()
    sys.exit(main())
