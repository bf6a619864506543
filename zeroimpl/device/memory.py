"""Whole pages, straight from the operating system.

Keeping the C allocator's holes from counting as memory in use.

glibc cannot put an aligned tensor into the hole that one of the same size has left, if anything
small has settled beside it. So a backward that frees each gradient at once can still grow the heap
by the size of the model, and glibc keeps those pages unless it is told otherwise.
"""

import ctypes
import mmap
import os
import sys
import weakref
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Any

import psutil
import torch

HUGE_PAGE = 2**21

_AS_IT_IS = nullcontext()
_mapped: weakref.WeakKeyDictionary[mmap.mmap, int] = weakref.WeakKeyDictionary()
_not_inherited: weakref.WeakSet[mmap.mmap] = weakref.WeakSet()


def outside_inference_mode() -> AbstractContextManager[Any]:
    """For making tensors that outlive the caller's mode."""
    return torch.inference_mode(False) if torch.is_inference_mode_enabled() else _AS_IT_IS


def with_own_storage(view: torch.Tensor) -> torch.Tensor:
    """Return the memory of a dense tensor as a storage of its own, which keeps it alive."""
    start = view.storage_offset() * view.itemsize
    storage = view.untyped_storage()[int(start) : int(start) + view.nbytes]
    return view.new_empty(0).set_(storage, 0, view.shape, view.stride())


def aligned_buffer(nbytes: int) -> torch.Tensor:
    """Return zero bytes that start on a page, as direct I/O demands."""
    return map_pages(nbytes)[0]


def mapped_bytes() -> int:
    return sum(list(_mapped.values()))


def map_pages(nbytes: int) -> tuple[torch.Tensor, memoryview]:
    """Return the bytes, and a view of the mapping that dies with the last tensor on them.

    Huge pages take fewer faults, and a disk moves them about twice as fast.
    """
    boundary = HUGE_PAGE if nbytes >= HUGE_PAGE else mmap.PAGESIZE
    mapping = mmap.mmap(-1, nbytes + boundary, flags=mmap.MAP_PRIVATE)
    _mapped[mapping] = nbytes
    with outside_inference_mode():
        start = -torch.frombuffer(mapping, dtype=torch.uint8).data_ptr() % boundary
        with suppress(AttributeError, OSError):
            mapping.madvise(mmap.MADV_HUGEPAGE, start, nbytes)
        lease = memoryview(mapping)
        return torch.frombuffer(lease, dtype=torch.uint8, count=nbytes, offset=start), lease


def keep_from_children(lease: memoryview) -> None:
    """Leave a mapping from `map_pages` out of every process that is forked from now on."""
    mapping = lease.obj
    assert isinstance(mapping, mmap.mmap)
    mapping.madvise(mmap.MADV_DONTFORK)
    _not_inherited.add(mapping)


def _in_forked_child() -> None:
    """Never free the `mmap` objects of the missing mappings, not even as Python shuts down.

    The child reuses their addresses, so each would unmap memory that belongs to something else.
    """
    for mapping in _not_inherited:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(mapping))


os.register_at_fork(after_in_child=_in_forked_child)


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
