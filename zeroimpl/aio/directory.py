"""The directory of a swap file: making a file in it, and what its file system is and has free."""

import errno
import os
import tempfile
from io import FileIO

from zeroimpl.aio.backend import warn_once

_MOUNTS = "/proc/self/mountinfo"


def open_nameless(directory: str) -> FileIO:
    """A file that no name leads to, so that it vanishes with its process, however that ends."""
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
    """The room on the file's file system, if that keeps count."""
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
