"""0/1 Adam: ever rarer updates of the variance, and then ever rarer exchanges.

Between two exchanges a rank steps alone, and adds up how far it has come:

    travel  += lr * momentum
    weights  = anchor - travel / sqrt(variance)

An exchange averages `travel`. All ranks then go that far from the anchor, which is where they last
agreed, and take `travel / sum(lr)` for their momentum.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import ParamsT

from zeroimpl.config.values import Flag, PositiveCount
from zeroimpl.optim.onebit.member import MoreOptions, ParamStep, require_counts, variance_steps
from zeroimpl.optim.onebit.updater import CompressedUpdater
from zeroimpl.optim.optimizers.fused import FusedAdam
from zeroimpl.sharding.gradients.gradient import Gradient
from zeroimpl.sharding.parameters.info import ParamInfo
from zeroimpl.sharding.runtime import Runtime
from zeroimpl.sharding.unit import Unit
from zeroimpl.storage.shard import Content, Shard


class ZeroOneAdam(MoreOptions, FusedAdam):
    """Compresses in an engine at stage 0. Anywhere else it is AdamW.

    Args:
        var_freeze_step: the last step that may update the variance. Local steps begin after it.
        var_update_scaler: the gap between updates of the variance doubles after so many of them.
        local_step_scaler: the gap between exchanges doubles after so many steps.
        local_step_clipper: the largest gap between exchanges.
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
        var_freeze_step: PositiveCount = 100_000,
        var_update_scaler: PositiveCount = 16,
        local_step_scaler: PositiveCount = 32_678,
        local_step_clipper: PositiveCount = 16,
    ) -> None:
        self._more = {
            "var_freeze_step": var_freeze_step,
            "var_update_scaler": var_update_scaler,
            "local_step_scaler": local_step_scaler,
            "local_step_clipper": local_step_clipper,
        }
        FusedAdam.__init__(
            self, params, lr, betas, eps, weight_decay, bias_correction=bias_correction
        )

    def _check(self, group: Mapping[str, Any]) -> None:
        scalers = "var_update_scaler", "local_step_scaler"
        require_counts(group, "var_freeze_step", *scalers, "local_step_clipper")


def updates_variance(step: int, group: Mapping[str, Any]) -> bool:
    """With a scaler of 2: in steps 1, 2, 4, 6, 10, 14, 22, ..."""
    scaler = group["var_update_scaler"]
    gap = 1 << (((step - 1) // scaler + 1).bit_length() - 1)
    return step <= group["var_freeze_step"] and (step - scaler * (gap - 1)) % gap == 0


def exchange_gap(step: int, group: Mapping[str, Any]) -> int:
    doublings = max(step - group["var_freeze_step"] - 1, 0) // group["local_step_scaler"]
    most = group["local_step_clipper"]
    return min(1 << min(doublings, most.bit_length()), most)


@dataclass
class _Trip:
    """A parameter's steps since its last exchange."""

    group: dict[str, Any]
    steps: int = 0
    rates: float = 0.0
    edited: bool = False
    """Some rank's weights are not where its steps have left them."""


class ZeroOneAdamUpdater(CompressedUpdater):
    def __init__(self, optimizer: Optimizer) -> None:
        super().__init__(optimizer)
        self._trips: dict[ParamInfo, _Trip] = {}
        self._edited: dict[ParamInfo, Tensor] = {}
        self._own: dict[Unit, dict[str, Shard]] = {}
        """They mean something only during a trip, and a save ends all trips."""

    def hidden_state(self, replicas: int) -> float:
        return super().hidden_state(replicas) + 2

    def add(self, unit: Unit) -> None:
        super().add(unit)
        store, numel, dtype = unit.optimizer_store, unit.shard.numel, unit.master.dtype
        self._own[unit] = {
            key: store.allocate(Content.OPTIMIZER_STATE, numel, dtype)
            for key in ("anchor", "travel")
        }

    def is_exact(self, state: dict[str, Any], group: dict[str, Any]) -> bool:
        return not variance_steps(state) or updates_variance(int(state["step"]) + 1, group)

    def offer(self, member: ParamStep, grad: Tensor) -> Tensor | None:
        anchor, travel = member.tensors["anchor"], member.tensors["travel"]
        if member.info not in self._trips:
            anchor.copy_(member.master)
            travel.zero_()
        trip = self._trips.setdefault(member.info, _Trip(member.group))
        edits, rate = member.master - _position(member), member.lr / member.momentum_bias
        member.momentum.copy_(member.next_momentum(grad).mul_(member.live()))
        travel.add_(member.momentum, alpha=rate)
        anchor.mul_(member.decay)
        member.master.copy_(_position(member).add_(edits))
        trip.steps, trip.rates = trip.steps + 1, trip.rates + rate
        if trip.steps < exchange_gap(member.state["step"], member.group):
            return None
        if trip.steps > 1:
            self._edited[member.info] = edits.any()
        return travel

    def accept(self, member: ParamStep, mean: Tensor) -> None:
        trip = self._trips.pop(member.info)
        member.momentum.copy_(mean / trip.rates if trip.rates else torch.zeros_like(mean))
        if trip.edited:  # the anchor knows nothing of an edit, so the weights themselves travel
            comm = member.info.unit.resources.comm
            comm.for_optimizer(comm.replicate).all_reduce(member.master)
            member.master.div_(comm.replicate.size)
        else:
            member.tensors["travel"].copy_(mean)
            member.master.copy_(_position(member))

    def apart(self) -> dict[Unit, list[int]]:
        positions: dict[Unit, list[int]] = {}
        for unit, position in self._trips:
            positions.setdefault(unit, []).append(position)
        return positions

    def reconcile(self, runtime: Runtime) -> None:
        def offers() -> Iterator[tuple[ParamStep, Tensor]]:
            for unit, positions in self.apart().items():
                groups = {index: self._trips[ParamInfo(unit, index)].group for index in positions}
                for member in self._open(runtime.reducer.gradients[unit], groups):
                    self._edited[member.info] = (member.master != _position(member)).any()
                    yield member, member.tensors["travel"]

        self._exchange(runtime, offers())

    def before_accepting(self, runtime: Runtime) -> None:
        """Agree on which trips have seen an edit."""
        if self._edited:
            comm, flags = runtime.resources.comm, torch.stack([*self._edited.values()]).float()
            comm.for_optimizer(comm.replicate).all_reduce(flags)
            for info, flag in zip(self._edited, flags.tolist(), strict=True):
                self._trips[info].edited = bool(flag)
            self._edited.clear()

    def _shards(self, gradient: Gradient) -> dict[str, Shard]:
        return super()._shards(gradient) | self._own[gradient.unit]


def _position(member: ParamStep) -> Tensor:
    tensors = member.tensors
    return tensors["anchor"] - member.over(tensors["travel"], member.denominator())
