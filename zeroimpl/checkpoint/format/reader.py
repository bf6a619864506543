"""Reading zeroimpl's own format."""

import json
import logging
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any

import torch
import xxhash
from torch import Tensor

from zeroimpl.checkpoint import objects
from zeroimpl.checkpoint.adapters import PeftRecord
from zeroimpl.checkpoint.contents import (
    OWNED,
    ByteRange,
    Checkpoint,
    CheckpointError,
    Entry,
    Progress,
    SavedOptimizer,
    Series,
    TrainingState,
)
from zeroimpl.checkpoint.fingerprint import Fingerprint
from zeroimpl.checkpoint.format import manifest
from zeroimpl.checkpoint.format.rank_file import BLOCK, DIGEST, table_bytes
from zeroimpl.checkpoint.paths import damaged, open_inside, read_exactly
from zeroimpl.checkpoint.quantized import QuantizedWeight

logger = logging.getLogger("zeroimpl")

_MAX_OPEN_FILES = 128


@dataclass
class _FileState:
    """What has been checked of one file: its table of checksums, and which blocks."""

    listed: manifest.File
    table: bytes | None = None
    verified: set[int] = field(default_factory=set)


class Reader(Checkpoint):
    """A checkpoint in zeroimpl's format. It owns the descriptors of the ranks' files.

    It is built from the manifest's text, and opens a file only when it is needed. Each block of a
    file is verified at most once. It can still be used after `close`, and then opens its files
    again.
    """

    def __init__(self, directory: Path, text: bytes) -> None:
        self.directory, self.format = directory, f"zeroimpl {manifest.VERSION}"
        self.manifest = listed = manifest.decode(text, directory / manifest.NAME)
        self.world_size, self.stage = len(listed.files), listed.stage
        self.progress = Progress(**listed.progress.model_dump())
        self.entries = {name: self._entry(tensor) for name, tensor in listed.tensors.items()}
        self._files = {file.name: _FileState(file) for file in listed.files}
        self._descriptors: dict[str, int] = {}
        self.copies: dict[str, IO[bytes]] = {}
        """Temporary files that stand in for those of other hosts; see `remote_files.py`."""
        self.skip_unsafe_client_state = False
        """If the safe loader refuses `client_state`, warn and return an empty one."""
        self._block = memoryview(bytearray(BLOCK))

    def training(self) -> TrainingState:
        fields, (extras, model_config) = self._object(0, "training"), self.model_extras()
        try:
            optimizer = fields.pop("optimizer")
            return TrainingState(
                optimizer=optimizer and SavedOptimizer(**optimizer),
                client_state=self._object(0, "client_state"),
                extras=extras,
                model_config=model_config,
                **fields,
            )
        except (AttributeError, KeyError, TypeError) as error:
            raise damaged(self._path_of(0), f"its training state is wrong ({error})") from error

    def model_extras(self) -> tuple[dict[str, Any], str | None]:
        return self._object(0, "extras"), self._object(0, "model_config")

    def left_out(self) -> dict[str, Fingerprint]:
        with self._optional_json("left_out") as listed:
            return {name: Fingerprint.from_dict(fields) for name, fields in (listed or {}).items()}

    def quantized_weights(self) -> dict[str, QuantizedWeight]:
        with self._optional_json("quantized") as listed:
            return {name: QuantizedWeight(**fields) for name, fields in (listed or {}).items()}

    def peft_models(self) -> list[PeftRecord]:
        with self._optional_json("peft") as listed:
            return [PeftRecord.from_dict(fields) for fields in listed or []]

    def sequence_groups(self) -> tuple[tuple[int, ...], ...]:
        with self._optional_json("sequence_groups") as listed:
            return tuple(tuple(map(int, group)) for group in listed or ())

    def own_state(self, rank: int) -> dict[str, Any] | None:
        if rank >= len(self.manifest.files):
            return None
        names = self.manifest.files[rank].objects.keys() & {"random", "buffers", "client_state"}
        return {name: self._object(rank, name) for name in names}

    def carried(self, rank: int) -> tuple[str, ByteRange] | None:
        for file in self.manifest.files[rank : rank + 1]:
            if (carried := file.carried) is not None:
                return carried.layout, ByteRange(file.name, carried.offset, carried.nbytes)
        return None

    def carried_index(self) -> Any:
        listed = "carried_index" in self.manifest.files[0].objects
        return self._object(0, "carried_index") if listed else None

    def object_runs(self, rank: int) -> list[ByteRange]:
        """Return the runs of a rank's pickled objects, apart from the optimizer state it owned."""
        records = _records(self.manifest.files[rank : rank + 1])
        return [run for key, run in records.items() if not key.startswith(OWNED)]

    def owned_records(self) -> dict[str, ByteRange]:
        records = _records(self.manifest.files)
        return {key: run for key, run in records.items() if key.startswith(OWNED)}

    def all_runs(self) -> list[ByteRange]:
        return [ByteRange(file.name, 0, file.checked_bytes) for file in self.manifest.files]

    def table_run(self, name: str) -> ByteRange:
        """Return the run of a file's table of checksums."""
        checked = self._files[name].listed.checked_bytes
        return ByteRange(name, checked, table_bytes(checked))

    def verify(self, runs: Iterable[ByteRange]) -> None:
        for name, first, nbytes in map(self.whole_blocks, runs):
            verified = self._files[name].verified
            for start in range(first, first + nbytes, BLOCK):
                if (block := start // BLOCK) in verified:
                    continue
                table, stop = self._table(name), min(start + BLOCK, first + nbytes)
                self._read(name, start, data := self._block[: stop - start])
                if xxhash.xxh3_64_digest(data) != table[block * DIGEST : (block + 1) * DIGEST]:
                    how = f"bytes {start:,} to {stop:,} do not match their checksum"
                    raise damaged(self.directory / name, how)
                verified.add(block)

    def whole_blocks(self, run: ByteRange) -> ByteRange:
        """Widen a run to the whole blocks that its checksums cover."""
        start, end = run.offset - run.offset % BLOCK, run.offset + run.nbytes
        stop = min(end + -end % BLOCK, self._files[run.file].listed.checked_bytes)
        return ByteRange(run.file, start, stop - start)

    def read_into(self, run: ByteRange, out: Tensor) -> None:
        self._read(run.file, run.offset, out.numpy().data)

    def close(self) -> None:
        self._close_descriptors()
        while self.copies:
            self.copies.popitem()[1].close()

    def _entry(self, tensor: manifest.Tensor) -> Entry:
        def series(listed: manifest.SeriesModel) -> Series:
            runs = (ByteRange(self.manifest.files[n].name, *span) for n, *span in listed.runs)
            return Series(manifest.DTYPES[listed.dtype], tuple(runs))

        return Entry(
            tensor.kind,
            tuple(tensor.shape),
            manifest.DTYPES[tensor.dtype],
            tuple(tensor.order),
            series(tensor.values),
            tuple(tensor.aliases),
            {key: series(listed) for key, listed in tensor.state.items()},
            series(tensor.gradient) if tensor.gradient else None,
        )

    def _object(self, rank: int, name: str) -> Any:
        file, path = self.manifest.files[rank], self._path_of(rank)
        if name not in file.objects:
            raise damaged(self.directory / manifest.NAME, f"it lists no {name}")
        self.verify([run := ByteRange(file.name, *file.objects[name])])
        try:
            return objects.decode(self.read(Series(torch.uint8, (run,))).numpy().tobytes())
        except objects.UnsafeObjectError as error:
            message = f"The {name} in {path} was not loaded: {error}."
            if name != "client_state" or not self.skip_unsafe_client_state:
                raise CheckpointError(message) from None
            logger.warning("%s", message)
            return {}
        except CheckpointError:
            raise
        except Exception as error:
            raise damaged(path, f"its {name} cannot be read ({error})") from error

    @contextmanager
    def _optional_json(self, name: str) -> Iterator[Any]:
        """Yield one of rank 0's objects that are JSON, or None. The block may find it damaged."""
        text = self._object(0, name) if name in self.manifest.files[0].objects else "null"
        try:
            yield json.loads(text)
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise damaged(self._path_of(0), f"its {name} is wrong ({error!r})") from error

    def _path_of(self, rank: int) -> Path:
        return self.directory / self.manifest.files[rank].name

    def _table(self, name: str) -> bytes:
        file = self._files[name]
        if file.table is None:
            self._descriptor(name)  # checks the size, before that much memory is allocated
            _, offset, nbytes = self.table_run(name)
            self._read(name, offset, table := memoryview(bytearray(nbytes)))
            if xxhash.xxh3_64_hexdigest(table) != file.listed.checksum:
                raise damaged(self.directory / name, "its checksums are not the manifest's")
            file.table = bytes(table)
        return file.table

    def _read(self, name: str, offset: int, into: memoryview) -> None:
        read_exactly(self._descriptor(name), into, offset, self.directory / name)

    def _descriptor(self, name: str) -> int:
        if name in self.copies:
            return self.copies[name].fileno()
        if name not in self._descriptors:
            if len(self._descriptors) >= _MAX_OPEN_FILES:
                self._close_descriptors()
            descriptor, expected = open_inside(self.directory, name), sum(self.table_run(name)[1:])
            if (size := os.fstat(descriptor).st_size) != expected:
                os.close(descriptor)
                raise damaged(self.directory / name, f"it has {size:,} bytes, not {expected:,}")
            self._descriptors[name] = descriptor
        return self._descriptors[name]

    def _close_descriptors(self) -> None:
        while self._descriptors:
            os.close(self._descriptors.popitem()[1])


def _records(files: list[manifest.File]) -> dict[str, ByteRange]:
    return {
        key: ByteRange(file.name, *span) for file in files for key, span in file.objects.items()
    }
