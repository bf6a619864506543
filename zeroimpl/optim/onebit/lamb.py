"""1-bit LAMB: plain LAMB until `freeze_step`, then a frozen variance and a compressed momentum.

A trust ratio computed from a compressed momentum would be noise. So the warm-up keeps a running
average of the ratio, `coeff`, and later steps use `coeff * factor` in its place. To find the
factor, they keep updating a fresh variance, from the gradients that the changes in the momentum
imply. The factor is the largest ratio of the frozen variance's root to the fresh one's, within
bounds.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.linalg import vector_norm
from torch.optim import Optimizer
from torch.optim.optimizer import ParamsT

from zeroimpl.config.values import Flag, Fraction, NonNegative, PositiveCount
from zeroimpl.optim.onebit.param_step import ParamStep, variance_steps
from zeroimpl.optim.onebit.updater import CompressedOptimizer, CompressedUpdater
from zeroimpl.optim.optimizers.common import Group, check_options
from zeroimpl.optim.optimizers.lamb import Lamb
from zeroimpl.optim.tiles import UpdateWork
from zeroimpl.sharding.unit import Unit

FRESH, COEFF, FACTOR = "exp_avg_sq_fresh", "coeff", "factor"


class OneBitLamb(CompressedOptimizer, Lamb):
    """1-bit LAMB in an engine at stage 0, and LAMB anywhere else.

    Args:
        max_coeff, min_coeff: the bounds of the trust ratio.
        freeze_step: the number of uncompressed steps, after which the variance is frozen.
        coeff_beta: the decay of the warm-up's running average of the trust ratio.
        factor_max, factor_min: the bounds of the factor on that average.
        factor_threshold: the largest relative change of the factor in one step.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        *,
        bias_correction: Flag = True,
        eps_inside_sqrt: Flag = False,
        max_coeff: NonNegative = 10.0,
        min_coeff: NonNegative = 0.01,
        freeze_step: PositiveCount = 100_000,
        coeff_beta: Fraction = 0.9,
        factor_max: NonNegative = 4.0,
        factor_min: NonNegative = 0.5,
        factor_threshold: NonNegative = 0.1,
    ) -> None:
        self._added_defaults = {
            "freeze_step": freeze_step,
            "coeff_beta": coeff_beta,
            "factor_max": factor_max,
            "factor_min": factor_min,
            "factor_threshold": factor_threshold,
        }
        bounds = {"max_coeff": max_coeff, "min_coeff": min_coeff}
        super().__init__(
            params, lr, bias_correction, betas, eps, eps_inside_sqrt, weight_decay, **bounds
        )

    def _check_added_options(self, group: Group) -> None:
        super()._check_added_options(group)
        if not 0 <= group["coeff_beta"] < 1:
            raise ValueError(f"coeff_beta must be in [0, 1), got {group['coeff_beta']}.")
        if not 0 < group["factor_min"] <= group["factor_max"]:
            raise ValueError(
                "factor_min must be above 0 and at most factor_max, got "
                f"{group['factor_min']} and {group['factor_max']}."
            )
        check_options(group, "factor_threshold")


class OneBitLambUpdater(CompressedUpdater):
    """Runs `OneBitLamb` for the step: exact LAMB until `freeze_step`, and compressed after it."""

    def __init__(self, optimizer: Optimizer) -> None:
        super().__init__(optimizer)
        self._scalars: list[tuple[dict[str, Any], str, Tensor]] = []
        """(state, key, value on the device), which `finish` reads back with a single wait."""

    def extra_state_per_weight(self, replicas: int) -> float:
        return (
            super().extra_state_per_weight(replicas) + 1
        )  # `sample_state` lacks the fresh variance

    def add(self, unit: Unit) -> None:
        self.state.shard(unit, FRESH, unit.master.dtype)
        super().add(unit)

    def prepare(self, unit: Unit, positions: Mapping[int, int]) -> None:
        super().prepare(unit, positions)
        for index in positions:
            if FRESH not in (state := self.state.of(unit, index)):
                state[FRESH] = self.state.zeros(unit, index, FRESH)

    def is_exact(self, state: dict[str, Any], group: dict[str, Any]) -> bool:
        return COEFF not in state or variance_steps(state) < group["freeze_step"]

    def exact_step(self, param: ParamStep, grad: Tensor) -> None:
        group, state = param.group, param.state
        param.update_moments(grad)
        param.tensors[FRESH].copy_(param.variance)
        update = _update(param)
        weight_norm, update_norm = vector_norm(param.master), vector_norm(update)
        ratio = (weight_norm / update_norm).clamp(group["min_coeff"], group["max_coeff"])
        ratio = torch.where((weight_norm > 0) & (update_norm > 0), ratio, 1)
        param.master.sub_(update.mul_(ratio), alpha=_rate(param))
        beta, average = group["coeff_beta"], state.get(COEFF, ratio * group["bias_correction"])
        self._scalars.append((state, COEFF, beta * average + (1 - beta) * ratio))

    def apply_mean(self, param: ParamStep, mean: Tensor) -> None:
        group, state, beta = param.group, param.state, param.betas[0]
        fresh = param.tensors[FRESH]
        param.add_square(fresh, (mean - beta * param.momentum) / (1 - beta))
        param.momentum.copy_(mean)
        factor = param.divide(param.denominator(), param.root(fresh, state["step"])).max()
        last, change = state.get(FACTOR, 1.0), group["factor_threshold"]
        factor = factor.clamp(group["factor_min"], group["factor_max"])
        factor = factor.clamp(last * (1 - change), last * (1 + change))
        param.master.sub_(_update(param).mul_(factor), alpha=_rate(param) * state[COEFF])
        self._scalars.append((state, FACTOR, factor))

    def finish(self, work: UpdateWork) -> None:
        if self._scalars:
            values = torch.stack([value.double() for _, _, value in self._scalars]).tolist()
            for (state, key, _), value in zip(self._scalars, values, strict=True):
                state[key] = value
            self._scalars.clear()
        super().finish(work)


def _update(param: ParamStep) -> Tensor:
    variance, eps = param.variance, param.group["eps"]
    root = (variance + eps).sqrt_() if param.group["eps_inside_sqrt"] else variance.sqrt() + eps
    update = param.divide(param.momentum, root)
    return update.add_(param.master, alpha=param.group["weight_decay"])


def _rate(param: ParamStep) -> float:
    """Return the rate. As in `Lamb`, it has the bias correction, which the ratio would cancel."""
    variance_bias = param.bias(param.betas[1], param.state["step"])
    return param.lr * variance_bias**0.5 / param.momentum_bias
