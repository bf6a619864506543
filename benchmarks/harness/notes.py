"""How a case of `make gpu` reports results while it runs: as lines of JSON in a file of its own.

A note is one test's outcome, or one measurement. A case may be killed at any time, and the notes
that it has written until then still count.
"""

import json
import os
from pathlib import Path
from typing import NamedTuple

VARIABLE = "ZEROIMPL_GPU_NOTES"
"""Names the file. Outside `make gpu` it is not set, and nothing is noted."""


class Note(NamedTuple):
    status: str  # "passed", "skipped" or "failed" for a test, and otherwise "measured"
    text: str = ""
    value: float | None = None


def record(name: str, note: Note) -> None:
    """Add a note to this process's case. It replaces an earlier one of the same name."""
    if path := os.environ.get(VARIABLE):
        append(Path(path), {name: note})


def recorded() -> dict[str, Note]:
    """The notes of this process's case, including those from earlier attempts at it."""
    return read(Path(path)) if (path := os.environ.get(VARIABLE)) else {}


def append(path: Path, notes: dict[str, Note]) -> None:
    with path.open("a") as file:
        file.writelines(json.dumps([name, *note]) + "\n" for name, note in notes.items())


def read(path: Path) -> dict[str, Note]:
    *lines, _unfinished = path.read_text().split("\n")
    return {name: Note(*fields) for name, *fields in map(json.loads, lines)}
