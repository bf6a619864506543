"""From a parameter group's settings to the kernel's arguments: a `Rule` and its `Coefficients`.

Everything that is the same for all elements, such as Adam's bias correction, is computed here in
double precision. Each settings class has the `rule`, and a method `at` for the coefficients of a
step.
"""

import enum
import math
from typing import NamedTuple


class Rule(enum.IntEnum):
    """The update formulas of the kernel. The numbers are shared with csrc/update.h."""

    ADAM = 0
    LION = 1
    MOMENTUM = 2
    NESTEROV = 3
    ADAGRAD = 4
    SGD = 5

    @property
    def has(self) -> tuple[bool, bool]:
        """Whether the rule uses `exp_avg`, and whether it uses `exp_avg_sq`."""
        return self <= Rule.NESTEROV, self in (Rule.ADAM, Rule.ADAGRAD)


class Coefficients(NamedTuple):
    """The struct of the same name in csrc/update.h, which explains the fields."""

    grad_scale: float
    l2: float = 0.0
    decay: float = 1.0
    beta1: float = 0.0
    one_minus_beta1: float = 1.0
    beta2: float = 0.0
    one_minus_beta2: float = 1.0
    root_correction: float = 1.0
    eps: float = 0.0
    step_size: float = 0.0


class AdamSettings(NamedTuple):
    """The settings of one parameter group. `decoupled` weight decay makes it AdamW."""

    lr: float
    beta1: float
    beta2: float
    eps: float
    weight_decay: float
    decoupled: bool
    bias_correction: bool = True
    maximize: bool = False

    @property
    def rule(self) -> Rule:
        return Rule.ADAM

    def at(self, step: int, grad_scale: float) -> Coefficients:
        lr, beta1, beta2, eps, weight_decay, decoupled, bias_correction, _ = self
        l2, decay = (0.0, 1 - lr * weight_decay) if decoupled else (weight_decay, 1.0)
        return Coefficients(
            grad_scale,
            l2,
            decay,
            *_with_complements(beta1, beta2),
            root_correction=1 / math.sqrt(1 - beta2**step) if bias_correction else 1.0,
            eps=eps,
            step_size=lr / (1 - beta1**step) if bias_correction else lr,
        )


class LionSettings(NamedTuple):
    """The settings of one parameter group for Lion, whose weight decay is decoupled."""

    lr: float
    beta1: float
    beta2: float
    weight_decay: float = 0.0
    maximize: bool = False

    @property
    def rule(self) -> Rule:
        return Rule.LION

    def at(self, step: int, grad_scale: float) -> Coefficients:
        lr, beta1, beta2, weight_decay, _ = self
        betas = _with_complements(beta1, beta2)
        return Coefficients(grad_scale, 0.0, 1 - lr * weight_decay, *betas, step_size=lr)


class AdagradSettings(NamedTuple):
    """The settings of `torch.optim.Adagrad`. The kernel calls its sum of squares `exp_avg_sq`."""

    lr: float
    eps: float
    weight_decay: float = 0.0
    lr_decay: float = 0.0
    maximize: bool = False

    @property
    def rule(self) -> Rule:
        return Rule.ADAGRAD

    def at(self, step: int, grad_scale: float) -> Coefficients:
        step_size = self.lr / (1 + (step - 1) * self.lr_decay)
        return Coefficients(grad_scale, l2=self.weight_decay, eps=self.eps, step_size=step_size)


class SgdSettings(NamedTuple):
    """The settings of `torch.optim.SGD`. The momentum is `exp_avg`, and step 1 is not dampened."""

    lr: float
    momentum: float = 0.0
    dampening: float = 0.0
    weight_decay: float = 0.0
    nesterov: bool = False
    maximize: bool = False

    @property
    def rule(self) -> Rule:
        if not self.momentum:
            return Rule.SGD
        return Rule.NESTEROV if self.nesterov else Rule.MOMENTUM

    def at(self, step: int, grad_scale: float) -> Coefficients:
        return Coefficients(
            grad_scale,
            l2=self.weight_decay,
            beta1=self.momentum,
            one_minus_beta1=1 - self.dampening if step > 1 else 1.0,
            step_size=self.lr,
        )


Settings = AdamSettings | LionSettings | AdagradSettings | SgdSettings


def coefficients(settings: Settings, step: int, grad_scale: float) -> Coefficients:
    """Return the coefficients of update number `step`, counted from 1."""
    if step < 1:
        raise ValueError(f"Steps are counted from 1, got {step}.")
    return settings.at(step, -grad_scale if settings.maximize else grad_scale)


def _with_complements(beta1: float, beta2: float) -> tuple[float, float, float, float]:
    if not (0 <= beta1 < 1 and 0 <= beta2 < 1):
        raise ValueError(f"betas must be in [0, 1), got {(beta1, beta2)}.")
    return beta1, 1 - beta1, beta2, 1 - beta2
