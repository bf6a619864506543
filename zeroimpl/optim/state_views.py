"""`StateView`: the tensors that a script sees in `optimizer.state` and `optimizer.state_dict()`.

Note [Parked views]
    While a worker updates a shard, its views must not be read. So they are first *parked*: pointed
    at placeholders, like a released weight. The first use of a view waits for the worker, and
    points it at the shard again. A view that nobody uses stays parked from step to step.
"""

import os
import weakref
from collections.abc import Callable
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor, nn

from zeroimpl.device.host import NOT_INHERITED
from zeroimpl.sharding.parameters.on_demand import materialize
from zeroimpl.sharding.parameters.placeholder import Source, placeholder, source_of
from zeroimpl.sharding.parameters.raw import point_at
from zeroimpl.storage.shard import Shard
from zeroimpl.torch_private import tree_leaves

_INDEXING = """
    __getitem__ __setitem__ gather index_add index_add_ index_copy index_copy_ index_fill
    index_fill_ index_put index_put_ index_select narrow put_ scatter scatter_ scatter_add_ select
    take
"""
"""The methods of `Tensor` that take indices."""
_pinned: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()
"""The views of pinned memory, which a forked child does not inherit."""


class StateView(Tensor):
    """This rank's flat piece of a tensor of optimizer state, as a view of its shard.

    It differs from a plain tensor in two ways. It reports `view.data = other`: see
    Note [Rebound state]. And it refuses to be indexed, because the script would mean an index into
    the whole tensor. Results of arithmetic on it, copies and pickles are plain tensors.
    """

    __torch_function__ = nn.Parameter.__torch_function__  # torch's marker for no override
    on_rebinding: Callable[["StateView"], None] | None = None
    source: tuple[Shard, slice] | None = None
    """What it is a view of. Views that are made from it have None."""
    is_whole = False
    """Whether each rank's piece is the whole tensor in its own shape, so that indices work."""

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        _unpark(self)
        point_at([self], [value])
        self.source = None
        if self.on_rebinding is not None:
            self.on_rebinding(self)

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(Tensor.detach(self))

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return deepcopy(Tensor.detach(self), memo)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return Tensor.detach(self).__reduce_ex__(protocol)


def _refusing_indices(name: str) -> Callable[..., Any]:
    def method(view: StateView, *args: Any, **kwargs: Any) -> Any:
        index = args[0] if name.startswith("__") else None
        takes_all = index is ... or (isinstance(index, slice) and index == slice(None))
        is_mask = isinstance(index, Tensor) and (index.dtype, index.shape) == (
            torch.bool,
            view.shape,
        )
        if not (view.is_whole or takes_all or is_mask):
            raise IndexError(
                "optimizer.state holds this rank's flat piece of each tensor, so an index would "
                "not mean the elements that it means in the parameter. Use "
                "zeroimpl.utils.safe_get_full_optimizer_state and safe_set_full_optimizer_state."
            )
        return getattr(Tensor, name)(view, *args, **kwargs)

    return method


def _keeping_class(name: str) -> Callable[..., Any]:
    def method(view: StateView, *args: Any, **kwargs: Any) -> Any:
        alias = getattr(Tensor.detach(view), name)(*args, **kwargs)
        alias.__class__, alias.is_whole = StateView, view.is_whole
        return alias

    return method


for _name in _INDEXING.split():
    setattr(StateView, _name, _refusing_indices(_name))
for _name in ("detach", "flatten", "ravel", "reshape", "view"):
    setattr(StateView, _name, _keeping_class(_name))


def state_view(
    shard: Shard, span: slice, is_whole: bool, on_rebinding: Callable[[StateView], None]
) -> Tensor:
    """Return a `StateView` of a span of a shard that lies in memory."""
    # A slice would keep the whole shard alive as its base after a rebinding. `.data` has no base.
    view: Any = shard.peek(span).data
    view.__class__, view.is_whole, view.on_rebinding = StateView, is_whole, on_rebinding
    view.source = shard, span
    return guard_against_fork(view, shard)


class _Parked(StateView):
    @classmethod
    def __torch_function__(cls, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        for leaf in tree_leaves((args, kwargs)):
            _unpark(leaf)
        return func(*args, **(kwargs or {}))


def park(view: object) -> None:
    """Make the next use of a `StateView` go through its shard: see Note [Parked views]."""
    if not isinstance(view, StateView) or view.source is None:
        return
    if source_of(view) is None:  # an operator that bypasses Python leaves the class as it was
        view.__class__ = StateView
        shard, span = view.source
        source = Source(lambda: shard.peek(span).data)
        point_at([view], [placeholder(view.shape, (1,), view.dtype, view.device, source)])
        view.__class__ = _Parked


def _unpark(view: object) -> None:
    if isinstance(view, _Parked):
        materialize(view)
        view.__class__ = StateView  # type: ignore[assignment]


def guard_against_fork(view: Tensor, shard: Shard) -> Tensor:
    """Make a view of a pinned shard raise in a forked child: see Note [Pinned memory and fork]."""
    if not shard.store.is_inherited:
        _pinned[id(view)] = view
    return view


class _NotInherited(StateView):
    """The class of a pinned view in a forked child, where reading it would crash the process."""

    @classmethod
    def __torch_function__(cls, *args: Any, **kwargs: Any) -> Any:
        raise RuntimeError(NOT_INHERITED)


def _in_forked_child() -> None:
    for view in list(_pinned.values()):
        view.__class__ = _NotInherited


os.register_at_fork(after_in_child=_in_forked_child)
