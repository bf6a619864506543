"""One parameter in a step, and the arithmetic of Adam that all three optimizers share.

Options that a compressed optimizer adds to the groups of the plain one that it extends.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from zeroimpl.sharding.parameters.info import ParamInfo

VARIANCE_STEPS = "variance_steps"
"""In a parameter's state: how many gradients `exp_avg_sq` has seen, if that is not `step`."""


def variance_steps(state: dict[str, Any]) -> int:
    return int(state.get(VARIANCE_STEPS, state.get("step", 0)))


@dataclass
class ParamStep:
    """Its tensors are flat, whole and on the device."""

    info: ParamInfo
    group: dict[str, Any]
    state: dict[str, Any]
    """The optimizer's, for the scalars."""
    tensors: dict[str, Tensor]

    @property
    def master(self) -> Tensor:
        return self.tensors["master"]

    @property
    def momentum(self) -> Tensor:
        return self.tensors["exp_avg"]

    @property
    def variance(self) -> Tensor:
        return self.tensors["exp_avg_sq"]

    @property
    def lr(self) -> float:
        return float(self.group["lr"])

    @property
    def betas(self) -> tuple[float, float]:
        return float(self.group["betas"][0]), float(self.group["betas"][1])

    @property
    def decay(self) -> float:
        """What weight decay multiplies the weights by."""
        return 1 - self.lr * self.group["weight_decay"]

    @property
    def momentum_bias(self) -> float:
        return self.bias(self.betas[0], self.state["step"])

    def live(self) -> Tensor:
        """An element that has never had a gradient must get no momentum: it would divide by eps."""
        return self.variance.sign()

    def denominator(self) -> Tensor:
        return self.root(self.variance, variance_steps(self.state))

    def root(self, variance: Tensor, steps: int) -> Tensor:
        return (variance / self.bias(self.betas[1], steps)).sqrt_().add_(self.group["eps"])

    def direction(self) -> Tensor:
        """Adam's update, for a learning rate of 1."""
        return self.over(self.momentum, self.denominator()).div_(self.momentum_bias)

    def over(self, values: Tensor, denominator: Tensor) -> Tensor:
        if not self.group["eps"]:
            denominator = denominator.clamp(min=torch.finfo(denominator.dtype).tiny)
        return self.live().mul_(values).div_(denominator)

    def next_momentum(self, grad: Tensor) -> Tensor:
        return self.momentum.lerp(grad, 1 - self.betas[0])

    def add_square(self, variance: Tensor, grad: Tensor) -> None:
        variance.mul_(self.betas[1]).addcmul_(grad, grad, value=1 - self.betas[1])

    def update_moments(self, grad: Tensor) -> None:
        self.momentum.lerp_(grad, 1 - self.betas[0])
        self.add_square(self.variance, grad)
        self.state[VARIANCE_STEPS] += 1

    def adam_update(self) -> None:
        self.master.mul_(self.decay).sub_(self.direction(), alpha=self.lr)

    def bias(self, beta: float, steps: int) -> float:
        return 1 - beta**steps if self.group["bias_correction"] else 1.0


class MoreOptions(Optimizer, ABC):
    """They lie in the groups, so the ranks compare them and checkpoints hold them."""

    _more: Mapping[str, Any] = {}

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        self.defaults.update({k: v for k, v in self._more.items() if k not in self.defaults})
        group = {**self.defaults, **param_group}
        if not group.get("adam_w_mode", True):
            raise ValueError(
                f"{type(self).__name__} only has decoupled weight decay. Remove adam_w_mode."
            )
        self._check(group)
        super().add_param_group(param_group)
        if any(param.is_complex() for param in param_group["params"]):
            self.param_groups.pop()
            raise ValueError("A complex parameter has no sign to send. Store it with view_as_real.")

    @abstractmethod
    def _check(self, group: Mapping[str, Any]) -> None:
        """Raise unless a group's values of the added options can be used."""


def require_counts(group: Mapping[str, Any], *names: str) -> None:
    for name in names:
        if not isinstance(group[name], int) or group[name] < 1:
            raise ValueError(f"{name} must be a whole number of at least 1, got {group[name]!r}.")
