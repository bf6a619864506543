"""Writing one rank's file, which is a safetensors file whose last tensor is a table of checksums.

    | header | records ... | padding | a checksum for each block before this |

The bytes pass through buffers of fixed size. The caller's thread fills them, while writer threads
compute the checksums and write with direct I/O, which spares a copy into the page cache.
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
from zeroimpl.checkpoint.safetensors import CODES, TensorSpec, make_header
from zeroimpl.device.host import Host
from zeroimpl.kernels.ops import copy_past_cache

BLOCK = 2**18
"""The bytes that one checksum covers."""
DIGEST = 8
"""The bytes of one checksum."""
BUFFER = 32 * BLOCK
WRITERS = 4
_PAGE = 4096


def table_bytes(checked_bytes: int) -> int:
    """Return the size of the table of checksums for so many bytes."""
    return -(-checked_bytes // BLOCK) * DIGEST


class Record(NamedTuple):
    """A flat tensor that is to be written."""

    numel: int
    dtype: torch.dtype
    chunks: Callable[[], Iterator[Tensor]]
    """Yields its elements. Each chunk is valid only until the next one is asked for."""
    in_memory: bool = True
    """False if it is offloaded to disk."""

    @property
    def nbytes(self) -> int:
        return self.numel * self.dtype.itemsize

    @staticmethod
    def of(flat: Tensor) -> "Record":
        return Record(flat.numel(), flat.dtype, lambda: iter([flat]))


class Buffer:
    """`BUFFER` bytes of host memory, through which a part of the file passes."""

    def __init__(self, host: Host) -> None:
        self.tensor = host.empty(BUFFER, torch.uint8)
        self.bytes = self.tensor.numpy().data
        self._on_cpu_rank = host.device.is_host

    def put(self, start: int, chunk: Tensor) -> None:
        """Copy bytes in. A CPU rank bypasses its cache, since only a writer will read them."""
        if self._on_cpu_rank:
            copy_past_cache(self.bytes[start : start + chunk.numel()], chunk)
        else:
            self.tensor[start : start + chunk.numel()].copy_(chunk)


class _FilledBuffer(NamedTuple):
    offset: int
    nbytes: int
    buffer: Buffer


class RankFile:
    """One rank's file while it is being written. It owns the descriptor and the writer threads.

    A save calls `start`, `finish` and `close`. Each buffer goes round this cycle:

        free -> being filled -> held, in a background save only -> queued for a writer -> free
    """

    def __init__(self, path: Path, records: Mapping[str, Record]) -> None:
        self.path, self._records = path, records
        described = {key: _describe(record) for key, record in records.items()}
        nbytes = sum(tensor.nbytes for tensor in described.values())
        self._padding = -nbytes % _PAGE
        """Direct I/O writes whole pages, so the checked bytes end on a page boundary."""
        described["padding"] = TensorSpec((self._padding,), torch.uint8)
        described["checksums"] = TensorSpec((table_bytes(nbytes),), torch.uint8)
        while True:  # the header and the table each depend on the other's size
            self._header, self.offsets = make_header(described, {"format": "pt"}, _PAGE)
            self.checked_bytes = self.offsets["checksums"]
            self._table = bytearray(table_bytes(self.checked_bytes))
            if described["checksums"].nbytes == len(self._table):
                break
            described["checksums"] = TensorSpec((len(self._table),), torch.uint8)
        self._descriptor: int | None = None
        self._writers: list[threading.Thread] = []
        self._work: queue.SimpleQueue[_FilledBuffer | None] = queue.SimpleQueue()
        self._free: queue.SimpleQueue[Buffer] = queue.SimpleQueue()
        self._held: deque[_FilledBuffer] = deque()
        self._error: Exception | None = None

    def start(self, buffers: list[Buffer], hold: bool) -> None:
        """Copy all records, after which their tensors may change.

        With `hold`, the end of the file stays in the buffers until `finish`, and only what does not
        fit into them is written now.
        """
        for buffer in buffers:
            self._free.put(buffer)
        if (first_held := (self.buffers_needed - hold * len(buffers)) * BUFFER) > 0:
            self._open()
        for filled in self._fill():
            (self._held.append if filled.offset >= first_held else self._work.put)(filled)
        self._records = {}

    def finish(self) -> str:
        """Write the rest and sync the file, from any thread. Return the checksum of the table."""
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
        """The number of buffers that would hold the whole file."""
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
        for key in filter(self._records.__contains__, self.offsets):  # in the order of the file
            yield from (chunk.view(torch.uint8) for chunk in self._records[key].chunks())
        yield torch.zeros(self._padding, dtype=torch.uint8, device="cpu")

    def _fill(self) -> Iterator[_FilledBuffer]:
        """Copy the file's bytes into free buffers, and yield each buffer when it is full."""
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
                    yield _FilledBuffer(position - used - count, used + count, buffer)

    def _write_behind(self) -> None:
        """A writer thread. After an error it still frees buffers, so that `_fill` cannot block."""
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


def _describe(record: Record) -> TensorSpec:
    """Describe a record for the header, as plain bytes if safetensors lacks its dtype."""
    if record.dtype in CODES:
        return TensorSpec((record.numel,), record.dtype)
    return TensorSpec((record.nbytes,), torch.uint8)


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
    """Turn direct I/O on or off, and return whether that was possible."""
    with suppress(OSError, AttributeError):
        flags = fcntl.fcntl(descriptor, fcntl.F_GETFL) & ~os.O_DIRECT
        fcntl.fcntl(descriptor, fcntl.F_SETFL, flags | direct * os.O_DIRECT)
        return True
    return False
