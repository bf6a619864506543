"""1-bit LAMB: LAMB until `freeze_step`, then a frozen variance and a compressed momentum.

A trust ratio taken from a compressed momentum would be noise. So the warm-up keeps its average,
the coefficient. From then on a fresh variance is kept beside the frozen one, of the gradients that
the momentum implies, and how the two compare is a factor on that coefficient.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.linalg import vector_norm
from torch.optim import Optimizer
from torch.optim.optimizer import ParamsT

from zeroimpl.config.values import Flag, Fraction, NonNegative, PositiveCount
from zeroimpl.optim.onebit.member import MoreOptions, ParamStep, require_counts, variance_steps
from zeroimpl.optim.onebit.updater import CompressedUpdater
from zeroimpl.optim.optimizers.lamb import Lamb
from zeroimpl.optim.updaters import Work
from zeroimpl.sharding.unit import Unit

FRESH, COEFF, FACTOR = "exp_avg_sq_fresh", "coeff", "factor"


class OneBitLamb(MoreOptions, Lamb):
    """Compresses in an engine at stage 0. Anywhere else it is LAMB.

    Args:
        max_coeff, min_coeff: the bounds of the trust ratio.
        freeze_step: the number of uncompressed steps, after which the variance is frozen.
        coeff_beta: how much of the average trust ratio a step of the warm-up keeps.
        factor_max, factor_min: the bounds of the factor on that average.
        factor_threshold: by what share of itself the factor may change in one step.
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
        self._more = {
            "freeze_step": freeze_step,
            "coeff_beta": coeff_beta,
            "factor_max": factor_max,
            "factor_min": factor_min,
            "factor_threshold": factor_threshold,
        }
        bounds = {"max_coeff": max_coeff, "min_coeff": min_coeff}
        Lamb.__init__(
            self, params, lr, bias_correction, betas, eps, eps_inside_sqrt, weight_decay, **bounds
        )

    def _check(self, group: Mapping[str, Any]) -> None:
        require_counts(group, "freeze_step")
        if not 0 <= group["coeff_beta"] < 1:
            raise ValueError(f"coeff_beta must be in [0, 1), got {group['coeff_beta']}.")
        if not 0 < group["factor_min"] <= group["factor_max"]:
            raise ValueError(
                "factor_min must be above 0 and at most factor_max, got "
                f"{group['factor_min']} and {group['factor_max']}."
            )
        if not group["factor_threshold"] >= 0:
            raise ValueError(
                f"factor_threshold must be at least 0, got {group['factor_threshold']}."
            )


class OneBitLambUpdater(CompressedUpdater):
    def __init__(self, optimizer: Optimizer) -> None:
        super().__init__(optimizer)
        self._scalars: list[tuple[dict[str, Any], str, Tensor]] = []
        """On their way from the device to the state, all at once."""

    def hidden_state(self, replicas: int) -> float:
        return super().hidden_state(replicas) + 1  # `sample_state` lacks the fresh variance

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

    def exact_step(self, member: ParamStep, grad: Tensor) -> None:
        group, state = member.group, member.state
        member.update_moments(grad)
        member.tensors[FRESH].copy_(member.variance)
        update = _update(member)
        weight_norm, update_norm = vector_norm(member.master), vector_norm(update)
        ratio = (weight_norm / update_norm).clamp(group["min_coeff"], group["max_coeff"])
        ratio = torch.where((weight_norm > 0) & (update_norm > 0), ratio, 1)
        member.master.sub_(update.mul_(ratio), alpha=_rate(member))
        beta, average = group["coeff_beta"], state.get(COEFF, ratio * group["bias_correction"])
        self._scalars.append((state, COEFF, beta * average + (1 - beta) * ratio))

    def accept(self, member: ParamStep, mean: Tensor) -> None:
        group, state, beta = member.group, member.state, member.betas[0]
        fresh = member.tensors[FRESH]
        member.add_square(fresh, (mean - beta * member.momentum) / (1 - beta))
        member.momentum.copy_(mean)
        factor = member.over(member.denominator(), member.root(fresh, state["step"])).max()
        last, change = state.get(FACTOR, 1.0), group["factor_threshold"]
        factor = factor.clamp(group["factor_min"], group["factor_max"])
        factor = factor.clamp(last * (1 - change), last * (1 + change))
        member.master.sub_(_update(member).mul_(factor), alpha=_rate(member) * state[COEFF])
        self._scalars.append((state, FACTOR, factor))

    def finish(self, work: Work) -> None:
        if self._scalars:
            values = torch.stack([value.double() for _, _, value in self._scalars]).tolist()
            for (state, key, _), value in zip(self._scalars, values, strict=True):
                state[key] = value
            self._scalars.clear()
        super().finish(work)


def _update(member: ParamStep) -> Tensor:
    variance, eps = member.variance, member.group["eps"]
    root = (variance + eps).sqrt_() if member.group["eps_inside_sqrt"] else variance.sqrt() + eps
    return member.over(member.momentum, root).add_(
        member.master, alpha=member.group["weight_decay"]
    )


def _rate(member: ParamStep) -> float:
    """As in `Lamb`, the bias correction is in the rate, where the trust ratio cannot cancel it."""
    return (
        member.lr * member.bias(member.betas[1], member.state["step"]) ** 0.5 / member.momentum_bias
    )
