"""Updaters: an optimizer's arithmetic, applied to this rank's pieces of the parameters.

The user's optimizer keeps its groups, so schedulers work on it as ever. `optimizer.state[p]` is
what it would be in plain PyTorch, except that its tensors are flat and cover this rank's piece.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from zeroimpl.kernels import Segment, adam_step
from zeroimpl.optim.fused_adam import FusedAdam, adam_settings
from zeroimpl.runtime.reducer import Gradient
from zeroimpl.sharding.unit import Unit
from zeroimpl.torch_private import note_step, without_step_hooks

_MOMENTS = ("exp_avg", "exp_avg_sq")
_SCALARS = ("step", "mu_product", "eta", "mu")  # a 0-d parameter has their shape


class Work(NamedTuple):
    """What there is to update in one unit."""

    gradient: Gradient
    groups: Mapping[int, int]
    """For the position of each parameter that has a gradient, the index of its group."""


class Updater:
    """Runs any element-wise `torch.optim.Optimizer`, one tile at a time."""

    keeps_edits = False
    """Whether the update itself notices a weight that is no longer its master, rounded."""

    def __init__(self, optimizer: Optimizer) -> None:
        self.optimizer = optimizer
        self._group_changes: dict[tuple[int, str], Any] = {}

    def add(self, unit: Unit) -> None:
        """Cut the state that the optimizer already has for a unit down to this rank's pieces."""
        for index, param in enumerate(unit.params):
            if state := self.optimizer.state.get(param):
                self.load(unit, index, state)

    def load(self, unit: Unit, index: int, state: Mapping[str, Any]) -> None:
        """Copy in the state of a whole parameter, or of this rank's piece of it."""
        self.optimizer.state[unit.params[index]] = {
            key: _own_copy(unit, index, key, value) for key, value in state.items()
        }

    def state_bytes(self) -> int:
        values = (value for state in self.optimizer.state.values() for value in state.values())
        return sum(value.nbytes for value in values if torch.is_tensor(value) and value.dim())

    def update(self, tile: Sequence[Work], grad_scale: float) -> None:
        members: dict[int, list[Tensor]] = defaultdict(list)
        states = {}
        for gradient, groups in tile:
            unit = gradient.unit
            grads = gradient.shard.to(unit.master.dtype)
            if grad_scale != 1:
                grads.mul_(grad_scale)
            for index, group in groups.items():
                if (piece := unit.pieces[index]).length:
                    weights = unit.master[piece.in_shard].detach()
                    weights.grad = grads[piece.in_shard]
                    members[group].append(weights)
                    states[weights] = self.optimizer.state[unit.params[index]]
        self.step_on(members, states)
        for gradient, groups in tile:
            if groups and gradient.unit.has_master:
                gradient.unit.shard.copy_(gradient.unit.master)

    def step_on(self, members: Mapping[int, list[Tensor]], states: dict[Tensor, Any]) -> None:
        """Step the optimizer with other tensors in its groups."""
        optimizer = self.optimizer
        state, before = optimizer.state, [dict(group) for group in optimizer.param_groups]
        optimizer.state = defaultdict(dict, states)
        for number, group in enumerate(optimizer.param_groups):
            group["params"] = members.get(number, [])
        try:
            with without_step_hooks(optimizer):  # they run once a step, not once a tile
                type(optimizer).step(optimizer)
            for tensor, kept in states.items():
                if (now := optimizer.state[tensor]) is not kept:
                    kept.update(now)
        finally:
            optimizer.state = state
            for number, (group, old) in enumerate(zip(optimizer.param_groups, before, strict=True)):
                for key, value in group.items():
                    if key != "params" and value is not old.get(key):
                        self._group_changes[number, key] = value
                group.clear()
                group.update(old)

    def finish(self) -> None:
        """End a step. A counter that the optimizer keeps in its groups moves once, not per tile."""
        for (number, key), value in self._group_changes.items():
            self.optimizer.param_groups[number][key] = value
        self._group_changes.clear()
        note_step(self.optimizer)


class FusedUpdater(Updater):
    """Runs Adam and AdamW on the one-pass kernel."""

    keeps_edits = True

    def __init__(self, optimizer: Optimizer) -> None:
        super().__init__(optimizer)
        self._moments: dict[Unit, dict[str, Tensor]] = {}
        self._views: dict[Tensor, dict[str, Tensor]] = {}

    def add(self, unit: Unit) -> None:
        self._moments[unit] = {k: torch.zeros_like(unit.master) for k in _MOMENTS}
        super().add(unit)

    def load(self, unit: Unit, index: int, state: Mapping[str, Any]) -> None:
        moments = {key: _own_copy(unit, index, key, state[key]) for key in _MOMENTS}
        mine = self._fresh_state(unit, index)
        mine["step"] = int(state["step"])
        for key, value in moments.items():
            mine[key].copy_(value)

    def state_bytes(self) -> int:
        return sum(flat.nbytes for moments in self._moments.values() for flat in moments.values())

    def update(self, tile: Sequence[Work], grad_scale: float) -> None:
        settings = [adam_settings(group) for group in self.optimizer.param_groups]
        for gradient, groups in tile:
            unit, segments = gradient.unit, []
            for index, group in groups.items():
                piece = unit.pieces[index]
                state = self._state(unit, index)
                state["step"] += 1
                if piece.length:
                    segments.append(
                        Segment(piece.in_shard.start, piece.length, group, state["step"])
                    )
            exp_avg, exp_avg_sq = self._moments[unit].values()
            weight = unit.shard if unit.has_master else None
            adam_step(
                unit.master,
                gradient.shard,
                exp_avg,
                exp_avg_sq,
                weight,
                segments,
                settings,
                grad_scale,
                keep_edits=unit.plan.persistent,
            )

    def _state(self, unit: Unit, index: int) -> dict[str, Any]:
        """Return a parameter's state, having taken in any tensor that the user put there."""
        param = unit.params[index]
        if not (state := self.optimizer.state[param]):
            return self._fresh_state(unit, index)
        views = self._views.get(param, {})
        if type(state["step"]) is not int or any(state[k] is not views.get(k) for k in _MOMENTS):
            self.load(unit, index, state)
        return self.optimizer.state[param]

    def _fresh_state(self, unit: Unit, index: int) -> dict[str, Any]:
        param, where = unit.params[index], unit.pieces[index].in_shard
        self._views[param] = {key: flat[where].zero_() for key, flat in self._moments[unit].items()}
        self.optimizer.state[param] = {"step": 0, **self._views[param]}
        return self.optimizer.state[param]


def _own_copy(unit: Unit, index: int, key: str, value: Any) -> Any:
    if not torch.is_tensor(value):
        return value
    if key not in _SCALARS and value.shape == unit.plan.parameters[index].shape:
        value = unit.flatten(index, value)[unit.pieces[index].in_parameter]
    return value.to(unit.master, copy=True) if value.dim() else value.clone()


def updater_for(optimizer: Optimizer, *, as_given: bool) -> Updater:
    """Use the fused kernel wherever it gives the optimizer's result, unless `as_given`."""
    fusable = type(optimizer) in (FusedAdam, torch.optim.Adam, torch.optim.AdamW) and not any(
        group.get("amsgrad") or group.get("differentiable") for group in optimizer.param_groups
    )
    if fusable and not as_given:
        return FusedUpdater(optimizer)
    return Updater(optimizer)
