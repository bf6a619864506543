"""The tensors of an update, and what must hold of one before its address goes to native code."""

from typing import NamedTuple

import torch
from torch import Tensor

from zeroimpl.kernels.coefficients import Coefficients

# The fields of `Range` in csrc/update.h.
Row = tuple[int, int, int, int, int, int, int, int, int, int, bool, int, Coefficients]

# The numbers are shared with csrc/dtype.h.
DTYPE_CODES = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2}


class Buffers(NamedTuple):
    """Contiguous tensors of one shape on one device.

    The state has the master's dtype or is bf16. What a rule does not keep may be None.
    """

    master: Tensor
    grad: Tensor
    exp_avg: Tensor | None
    exp_avg_sq: Tensor | None
    weight: Tensor | None = None

    @property
    def state(self) -> tuple[Tensor | None, Tensor | None]:
        return self.exp_avg, self.exp_avg_sq


def is_plain(tensor: Tensor) -> bool:
    """False for subclasses, which may have no memory behind their address."""
    return type(tensor) is Tensor or type(tensor) is torch.nn.Parameter


def is_native(tensor: Tensor) -> bool:
    """Whether native code, if the tensor's device has any, can work on its memory."""
    return tensor.dtype in DTYPE_CODES and is_plain(tensor)


def require_one_run(name: str, tensor: Tensor) -> None:
    if tensor.layout is not torch.strided or not tensor.is_contiguous():
        raise ValueError(f"{name} must be dense and contiguous.")
    if is_plain(tensor) and tensor.numel():
        needed = tensor.storage_offset() * tensor.itemsize + tensor.nbytes
        if tensor.untyped_storage().nbytes() < needed:
            raise ValueError(f"The storage of {name} has been released or shrunk.")


def checked(name: str, tensor: Tensor) -> Tensor:
    """Return `tensor`, a complex one as pairs of reals, if it is one run of floats in memory."""
    require_one_run(name, tensor)
    if tensor.is_complex():
        return torch.view_as_real(tensor)
    if not tensor.is_floating_point():
        raise TypeError(f"{name} must be floating-point or complex, not {tensor.dtype}.")
    return tensor
