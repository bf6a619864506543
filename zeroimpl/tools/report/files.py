"""The files that a report is made from and written to."""

import os
import re
from collections.abc import Sequence
from importlib import resources
from pathlib import Path

from zeroimpl.tools.report.trace import ReportError

SIGNATURE = "<!-- Made by zeroimpl report -->"

_UNWRITABLE = re.compile("[\x00-\x08\x0b-\x1f\ud800-\udfff\ufffe\uffff]")
"""What neither XML nor UTF-8 can hold, though a name can."""


def asset(name: str) -> str:
    return (resources.files("zeroimpl.tools.report") / "assets" / name).read_text(encoding="utf-8")


def short_names(paths: Sequence[Path]) -> list[str]:
    """The files' names, with as many folders as tell them apart."""
    parts = [Path(os.path.abspath(path)).parts for path in paths]
    depths = range(1, max(map(len, parts)) + 1)
    depth = next((n for n in depths if len({one[-n:] for one in parts}) == len(parts)), 1)
    return [str(Path(*one[-depth:])) for one in parts]


def check_output(output: Path, inputs: Sequence[Path], suffixes: Sequence[str]) -> None:
    """Only an earlier report or picture is ever replaced."""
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
    target = output.resolve()
    partial = target.with_name(f".{target.name}.{os.getpid()}")
    escaped = _UNWRITABLE.sub(lambda match: ascii(match[0])[1:-1], text)
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            partial.write_bytes(escaped.encode())
            partial.replace(target)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        cause = f"Cannot write {output}: {error.strerror}"
        raise ReportError(f"{cause}. Name another file with -o.") from None


def _is_replaceable(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        head = file.read(200)
    return not head or SIGNATURE.encode() in head
