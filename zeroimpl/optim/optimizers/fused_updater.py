"""`FusedUpdater`: the usual updater, which makes one call of the fused kernel for each tile."""

from collections.abc import Mapping
from typing import Any, TypeVar, cast

import torch
from torch import Tensor
from torch.optim import Optimizer

from zeroimpl.config import Config
from zeroimpl.kernels import Segment, fused_step
from zeroimpl.optim.optimizers.fused import (
    SGD,
    TORCH_KINDS,
    FusedAdam,
    FusedLion,
    FusedOptimizer,
    initial_state,
    require_real,
)
from zeroimpl.optim.tiles import Tile, TilePart, TileTensors, UpdateWork
from zeroimpl.optim.updaters import Updater
from zeroimpl.sharding.unit import Unit

T = TypeVar("T")


class FusedUpdater(Updater):
    """Runs Adam, Lion, Adagrad and SGD on shards.

    A tile may span parameters with different groups and step counts, so the kernel is given a table
    with one `Segment` for each of the tile's parts.
    """

    keeps_edits = True

    def __init__(
        self,
        optimizer: Optimizer,
        state_dtype: torch.dtype | None = None,
        rounds_masters: bool = False,
    ) -> None:
        super().__init__(optimizer)
        self.rounds_masters = rounds_masters
        self._kind = TORCH_KINDS.get(type(optimizer)) or cast(FusedOptimizer, optimizer)._kind
        self.state_dtype = self.state.dtype = state_dtype
        # torch's SGD keeps no count of its steps, but the rounding of bf16 state needs one.
        self._keeps_count = self._kind is not SGD or state_dtype is not None
        self._steps: dict[tuple[Unit, int], int] = {}
        """By unit and position, the number of the current step, counted from 1."""

    @property
    def optional_keys(self) -> set[str]:
        if self._kind is SGD:
            return {"step", "momentum_buffer"}
        return {"step"} if self._kind is FusedLion._kind else set()

    def sample_state(self, group: Mapping[str, Any], ones: Tensor) -> dict[str, Any]:
        state = dict.fromkeys(self._kind.keys(group), ones)
        counts = self.rounds_masters or (state and self._keeps_count)
        return {"step": 1, **state} if counts else state

    def add(self, unit: Unit) -> None:
        if self._kind is not SGD:  # SGD has state only while some group has momentum
            for key in self._kind.keys(self.optimizer.param_groups[0]):
                self.state.shard(unit, key, unit.update_dtype)
        super().add(unit)

    def prepare(self, unit: Unit, positions: Mapping[int, int]) -> None:
        groups = self.optimizer.param_groups
        keys_of = {number: self._kind.keys(groups[number]) for number in set(positions.values())}
        for index, number in positions.items():
            state, group, keys = self.state.of(unit, index), groups[number], keys_of[number]
            fresh = [key for key in keys if state.get(key) is None]
            if self._kind is SGD and fresh:
                state.pop("step", None)  # a momentum that starts late is not dampened either
            elif self.rounds_masters and not keys:
                state.setdefault("step", 0)
            # SGD stores no count. It only needs to know whether this is the first step.
            self._steps[unit, index] = step = int(state.pop("step", 0 if fresh else 1)) + 1
            if (keys and self._keeps_count) or self.rounds_masters:
                state["step"] = step
            for key in fresh:
                value = initial_state(self.optimizer, group, unit.update_dtype)
                state[key] = self.state.filled(unit, index, key, value)

    def update(self, tile: Tile, tensors: TileTensors, grad_scale: float) -> None:
        grad, master, state, weights = tensors
        fused_step(
            master,
            grad,
            *self._kind.arrays(state),
            weights,
            [self._segment(tile, part) for part in tile.parts],
            [self._kind.settings(group) for group in self.optimizer.param_groups],
            grad_scale,
            keep_edits=tile.unit.plan.persistent,
        )
        if weights is not None and tile.weights_are_unread:
            # The whole tile is written back, but the kernel has filled only the segments.
            starts = [0, *(part.in_tile.stop for part in tile.parts)]
            stops = [*(part.in_tile.start for part in tile.parts), len(weights)]
            for gap in map(slice, starts, stops):
                weights[gap] = master[gap]

    def finish(self, work: UpdateWork) -> None:
        self._steps.clear()
        super().finish(work)

    def _segment(self, tile: Tile, part: TilePart) -> Segment:
        piece, span = tile.unit.pieces[part.position], part.in_tile
        in_parameter = piece.in_parameter.start + tile.start + span.start - piece.in_shard.start
        step = self._steps[tile.unit, part.position]
        return Segment(span.start, span.stop - span.start, part.group, step, in_parameter)


_FUSABLE: set[type] = {FusedAdam, FusedLion, *TORCH_KINDS}
"""The classes that run on the kernel. Their subclasses do not, since they may step differently."""


def fusable(subclass: type[T]) -> type[T]:
    """A class decorator: declare that a subclass of `FusedOptimizer` has the same arithmetic."""
    _FUSABLE.add(subclass)
    return subclass


def updater_for(optimizer: Optimizer, config: Config) -> Updater | None:
    """Return a `FusedUpdater` if the kernel gives this optimizer's result, and otherwise None."""
    groups = optimizer.param_groups
    asks_for_bf16 = not getattr(optimizer, "fp32_optimizer_states", True)
    if type(optimizer) not in _FUSABLE or any(
        group.get("amsgrad") or group.get("differentiable") for group in groups
    ):
        if asks_for_bf16:
            raise ValueError(
                f"This {type(optimizer).__name__} does not run on the fused kernel, which bf16 "
                "optimizer state needs: it is a subclass, or has amsgrad or differentiable set. "
                "Leave fp32_optimizer_states out."
            )
        return None
    rounds_masters = config.key_for_16_bit_masters() is not None
    if not (asks_for_bf16 or config.bf16.bf16_optimizer_states):
        return FusedUpdater(optimizer, None, rounds_masters)
    for param in (param for group in groups for param in group["params"] if param.requires_grad):
        require_real(param)
    return FusedUpdater(optimizer, torch.bfloat16, rounds_masters)
