"""`FusedAdam` and `FusedLion`: ordinary optimizers that run on the fused kernel.

The code here runs without an engine. Inside one, `FusedUpdater` calls the kernel on tiles instead,
also for torch's own Adam, AdamW, Adagrad and SGD. Both use a `FusedKind` to translate an
optimizer's groups and state keys for the kernel.
"""

from collections.abc import Callable, Mapping
from functools import partial
from itertools import chain
from typing import Any, ClassVar, NamedTuple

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
from zeroimpl.optim.optimizers.common import Group, check_options, run_closure


class FusedKind(NamedTuple):
    """How the groups and the state of one kind of optimizer map onto the kernel's arguments."""

    settings: Callable[[Group], Settings]
    """Converts a parameter group to the kernel's settings."""
    exp_avg: str | None
    exp_avg_sq: str | None
    """The optimizer's keys for the kernel's two state arrays, or None for one that it lacks."""

    def keys(self, group: Group) -> list[str]:
        """Return the keys of the element-wise state that a group's parameters have."""
        pairs = zip((self.exp_avg, self.exp_avg_sq), self.settings(group).rule.has, strict=True)
        return [key for key, has in pairs if key and has]

    def arrays(self, state: Mapping[str, Tensor]) -> tuple[Tensor | None, Tensor | None]:
        """Return the kernel's `exp_avg` and `exp_avg_sq` arguments from a state dict."""
        first, second = (state.get(key) if key else None for key in (self.exp_avg, self.exp_avg_sq))
        return first, second


def initial_state(optimizer: Optimizer, group: Group, dtype: torch.dtype) -> complex:
    """Return the value that state starts from. torch's Adagrad ignores a group's own value."""
    key = "initial_accumulator_value"
    value: Any = optimizer.defaults.get(key, group.get(key, 0))
    return complex(value, value) if dtype.is_complex else value


def require_real(param: Tensor) -> None:
    if param.is_complex():
        raise ValueError(
            "bf16 optimizer state cannot hold that of a complex parameter. Leave "
            "bf16.bf16_optimizer_states and fp32_optimizer_states out."
        )


class FusedOptimizer(Optimizer):
    """The base class of optimizers that update all parameters in one pass over memory.

    A bf16 or fp16 parameter gets an fp32 master, so that updates too small for 16 bits still add
    up. If such a parameter is edited between steps, the edit replaces the master. A parameter has
    no state until its first gradient. The state has the master's dtype, unless
    `fp32_optimizer_states` is false: then it is bf16, and is rounded stochastically.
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

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update every parameter that has a gradient, and return what `closure` returns."""
        loss = run_closure(closure)
        self._update()
        return loss

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load the state of any optimizer of the same kind, such as one of torch's.

        The base class rounds state to each parameter's dtype. So the state is captured after the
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
            self.state[param]["step"] = int(state.get("step", 0))  # a plain Lion has none
            for name in state.keys() & {"master", self._kind.exp_avg, self._kind.exp_avg_sq}:
                dtype = _master_dtype(param) if name == "master" else self._state_dtype(param)
                self.state[param][name] = state[name].to(param.device, dtype, copy=True)

    @torch.no_grad()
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

    def _buffers(self, param: Tensor, grad: Tensor, group: Group) -> Buffers:
        """Return the tensors of one parameter's update, creating its state at first use."""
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

    def _check_group(self, group: Group) -> None:
        if isinstance(group["lr"], Tensor) and group["lr"].numel() != 1:
            raise ValueError("A tensor lr must have one element.")
        check_options({"betas": group.get("betas", (0, 0))})  # before the settings unpack them
        check_options(self._kind.settings(group)._asdict(), "lr_decay")


def _master_dtype(param: Tensor) -> torch.dtype:
    return torch.promote_types(param.dtype, torch.float32)


def _contiguous(buffers: Buffers, copies: list[tuple[Tensor, Tensor]]) -> Buffers:
    """Return contiguous tensors, and add to `copies` each (original, copy) to write back.

    Dimensions are permuted into the master's order in memory, so that a channels-last or transposed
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


def adam_settings(group: Group) -> AdamSettings:
    """Convert a group of `FusedAdam`, `torch.optim.Adam` or `torch.optim.AdamW` for the kernel."""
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


def _read_settings(kind: type[Settings], group: Group) -> Settings:
    """Fill each field of the kernel's settings from the group's option of the same name."""
    options = {**group, **dict(zip(("beta1", "beta2"), group.get("betas", ()), strict=False))}
    fields = kind.__annotations__.items()
    return kind(**{name: cast(options[name]) for name, cast in fields if name in options})


class FusedLion(FusedOptimizer):
    """Moves each weight by `lr` against the sign of its momentum, with decoupled weight decay.

    The defaults are DeepSpeed's.
    """

    _kind = FusedKind(partial(_read_settings, LionSettings), "exp_avg", None)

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


ADAGRAD = FusedKind(partial(_read_settings, AdagradSettings), None, "sum")
SGD = FusedKind(partial(_read_settings, SgdSettings), "momentum_buffer", None)

TORCH_KINDS: dict[type, FusedKind] = {
    torch.optim.Adam: FusedAdam._kind,
    torch.optim.AdamW: FusedAdam._kind,
    torch.optim.Adagrad: ADAGRAD,
    torch.optim.SGD: SGD,
}
"""The optimizers of torch whose result the kernel reproduces."""
