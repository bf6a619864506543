"""Run the demo, the tests and the benchmarks on this machine's GPUs, until a deadline.

Each result is printed as it comes, and a summary last. The exit status is 1 if a case has failed or
was left unfinished. A case that there was no time to start, or a ratio below its bar, is only
reported.
"""

import argparse
import math
import os
import re
import resource
import shlex
import signal
import subprocess
import tempfile
import textwrap
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import psutil

from benchmarks.gpu.plan import PROBE, Case, Wave, waves, worlds
from benchmarks.gpu.results import Result, Results, last_line, nccl_works, resume, save, summary
from benchmarks.harness import command, notes, report
from benchmarks.harness.launch import ROOT
from benchmarks.harness.notes import Note
from benchmarks.training.gpu_races import find_gpus

_LINES_SHOWN = 25  # of a failure; the log has them all
_SLOWER_WITHOUT_A_CARD = 10  # A wave's seconds are those of a card with 16 cores beside it.
_VARIABLES = {
    "PYTHONUNBUFFERED": "1",
    "PYTHONFAULTHANDLER": "1",  # so that SIGABRT prints each thread's stack
    "NCCL_DEBUG": "WARN",
    "RES_OPTIONS": "timeout:1 attempts:1",  # torch looks up names, and no server may answer
}


class RunningCase:
    """The processes of one case, with its output and its notes in files."""

    def __init__(self, case: Case, earlier: Result, files: Path, variables: dict[str, str]) -> None:
        self.case, self.earlier, self._start = case, earlier, time.monotonic()
        self._output, self._notes = files.with_suffix(".log"), files.with_suffix(".notes")
        self._temporary = files
        files.mkdir()
        notes.append(self._notes, earlier.notes)
        self._seen = dict(earlier.notes)
        with self._output.open("wb") as output:
            self.process = subprocess.Popen(
                ["env", *shlex.split(case.command)],  # A missing program then fails like any other.
                cwd=ROOT,
                env=variables | {notes.VARIABLE: str(self._notes), "TMPDIR": str(files)},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )

    def new_notes(self) -> dict[str, Note]:
        written = notes.read(self._notes)
        new = {name: note for name, note in written.items() if self._seen.get(name) != note}
        self._seen = written
        return new

    def output(self) -> str:
        return self._output.read_text(errors="replace")

    def logs_of_ranks(self) -> str:
        """Benchmarks and tests keep their ranks' output in temporary files, stacks included."""
        logs = sorted(self._temporary.rglob("*.log"))
        return "".join(f"--- {log}\n{log.read_text(errors='replace')}" for log in logs)

    def result(self, card: str) -> Result:
        """What has come of the case so far, by the notes that `new_notes` has seen."""
        seconds = self.earlier.seconds + time.monotonic() - self._start
        short = {  # The log has the tracebacks, and the state stays small.
            name: note._replace(text=last_line(note.text)) if note.status == "failed" else note
            for name, note in self._seen.items()
        }
        result = Result("failed", round(seconds, 1), card, notes=short)
        if (code := self.process.poll()) is None:
            result.status, result.remark = "unfinished", "stopped when its time was up"
        elif result.failures() and code in (0, 1):
            pass  # The failed tests explain the exit status.
        elif code:
            result.remark = f"exit status {code}: {last_line(self.output())}"
        elif not re.search(self.case.expect, self.output()):
            result.remark = f"it did not print {self.case.expect!r}"
        else:
            result.status = "passed"
        return result

    def processes(self) -> list[psutil.Process]:
        """Find the case's processes by the variable that names its notes, which all inherit.

        A walk of the process tree would miss ranks that have been orphaned.
        """
        found = []
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                if process.environ().get(notes.VARIABLE) == str(self._notes):
                    found.append(process)
        return found


def stop(cases: list[RunningCase]) -> None:
    """End all that is left of the cases. Each process first prints its stacks, if it can."""
    for number, seconds in [(signal.SIGABRT, 1), (signal.SIGKILL, 5)]:
        left = [process for case in cases for process in case.processes()]
        for process in left:
            with suppress(psutil.Error):
                process.send_signal(number)
        deadline = time.monotonic() + seconds
        while any(map(_is_alive, left)) and time.monotonic() < deadline:
            time.sleep(0.05)


def _is_alive(process: psutil.Process) -> bool:
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False


class Suite:
    """Runs waves of cases until a deadline, and keeps the results folder up to date.

    `main` calls `run` for each wave. A case starts as "not run", and ends as "passed" or "failed",
    or as "unfinished" if its wave's time is up. Only an unfinished case runs again in a later wave.
    state.json is rewritten after each result, so a run that is killed can still be resumed.
    """

    def __init__(
        self, args: argparse.Namespace, card: str, results: Results, scratch: Path
    ) -> None:
        self.results = results
        self._args, self._card, self._scratch = args, card, scratch
        self._start, self._started = time.monotonic(), 0
        self._variables = _VARIABLES | os.environ | {"TORCH_EXTENSIONS_DIR": str(scratch / "built")}
        self._slowdown = 1
        if args.device != "cuda":
            self._variables["CUDA_VISIBLE_DEVICES"] = ""
            self._slowdown = _SLOWER_WITHOUT_A_CARD

    def run(self, wave: Wave) -> None:
        left = self._args.deadline - time.time()
        waiting = [case for case in wave.cases if self._is_due(case)]
        if left < wave.least_seconds:
            return
        end = time.monotonic() + min(left, wave.seconds * self._slowdown)
        at_once = min(wave.at_once, report.cores())
        running: list[RunningCase] = []
        try:
            while (waiting or running) and time.monotonic() < end:
                while waiting and len(running) < at_once:
                    running.append(self._begin(waiting.pop(0)))
                time.sleep(0.1)
                for one in list(running):
                    if one.process.poll() is None:
                        self._show_notes(one)
                    else:
                        self._finish([one])
                        running.remove(one)
        finally:
            self._finish(running)
        for lock in self._scratch.glob("built/**/lock"):
            lock.unlink()  # torch would wait for ever for a build that has been stopped

    def say(self, text: str) -> None:
        print(text, flush=True)
        self._log(text)

    def _is_due(self, case: Case) -> bool:
        only = self._args.only
        chosen = not only or case.name == PROBE or any(word in case.name for word in only)
        return chosen and self.results.get(case.name, Result()).status not in ("passed", "failed")

    def _begin(self, case: Case) -> RunningCase:
        self._started += 1
        earlier = self.results.get(case.name, Result())
        return RunningCase(case, earlier, self._scratch / str(self._started), self._variables)

    def _show_notes(self, one: RunningCase) -> None:
        new = one.new_notes()
        for name, note in new.items():
            if note.status == "measured":
                self._announce(f"{name}: {note.text}")
            elif note.status == "failed":
                self._announce(f"failed: {one.case.name} {name}\n{_tail(note.text)}")
                self._log(f"In full:\n{note.text}")
        if new:
            self._store(one)

    def _finish(self, cases: list[RunningCase]) -> None:
        for one in cases:  # before the stop, which makes tests fail
            self._show_notes(one)
            self._store(one)
        stop(cases)
        for one in cases:
            name, result = one.case.name, self.results[one.case.name]
            ranks = one.logs_of_ranks() if result.status == "unfinished" else ""
            self._log(f"\n===== {name}: {one.case.command}\n{one.output()}{ranks}=====")
            line = f"{result.status}: {name} ({result.seconds:.0f} s) {result.describe()}".strip()
            unexplained = result.status == "failed" and result.remark
            self._announce(f"{line}\n{_tail(one.output())}" if unexplained else line)

    def _store(self, one: RunningCase) -> None:
        self.results[one.case.name] = one.result(self._card)
        save(self._args.results / "state.json", self._args.device, self.results)

    def _announce(self, text: str) -> None:
        self.say(f"[{time.monotonic() - self._start:3.0f} s] {text}")

    def _log(self, text: str) -> None:
        with (self._args.results / "output.log").open("a") as log:
            print(text, file=log)


def _tail(text: str) -> str:
    return textwrap.indent("\n".join(text.strip().splitlines()[-_LINES_SHOWN:]), "    ")


def _parser() -> argparse.ArgumentParser:
    parser = command.parser("gpu", __doc__)
    add = parser.add_argument
    add("--device", choices=["cuda", "simulated"], default="cuda", help="default: %(default)s")
    add("--deadline", type=float, default=math.inf, help="Unix time at which all cases stop")
    add("--results", type=Path, default=Path("gpu-results"), help="default: %(default)s")
    add("--resume", type=Path, metavar="FILE", help="the state.json of an earlier run")
    add("--only", nargs="+", metavar="WORD", help="the cases whose names hold one of these")
    return parser


def main(argv: list[str] | None = None, plan: Callable = waves) -> int:
    args = (parser := _parser()).parse_args(argv)
    try:
        gpus, card = find_gpus(args.device)
    except ValueError as error:
        parser.error(str(error))
    # `stop` aborts processes of many gigabytes, which must not dump core.
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))

    def names(works: bool) -> list[str]:
        cases = (case for wave in plan(args.device, gpus, lambda: works) for case in wave.cases)
        return list(dict.fromkeys(case.name for case in cases))

    known = list(dict.fromkeys(names(True) + names(False)))
    if unknown := [word for word in args.only or [] if not any(word in name for name in known)]:
        parser.error(f"no case has {unknown[0]!r} in its name. There are {', '.join(known)}")
    try:
        results = resume(args.resume, args.device) if args.resume else {}
        args.results.mkdir(parents=True, exist_ok=True)
        save(args.results / "state.json", args.device, results)
    except (ValueError, OSError) as error:
        parser.error(str(error))

    with tempfile.TemporaryDirectory(prefix="zeroimpl-gpu-") as scratch:
        suite = Suite(args, card, results, Path(scratch))
        machine = report.machine(report.hardware(), report.versions(["torch", "transformers"]))
        suite.say(f"- GPU: {card}\n{machine}\n- Time left: {args.deadline - time.time():.0f} s")
        try:
            for wave in plan(args.device, gpus, lambda: nccl_works(results)):
                suite.run(wave)
        finally:  # also after a signal
            works = nccl_works(results)
            planned = {name: results.get(name, Result()) for name in names(works)}
            statuses = {result.status for result in planned.values()}
            failed = any(result.has_failed() for result in planned.values())
            if statuses != {"passed"}:
                suite.say(f"\nFor the rest: make gpu RESUME={args.results / 'state.json'}")
            text = summary(planned, card, worlds(args.device, gpus, works))
            (args.results / "summary.txt").write_text(text + "\n")
            suite.say(f"\n{text}")
    return int(failed or "unfinished" in statuses or "passed" not in statuses)
