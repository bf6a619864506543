"""The results of `make gpu`: the state that a later run resumes from, and the summary."""

import json
import textwrap
from collections import Counter
from dataclasses import asdict, dataclass, field
from pathlib import Path

from benchmarks.gpu.plan import COMPILING, PROBE, World
from benchmarks.harness.notes import Note
from benchmarks.training.gpu_races import BARS, KERNEL_BAR, KERNEL_TITLE

MAX_FAILURES = 15  # in the summary, which should fit on a screen or two
_WIDTH = 200
_FAILED_BEFORE = "it failed in an earlier run"


@dataclass
class Result:
    """The outcome of one case, with the notes of its tests and measurements."""

    status: str = "not run"  # or "passed", "failed" or "unfinished"
    seconds: float = 0
    card: str = ""
    remark: str = ""
    notes: dict[str, Note] = field(default_factory=dict)

    def describe(self) -> str:
        counts = Counter(note.status for note in self.notes.values())
        tests = [f"{counts[one]} {one}" for one in ("passed", "failed", "skipped") if counts[one]]
        answer = self.notes[PROBE].text.partition("\n")[0] if PROBE in self.notes else ""
        return ", ".join(filter(None, [*tests, answer, self.remark]))

    def has_failed(self) -> bool:
        """A case that was stopped, or has yet to run again, may have failures too."""
        return self.status == "failed" or bool(self.failures()) or self.remark == _FAILED_BEFORE

    def failures(self) -> dict[str, Note]:
        return {name: note for name, note in self.notes.items() if note.status == "failed"}


Results = dict[str, Result]


def save(path: Path, device: str, results: Results) -> None:
    """Replace the file atomically, so that a kill leaves the last complete state."""
    state = {"device": device, "cases": {name: asdict(one) for name, one in results.items()}}
    (partial := path.with_suffix(".partial")).write_text(json.dumps(state))
    partial.replace(path)


def resume(path: Path, device: str) -> Results:
    """Keep the cases that have passed, and of the others the tests that need not run again."""
    try:
        state = json.loads(path.read_text())
        saved_on, results = state["device"], {n: Result(**r) for n, r in state["cases"].items()}
        for result in results.values():
            result.notes = {name: Note(*note) for name, note in result.notes.items()}
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise ValueError(f"{path} is not the state.json of an earlier run ({error})") from None
    if saved_on != device:
        raise ValueError(f"{path} comes from the device {saved_on}, and this run is on {device}")
    for name in (PROBE, COMPILING):  # This may be another machine.
        results.pop(name, None)
    for name, result in results.items():
        if result.status != "passed":
            done = {n: x for n, x in result.notes.items() if x.status in ("passed", "skipped")}
            remark = _FAILED_BEFORE if result.has_failed() else ""
            results[name] = Result(card=result.card, remark=remark, notes=done)
    return results


def nccl_works(results: Results) -> bool:
    note = results.get(PROBE, Result()).notes.get(PROBE)
    return note is not None and note.value == 1


def summary(results: Results, card: str, worlds: tuple[World, World]) -> str:
    """Return the text of summary.txt. `results` has every case of the plan, in its order."""
    width = max(map(len, results))
    lines = [f"Summary for {card}", ""]
    for name, result in results.items():
        seconds = f"{result.seconds:.0f} s" if result.seconds else ""
        elsewhere = f" (on {result.card})" if result.card not in ("", card) else ""
        row = f"{result.status:<10} {name:<{width}} {seconds:>5}  {result.describe()}{elsewhere}"
        lines.append(row[:_WIDTH].rstrip())

    failures = [
        textwrap.shorten(f"{name} {test}: {note.text}", _WIDTH)
        for name, result in results.items()
        for test, note in result.failures().items()
    ]
    if failures:
        lines += ["", f"Failed tests: {len(failures)}", *failures[:MAX_FAILURES]]

    lines += ["", f"Bars for {card}"]
    lines += [f"- {_bar_of_world(results, world)}" for world in worlds]
    ratios = [(KERNEL_TITLE, KERNEL_BAR), *((bar.title, bar.least) for bar in BARS)]
    lines += [f"- {title}: {_ratio(results, title, least, card)}" for title, least in ratios]
    return "\n".join(lines)


def last_line(text: str) -> str:
    return text.strip().rpartition("\n")[2].strip()


def _bar_of_world(results: Results, world: World) -> str:
    cases = [result for name, result in results.items() if name.startswith(f"{world}/")]
    statuses = Counter(result.status for result in cases)
    verdict = "meets" if set(statuses) == {"passed"} else "not shown"
    verdict = "MISSES" if any(result.has_failed() for result in cases) else verdict
    counts = ", ".join(f"{count} {status}" for status, count in statuses.items())
    ranks = "one rank" if world.size == 1 else f"{world.size} NCCL ranks"
    if world.backend == "gloo":
        verdict = (
            f"not shown, since the probe did not get NCCL to share the GPU. Over gloo: {verdict}"
        )
    return f"The demo and the tests on {ranks}: {verdict} (cases: {counts})"


def _ratio(results: Results, title: str, least: float, card: str) -> str:
    """Several cases may have measured a ratio, against different rivals. The lowest counts."""
    taken = [(one.notes[title], one) for one in results.values() if title in one.notes]
    if not taken:
        return f"not measured; the bar is {least:.3f}"
    note, result = min(taken, key=lambda pair: pair[0].value)
    text = note.text + (f", on {result.card}" if result.card != card else "")
    return text + (", but its case failed" if result.has_failed() else "")
