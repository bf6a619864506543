"""The pieces of Adam's arithmetic from which the three compressed optimizers are built."""

from typing import Any

import torch
from torch import Tensor

from zeroimpl.optim.optimizers.common import Group
from zeroimpl.sharding.parameters.info import ParamInfo

State = dict[str, Any]
"""A parameter's entry in `optimizer.state`."""

VARIANCE_STEPS = "variance_steps"
"""The state key that counts the gradients in `exp_avg_sq`. It stops when the variance is frozen."""


def variance_steps(state: dict[str, Any]) -> int:
    return int(state.get(VARIANCE_STEPS, state.get("step", 0)))


class ParamStep:
    """One parameter during a step, as flat views of its whole tensors on the device."""

    def __init__(self, info: ParamInfo, group: Group, state: State, tensors: dict[str, Tensor]):
        self.info, self.group, self.state, self.tensors = info, group, state, tensors
        self.master = tensors["master"]
        self.momentum, self.variance = tensors["exp_avg"], tensors["exp_avg_sq"]
        self.lr, self.betas = float(group["lr"]), [float(beta) for beta in group["betas"]]
        self.decay = 1 - self.lr * group["weight_decay"]
        """What weight decay multiplies the weights by."""

    @property
    def momentum_bias(self) -> float:
        return self.bias(self.betas[0], self.state["step"])

    def live(self) -> Tensor:
        """Return a mask that is 1 where an element has had a gradient, and 0 elsewhere.

        Compression would give the others a momentum too, which Adam would divide by eps alone.
        """
        return self.variance.sign()

    def denominator(self) -> Tensor:
        return self.root(self.variance, variance_steps(self.state))

    def root(self, variance: Tensor, steps: int) -> Tensor:
        return (variance / self.bias(self.betas[1], steps)).sqrt_().add_(self.group["eps"])

    def direction(self) -> Tensor:
        """Return Adam's update for a learning rate of 1."""
        return self.divide(self.momentum, self.denominator()).div_(self.momentum_bias)

    def divide(self, values: Tensor, denominator: Tensor) -> Tensor:
        """Return `values / denominator` for the live elements, and 0 for the others."""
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
        """Return the bias correction of a moving average that has seen `steps` values."""
        return 1 - beta**steps if self.group["bias_correction"] else 1.0
