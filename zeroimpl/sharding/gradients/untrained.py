"""The gradients of parameters that require one, but that the engine does not train.

Such a parameter may have just been unfrozen, or another optimizer may train it. Its gradient is
reduced into shards like any other, and `p.grad` gives the average. As in plain PyTorch, that is
None if no rank has used the parameter, and it lasts until it is cleared: the engine's step leaves
it alone.
"""

from collections.abc import Callable, Iterable

from zeroimpl.schedule.passes import PassManager
from zeroimpl.sharding.gradients.gradient import not_finite
from zeroimpl.sharding.parameters.info import ParamInfo, name_of
from zeroimpl.sharding.reducer import Reducer
from zeroimpl.sharding.unit import Unit
from zeroimpl.torch_private import without_overrides


class UntrainedGradients:
    """Knows which gradients in `Reducer.untrained` exist on any rank. `GradientAccess` owns it.

    A backward makes that knowledge `outdated`. The ranks `agree` on it again only when the script
    or the step asks, so a model without such parameters takes no extra vote. Sets of parameters are
    kept as one bit mask for each unit.
    """

    def __init__(
        self, passes: PassManager, reducer: Reducer, flush: Callable[[bool], None]
    ) -> None:
        self._passes, self._reducer, self._flush = passes, reducer, flush
        self.existing: dict[Unit, int] = {}
        """The parameters that had a gradient when the ranks last agreed."""
        self.outdated = False
        """There has been a backward since."""
        self.dropped_for: str | None = None
        """If an fp16 overflow has dropped them all since the last backward, the parameter at fault.
        """
        self.culprit: str | None = None
        """The same, once the script has asked for one of them. The next step then counts as an
        overflow, and lowers the loss scale.
        """
        self._required: set[ParamInfo] = set()
        """The parameters that have required a gradient in a backward since the ranks last agreed.
        """
        self._carried: dict[Unit, int] = {}
        """Those that had a gradient at the last step, and have not been cleared since."""
        self._invalid: dict[Unit, int] = {}
        """Those whose gradient mixes weighted losses with those of another step, so has no mean."""

    @property
    def has_news(self) -> bool:
        """Whether this rank has a gradient that the ranks have yet to agree on."""
        return self.outdated and any(g.used for g in self._reducer.untrained.values())

    def expect_backward(self, units: Iterable[Unit]) -> None:
        """Note that a backward begins. Call it on all ranks, even if it misses this model."""
        self.outdated, self.dropped_for = True, None
        with without_overrides():
            for unit in (unit for unit in units if not unit.plan.trainable):
                wanted = (i for i, param in enumerate(unit.params) if param.requires_grad)
                self._required.update(ParamInfo(unit, index) for index in wanted)

    def exists(self, info: ParamInfo) -> bool:
        """Return whether any rank has a parameter's gradient. After a backward, it is a barrier."""
        unit, index = info
        if unit.params[index].requires_grad or info in self._required:
            if self.outdated:
                self.agree()
            self.culprit = self.culprit or self.dropped_for
        return bool(self.existing.get(unit, 0) >> index & 1)

    def check(self, info: ParamInfo) -> None:
        """Raise if a parameter's gradient can no longer be unscaled."""
        if self._invalid.get(info.unit, 0) >> info.position & 1:
            raise RuntimeError(
                f"The gradient of {name_of(info)} was kept across a step or a zero_grad() of the "
                "engine, but losses with a weight are averaged within one step. "
                "Clear it in every step, with its own optimizer's zero_grad()."
            )

    def agree(self) -> None:
        """On all ranks, reduce what is held back, and learn which gradients the others have."""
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
                self._invalid[unit] = self._invalid.get(unit, 0) | bits
        self.outdated, self._required = False, set()
        if culprits := [culprit for _, culprit, _ in messages if culprit]:
            self.discard()  # so that their optimizer skips them, as under a GradScaler
            self.dropped_for = min(culprits)[-1]

    def carry_over(self, factor: float) -> None:
        """At a step, multiply the shards by `factor`, to suit the next loss scale and weights."""
        self._carried, self.outdated, self.culprit = dict(self.existing), False, None
        self._required.clear()
        for gradient in self._reducer.untrained.values():
            if factor != 1 and gradient.filled:
                gradient.write(gradient.shard.read() * factor)

    def lose_weights(self) -> None:
        """Mark all gradients as invalid, since the sum of their losses' weights is being reset."""
        for unit, gradient in self._reducer.untrained.items():
            self._invalid[unit] = self.existing.get(unit, 0) | gradient.used

    def note_assignment(self, info: ParamInfo, exists: bool) -> None:
        """Record an assignment to `p.grad`, and clear the unit's shard once no gradient is left."""
        unit, bit = info.unit, 1 << info.position
        for bits in (self.existing, self._carried, self._invalid):
            bits[unit] = bits.get(unit, 0) & ~bit
        self.existing[unit] |= bit * exists
        if not self.existing[unit]:
            self._reducer.gradient_of(unit).clear()

    def discard(self) -> None:
        self.existing, self._carried, self._invalid, self.outdated = {}, {}, {}, False
        for gradient in self._reducer.untrained.values():
            gradient.clear()

    def forget(self, unit: Unit) -> None:
        """Drop the gradients of a unit whose last parameter has left it."""
        if (gradient := self._reducer.untrained.pop(unit, None)) is not None:
            gradient.clear()
        self._required = {info for info in self._required if info.unit is not unit}
        for bits in (self.existing, self._carried, self._invalid):
            bits.pop(unit, None)
