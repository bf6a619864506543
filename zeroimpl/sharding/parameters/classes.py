"""The classes that a user's `Parameter` has while it is in a unit.

The parameter remains the same Python object, with its true shape, so optimizers, hooks and tied
modules keep working. Only its `__class__` and its memory change:

    in no unit   the original class, on its own memory
    gathered     `ManagedParam` and the original class, on a part of the unit's buffer
    sharded      `ShardedParam` and both of those, on a placeholder: see Note [On-demand gathers]
"""

from copy import deepcopy
from functools import cache, partial
from typing import Any, NamedTuple

from torch import Tensor, nn

from zeroimpl import torch_private
from zeroimpl.sharding.parameters import on_demand
from zeroimpl.sharding.parameters.deferred_gradient import DeferredGradient, require_gradient
from zeroimpl.sharding.parameters.ds_attributes import DeepSpeedAttributes
from zeroimpl.sharding.parameters.info import INFO, ParamInfo, known_info, name_of, param_info
from zeroimpl.sharding.parameters.merging import Merges, caller_name, recorded
from zeroimpl.sharding.parameters.metadata import is_no_op_move
from zeroimpl.sharding.parameters.on_demand import DeferredTensor, ShardedParam, unmanaged
from zeroimpl.sharding.parameters.raw import DATA, local_grad, point_at, set_local_grad
from zeroimpl.torch_private import uncompiled


def _merges_of(param: Any) -> tuple[Merges, int] | None:
    """Return the record of a frozen weight's edits and its position, or None if none is kept."""
    unit, index = known_info(param)
    if unit.merges is None or param.requires_grad or not param.is_floating_point():
        return None
    return unit.merges, index


class ManagedParam(DeepSpeedAttributes):
    """Mixed into the class of every parameter that is in a unit, whether gathered or sharded.

    It has no `__torch_function__`, so operations on a gathered weight run at full speed. It
    overrides only what torch would get wrong: `.data`, through which a script can edit the weight
    without moving its version counter; `.grad`, which is in the shards; copying and pickling; and
    the in-place sums of Note [Merge and unmerge].
    """

    __slots__ = ()
    original: type[nn.Parameter]
    """The class that the parameter had before."""

    add_ = __iadd__ = uncompiled(recorded(Tensor.add_, 1, _merges_of))
    sub_ = __isub__ = uncompiled(recorded(Tensor.sub_, -1, _merges_of))

    def share_memory_(self: Any) -> Tensor:
        self.data.share_memory_()  # taking `.data` makes the unit check where the memory is
        return self

    @property
    @uncompiled
    def data(self: Any) -> Tensor:
        """Return an alias of the gathered weight, and have the unit look for edits through it."""
        unit = known_info(self).unit
        if isinstance(self, ShardedParam):
            with unit.owner.gather_on_demand([unit]):
                return self.data  # type: ignore[attr-defined]
        unit.maybe_edited |= not unit.plan.packed  # bitsandbytes reads it in every call
        unit.data_uses += 1
        data, found = DATA.__get__(self), _merges_of(self)
        return data if found is None else found[0].watch(found[1], data)

    @data.setter
    @uncompiled
    def data(self: Any, value: Tensor) -> None:
        """Point the parameter at `value` (see Note [Aliases]), or move it to the host or back."""
        if value is self:
            return
        info = known_info(self)
        unit, device = info.unit, info.unit.resources.device
        unit.data_uses += 1
        if isinstance(value, ShardedParam | DeferredTensor) or torch_private.is_intercepted(value):
            value = value.view_as(value).detach()
        if unit.plan.packed and not isinstance(self, ShardedParam) and value.is_set_to(self):
            return  # bitsandbytes does this in every call
        # Below stage 3, `p.data = p.data.cpu()` is how scripts free the GPU for something else.
        to_host = unit.owner.stage < 3 and device.is_offloaded(value)
        alike = (value.shape, value.dtype) == (self.shape, self.dtype)
        if not alike or (value.device != self.device and not to_host):
            unit.owner.replace(self, value)
            return
        if to_host:  # the values may be new, so they are first assigned on the device, as an edit
            value = device.empty(value.numel(), value.dtype).view_as(value).copy_(value.detach())
        with unit.owner.gather_on_demand([unit]):
            if (found := _merges_of(self)) is None or value.is_set_to(self):
                unit.rebind(info.position, value)
            else:
                found[0].edit(found[1], partial(unit.rebind, info.position, value), caller_name())
        if unit.owner.stage < 3:
            del value  # or it would count as a view that keeps the unit on the device
            unit.owner.move(info, to_host)

    @property
    @uncompiled
    def grad(self: Any) -> Tensor | None:
        """Return a tensor that stands for the gradient over all ranks: see `GradientAccess`.

        Between autograd's accumulation and the reducer's hook, it is this rank's own gradient
        instead.
        """
        grad, info = local_grad(self), known_info(self)
        if (backend := torch_private.tracing_backend()) is not None:
            _admit_to_graph(self, info, backend)  # dynamo reads `.grad` of each input of a graph
            return None
        if grad is None and (stamp := info.unit.owner.access.stamp(info)) is not None:
            return DeferredGradient.of(self, stamp)
        return grad

    @grad.setter
    @uncompiled
    def grad(self: Any, value: Tensor | None) -> None:
        if isinstance(value, DeferredGradient) and value.param is self:
            require_gradient(self, value.stamp)
            return  # the assignment that ends `p.grad *= 2`, whose edit has already been made
        if isinstance(value, DeferredTensor):
            value = value.clone()
        info = known_info(self)
        info.unit.owner.access.assign(info, value)
        set_local_grad(self, None)

    @grad.deleter
    def grad(self: Any) -> None:
        self.grad = None

    def __repr__(self: Any) -> str:
        if isinstance(self, ShardedParam) and not known_info(self).unit.plan.persistent:
            return f"Sharded parameter of {on_demand.describe(self)}"
        return repr(unmanaged(self))

    def __deepcopy__(self: Any, memo: dict[int, Any]) -> nn.Parameter:
        with known_info(self).unit.owner.gather_on_demand([known_info(self).unit]):
            memo[id(self)] = copy = deepcopy(unmanaged(self))
        return copy

    def __reduce_ex__(self: Any, protocol: Any) -> Any:
        if not on_demand.may_pickle(self):
            raise on_demand.cannot_pickle(self)
        return unmanaged(self).__reduce_ex__(protocol)


def _admit_to_graph(weight: Tensor, info: ParamInfo, backend: Any) -> None:
    """Let dynamo make a weight an input of the graph that it is tracing, or stop it.

    A graph reads its inputs straight from memory, so it may take only gathered weights.
    See Note [Compile].
    """
    if isinstance(weight, ShardedParam):
        torch_private.break_graph(
            f"{name_of(info)} is used outside the call of its own module, where zeroimpl has yet "
            "to gather it.",
            "Compile a module that contains it, name it in the config's zeroimpl.unsharded, or "
            "leave out fullgraph=True.",
        )
    if not info.unit.plan.persistent and torch_private.records_cuda_graphs(backend):
        raise RuntimeError(
            f"CUDA graphs need {name_of(info)} at a fixed address, but stage 3 gathers it into any "
            'free buffer. Compile with mode="default" or "max-autotune-no-cudagraphs", or use '
            "stage 2."
        )
    torch_private.guard_class(weight)  # so that the graph never runs while the weight is sharded


class Classes(NamedTuple):
    """The two classes between which a parameter switches. Both are named after its original."""

    gathered: type[nn.Parameter]
    sharded: type[nn.Parameter]


@cache
def _classes(original: type[nn.Parameter]) -> Classes:
    name, namespace = original.__name__, {"original": original, "__module__": __name__}
    base = nn.Parameter if original is Tensor else original  # as torch.compile expects of a weight
    if base.to is not Tensor.to:
        namespace["to"] = _to_unless_packed
    gathered = type(name, (ManagedParam, base), namespace)
    return Classes(gathered, type(name, (ShardedParam, ManagedParam, base), namespace))


def _to_unless_packed(self: Any, *args: Any, **kwargs: Any) -> Tensor:
    """bitsandbytes' `to` makes a new parameter even if nothing changes, as in each call of DoRA."""
    if known_info(self).unit.plan.packed and is_no_op_move(Tensor.to, (self, *args), kwargs):
        return self
    return self.original.to(self, *args, **kwargs)


def classes_for(param: Any) -> Classes:
    original: Any = param.original if isinstance(param, ManagedParam) else type(param)
    return _classes(original)


def move_in(param: nn.Parameter, info: ParamInfo, nothing: Tensor) -> None:
    """Make a parameter a sharded one, on the placeholder `nothing`. It leaves any earlier unit."""
    move_out(param, nothing)
    param.__class__ = classes_for(param).sharded
    vars(param)[INFO] = info


def move_out(param: Any, value: Tensor) -> None:
    """Make a parameter a plain one again, on the memory of `value`, without a gradient."""
    if (info := param_info(param)) is not None:
        info.unit.owner.forget(param, value)
        del vars(param)[INFO]
        param.__class__ = param.original
    set_local_grad(param, None)
    point_at([param], [value])
