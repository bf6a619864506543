"""What `p.grad` returns: a tensor that assembles the whole gradient from the shards when used."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from zeroimpl.sharding.parameters.info import ParamInfo, known_info, param_info
from zeroimpl.sharding.parameters.on_demand import DETACH, DeferredTensor
from zeroimpl.sharding.parameters.placeholder import Source, placeholder
from zeroimpl.sharding.parameters.raw import DATA, point_at

SPENT = object()
"""The stamp of a gradient that `optimizer.step()` has consumed, and that nothing has cleared since.
`p.grad` is then not None, but has no values.
"""

_CASTS = (Tensor.float, Tensor.to, Tensor.type, Tensor.type_as)


class DeferredGradient(DeferredTensor):
    """The value of `p.grad`. It has no memory, and each use asks `GradientAccess` for a copy."""

    stands_for = "gradient"
    stamp: object
    """Identifies the gradient, so that a use after it has been cleared is an error."""

    @staticmethod
    def of(param: nn.Parameter, stamp: object) -> "DeferredGradient":
        unit, index = known_info(param)
        source = Source(partial(_fetch, param, stamp))
        nothing = placeholder(*unit.geometry[index][:2], unit.update_dtype, param.device, source)
        return DeferredGradient.make(nothing, nothing, param, stamp=stamp)

    def answer(self, func: Callable[..., Any], args: Sequence[Any], kwargs: Any) -> Tensor | None:
        if self.stamp is SPENT and func is Tensor.zero_:  # `model.zero_grad(set_to_none=False)`
            info = known_info(self.param)
            if info.unit.owner.access.stamp(info) is SPENT:
                info.unit.owner.access.keep_as_zeros([info])
                return self
        if func in DETACH:
            return self.make(self, self, self.param, stamp=self.stamp)
        if func in _CASTS and self.dtype != self.param.dtype:
            # A 16-bit weight's gradient is fp32 here, but a script expects `float()` to copy it.
            probe = func(self.param.new_empty(0), *args[1:], **kwargs)
            if torch.is_tensor(probe) and probe.dtype != self.param.dtype:
                return func(self.fetch().clone(), *args[1:], **kwargs)
        return self._assign(args[1]) if func == DATA.__set__ else None

    def fetch(self) -> Tensor:
        return _fetch(self.param, self.stamp)

    def set_(self, *args: Any, **kwargs: Any) -> Any:
        return self._assign(self.new_empty(0).set_(*args, **kwargs))

    def _assign(self, value: Tensor) -> Tensor:
        """Handle `p.grad.data = value` as `p.grad = value`, and stand for the new gradient."""
        require_gradient(self.param, self.stamp)
        self.param.grad = value
        now: Any = self.param.grad
        point_at([self], [now])
        self.stamp = now.stamp
        return self


def require_gradient(param: nn.Parameter, stamp: object) -> ParamInfo:
    """Raise unless the parameter still has the gradient of this stamp."""
    info = param_info(param)
    if info is None or stamp is SPENT or info.unit.owner.access.stamp(info) is not stamp:
        raise RuntimeError(
            "This gradient has been cleared from the shards, by a step, zero_grad or an "
            "assignment. To keep a gradient for later, take p.grad.clone()."
        )
    return info


def _fetch(param: nn.Parameter, stamp: object) -> Tensor:
    info = require_gradient(param, stamp)
    return info.unit.owner.access.assemble_whole(info)
