"""The squared norm, which doubles as the overflow check."""

import torch
from torch import Tensor

from zeroimpl.kernels import _native, cuda, fallback
from zeroimpl.kernels.buffers import DTYPE_CODES, checked, is_native
from zeroimpl.kernels.paths import vector_path


def squared_norm(tensor: Tensor) -> Tensor:
    """The sum of squares of a contiguous tensor, as a 0-d float64 tensor on the same device.

    The sum runs in float64 over fixed blocks, so the thread count does not change it. For
    elements of up to 32 bits it is finite exactly when they all are.
    """
    tensor = checked("tensor", tensor)
    if is_native(tensor) and cuda.covers(tensor):
        return cuda.squared_norm(tensor)
    if not (is_native(tensor) and tensor.is_cpu):
        return fallback.squared_norm(tensor.detach().view(-1))
    total = _native.squared_norm(
        vector_path(),
        tensor.data_ptr(),
        DTYPE_CODES[tensor.dtype],
        tensor.numel(),
        torch.get_num_threads(),
    )
    return torch.scalar_tensor(total, dtype=torch.float64, device=tensor.device)
