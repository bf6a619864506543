"""Getting parts of files that lie on another host's disk.

A rank that lacks a file asks a peer that has it for the blocks that it needs, and keeps them in a
sparse temporary copy. From then on it reads and checks that copy like any other file.
"""

import os
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import IO

import torch

from zeroimpl.checkpoint.contents import CheckpointError, ElementRange
from zeroimpl.checkpoint.format.reader import Reader
from zeroimpl.checkpoint.paths import write_all
from zeroimpl.checkpoint.together import everywhere
from zeroimpl.distributed.control_group import ControlGroup

_MESSAGE = 2**24
_TAG = 1


def borrow(control: ControlGroup, reader: Reader, runs: list[ElementRange], doing: str) -> None:
    """Call it on all ranks, each with the runs that it will read."""
    here = {name for name in {run.file for run in runs} if _has(reader, name)}
    lacking = _merged(reader.whole_blocks(run) for run in runs if run.file not in here)
    requests = control.exchange(lacking)
    if not (asked := [run for request in requests for run in request]):
        return

    def offer() -> set[str]:
        names = {name for name in {run.file for run in asked} if _has(reader, name)}
        reader.verify(
            ElementRange(name, 0, 1) for name in names
        )  # opens them, and checks their tables
        return names

    offers = everywhere(control.exchange, doing, offer)
    lenders = {r.file: [rank for rank, has in enumerate(offers) if r.file in has] for r in asked}
    for name in (name for name, ranks in lenders.items() if not ranks):
        raise CheckpointError(
            f"{doing} failed. {reader.directory / name} is missing on every rank. Restore it, or "
            "load an older tag. A save to node-local storage needs all of its hosts."
        )
    failure = _transfer(control, reader, requests, lenders)

    def report() -> None:
        if failure is not None:
            raise failure

    everywhere(control.exchange, doing, report)


def _transfer(
    control: ControlGroup,
    reader: Reader,
    requests: list[list[ElementRange]],
    lenders: dict[str, list[int]],
) -> Exception | None:
    """All ranks go through one list, so each send meets its receive. A failure stops nothing."""
    failure, buffer = None, torch.empty(_MESSAGE, dtype=torch.uint8, device="cpu")
    gloo = control.data  # which connects, and so needs all ranks
    for borrower, request in enumerate(requests):
        tables = [reader.table_run(name) for name in dict.fromkeys(run.file for run in request)]
        for run in _messages([*tables, *request]):
            lender = lenders[run.file][borrower % len(lenders[run.file])]
            data = buffer[: run.nbytes]
            if control.rank == borrower:
                control.wait(control.start(gloo.recv, [data], lender, _TAG))
            try:
                if control.rank == lender:
                    reader.read_into(run, data)
                elif control.rank == borrower:
                    write_all(_copy(reader, run.file).fileno(), data.numpy().data, run.offset)
            except (CheckpointError, OSError) as error:
                failure = failure or error
            if control.rank == lender:
                control.wait(control.start(gloo.send, [data], borrower, _TAG))
    return failure


def _has(reader: Reader, name: str) -> bool:
    return os.path.lexists(reader.directory / name)


def _copy(reader: Reader, name: str) -> IO[bytes]:
    """The checkpoint's own disk is more likely to have room than /tmp is."""
    for directory in (reader.directory, reader.directory.parent):
        if name not in reader.copies:
            with suppress(OSError):
                reader.copies[name] = tempfile.TemporaryFile(dir=directory)  # noqa: SIM115
    if name not in reader.copies:
        reader.copies[name] = tempfile.TemporaryFile()  # noqa: SIM115
    return reader.copies[name]


def _merged(runs: Iterable[ElementRange]) -> list[ElementRange]:
    merged: list[ElementRange] = []
    for run in sorted(runs):
        last = merged[-1] if merged else None
        if last and last.file == run.file and run.offset <= last.offset + last.nbytes:
            merged[-1] = last._replace(nbytes=max(last.nbytes, sum(run[1:]) - last.offset))
        else:
            merged.append(run)
    return merged


def _messages(runs: Iterable[ElementRange]) -> Iterator[ElementRange]:
    for name, offset, nbytes in runs:
        for start in range(0, nbytes, _MESSAGE):
            yield ElementRange(name, offset + start, min(_MESSAGE, nbytes - start))
