"""What has come of a trial, from its ranks' notes and the way that it ended. Pure logic."""

import signal
import statistics
from dataclasses import dataclass, field, replace
from enum import Enum
from typing import Any

from zeroimpl.tools.tune.candidates import Scene, mebibytes
from zeroimpl.tools.tune.changes import Changes
from zeroimpl.tools.tune.notes import LAST, Note, of_kind

FEWEST_STEPS = 3
"""A script that ends early has been timed all the same, if it has got so far past the warm-up."""

_READERS = ("client", "engine", "init")  # The first sees the config before it is filled in.


class Outcome(Enum):
    TIMED = "timed"
    NO_ROOM = "out of memory"
    OVER_LIMIT = "over the limit"
    REFUSED = "refused"
    IGNORED = "without effect"
    DIFFERS = "not comparable"
    FAILED = "failed"
    HUNG = "hung"
    UNSUITED = "cannot be timed"
    SKIPPED = "skipped"


@dataclass(frozen=True)
class Terms:
    warmup: int
    steps: int
    max_memory: int | None = None


@dataclass(frozen=True)
class Ending:
    status: int | None = None
    """The launcher's, if it has ended by itself."""
    silence: float | None = None
    """The seconds without a note, if those have ended the trial."""


@dataclass(frozen=True)
class Result:
    outcome: Outcome
    reason: str = ""
    seconds: float | None = None
    peak: int | None = None
    exhausted: str | None = None
    """What has run out: "device", "host" or "disk"."""
    trial: str = ""
    """The name of its folder."""

    config: dict[str, Any] | None = None
    """As the script gave it, before any change by the rank."""
    values: dict[str, Any] | None = None
    """As the engine took them."""
    work: dict[str, Any] = field(default_factory=dict)
    scene: Scene | None = None

    @property
    def is_too_large(self) -> bool:
        return self.outcome in (Outcome.NO_ROOM, Outcome.OVER_LIMIT)


def judge(notes: dict[int, list[Note]], ending: Ending, terms: Terms, changes: Changes) -> Result:
    configs = sorted(of_kind(notes, "config"), key=lambda note: _READERS.index(note["reader"]))
    engine = next(iter(of_kind(notes, "engine")), {})
    result = _failure(notes, ending, terms) or _ignored(engine, changes) or _timed(notes, terms)
    return replace(
        result,
        peak=peak_of(notes) if result.outcome in (Outcome.TIMED, Outcome.OVER_LIMIT) else None,
        config=configs[0]["config"] if configs else None,
        values=engine.get("values"),
        work=engine.get("work", {}),
        scene=next((Scene(**note["scene"]) for note in of_kind(notes, "scene")), None),
    )


def peak_of(notes: dict[int, list[Note]]) -> int:
    return max((note["peak"] for note in of_kind(notes, "step")), default=0)


def is_over_limit(notes: dict[int, list[Note]], terms: Terms) -> bool:
    return terms.max_memory is not None and peak_of(notes) > terms.max_memory


def _failure(notes: dict[int, list[Note]], ending: Ending, terms: Terms) -> Result | None:
    """Causes come before their effects: the peers of a rank that dies raise errors too."""
    errors = of_kind(notes, "error")
    if error := next((error for error in errors if error["exhausted"]), None):
        reason = "the disk is full" if error["exhausted"] == "disk" else ""
        return Result(Outcome.NO_ROOM, reason, exhausted=error["exhausted"])
    if ending.status == 128 + signal.SIGKILL:
        return Result(Outcome.NO_ROOM, "a rank was ended by SIGKILL", exhausted="host")
    if is_over_limit(notes, terms):
        assert terms.max_memory is not None
        reason = f"{mebibytes(peak_of(notes))} exceed {mebibytes(terms.max_memory)}"
        return Result(Outcome.OVER_LIMIT, reason, exhausted="device")
    if ending.status and (not errors or ending.status != 128 + signal.SIGTERM):
        return Result(Outcome.FAILED, _death(ending.status, started=bool(notes)))
    if error := next((error for error in errors if error["refused"]), None):
        return Result(Outcome.REFUSED, error["text"].removeprefix("ConfigError: "))
    if errors:
        first_hand = (one for one in errors if not one["text"].startswith("RuntimeError: Rank "))
        return Result(Outcome.FAILED, next(first_hand, errors[0])["text"])
    if of_kind(notes, "second engine"):
        return Result(
            Outcome.UNSUITED,
            "it builds a second engine with an optimizer, and only one can be tuned. Engines "
            "without an optimizer, such as a reference model's, do no harm",
        )
    if ending.silence is not None:
        place = f"after step {_steps(notes)}" if of_kind(notes, "engine") else "and no engine"
        return Result(Outcome.HUNG, f"no step for {ending.silence:.0f} s, {place}")
    return _too_short(notes, terms)


def _death(status: int, started: bool) -> str:
    if not started:
        return f"the launcher exited with status {status}"
    if status - 128 in set(signal.Signals):
        return f"a rank was ended by {signal.Signals(status - 128).name}"
    return f"a rank exited with status {status}"


def _too_short(notes: dict[int, list[Note]], terms: Terms) -> Result | None:
    steps, needed = _steps(notes), terms.warmup + min(terms.steps, FEWEST_STEPS)
    if steps >= needed:
        return None
    saves = [note["what"] for note in of_kind(notes, *LAST) if note["kind"] == "saves"]
    end = saves[0] if saves else "ends"
    if not of_kind(notes, "engine"):
        reason = (
            f"it {end} before it has built an engine with an optimizer. A script for DeepSpeed or "
            "Trainer needs --as-deepspeed, and its own flag for the config"
        )
    else:
        remedy = "Have it save later" if saves else "Give it more steps"
        reason = (
            f"it {end} after {steps} step(s), and a trial needs {needed}. {remedy}, or lower "
            "--warmup and --steps"
        )
    return Result(Outcome.UNSUITED, reason)


def _ignored(engine: Note, changes: Changes) -> Result | None:
    for path, value in changes.items():
        if (found := engine["values"][path]) != value:
            return Result(Outcome.IGNORED, f"the script sets {path} to {found} itself")
    return None


def _timed(notes: dict[int, list[Note]], terms: Terms) -> Result:
    count = _steps(notes)
    medians = (statistics.median(seconds[terms.warmup : count]) for seconds in _times(notes))
    return Result(Outcome.TIMED, seconds=max(medians))


def _times(notes: dict[int, list[Note]]) -> list[list[float]]:
    """For each rank that trains."""
    training = (one for one in notes.values() if any(note["kind"] == "engine" for note in one))
    return [[note["seconds"] for note in one if note["kind"] == "step"] for one in training]


def _steps(notes: dict[int, list[Note]]) -> int:
    return min(map(len, _times(notes)), default=0)
