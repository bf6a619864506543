"""A `Finding` is one entry of the doctor's report. This also has the remedies that checks share."""

import textwrap
from collections.abc import Iterable
from enum import Enum
from typing import NamedTuple

REINSTALL = (
    "Reinstall zeroimpl with this Python, so that its native modules are built here: "
    "`pip install --no-cache-dir --force-reinstall --no-deps .` in a clone."
)
NETWORK = (
    "If ranks cannot connect, set GLOO_SOCKET_IFNAME and NCCL_SOCKET_IFNAME to an interface that "
    "works (`lo` on one host), and open the firewall between hosts. On GPUs, try NCCL_DEBUG=INFO "
    "and NCCL_P2P_DISABLE=1."
)
PATIENCE = "On a slow or busy host, raise --timeout."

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


def show(findings: Iterable[Finding], prints: bool = True) -> int:
    """Print the findings as they come. Return 1 if any is a failure, and else 0."""
    verdicts = []
    for finding in findings:
        if prints:
            print(finding, flush=True)
        verdicts.append(finding.verdict)
    failures, warnings = verdicts.count(Verdict.FAILED), verdicts.count(Verdict.WARNING)
    if prints:
        print(f"\n{failures} failure(s), {warnings} warning(s).", flush=True)
    return int(failures > 0)
