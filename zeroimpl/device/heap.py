"""Keeping the C allocator's holes from counting as memory in use.

glibc cannot put an aligned tensor into the hole that one of the same size has left, if anything
small has settled beside it. So a backward that frees each gradient at once can still grow the heap
by the size of the model, and glibc keeps those pages unless it is told otherwise.
"""

import ctypes
import sys

import psutil

_libc = ctypes.CDLL(None) if sys.platform == "linux" else None
_malloc_trim = getattr(_libc, "malloc_trim", None)
_mallinfo2 = getattr(_libc, "mallinfo2", None)
_SLACK = 2**26


class _Info(ctypes.Structure):
    _NAMES = "arena ordblks smblks hblks hblkhd usmblks fsmblks uordblks fordblks keepcost"
    _fields_ = [(name, ctypes.c_size_t) for name in _NAMES.split()]


def heap_in_use() -> int | None:
    """Count the bytes that have been allocated and not freed, where glibc says."""
    if _mallinfo2 is None:
        return None
    _mallinfo2.restype = _Info
    info = _mallinfo2()
    return info.uordblks + info.hblkhd


def trim_heap() -> None:
    if _malloc_trim is not None:
        _malloc_trim(0)


class HeapGuard:
    """Trims only when the process has grown, since trimmed pages must be faulted in again."""

    def __init__(self) -> None:
        self._process, self._level = psutil.Process(), 0

    def check(self) -> None:
        if self._process.memory_info().rss > self._level + _SLACK:
            trim_heap()
            self._level = self._process.memory_info().rss
