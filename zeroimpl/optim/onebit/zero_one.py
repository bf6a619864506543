"""0/1 Adam: first the updates of the variance become ever rarer, and then all communication does.

Between two exchanges, each rank takes local steps. It keeps the `anchor`, which is the weights on
which the ranks last agreed, and its own `progress` since then:

    progress += lr * momentum
    weights   = anchor - progress / sqrt(variance)

An exchange averages `progress` with the compressed all-reduce. All ranks then compute the same
weights from it, and take `progress / sum(lr)` as their momentum.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import ParamsT

from zeroimpl.config.values import Flag, PositiveCount
from zeroimpl.optim.onebit.param_step import ParamStep, variance_steps
from zeroimpl.optim.onebit.updater import CompressedOptimizer, CompressedUpdater
from zeroimpl.optim.optimizers.common import Group
from zeroimpl.optim.optimizers.fused import FusedAdam
from zeroimpl.sharding.gradients.gradient import Gradient
from zeroimpl.sharding.parameters.info import ParamInfo
from zeroimpl.sharding.runtime import Runtime
from zeroimpl.sharding.unit import Unit
from zeroimpl.storage.shard import Content, Shard


class ZeroOneAdam(CompressedOptimizer, FusedAdam):
    """0/1 Adam in an engine at stage 0, and AdamW anywhere else.

    Args:
        var_freeze_step: the last step that may update the variance. Local steps begin after it.
        var_update_scaler: the gap between updates of the variance doubles after this many of them.
        local_step_scaler: the gap between exchanges doubles after this many steps.
        local_step_clipper: the largest gap between exchanges.
    """

    _step_counts = "var_freeze_step", "var_update_scaler", "local_step_scaler", "local_step_clipper"

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        *,
        bias_correction: Flag = True,
        var_freeze_step: PositiveCount = 100_000,
        var_update_scaler: PositiveCount = 16,
        local_step_scaler: PositiveCount = 32_678,
        local_step_clipper: PositiveCount = 16,
    ) -> None:
        counts = var_freeze_step, var_update_scaler, local_step_scaler, local_step_clipper
        self._added_defaults = dict(zip(self._step_counts, counts, strict=True))
        super().__init__(params, lr, betas, eps, weight_decay, bias_correction=bias_correction)


def updates_variance(step: int, group: Group) -> bool:
    """Tell whether a step updates the variance. With a scaler of 2: steps 1, 2, 4, 6, 10, ..."""
    scaler = group["var_update_scaler"]
    gap = 1 << (((step - 1) // scaler + 1).bit_length() - 1)
    return step <= group["var_freeze_step"] and (step - scaler * (gap - 1)) % gap == 0


def exchange_gap(step: int, group: Group) -> int:
    """Return how many steps a parameter takes from one exchange to the next, at this step."""
    doublings = max(step - group["var_freeze_step"] - 1, 0) // group["local_step_scaler"]
    limit = group["local_step_clipper"]
    return min(1 << min(doublings, limit.bit_length()), limit)


@dataclass
class _LocalSteps:
    """A parameter's steps since its last exchange."""

    group: Group
    steps: int = 0
    rates: float = 0.0
    """The sum of their bias-corrected learning rates."""
    edited: bool = False
    """Whether the script has edited the weights on some rank in the meantime."""


class ZeroOneAdamUpdater(CompressedUpdater):
    """Runs `ZeroOneAdam` for the step. It owns each parameter's record of its local steps."""

    def __init__(self, optimizer: Optimizer) -> None:
        super().__init__(optimizer)
        self._since_exchange: dict[ParamInfo, _LocalSteps] = {}
        self._edited: dict[ParamInfo, Tensor] = {}
        """Whether this rank's weights were edited, for the parameters that are being exchanged."""
        self._extra_shards: dict[Unit, dict[str, Shard]] = {}
        """The anchor and the progress. No checkpoint has them, since a save exchanges first."""

    def extra_state_per_weight(self, replicas: int) -> float:
        return super().extra_state_per_weight(replicas) + 2  # the anchor and the progress

    def add(self, unit: Unit) -> None:
        super().add(unit)
        store, numel, dtype = unit.optimizer_store, unit.shard.numel, unit.master.dtype
        self._extra_shards[unit] = {
            key: store.allocate(Content.OPTIMIZER_STATE, numel, dtype)
            for key in ("anchor", "progress")
        }

    def is_exact(self, state: dict[str, Any], group: dict[str, Any]) -> bool:
        return not variance_steps(state) or updates_variance(int(state["step"]) + 1, group)

    def compressed_step(self, param: ParamStep, grad: Tensor) -> Tensor | None:
        anchor, progress = param.tensors["anchor"], param.tensors["progress"]
        if param.info not in self._since_exchange:
            anchor.copy_(param.master)
            progress.zero_()
        local = self._since_exchange.setdefault(param.info, _LocalSteps(param.group))
        edits, rate = param.master - _local_weights(param), param.lr / param.momentum_bias
        param.momentum.copy_(param.next_momentum(grad).mul_(param.live()))
        progress.add_(param.momentum, alpha=rate)
        anchor.mul_(param.decay)
        param.master.copy_(_local_weights(param).add_(edits))
        local.steps, local.rates = local.steps + 1, local.rates + rate
        if local.steps < exchange_gap(param.state["step"], param.group):
            return None
        if local.steps > 1:
            self._edited[param.info] = edits.any()
        return progress

    def apply_mean(self, param: ParamStep, mean: Tensor) -> None:
        local = self._since_exchange.pop(param.info)
        param.momentum.copy_(mean / local.rates if local.rates else torch.zeros_like(mean))
        if local.edited:  # the anchor lacks the edit, so average the weights themselves
            comm = param.info.unit.resources.comm
            comm.for_optimizer(comm.replicate).all_reduce(param.master)
            param.master.div_(comm.replicate.size)
        else:
            param.tensors["progress"].copy_(mean)
            param.master.copy_(_local_weights(param))

    def diverged(self) -> dict[Unit, list[int]]:
        positions: dict[Unit, list[int]] = {}
        for unit, position in self._since_exchange:
            positions.setdefault(unit, []).append(position)
        return positions

    def reconcile(self, runtime: Runtime) -> None:
        def pending() -> Iterator[tuple[ParamStep, Tensor]]:
            for unit, positions in self.diverged().items():
                groups = {i: self._since_exchange[ParamInfo(unit, i)].group for i in positions}
                for param in self._open(runtime.reducer.gradients[unit], groups):
                    self._edited[param.info] = (param.master != _local_weights(param)).any()
                    yield param, param.tensors["progress"]

        self._exchange(runtime, pending())

    def before_applying(self, runtime: Runtime) -> None:
        """Agree on which parameters the script has edited on any rank since their last exchange."""
        if self._edited:
            comm, flags = runtime.resources.comm, torch.stack([*self._edited.values()]).float()
            comm.for_optimizer(comm.replicate).all_reduce(flags)
            for info, flag in zip(self._edited, flags.tolist(), strict=True):
                self._since_exchange[info].edited = bool(flag)
            self._edited.clear()

    def _shards(self, gradient: Gradient) -> dict[str, Shard]:
        return super()._shards(gradient) | self._extra_shards[gradient.unit]


def _local_weights(param: ParamStep) -> Tensor:
    """Return the weights to which this rank's local steps have led, without any edits."""
    tensors = param.tensors
    return tensors["anchor"] - param.divide(tensors["progress"], param.denominator())
