"""Reading the page's assets, and naming, checking and writing the output file."""

import os
import re
from collections.abc import Sequence
from importlib import resources
from pathlib import Path

from zeroimpl.tools.report.trace import ReportError

SIGNATURE = "<!-- Made by zeroimpl report -->"
"""Near the start of every output. It marks a file as one that may be overwritten."""

_UNWRITABLE = re.compile("[\x00-\x08\x0b-\x1f\ud800-\udfff\ufffe\uffff]")
"""Characters that a module's or a file's name can have, but XML or UTF-8 cannot hold."""


def asset(name: str) -> str:
    return (resources.files("zeroimpl.tools.report") / "assets" / name).read_text(encoding="utf-8")


def printable(name: str) -> str:
    """Return a name as one line that matplotlib can draw, with escapes such as `\\x00`."""
    return _escape_unwritable(name).replace("\n", " ").replace("\t", " ")


def short_names(paths: Sequence[Path]) -> list[str]:
    """Return the files' names, with as many parent folders as it takes to tell them apart."""
    parts = [Path(os.path.abspath(path)).parts for path in paths]
    depths = range(1, max(map(len, parts)) + 1)
    depth = next((n for n in depths if len({one[-n:] for one in parts}) == len(parts)), 1)
    return [str(Path(*one[-depth:])) for one in parts]


def check_output(output: Path, inputs: Sequence[Path], suffixes: Sequence[str]) -> None:
    """Raise unless `output` has one of the suffixes, and is new or an earlier report."""
    remedy = "Name another file with -o."
    if output.exists() and any(path.exists() and output.samefile(path) for path in inputs):
        raise ReportError(f"{output} is the trace itself. {remedy}")
    if output.is_dir():
        raise ReportError(f"{output} is a directory. Name a file with -o.")
    if output.suffix.lower() not in suffixes:
        kinds = "A page is .html, and a --picture is .svg."
        raise ReportError(f"{output} does not end in {suffixes[0]}. {kinds}")
    if output.exists() and not _is_replaceable(output):
        raise ReportError(f"{output} exists and is not a report, so it is kept. {remedy}")


def write(output: Path, text: str) -> None:
    """Write through a temporary file, so that a failure leaves an earlier report intact."""
    target = output.resolve()
    partial = target.with_name(f".{target.name}.{os.getpid()}")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            partial.write_bytes(_escape_unwritable(text).encode())
            partial.replace(target)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        cause = f"Cannot write {output}: {error.strerror}"
        raise ReportError(f"{cause}. Name another file with -o.") from None


def _escape_unwritable(text: str) -> str:
    return _UNWRITABLE.sub(lambda match: ascii(match[0])[1:-1], text)


def _is_replaceable(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        head = file.read(200)
    return not head or SIGNATURE.encode() in head
