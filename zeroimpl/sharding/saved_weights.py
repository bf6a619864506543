"""Gathering weights again in backward, by means of saved-tensor hooks.

Note [Unpack]
    Autograd saves weights along with activations, and those tensors would keep the whole model
    gathered. FSDP frees their storage, and refills it from a hook on the module's outputs. Here,
    while a sharded model runs, a pack hook replaces each saved weight with a `SavedWeightRef`,
    which says where the weight lies in its unit. When backward unpacks the reference, the unit is
    gathered. So it does not matter where a module's outputs go, and a unit that backward does not
    read, such as an embedding, is not gathered at all.

    Autograd applies only the innermost pair of hooks, so these pass all other tensors on to the
    pair outside them. Autograd also stops checking for in-place edits of saved tensors once there
    are hooks, so these do that too.

    No references are made under hooks that the model pushes inside a block, or under `torch.func`,
    which forbids all hooks. A saved parameter is then gathered through its placeholder, and a saved
    view of one keeps its unit in memory.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from zeroimpl import torch_private
from zeroimpl.sharding.adapters.wrappers import SavedWrapper, is_wrapper
from zeroimpl.sharding.binding import unit_at
from zeroimpl.sharding.gatherer import BackwardToken
from zeroimpl.sharding.parameters.classes import ManagedParam
from zeroimpl.sharding.parameters.info import param_info
from zeroimpl.sharding.parameters.on_demand import ShardedParam, on_demand_ops
from zeroimpl.sharding.parameters.placeholder import Source
from zeroimpl.sharding.unit import Unit
from zeroimpl.torch_private import PackHook, UnpackHook, storage_address, uncompiled, version

_PRODUCTS = ("linear", "matmul", "__matmul__", "mm", "addmm", "conv1d", "conv2d", "conv3d")
"""The operations in which autocast's copy of a frozen weight is recognised."""


@contextmanager
def saved_weight_hooks() -> Iterator[None]:
    """Apply the hooks in a `with` block, unless they are applied already or are forbidden."""
    outer = torch_private.top_saved_tensor_hooks()
    if outer is None and torch_private.saved_tensor_hooks_are_allowed():
        hooks = _Hooks(None)
        with torch_private.yielding_saved_tensor_hooks(hooks.pack, hooks.unpack):
            yield
        return
    if outer is not None and not isinstance(getattr(outer[0], "__self__", None), _Hooks):
        # Replace the model's own hooks with a pair that wraps them, and leave it to their owner to
        # pop that. It must outlast this block, because a custom autograd function saves its weights
        # only after the on-demand gather that has entered the block is over.
        hooks = _Hooks(outer)
        torch_private.pop_saved_tensor_hooks()
        torch_private.push_saved_tensor_hooks(hooks.pack, hooks.unpack)
    yield


@contextmanager
def mending_activations(mend: Callable[[Tensor], Tensor]) -> Iterator[None]:
    """Apply the hooks at any stage, and give backward `mend(t)` for each saved activation `t`."""
    if not (torch.is_grad_enabled() and torch_private.saved_tensor_hooks_are_allowed()):
        yield
        return
    hooks = _MendingHooks(models_own_hooks(), mend)
    with torch_private.yielding_saved_tensor_hooks(hooks.pack_marked, hooks.unpack_mended):
        yield


def models_own_hooks() -> tuple[PackHook, UnpackHook] | None:
    """Return the innermost pair of hooks that is not zeroimpl's, whether or not those wrap it."""
    top = torch_private.top_saved_tensor_hooks()
    hooks = top and getattr(top[0], "__self__", None)
    return hooks._outer if isinstance(hooks, _Hooks) else top


class SavedWeightRef(NamedTuple):
    """What autograd holds in place of a weight, a view of one, or autocast's copy of one."""

    unit: Unit
    position: int
    token: BackwardToken
    version: int
    """The parameter's version when it was saved."""
    cast: bool
    """The tensor is a view of a cast of the parameter, and not of the unit's buffer."""
    dtype: torch.dtype
    geometry: tuple[Any, ...]
    """The saved tensor's shape, strides and offset."""
    source: Source | None
    """Finds the old values after `p.data = other`, which a saved view or cast must keep. It is None
    for the parameter itself, which follows the assignment as it does in plain PyTorch.
    """


class _Hooks:
    """A pair of saved-tensor hooks, which hands whatever is no weight to the `outer` pair."""

    def __init__(self, outer: tuple[PackHook, UnpackHook] | None) -> None:
        self._outer = outer
        self.keeps_tensors = outer is None or not torch_private.is_checkpoint_hook(outer[0])
        """A non-reentrant checkpoint keeps nothing from the forward, but must see every tensor."""

    @uncompiled
    def pack(self, tensor: Tensor) -> Any:
        if self.keeps_tensors:
            if type(tensor) is not Tensor and is_wrapper(tensor) and _may_wrap_weights(tensor):
                return SavedWrapper.of(tensor, self.pack)
            if (ref := _reference_to(tensor)) is not None:
                return ref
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
        if type(packed) is SavedWrapper:
            return packed.rebuild(self.unpack)
        if self._outer is not None:
            return self._outer[1](packed)
        tensor, saved_version = packed
        if version(tensor) != saved_version:
            raise _edited_error(f"a tensor of shape {tuple(tensor.shape)}")
        return tensor


class _MendingHooks(_Hooks):
    def __init__(
        self, outer: tuple[PackHook, UnpackHook] | None, mend: Callable[[Tensor], Tensor]
    ) -> None:
        super().__init__(outer)
        self._mend = mend

    @uncompiled
    def pack_marked(self, tensor: Tensor) -> tuple[Any, bool]:
        is_plain = type(tensor) is Tensor and tensor.layout is torch.strided
        is_activation = is_plain and not isinstance(torch_private.view_base(tensor), nn.Parameter)
        return self.pack(tensor), is_activation

    @uncompiled
    def unpack_mended(self, marked: tuple[Any, bool]) -> Tensor:
        packed, is_activation = marked
        return self._mend(self.unpack(packed)) if is_activation else self.unpack(packed)


def _may_wrap_weights(wrapper: Any) -> bool:
    """Tell a weight from an activation. One that is trained has the codes of a `Float8Copy`."""
    inner = (getattr(wrapper, name) for name in wrapper.__tensor_flatten__()[0])
    plain = (tensor for tensor in inner if type(tensor) is Tensor)
    return not wrapper.requires_grad or any(storage_address(t) in unit_at for t in plain)


def _reference_to(tensor: Tensor) -> SavedWeightRef | None:
    """Return a reference if a tensor is a weight that will be released, and otherwise None.

    It may be a sharded parameter, a view of a unit's buffer, or a view of autocast's copy of a
    parameter. This runs for every saved tensor, so an activation leaves after one lookup.
    """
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
            return None  # the parameter has moved elsewhere, and this aliases its old values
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
    """Return the argument of the running on-demand operation that autocast has made `cast` from.

    A cast that the model has made itself does not count, since it may have been edited through
    `.data`, as straight-through estimators do.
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
    token, now = unit.owner.gatherer.token(unit), version(unit.version_aliases[position])
    source = None if tensor is unit.params[position] else unit.sources[position]
    return SavedWeightRef(unit, position, token, now, cast, tensor.dtype, geometry, source)


def _weight_for(ref: SavedWeightRef) -> Tensor:
    """Gather the unit of a reference, and rebuild the tensor that autograd has saved."""
    unit, position, token, saved_version, cast, dtype, geometry, source = ref
    if unit.num_params < len(unit.params) and param_info(unit.params[position]) is None:
        raise RuntimeError(
            f"Backward needs {unit.plan.parameters[position].name}, but its engine has been "
            "destroyed or has sharded it anew since the forward. Run the forward again."
        )
    if version(unit.version_aliases[position]) != saved_version:
        raise _edited_error(f"the parameter {unit.plan.parameters[position].name}")
    if source is not None and source.redirected:
        old = source.fetch()
        if cast:
            return old.to(dtype).as_strided(*geometry)
        return old.new_empty(0, dtype=dtype).set_(old.untyped_storage(), geometry[2], *geometry[:2])
    full = unit.owner.gatherer.fetch(unit, token)
    if cast:
        return unit.view(full, position).to(dtype).as_strided(*geometry)
    if dtype != unit.plan.dtype:
        return full.view(dtype).as_strided(*geometry)
    return unit.resources.pool.view_cache(full)[geometry].data


def _edited_error(what: str) -> RuntimeError:
    return RuntimeError(
        "one of the variables needed for gradient computation has been modified by an inplace "
        f"operation: {what}. Call backward before the step, or edit a clone."
    )
