"""What the tuner and a trial's ranks tell each other, through files in the trial's folder."""

import errno
import json
import os
import re
import signal
import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, NoReturn

from zeroimpl.config import ConfigError

TrialRecord = dict[str, Any]
"""Its "kind" is one of `LAST`, or started, config, profile, engine, step or skipped."""

LAST = ("done", "ended", "saves", "error", "second engine")

_ORDERS = "orders.json"


@dataclass(frozen=True)
class Orders:
    """What the tuner asks of a trial's ranks."""

    changes: dict[str, Any]
    """For the rank to make. There are none where the script has been given a changed file."""
    steps: int
    wants_profile: bool
    is_module: bool
    began: float
    """Files from before this time are the user's own."""

    def write(self, folder: Path) -> None:
        (folder / _ORDERS).write_text(json.dumps(asdict(self)))

    @classmethod
    def read(cls, folder: Path) -> "Orders":
        return cls(**json.loads((folder / _ORDERS).read_text()))


class RecordWriter:
    """Writes one rank's records. Its file is open from the start, since memory may run out."""

    def __init__(self, folder: Path, rank: int) -> None:
        self._file = (folder / f"rank{rank}.jsonl").open("ab", buffering=0)
        self.pid = os.getpid()
        self.trains = False
        """Whether the engine that trains has been built."""

    def write(self, kind: str, **facts: Any) -> None:
        self._file.write(json.dumps({"kind": kind, **facts}, default=str).encode() + b"\n")

    def stop(self, kind: str, **facts: Any) -> NoReturn:
        """Write the last record, and wait to be killed.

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


def read_records(folder: Path) -> dict[int, list[TrialRecord]]:
    """Return the records so far, by rank. A line that is still being written is left out."""
    files = {int(path.stem.removeprefix("rank")): path for path in folder.glob("rank*.jsonl")}
    lines = {rank: files[rank].read_bytes().split(b"\n")[:-1] for rank in sorted(files)}
    return {rank: list(map(json.loads, whole)) for rank, whole in lines.items() if whole}


def of_kind(records: dict[int, list[TrialRecord]], *kinds: str) -> list[TrialRecord]:
    return [record for written in records.values() for record in written if record["kind"] in kinds]


# What a rank records of an exception

_OF_A_DEVICE = ("out of memory", "CUBLAS_STATUS_ALLOC_FAILED", "CUDNN_STATUS_ALLOC_FAILED")
_OF_NCCL = re.compile(r"Cuda failure.*out of memory")
_OF_THE_HOST = ("DefaultCPUAllocator", "std::bad_alloc", "Cannot allocate memory")


def exhausted(error: BaseException) -> str | None:
    """Say what has run out: "device", "host" or "disk"."""
    torch = sys.modules.get("torch")
    for cause in _chain(error):
        # Only the first line, since a PeerError goes on to guess that its peer ran out of memory.
        text = _first_line(cause) if isinstance(cause, RuntimeError) else ""
        code = getattr(cause, "errno", None)
        if code in (errno.ENOSPC, errno.EDQUOT):
            return "disk"
        if isinstance(cause, MemoryError) or code == errno.ENOMEM:
            return "host"
        if any(words in text for words in _OF_THE_HOST):
            return "host"
        if isinstance(cause, getattr(torch, "OutOfMemoryError", ())):
            return "device"
        if any(words in text for words in _OF_A_DEVICE) or _OF_NCCL.search(str(cause)):
            return "device"
    return None


def facts_of(error: BaseException) -> dict[str, Any]:
    """Return the fields of an "error" record."""
    message = _first_line(error)
    if refused := isinstance(error, ConfigError):
        message = "; ".join(error.problems)
    text = f"{type(error).__name__}: {message}".removesuffix(": ")
    return {"text": text, "exhausted": exhausted(error), "refused": refused}


def _first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0]


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__ or error.__context__
