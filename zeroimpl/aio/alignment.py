"""What direct I/O demands of a range of the file, and of the memory at its other end."""

import operator

import torch
from torch import Tensor

from zeroimpl.aio import _native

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
    """Make sure that `buffer` is one aligned run of host memory."""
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
