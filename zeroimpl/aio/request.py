"""One read or write in flight."""

import errno
import os
import resource

from torch import Tensor

from zeroimpl.aio import _native
from zeroimpl.aio.backend import warn_once

# A wait returns to Python this often, so that signal handlers can run.
_POLL_MILLISECONDS = 50


class Request:
    """A transfer between a tensor and a swap file. It keeps the tensor alive until it is `done`."""

    def __init__(self, write: bool, offset: int, buffer: Tensor, directory: str) -> None:
        self._write, self._offset, self._nbytes = write, offset, buffer.nbytes
        self._directory = directory
        self._process = os.getpid()
        self._raised = False
        # An alias of our own, since the caller may point its tensor at other memory.
        self._memory: Tensor | None = buffer.detach()
        self._transfer = _native.Transfer(write, offset, buffer.data_ptr(), buffer.nbytes)

    def done(self) -> bool:
        """Return whether the transfer has ended. If it has failed, only `wait` raises."""
        check_process(self._process)
        if self._memory is not None and self._transfer.done():
            self._memory = None
        return self._memory is None

    def wait(self) -> None:
        """Sleep until the transfer has ended. Raises OSError unless every byte was moved."""
        self._join()
        if error := self._transfer.error():
            self._raised = True
            raise OSError(
                errno.EIO if error == _native.SHORT else error,
                f"Could not {self._verb} {self._nbytes:,} bytes at offset {self._offset:,} of the "
                f"swap file in {self._directory}: {self._cause(error)}.",
            )

    def __del__(self) -> None:
        is_ours = hasattr(self, "_transfer") and os.getpid() == self._process
        if is_ours and not self._raised and (error := self._transfer.error()):
            warn_once(
                f"A {self._verb} of the swap file in {self._directory} failed, and nothing waited "
                f"for it: {self._cause(error)}."
            )

    @property
    def _verb(self) -> str:
        return "write" if self._write else "read"

    def _join(self) -> None:
        while not self.done():
            self._transfer.wait(_POLL_MILLISECONDS)

    def _cause(self, error: int) -> str:
        if not self._write:
            short = "it came up short; the file ends before the range does"
            return short if error == _native.SHORT else os.strerror(error)
        short = "it came up short; the disk may be full"
        cause = short if error == _native.SHORT else os.strerror(error)
        return cause + size_limit_note(self._offset + self._nbytes)


def check_process(owner: int) -> None:
    if os.getpid() != owner:
        raise RuntimeError(
            f"This swap file belongs to process {owner}. A forked child cannot use it."
        )


def size_limit_note(end: int) -> str:
    """Return a note for an error message, if `ulimit -f` forbids a file of `end` bytes."""
    limit, _ = resource.getrlimit(resource.RLIMIT_FSIZE)
    if limit == resource.RLIM_INFINITY or end <= limit:
        return ""
    return f" (`ulimit -f` limits this process's files to {limit:,} bytes)"
