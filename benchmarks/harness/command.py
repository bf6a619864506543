"""What the subjects share as commands: arguments, progress, output and the exit status."""

import argparse
import json
import sys
from collections.abc import Iterable
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from benchmarks.harness import report

TIMEOUT = 600


def parser(subject: str, description: str | None) -> argparse.ArgumentParser:
    return argparse.ArgumentParser(
        prog=f"python -m benchmarks {subject}",
        description=description,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )


def positive(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"needs a whole number above 0, not {text}")
    return int(text)


def duration(text: str) -> float:
    if not float(text) > 0:
        raise argparse.ArgumentTypeError(f"needs a number of seconds above 0, not {text}")
    return float(text)


def output_file(text: str) -> Path:
    path = Path(text)
    if path.is_dir() or not path.parent.is_dir():
        raise argparse.ArgumentTypeError(f"needs a file in a folder that exists, not {text}")
    return path


def add_common(parser: argparse.ArgumentParser, timeout: float = TIMEOUT) -> None:
    """Add --timeout, and the --json that `publish` reads."""
    add = parser.add_argument
    add("--timeout", type=duration, default=timeout, help=f"seconds a run may take ({timeout})")
    add("--json", type=output_file, metavar="FILE", help="also write every measurement here")


def require(parser: argparse.ArgumentParser, packages: Iterable[str]) -> None:
    """Exit with a usage error unless all the packages are installed."""
    if missing := sorted({package for package in packages if not find_spec(package)}):
        remedy = "run `pip install -e '.[bench]'`"
        if "--only" in parser.format_usage():
            remedy += ", or choose other contestants with --only"
        parser.error(f"{' and '.join(missing)} must be installed: {remedy}")


def progress(text: str, end: str = "\n") -> None:
    """Progress goes to stderr, so that stdout holds only the report."""
    print(text, end=end, file=sys.stderr, flush=True)


def write_json(path: Path, record: Any) -> None:
    path.write_text(json.dumps(record, indent=2) + "\n")


def publish(
    args: argparse.Namespace, sections: list[str], packages: Iterable[str], record: dict[str, Any]
) -> None:
    """Print the Markdown sections and write the record, each with a description of the machine."""
    hardware, versions = report.hardware(), report.versions(sorted({"torch", *packages}))
    if sections:
        print(*sections, report.machine(hardware, versions), sep="\n\n", flush=True)
    if args.json:
        write_json(args.json, {"hardware": hardware, "versions": versions} | record)


def status(errors: list[str]) -> int:
    """Print the errors, and return the exit status."""
    for error in errors:
        progress(f"error: {error}")
    return 1 if errors else 0
