"""The files of one tag: parsing, checking and reading them, with errors that name them."""

import bisect
import os
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import torch
from torch import Tensor

from zeroimpl.checkpoint.contents import CheckpointError, ElementRange, Series
from zeroimpl.checkpoint.deepspeed.located import Located
from zeroimpl.checkpoint.deepspeed.torch_file import ZipRecord, parse
from zeroimpl.checkpoint.paths import damaged, open_inside, read_exactly

_CHUNK = 1 << 22


class Files:
    """A universal checkpoint has thousands of files, so none stays open."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self._records: dict[str, list[ZipRecord]] = {}
        self._versions: dict[str, tuple[int, int]] = {}
        self._verified: set[tuple[str, ZipRecord]] = set()

    def load(self, name: str) -> Any:
        """Return what `torch.save` wrote, with each tensor located and not read."""
        with self.blaming(name), self._opened(name) as file:
            saved, self._records[name] = parse(file, name)
        return saved

    def raw(self, name: str, dtype: torch.dtype, numel: int) -> Series:
        """Return the first elements of a file that has nothing but elements."""
        with self._opened(name) as file:
            size = os.fstat(file.fileno()).st_size
        if size < numel * dtype.itemsize:
            raise damaged(self.directory / name, f"it ends before byte {numel * dtype.itemsize:,}")
        self._records[name] = [ZipRecord(0, size, None)]
        return Series(dtype, (ElementRange(name, 0, numel * dtype.itemsize),))

    @contextmanager
    def blaming(self, name: str) -> Iterator[None]:
        """Whatever goes wrong in making sense of a file is reported as that file's fault."""
        try:
            yield
        except CheckpointError:
            raise
        except Exception as error:
            how = f"it lacks {error}" if isinstance(error, KeyError) else str(error) or repr(error)
            raise damaged(self.directory / name, how[:200].rstrip(".")) from error

    def record_of(self, run: ElementRange) -> ZipRecord:
        records = self._records[run.file]
        return records[bisect.bisect_right(records, run.offset, key=lambda one: one.offset) - 1]

    def verify(self, runs: Iterable[ElementRange]) -> None:
        """A checksum covers a whole record, so each one that a run touches is read once."""
        touched: dict[str, set[ZipRecord]] = {}
        for run in runs:
            touched.setdefault(run.file, set()).add(self.record_of(run))
        for name, some in touched.items():
            with self._opened(name) as file:
                for record in sorted(some):
                    if record.crc is not None and (name, record) not in self._verified:
                        self._check(file, name, record)

    def read_into(self, run: ElementRange, out: Tensor) -> None:
        with self._opened(run.file) as file:
            read_exactly(file.fileno(), out.numpy().data, run.offset, self.directory / run.file)

    def tensor(self, located: Located) -> Tensor:
        """Check and read a small tensor."""
        file, offset = located.storage.file, located.storage.offset
        if not located.numel:
            return torch.empty(located.shape, dtype=located.dtype, device="cpu")
        size = located.dtype.itemsize
        reach = sum((n - 1) * step for n, step in zip(located.shape, located.strides, strict=True))
        run = ElementRange(file, offset + located.start * size, (reach + 1) * size)
        self.verify([run])
        self.read_into(run, data := torch.empty(run.nbytes, dtype=torch.uint8, device="cpu"))
        return data.view(located.dtype).as_strided(located.shape, located.strides)

    def _check(self, file: IO[bytes], name: str, record: ZipRecord) -> None:
        buffer, crc = memoryview(bytearray(min(_CHUNK, record.nbytes))), 0
        for done in range(0, record.nbytes, _CHUNK):
            chunk = buffer[: record.nbytes - done]
            read_exactly(file.fileno(), chunk, record.offset + done, self.directory / name)
            crc = zlib.crc32(chunk, crc)
        if crc != record.crc:
            how = f"the tensor at byte {record.offset:,} does not match its checksum"
            raise damaged(self.directory / name, how)
        self._verified.add((name, record))

    @contextmanager
    def _opened(self, name: str) -> Iterator[IO[bytes]]:
        with open(open_inside(self.directory, name), "rb") as file:
            status = os.fstat(file.fileno())
            version = status.st_size, status.st_mtime_ns
            if self._versions.setdefault(name, version) != version:
                raise CheckpointError(
                    f"{self.directory / name} changed while it was being read. Load it again when "
                    "nothing writes to it."
                )
            yield file
