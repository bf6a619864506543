"""Run another launcher, such as `accelerate launch`, with `deepspeed` standing for zeroimpl."""

import argparse
import os

from zeroimpl.compat import activate

NAME = "as-deepspeed"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("program", metavar="PROGRAM", help="looked for on the PATH")
    parser.add_argument("arguments", nargs=argparse.REMAINDER, help="passed on as they are")


def run(options: argparse.Namespace) -> None:
    activate()
    try:
        os.execvp(options.program, [options.program, *options.arguments])
    except OSError as error:
        raise OSError(error.errno, error.strerror, options.program) from None
