"""What has come of a trial, from its ranks' records and the way that it ended. Pure logic."""

import signal
import statistics
from dataclasses import dataclass, field, replace
from enum import Enum
from typing import Any

from zeroimpl.tools.tune.candidates import JobProfile, mebibytes
from zeroimpl.tools.tune.changes import Changes
from zeroimpl.tools.tune.messages import LAST, TrialRecord, of_kind

FEWEST_STEPS = 3
"""A script that ends early has been timed all the same, if it has got so far past the warm-up."""

_READERS = ("client", "engine", "init")  # The first sees the config before it is filled in.


class Outcome(Enum):
    TIMED = "timed"
    OUT_OF_MEMORY = "out of memory"
    OVER_LIMIT = "over the limit"
    REFUSED = "refused"
    IGNORED = "without effect"
    DIFFERS = "not comparable"
    FAILED = "failed"
    HUNG = "hung"
    UNSUITED = "cannot be timed"
    SKIPPED = "skipped"


@dataclass(frozen=True)
class TrialSettings:
    warmup: int
    steps: int
    max_memory: int | None = None


@dataclass(frozen=True)
class Ending:
    status: int | None = None
    """The launcher's, if it has ended by itself."""
    silence: float | None = None
    """The seconds without a record, if those have ended the trial."""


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
    profile: JobProfile | None = None

    @property
    def is_too_large(self) -> bool:
        return self.outcome in (Outcome.OUT_OF_MEMORY, Outcome.OVER_LIMIT)


def judge(
    records: dict[int, list[TrialRecord]], ending: Ending, settings: TrialSettings, changes: Changes
) -> Result:
    """Decide whether a trial has failed, was without effect, or has been timed."""
    configs = sorted(
        of_kind(records, "config"), key=lambda record: _READERS.index(record["reader"])
    )
    engine = next(iter(of_kind(records, "engine")), {})
    result = (
        _failure(records, ending, settings)
        or _ignored(engine, changes)
        or _timed(records, settings)
    )
    return replace(
        result,
        peak=peak_of(records) if result.outcome in (Outcome.TIMED, Outcome.OVER_LIMIT) else None,
        config=configs[0]["config"] if configs else None,
        values=engine.get("values"),
        work=engine.get("work", {}),
        profile=next(
            (JobProfile(**record["profile"]) for record in of_kind(records, "profile")), None
        ),
    )


def peak_of(records: dict[int, list[TrialRecord]]) -> int:
    return max((record["peak"] for record in of_kind(records, "step")), default=0)


def is_over_limit(records: dict[int, list[TrialRecord]], settings: TrialSettings) -> bool:
    return settings.max_memory is not None and peak_of(records) > settings.max_memory


def _failure(
    records: dict[int, list[TrialRecord]], ending: Ending, settings: TrialSettings
) -> Result | None:
    """Return the root cause of a failure. The peers of a rank that dies raise errors too."""
    errors = of_kind(records, "error")
    if error := next((error for error in errors if error["exhausted"]), None):
        reason = "the disk is full" if error["exhausted"] == "disk" else ""
        return Result(Outcome.OUT_OF_MEMORY, reason, exhausted=error["exhausted"])
    if ending.status == 128 + signal.SIGKILL:
        return Result(Outcome.OUT_OF_MEMORY, "a rank was ended by SIGKILL", exhausted="host")
    if is_over_limit(records, settings):
        assert settings.max_memory is not None
        reason = f"{mebibytes(peak_of(records))} exceed {mebibytes(settings.max_memory)}"
        return Result(Outcome.OVER_LIMIT, reason, exhausted="device")
    if ending.status and (not errors or ending.status != 128 + signal.SIGTERM):
        return Result(Outcome.FAILED, _death(ending.status, started=bool(records)))
    if error := next((error for error in errors if error["refused"]), None):
        return Result(Outcome.REFUSED, error["text"].removeprefix("ConfigError: "))
    if errors:
        first_hand = (one for one in errors if not one["text"].startswith("RuntimeError: Rank "))
        return Result(Outcome.FAILED, next(first_hand, errors[0])["text"])
    if of_kind(records, "second engine"):
        return Result(
            Outcome.UNSUITED,
            "it builds a second engine with an optimizer, and only one can be tuned. Engines "
            "without an optimizer, such as a reference model's, do no harm",
        )
    if ending.silence is not None:
        place = f"after step {_steps(records)}" if of_kind(records, "engine") else "and no engine"
        return Result(Outcome.HUNG, f"no step for {ending.silence:.0f} s, {place}")
    return _too_short(records, settings)


def _death(status: int, started: bool) -> str:
    if not started:
        return f"the launcher exited with status {status}"
    if status - 128 in set(signal.Signals):
        return f"a rank was ended by {signal.Signals(status - 128).name}"
    return f"a rank exited with status {status}"


def _too_short(records: dict[int, list[TrialRecord]], settings: TrialSettings) -> Result | None:
    steps, needed = _steps(records), settings.warmup + min(settings.steps, FEWEST_STEPS)
    if steps >= needed:
        return None
    saves = [record["what"] for record in of_kind(records, *LAST) if record["kind"] == "saves"]
    end = saves[0] if saves else "ends"
    if not of_kind(records, "engine"):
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


def _ignored(engine: TrialRecord, changes: Changes) -> Result | None:
    for path, value in changes.items():
        if (found := engine["values"][path]) != value:
            return Result(Outcome.IGNORED, f"the script sets {path} to {found} itself")
    return None


def _timed(records: dict[int, list[TrialRecord]], settings: TrialSettings) -> Result:
    count = _steps(records)
    medians = (statistics.median(seconds[settings.warmup : count]) for seconds in _times(records))
    return Result(Outcome.TIMED, seconds=max(medians))


def _times(records: dict[int, list[TrialRecord]]) -> list[list[float]]:
    """Return the seconds of each step, for each rank that trains."""
    training = (
        one for one in records.values() if any(record["kind"] == "engine" for record in one)
    )
    return [[record["seconds"] for record in one if record["kind"] == "step"] for one in training]


def _steps(records: dict[int, list[TrialRecord]]) -> int:
    return min(map(len, _times(records)), default=0)
