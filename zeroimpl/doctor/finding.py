"""One line of the doctor's report."""

import textwrap
from enum import Enum
from typing import NamedTuple

REINSTALL = (
    "Reinstall zeroimpl with this Python, so that its native modules are built here: "
    "`pip install --no-cache-dir --force-reinstall --no-deps .` in a clone."
)

_MARGIN = 23


class Verdict(str, Enum):
    OK = "ok"
    WARNING = "warning"  # Training works, but is slower or may fail under load.
    FAILED = "FAILED"
    SKIPPED = "skipped"


class Finding(NamedTuple):
    subject: str
    verdict: Verdict
    detail: str
    remedy: str = ""

    def __str__(self) -> str:
        lines = self.detail.splitlines()
        if self.remedy:
            lines += textwrap.wrap(f"Remedy: {self.remedy}", 100 - _MARGIN, break_on_hyphens=False)
        heading = f"{self.verdict.value:9}{self.subject}".ljust(_MARGIN)
        return heading + f"\n{' ' * _MARGIN}".join(lines)


def ok(subject: str, detail: str) -> Finding:
    return Finding(subject, Verdict.OK, detail)


def warning(subject: str, detail: str, remedy: str) -> Finding:
    return Finding(subject, Verdict.WARNING, detail, remedy)


def failure(subject: str, detail: str, remedy: str) -> Finding:
    return Finding(subject, Verdict.FAILED, detail, remedy)
