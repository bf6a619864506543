"""What a user's `Parameter` becomes while an engine has it. It keeps its identity and shape.

Note [Touch]
    Hooks see modules being called, but a weight can be read anywhere. So a parameter has one of
    two classes, and swapping them costs a tenth of a microsecond:

    exposed   An ordinary tensor. It only notices `.data`, which can edit it in secret, and
              `.grad`, which lives in the shards.
    hidden    Its `__torch_function__` answers questions about metadata itself. Any use of the
              values is a touch: the unit is gathered and exposed while the operation runs.
"""

import enum
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack
from copy import deepcopy
from functools import cache
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn

from zeroimpl.sharding.compiling import admit_to_graph, uncompiled
from zeroimpl.sharding.metadata import (
    is_metadata,
    is_no_op_move,
    needs_own_memory,
    run_autograd_grad,
)
from zeroimpl.sharding.partition import Partition
from zeroimpl.torch_private import (
    in_backward,
    top_saved_tensor_hooks,
    tracing_backend,
    without_overrides,
)

if TYPE_CHECKING:
    from zeroimpl.sharding.unit import Unit

_HOME = "_zeroimpl_home"
_DATA: Any = vars(Tensor.__mro__[1])["data"]
_GRAD: Any = vars(Tensor.__mro__[1])["grad"]

touching: list[tuple[Callable[..., Any], Sequence[Any]]] = []
"""The operations that are running as touches, with their arguments."""


class Home(NamedTuple):
    unit: "Unit"
    position: int


class Keeper(Protocol):
    """The runtime, as a parameter sees it."""

    @property
    def stage(self) -> int: ...

    def touch(self, units: Sequence["Unit"]) -> AbstractContextManager[None]:
        """Gather and expose units for the length of a `with` block."""

    def write(self, home: Home, value: Tensor) -> None:
        """Set a whole parameter, without a gather, to a value that every rank has."""

    def in_pass(self) -> bool: ...

    def replace(self, param: nn.Parameter, value: Tensor) -> None:
        """Handle `param.data = value` where the shape, dtype or device differs."""

    def move(self, home: Home, to_host: bool) -> None:
        """Take note that the script has moved a parameter's weights to the host, or back."""

    def forget(self, param: nn.Parameter) -> None:
        """Take note that a parameter has left its unit."""

    def exclusive_parameters(self) -> Iterable[nn.Parameter]:
        """Return the parameters that another keeper must take all or none of."""

    def gradient_stamp(self, home: Home) -> object | None:
        """Return None if there is no gradient, or a token that changes when it is cleared."""

    def borrow_gradient(self, home: Home) -> Tensor:
        """Assemble the whole gradient, with all ranks. Edits of it reach the shards."""

    def set_gradient(self, home: Home, value: Tensor | None) -> bool:
        """Say False if the parameter is not trained, so that its gradient has no shards."""


def home_of(param: Tensor) -> Home | None:
    return vars(param).get(_HOME)


def _home(param: Any) -> Home:
    return vars(param)[_HOME]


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
        unit, index = _home_at_stage_3(self)
        return unit.number << 32 | index

    @property
    def ds_shape(self: Any) -> torch.Size:
        unit, index = _home_at_stage_3(self)
        return torch.Size(unit.plan.parameters[index].shape)

    @property
    def ds_numel(self: Any) -> int:
        return self.ds_shape.numel()

    @property
    def ds_status(self: Any) -> ZeroParamStatus:
        released = not _home_at_stage_3(self).unit.plan.persistent and isinstance(self, Hidden)
        return ZeroParamStatus.NOT_AVAILABLE if released else ZeroParamStatus.AVAILABLE

    @property
    def ds_tensor(self: Any) -> Tensor:
        """This rank's piece, flat and read-only. Its length differs between ranks."""
        return Partition.of(_home_at_stage_3(self))

    @property
    def partition_numel(self: Any) -> Callable[[], int]:
        """The elements that a rank holds on average."""
        ranks = _home_at_stage_3(self).unit.resources.mesh.shard.size
        return lambda: -(-self.ds_numel // ranks)


def _home_at_stage_3(param: Tensor) -> Home:
    if (home := _home(param)).unit.keeper.stage != 3:
        raise AttributeError("Parameters have DeepSpeed's attributes only at stage 3.")
    return home


class Exposed(DeepSpeedAttributes):
    """Mixed into the parameter's own class."""

    __slots__ = ()
    original: type[nn.Parameter]

    @property
    @uncompiled
    def data(self: Any) -> Tensor:
        unit = _home(self).unit
        if isinstance(self, Hidden):
            with unit.keeper.touch([unit]):
                return self.data
        unit.maybe_edited = True
        return _DATA.__get__(self)

    @data.setter
    @uncompiled
    def data(self: Any, value: Tensor) -> None:
        if value is self:
            return
        home = _home(self)
        unit, device = home.unit, home.unit.resources.device
        if isinstance(value, Hidden | Deferred | Partition):
            value = value.view_as(value).detach()
        # Below stage 3, `p.data = p.data.cpu()` is how scripts lend the GPU to something else.
        to_host = unit.keeper.stage < 3 and device.is_offloaded(value)
        alike = (value.shape, value.dtype) == (self.shape, self.dtype)
        if not alike or (value.device != self.device and not to_host):
            unit.keeper.replace(self, value)
            return
        if to_host:  # The values may be new, and edits reach the shards and masters on the device.
            value = device.empty(value.numel(), value.dtype).view_as(value).copy_(value.detach())
        with unit.keeper.touch([unit]):
            unit.maybe_edited = True
            _DATA.__set__(self, value)
        if unit.keeper.stage < 3:
            del value  # or it would count as a view that keeps the unit on the device
            unit.keeper.move(home, to_host)

    @property
    @uncompiled
    def grad(self: Any) -> Tensor | None:
        grad, home = local_grad(self), _home(self)
        if (backend := tracing_backend()) is not None:  # dynamo asks this of each input of a graph
            admit_to_graph(self, home, isinstance(self, Hidden), backend)
            return None
        if grad is None and (stamp := home.unit.keeper.gradient_stamp(home)) is not None:
            return Deferred.of(self, gradient=stamp)
        return grad

    @grad.setter
    @uncompiled
    def grad(self: Any, value: Tensor | None) -> None:
        if isinstance(value, Deferred):
            if value.gradient and value.param is self:
                return  # the second half of `p.grad *= 2`
            value = value.clone()
        home = _home(self)
        sharded = home.unit.keeper.set_gradient(home, value)
        set_local_grad(self, None if sharded else value)

    def __repr__(self: Any) -> str:
        if isinstance(self, Hidden) and not _home(self).unit.plan.persistent:
            return f"Sharded parameter of {_describe(self)}"
        return repr(_plain(self))

    def __deepcopy__(self: Any, memo: dict[int, Any]) -> nn.Parameter:
        with _home(self).unit.keeper.touch([_home(self).unit]):
            memo[id(self)] = copy = deepcopy(_plain(self))
        return copy

    def __reduce_ex__(self: Any, protocol: Any) -> Any:
        if isinstance(self, Hidden) and not _home(self).unit.plan.persistent:
            raise _cannot_pickle(self)
        return _plain(self).__reduce_ex__(protocol)


class Hidden(Exposed):
    __slots__ = ()

    @classmethod
    @uncompiled
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        return _dispatch(func, args, kwargs or {})


class Deferred(Tensor):
    """Stands for a weight or a gradient, and fetches it only if its values are used.

    `state_dict()` and `p.grad` give these, so that neither of them communicates. Asked for its
    address or for a gradient of its own, it turns into an ordinary copy.
    """

    param: nn.Parameter
    gradient: object | None
    """The stamp of a gradient, or None for a weight."""

    @staticmethod
    def of(param: nn.Parameter, gradient: object | None = None) -> "Deferred":
        dtype = _home(param).unit.master.dtype if gradient else param.dtype
        fill = torch.nan if dtype.is_floating_point else 0
        nothing = torch.full((), fill, dtype=dtype, device=param.device).expand(param.shape)
        deferred = nothing.detach().as_subclass(Deferred)
        deferred.param, deferred.gradient = param, gradient
        return deferred

    @classmethod
    @uncompiled
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs, first = kwargs or {}, args[0] if args else None
        if isinstance(first, Deferred):
            if func in (Tensor.detach, _DATA.__get__) and home_of(first.param):
                return Deferred.of(first.param, first.gradient)
            if needs_own_memory(func, args, kwargs):
                value = first.clone()
                first.__class__ = Tensor  # type: ignore[assignment]
                vars(first).clear()
                _DATA.__set__(first, value)
                return func(*args, **kwargs)
        return _dispatch(func, args, kwargs)

    def fetch(self) -> Tensor:
        """Return the real tensor. A weight's unit must be exposed."""
        home = home_of(self.param)
        if not self.gradient:
            with without_overrides():
                return self.param.detach()
        if home is None or home.unit.keeper.gradient_stamp(home) is not self.gradient:
            raise RuntimeError(
                "This gradient has been cleared from the shards, by a step or by zero_grad. To "
                "keep a gradient for later, take p.grad.clone()."
            )
        return home.unit.keeper.borrow_gradient(home)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Sharded {'gradient' if self.gradient else 'weight'} of {_describe(self)}"

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        memo[id(self)] = copy = self.clone()
        return copy

    def __reduce_ex__(self, protocol: Any) -> Any:
        home = home_of(self.param)
        if self.gradient or (home is not None and isinstance(self.param, Hidden)):
            raise _cannot_pickle(self)
        return self.fetch().__reduce_ex__(protocol)


def _dispatch(func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    """See Note [Touch]."""
    if func is torch.autograd.grad:
        return run_autograd_grad(*args, **kwargs)
    first = args[0] if args else None
    if is_metadata(func, first):
        with without_overrides():
            return func(*args, **kwargs)
    if isinstance(first, Hidden):
        unit, index = _home(first)
        if is_no_op_move(func, args, kwargs) and _may_defer(unit):
            return first
        if func in (Tensor.stride, Tensor.is_contiguous):
            shape = unit.plan.parameters[index].shape
            twin = torch.empty_strided(shape, unit.strides[index], device="meta")
            return func(twin, *args[1:], **kwargs)
        if func is Tensor.detach and _may_defer(unit):
            return Deferred.of(args[0])
        if func is Tensor.copy_ and not torch.is_grad_enabled() and type(args[1]) is Tensor:
            unit.keeper.write(Home(unit, index), args[1].expand(args[0].shape))
            return first

    by_keeper: dict[Keeper, dict[Unit, None]] = {}
    for leaf in _leaves((args, kwargs)):
        param = leaf.param if isinstance(leaf, Deferred) and not leaf.gradient else leaf
        if isinstance(param, Hidden):
            unit = _home(param).unit
            by_keeper.setdefault(unit.keeper, {})[unit] = None
    with ExitStack() as stack:
        touching.append((func, args))
        stack.callback(touching.pop)
        for keeper, units in by_keeper.items():
            stack.enter_context(keeper.touch(list(units)))
        return func(*_fetched(args), **_fetched(kwargs))


def _may_defer(unit: "Unit") -> bool:
    """Autograd and saved-tensor hooks hand tensors to C++, where nothing would fetch them."""
    busy = unit.keeper.in_pass() or in_backward() or top_saved_tensor_hooks() is not None
    return not unit.plan.persistent and not busy


def _leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, slice):
        value = (value.start, value.stop, value.step)
    if isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _leaves(item)
    else:
        yield value


def _fetched(value: Any) -> Any:
    if isinstance(value, Deferred):
        return value.fetch()
    if isinstance(value, dict):
        return {key: _fetched(item) for key, item in value.items()}
    if isinstance(value, list | tuple) and any(isinstance(x, Deferred) for x in _leaves(value)):
        return (list if isinstance(value, list) else tuple)(map(_fetched, value))
    return value


def _plain(param: Any) -> nn.Parameter:
    """Return an unmanaged parameter with the same memory and attributes."""
    unit = _home(param).unit
    with unit.keeper.touch([unit]):
        plain = nn.Parameter(param.detach(), param.requires_grad)
    plain.__class__ = param.original
    vars(plain).update({key: value for key, value in vars(param).items() if key != _HOME})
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
    exposed: type[nn.Parameter]
    hidden: type[nn.Parameter]


@cache
def _classes(original: type[nn.Parameter]) -> Classes:
    namespace = {"original": original, "__module__": __name__}
    return Classes(*(type(original.__name__, (m, original), namespace) for m in (Exposed, Hidden)))


def classes_for(param: Any) -> Classes:
    original: Any = param.original if isinstance(param, Exposed) else type(param)
    return _classes(original)


def dense_strides(param: Tensor) -> tuple[int, ...]:
    """Return strides without gaps that keep the parameter's memory format."""
    twin = torch.empty_strided(param.shape, param.stride(), device="meta")
    return torch.empty_like(twin).stride()


def local_grad(param: Tensor) -> Tensor | None:
    """Return what autograd has accumulated on this rank, and nobody has taken yet."""
    with without_overrides():
        return _GRAD.__get__(param)


def take_local_grad(param: Tensor) -> Tensor | None:
    with without_overrides():
        grad = _GRAD.__get__(param)
        _GRAD.__set__(param, None)
    return grad


def set_local_grad(param: Tensor, value: Tensor | None) -> None:
    with without_overrides():
        _GRAD.__set__(param, value)


def point_at(params: Sequence[Tensor], tensors: Sequence[Tensor]) -> None:
    """Change the memory of parameters. Their version counters do not move."""
    with without_overrides():
        for param, tensor in zip(params, tensors, strict=True):
            _DATA.__set__(param, tensor)


def move_in(param: nn.Parameter, home: Home, placeholder: Tensor) -> None:
    move_out(param, placeholder)
    param.__class__ = classes_for(param).hidden
    vars(param)[_HOME] = home


def move_out(param: Any, value: Tensor) -> None:
    """Make a parameter a plain one that holds `value`."""
    if (home := home_of(param)) is not None:
        home.unit.keeper.forget(param)
        del vars(param)[_HOME]
        param.__class__ = param.original
    set_local_grad(param, None)
    point_at([param], [value])
