"""The tensors that `optimizer.state` and `optimizer.state_dict()` show of a shard."""

import os
import weakref
from collections.abc import Callable
from copy import deepcopy
from typing import Any

from torch import Tensor, nn

from zeroimpl.device.host import NOT_INHERITED
from zeroimpl.sharding.raw import point_at
from zeroimpl.storage.shard import Shard

_pinned: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()


class StateView(Tensor):
    """An ordinary tensor, except that it reports `view.data = other`.

    Operations on it, copies of it and pickles of it are plain tensors.
    """

    __torch_function__ = nn.Parameter.__torch_function__  # which is torch's "no override"
    on_rebinding: Callable[["StateView"], None] | None = None

    @property
    def data(self) -> Tensor:
        return super().data

    @data.setter
    def data(self, value: Tensor) -> None:
        point_at([self], [value])
        if self.on_rebinding is not None:
            self.on_rebinding(self)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return deepcopy(self.detach(), memo)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.detach().__reduce_ex__(protocol)


def watched(shard: Shard, span: slice, on_rebinding: Callable[[StateView], None]) -> Tensor:
    """Return a view of a shard that lies in memory."""
    view: Any = shard.peek(span).data  # unlike a slice, this keeps no base alive once it is rebound
    view.__class__, view.on_rebinding = StateView, on_rebinding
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
