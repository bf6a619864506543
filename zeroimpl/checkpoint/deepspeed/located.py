"""A tensor that is known by its place in a file, and has not been read."""

import itertools
import math
from typing import NamedTuple

import torch

from zeroimpl.checkpoint.contents import ElementRange, Series

MOST_RUNS = 1 << 20


class Storage(NamedTuple):
    file: str
    offset: int
    nbytes: int
    dtype: torch.dtype


class Located(NamedTuple):
    storage: Storage
    dtype: torch.dtype
    start: int
    """In elements, as the strides are."""
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    swap_name: str | None = None
    """What DeepSpeed calls its file, if it is offloaded to NVMe."""

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def order(self) -> tuple[int, ...]:
        """The dimensions from the slowest to the fastest; row-major wherever that is as good."""
        dims = range(len(self.shape))
        by_stride = tuple(sorted(dims, key=lambda dim: -self.strides[dim]))
        return by_stride if self._rows(dims)[0] and not self._rows(by_stride)[0] else tuple(dims)

    def series(self, order: tuple[int, ...] | None = None) -> Series:
        """Return the elements in this order, or row-major."""
        if not self.numel:
            return Series(self.dtype, ())
        outer, length = self._rows(range(len(self.shape)) if order is None else order)
        if self.numel // length > MOST_RUNS:
            raise ValueError(f"a tensor lies in more than {MOST_RUNS:,} separate pieces")
        steps = [[i * self.strides[dim] for i in range(self.shape[dim])] for dim in outer]
        starts = (self.start + sum(index) for index in itertools.product(*steps))
        file, offset, size = self.storage.file, self.storage.offset, self.dtype.itemsize
        runs = tuple(ElementRange(file, offset + start * size, length * size) for start in starts)
        return Series(self.dtype, runs)

    def _rows(self, order: range | tuple[int, ...]) -> tuple[list[int], int]:
        """Return the dimensions that jump, and how many elements lie together between jumps."""
        outer, length = [dim for dim in order if self.shape[dim] > 1], 1
        while outer and self.strides[outer[-1]] == length:
            length *= self.shape[outer.pop()]
        return outer, length


def locate(
    storage: Storage, dtype: torch.dtype, start: int, shape: object, strides: object
) -> Located:
    """Check what a file says of a tensor."""
    if not isinstance(storage, Storage) or not isinstance(dtype, torch.dtype):
        raise TypeError("a tensor has no storage, or an unknown dtype")
    tensor = Located(storage, dtype, sizes([start])[0], sizes(shape), sizes(strides))
    reach = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.strides, strict=True))
    if tensor.numel and (start + reach + 1) * dtype.itemsize > storage.nbytes:
        raise ValueError("a tensor reaches beyond its storage")
    return tensor


def sizes(values: object) -> tuple[int, ...]:
    if not isinstance(values, tuple | list) or len(values) > 64:
        raise TypeError("a shape is not a short sequence")
    if not all(type(value) is int and 0 <= value < 2**63 for value in values):
        raise ValueError("a size is not a count")
    return tuple(values)


def joined(parts: list[Series]) -> Series:
    if len({part.dtype for part in parts}) > 1:
        raise ValueError("the ranks hold one tensor in different dtypes")
    return Series(parts[0].dtype, tuple(run for part in parts for run in part.runs))
