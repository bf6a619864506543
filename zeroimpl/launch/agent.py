"""Run one host's ranks under torchrun's agent.

The agent is called in this process, through `torch.distributed.run`. It does not start the script
directly, but `rank.py`, which prepares the process and then executes the script.
"""

import argparse
import json
import os
import sys
from typing import Any

from zeroimpl.distributed import network
from zeroimpl.launch import program, rank, resources
from zeroimpl.launch.agent_watchdog import watch_agent
from zeroimpl.launch.job import LOOPBACK_RENDEZVOUS, Job, LaunchError, exit_status, logger
from zeroimpl.launch.signals import SignalRelay

_LIKELY_CAUSES = {
    "SIGKILL": " The usual cause is that the host ran out of memory.",
    "SIGBUS": " The usual cause is a full /dev/shm.",
    "SIGSEGV": " PYTHONFAULTHANDLER=1 shows where, and `zeroimpl doctor` checks the install.",
    "SIGILL": " `zeroimpl doctor` checks that the install suits this processor.",
}


def run_here(job: Job) -> int:
    """Run the job's ranks on this host. Return the status of the first that fails, or else 0."""
    head = program.command_head(job)
    relay = SignalRelay(job)
    relay.start()  # first, because importing torch takes seconds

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
    """Set up the environment that the ranks inherit, and build the agent's options."""
    from torch.distributed.run import determine_local_world_size

    ranks = determine_local_world_size(job.ranks or str(len(resources.visible_gpus()) or 1))
    resources.claim_gpus(job)
    cores = None if job.cores is None else resources.divide_cores(job.cores, ranks)
    program.prepare_environment(job, len(cores[0]) if cores else resources.threads_per_rank(ranks))
    options = _parse(job.torchrun | {"nproc_per_node": str(ranks)})
    may_restart = options.max_restarts or ":" in options.nnodes
    if may_restart and options.rdzv_backend != LOOPBACK_RENDEZVOUS:
        # Otherwise restarted ranks would read their peers' old addresses from the agent's store.
        os.environ.setdefault("TORCH_DISABLE_SHARE_RDZV_TCP_STORE", "1")
    if options.nnodes != "1":
        place = options.rdzv_endpoint or f"{options.master_addr}:{options.master_port}"
        logger.info("Waiting for %s hosts at %s.", options.nnodes, place)
        _choose_reachable_address(options)
    logger.info("Starting %d rank(s) of %s thread(s).", ranks, os.environ["OMP_NUM_THREADS"])

    settings = {"agent": os.getpid(), "cores": cores, "head": head}
    encoded = json.dumps(settings | {"local_rank_argument": job.local_rank_argument})
    options.no_python, options.module, options.run_path = True, False, False
    # torchrun insists on handling some signal, and `SignalRelay` must get the real ones.
    options.signals_to_handle = "SIGALRM"
    options.training_script = sys.executable
    before, after = _escaped("-I", "-S", rank.__file__), _escaped(encoded, *job.arguments)
    options.training_script_args = [*before, "${local_rank}", *after]
    return options


def _choose_reachable_address(options: argparse.Namespace) -> None:
    """Make gloo and torchrun announce an address that the other hosts can reach.

    By default they use the address of this host's name, which may be a loopback address.
    """
    from torch.distributed.elastic.rendezvous.utils import parse_rendezvous_endpoint

    master = options.master_addr
    if options.rdzv_endpoint:
        master, _ = parse_rendezvous_endpoint(options.rdzv_endpoint, 0)
    network.choose_interface(master)
    if options.rdzv_backend == "c10d":
        options.local_addr = options.local_addr or network.outward_address(master)
        if "is_host" not in options.rdzv_conf and network.is_a_second_address(master):
            options.rdzv_conf = f"is_host=1,{options.rdzv_conf}".rstrip(",")


def _parse(flags: dict[str, str | bool]) -> argparse.Namespace:
    """Parse the flags with torchrun's own parser, and turn its errors into `LaunchError`."""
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


def _escaped(*arguments: str) -> list[str]:
    """Escape `$`, because torchrun reads each argument as a `string.Template`."""
    return [argument.replace("$", "$$") for argument in arguments]


def _report(number: int, failure: Any) -> int:
    """Log how rank `number` failed, and return the status for the launcher to exit with."""
    if failure.exitcode > 0:
        logger.error("Rank %d exited with status %d.", number, failure.exitcode)
    else:
        name = failure.signal_name()
        logger.error("Rank %d was ended by %s.%s", number, name, _LIKELY_CAUSES.get(name, ""))
    return exit_status(failure.exitcode)


def _explain(error: BaseException) -> str:
    """Turn an error of the rendezvous into a message with a remedy."""
    cause = str(error.__cause__ or error).partition("\n")[0] or type(error).__name__
    if "EADDRINUSE" in cause or "already in use" in cause:
        return f"The port is taken. Choose another with --master_port. ({cause})"
    return (
        "This host has not found the others, or has lost them. Check that all have started with "
        f"the same --master_addr and --master_port, and can reach that port. ({cause})"
    )
