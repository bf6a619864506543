"""Measures how fast a swap file is read and written."""

import math
import time
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from zeroimpl.aio.request import Request
from zeroimpl.aio.swap_file import SwapFile
from zeroimpl.config.offload import Aio
from zeroimpl.device.memory import aligned_buffer

_REQUEST = 2**22
_LARGEST_BUFFER = 2**28
SMALLEST_FILE = 4 * _REQUEST


class Speed(NamedTuple):
    """Bytes a second."""

    read: float
    write: float

    @property
    def both(self) -> float:
        """The speed of reading bytes and writing them back, as an optimizer step does."""
        return 2 / (1 / self.read + 1 / self.write)


def bytes_in_flight(settings: Aio) -> int:
    return settings.block_size * settings.queue_depth * settings.intra_op_parallelism


def random_buffer(nbytes: int) -> Tensor:
    """Return random bytes, which no disk can compress. All their pages are resident."""
    buffer = aligned_buffer(nbytes)
    buffer.view(torch.int64).random_(-(2**63), None, generator=torch.Generator())
    return buffer


class BandwidthMeter:
    """Reads or writes a file of `size` bytes in order, wrapping around, for a given time."""

    def __init__(self, file: SwapFile, size: int) -> None:
        self._file = file
        self.size = size // _REQUEST * _REQUEST
        file.reserve(0, self.size)
        self._buffer = random_buffer(min(self.size, _LARGEST_BUFFER))
        self._position = 0

    def fill(self, seconds: float) -> float:
        """Write the file once, and return the speed. `size` shrinks to what `seconds` allow.

        Unwritten space would skew a measurement: reading it skips the disk, and writing is slower.
        """
        self.size, speed = self._stream(self._file.write, SMALLEST_FILE, seconds, limit=self.size)
        return speed

    def measure(self, settings: Aio, seconds: float) -> Speed:
        self._file.configure(settings)
        ahead = bytes_in_flight(settings) + 2 * _REQUEST
        _, read = self._stream(self._file.read, ahead, seconds / 2)
        _, write = self._stream(self._file.write, ahead, seconds / 2)
        return Speed(read, write)

    def _stream(
        self,
        start: Callable[[int, Tensor], Request],
        ahead: int,
        seconds: float,
        limit: float = math.inf,
    ) -> tuple[int, float]:
        """Keep `ahead` bytes submitted for `seconds`. Return the bytes moved, and their speed."""
        requests: deque[Request] = deque()
        moved, began = 0, time.perf_counter()
        while moved < limit and (moved < ahead or time.perf_counter() - began < seconds):
            offset = self._position % self.size
            requests.append(start(offset, self._buffer[offset % len(self._buffer) :][:_REQUEST]))
            self._position += _REQUEST
            moved += _REQUEST
            if len(requests) * _REQUEST >= min(ahead, self.size):
                requests.popleft().wait()
        for request in requests:
            request.wait()
        return moved, moved / (time.perf_counter() - began)
