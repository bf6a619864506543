"""The choice between libaio and threads, and the warnings about a choice that is second best."""

import errno
import fcntl
import functools
import importlib
import logging
import mmap
import os
import sys
from typing import Literal

from zeroimpl.aio import _native
from zeroimpl.aio.alignment import ALIGNMENT
from zeroimpl.config.offload import Aio

logger = logging.getLogger("zeroimpl")

Backend = Literal["libaio", "threads"]


@functools.cache
def warn_once(message: str) -> None:
    logger.warning(message)


def bypass_page_cache(fd: int, directory: str) -> bool:
    """Turn on direct I/O for an empty file, and say whether its file system allows it."""
    if sys.platform == "darwin":
        fcntl.fcntl(fd, fcntl.F_NOCACHE, 1)
        return True
    flags = fcntl.fcntl(fd, fcntl.F_GETFL)
    try:
        fcntl.fcntl(fd, fcntl.F_SETFL, flags | os.O_DIRECT)
        with mmap.mmap(-1, ALIGNMENT) as page:  # Some take the flag, and refuse the first write.
            os.pwrite(fd, page, 0)
        os.ftruncate(fd, 0)
    except OSError as error:
        # Any other error, such as a full disk, is for `reserve` to report with the bytes needed.
        if error.errno in (errno.EINVAL, errno.EOPNOTSUPP):
            fcntl.fcntl(fd, fcntl.F_SETFL, flags)
            warn_once(
                f"The file system of {directory} refuses O_DIRECT, so swapping falls back to "
                "threads and goes through the page cache. Use a local ext4 or XFS disk."
            )
            return False
    return True


def start_engine(fd: int, settings: Aio, direct: bool) -> tuple[_native.Engine, Backend]:
    """Start libaio if it can run. Without direct I/O it would block, a request at a time."""
    start = functools.partial(
        _native.Engine,
        fd,
        settings.block_size,
        settings.queue_depth,
        settings.intra_op_parallelism,
        settings.single_submit,
        settings.overlap_events,
    )
    if direct and (libaio := _load_libaio()):
        try:
            return start(libaio), "libaio"
        except OSError as error:
            if not str(error.strerror).startswith("io_setup"):
                raise
            remedy = (
                "Raise the sysctl fs.aio-max-nr, or lower aio.queue_depth."
                if error.errno in (errno.EAGAIN, errno.EINVAL)
                else "Allow the io_* system calls in the container's seccomp profile."
            )
            _fall_back(f"the kernel refuses libaio ({error.strerror})", remedy)
    return start(None), "threads"


def _load_libaio() -> object | None:
    try:
        return importlib.import_module("zeroimpl.aio._libaio").make_queue
    except ModuleNotFoundError:
        _fall_back(
            "zeroimpl was built without libaio",
            "On Linux, install its headers (libaio-dev or libaio-devel) and reinstall zeroimpl "
            "with `pip install --no-cache-dir`.",
        )
    except ImportError as error:
        _fall_back(
            f"libaio cannot be loaded ({error})",
            "Install the library (libaio1, libaio1t64 or libaio), or rebuild zeroimpl here.",
        )
    return None


def _fall_back(cause: str, remedy: str) -> None:
    warn_once(f"Swapping falls back to threads, because {cause}. {remedy}")
