"""What `p.grad` returns: a tensor that assembles the whole gradient from the shards when used.

Note [Gradient views]
    In plain PyTorch, `p.grad.view(-1)` sees later backwards, and an edit of it is an edit of the
    gradient. Here the whole gradient is only a copy, and a backward adds to the shards. So when a
    torch operation returns a view of that copy, the script gets a `DeferredGradient` in its place,
    whose first use after a backward assembles the gradient again, into the same memory.

    Some aliases cannot be tracked like that: a NumPy array, an address, or the tensor `x` of
    `p.grad = x`. They work until the next backward, which raises if one of them still exists.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor, nn

from zeroimpl.sharding.parameters.info import ParamInfo, known_info, param_info
from zeroimpl.sharding.parameters.on_demand import DETACH, DeferredTensor
from zeroimpl.sharding.parameters.placeholder import Source, placeholder, source_of
from zeroimpl.sharding.parameters.raw import DATA, point_at
from zeroimpl.torch_private import storage_address, storage_users

SPENT = object()
"""The stamp of a gradient that `optimizer.step()` has consumed, and that nothing has cleared since.
`p.grad` is then not None, but has no values.
"""


@dataclass(eq=False)
class FullGradient:
    """An assembled gradient: this rank's copy of one parameter's whole gradient.

    `GradientAccess` makes it, and keeps it for as long as the script can reach its memory.

        open --written back--> closed --a backward--> outdated --assembled again--> open

    From any of these states, it is cleared when the parameter loses this gradient.
    """

    flat: Tensor
    unscale: float
    """The factor by which the shards were multiplied to give `flat`."""
    is_open: bool = True
    """Edits of `flat` will be written back. It closes whenever the shards are about to change."""
    is_outdated: bool = False
    """A backward has added to the shards since it was assembled."""
    is_cleared: bool = False
    when_closed: Tensor | None = None
    """A snapshot by which to detect a later edit. It is taken only if an untracked alias exists."""
    views: WeakValueDictionary[int, Tensor] = field(default_factory=WeakValueDictionary)
    """The deferred views that the script holds, by their ids."""

    @property
    def is_reachable(self) -> bool:
        return bool(self.views) or is_shared(self.flat)


class DeferredGradient(DeferredTensor):
    """The value of `p.grad`, or a view of it. It has no memory, and each use fetches the values."""

    stands_for = "gradient"
    stamp: object
    """Identifies the gradient, so that a use after it has been cleared is an error."""
    full: FullGradient | None = None
    """For a view, what it is a view of. It is None for `p.grad` itself."""

    @staticmethod
    def of(param: nn.Parameter, stamp: object) -> "DeferredGradient":
        unit, index = known_info(param)
        source = Source(partial(_fetch_whole, param, stamp))
        nothing = placeholder(*unit.geometry[index][:2], unit.master_dtype, param.device, source)
        return DeferredGradient.make(nothing, nothing, param, stamp=stamp)

    def answer(self, func: Callable[..., Any], args: Sequence[Any]) -> Tensor | None:
        if self.stamp is SPENT and func is Tensor.zero_:  # `zero_grad(set_to_none=False)`
            self.param.grad = None
            return self
        if self.full is None and func in DETACH:
            return self.make(self, self, self.param, stamp=self.stamp)
        return self._assign(args[1]) if self.full is None and func == DATA.__set__ else None

    def fetch(self) -> Tensor:
        source: Any = source_of(self)
        return source.fetch()

    def defer_if_view(self, result: Any) -> Any:
        """Replace the result of an operation on this gradient: see Note [Gradient views]."""
        if type(result) is not Tensor or result.layout is not torch.strided or result.is_conj():
            return result
        info = param_info(self.param)
        full = self.full or (info and info.unit.owner.access.assembled.get(info))
        if not full or full.is_cleared or result.dtype != full.flat.dtype or result.requires_grad:
            return result
        if storage_address(result) != storage_address(full.flat):
            return result
        geometry = result.shape, result.stride(), result.storage_offset()
        source = Source(partial(_fetch_view, self.param, self.stamp, full, geometry))
        nothing = placeholder(*geometry[:2], result.dtype, result.device, source)
        view = self.make(nothing, nothing, self.param, stamp=self.stamp, full=full)
        full.views[id(view)] = view
        return view

    def is_whole(self) -> bool:
        """Return whether this is `p.grad`, or a view with the same shape and strides."""
        if self.full is None:
            return True
        unit, index = known_info(self.param)
        alike = (self.shape, self.stride()) == unit.geometry[index][:2]
        return alike and not self.full.is_cleared

    def set_(self, *args: Any, **kwargs: Any) -> Any:
        if self.full is None:
            return self._assign(self.new_empty(0).set_(*args, **kwargs))
        return super().set_(*args, **kwargs)

    def _assign(self, value: Tensor) -> Tensor:
        """Handle `p.grad.data = value` as `p.grad = value`, and stand for the new gradient."""
        require_gradient(self.param, self.stamp)
        self.param.grad = value
        now: Any = self.param.grad
        point_at([self], [now])
        self.stamp = now.stamp
        return self

    def __repr__(self) -> str:  # type: ignore[override]
        return super().__repr__() if self.full is None else repr(self.fetch())

    def __reduce_ex__(self, protocol: Any) -> Any:
        return (super() if self.full is None else self.fetch()).__reduce_ex__(protocol)


def require_gradient(param: nn.Parameter, stamp: object) -> ParamInfo:
    """Raise unless the parameter still has the gradient of this stamp."""
    info = param_info(param)
    if info is None or stamp is SPENT or info.unit.owner.access.stamp(info) is not stamp:
        raise RuntimeError(
            "This gradient has been cleared from the shards, by a step, zero_grad or an "
            "assignment. To keep a gradient for later, take p.grad.clone()."
        )
    return info


def is_shared(tensor: Tensor) -> bool:
    """Return whether another tensor, or a NumPy array, has the same storage."""
    return storage_users(tensor.untyped_storage()) > 2  # the tensor, and the storage object


def _fetch_whole(param: nn.Parameter, stamp: object) -> Tensor:
    info = require_gradient(param, stamp)
    return info.unit.owner.access.assemble_whole(info)


def _fetch_view(param: nn.Parameter, stamp: object, full: FullGradient, geometry: tuple) -> Tensor:
    """As in plain PyTorch, a view keeps its last values once the gradient has been cleared."""
    if full.is_outdated or not (full.is_open or full.is_cleared):
        _fetch_whole(param, stamp)
    return full.flat.as_strided(*geometry)
