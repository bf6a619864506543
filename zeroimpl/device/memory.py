"""Allocating buffers as whole pages from the operating system, and related helpers for tensors."""

import ctypes
import mmap
import os
import weakref
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Any

import torch

HUGE_PAGE = 2**21

_NO_CONTEXT = nullcontext()
_mapped: weakref.WeakKeyDictionary[mmap.mmap, int] = weakref.WeakKeyDictionary()
_not_inherited: weakref.WeakSet[mmap.mmap] = weakref.WeakSet()


def outside_inference_mode() -> AbstractContextManager[Any]:
    """Leave inference mode, to make a tensor that can still be used after the caller's block."""
    return torch.inference_mode(False) if torch.is_inference_mode_enabled() else _NO_CONTEXT


def with_own_storage(view: torch.Tensor) -> torch.Tensor:
    """Return an alias of a dense tensor that has its own storage object, over the same memory."""
    start = view.storage_offset() * view.itemsize
    storage = view.untyped_storage()[int(start) : int(start) + view.nbytes]
    return view.new_empty(0).set_(storage, 0, view.shape, view.stride())


def aligned_buffer(nbytes: int) -> torch.Tensor:
    """Return zeroed bytes that start on a page boundary, as direct I/O requires."""
    return map_pages(nbytes)[0]


def mapped_bytes() -> int:
    """Return the total size of the buffers from `map_pages` that are still alive."""
    return sum(list(_mapped.values()))


def map_pages(nbytes: int) -> tuple[torch.Tensor, memoryview]:
    """Map zeroed pages. Return them as a tensor, with a handle that dies with its last alias.

    A large buffer asks for huge pages, which take fewer page faults, and which a disk transfers
    about twice as fast.
    """
    boundary = HUGE_PAGE if nbytes >= HUGE_PAGE else mmap.PAGESIZE
    mapping = mmap.mmap(-1, nbytes + boundary, flags=mmap.MAP_PRIVATE)
    _mapped[mapping] = nbytes
    with outside_inference_mode():
        start = -torch.frombuffer(mapping, dtype=torch.uint8).data_ptr() % boundary
        with suppress(AttributeError, OSError):
            mapping.madvise(mmap.MADV_HUGEPAGE, start, nbytes)
        handle = memoryview(mapping)
        return torch.frombuffer(handle, dtype=torch.uint8, count=nbytes, offset=start), handle


def keep_from_children(handle: memoryview) -> None:
    """Leave a mapping from `map_pages` out of every process that is forked from now on."""
    mapping = handle.obj
    assert isinstance(mapping, mmap.mmap)
    mapping.madvise(mmap.MADV_DONTFORK)
    _not_inherited.add(mapping)


def never_destroy(value: object) -> None:
    """Keep an object from ever being destroyed, even when the interpreter shuts down."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))


def _in_forked_child() -> None:
    """Keep the `mmap` objects of the mappings that were not inherited from ever being freed.

    The child may reuse their addresses, so freeing one would unmap some other object's memory.
    """
    never_destroy(list(_not_inherited))


os.register_at_fork(after_in_child=_in_forked_child)
