"""The `zeroimpl` command. Each module here with `NAME`, `add_arguments` and `run` is a subcommand.

A module's docstring is its help text, and its `run` may return an exit status. Every subcommand is
imported for `--help`, so whatever needs torch is imported inside `run`.
"""

import argparse
import pkgutil
import sys
from collections.abc import Sequence
from importlib import import_module

import zeroimpl

_USER_ERRORS = {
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
    except _user_errors() as error:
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
    for module in (one for one in modules if hasattr(one, "NAME")):
        sub = subparsers.add_parser(module.NAME, help=module.__doc__, description=module.__doc__)
        module.add_arguments(sub)
        sub.set_defaults(run=module.run)
    return parser


def _user_errors() -> tuple[type[Exception], ...]:
    """Return the errors that bad input causes, which are printed without a traceback.

    Some of their modules import torch, so only those that are already imported are consulted.
    """
    loaded = _USER_ERRORS.keys() & sys.modules.keys()
    return tuple(getattr(sys.modules[module], _USER_ERRORS[module]) for module in loaded)
