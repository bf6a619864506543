"""Measuring the C allocator's heap, and returning its free pages to the operating system.

glibc cannot reuse the hole that an aligned tensor has left for another of the same size, if a small
allocation has landed next to it. So a backward on the CPU that frees each gradient at once can
still grow the heap by the size of the model, and glibc keeps those pages until `malloc_trim` is
called. With another C library, these functions do nothing.
"""

import ctypes
import sys

import psutil

_libc = ctypes.CDLL(None) if sys.platform == "linux" else None
_malloc_trim = getattr(_libc, "malloc_trim", None)
_mallinfo2 = getattr(_libc, "mallinfo2", None)


class _Mallinfo2(ctypes.Structure):
    _NAMES = "arena ordblks smblks hblks hblkhd usmblks fsmblks uordblks fordblks keepcost"
    _fields_ = [(name, ctypes.c_size_t) for name in _NAMES.split()]


def heap_in_use() -> int | None:
    """Return the bytes that have been allocated and not freed, or None without glibc 2.33."""
    if _mallinfo2 is None:
        return None
    _mallinfo2.restype = _Mallinfo2
    info = _mallinfo2()
    return info.uordblks + info.hblkhd


def trim_heap() -> None:
    if _malloc_trim is not None:
        _malloc_trim(0)


class HeapTrimmer:
    """Trims the heap only after the process has grown, since trimmed pages must be faulted in."""

    def __init__(self, growth: int = 2**26) -> None:
        self._process, self._growth, self._rss_after_trim = psutil.Process(), growth, 0

    def trim_if_grown(self) -> None:
        if self._process.memory_info().rss > self._rss_after_trim + self._growth:
            trim_heap()
            self._rss_after_trim = self._process.memory_info().rss
