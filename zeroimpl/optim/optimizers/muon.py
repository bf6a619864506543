"""Muon for a model's hidden matrices and Adam for the rest, as one ordinary optimizer.

Muon replaces a matrix's momentum by a nearly orthogonal matrix before it subtracts it. It gets
there by the Newton-Schulz iteration, which needs only matrix products. With R = X Xᵀ, the step

    X ← (a + b R + c R²) X

keeps the singular vectors of X, and maps each singular value s to a s + b s³ + c s⁵. Five steps
take all but the smallest singular values from (0, 1] to about 1.

The iterations take a matrix or a stack of matrices, with no more rows than columns and a norm of at
most 1, and work in its dtype. `muon_updater.py` runs this optimizer on shards.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import ParamsT

from zeroimpl.optim.optimizers.common import Group, check_options, run_closure, with_gradients

# The Newton-Schulz iteration

COEFFICIENTS = (3.4445, -4.7750, 2.0315)
STEPS = 5
_GRAM_RUNS = (2, 3)
"""The Gram iteration's five steps, in two runs. R is recomputed between them to limit rounding."""


def newton_schulz(x: Tensor, abc: Sequence[float] = COEFFICIENTS, steps: int = STEPS) -> Tensor:
    a, b, c = abc
    for _ in range(steps):
        r = x @ x.mT
        x = _times(a, _times(b, r, r, c), x)
    return x


def newton_schulz_gram(x: Tensor) -> Tensor:
    """Take the same steps on the small square R alone, then apply their product to the wide X."""
    if x.shape[-2] == x.shape[-1]:
        return newton_schulz(x)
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


def newton_schulz_cost(rows: int, columns: int, uses_gram: bool, steps: int = STEPS) -> int:
    """Count the scalar multiplications that the iteration takes for one matrix."""
    short, long = sorted((rows, columns))
    if uses_gram and short < long:
        return sum(2 * short**2 * long + (4 * run - 3) * short**3 for run in _GRAM_RUNS)
    return steps * (2 * short**2 * long + short**3)


def _times(a: float, z: Tensor, y: Tensor, c: float = 1.0) -> Tensor:
    """Return (a + c Z) Y, as one operation that rounds once."""
    return (torch.addmm if y.dim() == 2 else torch.baddbmm)(y, z, y, beta=a, alpha=c)


# The optimizer

MARK = "use_muon"
"""The attribute of a parameter, or the key of a group, that chooses between Muon and Adam."""
_NAMES_FOR_ADAM = ("embed", "lm_head")
_DEFAULT_RATES = {True: 0.02, False: 3e-4}


def mark_for_muon(model: nn.Module) -> None:
    """Set `use_muon` wherever it is unset: true for matrices, except embeddings and the head."""
    named = list(model.named_parameters(remove_duplicate=False))
    for_adam = {p for name, p in named if any(word in name.lower() for word in _NAMES_FOR_ADAM)}
    for module in model.modules():
        if isinstance(module, nn.Embedding | nn.EmbeddingBag):
            for_adam.update(module.parameters())
    for _, param in named:
        vars(param).setdefault(MARK, param.dim() >= 2 and param not in for_adam)


class MuonWithAuxAdam(Optimizer):
    """Muon and Adam in one optimizer. It splits each group in two, by `use_muon`.

    The learning rate is the group's own `lr`, or else `muon_lr` or `adam_lr`, or else `lr`. Muon's
    momentum and Adam's first moment are both called `exp_avg`, so that they share a unit's shard.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float | None = None,
        momentum: float = 0.95,
        weight_decay: float = 0.0,
        ns_method: Literal["gram", "standard"] = "gram",
        betas: tuple[float, float] = (0.9, 0.95),
        eps: float = 1e-10,
        *,
        muon_lr: float | None = None,
        adam_lr: float | None = None,
        adam_w_mode: bool = True,
        per_head_muon: bool = False,
    ) -> None:
        if per_head_muon:
            raise ValueError("Muon works on whole matrices here. Leave per_head_muon out.")
        defaults = {
            "lr": lr,
            "momentum": momentum,
            "weight_decay": weight_decay,
            "ns_method": ns_method,
            "betas": betas,
            "eps": eps,
            "adam_w_mode": adam_w_mode,
        }
        self._rates = {
            half: next(rate for rate in (own, lr, _DEFAULT_RATES[half]) if rate is not None)
            for half, own in ((True, muon_lr), (False, adam_lr))
        }
        for rate in self._rates.values():
            _check_group({**defaults, "lr": rate})
        super().__init__(params, {**defaults, "lr": self._rates[True]})

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_rates": self._rates}

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        given = param_group["params"]
        if isinstance(given, set):
            raise TypeError("A set has another order in every run. Pass the parameters as a list.")
        members = [given] if isinstance(given, Tensor) else list(given)
        marks = [_uses_muon(m[1] if isinstance(m, tuple) else m, param_group) for m in members]
        _check_group({**self.defaults, **param_group})
        for half in (True, False):
            if params := [m for m, mark in zip(members, marks, strict=True) if mark == half]:
                group = {"lr": self._rates[half], **param_group, MARK: half, "params": params}
                super().add_param_group(group)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update every parameter that has a gradient, and return what `closure` returns."""
        loss = run_closure(closure)
        for group, param, grad in with_gradients(self):
            if grad.layout is not torch.strided:
                raise RuntimeError("Muon needs dense gradients. Build the layer with sparse=False.")
            (_muon if group[MARK] else _adam)(group, param, grad, self.state[param])
        return loss


def matrices_in(shape: Sequence[int]) -> tuple[int, int, int]:
    """Return how many matrices a shape holds, and their rows and columns.

    The 4-D weight of a convolution is one matrix, with a row for each filter.
    """
    if len(shape) == 4:
        return 1, shape[0], math.prod(shape[1:])
    return math.prod(shape[:-2]), shape[-2], shape[-1]


def aspect_scale(rows: int, columns: int) -> float:
    """Return the factor that gives a tall orthogonal matrix's rows the norm of a wide one's."""
    return math.sqrt(max(1, rows / columns))


def orthogonalized(tensor: Tensor, method: str) -> Tensor:
    """Orthogonalize each matrix in a tensor. A CPU stays in fp32, since 16 bits are slow there."""
    _, rows, columns = matrices_in(tensor.shape)
    x = tensor.reshape(-1, rows, columns).to(torch.promote_types(tensor.dtype, torch.float32))
    x = x / (torch.linalg.matrix_norm(x, keepdim=True) + 1e-7)
    if not x.is_cpu:
        x = x.to(torch.float16 if method == "gram" else torch.bfloat16)
    iterate = newton_schulz_gram if method == "gram" else newton_schulz
    return (iterate(x.mT).mT if rows > columns else iterate(x)).reshape(tensor.shape)


@torch.no_grad()
def _muon(group: Group, param: Tensor, grad: Tensor, state: dict[str, Any]) -> None:
    if not state:
        state["exp_avg"] = torch.zeros_like(param)
    rate, beta = float(group["lr"]), group["momentum"]
    direction = grad.lerp(state["exp_avg"].lerp_(grad, 1 - beta), beta)
    if param.numel():
        scale = aspect_scale(*matrices_in(param.shape)[1:])
        param.mul_(1 - rate * group["weight_decay"])
        param.sub_(orthogonalized(direction, group["ns_method"]), alpha=rate * scale)


@torch.no_grad()
def _adam(group: Group, param: Tensor, grad: Tensor, state: dict[str, Any]) -> None:
    if not state:
        state.update(step=0, exp_avg=torch.zeros_like(param), exp_avg_sq=torch.zeros_like(param))
    state["step"] = step = int(state["step"]) + 1
    rate, (beta1, beta2) = float(group["lr"]), group["betas"]
    if group["adam_w_mode"]:
        param.mul_(1 - rate * group["weight_decay"])
    else:
        grad = grad.add(param, alpha=group["weight_decay"])
    state["exp_avg"].lerp_(grad, 1 - beta1)
    state["exp_avg_sq"].lerp_(grad.square(), 1 - beta2)
    root = (state["exp_avg_sq"] / (1 - beta2**step)).sqrt_().add_(group["eps"])
    param.addcdiv_(state["exp_avg"], root, value=-rate / (1 - beta1**step))


def _uses_muon(param: Tensor, group: Group) -> bool:
    mark = group.get(MARK, getattr(param, MARK, None))
    if param.is_complex():
        raise ValueError("Muon takes no complex parameters. Store them with view_as_real.")
    if mark is None and param.dim() >= 2:
        raise ValueError(
            f"A parameter of shape {tuple(param.shape)} could be for Muon or for Adam. Call "
            "zeroimpl.mark_for_muon(model) first, or set use_muon on the parameter or "
            "in its group."
        )
    if mark and param.dim() < 2:
        raise ValueError(
            f"use_muon is set for a parameter of shape {tuple(param.shape)}, but Muon needs a "
            "matrix. Leave that parameter to Adam."
        )
    return bool(mark)


def _check_group(group: Group) -> None:
    check_options(group)
    if not 0 <= group["momentum"] < 1:
        raise ValueError(f"momentum must be in [0, 1), got {group['momentum']}.")
    if group["ns_method"] not in ("gram", "standard"):
        raise ValueError(f'ns_method must be "gram" or "standard", got {group["ns_method"]!r}.')
