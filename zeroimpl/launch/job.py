"""What all parts of the launcher share: the `Job` of a host, the error type and the logger."""

import logging
import sys
from dataclasses import dataclass

logger = logging.getLogger("zeroimpl.launch")

LOOPBACK_RENDEZVOUS = "zeroimpl-loopback"
"""The `rdzv_backend` of a job that has only one agent. See `rendezvous`."""


class LaunchError(Exception):
    """The command line, the hostfile or this host does not allow the job to start."""


@dataclass(frozen=True)
class Job:
    """What one host is to run. Every field is plain JSON, because `ssh` sends it to that host."""

    interpreter: list[str] | None
    """Python's arguments before the script, or None for a program of another kind."""
    script: str
    arguments: list[str]
    as_deepspeed: bool
    local_rank_argument: bool
    """Whether to pass --local_rank=N to the script, as DeepSpeed's launcher does."""

    ranks: str | None
    """The ranks on this host, as a value of --nproc-per-node. None is one for each GPU."""
    ranks_are_gpus: bool
    """Whether a host that has GPUs must have one for each rank."""
    gpus: list[int] | None
    """The GPUs to use, if they were chosen by number."""
    cores: list[int] | None
    """The cores to divide among the ranks. Empty is all of them, and None leaves ranks unbound."""

    torchrun: dict[str, str | bool]
    """torchrun's flags, by their names with underscores."""
    one_host: bool
    """Whether all ranks of the job are on this host, so that it listens on the loopback only."""
    stop_signals: list[str]
    shutdown_timeout: float
    log_level: str


def exit_status(returncode: int) -> int:
    """Convert a return code as a shell does: death by signal N gives the status 128 + N."""
    return 128 - returncode if returncode < 0 else returncode


def start_logging(level: str, prefix: str = "zeroimpl run") -> None:
    """Print the launcher's own messages to stderr, each after `prefix`."""
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(logging.Formatter(f"{prefix}: %(message)s"))
    logger.handlers, logger.propagate = [handler], False
    logger.setLevel(level.upper())
