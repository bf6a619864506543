"""The flags of `zeroimpl run`: torchrun's and DeepSpeed's, each with hyphens or underscores."""

import argparse
import os
import re
import signal
from argparse import ArgumentTypeError
from collections.abc import Callable
from typing import Any, NoReturn

TORCHRUN_VALUES = (
    *("rdzv_backend", "rdzv_endpoint", "rdzv_id", "rdzv_conf", "local_addr", "max_restarts"),
    *("monitor_interval", "role", "event_log_handler", "numa_binding", "log_dir", "logs_specs"),
    *("redirects", "tee", "local_ranks_filter", "log_line_prefix_template"),
    *("duplicate_stdout_filters", "duplicate_stderr_filters"),
)
TORCHRUN_SWITCHES = ("standalone", "virtual_local_rank")
"""These and `TORCHRUN_VALUES` are passed on to torchrun as they are."""
REFUSED = {
    "autotuning": "use `zeroimpl tune` in place of `zeroimpl run`, with the same flags",
    "launcher_args": "hosts are started with ssh, so put its options into ~/.ssh/config",
    "save_pid": "signal the `zeroimpl run` process itself, which passes it on to every rank",
    "run_path": "leave it out, and the script runs as `python SCRIPT` would run it",
    "start_method": "it only applies to --run-path, so leave both out",
    "print_completion": "it prints a script for torchrun's own command, so give it to torchrun",
}
"""The flags of torchrun and DeepSpeed that are errors here, each with its remedy."""
_SHORT = {"redirects": "-r", "tee": "-t", "module": "-m", "quiet": "-q"}
_SHORT |= {"hostfile": "-H", "include": "-i", "exclude": "-e"}


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.allow_abbrev = False  # A script's own flag could be a prefix of two of these.
    parser.usage = "%(prog)s [FLAG ...] SCRIPT [ARGUMENT ...]"
    parser.add_argument(
        "words", metavar="SCRIPT", nargs=argparse.REMAINDER, help="and then its own arguments"
    )

    add = _adder(parser, "the script")
    add("as_deepspeed", "make `import deepspeed` give zeroimpl", action="store_true")
    add("module", "SCRIPT is a module, as for `python -m`", action="store_true")
    add("no_python", "SCRIPT is a program to run as it is", action="store_true")
    add("no_local_rank", "never add DeepSpeed's --local_rank=N argument", action="store_true")

    add = _adder(parser, "ranks")
    text = "ranks on each host, or auto, cpu or gpu (default: one for each GPU, or 1)"
    add("nproc_per_node", text, metavar="N", type=_ranks)
    add("num_gpus num_accelerators", "use N GPUs of each host", metavar="N", type=_at_least(1))
    add("include", "use these hosts and slots, such as a@b:0,2", metavar="SLOTS")
    add("exclude", "use all hosts and slots but these", metavar="SLOTS")
    add("bind_cores_to_rank", "give each rank cores of its own", action="store_true")
    add("bind_core_list", "the cores to divide, such as 0-7,16", metavar="CORES", type=_cores)

    add = _adder(parser, "several hosts")
    add("hostfile", "lines like `worker-1 slots=8`; hosts are started by ssh", metavar="FILE")
    text = "how many hosts, or MIN:MAX for an elastic job"
    add("nnodes num_nodes", text, metavar="N", type=_nodes, default=_pet("nnodes"))
    add("no_ssh", "start only this host's part of the hostfile", action="store_true")
    text = "this host's number, where the command is run on each"
    add("node_rank", text, metavar="N", type=_at_least(0), default=_pet("node_rank"))
    add("master_addr", "the first host's address", metavar="HOST", default=_pet("master_addr"))
    text = "its port (default: a free one on one host, 29500 on several)"
    add("master_port", text, metavar="PORT", type=_port, default=_pet("master_port"))
    add("ssh_port", "the hosts' ssh port", metavar="PORT", type=_port)
    add("venv_script", "a file that each host's shell reads first", metavar="FILE")
    add("force_multi", "use ssh even for this host alone", action="store_true")
    add("launcher", None, type=_launcher)
    add("no_ssh_check", None, action="store_true")  # There is never a separate check.

    add = _adder(parser, "stopping and logging")
    seconds = _pet("shutdown_timeout") or os.environ.get("TORCH_ELASTIC_SHUTDOWN_TIMEOUT", "600")
    text = "time that ranks get to exit after a signal (default: %(default)s)"
    add("shutdown_timeout", text, metavar="SECONDS", type=_seconds, default=seconds)
    text = "more signals that stop the job, beside SIGTERM, SIGINT, SIGHUP and SIGQUIT"
    default = _pet("signals_to_handle") or ""
    add("signals_to_handle", text, metavar="NAMES", type=_stop_signals, default=default)
    add("enable_each_rank_log", "write each rank's output to files there", metavar="DIRECTORY")
    levels = ("debug", "info", "warning", "error", "critical")
    add("log_level", "the launcher's verbosity", choices=levels, default="info", type=str.lower)
    add("quiet", "--log-level error", action="store_const", const="error", dest="log_level")

    listing = ", ".join(f"--{name}" for name in TORCHRUN_VALUES + TORCHRUN_SWITCHES)
    add = _adder(parser, "as in `torchrun --help`", listing)
    for name in TORCHRUN_VALUES:
        add(name, None, default=_pet(name))
    for name in TORCHRUN_SWITCHES:
        add(name, None, action="store_true", default=_pet(name) not in (None, "0"))
    for name in REFUSED:
        add(name, None, action=_Refuse, nargs="?")


def _adder(parser: argparse.ArgumentParser, *heading: str) -> Callable[..., None]:
    """Start a group of flags in the help, and return a function that adds a flag to it."""
    group = parser.add_argument_group(*heading)

    def add(names: str, text: str | None, **settings: Any) -> None:
        """Add each of `names` with hyphens and, hidden, with underscores. No `text` hides both."""
        settings.setdefault("dest", names.split()[0])
        hyphens = [f"--{name.replace('_', '-')}" for name in names.split()]
        short = [_SHORT[names]] if names in _SHORT else []
        group.add_argument(*short, *hyphens, help=text or argparse.SUPPRESS, **settings)
        if underscores := [f"--{name}" for name in names.split() if "_" in name]:
            settings["default"] = argparse.SUPPRESS
            group.add_argument(*underscores, help=argparse.SUPPRESS, **settings)

    return add


class _Refuse(argparse.Action):
    def __call__(self, parser: Any, options: Any, values: Any, flag: str | None = None) -> NoReturn:
        raise argparse.ArgumentError(self, f"is not supported: {REFUSED[self.dest]}.")


def _pet(name: str) -> str | None:
    """Return a flag's default from the PET_ variable that torchrun reads and Kubeflow sets."""
    return os.environ.get(f"PET_{name.upper()}") or None


def _at_least(least: int) -> Callable[[str], int | None]:
    def number(text: str) -> int | None:
        if text == "-1":  # DeepSpeed's way to leave a flag unset
            return None
        if not text.isdecimal() or int(text) < least:
            raise ArgumentTypeError(f"{text!r} is not a whole number of at least {least}")
        return int(text)

    return number


def _ranks(text: str) -> str:
    if not re.fullmatch(r"[1-9][0-9]*|[a-z]+", text):
        raise ArgumentTypeError(f"{text!r} is not a positive number, auto, cpu or gpu")
    return text


def _nodes(text: str) -> str | None:
    if text == "-1":
        return None
    if not re.fullmatch(r"[1-9][0-9]*(:[1-9][0-9]*)?", text):
        raise ArgumentTypeError(f"{text!r} is not a positive number or MIN:MAX")
    least, _, most = text.partition(":")
    return least if least == most else text


def _port(text: str) -> int:
    if not text.isdecimal() or not 0 < int(text) < 2**16:
        raise ArgumentTypeError(f"{text!r} is not a port from 1 to 65535")
    return int(text)


def _seconds(text: str) -> float:
    if not re.fullmatch(r"[0-9]+(\.[0-9]*)?", text):
        raise ArgumentTypeError(f"{text!r} is not a number of seconds")
    return float(text)


def _cores(text: str) -> list[int]:
    cores: list[int] = []
    for part in text.split(","):
        match = re.fullmatch(r"([0-9]{1,5})(?:-([0-9]{1,5}))?", part.strip())
        if not match or not (run := range(int(match[1]), int(match[2] or match[1]) + 1)):
            raise ArgumentTypeError(f"{text!r} is not a list of cores such as 0-7,16")
        cores += run
    return list(dict.fromkeys(cores))


def _stop_signals(text: str) -> list[str]:
    names = text.upper().replace(",", " ").split()
    for name in names:
        if name not in signal.Signals.__members__ or name in ("SIGKILL", "SIGSTOP", "SIGALRM"):
            raise ArgumentTypeError(f"{name} is not a signal that can be handled, such as SIGUSR1")
    return sorted({"SIGTERM", "SIGINT", "SIGHUP", "SIGQUIT", *names})


def _launcher(text: str) -> str:
    if text.lower() not in ("pdsh", "ssh"):
        starter = "srun" if text.lower() == "slurm" else "mpirun"
        raise ArgumentTypeError(
            f"{text} is not supported: hosts are started with ssh. Leave the flag out, or start "
            f"the job with `{starter} ... zeroimpl run SCRIPT`, whose ranks find each other."
        )
    return text
