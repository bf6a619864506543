"""The optimizer's state, laid out like the weights: for each unit, one shard for each key.

`optimizer.state[p]` is what it would be in plain PyTorch, except that its tensors are flat and
cover this rank's piece. They are views of the shards, or stand-ins where those lie on disk.

Note [Rebound state]
    A script may point these views at memory of its own, as ms-swift does to free the GPU:

        state["exp_avg"].data = copy_on_the_host

    The script's tensor is the state from then on. When no view is left on a shard, the shard gives
    up its device memory. The engine's next use of the unit's state copies it all back in.
"""

import weakref
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from zeroimpl.optim.state_views import StateView, watched
from zeroimpl.sharding.unit import Unit
from zeroimpl.storage.placement import Location
from zeroimpl.storage.shard import Content, Shard

SCALARS = ("step", "mu_product", "eta", "mu")  # a 0-d parameter has their shape
_OFFLOAD_BUFFER = "_offload_buffer"
"""The end of the keys under which DeepSpeed's clients park host copies. Those are not state."""
_REBOUND = object()


class OnDisk:
    """Stands in `optimizer.state` for a tensor in the swap file."""

    def __init__(self, shard: Shard, span: slice) -> None:
        self.shard, self.span = shard, span

    def __repr__(self) -> str:
        return f"{self.span.stop - self.span.start} elements in the swap file"

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(
            "This optimizer state lies in the swap file. Read it with optimizer.state_dict() or "
            "zeroimpl.utils.safe_get_local_optimizer_state."
        )

    def read(self) -> Tensor:
        return self.shard.peek(self.span)


class OptimizerState:
    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer = optimizer
        self.shards: dict[Unit, dict[str, Shard]] = {}
        self._shown: dict[int, dict[str, object]] = {}
        """By the parameter's id, what has been put into `optimizer.state`, and not by the user."""
        self._rebound: dict[Unit, list[Shard]] = {}
        """The units with rebound views, and those of their shards that hold nothing any more."""
        self.dtype: torch.dtype | None = None
        """That of all floating-point state, if set."""
        self.scalar_keys = set(SCALARS)
        """The keys that are not element-wise, even where a piece has their tensor's shape."""

    def shard(self, unit: Unit, key: str, dtype: torch.dtype) -> Shard:
        if unit in self._rebound:
            self._take_back(unit)
        shards = self.shards.setdefault(unit, {})
        if key not in shards:
            numel, dtype = unit.layout.shard_numel, self._stored_as(unit, dtype)
            shards[key] = unit.optimizer_store.allocate(Content.OPTIMIZER_STATE, numel, dtype)
        return shards[key]

    def of(self, unit: Unit, index: int) -> dict[str, Any]:
        """Return a parameter's state, having taken in any tensor that the user put there."""
        if unit in self._rebound:
            self._take_back(unit)
        param = unit.params[index]
        state, shown = self._optimizer.state[param], self._shown.get(id(param), {})
        for key, value in state.items():
            if value is not shown.get(key) and isinstance(value, Tensor):
                state[key] = self._take_in(unit, index, key, value)
        return state

    def load(self, unit: Unit, index: int, state: Mapping[str, Any]) -> None:
        """Copy in the state of a whole parameter, or of this rank's piece of it."""
        own = {k: v.clone() if torch.is_tensor(v) and not v.dim() else v for k, v in state.items()}
        self._optimizer.state[unit.params[index]] = own
        self.of(unit, index)

    def elementwise(self, unit: Unit, index: int) -> dict[str, Shard]:
        """Return the shards in which a parameter has state."""
        state, shown = self.of(unit, index), self._shown.get(id(unit.params[index]), {})
        return {key: self.shards[unit][key] for key in shown if state.get(key) is shown[key]}

    def zeros(self, unit: Unit, index: int, key: str) -> Tensor | OnDisk:
        """Start a parameter's part of a shard afresh."""
        if key in self._shown.get(id(unit.params[index]), ()):
            self.shards[unit][key].write(0, unit.pieces[index].in_shard)
        return self.show(unit, index, key)

    def filled(self, unit: Unit, index: int, key: str, value: complex) -> Tensor | OnDisk:
        """Start a parameter's part of a shard, which need not exist yet, from a value."""
        shard = self.shard(unit, key, unit.master.dtype)
        if not value:
            return self.zeros(unit, index, key)
        shard.write(torch.tensor(value, dtype=shard.dtype), unit.pieces[index].in_shard)
        return self.show(unit, index, key)

    def show(self, unit: Unit, index: int, key: str) -> Tensor | OnDisk:
        """Return what stands in `optimizer.state` for a parameter's part of a shard."""
        shard, span = self.shards[unit][key], unit.pieces[index].in_shard
        notice = partial(_report_rebinding, weakref.ref(self), weakref.ref(unit), index, key)
        whole = unit.resources.comm.shard.size == 1 == len(unit.plan.parameters[index].shape)
        value = (
            watched(shard, span, whole, notice) if shard.store.in_memory else OnDisk(shard, span)
        )
        self._shown.setdefault(id(unit.params[index]), {})[key] = value
        return value

    def show_anew(self, unit: Unit) -> None:
        """Point `optimizer.state` at shards that have moved."""
        for index, param in enumerate(unit.params):
            if param in self._optimizer.state:
                state = self._optimizer.state[param]
                state.update({k: self.show(unit, index, k) for k in self.elementwise(unit, index)})

    def await_copies(self) -> None:
        """After `offload_states`, `optimizer.state` shows host memory that the step copies to."""
        for shard in (shard for shards in self.shards.values() for shard in shards.values()):
            if shard.store is not shard.home:
                shard.peek()

    def note_rebinding(self, unit: Unit, index: int, key: str, view: StateView) -> None:
        """See Note [Rebound state]."""
        shown = self._shown.get(id(unit.params[index]), {})
        if shown.get(key) is not view:  # it was no longer in `optimizer.state`
            return
        shown[key] = _REBOUND
        emptied, shard = self._rebound.setdefault(unit, []), self.shards[unit][key]
        views = (self._shown.get(id(param), {}).get(key) for param in reversed(unit.params))
        in_use = any(isinstance(other, StateView) and other.numel() for other in views)
        if not (in_use or shard.store.on_host or unit.resources.device.is_host):
            # Host pages that are never written take no memory.
            shard.move(unit.resources.stores[Location("host")], keep=False)
            emptied.append(shard)

    def take_back_rebound(self) -> None:
        """Copy all state that lies in the script's own tensors into the shards."""
        for unit in list(self._rebound):
            self._take_back(unit)

    def clear(self) -> None:
        self.shards.clear()
        self._shown.clear()
        self._rebound.clear()

    def _take_back(self, unit: Unit) -> None:
        for shard in self._rebound.pop(unit):
            shard.move(shard.home, keep=False)
        for index, param in enumerate(unit.params):
            if state := self._optimizer.state.get(param):
                for key in [key for key in state if str(key).endswith(_OFFLOAD_BUFFER)]:
                    del state[key]
                self.of(unit, index)

    def _stored_as(self, unit: Unit, dtype: torch.dtype) -> torch.dtype:
        """A checkpoint may bring bf16 state, which torch's own optimizers cannot step with."""
        if not dtype.is_floating_point:
            return dtype
        torchs = type(self._optimizer).__module__.startswith("torch.optim.")
        return self.dtype or (unit.master.dtype if torchs else dtype)

    def _take_in(self, unit: Unit, index: int, key: str, value: Tensor) -> Tensor | OnDisk:
        piece = unit.pieces[index]
        if key in self.scalar_keys:
            return value
        if value.shape == unit.plan.parameters[index].shape:
            value = unit.flatten(index, value)[piece.in_parameter]
        elif value.shape != (piece.length,):
            return value
        dtype = unit.master.dtype if value.is_floating_point() else value.dtype
        self.shard(unit, key, dtype).write(value.detach(), piece.in_shard)
        return self.show(unit, index, key)


def _report_rebinding(
    to: weakref.ref[OptimizerState], of: weakref.ref[Unit], index: int, key: str, view: StateView
) -> None:
    """The references are weak, or a `state_dict()` that the script keeps would keep the engine."""
    if (state := to()) is not None and (unit := of()) is not None:
        state.note_rebinding(unit, index, key, view)
