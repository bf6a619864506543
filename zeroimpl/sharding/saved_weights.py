"""Weights that autograd saves for backward.

Note [Unpack]
    Autograd saves weights along with activations, which would keep the whole model gathered. So
    while a sharded model runs, a saved-tensor hook swaps each weight for a note of where it lies
    in its unit. When backward unpacks the note, that is the unit's use, and it is gathered. No
    hook on a module's outputs is involved, so it does not matter where the outputs go, and a unit
    that backward does not read, such as an embedding, is not gathered at all.

    Autograd applies only the innermost pair of hooks, so all other tensors are passed on to the
    pair outside. It also stops checking for in-place edits once there are hooks, so this does.

    Under a model's own hooks, and under `torch.func`, which forbids all hooks, there are no notes.
    A saved parameter is then gathered through its placeholder, and a saved view keeps its unit.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from zeroimpl import torch_private
from zeroimpl.sharding.binding import unit_at
from zeroimpl.sharding.gatherer import BackwardToken, Gatherer
from zeroimpl.sharding.parameters.classes import ManagedParam, ShardedParam, on_demand_ops
from zeroimpl.sharding.parameters.info import param_info
from zeroimpl.sharding.parameters.placeholder import Source
from zeroimpl.sharding.unit import Unit
from zeroimpl.torch_private import PackHook, UnpackHook, storage_address, uncompiled, version

_PRODUCTS = ("linear", "matmul", "__matmul__", "mm", "addmm", "conv1d", "conv2d", "conv3d")


@contextmanager
def saved_weight_hooks() -> Iterator[None]:
    """Apply the hooks inside a `with` block, or inside the foreign hooks around it."""
    outer = torch_private.top_saved_tensor_hooks()
    if outer is None and torch_private.saved_tensor_hooks_are_allowed():
        hooks = _Hooks(None)
        with torch_private.yielding_saved_tensor_hooks(hooks.pack, hooks.unpack):
            yield
        return
    if outer is not None and not isinstance(getattr(outer[0], "__self__", None), _Hooks):
        # Take their place, and be popped by their owner. A custom autograd function saves its
        # weights only after the touch that brought this code to run has ended.
        hooks = _Hooks(outer)
        torch_private.pop_saved_tensor_hooks()
        torch_private.push_saved_tensor_hooks(hooks.pack, hooks.unpack)
    yield


class SavedWeightRef(NamedTuple):
    unit: Unit
    position: int
    gatherer: Gatherer
    token: BackwardToken
    version: int
    cast: bool
    """The tensor is a view of a cast of the parameter, and not of the unit's buffer."""
    dtype: torch.dtype
    geometry: tuple[Any, ...]
    source: Source | None
    """A view or a cast keeps its values if `p.data` is rebound. The parameter itself has None."""


class _Hooks:
    def __init__(self, outer: tuple[PackHook, UnpackHook] | None) -> None:
        self._outer = outer
        self._checkpointed = outer is not None and torch_private.is_checkpoint_hook(outer[0])

    @uncompiled
    def pack(self, tensor: Tensor) -> Any:
        # A checkpoint keeps nothing from the forward, and counts on seeing every tensor.
        if not self._checkpointed and (note := _reference_to(tensor)) is not None:
            return note
        if self._outer is None:
            return tensor.detach(), version(tensor)
        if isinstance(tensor, ManagedParam) and (info := param_info(tensor)):
            with info.unit.owner.gather_on_demand([info.unit]):
                tensor = tensor.detach()  # the parameter itself will point elsewhere by backward
        return self._outer[0](tensor)

    @uncompiled
    def unpack(self, packed: Any) -> Tensor:
        if type(packed) is SavedWeightRef:
            return _weight_for(packed)
        if self._outer is not None:
            return self._outer[1](packed)
        tensor, saved_version = packed
        if version(tensor) != saved_version:
            raise _edited(f"a tensor of shape {tuple(tensor.shape)}")
        return tensor


def _reference_to(tensor: Tensor) -> SavedWeightRef | None:
    if isinstance(tensor, ShardedParam):
        info = param_info(tensor)
        assert info is not None
        unit, position = info
        return _reference(unit, position, False, tensor, unit.geometry[position])
    try:
        reference = unit_at.get(storage_address(tensor))
    except RuntimeError:  # sparse and wrapper tensors have no storage of their own
        return None
    found = None if reference is None else reference()
    if (found is None and not on_demand_ops) or tensor.is_conj() or tensor.is_neg():
        return None
    dtype, start = tensor.dtype, int(tensor.storage_offset())
    geometry = tensor.shape, tensor.stride(), start
    if found is not None:
        position = found.layout.index_at(start * dtype.itemsize // found.plan.dtype.itemsize)
        if position in found.external:
            return None  # it is an alias of values that the parameter has left behind
        return _reference(found, position, False, tensor, geometry)
    base = torch_private.view_base(tensor)
    source = _autocast_source(base)
    if source is None or (info := param_info(source)) is None:
        return None
    unit, position = info
    recast = base.dtype, unit.strides[position], source.device
    if (dtype, base.stride(), base.device) != recast:
        return None
    return _reference(unit, position, True, tensor, geometry)


def _autocast_source(cast: Tensor) -> Tensor | None:
    """Return the operand of the running touch that autocast has made `cast` from.

    A cast that the model made itself does not count, since it may have been edited through `.data`.
    """
    func, args = on_demand_ops[-1]
    operands = [arg for arg in args if isinstance(arg, Tensor)]
    if any(torch_private.view_base(arg) is cast for arg in operands):
        return None
    if cast.requires_grad:
        source = torch_private.cast_source(cast)
        return source if any(source is arg for arg in operands) else None
    # The cast of a frozen weight has no history. In a product, only one operand can be its source.
    alike = [arg for arg in operands if arg.numel() == cast.numel()]
    if getattr(func, "__name__", None) not in _PRODUCTS or len(alike) != 1:
        return None
    (source,) = alike
    fits = source.shape == cast.shape and source.dtype != cast.dtype
    return source if fits and not source.requires_grad else None


def _reference(
    unit: Unit, position: int, cast: bool, tensor: Tensor, geometry: tuple[Any, ...]
) -> SavedWeightRef | None:
    if unit.plan.persistent:
        return None
    gatherer = unit.owner.gatherer
    token, now = gatherer.token(unit), version(unit.version_aliases[position])
    source = None if tensor is unit.params[position] else unit.sources[position]
    return SavedWeightRef(
        unit, position, gatherer, token, now, cast, tensor.dtype, geometry, source
    )


def _weight_for(note: SavedWeightRef) -> Tensor:
    unit, position, gatherer, token, saved_version, cast, dtype, geometry, source = note
    if unit.residents < len(unit.params) and param_info(unit.params[position]) is None:
        raise RuntimeError(
            f"Backward needs {unit.plan.parameters[position].name}, but its engine has been "
            "destroyed or has sharded it anew since the forward. Run the forward again."
        )
    if version(unit.version_aliases[position]) != saved_version:
        raise _edited(f"the parameter {unit.plan.parameters[position].name}")
    if source is not None and source.redirected:
        old = source.fetch()
        if cast:
            return old.to(dtype).as_strided(*geometry)
        return old.new_empty(0, dtype=dtype).set_(old.untyped_storage(), geometry[2], *geometry[:2])
    full = gatherer.fetch(unit, token)
    if cast:
        return unit.view(full, position).to(dtype).as_strided(*geometry)
    if dtype != unit.plan.dtype:
        return full.view(dtype).as_strided(*geometry)
    return unit.resources.pool.view_cache(full)[geometry].data


def _edited(what: str) -> RuntimeError:
    return RuntimeError(
        "one of the variables needed for gradient computation has been modified by an inplace "
        f"operation: {what}. Call backward before the step, or edit a clone."
    )
