"""Running one host's ranks under torchrun's agent."""

import argparse
import json
import logging
import os
import sys
from typing import Any

from zeroimpl.distributed import network
from zeroimpl.launch import program, rank, resources
from zeroimpl.launch.job import LOOPBACK_RENDEZVOUS, Job, LaunchError, exit_status
from zeroimpl.launch.signals import Relay
from zeroimpl.launch.stranded import watch_agent

logger = logging.getLogger("zeroimpl.launch")

_LIKELY_CAUSES = {
    "SIGKILL": " The usual cause is that the host ran out of memory.",
    "SIGBUS": " The usual cause is a full /dev/shm.",
    "SIGSEGV": " PYTHONFAULTHANDLER=1 shows where, and `zeroimpl doctor` checks the install.",
    "SIGILL": " `zeroimpl doctor` checks that the install suits this processor.",
}


def run_here(job: Job) -> int:
    """Return the status of the first rank that fails, or else 0."""
    head = program.command_head(job)
    relay = Relay(job)
    relay.start()  # before the seconds that importing torch takes

    from torch.distributed import DistError, run
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
    from torch.distributed.elastic.rendezvous import RendezvousError

    from zeroimpl.launch import rendezvous

    try:
        options = _torchrun_options(job, head)
        if options.nnodes != "1" and options.rdzv_backend != "static":
            watch_agent(options.rdzv_endpoint, options.monitor_interval, relay)
        with rendezvous.listening(job, options):
            run.run(options)
    except ChildFailedError as error:
        return _report(*error.get_first_failure())
    except (DistError, RendezvousError) as error:
        raise LaunchError(_explain(error)) from None
    except (ValueError, AssertionError) as error:  # how torchrun refuses a flag's value
        raise LaunchError(f"torchrun: {error}") from None
    return 0


def _torchrun_options(job: Job, head: list[str]) -> argparse.Namespace:
    from torch.distributed.run import determine_local_world_size

    ranks = determine_local_world_size(job.ranks or str(len(resources.visible_gpus()) or 1))
    resources.claim_gpus(job)
    cores = None if job.cores is None else resources.divide_cores(job.cores, ranks)
    program.prepare_environment(job, len(cores[0]) if cores else resources.threads_per_rank(ranks))
    options = _parse(job.torchrun | {"nproc_per_node": str(ranks)})
    may_restart = options.max_restarts or ":" in options.nnodes
    if may_restart and options.rdzv_backend != LOOPBACK_RENDEZVOUS:
        # Or restarted ranks would find their peers' old addresses in the agent's store.
        os.environ.setdefault("TORCH_DISABLE_SHARE_RDZV_TCP_STORE", "1")
    if options.nnodes != "1":
        place = options.rdzv_endpoint or f"{options.master_addr}:{options.master_port}"
        logger.info("Waiting for %s hosts at %s.", options.nnodes, place)
        _be_reachable(options)
    logger.info("Starting %d rank(s) of %s thread(s).", ranks, os.environ["OMP_NUM_THREADS"])

    settings = {
        "agent": os.getpid(),
        "cores": cores,
        "head": head,
        "local_rank_argument": job.local_rank_argument,
    }
    options.no_python, options.module, options.run_path = True, False, False
    options.signals_to_handle = "SIGALRM"  # It must have one, and the Relay takes the real ones.
    options.training_script = sys.executable
    options.training_script_args = [
        *_verbatim("-I", "-S", rank.__file__),
        "${local_rank}",
        *_verbatim(json.dumps(settings), *job.arguments),
    ]
    return options


def _be_reachable(options: argparse.Namespace) -> None:
    """gloo and torchrun go by this host's name, whose address the others may be unable to use."""
    from torch.distributed.elastic.rendezvous.utils import parse_rendezvous_endpoint

    meeting = options.master_addr
    if options.rdzv_endpoint:
        meeting, _ = parse_rendezvous_endpoint(options.rdzv_endpoint, 0)
    network.choose_interface(meeting)
    if options.rdzv_backend == "c10d":
        options.local_addr = options.local_addr or network.outward_address(meeting)
        if "is_host" not in options.rdzv_conf and network.is_a_second_address(meeting):
            options.rdzv_conf = f"is_host=1,{options.rdzv_conf}".rstrip(",")


def _parse(flags: dict[str, str | bool]) -> argparse.Namespace:
    from torch import __version__
    from torch.distributed.run import get_args_parser

    def refuse(message: str) -> None:
        raise LaunchError(f"torchrun {__version__}: {message}")

    parser: Any = get_args_parser()
    parser.error = refuse
    # Left to argparse, an unknown flag with a space in its value would be taken for the script.
    known = vars(parser.parse_args(["script"]))
    for name in flags:
        if name not in known:
            refuse(f"it has no --{name}. Leave the flag out, or install a later torch.")
    words = [f"--{name}" if value is True else f"--{name}={value}" for name, value in flags.items()]
    return parser.parse_args([*words, "script"])


def _verbatim(*arguments: str) -> list[str]:
    """torchrun reads each argument as a string.Template."""
    return [argument.replace("$", "$$") for argument in arguments]


def _report(number: int, failure: Any) -> int:
    if failure.exitcode > 0:
        logger.error("Rank %d exited with status %d.", number, failure.exitcode)
    else:
        name = failure.signal_name()
        logger.error("Rank %d was ended by %s.%s", number, name, _LIKELY_CAUSES.get(name, ""))
    return exit_status(failure.exitcode)


def _explain(error: BaseException) -> str:
    cause = str(error.__cause__ or error).partition("\n")[0] or type(error).__name__
    if "EADDRINUSE" in cause or "already in use" in cause:
        return f"The port is taken. Choose another with --master_port. ({cause})"
    return (
        "This host has not found the others, or has lost them. Check that all have started with "
        f"the same --master_addr and --master_port, and can reach that port. ({cause})"
    )
