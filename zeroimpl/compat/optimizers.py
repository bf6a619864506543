"""DeepSpeed's optimizer classes, with its argument names and order, over zeroimpl's fused ones.

DeepSpeed has a GPU class and a CPU class of each. In zeroimpl the config decides where the state is
stored, so `FusedAdam` and `DeepSpeedCPUAdam` are the same optimizer, as are the two Lions.
"""

from collections.abc import Mapping
from typing import Any

from torch import Tensor
from torch.optim.optimizer import ParamsT

from zeroimpl.kernels import Buffers
from zeroimpl.optim.optimizers import fused
from zeroimpl.optim.optimizers.fused import ADAGRAD, FusedOptimizer
from zeroimpl.optim.optimizers.fused_updater import fusable
from zeroimpl.optim.sharded_optimizer import ShardedOptimizer


class _MatchesConfigBuilt(type):
    """A metaclass that makes `isinstance(optimizer, FusedAdam)` true of what a config has built.

    Scripts make that test on the result of `initialize`. In DeepSpeed, at stage 0 in fp32, that is
    a bare `FusedAdam`. Here it is zeroimpl's class of the same name inside a `ShardedOptimizer`.
    """

    def __instancecheck__(cls, instance: Any) -> bool:
        if cls not in _CONFIG_BUILT:
            return super().__instancecheck__(instance)
        inner = instance.optimizer if isinstance(instance, ShardedOptimizer) else instance
        return type(inner) is _CONFIG_BUILT[cls] or super().__instancecheck__(inner)


class _SetsGradNone(FusedOptimizer, metaclass=_MatchesConfigBuilt):
    """Adds DeepSpeed's `set_grad_none` attribute, the default for `zero_grad`'s `set_to_none`."""

    set_grad_none = True

    def zero_grad(self, set_to_none: bool | None = None) -> None:
        super().zero_grad(self.set_grad_none if set_to_none is None else set_to_none)


@fusable
class FusedAdam(fused.FusedAdam, _SetsGradNone):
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
        super().__init__(
            model_params, lr, bias_correction, betas, eps, adamw_mode, weight_decay, amsgrad
        )
        self.fp32_optimizer_states = fp32_optimizer_states

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        # Under offload, Accelerate hands this class the groups of whatever optimizer it was given.
        # Those of torch's optimizers have "maximize", and only Adam's have one of the other keys.
        if "maximize" in param_group and not param_group.keys() & {"amsgrad", "adam_w_mode"}:
            raise ValueError(
                "DeepSpeedCPUAdam was given the groups of an optimizer that is not Adam, and "
                "would run Adam on them. To keep that optimizer under Accelerate, set "
                "zero_force_ds_cpu_optimizer to false."
            )
        super().add_param_group(param_group)


@fusable
class DeepSpeedCPUAdagrad(FusedOptimizer):
    _kind = ADAGRAD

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
        defaults = {"lr": lr, "eps": eps, "weight_decay": weight_decay, "lr_decay": 0.0}
        super().__init__(model_params, defaults, fp32_optimizer_states)

    def _buffers(self, param: Tensor, grad: Tensor, group: Mapping[str, Any]) -> Buffers:
        return super()._buffers(param, grad.to_dense(), group)  # DeepSpeed's takes sparse ones.


@fusable
class FusedLion(fused.FusedLion, _SetsGradNone):
    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        weight_decay: float = 0.0,
        set_grad_none: bool = True,
    ) -> None:
        super().__init__(params, lr, betas, weight_decay)
        self.set_grad_none = set_grad_none


@fusable
class DeepSpeedCPULion(FusedLion):
    def __init__(
        self,
        model_params: ParamsT,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        weight_decay: float = 0.0,
        fp32_optimizer_states: bool = True,
        *,
        adamw_mode: bool = False,  # from Accelerate, as above
    ) -> None:
        if adamw_mode:
            raise ValueError("adamw_mode is a variant of Adam. Lion's weight decay is decoupled.")
        super().__init__(model_params, lr, betas, weight_decay)
        self.fp32_optimizer_states = fp32_optimizer_states


_CONFIG_BUILT: dict[type, type] = {FusedAdam: fused.FusedAdam, FusedLion: fused.FusedLion}
