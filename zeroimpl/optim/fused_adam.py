"""Adam and AdamW on the one-pass kernel, as an ordinary `torch.optim.Optimizer`."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor
from torch.optim.optimizer import ParamsT

from zeroimpl.kernels import AdamSettings
from zeroimpl.optim.fused_optimizer import FusedOptimizer, Kind


def adam_settings(group: Mapping[str, Any]) -> AdamSettings:
    """Read a parameter group of `FusedAdam`, `torch.optim.Adam` or `torch.optim.AdamW`."""
    for option in ("amsgrad", "differentiable"):
        if group.get(option):
            raise ValueError(f"The fused Adam kernel does not support {option}=True.")
    beta1, beta2 = group["betas"]
    decoupled_key = "decoupled_weight_decay" if "decoupled_weight_decay" in group else "adam_w_mode"
    return AdamSettings(
        lr=float(group["lr"]),
        beta1=float(beta1),
        beta2=float(beta2),
        eps=float(group["eps"]),
        weight_decay=float(group["weight_decay"]),
        decoupled=bool(group[decoupled_key]),
        bias_correction=bool(group.get("bias_correction", True)),
        maximize=bool(group.get("maximize", False)),
    )


class FusedAdam(FusedOptimizer):
    """AdamW, or with `adam_w_mode=False` Adam with L2 weight decay, in one pass over memory."""

    _kind = Kind(adam_settings, "exp_avg", "exp_avg_sq")

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        *,
        adam_w_mode: bool = True,
        bias_correction: bool = True,
        maximize: bool = False,
        fp32_optimizer_states: bool = True,
    ) -> None:
        defaults = {
            "lr": lr,
            "betas": betas,
            "eps": eps,
            "weight_decay": weight_decay,
            "adam_w_mode": adam_w_mode,
            "bias_correction": bias_correction,
            "maximize": maximize,
        }
        super().__init__(params, defaults, fp32_optimizer_states)
