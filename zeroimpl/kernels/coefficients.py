"""From Adam's settings to the numbers that one update multiplies by."""

import math
from typing import NamedTuple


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


class AdamCoefficients(NamedTuple):
    """The struct of the same name in csrc/adam.h, in double precision."""

    grad_scale: float
    l2: float
    decay: float
    beta1: float
    one_minus_beta1: float
    beta2: float
    one_minus_beta2: float
    root_correction: float
    eps: float
    step_size: float


def adam_coefficients(settings: AdamSettings, step: int, grad_scale: float) -> AdamCoefficients:
    """The coefficients of update number `step`, counted from 1."""
    lr, beta1, beta2, eps, weight_decay, decoupled, bias_correction, maximize = settings
    if step < 1:
        raise ValueError(f"Steps are counted from 1, got {step}.")
    if not (0 <= beta1 < 1 and 0 <= beta2 < 1):
        raise ValueError(f"betas must be in [0, 1), got {(beta1, beta2)}.")
    return AdamCoefficients(
        grad_scale=-grad_scale if maximize else grad_scale,
        l2=0.0 if decoupled else weight_decay,
        decay=1 - lr * weight_decay if decoupled else 1.0,
        beta1=beta1,
        one_minus_beta1=1 - beta1,
        beta2=beta2,
        one_minus_beta2=1 - beta2,
        root_correction=1 / math.sqrt(1 - beta2**step) if bias_correction else 1.0,
        eps=eps,
        step_size=lr / (1 - beta1**step) if bias_correction else lr,
    )
