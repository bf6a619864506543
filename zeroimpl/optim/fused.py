"""The updater of the optimizers that run on the one-pass kernel."""

from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.optim import Optimizer

from zeroimpl.config import Config
from zeroimpl.kernels import Segment, adam_step
from zeroimpl.optim.fused_adam import FusedAdam, adam_settings
from zeroimpl.optim.tiles import Tensors, Tile
from zeroimpl.optim.updaters import Updater
from zeroimpl.sharding.unit import Unit

T = TypeVar("T")

MOMENTS = ("exp_avg", "exp_avg_sq")


class FusedUpdater(Updater):
    """Runs Adam and AdamW on the one-pass kernel."""

    keeps_edits = True

    def sample_state(self, group: Mapping[str, Any], ones: Tensor) -> dict[str, Any]:
        return {"step": 1, **dict.fromkeys(MOMENTS, ones)}

    def add(self, unit: Unit) -> None:
        for key in MOMENTS:
            self.state.shard(unit, key, unit.master.dtype)
        super().add(unit)

    def prepare(self, unit: Unit, positions: Iterable[int]) -> None:
        for index in positions:
            if not (state := self.state.of(unit, index)):
                state.update(step=0, **{k: self.state.zeros(unit, index, k) for k in MOMENTS})
            state["step"] = int(state["step"]) + 1

    def update(self, tile: Tile, tensors: Tensors, grad_scale: float) -> None:
        params, states = tile.unit.params, self.optimizer.state
        segments = [
            Segment(span.start, span.stop - span.start, group, states[params[position]]["step"])
            for position, group, span, _ in tile.parts
        ]
        grad, master, state, weights = tensors
        settings = [adam_settings(group) for group in self.optimizer.param_groups]
        exp_avg, exp_avg_sq = (state[key] for key in MOMENTS)
        adam_step(
            master,
            grad,
            exp_avg,
            exp_avg_sq,
            weights,
            segments,
            settings,
            grad_scale,
            keep_edits=tile.unit.plan.persistent,
        )
        if weights is not None and tile.weights_are_blank:  # the kernel wrote only the segments
            starts = [0, *(part.in_tile.stop for part in tile.parts)]
            stops = [*(part.in_tile.start for part in tile.parts), len(weights)]
            for gap in map(slice, starts, stops):
                weights[gap] = master[gap]


_FUSABLE: set[type] = {FusedAdam, torch.optim.Adam, torch.optim.AdamW}
"""Exact classes, since a subclass may step differently."""


def fusable(subclass: type[T]) -> type[T]:
    """Declare that a subclass of `FusedAdam` has kept its arithmetic."""
    _FUSABLE.add(subclass)
    return subclass


def updater_for(optimizer: Optimizer, config: Config) -> Updater | None:
    """Use the fused kernel wherever it gives the optimizer's result."""
    alike = type(optimizer) in _FUSABLE and not any(
        group.get("amsgrad") or group.get("differentiable") for group in optimizer.param_groups
    )
    return FusedUpdater(optimizer) if alike else None
