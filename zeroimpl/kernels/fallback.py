"""The kernels in torch operations, for the devices and dtypes that native code does not cover.

They make many passes where native code makes one, and never read a value back to the host.
"""

import torch
from torch import Tensor

from zeroimpl.kernels.coefficients import AdamCoefficients

# Callers' tensors are taken this many elements at a time, which bounds the temporaries.
CHUNK = 1 << 22

# torch shares the rows of a sum among threads but adds up a short row on one.
_ROW = 1 << 11


def adam_update(
    c: AdamCoefficients,
    master: Tensor,
    grad: Tensor,
    exp_avg: Tensor,
    exp_avg_sq: Tensor,
    weight: Tensor | None = None,
    *,
    keep_edits: bool,
) -> None:
    """The arithmetic of csrc/adam.h, one pass for each operation."""
    if keep_edits and weight is not None:
        master.copy_(torch.where(master.to(weight.dtype) == weight, master, weight))
    grad = grad.to(master.dtype) * c.grad_scale
    if c.l2:
        grad.add_(master, alpha=c.l2)
    exp_avg.mul_(c.beta1).add_(grad, alpha=c.one_minus_beta1)
    exp_avg_sq.mul_(c.beta2).addcmul_(grad, grad, value=c.one_minus_beta2)
    denominator = exp_avg_sq.sqrt().mul_(c.root_correction).add_(c.eps)
    master.mul_(c.decay).addcdiv_(exp_avg, denominator, value=-c.step_size)
    if weight is not None:
        weight.copy_(master)


def squared_norm(flat: Tensor) -> Tensor:
    """The sum of squares of a 1-D tensor, in float64 and in fixed rows."""
    total = flat.new_zeros((), dtype=torch.float64)
    for chunk in flat.split(CHUNK):
        squares = chunk.double().square()
        whole = len(squares) - len(squares) % _ROW
        total += squares[:whole].view(-1, _ROW).sum(dim=1).sum() + squares[whole:].sum()
    return total
