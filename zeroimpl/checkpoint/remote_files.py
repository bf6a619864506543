"""Fetching parts of a checkpoint's files from other hosts, for node-local storage.

A rank that lacks a file asks a peer that has it for the blocks that it needs, and keeps them in a
sparse temporary copy. From then on it reads and verifies that copy like any other file.
"""

import os
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import IO

import torch

from zeroimpl.checkpoint.contents import ByteRange, CheckpointError
from zeroimpl.checkpoint.format.reader import Reader
from zeroimpl.checkpoint.paths import write_all
from zeroimpl.distributed.control_group import ControlGroup
from zeroimpl.schedule.agreement import fail_together

_MESSAGE_BYTES = 2**24
_TAG = 1


def fetch_missing(
    control: ControlGroup, reader: Reader, runs: list[ByteRange], purpose: str
) -> None:
    """Make these runs readable on this rank. Call it on all ranks, each with its own runs."""
    here = _present(reader, runs)
    lacking = _merged(reader.whole_blocks(run) for run in runs if run.file not in here)
    requests = control.exchange(lacking)
    if not (asked := [run for request in requests for run in request]):
        return
    with fail_together(control.exchange, purpose, CheckpointError) as offers:
        offers.mine = _present(reader, asked)
        # Verifying one byte opens a file, and checks its size and its table of checksums.
        reader.verify(ByteRange(name, 0, 1) for name in offers.mine)
    holders = {r.file: [n for n, has in enumerate(offers.by_rank) if r.file in has] for r in asked}
    for name in (name for name, ranks in holders.items() if not ranks):
        raise CheckpointError(
            f"{purpose} failed. {reader.directory / name} is missing on every rank. Restore it, or "
            "load an older tag. A save to node-local storage needs all of its hosts."
        )
    failure = _transfer(control, reader, requests, holders)
    with fail_together(control.exchange, purpose, CheckpointError):
        if failure is not None:
            raise failure


def _transfer(
    control: ControlGroup,
    reader: Reader,
    requests: list[list[ByteRange]],
    holders: dict[str, list[int]],
) -> Exception | None:
    """Send each rank what it has requested, and return this rank's first error, if any.

    All ranks go through the same list in the same order, so each send meets its receive. A rank
    that fails to read or write carries on, since its peers would otherwise wait for it.
    """
    failure, buffer = None, torch.empty(_MESSAGE_BYTES, dtype=torch.uint8, device="cpu")
    gloo = control.data  # its first use connects the ranks, so all of them must come here
    for receiver, request in enumerate(requests):
        tables = [reader.table_run(name) for name in dict.fromkeys(run.file for run in request)]
        for run in _messages([*tables, *request]):
            sender = holders[run.file][receiver % len(holders[run.file])]
            data = buffer[: run.nbytes]
            if control.rank == receiver:
                control.wait(control.start(gloo.recv, [data], sender, _TAG))
            try:
                if control.rank == sender:
                    reader.read_into(run, data)
                elif control.rank == receiver:
                    write_all(_local_copy(reader, run.file).fileno(), data.numpy().data, run.offset)
            except (CheckpointError, OSError) as error:
                failure = failure or error
            if control.rank == sender:
                control.wait(control.start(gloo.send, [data], receiver, _TAG))
    return failure


def _present(reader: Reader, runs: list[ByteRange]) -> set[str]:
    """Return those files of the runs that are on this rank's disk."""
    return {name for name in {run.file for run in runs} if os.path.lexists(reader.directory / name)}


def _local_copy(reader: Reader, name: str) -> IO[bytes]:
    """Open a file's temporary copy, on the checkpoint's disk if possible: /tmp is often small."""
    for directory in (reader.directory, reader.directory.parent):
        if name not in reader.copies:
            with suppress(OSError):
                reader.copies[name] = tempfile.TemporaryFile(dir=directory)  # noqa: SIM115
    if name not in reader.copies:
        reader.copies[name] = tempfile.TemporaryFile()  # noqa: SIM115
    return reader.copies[name]


def _merged(runs: Iterable[ByteRange]) -> list[ByteRange]:
    """Sort runs, and join those that touch or overlap."""
    merged: list[ByteRange] = []
    for run in sorted(runs):
        last = merged[-1] if merged else None
        if last and last.file == run.file and run.offset <= last.offset + last.nbytes:
            merged[-1] = last._replace(nbytes=max(last.nbytes, sum(run[1:]) - last.offset))
        else:
            merged.append(run)
    return merged


def _messages(runs: Iterable[ByteRange]) -> Iterator[ByteRange]:
    """Cut runs into the size of one message."""
    for name, offset, nbytes in runs:
        for start in range(0, nbytes, _MESSAGE_BYTES):
            yield ByteRange(name, offset + start, min(_MESSAGE_BYTES, nbytes - start))
