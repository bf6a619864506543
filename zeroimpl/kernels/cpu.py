"""Choosing the vector path, which is the instruction set that the CPU kernels use.

Every path gives the same bits, so only tests and benchmarks have a reason to force one.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from zeroimpl.kernels import _native

_current = _native.vector_paths()[0]


def vector_paths() -> tuple[str, ...]:
    """Return those of "avx512", "avx2", "neon" and "scalar" that this CPU runs, fastest first."""
    return tuple(_native.vector_paths())


def vector_path() -> str:
    """Return the path in use, which is the fastest unless another is forced."""
    return _current


@contextmanager
def force_vector_path(name: str) -> Iterator[None]:
    """Use the named path, in every thread, until the block ends."""
    global _current
    if name not in vector_paths():
        raise ValueError(f"This processor has no vector path {name!r}; it has {vector_paths()}.")
    previous, _current = _current, name
    try:
        yield
    finally:
        _current = previous
