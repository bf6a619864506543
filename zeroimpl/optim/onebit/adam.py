"""1-bit Adam: Adam until `freeze_step`, then a frozen variance and a compressed momentum.

With the variance frozen the update is linear in the momentum, as error feedback needs it to be.
"""

from collections.abc import Mapping
from typing import Any

from torch import Tensor
from torch.optim.optimizer import ParamsT

from zeroimpl.config.values import Flag, PositiveCount
from zeroimpl.optim.onebit.member import MoreOptions, ParamStep, require_counts, variance_steps
from zeroimpl.optim.onebit.updater import CompressedUpdater
from zeroimpl.optim.optimizers.fused import FusedAdam


class OneBitAdam(MoreOptions, FusedAdam):
    """Compresses in an engine at stage 0. Anywhere else it is AdamW.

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
        self._more = {"freeze_step": freeze_step}
        FusedAdam.__init__(
            self, params, lr, betas, eps, weight_decay, bias_correction=bias_correction
        )

    def _check(self, group: Mapping[str, Any]) -> None:
        require_counts(group, "freeze_step")


class OneBitAdamUpdater(CompressedUpdater):
    def is_exact(self, state: dict[str, Any], group: dict[str, Any]) -> bool:
        return variance_steps(state) < group["freeze_step"]

    def accept(self, member: ParamStep, mean: Tensor) -> None:
        member.momentum.copy_(mean)
        member.adam_update()
