"""What a user's `Parameter` becomes while an engine has it. It keeps its identity and shape.

Note [On-demand gathers]
    Hooks see modules being called, but a weight can be read anywhere. So a parameter has one of
    two classes, and swapping them costs a tenth of a microsecond:

    exposed   An ordinary tensor. It only notices `.data`, which can edit it in secret, and
              `.grad`, which lives in the shards.
    hidden    Its `__torch_function__` answers questions about metadata itself. Any use of the
              values is a touch: the unit is gathered and exposed while the operation runs.
              Uses that go past `__torch_function__` are touches too: see Note [Placeholder].
"""

import enum
import weakref
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from copy import deepcopy
from functools import cache, partial
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor, nn

from zeroimpl.device.memory import outside_inference_mode, with_own_storage
from zeroimpl.sharding.parameters.compiling import admit_to_graph
from zeroimpl.sharding.parameters.full_gradient import SPENT, FullGradient
from zeroimpl.sharding.parameters.info import INFO, ParamInfo, known_info, param_info
from zeroimpl.sharding.parameters.merging import Merges, caller_name, reporting
from zeroimpl.sharding.parameters.metadata import (
    GIVE_ADDRESS,
    is_metadata,
    is_no_op_move,
    needs_own_memory,
    run_autograd_grad,
)
from zeroimpl.sharding.parameters.partition import LocalPiece
from zeroimpl.sharding.parameters.placeholder import Source, placeholder, source_of
from zeroimpl.sharding.parameters.raw import (
    DATA,
    local_grad,
    memory_of,
    point_at,
    set_local_grad,
    version_alias,
)
from zeroimpl.torch_private import (
    in_backward,
    intercept_operators,
    intercept_torchscript,
    is_intercepted,
    not_intercepted,
    outside_transforms,
    storage_address,
    top_saved_tensor_hooks,
    tracing_backend,
    tree_leaves,
    tree_map,
    uncompiled,
    without_overrides,
)

if TYPE_CHECKING:
    from zeroimpl.sharding.runtime import Runtime
    from zeroimpl.sharding.unit import Unit


on_demand_ops: list[tuple[Callable[..., Any], Sequence[Any]]] = []
"""The operations that are running as touches, with their arguments."""


class ZeroParamStatus(enum.Enum):
    """The values of `ds_status`. A unit that is arriving counts as not available."""

    AVAILABLE = 1
    NOT_AVAILABLE = 2
    INFLIGHT = 3


class DeepSpeedAttributes:
    """What DeepSpeed puts on parameters at stage 3. Scripts take `ds_id` to mean "sharded"."""

    __slots__ = ()

    @property
    def ds_id(self: Any) -> int:
        unit, index = _info_at_stage_3(self)
        return unit.number << 32 | index

    @property
    def ds_shape(self: Any) -> torch.Size:
        unit, index = _info_at_stage_3(self)
        return torch.Size(unit.plan.parameters[index].shape)

    @property
    def ds_numel(self: Any) -> int:
        return self.ds_shape.numel()

    @property
    def ds_status(self: Any) -> ZeroParamStatus:
        released = not _info_at_stage_3(self).unit.plan.persistent and isinstance(
            self, ShardedParam
        )
        return ZeroParamStatus.NOT_AVAILABLE if released else ZeroParamStatus.AVAILABLE

    @property
    def ds_tensor(self: Any) -> Tensor:
        """This rank's piece, flat and read-only. Its length differs between ranks."""
        return LocalPiece.of(_info_at_stage_3(self))

    @property
    def partition_numel(self: Any) -> Callable[[], int]:
        """The elements that a rank holds on average."""
        ranks = _info_at_stage_3(self).unit.resources.comm.shard.size
        return lambda: -(-self.ds_numel // ranks)


def _info_at_stage_3(param: Tensor) -> ParamInfo:
    if (info := known_info(param)).unit.owner.stage != 3:
        raise AttributeError("Parameters have DeepSpeed's attributes only at stage 3.")
    return info


def _merges_of(param: Any) -> tuple[Merges, int] | None:
    """Return what records the edits of a parameter, if anything does, and its position."""
    unit, index = known_info(param)
    if unit.merges is None or param.requires_grad or not param.is_floating_point():
        return None
    return unit.merges, index


class ManagedParam(DeepSpeedAttributes):
    """Mixed into the parameter's own class."""

    __slots__ = ()
    original: type[nn.Parameter]

    add_ = __iadd__ = uncompiled(reporting(Tensor.add_, 1, _merges_of))
    sub_ = __isub__ = uncompiled(reporting(Tensor.sub_, -1, _merges_of))

    def share_memory_(self: Any) -> Tensor:
        self.data.share_memory_()  # which tells the unit to look where the memory is now
        return self

    @property
    @uncompiled
    def data(self: Any) -> Tensor:
        unit = known_info(self).unit
        if isinstance(self, ShardedParam):
            with unit.owner.gather_on_demand([unit]):
                return self.data
        unit.maybe_edited = True
        data, found = DATA.__get__(self), _merges_of(self)
        return data if found is None else found[0].watch(found[1], data)

    @data.setter
    @uncompiled
    def data(self: Any, value: Tensor) -> None:
        if value is self:
            return
        info = known_info(self)
        unit, device = info.unit, info.unit.resources.device
        if isinstance(value, ShardedParam | DeferredTensor) or is_intercepted(value):
            value = value.view_as(value).detach()
        # Below stage 3, `p.data = p.data.cpu()` is how scripts lend the GPU to something else.
        to_host = unit.owner.stage < 3 and device.is_offloaded(value)
        alike = (value.shape, value.dtype) == (self.shape, self.dtype)
        if not alike or (value.device != self.device and not to_host):
            unit.owner.replace(self, value)
            return
        if to_host:  # The values may be new, and edits reach the shards and masters on the device.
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
        grad, info = local_grad(self), known_info(self)
        if (backend := tracing_backend()) is not None:  # dynamo asks this of each input of a graph
            admit_to_graph(self, info, isinstance(self, ShardedParam), backend)
            return None
        if grad is None and (stamp := info.unit.owner.access.stamp(info)) is not None:
            return DeferredTensor.gradient_of(self, stamp)
        return grad

    @grad.setter
    @uncompiled
    def grad(self: Any, value: Tensor | None) -> None:
        if isinstance(value, DeferredTensor):
            if value.gradient and value.param is self and value.is_whole_gradient():
                _require_gradient(self, value.gradient)
                return  # the second half of `p.grad *= 2`
            if value.full is None:
                value = value.clone()
            else:
                _materialize(value)
        info = known_info(self)
        info.unit.owner.access.assign(info, value)
        set_local_grad(self, None)

    @grad.deleter
    def grad(self: Any) -> None:
        self.grad = None

    def __repr__(self: Any) -> str:
        if isinstance(self, ShardedParam) and not known_info(self).unit.plan.persistent:
            return f"Sharded parameter of {_describe(self)}"
        return repr(_plain(self))

    def __deepcopy__(self: Any, memo: dict[int, Any]) -> nn.Parameter:
        with known_info(self).unit.owner.gather_on_demand([known_info(self).unit]):
            memo[id(self)] = copy = deepcopy(_plain(self))
        return copy

    def __reduce_ex__(self: Any, protocol: Any) -> Any:
        if isinstance(self, ShardedParam) and not known_info(self).unit.plan.persistent:
            raise _cannot_pickle(self)
        return _plain(self).__reduce_ex__(protocol)


class ShardedParam(ManagedParam):
    __slots__ = ()

    @classmethod
    @uncompiled
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        return _dispatch(func, args, kwargs or {})


class DeferredTensor(Tensor):
    """Stands for a weight or a gradient, and fetches it only if its values are used.

    `state_dict()` and `p.grad` give these, so that neither of them communicates. Asked for its
    address or for a gradient of its own, it turns into an ordinary tensor on the real memory.
    """

    param: nn.Parameter
    gradient: object | None
    """The stamp of a gradient, or None for a weight."""
    full: FullGradient | None = None
    """Set for a view of a gradient: see Note [Gradient views]."""

    @staticmethod
    def weight_of(param: nn.Parameter) -> "DeferredTensor":
        unit, index = known_info(param)
        return DeferredTensor._like(
            unit.version_aliases[index], unit.placeholders[index], param, None
        )

    @staticmethod
    def gradient_of(param: nn.Parameter, stamp: object) -> "DeferredTensor":
        unit, index = known_info(param)
        shape, strides, _ = unit.geometry[index]
        source = Source(partial(_fetch_gradient, param, stamp))
        nothing = placeholder(shape, strides, unit.master_dtype, param.device, source)
        return DeferredTensor._like(nothing, nothing, param, stamp)

    def view_of(self, result: Any) -> Any:
        """Defer what an operation on this gradient has returned, if it is a view of it."""
        if type(result) is not Tensor or result.layout is not torch.strided or result.is_conj():
            return result
        info = param_info(self.param)
        full = self.full or (info and info.unit.owner.access.assembled.get(info))
        if not full or full.is_cleared or result.dtype != full.flat.dtype or result.requires_grad:
            return result
        if storage_address(result) != storage_address(full.flat):
            return result
        geometry = result.shape, result.stride(), result.storage_offset()
        source = Source(partial(_fetch_view, self.param, self.gradient, full, geometry))
        nothing = placeholder(*geometry[:2], result.dtype, result.device, source)
        view = DeferredTensor._like(nothing, nothing, self.param, self.gradient)
        view.full, full.views[id(view)] = full, view
        return view

    def is_whole_gradient(self) -> bool:
        if self.full is None:
            return True
        unit, index = known_info(self.param)
        alike = (self.shape, self.stride()) == unit.geometry[index][:2]
        return alike and not self.full.is_cleared

    @staticmethod
    def _like(
        counted: Tensor, nothing: Tensor, param: nn.Parameter, stamp: object
    ) -> "DeferredTensor":
        """Make one on a placeholder, which shares the version counter of `counted`."""
        deferred: Any = version_alias(counted)
        point_at([deferred], [nothing])
        deferred.__class__, deferred.param, deferred.gradient = DeferredTensor, param, stamp
        return deferred

    @classmethod
    @uncompiled
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs, first = kwargs or {}, args[0] if args else None
        if isinstance(first, DeferredTensor) and first.follow_redirection():
            is_view = first.full is not None
            if func in (Tensor.detach, DATA.__get__) and not is_view:
                return DeferredTensor._like(first, first, first.param, first.gradient)
            if first.gradient is SPENT and func is Tensor.zero_:  # zero_grad(set_to_none=False)
                first.param.grad = None
                return first
            if first.gradient and func == DATA.__set__ and not is_view:
                return first.assign(args[1])
            if needs_own_memory(func, args, kwargs):
                _materialize(first, standalone=func in GIVE_ADDRESS)
                return func(*args, **kwargs)
        return _dispatch(func, args, kwargs)

    def set_(self, *args: Any, **kwargs: Any) -> Any:
        """torch does not show this to `__torch_function__`."""
        if self.gradient and self.full is None:
            return self.assign(self.new_empty(0).set_(*args, **kwargs))
        _materialize(self)
        return self.set_(*args, **kwargs)

    def assign(self, value: Tensor) -> "DeferredTensor":
        """Handle `p.grad.data = value`, which must reach the shards."""
        _require_gradient(self.param, self.gradient)
        self.param.grad = value
        now: Any = self.param.grad
        point_at([self], [now])
        self.gradient = now.gradient
        return self

    def follow_redirection(self) -> bool:
        """Go where the parameter has left its values, and say whether this is still deferred."""
        while (source := source_of(self)) is not None and source.redirected:
            point_at([self], [source.fetch()])
        if source is None:
            _materialize(self)
        return source is not None

    def fetch(self) -> Tensor:
        """Return the real tensor. A weight's unit must be exposed."""
        if self.gradient and (source := source_of(self)):
            return source.fetch()
        with without_overrides():
            return self.param.detach()

    def __repr__(self) -> str:  # type: ignore[override]
        if self.full is not None:
            return repr(self.fetch())
        return f"Sharded {'gradient' if self.gradient else 'weight'} of {_describe(self)}"

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        memo[id(self)] = copy = self.clone()
        return copy

    def __reduce_ex__(self, protocol: Any) -> Any:
        if not self.follow_redirection():
            return self.__reduce_ex__(protocol)
        if self.full is not None:
            return self.fetch().__reduce_ex__(protocol)
        if self.gradient or isinstance(self.param, ShardedParam):
            raise _cannot_pickle(self)
        return _plain(self.param).detach().__reduce_ex__(protocol)


def intercept_placeholders() -> None:
    """Have torch send their uses here, from now on. A second call does nothing."""
    intercept_operators(_intercept)
    intercept_torchscript(_call_torchscript)


def fetch_weight(unit: "weakref.ref[Unit]", index: int) -> Tensor:
    """Gather a parameter, and return an alias of it. Placeholders must not keep a unit alive."""
    if (found := unit()) is None:
        raise RuntimeError(
            "This tensor stands for a sharded weight whose model no longer exists. To keep a "
            "weight for later, take p.detach().clone()."
        )
    with found.owner.gather_on_demand([found]):
        found.maybe_edited |= not in_backward()
        return memory_of(found.params[index])


def _fetch_gradient(param: nn.Parameter, stamp: object) -> Tensor:
    info = _require_gradient(param, stamp)
    return info.unit.owner.access.assemble_whole(info)


def _fetch_view(param: nn.Parameter, stamp: object, full: FullGradient, geometry: tuple) -> Tensor:
    """As in plain PyTorch, a view keeps its last values once the gradient has been cleared."""
    if full.is_outdated or not (full.is_open or full.is_cleared):
        _fetch_gradient(param, stamp)
    return full.flat.as_strided(*geometry)


def _require_gradient(param: nn.Parameter, stamp: object) -> ParamInfo:
    info = param_info(param)
    if info is None or stamp is SPENT or info.unit.owner.access.stamp(info) is not stamp:
        raise RuntimeError(
            "This gradient has been cleared from the shards, by a step, zero_grad or an "
            "assignment. To keep a gradient for later, take p.grad.clone()."
        )
    return info


def _materialize(tensor: Tensor, standalone: bool = False) -> None:
    """Turn what stands for a weight or a gradient into a plain tensor on its memory."""
    while (source := source_of(tensor)) is not None:
        with outside_transforms(), outside_inference_mode():
            memory = source.fetch()
            if memory.is_inference():  # a copy of `ds_tensor`
                memory = memory.clone()
            alone = standalone and not is_intercepted(memory)
            point_at([tensor], [_standalone(memory) if alone else memory])
    if isinstance(tensor, DeferredTensor):
        tensor.__class__ = Tensor  # type: ignore[assignment]
        vars(tensor).clear()


def _standalone(memory: Tensor) -> Tensor:
    """Saving a view of a unit's buffer would save all of it."""
    is_part = memory.untyped_storage().nbytes() > memory.nbytes and memory.is_contiguous()
    return with_own_storage(memory) if is_part else memory


def _dispatch(func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    """Answer a call from Python on sharded or deferred tensors: see Note [On-demand gathers]."""
    if func is torch.autograd.grad:
        return run_autograd_grad(*args, **kwargs)
    first, rest = args[0] if args else None, (args[1:], kwargs)
    alone = len(args) + len(kwargs) == 1
    if is_metadata(func) and (alone or not any(map(_needs_fetch, tree_leaves(rest)))):
        with not_intercepted():
            return func(*args, **kwargs)
    if isinstance(first, ShardedParam):
        unit, index = known_info(first)
        if is_no_op_move(func, args, kwargs) and _may_defer(unit):
            return first
        if func is Tensor.detach and _may_defer(unit):
            return DeferredTensor.weight_of(args[0])
        if func is Tensor.copy_ and not torch.is_grad_enabled() and type(args[1]) is Tensor:
            unit.owner.write(ParamInfo(unit, index), args[1].expand(args[0].shape))
            return first
        if func in GIVE_ADDRESS and not unit.plan.persistent:
            unit.owner.gatherer.addressed.append(fetch_weight(weakref.ref(unit), index))
    return _run_with_values(func, args, kwargs)


@uncompiled
def _intercept(operator: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Run an operator that has been given a placeholder. See Note [Placeholder]."""
    return _run_with_values(operator, args, kwargs)


@uncompiled
def _call_torchscript(call: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    if any(map(_needs_fetch, tree_leaves((args, kwargs)))):
        return _run_with_values(call, args, kwargs)
    return call(*args, **kwargs)


def _needs_fetch(leaf: Any) -> bool:
    is_tensor = isinstance(leaf, Tensor)
    return is_tensor and (isinstance(leaf, ShardedParam | DeferredTensor) or is_intercepted(leaf))


def _run_with_values(func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    """Touch all the weights among the arguments at once, and call `func`."""
    by_owner: dict[Runtime, dict[Unit, None]] = {}
    infos: list[ParamInfo] = []
    gradients: list[DeferredTensor] = []
    for leaf in (leaves := tree_leaves((args, kwargs))):
        if isinstance(leaf, DeferredTensor) and leaf.follow_redirection():
            gradients += [leaf] if leaf.gradient else []
            leaf = None if leaf.gradient else leaf.param
        elif not isinstance(leaf, ManagedParam) and _needs_fetch(leaf):
            _materialize(leaf)
        if isinstance(leaf, ShardedParam):
            infos.append(info := known_info(leaf))
            by_owner.setdefault(info.unit.owner, {})[info.unit] = None
    with ExitStack() as stack:
        on_demand_ops.append((func, args))
        stack.callback(on_demand_ops.pop)
        for owner, units in by_owner.items():
            stack.enter_context(owner.gather_on_demand(list(units)))
        if any(isinstance(leaf, DeferredTensor) for leaf in leaves):
            args, kwargs = tree_map(_fetched, (args, kwargs))
        result = func(*args, **kwargs)
        for unit, index in infos:
            unit.require_shape(index)
    return tree_map(gradients[0].view_of, result) if gradients else result


def _may_defer(unit: "Unit") -> bool:
    """Inside a pass, the result is likely to go to a kernel that takes its address."""
    busy = unit.owner.in_pass() or in_backward() or top_saved_tensor_hooks() is not None
    return not unit.plan.persistent and not busy


def _fetched(leaf: Any) -> Any:
    return leaf.fetch() if isinstance(leaf, DeferredTensor) else leaf


def _plain(param: Any) -> nn.Parameter:
    """Return an unmanaged parameter with the same memory and attributes."""
    unit = known_info(param).unit
    with unit.owner.gather_on_demand([unit]):
        plain = nn.Parameter(_standalone(param.detach()), param.requires_grad)
    plain.__class__ = param.original
    vars(plain).update({key: value for key, value in vars(param).items() if key != INFO})
    return plain


def _describe(tensor: Any) -> str:
    return f"shape {tuple(tensor.shape)} and dtype {tensor.dtype}"


def _cannot_pickle(tensor: Any) -> TypeError:
    return TypeError(
        f"Cannot save a tensor of {_describe(tensor)}, because each rank holds only a part of "
        "it. On every rank, call engine.full_state_dict() and save its result on rank 0, or save "
        "inside `with zeroimpl.zero.GatheredParameters(model.parameters()):`."
    )


class Classes(NamedTuple):
    gathered: type[nn.Parameter]
    sharded: type[nn.Parameter]


@cache
def _classes(original: type[nn.Parameter]) -> Classes:
    namespace = {"original": original, "__module__": __name__}
    return Classes(
        *(type(original.__name__, (m, original), namespace) for m in (ManagedParam, ShardedParam))
    )


def classes_for(param: Any) -> Classes:
    original: Any = param.original if isinstance(param, ManagedParam) else type(param)
    return _classes(original)


def move_in(param: nn.Parameter, info: ParamInfo, nothing: Tensor) -> None:
    """Make a parameter a hidden one, on a placeholder."""
    move_out(param, nothing)
    param.__class__ = classes_for(param).sharded
    vars(param)[INFO] = info


def move_out(param: Any, value: Tensor) -> None:
    """Make a parameter a plain one that holds `value`."""
    if (info := param_info(param)) is not None:
        info.unit.owner.forget(param, value)
        del vars(param)[INFO]
        param.__class__ = param.original
    set_local_grad(param, None)
    point_at([param], [value])
