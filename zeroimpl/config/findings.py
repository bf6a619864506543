"""What is wrong with a config, gathered so that one run reports all of it."""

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
        return _listing(f"the config has {len(self.problems)} problems:", self.problems)


class ConfigWarning(UserWarning):
    """A config that can be used, but has keys that do not do what they may seem to."""


@dataclass
class Findings:
    """What has been found so far. Each line starts with a key path."""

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

    def let_pass(self, path: str, message: str) -> None:
        self.harmless.append(f"{path}: {message}")

    def report(self) -> None:
        """Raise one error for all problems, or else give one warning for all the rest."""
        if self.problems:
            raise ConfigError(*self.problems)
        if self.warnings:
            message = _listing("the config can be used, but note:", self.warnings)
            warnings.warn(message, ConfigWarning, stacklevel=3)


def explain(error: ErrorDetails) -> str:
    """Word one of pydantic's errors as the demand that the value failed."""
    if error["type"] == "missing":
        return 'is required; give it a value other than "auto" or null'
    demand = error["msg"].removeprefix("Value error, ").replace("Input should", "must")
    if error["type"].startswith("bool_"):
        demand = "must be true or false"
    if not demand.startswith("must"):
        return demand
    return f"{demand}, not {reprlib.repr(error['input'])}"


def near_miss(word: str, known: Iterable[str]) -> str | None:
    """The known name that `word` is probably a misspelling of."""
    names = {_letters(name): name for name in known}
    typed = _letters(word)
    close = difflib.get_close_matches(typed, names, n=1, cutoff=0.8)
    # Similarity is blind to swapped letters in a short name and to a long name cut short.
    swapped = [name for name in names if sorted(name) == sorted(typed)]
    cut_short = [name for name in names if len(typed) > 10 and name.startswith(typed[:-2])]
    return next((names[name] for name in swapped + cut_short + close), None)


def _letters(name: str) -> str:
    return "".join(filter(str.isalnum, name.lower()))


def _listing(title: str, lines: Iterable[str]) -> str:
    return "\n  ".join([title, *lines])
