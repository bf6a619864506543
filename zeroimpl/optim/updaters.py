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
from zeroimpl.torch_private import has_step_hooks, note_step

_SCALARS = ("step", "mu_product", "eta", "mu")  # a 0-d parameter has their shape


class Work(NamedTuple):
    """What there is to update in one unit."""

    gradient: Gradient
    groups: Mapping[int, int]
    """For the position of each parameter that has a gradient, the index of its group."""


class Updater:
    """Runs any element-wise `torch.optim.Optimizer`, one tile at a time."""

    def __init__(self, optimizer: Optimizer) -> None:
        self.optimizer = optimizer
        self.running = False
        self._group_changes: dict[tuple[int, str], Any] = {}

    def add(self, unit: Unit) -> None:
        """Cut the state that the optimizer already has for a unit down to this rank's pieces."""
        for index, param in enumerate(unit.params):
            if state := self.optimizer.state.get(param):
                for key, value in state.items():
                    if key not in _SCALARS and getattr(value, "shape", None) == param.shape:
                        state[key] = unit.flatten(index, value)[unit.pieces[index].in_parameter]
                self.load(unit, index, state)

    def load(self, unit: Unit, index: int, state: Mapping[str, Any]) -> None:
        """Copy in the state of one piece."""
        copied = dict(state)
        for key, value in state.items():
            if torch.is_tensor(value):
                copied[key] = value.to(unit.master, copy=True) if value.dim() else value.clone()
        self.optimizer.state[unit.params[index]] = copied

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
        self.running = True
        try:
            type(optimizer).step(optimizer)
            for tensor, kept in states.items():
                if (now := optimizer.state[tensor]) is not kept:
                    kept.update(now)
        finally:
            self.running, optimizer.state = False, state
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

    def __init__(self, optimizer: Optimizer) -> None:
        super().__init__(optimizer)
        self._moments: dict[Unit, dict[str, Tensor]] = {}

    def add(self, unit: Unit) -> None:
        self._moments[unit] = {k: torch.zeros_like(unit.master) for k in ("exp_avg", "exp_avg_sq")}
        super().add(unit)

    def load(self, unit: Unit, index: int, state: Mapping[str, Any]) -> None:
        mine = self._fresh_state(unit, index)
        mine["step"] = int(state["step"])
        for key in self._moments[unit]:
            mine[key].copy_(state[key])

    def state_bytes(self) -> int:
        return sum(flat.nbytes for moments in self._moments.values() for flat in moments.values())

    def update(self, tile: Sequence[Work], grad_scale: float) -> None:
        settings = [adam_settings(group) for group in self.optimizer.param_groups]
        for gradient, groups in tile:
            unit, segments = gradient.unit, []
            for index, group in groups.items():
                piece = unit.pieces[index]
                state = self.optimizer.state[unit.params[index]] or self._fresh_state(unit, index)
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
            )

    def _fresh_state(self, unit: Unit, index: int) -> dict[str, Any]:
        where = unit.pieces[index].in_shard
        state = {"step": 0, **{k: flat[where].zero_() for k, flat in self._moments[unit].items()}}
        self.optimizer.state[unit.params[index]] = state
        return state


def updater_for(optimizer: Optimizer, *, as_given: bool) -> Updater:
    """Use the fused kernel wherever it gives the optimizer's result, unless `as_given`."""
    fusable = type(optimizer) in (FusedAdam, torch.optim.Adam, torch.optim.AdamW) and not any(
        group.get("amsgrad") or group.get("differentiable") for group in optimizer.param_groups
    )
    if fusable and not as_given and not has_step_hooks(optimizer):
        return FusedUpdater(optimizer)
    return Updater(optimizer)
