"""Gradients of a backward that runs inside a forward, as those of a tiled loss do.

They belong to a loss that the engine has not seen yet. Only that loss's backward says whether it is
divided by the accumulation steps, and what weight it has. So they wait here, whole, until then.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from zeroimpl.runtime.gradient import Recipe
from zeroimpl.sharding.home import Home


class InnerGradients:
    def __init__(self) -> None:
        self.waiting: dict[tuple[Home, float], Tensor] = {}
        """By parameter, and by what `engine.scale` has multiplied the inner loss with."""
        self.counted_with: float | None = None
        """The factor that gradients were given since the last forward."""

    @torch.no_grad()
    def add(self, home: Home, grad: Tensor | Recipe, prescale: float) -> None:
        key, self.counted_with = (home, prescale), None
        if key not in self.waiting:
            if isinstance(grad, Tensor):
                self.waiting[key] = grad.detach().to_dense()
                return
            unit, position = home
            plan = unit.plan.parameters[position]
            zeros = unit.resources.device.zeros(plan.numel, unit.plan.dtype)
            self.waiting[key] = zeros.view(plan.shape)
        if isinstance(grad, Tensor):
            self.waiting[key].add_(grad)
        else:
            grad.put(self.waiting[key], 1.0, add=True)

    def take(self, factor: float) -> Iterator[tuple[Home, Tensor, float]]:
        """Yield each gradient with its own factor, for a loss that is multiplied by `factor`."""
        if self.counted_with not in (None, factor):
            raise RuntimeError(
                "A forward has run a backward of its own, as a tiled loss does, and those "
                "gradients were already counted with another weight or scale_wrt_gas. Follow each "
                "such forward with its own engine.backward(), before another forward or a read of "
                "p.grad."
            )
        while self.waiting:
            (home, prescale), grad = self.waiting.popitem()
            self.counted_with = factor
            if factor:  # the mean of no tokens is NaN, and must count for nothing
                yield home, grad, factor / prescale

    def discard_one(self, home: Home) -> None:
        self.waiting = {key: grad for key, grad in self.waiting.items() if key[0] != home}

    def discard(self) -> None:
        self.waiting, self.counted_with = {}, None
