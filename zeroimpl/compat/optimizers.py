"""DeepSpeed's optimizer classes, with their arguments in its order.

Where the state lies is the config's matter, so the two Adams are the same optimizer.
"""

import warnings
from typing import Any

import torch
from torch.optim.optimizer import ParamsT

from zeroimpl.optim import fused_adam
from zeroimpl.optim.fused import fusable


@fusable
class FusedAdam(fused_adam.FusedAdam):
    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        adam_w_mode: bool = True,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        set_grad_none: bool = True,
    ) -> None:
        if amsgrad:
            raise ValueError("The fused Adam has no amsgrad. Use torch.optim.AdamW for that.")
        switches = {"adam_w_mode": adam_w_mode, "bias_correction": bias_correction}
        super().__init__(params, lr, betas, eps, weight_decay, **switches)
        self.set_grad_none = set_grad_none

    def zero_grad(self, set_to_none: bool | None = None) -> None:
        super().zero_grad(self.set_grad_none if set_to_none is None else set_to_none)


@fusable
class DeepSpeedCPUAdam(FusedAdam):
    def __init__(
        self,
        model_params: ParamsT,
        lr: float = 1e-3,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        adamw_mode: bool = True,
        fp32_optimizer_states: bool = True,
    ) -> None:
        _require_fp32(fp32_optimizer_states)
        super().__init__(
            model_params, lr, bias_correction, betas, eps, adamw_mode, weight_decay, amsgrad
        )

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        # Under offload, Accelerate hands this class the groups of whatever optimizer it was given.
        if "maximize" in param_group and not param_group.keys() & _ONLY_ADAMS:
            warnings.warn(
                "DeepSpeedCPUAdam was given the groups of an optimizer that is not Adam, and "
                "will run Adam on them. To keep that optimizer under Accelerate, set "
                "zero_force_ds_cpu_optimizer to false.",
                stacklevel=1,
            )
        super().add_param_group(param_group)


_ONLY_ADAMS = ("amsgrad", "adam_w_mode")


class DeepSpeedCPUAdagrad(torch.optim.Adagrad):
    def __init__(
        self,
        model_params: ParamsT,
        lr: float = 1e-2,
        eps: float = 1e-10,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        fp32_optimizer_states: bool = True,
        *,
        adamw_mode: bool = False,  # Accelerate passes this to every optimizer that it swaps in
    ) -> None:
        if amsgrad or adamw_mode:
            raise ValueError("amsgrad and adamw_mode are variants of Adam, and not of Adagrad.")
        _require_fp32(fp32_optimizer_states)
        super().__init__(model_params, lr, weight_decay=weight_decay, eps=eps)


def _require_fp32(fp32_optimizer_states: bool) -> None:
    if not fp32_optimizer_states:
        raise ValueError(
            "zeroimpl does not have 16-bit optimizer state. Leave fp32_optimizer_states out."
        )
