"""The errors and warnings about a config, collected so that one run reports all of them."""

import difflib
import reprlib
import warnings
from collections.abc import Iterable
from dataclasses import dataclass, field

from pydantic_core import ErrorDetails


class ConfigError(ValueError):
    """A config that cannot be used. Each of `problems` starts with a key path or a file name."""

    def __init__(self, *problems: str) -> None:
        super().__init__(*problems)
        self.problems = problems

    def __str__(self) -> str:
        if len(self.problems) == 1:
            return self.problems[0]
        return "\n  ".join([f"the config has {len(self.problems)} problems:", *self.problems])


class ConfigWarning(UserWarning):
    """A config that can be used, but has keys that do not do what they may seem to."""


@dataclass
class Findings:
    """Collects the messages about one config. Each message starts with a key path.

    `load.examine` creates it, and the engine adds what only it can check, such as the batch sizes
    and the optimizer's arguments. `report` then raises or warns once.
    """

    problems: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    harmless: list[str] = field(default_factory=list)
    """Keys outside the schema that are off, or that ask for what zeroimpl does anyway."""
    automatic: list[str] = field(default_factory=list)
    """The paths of the keys that are "auto"."""

    def refuse(self, path: str, message: str) -> None:
        self.problems.append(f"{path}: {message}")

    def warn(self, path: str, message: str) -> None:
        self.warnings.append(f"{path}: {message}")

    def accept(self, path: str, message: str) -> None:
        self.harmless.append(f"{path}: {message}")

    def report(self) -> None:
        """Raise one error with all problems, or else issue one warning with all warnings."""
        if self.problems:
            raise ConfigError(*self.problems)
        if self.warnings:
            message = "\n  ".join(["the config can be used, but note:", *self.warnings])
            warnings.warn(message, ConfigWarning, stacklevel=3)


def explain(error: ErrorDetails) -> str:
    """Reword one of pydantic's errors as "must be ..., not <the value>"."""
    if error["type"] == "missing":
        return 'is required; give it a value other than "auto" or null'
    demand = error["msg"].removeprefix("Value error, ").replace("Input should", "must")
    if error["type"].startswith("bool_"):
        demand = "must be true or false"
    if not demand.startswith("must"):
        return demand
    return f"{demand}, not {reprlib.repr(error['input'])}"


def near_miss(word: str, known: Iterable[str]) -> str | None:
    """Return the known name that `word` is probably a misspelling of, if there is one."""
    names = {_letters(name): name for name in known}
    typed = _letters(word)
    close = difflib.get_close_matches(typed, names, n=1, cutoff=0.8)
    # difflib's ratio misses swapped letters in a short name, and a long name that is cut short.
    swapped = [name for name in names if sorted(name) == sorted(typed)]
    cut_short = [name for name in names if len(typed) > 10 and name.startswith(typed[:-2])]
    return next((names[name] for name in swapped + cut_short + close), None)


def _letters(name: str) -> str:
    return "".join(filter(str.isalnum, name.lower()))
