"""Updaters: an optimizer's arithmetic, applied to one tile.

The user's optimizer keeps its groups, so schedulers work on it as ever.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from copy import deepcopy
from inspect import unwrap
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.optim import Optimizer

from zeroimpl.config.schema import ZeroOptimization
from zeroimpl.optim.piece_calls import FlatPiece, Method, PieceCalls, class_step
from zeroimpl.optim.state import OptimizerState
from zeroimpl.optim.tiles import Tensors, Tile, TilePart, ahead, cut
from zeroimpl.sharding.gradients.gradient import Gradient
from zeroimpl.sharding.runtime import Runtime
from zeroimpl.sharding.unit import Unit
from zeroimpl.storage.shard import Shard
from zeroimpl.torch_private import note_step

T = TypeVar("T")


class Work(NamedTuple):
    """What one step is to update. It is the same on all ranks."""

    runtime: Runtime
    groups: dict[Gradient, dict[int, int]]
    """For each unit's gradient, the optimizer's group of each position that has one."""
    grad_scale: float
    """What the gradient shards are to be multiplied by, to unscale and clip them."""
    settings: ZeroOptimization

    def walk(
        self,
        shards_of: Callable[[Unit], Mapping[str, Shard]],
        visit: Callable[[Tile, Tensors], None],
    ) -> None:
        """Go over the tiles before the update, to change some of the state but no weight."""
        limit = self.settings.sub_group_size
        tiles = (
            tile
            for gradient, groups in self.groups.items()
            for tile in cut(
                gradient, shards_of(gradient.unit), groups, limit, changes_weights=False
            )
        )
        for tile in self.read_ahead(tiles):
            self.use(tile, visit)

    def read_ahead(self, tiles: Iterable[T]) -> Iterator[T]:
        offload = self.settings.offload_optimizer
        return ahead(tiles, offload.buffer_count * offload.pipeline_read)

    def use(self, tile: Tile, visit: Callable[[Tile, Tensors], None]) -> None:
        """Wait for a tile, visit it unless a disk has failed, and start to write it back."""
        stores, tensors = self.runtime.resources.stores, tile.wait()
        if intact := stores.failure is None:
            visit(tile, tensors)
        tile.close(changed=intact)
        if not self.settings.offload_optimizer.pipeline_write:
            stores.settle()

    def require_intact_stores(self) -> None:
        """Raise on all ranks if one may have shared zeros from a failed disk: Note [Failures]."""
        if self.runtime.resources.stores.disks:
            self.runtime.passes.exchange(None)


class Updater:
    """Runs any element-wise `torch.optim.Optimizer`."""

    keeps_edits = False
    """Whether the update itself notices a weight that is no longer its master, rounded."""
    state_dtype: torch.dtype | None = None
    """That of the element-wise state, where it is not the master's."""

    def __init__(self, optimizer: Optimizer) -> None:
        self.optimizer, self.state = optimizer, OptimizerState(optimizer)
        self.calls = PieceCalls(optimizer)
        self.shares_changes = False
        """Whether the optimizer's step changes its groups or attributes, as a counter does."""

    def sample_state(self, group: Mapping[str, Any], ones: Tensor) -> dict[str, Any] | None:
        """Return the state of a parameter like `ones` after a step. None leaves it to a trial."""
        return None

    def hidden_state(self, replicas: int) -> float:
        """Say how many elements it keeps for each weight, beside those of `sample_state`."""
        return 0

    def add(self, unit: Unit) -> None:
        """Cut the state that the optimizer already has for a unit down to this rank's pieces."""
        for index, param in enumerate(unit.params):
            if state := self.optimizer.state.get(param):
                self.state.load(unit, index, state)

    def prepare(self, unit: Unit, positions: Mapping[int, int]) -> None:
        """Bring some parameters' state into the shards. `positions` has the group of each."""
        for index in positions:
            self.state.of(unit, index)

    def begin(self, work: Work) -> None:
        """Do what needs the other ranks. The units are prepared, and no tile is open yet."""

    def update(self, tile: Tile, tensors: Tensors, grad_scale: float) -> None:
        grads = tensors.grad.to(tensors.master.dtype)
        if grad_scale != 1:
            grads.mul_(grad_scale)
        self.call_on_tile(class_step, tile, tensors, grads)

    def call_on_tile(
        self, method: Method, tile: Tile, tensors: Tensors, grads: Tensor | None
    ) -> Any:
        """Run a method of the optimizer on a tile's masters and state."""
        pieces = [
            FlatPiece(
                part.group,
                tensors.master[part.in_tile],
                None if grads is None else grads[part.in_tile],
                self._state_in(tile, tensors, part),
            )
            for part in tile.parts
        ]
        result = self.calls.call(method, pieces)
        for part, piece in zip(tile.parts, pieces, strict=True):
            self._state_out(tile, tensors, part, piece.state)
        if tensors.weights is not None:
            tensors.weights.copy_(tensors.master)
        return result

    def _state_in(self, tile: Tile, tensors: Tensors, part: TilePart) -> dict[str, Any]:
        """Every part of a parameter starts from the same counters, and the last one keeps them."""
        flat = self.state.elementwise(tile.unit, part.position)
        state = self.optimizer.state[tile.unit.params[part.position]]
        rest = {key: value for key, value in state.items() if key not in flat}
        views = {key: tensors.state[key][part.in_tile] for key in flat}
        return {**(rest if part.last else deepcopy(rest)), **views}

    def _state_out(
        self, tile: Tile, tensors: Tensors, part: TilePart, state: dict[str, Any]
    ) -> None:
        """Store the tensors that the optimizer has made, and not updated in place."""
        unit, start, stop = tile.unit, part.in_tile.start, part.in_tile.stop
        for key, value in state.items():
            is_flat = isinstance(value, Tensor) and value.shape == (stop - start,)
            if is_flat and key not in self.state.scalar_keys:
                if key not in tensors.state:
                    span = slice(tile.start + start, tile.start + stop)
                    self.state.shard(unit, key, value.dtype).write(value, span)
                elif value.data_ptr() != (place := tensors.state[key][part.in_tile]).data_ptr():
                    place.copy_(value)
                if part.last:
                    state[key] = self.state.show(unit, part.position, key)
        if part.last:
            kept = self.optimizer.state[unit.params[part.position]]
            kept.clear()
            kept.update(state)

    def finish(self, work: Work) -> None:
        """End a step. A counter that the optimizer keeps in its groups moves once, not per tile."""
        if self.shares_changes and work.runtime.resources.comm.shard.size > 1:
            self.calls.share(work.runtime.passes.exchange)
        self.calls.commit()
        note_step(self.optimizer)


class CountingUpdater(Updater):
    """For an optimizer whose state is a count of steps, and tensors that start as zeros."""

    def __init__(self, optimizer: Optimizer, keys: Sequence[str]) -> None:
        super().__init__(optimizer)
        self.keys = keys

    def sample_state(self, group: Mapping[str, Any], ones: Tensor) -> dict[str, Any]:
        return {"step": 1, **dict.fromkeys(self.keys, ones)}

    def add(self, unit: Unit) -> None:
        for key in self.keys:
            self.state.shard(unit, key, unit.master.dtype)
        super().add(unit)

    def prepare(self, unit: Unit, positions: Mapping[int, int]) -> None:
        for index in positions:
            if not (state := self.state.of(unit, index)):
                state.update(step=0, **{k: self.state.zeros(unit, index, k) for k in self.keys})
            state["step"] = int(state["step"]) + 1


def steps_like(optimizer: Optimizer, cls: type[Optimizer]) -> bool:
    """Tell whether it is a `cls`, or of a subclass with no `step` of its own."""
    return isinstance(optimizer, cls) and unwrap(type(optimizer).step) is unwrap(cls.step)
