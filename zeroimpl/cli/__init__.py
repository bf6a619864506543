"""The `zeroimpl` command. A module here with `NAME`, `add_arguments` and `run` is a verb."""

import argparse
import pkgutil
import sys
from collections.abc import Sequence
from importlib import import_module
from importlib.metadata import version


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command line, and return its exit status."""
    parser = argparse.ArgumentParser(prog="zeroimpl", description="Tools for ZeRO training.")
    parser.add_argument("--version", action="version", version=f"zeroimpl {version('zeroimpl')}")
    subparsers = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    modules = (import_module(f"{__name__}.{one.name}") for one in pkgutil.iter_modules(__path__))
    for command in (module for module in modules if hasattr(module, "NAME")):
        subparser = subparsers.add_parser(
            command.NAME, help=command.__doc__, description=command.__doc__
        )
        command.add_arguments(subparser)
        subparser.set_defaults(run=command.run)

    options = parser.parse_args(arguments)
    try:
        options.run(options)
    except OSError as error:
        cause = error if error.filename else error.strerror or error
        print(f"zeroimpl {options.command}: {cause}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0
