"""How a swap file does its I/O: the alignment that direct I/O needs, and the choice of an engine.

The best engine is libaio on a file with O_DIRECT. Where either is unavailable, threads make
blocking calls instead, and a warning says why.
"""

import errno
import fcntl
import functools
import importlib
import logging
import mmap
import operator
import os
import sys
from typing import Literal

import torch
from torch import Tensor

from zeroimpl.aio import _native
from zeroimpl.config.offload import Aio

logger = logging.getLogger("zeroimpl")

Backend = Literal["libaio", "threads"]

ALIGNMENT: int = _native.ALIGNMENT
_LARGEST_FILE = 2**63 - 1


def check_range(offset: int, nbytes: int) -> None:
    for name, value in (("offset", offset), ("length", nbytes)):
        if operator.index(value) < 0 or value % ALIGNMENT:
            raise ValueError(
                f"The {name} must be a non-negative multiple of {ALIGNMENT} bytes, not {value}."
            )
    if offset + nbytes > _LARGEST_FILE:
        raise ValueError(f"No file reaches to byte {offset + nbytes:,}.")


def check_buffer(buffer: Tensor) -> None:
    """Raise unless `buffer` is contiguous, aligned host memory."""
    if type(buffer) not in (Tensor, torch.nn.Parameter):  # A subclass may have no memory.
        raise TypeError(f"The buffer must be a plain tensor, not {type(buffer).__name__}.")
    if not buffer.is_cpu:
        raise ValueError(f"The buffer must be on the CPU, not on {buffer.device}.")
    if buffer.layout is not torch.strided or not buffer.is_contiguous():
        raise ValueError("The buffer must be dense and contiguous.")
    if not buffer.numel():
        return
    needed = buffer.storage_offset() * buffer.itemsize + buffer.nbytes
    if buffer.untyped_storage().nbytes() < needed:
        raise ValueError("The buffer's storage has been released or shrunk.")
    if buffer.data_ptr() % ALIGNMENT:
        raise ValueError(
            f"The buffer's address must be a multiple of {ALIGNMENT}, not {buffer.data_ptr():#x}."
        )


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
    """Start libaio, or else threads. Without direct I/O, libaio would block on each request."""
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
