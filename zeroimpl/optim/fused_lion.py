"""Lion on the one-pass kernel, as an ordinary `torch.optim.Optimizer`."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor
from torch.optim.optimizer import ParamsT

from zeroimpl.kernels import LionSettings
from zeroimpl.optim.fused_optimizer import FusedOptimizer, Kind


def lion_settings(group: Mapping[str, Any]) -> LionSettings:
    beta1, beta2 = group["betas"]
    return LionSettings(
        lr=float(group["lr"]),
        beta1=float(beta1),
        beta2=float(beta2),
        weight_decay=float(group["weight_decay"]),
        maximize=bool(group.get("maximize", False)),
    )


class FusedLion(FusedOptimizer):
    """Moves each weight by `lr` against the sign of its momentum, with decoupled weight decay.

    The defaults are DeepSpeed's.
    """

    _kind = Kind(lion_settings, "exp_avg", None)

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        weight_decay: float = 0.0,
        *,
        maximize: bool = False,
        fp32_optimizer_states: bool = True,
    ) -> None:
        defaults = {"lr": lr, "betas": betas, "weight_decay": weight_decay, "maximize": maximize}
        super().__init__(params, defaults, fp32_optimizer_states)
