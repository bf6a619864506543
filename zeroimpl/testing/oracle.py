"""The oracle: plain PyTorch in one process, given every rank's data."""

import copy
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from zeroimpl.config import ConfigSource
from zeroimpl.engine.engine import ZeroEngine
from zeroimpl.sharding.adapters import adapter_of, plain_parameters
from zeroimpl.zero.accessors import safe_get_full_fp32_param, safe_get_full_grad

MakeOptimizer = Callable[[list[nn.Parameter]], Optimizer]
Loss = Callable[[nn.Module, int, int], Tensor]
"""Takes the engine or the plain model, a data-parallel rank, and the number of the micro-batch."""

_TOLERANCES = {None: 1e-4, torch.float16: 1e-2, torch.bfloat16: 6e-2}


def assert_close(
    actual: Tensor, expected: Tensor, tolerance: float = 1e-4, what: str = "", floor: float = 1e-3
) -> None:
    """Compare relative to the largest element or `floor`, so that a wrong scale always shows."""
    _require(actual.shape == expected.shape, f"{what}: {actual.shape} is not {expected.shape}")
    if expected.numel():
        error = (actual - expected.to(actual)).abs().max().item()
        limit = tolerance * max(expected.abs().max().item(), floor)
        _require(error <= limit, f"{what}: off by {error:.3g}, where {limit:.3g} is allowed")


class Plain:
    """What N ranks must amount to, on a copy of a model. 16-bit parameters get fp32 masters."""

    def __init__(
        self,
        model: nn.Module,
        optimizer: MakeOptimizer,
        dtype: torch.dtype | None = None,
        clipping: float = 0,
        loss_scale: float = 1,
    ) -> None:
        self.model = copy.deepcopy(model)
        self.params = _unquantized(self.model)
        for param in self.params.values():
            if dtype and param.is_floating_point():
                param.data = param.data.to(dtype)
        self.masters = {
            name: nn.Parameter(p.detach().float(), p.requires_grad) if p.itemsize == 2 else p
            for name, p in self.params.items()
        }
        self.optimizer = optimizer(list(self.masters.values()))
        self.clipping, self.loss_scale = clipping, loss_scale
        self.grads: dict[str, Tensor] = {}
        """By name, those that have been added since the last step."""

    def backward(
        self, loss: Tensor, share: float, backward: Callable[[Tensor], Any] = Tensor.backward
    ) -> None:
        """Add `share` times the gradient of one rank's loss."""
        backward(loss.float() * self.loss_scale if self.loss_scale != 1 else loss)
        for name, param in self.params.items():
            if param.grad is not None:
                grad = param.grad.detach().to_dense().to(self.masters[name].dtype)
                self.grads[name] = self.grads.get(name, 0) + grad * (share / self.loss_scale)
                param.grad = None

    def step(self) -> float:
        """Clip and update. Return the gradient's norm."""
        for name, grad in self.grads.items():
            self.masters[name].grad = grad
        norm = nn.utils.clip_grad_norm_(self.masters.values(), self.clipping or math.inf)
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.grads = {}
        with torch.no_grad():
            for name, master in self.masters.items():
                if master is not self.params[name]:
                    self.params[name].copy_(master)
        return norm.item()


class Twins:
    """An engine and its oracle, trained side by side on every rank, and compared at every step.

    Other keyword arguments go to `ZeroEngine`.
    """

    def __init__(
        self,
        model: nn.Module,
        config: ConfigSource,
        optimizer: MakeOptimizer,
        tolerance: float | None = None,
        **arguments: Any,
    ) -> None:
        whole = copy.deepcopy(model)
        self.engine = engine = ZeroEngine(model, config, optimizer=optimizer, **arguments)
        settings = self._settings = engine._parts.config
        dtype = torch.float16 if settings.fp16.enabled else None
        dtype = torch.bfloat16 if settings.bf16.enabled else dtype
        scale = engine._parts.runtime.reducer.loss_scale
        self.plain = Plain(
            whole.to(engine.device), optimizer, dtype, settings.gradient_clipping, scale
        )
        if (lower := engine._parts.autocast_dtype) is not None:
            autocast = torch.autocast(engine.device.type, lower)
            self.plain.model.forward = autocast(self.plain.model.forward)
        self.model, self.rank, self.ranks = model, engine.dp_rank, engine.dp_world_size
        self.tolerance = _TOLERANCES[dtype] if tolerance is None else tolerance
        self.start = {name: p.detach().clone() for name, p in self.plain.masters.items()}
        self.micro_step = 0

    def train(self, loss: Loss, steps: int = 3, **checks: bool) -> "Twins":
        """`loss` must depend on its arguments alone, since the oracle calls it for every rank."""
        accumulation = self.engine.gradient_accumulation_steps()
        for _ in range(steps):
            for micro in range(accumulation):
                self.engine.backward(loss(self.engine, self.rank, self.micro_step))
                self.plain_backward(loss, 1 / accumulation)
                if micro < accumulation - 1:
                    self.engine.step()
            self.step(**checks)
        return self

    def plain_backward(self, loss: Loss, share: float = 1) -> None:
        """Give the oracle one micro-batch of every rank."""
        share /= self.ranks if self._settings.gradient_allreduce_op == "mean" else 1
        for rank in range(self.ranks):
            self.plain.backward(loss(self.plain.model, rank, self.micro_step), share)
        self.micro_step += 1

    def step(self, check_gradients: bool = True, check_weights: bool = True) -> None:
        """Step both. The gradient's norm and the release of all units are always checked."""
        if check_gradients:
            self.check_gradients()
        self.engine.step()
        norm, found = self.plain.step(), self.engine.get_global_grad_norm()
        _require(self.engine.was_step_applied(), "the engine has skipped the step")
        alike = found is not None and math.isclose(found, norm, rel_tol=self.tolerance)
        _require(alike, f"the gradient's norm is {found}, and should be {norm}")
        _require(not self.engine.stats().live_parameters, "a unit is still gathered after the step")
        if check_weights:
            self.check_weights()

    def check_gradients(self) -> None:
        floor = max([g.abs().max().item() for g in self.plain.grads.values() if g.numel()] + [1e-3])
        groups = self.engine.optimizer.param_groups if self.engine.optimizer else []
        optimized = {param for group in groups for param in group["params"]}
        for name, param in _unquantized(self.model).items():
            if not param.numel() or param not in optimized:
                continue
            grad, expected = safe_get_full_grad(param), self.plain.grads.get(name)
            _require(
                (grad is None) == (expected is None), f"only one twin has a gradient of {name}"
            )
            if grad is not None and expected is not None:
                assert_close(grad, expected, self.tolerance, f"the gradient of {name}", floor / 10)

    def check_weights(self) -> None:
        """Compare how far the masters have moved, and the weights with the masters."""
        weights, device = dict(self.engine.named_full_parameters()), self.engine.device
        masters = self.plain.masters
        moves = {n: p.detach() - self.start.get(n, 0) for n, p in masters.items() if p.numel()}
        largest = max((move.abs().max().item() for move in moves.values()), default=0)
        floor = max(largest / 10, min(largest, 0.01))
        unquantized = set(_unquantized(self.plain.model).values())
        for part, name in plain_parameters(self.plain.model).items():
            if part not in unquantized:
                same = torch.equal(_bytes(weights[name].to(device)), _bytes(part))
                _require(same, f"{name}, which is packed, has changed")
        for name, param in _unquantized(self.model).items():
            master = safe_get_full_fp32_param(param).to(device)
            rounded = torch.equal(weights[name].to(device), master.to(param.dtype))
            _require(rounded, f"{name} is not its master, rounded")
            _require(param.dtype == self.plain.params[name].dtype, f"{name} is {param.dtype}")
            if param.numel():
                moved = master - self.start.get(name, 0)
                noise = 4 * torch.finfo(torch.float32).eps * master.abs().max().item()
                assert_close(
                    moved, moves[name], self.tolerance, name, floor + noise / (self.tolerance or 1)
                )


def _unquantized(model: nn.Module) -> dict[str, nn.Parameter]:
    return {name: param for name, param in model.named_parameters() if not adapter_of(param)}


def _bytes(tensor: Tensor) -> Tensor:
    return tensor.detach().reshape(-1).view(torch.uint8)


def _require(holds: bool, otherwise: str) -> None:
    """`python -O` would drop an assert."""
    if not holds:
        raise AssertionError(otherwise)
