"""Asynchronous disk I/O for offloading, on libaio with O_DIRECT or else on threads.

Start with `SwapFile` in `swap_file.py`. Its reads and writes return a `Request`, from `request.py`.
`backend.py` chooses the native engine that runs them, whose source is in `csrc/`. `bandwidth.py`
and `tuning.py` measure a disk and search for its best settings, for `zeroimpl tune-nvme`.
`gds.py` reaches a swap file from a GPU, with GPUDirect Storage.
"""

from zeroimpl.aio.backend import ALIGNMENT
from zeroimpl.aio.request import Request
from zeroimpl.aio.swap_file import SwapFile, ThreadCounters
from zeroimpl.device.memory import aligned_buffer

__all__ = ["ALIGNMENT", "Request", "SwapFile", "ThreadCounters", "aligned_buffer"]
