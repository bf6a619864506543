"""`SwapFile`: a file without a name, with asynchronous reads and writes.

Note [Forks]
    A DataLoader forks its workers from the training process. That has three consequences:

    1. A fork makes private pages copy-on-write, and older kernels may then finish a direct read in
       the child's copy. So a fork first waits for the transfers in flight.
    2. A child that had the descriptor would keep the file's space after the parent's death. So it
       closes its copy at once.
    3. The child has none of the I/O engine's threads. So it never stops, uses or frees the engine.
"""

import contextlib
import copy
import errno
import os
import tempfile
import threading
import weakref
from collections import deque
from io import FileIO
from typing import NamedTuple

from torch import Tensor

from zeroimpl.aio import _native
from zeroimpl.aio.backend import (
    Backend,
    bypass_page_cache,
    check_buffer,
    check_range,
    start_engine,
    warn_once,
)
from zeroimpl.aio.request import Request, check_process, size_limit_note
from zeroimpl.config.offload import Aio
from zeroimpl.device.memory import aligned_buffer

_MOUNTS = "/proc/self/mountinfo"
_ZEROS_AT_ONCE = 2**24


def open_nameless(directory: str) -> FileIO:
    """Create a file without a name, so that it vanishes with its process, however that ends."""
    try:
        os.makedirs(directory, exist_ok=True)
        # This uses O_TMPFILE, or else creates a unique name and unlinks it.
        return tempfile.TemporaryFile(buffering=0, prefix="zeroimpl-swap-", dir=directory)
    except OSError as error:
        code = errno.ENOTDIR if error.errno == errno.EEXIST else error.errno or errno.EIO
        remedy = (
            "Raise `ulimit -n`."
            if code == errno.EMFILE
            else "Name a writable directory on a local disk."
        )
        message = f"Cannot make a swap file in {directory}: {os.strerror(code)}. {remedy}"
        raise OSError(code, message) from None


def free_bytes(fd: int) -> int | None:
    """Return the free space of the file's file system, or None if that reports no sizes."""
    status = os.fstatvfs(fd)
    return status.f_bavail * status.f_frsize if status.f_blocks else None


def warn_if_in_memory(fd: int, directory: str) -> None:
    if (kind := _file_system(fd)) in ("tmpfs", "ramfs", "devtmpfs"):
        warn_once(
            f"{directory} is on {kind}, which is RAM, so swapping there saves no host memory. "
            "Name a directory on a disk."
        )


def _file_system(fd: int) -> str | None:
    device = os.fstat(fd).st_dev
    try:
        with open(_MOUNTS, errors="replace") as mounts:
            for line in mounts:  # 36 35 0:24 / /dev/shm rw,nosuid - tmpfs tmpfs rw
                if line.split()[2] == f"{os.major(device)}:{os.minor(device)}":
                    return line.partition(" - ")[2].split()[0]
    except OSError:
        pass  # Only Linux has the list.
    return None


class ThreadCounters(NamedTuple):
    """What one submitting thread has done."""

    blocks: int
    submissions: int  # Calls that submitted those blocks.
    refills: int  # Times that it added to a queue that was not empty.
    deepest: int  # The most blocks that it had in flight.


class SwapFile:
    """Scratch space on a disk, which vanishes with this object or its process.

    It owns the file, the native I/O engine and the requests in flight, until `close`. The disk
    store calls `reserve` for space, and then `read` and `write`.

    Transfers start in the order of the calls and may end in any order, so the caller waits between
    two that overlap. Offsets, lengths and addresses are multiples of `ALIGNMENT`.
    """

    backend: Backend

    def __init__(self, directory: str | os.PathLike[str], settings: Aio) -> None:
        self.directory = os.fspath(directory)
        self._process = os.getpid()
        self._lock = threading.RLock()
        self._requests: deque[Request] = deque()  # They keep the memory in flight alive.
        self._others: list[SwapFile] = []
        self._file = open_nameless(self.directory)
        try:
            warn_if_in_memory(self._file.fileno(), self.directory)
            self.direct = bypass_page_cache(self._file.fileno(), self.directory)
            self._start_engine(settings)
        except BaseException:
            self._file.close()
            raise
        _open_files.add(self)

    def read(self, offset: int, buffer: Tensor) -> Request:
        """Start to fill `buffer`, a contiguous CPU tensor, from the file."""
        return self._start(False, offset, buffer)

    def write(self, offset: int, buffer: Tensor) -> Request:
        """Start to write `buffer`, which must not change until the request is done."""
        return self._start(True, offset, buffer)

    def reserve(self, offset: int, nbytes: int) -> None:
        """Allocate a range on the disk. It then reads as zeros, whatever it held before."""
        check_range(offset, nbytes)
        self._check_usable()
        if not nbytes:
            return
        with self._lock:
            fd = self._file.fileno()
            size = os.fstat(fd).st_size
            try:
                self._allocate(fd, offset, nbytes, size)
            except BaseException as error:
                _native.punch_hole(fd, offset, nbytes)
                with contextlib.suppress(OSError):
                    os.ftruncate(fd, size)
                if isinstance(error, OSError) and error.errno:
                    raise self._no_room(error.errno, offset, nbytes) from None
                raise

    def fileno(self) -> int:
        return self._file.fileno()

    def free_bytes(self) -> int | None:
        return free_bytes(self._file.fileno())

    def discard(self, offset: int, nbytes: int) -> None:
        """Free a range's space, if the file system can. It does nothing once the file is closed."""
        check_range(offset, nbytes)
        if self._close.alive:
            with self._lock:
                _native.punch_hole(self._file.fileno(), offset, nbytes)

    def configure(self, settings: Aio) -> None:
        """Wait for the transfers in flight, and go on with other settings and the same contents."""
        self._check_usable()
        with self._lock:
            old_engine, old_close = self._engine, self._close
            self._start_engine(settings)
            old_close.detach()
            old_engine.close()

    def with_own_queue(self) -> "SwapFile":
        """Return the same file with another I/O engine, whose transfers do not queue behind these.

        It is closed with this one.
        """
        self._check_usable()
        other = copy.copy(self)
        other._lock, other._requests, other._others = threading.RLock(), deque(), []
        other._file = FileIO(os.dup(self._file.fileno()), "r+")
        try:
            other._start_engine(self._settings)
        except BaseException:
            other._file.close()
            raise
        _open_files.add(other)
        self._others.append(other)
        return other

    def counters(self) -> list[ThreadCounters]:
        """Return what each thread has done since the settings were last changed."""
        check_process(self._process)
        return [ThreadCounters(*row) for row in self._engine.counters()]

    def close(self) -> None:
        """Wait for the transfers in flight, and free the file. Only `wait` raises their errors."""
        for other in self._others:
            other.close()
        if self._close.alive:
            with self._lock:
                self._close()

    def __enter__(self) -> "SwapFile":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _start_engine(self, settings: Aio) -> None:
        try:
            self._engine, self.backend = start_engine(self._file.fileno(), settings, self.direct)
        except OSError as error:
            raise OSError(
                error.errno,
                f"Cannot start I/O on a swap file in {self.directory}: {error.strerror}. Lower "
                "aio.intra_op_parallelism or aio.queue_depth, or raise `ulimit -n` and `-u`.",
            ) from None
        self._settings = settings
        self._close = weakref.finalize(self, _close_all, self._engine, self._requests, self._file)

    def _start(self, write: bool, offset: int, buffer: Tensor) -> Request:
        check_buffer(buffer)
        check_range(offset, buffer.nbytes)
        self._check_usable()
        request = Request(write, offset, buffer, self.directory)
        with self._lock:
            while self._requests and self._requests[0].done():
                self._requests.popleft()
            try:
                self._engine.submit(request._transfer)
            finally:  # Not even Ctrl-C may leave a transfer in flight whose memory nobody holds.
                self._requests.append(request)
        return request

    def _allocate(self, fd: int, offset: int, nbytes: int, size: int) -> None:
        """Allocate a range of a file of `size` bytes. Write zeros if there is no cheaper way."""
        is_clear = offset >= size or _native.punch_hole(fd, offset, nbytes) == 0
        free = free_bytes(fd)
        if free is not None and (nbytes if is_clear else offset + nbytes - size) > free:
            error = errno.ENOSPC  # Trying would briefly fill the disk for all its users.
        else:
            while (error := _native.allocate(fd, offset, nbytes)) == errno.EINTR:
                pass
        if error not in (0, errno.EOPNOTSUPP, errno.ENOSYS):
            raise OSError(error, os.strerror(error))
        if error or not is_clear:
            zeros = aligned_buffer(min(nbytes, _ZEROS_AT_ONCE))
            for start in range(0, nbytes, len(zeros)):
                request = self.write(offset + start, zeros[: nbytes - start])
                try:
                    request.wait()
                finally:
                    request._join()  # After Ctrl-C, the write must end before the clean-up.

    def _no_room(self, error: int, offset: int, nbytes: int) -> OSError:
        free = free_bytes(self._file.fileno())
        has = "an unknown amount" if free is None else f"{free:,} bytes ({free / 2**30:.2f} GiB)"
        return OSError(
            error,
            f"The swap file in {self.directory} needs {nbytes:,} bytes ({nbytes / 2**30:.2f} GiB)"
            f"{f' beyond its first {offset:,}' if offset else ''}, and the disk has {has} free: "
            f"{os.strerror(error)}{size_limit_note(offset + nbytes)}. "
            "Make room, or name another directory.",
        )

    def _check_usable(self) -> None:
        check_process(self._process)
        if not self._close.alive:
            raise ValueError(f"The swap file in {self.directory} is closed.")


def _close_all(engine: _native.Engine, requests: deque[Request], file: FileIO) -> None:
    try:
        engine.close()
    finally:
        file.close()
    while requests:
        requests.popleft().done()  # This drops its reference to its buffer.


# See Note [Forks].
_open_files: weakref.WeakSet[SwapFile] = weakref.WeakSet()


def _before_fork() -> None:
    for file in list(_open_files):
        with file._lock:
            for request in list(file._requests):
                request._join()


def _in_forked_child() -> None:
    for file in list(_open_files):
        file._close.detach()
        file._file.close()
    _open_files.clear()


os.register_at_fork(before=_before_fork, after_in_child=_in_forked_child)
