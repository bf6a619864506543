"""An ordinary `torch.optim.Optimizer` on the one-pass kernel, for any of the kernel's rules.

Adam and AdamW on the one-pass kernel, as an ordinary `torch.optim.Optimizer`.

Lion on the one-pass kernel, as an ordinary `torch.optim.Optimizer`.

Those of torch's optimizers whose result the one-pass kernel gives, with their own state keys.
"""

from collections.abc import Callable, Mapping
from itertools import chain
from typing import Any, ClassVar, NamedTuple, overload

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import ParamsT

from zeroimpl.kernels import (
    AdagradSettings,
    AdamSettings,
    Buffers,
    LionSettings,
    Settings,
    SgdSettings,
    fused_step_many,
)


class FusedKind(NamedTuple):
    """How a family of optimizers maps onto the kernel."""

    settings: Callable[[Mapping[str, Any]], Settings]
    """Reads a parameter group."""
    exp_avg: str | None
    exp_avg_sq: str | None
    """The keys under which it keeps the kernel's two arrays of state."""

    def keys(self, group: Mapping[str, Any]) -> list[str]:
        """Those that the parameters of a group have."""
        pairs = zip((self.exp_avg, self.exp_avg_sq), self.settings(group).rule.has, strict=True)
        return [key for key, has in pairs if key and has]

    def arrays(self, state: Mapping[str, Tensor]) -> tuple[Tensor | None, Tensor | None]:
        first, second = (state.get(key) if key else None for key in (self.exp_avg, self.exp_avg_sq))
        return first, second


def initial_state(optimizer: Optimizer, group: Mapping[str, Any], dtype: torch.dtype) -> complex:
    """What each element of state starts from. torch's Adagrad ignores the group's own value."""
    key = "initial_accumulator_value"
    value = optimizer.defaults.get(key, group.get(key, 0))
    return complex(value, value) if dtype.is_complex else value


def require_real(param: Tensor) -> None:
    if param.is_complex():
        raise ValueError(
            "bf16 optimizer state cannot hold that of a complex parameter. Leave "
            "bf16.bf16_optimizer_states and fp32_optimizer_states out."
        )


class FusedOptimizer(Optimizer):
    """Updates all parameters in one pass over memory.

    A bf16 or fp16 parameter gets an fp32 master, so that updates too small for 16 bits still add
    up. Where such a parameter is edited between steps, the edit replaces the master. A parameter
    has no state until its first gradient. The state is as precise as the master, or without
    `fp32_optimizer_states` is bf16 and rounded stochastically.
    """

    _kind: ClassVar[FusedKind]
    fp32_optimizer_states = True

    def __init__(
        self, params: ParamsT, defaults: dict[str, Any], fp32_optimizer_states: bool
    ) -> None:
        self.fp32_optimizer_states = fp32_optimizer_states
        self._check_group(defaults)
        super().__init__(params, defaults)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "fp32_optimizer_states": self.fp32_optimizer_states}

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        self._check_group({**self.defaults, **param_group})
        super().add_param_group(param_group)
        params = param_group["params"]
        if len(set(params)) != len(params):
            self.param_groups.pop()
            raise ValueError("A parameter is listed twice in one group; list it once.")

    @overload
    def step(self, closure: None = None) -> None: ...

    @overload
    def step(self, closure: Callable[[], float]) -> float: ...

    def step(self, closure: Callable[[], float] | None = None) -> float | None:
        """Update every parameter that has a gradient, and return what `closure` returns."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        with torch.no_grad():
            self._update()
        return loss

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load the state of any optimizer of the same kind, such as one of torch's.

        The base class rounds state to each parameter's dtype. So the state is noted after the
        caller's pre-hooks, and put back in full precision before the caller's post-hooks.
        """
        saved: dict[str, Any] = {}
        with (
            self.register_load_state_dict_pre_hook(lambda _, final: saved.update(final)),
            self.register_load_state_dict_post_hook(lambda _: self._restore(saved), prepend=True),
        ):
            super().load_state_dict(state_dict)

    def _restore(self, saved: dict[str, Any]) -> None:
        keys = chain.from_iterable(group["params"] for group in saved["param_groups"])
        params = chain.from_iterable(group["params"] for group in self.param_groups)
        for key, param in zip(keys, params, strict=True):
            if not (state := saved["state"].get(key)):
                continue
            self.state[param]["step"] = int(state.get("step", 0))  # Other Lions count none.
            for name in state.keys() & {"master", self._kind.exp_avg, self._kind.exp_avg_sq}:
                dtype = _master_dtype(param) if name == "master" else self._state_dtype(param)
                self.state[param][name] = state[name].to(param.device, dtype, copy=True)

    def _update(self) -> None:
        params, updates = [], []
        copies: list[tuple[Tensor, Tensor]] = []
        for group in self.param_groups:
            settings = self._kind.settings(group)
            for param in group["params"]:
                if param.grad is not None:
                    buffers = _contiguous(self._buffers(param, param.grad, group), copies)
                    updates.append((buffers, settings, self.state[param]["step"] + 1))
                    params.append(param)
        fused_step_many(updates, keep_edits=True)
        for original, copy in copies:
            original.copy_(copy)
        for param in params:
            self.state[param]["step"] += 1

    def _buffers(self, param: Tensor, grad: Tensor, group: Mapping[str, Any]) -> Buffers:
        """The tensors of one parameter's update, with its state created on first use."""
        if grad.layout is not torch.strided:
            raise RuntimeError(
                f"{type(self).__name__} does not support sparse gradients. Build the layer with "
                "sparse=False, or give its weight to torch.optim.SparseAdam."
            )
        grad, state = grad.resolve_conj(), self.state[param]
        if "step" not in state:
            dtype = self._state_dtype(param)
            state["step"] = 0
            for key in self._kind.keys(group):
                state[key] = torch.full_like(param, initial_state(self, group, dtype), dtype=dtype)
        if param.dtype == _master_dtype(param):
            state.pop("master", None)  # Loaded from a run in lower precision.
            return Buffers(param, grad, *self._kind.arrays(state))
        if "master" not in state:
            state["master"] = param.to(_master_dtype(param))
        return Buffers(state["master"], grad, *self._kind.arrays(state), param)

    def _state_dtype(self, param: Tensor) -> torch.dtype:
        if self.fp32_optimizer_states:
            return _master_dtype(param)
        require_real(param)
        return torch.bfloat16

    def _check_group(self, group: Mapping[str, Any]) -> None:
        if isinstance(group["lr"], Tensor) and group["lr"].numel() != 1:
            raise ValueError("A tensor lr must have one element.")
        betas = group.get("betas", (0, 0))
        if len(betas) != 2 or not all(0 <= beta < 1 for beta in betas):
            raise ValueError(f"betas must be two numbers in [0, 1), got {betas}.")
        settings = self._kind.settings(group)
        for name in ("lr", "eps", "weight_decay", "lr_decay"):
            if not getattr(settings, name, 0) >= 0:
                raise ValueError(f"{name} must be at least 0, got {group[name]}.")


def _master_dtype(param: Tensor) -> torch.dtype:
    return torch.promote_types(param.dtype, torch.float32)


def _contiguous(buffers: Buffers, copies: list[tuple[Tensor, Tensor]]) -> Buffers:
    """The same elements as contiguous tensors; `copies` gains the (original, copy) to write back.

    Dimensions are put in the master's order in memory, so that a channels-last or transposed
    parameter needs no copy.
    """
    if all(tensor is None or tensor.is_contiguous() for tensor in buffers):
        return buffers
    order = buffers.master.dim_order()

    def writable(tensor: Tensor) -> Tensor:
        view = tensor.permute(order)
        if view.is_contiguous():
            return view
        copies.append((view, view.contiguous()))
        return copies[-1][1]

    return Buffers(
        writable(buffers.master),
        buffers.grad.permute(order).contiguous(),
        *(None if tensor is None else writable(tensor) for tensor in buffers[2:]),
    )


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

    _kind = FusedKind(adam_settings, "exp_avg", "exp_avg_sq")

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

    _kind = FusedKind(lion_settings, "exp_avg", None)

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


def _adagrad_settings(group: Mapping[str, Any]) -> AdagradSettings:
    return AdagradSettings(
        lr=float(group["lr"]),
        eps=float(group["eps"]),
        weight_decay=float(group["weight_decay"]),
        lr_decay=float(group["lr_decay"]),
        maximize=bool(group.get("maximize", False)),
    )


def _sgd_settings(group: Mapping[str, Any]) -> SgdSettings:
    return SgdSettings(
        lr=float(group["lr"]),
        momentum=float(group["momentum"]),
        dampening=float(group["dampening"]),
        weight_decay=float(group["weight_decay"]),
        nesterov=bool(group["nesterov"]),
        maximize=bool(group["maximize"]),
    )


ADAGRAD = FusedKind(_adagrad_settings, None, "sum")
SGD = FusedKind(_sgd_settings, "momentum_buffer", None)

TORCH_KINDS: dict[type, FusedKind] = {
    torch.optim.Adam: FusedAdam._kind,
    torch.optim.AdamW: FusedAdam._kind,
    torch.optim.Adagrad: ADAGRAD,
    torch.optim.SGD: SGD,
}
