"""Gradients of a backward that runs inside a forward, as those of a tiled loss do.

They belong to a loss that the engine has not seen yet. Only that loss's backward says whether it is
divided by the accumulation steps, and what weight it has. So they wait here, whole, until then.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from zeroimpl.sharding.parameters.info import ParamInfo


class InnerGradients:
    def __init__(self) -> None:
        self.waiting: dict[tuple[ParamInfo, float], Tensor] = {}
        """By parameter, and by what `engine.scale` has multiplied the inner loss with."""
        self.counted_with: float | None = None
        """The factor that gradients were given since the last forward."""

    @torch.no_grad()
    def add(self, info: ParamInfo, grad: Tensor, prescale: float) -> None:
        if (info, prescale) in self.waiting:
            self.sum_of(info, prescale).add_(grad)
        else:
            self.waiting[info, prescale], self.counted_with = grad.detach().to_dense(), None

    def sum_of(self, info: ParamInfo, prescale: float) -> Tensor:
        """Return the tensor that a parameter's gradients are added to, which starts as zeros."""
        if (info, prescale) not in self.waiting:
            unit, plan = info.unit, info.unit.plan.parameters[info.position]
            zeros = unit.resources.device.zeros(plan.numel, unit.plan.dtype)
            self.waiting[info, prescale] = zeros.view(plan.shape)
        self.counted_with = None
        return self.waiting[info, prescale]

    def take(self, factor: float) -> Iterator[tuple[ParamInfo, Tensor, float]]:
        """Yield each gradient with its own factor, for a loss that is multiplied by `factor`."""
        if self.counted_with not in (None, factor):
            raise RuntimeError(
                "A forward has run a backward of its own, as a tiled loss does, and those "
                "gradients were already counted with another weight or scale_wrt_gas. Follow each "
                "such forward with its own engine.backward(), before another forward or a read of "
                "p.grad."
            )
        while self.waiting:
            (info, prescale), grad = self.waiting.popitem()
            self.counted_with = factor
            if factor:  # the mean of no tokens is NaN, and must count for nothing
                yield info, grad, factor / prescale

    def discard_one(self, info: ParamInfo) -> None:
        self.waiting = {key: grad for key, grad in self.waiting.items() if key[0] != info}

    def discard(self) -> None:
        self.waiting, self.counted_with = {}, None
