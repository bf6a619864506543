"""Gradients of the parameters that require one, but that the engine does not train.

They may have just been unfrozen, or another optimizer may train them. Their gradients are reduced
into shards like all others, and `p.grad` gives the average. As in plain PyTorch, it is None for a
parameter that no rank has used, and it lasts until it is cleared: the engine's step leaves it.
"""

import math
from collections.abc import Callable

from zeroimpl.runtime.gradient import Gradient
from zeroimpl.runtime.passes import Passes
from zeroimpl.runtime.reducer import Reducer
from zeroimpl.sharding.home import Home
from zeroimpl.sharding.unit import Unit


class UntrainedGradients:
    """Knows which of `Reducer.untrained` exist on any rank. `GradientAccess` owns it."""

    def __init__(self, passes: Passes, reducer: Reducer, flush: Callable[[bool], None]) -> None:
        self._passes, self._reducer, self._flush = passes, reducer, flush
        self.existing: dict[Unit, int] = {}
        """A bit for each parameter that had a gradient when the ranks last agreed."""
        self.outdated = False
        """There has been a backward since."""
        self.overflowed = False
        """Some have been dropped since the last step, because the loss scale was too high."""
        self._carried: dict[Unit, int] = {}
        """Those that had a gradient at the last step, and have not been cleared since."""
        self._spoilt: dict[Unit, int] = {}

    @property
    def has_news(self) -> bool:
        """Whether this rank has a gradient that the ranks have yet to agree on."""
        reducer = self._reducer
        return self.outdated and any(g.used for g in reducer.untrained.values())

    def exists(self, home: Home) -> bool:
        unit, index = home
        if self.outdated:
            gradient = self._reducer.untrained.get(unit)
            new = (gradient.used if gradient else 0) & ~self.existing.get(unit, 0)
            if unit.params[index].requires_grad or new >> index & 1:  # it may be frozen by now
                self.agree()
        return bool(self.existing.get(unit, 0) >> index & 1)

    def check(self, home: Home) -> None:
        unit, index = home
        if self._spoilt.get(unit, 0) >> index & 1:
            raise RuntimeError(
                f"The gradient of {unit.plan.parameters[index].name} has outlasted a step or a "
                "zero_grad() of the engine, but losses with a weight are averaged within one step. "
                "Clear it in every step, with its own optimizer's zero_grad()."
            )

    def agree(self) -> None:
        """Complete the shards, and learn what the other ranks have. Call it on all ranks."""
        passes, reducer = self._passes, self._reducer
        self._flush(not reducer.stays_local)
        purpose = "a use of the gradient of a parameter that the engine does not train"
        passes.meet(purpose)
        gradients = reducer.untrained.values()
        mine = tuple((g.unit.number, g.used) for g in gradients if g.used)
        finite = not reducer.has_loss_scale or all(map(_is_finite, gradients))
        _, messages = passes.meet(purpose, (mine, finite, reducer.weight is not None))
        units = {gradient.unit.number: gradient.unit for gradient in gradients}
        for number, bits in (pair for used, _, _ in messages for pair in used):
            if (unit := units.get(number)) is not None:
                self.existing[unit] = self.existing.get(unit, 0) | bits
        if any(weighted for _, _, weighted in messages):
            for unit, bits in self._carried.items():
                self._spoilt[unit] = self._spoilt.get(unit, 0) | bits
        self.outdated = False
        if not all(finite for _, finite, _ in messages):
            self.overflowed = True  # and their optimizer skips them, as under a GradScaler
            self.discard()

    def carry_over(self, factor: float) -> None:
        """At a step, multiply the shards by `factor`, to suit the next loss scale and weights."""
        self._carried, self.outdated, self.overflowed = dict(self.existing), False, False
        for gradient in self._reducer.untrained.values():
            if factor != 1 and gradient.filled:
                gradient.write(gradient.shard.read() * factor)

    def lose_weights(self) -> None:
        """Take note that the sum of the losses' weights is being forgotten before a step."""
        for unit, gradient in self._reducer.untrained.items():
            self._spoilt[unit] = self.existing.get(unit, 0) | gradient.used

    def note_assignment(self, home: Home, exists: bool) -> None:
        unit, bit = home.unit, 1 << home.position
        for bits in (self.existing, self._carried, self._spoilt):
            bits[unit] = bits.get(unit, 0) & ~bit
        self.existing[unit] |= bit * exists
        if not self.existing[unit]:
            self._reducer.gradient_of(unit).clear()

    def discard(self) -> None:
        self.existing, self._carried, self._spoilt, self.outdated = {}, {}, {}, False
        for gradient in self._reducer.untrained.values():
            gradient.clear()

    def forget(self, unit: Unit) -> None:
        """Take note that a unit has been dissolved."""
        if (gradient := self._reducer.untrained.pop(unit, None)) is not None:
            gradient.clear()
        for bits in (self.existing, self._carried, self._spoilt):
            bits.pop(unit, None)


def _is_finite(gradient: Gradient) -> bool:
    return not gradient.filled or math.isfinite(gradient.squared_norm())
