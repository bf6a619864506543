"""Start a job on several hosts over ssh, and stop it on all of them when it fails on one.

The job is sent as a line of JSON on ssh's standard input, so no shell parses the script's arguments
and `ps` shows no secret. Each later line is a signal's number. `remote` is the other end.
"""

import json
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path

from zeroimpl.launch.hosts import read_text
from zeroimpl.launch.job import Job, LaunchError, exit_status, logger
from zeroimpl.launch.signals import signals_of

_SHARED_PREFIXES = ("GLOO_", "MLFLOW", "MV2", "NCCL", "OMP_", "PYTHON", "TORCH_", "UCX", "ZEROIMPL")
_NEEDED_TO_START_PYTHON = ("LD_LIBRARY_PATH", "PYTHONHOME", "PYTHONPATH")
_OPTIONS = ("BatchMode=yes", "ConnectTimeout=30", "ServerAliveInterval=30")
_SSH_FAILED = 255
_GRACE_SECONDS = 30  # for the other hosts after one has failed, as torchrun gives its ranks
_KILL_SECONDS = 5
_POLL = 0.05


@dataclass(frozen=True)
class Ssh:
    """How to connect to a host."""

    port: int | None = None
    setup_script: str | None = None

    def address_of(self, host: str) -> str:
        """Resolve a name of the hostfile through ~/.ssh/config, and drop its `user@`."""
        result = subprocess.run([*self._program(), "-G", host], capture_output=True, text=True)
        found = re.search(r"^hostname (\S+)", result.stdout, re.MULTILINE)
        return found[1] if found else host.rpartition("@")[2]

    def start(self, host: str, variables: dict[str, str]) -> subprocess.Popen[bytes]:
        """Start `remote` on a host, with this Python and in this working directory."""
        early = [
            f"{name}={variables[name]}" for name in _NEEDED_TO_START_PYTHON if name in variables
        ]
        steps = [
            ["cd", os.getcwd()],
            *([[".", os.path.abspath(self.setup_script)]] if self.setup_script else []),
            ["exec", "env", *early, sys.executable, "-m", "zeroimpl.launch.remote"],
        ]
        command = [*self._program(), "-T", host, " && ".join(map(shlex.join, steps))]
        logger.debug("%s", shlex.join(command))
        # In a session of its own, so that Ctrl-C does not cut the connection.
        return subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True)

    def _program(self) -> list[str]:
        if not shutil.which("ssh"):
            raise LaunchError(
                "Starting other hosts needs `ssh`. Install it, or run the command on each host "
                "with --no_ssh and --node_rank."
            )
        port = ["-p", str(self.port)] if self.port else []
        return ["ssh", *(word for option in _OPTIONS for word in ("-o", option)), *port]


def shared_variables() -> dict[str, str]:
    """Return the variables for every host: some of this process's, and those of .deepspeed_env."""
    variables = {k: v for k, v in os.environ.items() if k.startswith(_SHARED_PREFIXES)}
    name = os.environ.get("DS_ENV_FILE", ".deepspeed_env")
    files = [path for path in (Path.home() / name, Path(name)) if path.is_file()]
    if "DS_ENV_FILE" in os.environ and not files:
        raise LaunchError(f"DS_ENV_FILE names {name}, which is no file here or in {Path.home()}.")
    for path in files:
        variables |= _read_variables(path)
    return variables


def _read_variables(path: Path) -> dict[str, str]:
    variables = {}
    for number, line in enumerate(map(str.strip, read_text(path).splitlines()), start=1):
        if match := re.fullmatch(r"""(?:export\s+)?([^\s=#\0]+)\s*=\s*(["']?)([^\0]*)\2""", line):
            variables[match[1]] = match[3]
        elif line and not line.startswith("#"):
            raise LaunchError(f"{path}:{number} is not like `NAME=value`.")
    return variables


class SshSupervisor:
    """Owns the ssh connection to each host, and polls them until all have ended.

    The job runs until a stop signal arrives or a host fails. It is then stopping, which sets
    `_deadline`: every host is signalled, and those still running at the deadline are killed.
    """

    def __init__(self, jobs: dict[str, Job], ssh: Ssh) -> None:
        self._jobs, self._ssh = jobs, ssh
        self._job = next(iter(jobs.values()))
        self._running: dict[str, subprocess.Popen[bytes]] = {}
        self._received: list[int] = []
        self._deadline: float | None = None  # set once the job is stopping
        self._status = 0

    def run(self) -> int:
        """Return the status of the first host that fails, or else 0."""
        variables = shared_variables()
        stops, forwarded = signals_of(self._job)
        for number in stops | forwarded:
            signal.signal(number, lambda received, frame: self._received.append(received))
        try:
            logger.info("Starting on %s.", ", ".join(self._jobs))
            for host in self._jobs:
                self._running[host] = self._ssh.start(host, variables)
            for host, job in self._jobs.items():
                self._send(host, {"host": host, "variables": variables, "job": asdict(job)})
            while self._running and time.monotonic() < (self._deadline or float("inf")):
                time.sleep(_POLL)
                while self._received:
                    self._forward(self._received.pop(0), stops)
                self._collect()
        finally:
            self._kill_remaining()
        return self._status

    def _forward(self, number: int, stops: set[int]) -> None:
        """Send a signal to every host. A SIGINT while the job is stopping ends the wait."""
        if number in stops and self._deadline is None:
            self._deadline = time.monotonic() + self._job.shutdown_timeout + _GRACE_SECONDS
        elif number == signal.SIGINT:
            self._deadline = time.monotonic()
        for host in self._running:
            self._send(host, number)

    def _collect(self) -> None:
        """Close the connections that have ended. If a host has failed, stop the others."""
        for host, process in list(self._running.items()):
            if (code := process.poll()) is None:
                continue
            self._close(host)
            self._status = self._status or exit_status(code)
            if code and self._deadline is None:
                hint = f" Check the network, and that `ssh {host} true` needs no password."
                hint *= code == _SSH_FAILED
                logger.error("%s ended with status %d, so the job stops.%s", host, code, hint)
                self._deadline = time.monotonic() + _GRACE_SECONDS
                for other in self._running:
                    self._send(other, signal.SIGTERM)

    def _kill_remaining(self) -> None:
        for host in self._running:
            logger.error("Killing the ranks on %s.", host)
            self._send(host, signal.SIGKILL)
            self._status = self._status or exit_status(-signal.SIGKILL)
        deadline = time.monotonic() + _KILL_SECONDS
        for host, process in list(self._running.items()):
            try:
                process.wait(max(0, deadline - time.monotonic()))
            except subprocess.TimeoutExpired:
                logger.error("%s does not answer. Check the network, and its ranks.", host)
                process.kill()
            self._close(host)

    def _send(self, host: str, message: object) -> None:
        pipe = self._running[host].stdin
        assert pipe is not None
        with suppress(BrokenPipeError):  # `_collect` reports it
            pipe.write(json.dumps(message).encode() + b"\n")
            pipe.flush()

    def _close(self, host: str) -> None:
        with suppress(BrokenPipeError), self._running.pop(host):
            pass  # closes the pipe, and waits for the process
