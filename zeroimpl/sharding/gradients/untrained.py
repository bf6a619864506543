"""Gradients of the parameters that require one, but that the engine does not train.

They may have just been unfrozen, or another optimizer may train them. Their gradients are reduced
into shards like all others, and `p.grad` gives the average. As in plain PyTorch, it is None for a
parameter that no rank has used, and it lasts until it is cleared: the engine's step leaves it.
"""

from collections.abc import Callable, Iterable

from zeroimpl.schedule.passes import PassManager
from zeroimpl.sharding.gradients.gradient import not_finite
from zeroimpl.sharding.parameters.info import ParamInfo
from zeroimpl.sharding.reducer import Reducer
from zeroimpl.sharding.unit import Unit
from zeroimpl.torch_private import without_overrides


class UntrainedGradients:
    """Knows which of `Reducer.untrained` exist on any rank. `GradientAccess` owns it."""

    def __init__(
        self, passes: PassManager, reducer: Reducer, flush: Callable[[bool], None]
    ) -> None:
        self._passes, self._reducer, self._flush = passes, reducer, flush
        self.existing: dict[Unit, int] = {}
        """A bit for each parameter that had a gradient when the ranks last agreed."""
        self.outdated = False
        """There has been a backward since."""
        self.dropped_for: str | None = None
        """The parameter whose overflow has made all be dropped, since the last backward."""
        self.culprit: str | None = None
        """The same, once someone has missed them. The next step then lowers the loss scale."""
        self._wanted: set[ParamInfo] = set()
        """Those that have required a gradient in a backward since the ranks last agreed."""
        self._carried: dict[Unit, int] = {}
        """Those that had a gradient at the last step, and have not been cleared since."""
        self._spoilt: dict[Unit, int] = {}

    @property
    def has_news(self) -> bool:
        """Whether this rank has a gradient that the ranks have yet to agree on."""
        reducer = self._reducer
        return self.outdated and any(g.used for g in reducer.untrained.values())

    def expect_backward(self, units: Iterable[Unit]) -> None:
        """Call it on all ranks, also on those where the backward will not reach this model."""
        self.outdated, self.dropped_for = True, None
        with without_overrides():
            for unit in (unit for unit in units if not unit.plan.trainable):
                wanted = (i for i, param in enumerate(unit.params) if param.requires_grad)
                self._wanted.update(ParamInfo(unit, index) for index in wanted)

    def exists(self, info: ParamInfo) -> bool:
        unit, index = info
        if unit.params[index].requires_grad or info in self._wanted:
            if self.outdated:
                self.agree()
            self.culprit = self.culprit or self.dropped_for
        return bool(self.existing.get(unit, 0) >> index & 1)

    def check(self, info: ParamInfo) -> None:
        unit, index = info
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
        passes.barrier(purpose)
        gradients = reducer.untrained.values()
        mine = tuple((g.unit.number, g.used) for g in gradients if g.used)
        culprit = next(not_finite(gradients), None) if reducer.has_loss_scale else None
        _, messages = passes.barrier(purpose, (mine, culprit, reducer.weight is not None))
        units = {gradient.unit.number: gradient.unit for gradient in gradients}
        for number, bits in (pair for used, _, _ in messages for pair in used):
            if (unit := units.get(number)) is not None:
                self.existing[unit] = self.existing.get(unit, 0) | bits
        if any(weighted for _, _, weighted in messages):
            for unit, bits in self._carried.items():
                self._spoilt[unit] = self._spoilt.get(unit, 0) | bits
        self.outdated, self._wanted = False, set()
        if culprits := [culprit for _, culprit, _ in messages if culprit]:
            self.discard()  # so that their optimizer skips them, as under a GradScaler
            self.dropped_for = min(culprits)[-1]

    def carry_over(self, factor: float) -> None:
        """At a step, multiply the shards by `factor`, to suit the next loss scale and weights."""
        self._carried, self.outdated, self.culprit = dict(self.existing), False, None
        self._wanted.clear()
        for gradient in self._reducer.untrained.values():
            if factor != 1 and gradient.filled:
                gradient.write(gradient.shard.read() * factor)

    def lose_weights(self) -> None:
        """Take note that the sum of the losses' weights is being forgotten before a step."""
        for unit, gradient in self._reducer.untrained.items():
            self._spoilt[unit] = self.existing.get(unit, 0) | gradient.used

    def note_assignment(self, info: ParamInfo, exists: bool) -> None:
        unit, bit = info.unit, 1 << info.position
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
        self._wanted = {info for info in self._wanted if info.unit is not unit}
        for bits in (self.existing, self._carried, self._spoilt):
            bits.pop(unit, None)
