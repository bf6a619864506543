"""1-bit Adam: plain Adam until `freeze_step`, then a frozen variance and a compressed momentum.

Freezing the variance makes the update linear in the momentum, which error feedback requires.
"""

from typing import Any

from torch import Tensor
from torch.optim.optimizer import ParamsT

from zeroimpl.config.values import Flag, PositiveCount
from zeroimpl.optim.onebit.param_step import ParamStep, variance_steps
from zeroimpl.optim.onebit.updater import CompressedOptimizer, CompressedUpdater
from zeroimpl.optim.optimizers.fused import FusedAdam


class OneBitAdam(CompressedOptimizer, FusedAdam):
    """1-bit Adam in an engine at stage 0, and AdamW anywhere else.

    Args:
        freeze_step: the number of uncompressed steps, after which the variance is frozen.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        *,
        bias_correction: Flag = True,
        freeze_step: PositiveCount = 100_000,
    ) -> None:
        self._added_defaults = {"freeze_step": freeze_step}
        super().__init__(params, lr, betas, eps, weight_decay, bias_correction=bias_correction)


class OneBitAdamUpdater(CompressedUpdater):
    def is_exact(self, state: dict[str, Any], group: dict[str, Any]) -> bool:
        return variance_steps(state) < group["freeze_step"]

    def apply_mean(self, param: ParamStep, mean: Tensor) -> None:
        param.momentum.copy_(mean)
        param.adam_update()
