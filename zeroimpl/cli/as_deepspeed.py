"""Run `accelerate launch`, a shell script or any program with zeroimpl as its DeepSpeed."""

import argparse
import os
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from zeroimpl import cli, launch
from zeroimpl.compat import activate

NAME = "as-deepspeed"

_COMMANDS = str(Path(launch.__file__).with_name("commands"))
_STARTUP = str(Path(launch.__file__).with_name("startup"))


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("program", metavar="PROGRAM", help="looked for on the PATH")
    parser.add_argument("arguments", nargs=argparse.REMAINDER, help="passed on as they are")


def run(options: argparse.Namespace) -> None:
    activate()
    # With this, each Python turns the alias on as it starts, before a client reads the config.
    os.environ["PYTHONPATH"] = os.pathsep.join([_STARTUP, os.environ["PYTHONPATH"]])
    # Job scripts call the `deepspeed` command, and so does Accelerate on several hosts. If ours
    # could not be executed, the search of the PATH would go on to DeepSpeed's own.
    if not shutil.which("deepspeed", path=_COMMANDS):
        raise OSError(f"The files in {_COMMANDS} must be executable. Reinstall zeroimpl with pip.")
    os.environ["PATH"] = os.pathsep.join([_COMMANDS, *os.get_exec_path()])
    os.environ["ZEROIMPL_PYTHON"] = sys.executable
    try:
        os.execvp(options.program, [options.program, *options.arguments])
    except OSError as error:
        raise OSError(error.errno, error.strerror, options.program) from None


def deepspeed_main(args: Sequence[str] | None = None) -> NoReturn:
    """The alias's `deepspeed.launcher.runner.main`. It exits, as its caller ignores a result."""
    sys.exit(cli.main(["run", "--as-deepspeed", *(sys.argv[1:] if args is None else args)]))
