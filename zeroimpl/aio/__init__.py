"""Asynchronous disk I/O: a nameless swap file, on libaio with O_DIRECT or else on threads."""

from zeroimpl.aio.backend import ALIGNMENT
from zeroimpl.aio.request import Request
from zeroimpl.aio.swap_file import SwapFile, ThreadCounters
from zeroimpl.device.memory import aligned_buffer

__all__ = ["ALIGNMENT", "Request", "SwapFile", "ThreadCounters", "aligned_buffer"]
