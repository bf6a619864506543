"""Adam and AdamW on the one-pass kernel, as an ordinary `torch.optim.Optimizer`."""

from collections.abc import Callable, Mapping
from itertools import chain
from typing import Any, overload

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from zeroimpl.kernels import AdamBuffers, AdamSettings, adam_step_many

_STATE_TENSORS = ("master", "exp_avg", "exp_avg_sq")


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


class FusedAdam(torch.optim.Optimizer):
    """AdamW, or with `adam_w_mode=False` Adam with L2 weight decay, in one pass over memory.

    A bf16 or fp16 parameter gets an fp32 master and fp32 moments, so that updates too small for
    16 bits still add up. Where such a parameter is edited between steps, the edit replaces the
    master. A parameter has no state until its first gradient.
    """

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
        _check_group(defaults)
        super().__init__(params, defaults)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        _check_group({**self.defaults, **param_group})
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
        """Load the state of a `FusedAdam`, `torch.optim.Adam` or `torch.optim.AdamW`.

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
            self.state[param]["step"] = int(state["step"])
            for name in state.keys() & _STATE_TENSORS:
                dtype = _state_dtype(param)
                self.state[param][name] = state[name].to(param.device, dtype, copy=True)

    def _update(self) -> None:
        params, updates = [], []
        copies: list[tuple[Tensor, Tensor]] = []
        for group in self.param_groups:
            settings = adam_settings(group)
            for param in group["params"]:
                if param.grad is not None:
                    buffers = _contiguous(self._buffers(param), copies)
                    updates.append((buffers, settings, self.state[param]["step"] + 1))
                    params.append(param)
        adam_step_many(updates, keep_edits=True)
        for original, copy in copies:
            original.copy_(copy)
        for param in params:
            self.state[param]["step"] += 1

    def _buffers(self, param: Tensor) -> AdamBuffers:
        """The tensors of one parameter's update, with its state created on first use."""
        assert param.grad is not None
        if param.grad.layout is not torch.strided:
            raise RuntimeError(
                "FusedAdam does not support sparse gradients. Build the layer with sparse=False, "
                "or give its weight to torch.optim.SparseAdam."
            )
        grad, state, dtype = param.grad.resolve_conj(), self.state[param], _state_dtype(param)
        if "step" not in state:
            state["step"] = 0
            state["exp_avg"] = torch.zeros_like(param, dtype=dtype)
            state["exp_avg_sq"] = torch.zeros_like(param, dtype=dtype)
        if param.dtype == dtype:
            state.pop("master", None)  # Loaded from a run in lower precision.
            return AdamBuffers(param, grad, state["exp_avg"], state["exp_avg_sq"])
        if "master" not in state:
            state["master"] = param.to(dtype)
        return AdamBuffers(state["master"], grad, state["exp_avg"], state["exp_avg_sq"], param)


def _check_group(group: Mapping[str, Any]) -> None:
    if isinstance(group["lr"], Tensor) and group["lr"].numel() != 1:
        raise ValueError("A tensor lr must have one element.")
    if len(group["betas"]) != 2 or not all(0 <= beta < 1 for beta in group["betas"]):
        raise ValueError(f"betas must be two numbers in [0, 1), got {group['betas']}.")
    settings = adam_settings(group)
    for name in ("lr", "eps", "weight_decay"):
        if not getattr(settings, name) >= 0:
            raise ValueError(f"{name} must be at least 0, got {group[name]}.")


def _state_dtype(param: Tensor) -> torch.dtype:
    return torch.promote_types(param.dtype, torch.float32)


def _contiguous(buffers: AdamBuffers, copies: list[tuple[Tensor, Tensor]]) -> AdamBuffers:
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

    return AdamBuffers(
        writable(buffers.master),
        buffers.grad.permute(order).contiguous(),
        writable(buffers.exp_avg),
        writable(buffers.exp_avg_sq),
        None if buffers.weight is None else writable(buffers.weight),
    )
