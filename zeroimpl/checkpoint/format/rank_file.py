"""Writing one rank's file: safetensors, whose last tensor is a table of checksums.

    | header | records ... | padding | a checksum for each block before this |

The file passes through buffers. The caller's thread fills them, while writer threads take the
checksums and hand the bytes to the disk directly, where the page cache would copy them once more.
"""

import errno
import fcntl
import os
import queue
import threading
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import torch
import xxhash
from torch import Tensor

from zeroimpl.aio import _native
from zeroimpl.checkpoint.paths import write_all
from zeroimpl.checkpoint.safetensors import header
from zeroimpl.checkpoint.safetensors.header import Described
from zeroimpl.device.host import Host
from zeroimpl.kernels.ops import copy_past_cache

BLOCK = 2**18
"""The bytes that one checksum covers."""
DIGEST = 8
BUFFER = 32 * BLOCK
WRITERS = 4
_PAGE = 4096


def table_bytes(checked_bytes: int) -> int:
    return -(-checked_bytes // BLOCK) * DIGEST


class Record(NamedTuple):
    """A flat tensor that is to be written."""

    numel: int
    dtype: torch.dtype
    chunks: Callable[[], Iterator[Tensor]]
    """Yields its elements. Each tensor is valid until the next is asked for."""
    in_memory: bool = True

    @property
    def nbytes(self) -> int:
        return self.numel * self.dtype.itemsize

    @staticmethod
    def of(flat: Tensor) -> "Record":
        return Record(flat.numel(), flat.dtype, lambda: iter([flat]))


class Buffer:
    def __init__(self, host: Host) -> None:
        self.tensor = host.empty(BUFFER, torch.uint8)
        self.bytes = self.tensor.numpy().data
        self._on_cpu_rank = host.device.is_host

    def put(self, start: int, chunk: Tensor) -> None:
        if self._on_cpu_rank:
            copy_past_cache(self.bytes[start : start + chunk.numel()], chunk)
        else:
            self.tensor[start : start + chunk.numel()].copy_(chunk)


class _Filled(NamedTuple):
    offset: int
    nbytes: int
    buffer: Buffer


class RankFile:
    def __init__(self, path: Path, records: Mapping[str, Record]) -> None:
        self.path, self._records = path, records
        described = header.widest_first({k: _describe(r) for k, r in records.items()})
        self._keys = list(described)
        nbytes = sum(tensor.nbytes for tensor in described.values())
        self._padding = -nbytes % _PAGE
        described["padding"] = Described((self._padding,), torch.uint8)
        described["checksums"] = Described((table_bytes(nbytes),), torch.uint8)
        while True:  # the table covers the header, which gives the table's size
            self._header, self.offsets = header.header(described, {"format": "pt"}, _PAGE)
            self.checked_bytes = self.offsets["checksums"]
            self._table = bytearray(table_bytes(self.checked_bytes))
            if described["checksums"].nbytes == len(self._table):
                break
            described["checksums"] = Described((len(self._table),), torch.uint8)
        self._descriptor: int | None = None
        self._writers: list[threading.Thread] = []
        self._work: queue.SimpleQueue[_Filled | None] = queue.SimpleQueue()
        self._free: queue.SimpleQueue[Buffer] = queue.SimpleQueue()
        self._held: deque[_Filled] = deque()
        self._error: Exception | None = None

    def start(self, buffers: list[Buffer], hold: bool) -> None:
        """Copy all records, after which they may change.

        With `hold`, the end of the file stays in the buffers until `finish`, and only what does
        not fit into them is written now.
        """
        for buffer in buffers:
            self._free.put(buffer)
        if (first_held := (self.buffers_needed - hold * len(buffers)) * BUFFER) > 0:
            self._open()
        for filled in self._fill():
            (self._held.append if filled.offset >= first_held else self._work.put)(filled)
        self._records = {}

    def finish(self) -> str:
        """Put the rest on the disk, from any thread. Return the checksum of the table."""
        if self._descriptor is None:
            self._open()
        assert self._descriptor is not None
        while self._held:
            self._work.put(self._held.popleft())
        self._stop_writers()
        if self._error is not None:
            raise self._error
        _set_direct(self._descriptor, False)
        write_all(self._descriptor, memoryview(self._table), self.checked_bytes)
        os.fsync(self._descriptor)
        return xxhash.xxh3_64_hexdigest(self._table)

    def close(self) -> None:
        self._stop_writers()
        if self._descriptor is not None:
            descriptor, self._descriptor = self._descriptor, None
            os.close(descriptor)

    @property
    def size(self) -> int:
        return self.checked_bytes + len(self._table)

    @property
    def buffers_needed(self) -> int:
        """To hold all of the file."""
        return -(-self.checked_bytes // BUFFER)

    def _open(self) -> None:
        self._descriptor = os.open(self.path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666)
        for _ in range(min(WRITERS, self.buffers_needed)):
            self._writers.append(threading.Thread(target=self._write_behind, daemon=True))
            self._writers[-1].start()
        if _set_direct(self._descriptor, True):
            _reserve(self._descriptor, self.size)

    def _chunks(self) -> Iterator[Tensor]:
        yield torch.frombuffer(bytearray(self._header), dtype=torch.uint8)
        for key in self._keys:
            yield from (chunk.view(torch.uint8) for chunk in self._records[key].chunks())
        yield torch.zeros(self._padding, dtype=torch.uint8, device="cpu")

    def _fill(self) -> Iterator[_Filled]:
        position = 0
        for chunk in self._chunks():
            done, nbytes = 0, chunk.numel()
            while done < nbytes:
                if (used := position % BUFFER) == 0:
                    buffer = self._free.get()
                if self._error is not None:
                    raise self._error
                count = min(nbytes - done, BUFFER - used)
                buffer.put(used, chunk if count == nbytes else chunk[done : done + count])
                done, position = done + count, position + count
                if used + count == BUFFER or position == self.checked_bytes:
                    yield _Filled(position - used - count, used + count, buffer)

    def _write_behind(self) -> None:
        while (filled := self._work.get()) is not None:
            try:
                if self._error is None:
                    self._write(filled.buffer.bytes[: filled.nbytes], filled.offset)
            except Exception as error:
                self._error = error
            finally:
                self._free.put(filled.buffer)

    def _write(self, data: memoryview, offset: int) -> None:
        assert self._descriptor is not None
        for start in range(0, len(data), BLOCK):
            place = (offset + start) // BLOCK * DIGEST
            self._table[place : place + DIGEST] = xxhash.xxh3_64_digest(data[start : start + BLOCK])
        try:
            write_all(self._descriptor, data, offset)
        except OSError as error:
            if error.errno != errno.EINVAL:  # some file systems refuse direct I/O only now
                raise
            _set_direct(self._descriptor, False)
            write_all(self._descriptor, data, offset)

    def _stop_writers(self) -> None:
        for _ in self._writers:
            self._work.put(None)
        while self._writers:
            self._writers.pop().join()


def _describe(record: Record) -> Described:
    if record.dtype in header.CODES:
        return Described((record.numel,), record.dtype)
    return Described((record.nbytes,), torch.uint8)


def _reserve(descriptor: int, nbytes: int) -> None:
    """Allocate the file's blocks, if the file system can.

    A full disk then shows at once, and direct writes, which no longer grow the file, run side by
    side. `os.posix_fallocate` will not do: without the system call, as on NFS before 4.2, glibc
    writes one byte into every block, and each is a round trip to the server.
    """
    while (error := _native.allocate(descriptor, 0, nbytes)) == errno.EINTR:
        pass
    if error not in (0, errno.EOPNOTSUPP, errno.ENOSYS, errno.EINVAL):
        raise OSError(error, os.strerror(error))


def _set_direct(descriptor: int, direct: bool) -> bool:
    """Say whether that was possible."""
    with suppress(OSError, AttributeError):
        flags = fcntl.fcntl(descriptor, fcntl.F_GETFL) & ~os.O_DIRECT
        fcntl.fcntl(descriptor, fcntl.F_SETFL, flags | direct * os.O_DIRECT)
        return True
    return False
