"""Making a matrix nearly orthogonal, with nothing but matrix products.

With R = X Xᵀ, the step X ← (a + b R + c R²) X keeps the singular vectors of X and maps each
singular value s to a s + b s³ + c s⁵. Five steps take all but the smallest from (0, 1] to about 1.

The functions take a matrix or a stack of them, with no more rows than columns and a norm of at
most 1. They work in its dtype.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

COEFFICIENTS = (3.4445, -4.7750, 2.0315)
STEPS = 5
_GRAM_RUNS = (2, 3)
"""Rounding errors in R grow with each step, so R is formed anew from X after the first two."""


def standard(x: Tensor, coefficients: Sequence[float] = COEFFICIENTS, steps: int = STEPS) -> Tensor:
    a, b, c = coefficients
    for _ in range(steps):
        r = x @ x.mT
        x = _times(a, _times(b, r, r, c), x)
    return x


def gram(x: Tensor) -> Tensor:
    """The same steps on the small R alone, whose factors are then applied to the wide X at once."""
    if x.shape[-2] == x.shape[-1]:
        return standard(x)
    a, b, c = COEFFICIENTS
    for steps in _GRAM_RUNS:
        r = x @ x.mT
        z = _times(b, r, r, c)
        product = z.clone()
        product.diagonal(dim1=-2, dim2=-1).add_(a)
        for _ in range(steps - 1):
            r = _times(a, z, _times(a, z, r))  # polynomials in R commute
            z = _times(b, r, r, c)
            product = _times(a, z, product)
        x = product @ x
    return x


def cost(rows: int, columns: int, uses_gram: bool, steps: int = STEPS) -> int:
    """Count the multiplications for one matrix."""
    short, long = sorted((rows, columns))
    if uses_gram and short < long:
        return sum(2 * short**2 * long + (4 * run - 3) * short**3 for run in _GRAM_RUNS)
    return steps * (2 * short**2 * long + short**3)


def _times(a: float, z: Tensor, y: Tensor, c: float = 1.0) -> Tensor:
    """Return (a + c Z) Y, rounded once."""
    return (torch.addmm if y.dim() == 2 else torch.baddbmm)(y, z, y, beta=a, alpha=c)
