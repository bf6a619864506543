"""One read or write in flight."""

import errno
import os
import resource

from torch import Tensor

from zeroimpl.aio import _native

# Python runs signal handlers between two sleeps of this length.
_NAP_MILLISECONDS = 50


class Request:
    """A transfer between a tensor and a swap file. It holds the memory until it is seen to end."""

    def __init__(self, write: bool, offset: int, buffer: Tensor, directory: str) -> None:
        self._write, self._offset, self._nbytes = write, offset, buffer.nbytes
        self._directory = directory
        self._process = os.getpid()
        # An alias of our own, since the caller may point its tensor at other memory.
        self._memory: Tensor | None = buffer.detach()
        self._transfer = _native.Transfer(write, offset, buffer.data_ptr(), buffer.nbytes)

    def done(self) -> bool:
        """Whether the transfer has ended, well or badly. Only `wait` tells which."""
        check_process(self._process)
        if self._memory is not None and self._transfer.done():
            self._memory = None
        return self._memory is None

    def wait(self) -> None:
        """Sleep until the transfer has ended. Raises OSError unless every byte was moved."""
        self._join()
        if error := self._transfer.error():
            raise self._failure(error)

    def _join(self) -> None:
        while not self.done():
            self._transfer.wait(_NAP_MILLISECONDS)

    def _failure(self, error: int) -> OSError:
        if error != _native.SHORT:
            cause = os.strerror(error)
        elif self._write:
            error, cause = errno.EIO, "the write came up short; the disk may be full"
        else:
            error, cause = errno.EIO, "the read came up short; the file ends before the range does"
        if self._write:
            cause += size_limit_note(self._offset + self._nbytes)
        return OSError(
            error,
            f"Could not {'write' if self._write else 'read'} {self._nbytes:,} bytes at offset "
            f"{self._offset:,} of the swap file in {self._directory}: {cause}.",
        )


def check_process(owner: int) -> None:
    if os.getpid() != owner:
        raise RuntimeError(
            f"This swap file belongs to process {owner}. A forked child cannot use it."
        )


def size_limit_note(end: int) -> str:
    """Words to add to an error if the process may not have a file of `end` bytes."""
    limit, _ = resource.getrlimit(resource.RLIMIT_FSIZE)
    if limit == resource.RLIM_INFINITY or end <= limit:
        return ""
    return f" (`ulimit -f` limits this process's files to {limit:,} bytes)"
