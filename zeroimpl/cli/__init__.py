"""The `zeroimpl` command. A module here with `NAME`, `add_arguments` and `run` is a verb.

`run` may return an exit status. Every verb is imported for `--help`, so whatever needs torch is
imported inside `run`.
"""

import argparse
import pkgutil
import sys
from collections.abc import Sequence
from importlib import import_module

import zeroimpl

_MISTAKES = {
    "zeroimpl.checkpoint.contents": "CheckpointError",
    "zeroimpl.config.findings": "ConfigError",
    "zeroimpl.launch.job": "LaunchError",
}


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command line, and return its exit status."""
    options = _parser().parse_args(arguments)
    try:
        return options.run(options) or 0
    except KeyboardInterrupt:
        return 130
    except OSError as error:
        cause = str(error if error.filename else error.strerror or error)
    except _mistakes() as error:
        cause = str(error)
    print(f"zeroimpl {options.command}: {cause}", file=sys.stderr)
    return 1


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="zeroimpl", description="Tools for ZeRO training.", allow_abbrev=False
    )
    parser.add_argument("--version", action="version", version=f"zeroimpl {zeroimpl.__version__}")
    subparsers = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    modules = (import_module(f"{__name__}.{one.name}") for one in pkgutil.iter_modules(__path__))
    for verb in (module for module in modules if hasattr(module, "NAME")):
        subparser = subparsers.add_parser(verb.NAME, help=verb.__doc__, description=verb.__doc__)
        verb.add_arguments(subparser)
        subparser.set_defaults(run=verb.run)
    return parser


def _mistakes() -> tuple[type[Exception], ...]:
    """The errors that bad input causes. A module that was never imported has raised none."""
    loaded = _MISTAKES.keys() & sys.modules.keys()
    return tuple(getattr(sys.modules[module], _MISTAKES[module]) for module in loaded)
