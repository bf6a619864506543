"""The tensors that `optimizer.state` and `optimizer.state_dict()` show of a shard."""

import os
import weakref
from collections.abc import Callable
from copy import deepcopy
from typing import Any

from torch import Tensor, nn

from zeroimpl.device.host import NOT_INHERITED
from zeroimpl.sharding.parameters.raw import point_at
from zeroimpl.storage.shard import Shard

_INDEXING = """
    __getitem__ __setitem__ gather index_add index_add_ index_copy index_copy_ index_fill
    index_fill_ index_put index_put_ index_select narrow put_ scatter scatter_ scatter_add_ select
    take
"""
_pinned: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()


class StateView(Tensor):
    """This rank's flat piece of a tensor of the optimizer's state.

    It reports `view.data = other`, and refuses indices, which would be meant for the whole tensor.
    Results of operations on it, copies of it and pickles of it are plain tensors.
    """

    __torch_function__ = nn.Parameter.__torch_function__  # which is torch's "no override"
    on_rebinding: Callable[["StateView"], None] | None = None
    is_whole = False
    """Whether the piece is the whole tensor, in its own shape, on every rank."""

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        point_at([self], [value])
        if self.on_rebinding is not None:
            self.on_rebinding(self)

    def detach(self) -> Tensor:
        alias: Any = Tensor.detach(self)
        alias.__class__, alias.is_whole = StateView, self.is_whole
        return alias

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
        if not (view.is_whole or takes_all):
            raise IndexError(
                "optimizer.state holds this rank's flat piece of each tensor, so an index would "
                "not mean the elements that it means in the parameter. Use "
                "zeroimpl.utils.safe_get_full_optimizer_state and safe_set_full_optimizer_state."
            )
        return getattr(Tensor, name)(view, *args, **kwargs)

    return method


for _name in _INDEXING.split():
    setattr(StateView, _name, _refusing_indices(_name))


def watched(
    shard: Shard, span: slice, is_whole: bool, on_rebinding: Callable[[StateView], None]
) -> Tensor:
    """Return a view of a shard that lies in memory."""
    view: Any = shard.peek(span).data  # unlike a slice, this keeps no base alive once it is rebound
    view.__class__, view.is_whole, view.on_rebinding = StateView, is_whole, on_rebinding
    return guarded(view, shard)


def guarded(view: Tensor, shard: Shard) -> Tensor:
    """Make a view of a pinned shard raise in a forked child: Note [Pinned memory and fork]."""
    if not shard.store.is_inherited:
        _pinned[id(view)] = view
    return view


class _NotInherited(StateView):
    @classmethod
    def __torch_function__(cls, *args: Any, **kwargs: Any) -> Any:
        raise RuntimeError(NOT_INHERITED)


def _in_forked_child() -> None:
    for view in list(_pinned.values()):
        view.__class__ = _NotInherited


os.register_at_fork(after_in_child=_in_forked_child)
