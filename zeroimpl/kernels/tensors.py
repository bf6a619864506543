"""The tensors of an update, and the checks that precede passing an address to native code."""

from typing import NamedTuple

import torch
from torch import Tensor

from zeroimpl.kernels.coefficients import Coefficients

# One run of elements as native code takes it: the fields of `Range` in csrc/update.h.
Row = tuple[int, int, int, int, int, int, int, int, int, int, bool, int, Coefficients]

# The numbers are shared with csrc/dtype.h.
DTYPE_CODES = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2}


class Buffers(NamedTuple):
    """The tensors of one update, which are contiguous and have the same shape and device.

    The state has the master's dtype, but fp32 at least, or is bf16. State that the rule does not
    use may be None. With a 16-bit master, there is no `weight`.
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
    """Tell whether a tensor is of no subclass. A subclass may have no memory behind its address."""
    return type(tensor) is Tensor or type(tensor) is torch.nn.Parameter


def is_native(tensor: Tensor) -> bool:
    """Tell whether native code, if the tensor's device has any, can work on its memory."""
    return tensor.dtype in DTYPE_CODES and is_plain(tensor)


def require_contiguous(name: str, tensor: Tensor) -> None:
    """Raise unless the tensor is dense and contiguous, and its storage still holds all of it."""
    if tensor.layout is not torch.strided or not tensor.is_contiguous():
        raise ValueError(f"{name} must be dense and contiguous.")
    if is_plain(tensor) and tensor.numel():
        needed = tensor.storage_offset() * tensor.itemsize + tensor.nbytes
        if tensor.untyped_storage().nbytes() < needed:
            raise ValueError(f"The storage of {name} has been released or shrunk.")


def checked_reals(name: str, tensor: Tensor) -> Tensor:
    """Check that a tensor is contiguous floats, and return it, a complex one as pairs of reals."""
    require_contiguous(name, tensor)
    if tensor.is_complex():
        return torch.view_as_real(tensor)
    if not tensor.is_floating_point():
        raise TypeError(f"{name} must be floating-point or complex, not {tensor.dtype}.")
    return tensor
