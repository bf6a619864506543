"""`zeroimpl doctor`: what this install and this host can do, and a remedy for what they cannot.

Whatever touches torch or native code runs in a child process, under a time limit. So an import
that fails, crashes or hangs is a finding like any other.

`self_test.py` checks a whole job instead, as one of its ranks.
"""

from collections.abc import Iterator

from zeroimpl.tools.doctor import host
from zeroimpl.tools.doctor.finding import Finding, Verdict, show
from zeroimpl.tools.doctor.isolation import probe, run_self_test

__all__ = ["report"]

TIMEOUT = 120.0


def report(
    *, nvme_path: str | None = None, self_test: bool = True, timeout: float = TIMEOUT
) -> int:
    """Print the findings as they come. Return 1 if any is a failure, and else 0."""
    return show(_examine(nvme_path, self_test, timeout))


def _examine(nvme_path: str | None, self_test: bool, timeout: float) -> Iterator[Finding]:
    yield from host.examine()
    working = set()
    for finding in probe(nvme_path, timeout):
        if finding.verdict is Verdict.OK:
            working.add(finding.subject)
        yield finding
    if self_test and "engine" not in working:
        yield Finding("self-test", Verdict.SKIPPED, "it needs the engine")
    elif self_test:
        yield run_self_test(timeout, on_gpus="GPU 1" in working)  # NCCL needs one for each rank
