"""Run the probes and the two-rank check in child processes, which may crash or hang."""

import json
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from zeroimpl.tools.doctor.finding import NETWORK, PATIENCE, Finding, Verdict, failure, ok
from zeroimpl.tools.doctor.probes import PROBES

PASSED = "self-test passed: "

_JOB_VARIABLES = (
    *("RANK", "GROUP_RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_", "TORCHELASTIC_", "PET_"),
    *("SLURM_", "OMPI_", "MV2_COMM_", "PMI", "GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"),
)
"""Prefixes that children do not inherit, so that they form a job of one host on the loopback."""
_LINES_SHOWN = 12


class ChildOutcome(NamedTuple):
    code: int | None
    """The exit status, or None if time ran out."""
    output: str

    def ending(self, timeout: float) -> str:
        """Say how the child ended, followed by the last lines of its output."""
        if self.code is None:
            how = f"it did not finish in {timeout:g} s"
        elif self.code < 0:
            how = f"it crashed: {signal.strsignal(-self.code)}"
        else:
            how = f"it exited with status {self.code}"
        return "\n".join([how, *self.output.strip().splitlines()[-_LINES_SHOWN:]])


def probe(nvme_path: str | None, timeout: float) -> Iterator[Finding]:
    """Run all probes, and yield their findings.

    They share one child process, so that torch is imported once. If it crashes or hangs, the probe
    that was running has failed, and a new child runs the rest.
    """
    left = [name for name in PROBES if nvme_path or name != "disk"]
    while left:
        with tempfile.NamedTemporaryFile() as file:
            child = ["zeroimpl.tools.doctor.prober", file.name, nvme_path or "", *left]
            outcome = _run(child, timeout)
            *lines, _ = Path(file.name).read_text().split("\n")  # The last may be incomplete.
        for line in map(json.loads, lines):
            if isinstance(line, str):  # The name of a probe that has ended.
                left.remove(line)
                continue
            yield (finding := Finding(line[0], Verdict(line[1]), *line[2:]))
            if finding[:2] == ("torch", Verdict.FAILED):
                yield _needs_torch(left[1:])
                return
        if left:
            name = left.pop(0)
            remedy = f"{PROBES[name].remedy} {PATIENCE * (outcome.code is None)}"
            yield failure(name, outcome.ending(timeout), remedy)
            if name == "torch":
                yield _needs_torch(left)
                return


def run_self_test(timeout: float, on_gpus: bool) -> Finding:
    """Launch two ranks on this host, which train at stage 3 and compare with plain PyTorch."""
    launcher = ["zeroimpl", "run", "--quiet", "--standalone", "--nproc-per-node", "2"]
    hidden = {} if on_gpus else {"CUDA_VISIBLE_DEVICES": ""}
    rank = ["--module", "zeroimpl.tools.doctor.self_test", str(timeout)]
    outcome = _run([*launcher, *rank], timeout, **hidden)
    if outcome.code == 0 and PASSED in outcome.output:
        return ok("self-test", outcome.output.partition(PASSED)[2].splitlines()[0])
    remedy = f"{NETWORK} {PATIENCE * (outcome.code is None)}"
    return failure("self-test", outcome.ending(timeout), remedy)


def _needs_torch(names: list[str]) -> Finding:
    return Finding("the rest", Verdict.SKIPPED, f"{', '.join(names)}: they need torch")


def _run(module: list[str], timeout: float, **variables: str) -> ChildOutcome:
    """Run `python -m` with these arguments, and kill it at the timeout.

    Its output goes to a file, because a pipe stays open for as long as any descendant lives.
    """
    environment = {k: v for k, v in os.environ.items() if not k.startswith(_JOB_VARIABLES)}
    with tempfile.TemporaryFile("w+", errors="replace") as output:
        process = subprocess.Popen(
            [sys.executable, "-m", *module],
            env=environment | variables,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
        )
        try:
            code = process.wait(timeout)
        except subprocess.TimeoutExpired:
            code = None
        finally:
            process.kill()  # The launcher's ranks die with it.
            with suppress(subprocess.TimeoutExpired):  # One that is stuck in a driver never ends.
                process.wait(5)
        output.seek(0)
        return ChildOutcome(code, output.read())
