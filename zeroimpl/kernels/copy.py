"""Filling a snapshot at the speed of memory; csrc/cpu/copy.h says how."""

import torch
from torch import Tensor

from zeroimpl.kernels import _native
from zeroimpl.kernels.buffers import is_plain, require_one_run


def copy_past_cache(target: memoryview, source: Tensor) -> None:
    """Copy the bytes of a contiguous CPU tensor to a separate buffer of the same size."""
    require_one_run("source", source)
    if not (is_plain(source) and source.is_cpu and source.nbytes == target.nbytes):
        raise ValueError(f"source must be a plain CPU tensor of {target.nbytes} bytes.")
    _native.copy_past_cache(target, source.data_ptr(), torch.get_num_threads())
