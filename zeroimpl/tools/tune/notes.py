"""What the tuner and a trial's ranks tell each other, through files in the trial's folder."""

import json
import os
import signal
import sys
import time
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, NoReturn

Note = dict[str, Any]
"""Its "kind" is one of `LAST`, or started, config, scene, engine, step or skipped."""

LAST = ("done", "ended", "saves", "error", "second engine")

_ORDERS = "orders.json"


@dataclass(frozen=True)
class Orders:
    changes: dict[str, Any]
    """For the rank to make. There are none where the script has been given a changed file."""
    steps: int
    wants_scene: bool
    is_module: bool
    began: float
    """Files from before this time are the user's own."""

    def write(self, folder: Path) -> None:
        (folder / _ORDERS).write_text(json.dumps(asdict(self)))

    @classmethod
    def read(cls, folder: Path) -> "Orders":
        return cls(**json.loads((folder / _ORDERS).read_text()))


class Notebook:
    """A rank's end. Its file is open from the start, since memory may run out later."""

    def __init__(self, folder: Path, rank: int) -> None:
        self._file = (folder / f"rank{rank}.jsonl").open("ab", buffering=0)
        self.pid = os.getpid()
        self.trains = False
        """Whether the engine that trains has been built."""

    def write(self, kind: str, **facts: Any) -> None:
        self._file.write(json.dumps({"kind": kind, **facts}, default=str).encode() + b"\n")

    def stop(self, kind: str, **facts: Any) -> NoReturn:
        """Write the last note, and wait to be killed.

        An exception would run the script's `finally` blocks and exit handlers, which may save. An
        exit would cut off peers that still need this rank's part of a collective.
        """
        with suppress(OSError, ValueError):
            sys.stdout.flush()
            sys.stderr.flush()
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
        self.write(kind, **facts)
        while True:
            time.sleep(60)


def read_notes(folder: Path) -> dict[int, list[Note]]:
    """By rank. A line that is still being written is left out."""
    files = {int(path.stem.removeprefix("rank")): path for path in folder.glob("rank*.jsonl")}
    lines = {rank: files[rank].read_bytes().split(b"\n")[:-1] for rank in sorted(files)}
    return {rank: list(map(json.loads, whole)) for rank, whole in lines.items() if whole}


def of_kind(notes: dict[int, list[Note]], *kinds: str) -> list[Note]:
    return [note for written in notes.values() for note in written if note["kind"] in kinds]
