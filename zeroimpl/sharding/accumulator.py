"""The backwards of one step: what each loss is multiplied by, and when gradients are reduced.

begin_step  ->  begin_micro_batch  ->  backward  ->  flush  ->  end_step
                        ^-----------------'
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from zeroimpl.config import Config
from zeroimpl.schedule.loss_factors import LossFactors
from zeroimpl.schedule.order import Op
from zeroimpl.schedule.passes import PassManager
from zeroimpl.schedule.schedule import PassKind
from zeroimpl.sharding.gatherer import Gatherer
from zeroimpl.sharding.gradients.access import GradientAccess
from zeroimpl.sharding.reducer import Reducer
from zeroimpl.sharding.shards import Resources
from zeroimpl.sharding.split.gradient import make_gradient
from zeroimpl.sharding.split.no_weight import backward_for_peers
from zeroimpl.sharding.unit import Unit
from zeroimpl.torch_private import in_function_forward, uncompiled


class Accumulator:
    """The layer of a `Runtime` that owns the `Reducer`, and alone changes its settings.

    The engine and the step call it to say where a micro-batch and a step begin. The gradient hooks
    call `note_gradient`.
    """

    def __init__(
        self,
        number: int,
        passes: PassManager,
        resources: Resources,
        config: Config,
        units: Mapping[int, Unit],
        gatherer: Gatherer,
    ) -> None:
        self.number, self.passes, self.gatherer = number, passes, gatherer
        self.stage = config.zero_optimization.stage
        self.reducer = Reducer(
            passes, resources, config, units, self._before_reduction, make_gradient
        )
        self.access = GradientAccess(passes, self.reducer, self.flush)
        self.used_for_peers: set[nn.Parameter] = set()
        """In a backward without weight, the model's parameters that a split layer has so far
        applied to peers' tokens: see Note [No weight].
        """

    def begin_step(self, loss_scale: float, has_loss_scale: bool, stays_local: bool) -> None:
        """Set what holds for all backwards up to the next update: see `Reducer`."""
        reducer = self.reducer
        reducer.loss_scale, reducer.has_loss_scale = loss_scale, has_loss_scale
        reducer.stays_local = stays_local

    def begin_micro_batch(self, at_boundary: bool, accumulation_steps: int) -> None:
        self.reducer.at_boundary, self.reducer.batch_factor = at_boundary, 1 / accumulation_steps

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        before, self.reducer.no_sync = self.reducer.no_sync, True
        try:
            yield
        finally:
            self.reducer.no_sync = before

    def loss_factors(self, weight: float | None, divided: bool) -> LossFactors:
        """Return what `backward` is to multiply a loss by."""
        factors = LossFactors(weight=weight, divided=divided, by_engine=True)
        factors.is_scaled, factors.loss_scale = self.reducer.has_loss_scale, self.reducer.loss_scale
        factors.factor = self.reducer.factor_for(factors)
        return factors

    def backward(self, loss: Tensor, factors: LossFactors, retain_graph: bool | None) -> None:
        """Run autograd as one pass. The hooks gather the weights and reduce the gradients."""
        self.access.note_backward()
        self.reducer.in_backward = True
        engines = () if factors.factor else self.passes.recent_participants((self.number,))
        with self.passes.during(PassKind.BACKWARD, (self.number,), self.backward_needs_peers()):
            self.passes.loss = factors
            self.reducer.count_loss()
            if factors.factor:  # the mean of no tokens is NaN, and must count for nothing
                scaled = loss if factors.factor == 1 else _widened(loss) * factors.factor
                scaled.backward(retain_graph=retain_graph)
            elif loss.requires_grad and any(engine.has_split_layers() for engine in engines):
                backward_for_peers(self.passes, loss, retain_graph)

    def scaled(self, loss: Tensor) -> Tensor:
        """Multiply a loss by the loss scale, and have its plain `backward()` say so."""
        passes, reducer = self.passes, self.reducer
        scale, has_loss_scale = reducer.loss_scale, reducer.has_loss_scale

        @uncompiled
        def announce(_: Tensor) -> None:
            passes.notice_backward()
            passes.loss.prescale = scale
            passes.loss.is_scaled |= has_loss_scale

        scaled = _widened(loss) * scale
        if scaled.requires_grad:
            scaled.register_hook(announce)
        return scaled

    def note_gradient(self) -> bool:
        """Prepare for a gradient from autograd. Return False if its backward is inside a forward.

        A plain `loss.backward()` does not go through `backward`, so it may first be noticed here.
        """
        passes = self.passes
        passes.notice_backward()
        self.gatherer.release_unaliased()  # so that the gradient can have its buffer
        if self.reducer.has_loss_scale and not passes.loss.is_scaled:
            raise RuntimeError(
                "This engine trains in fp16 with a loss scale, but a backward has run on a loss "
                "that was not scaled, so small gradients would be rounded to zero. Call this "
                "engine's backward(loss), or engine.scale(loss).backward(), which each tile of a "
                "tiled loss needs too."
            )
        inside_forward = not passes.loss.by_engine and (
            passes.kind is not PassKind.BACKWARD or in_function_forward()
        )
        self.access.note_backward(inside_forward)
        self.reducer.in_backward |= not inside_forward
        return not inside_forward

    def flush(self, trained_too: bool = True) -> None:
        """Reduce the gradients that have been held back."""
        reducer = self.reducer
        if reducer.inner.waiting:
            reducer.count_inner(LossFactors())
        gradients = reducer.all_gradients() if trained_too else list(reducer.untrained.values())
        if any(gradient.is_unreduced for gradient in gradients):
            self.access.write_back()
            with self.passes.during(PassKind.FLUSH, (self.number, trained_too)):
                reducer.reduce_pending(gradients)

    def end_step(self, unscale: float) -> None:
        """Clear the gradients that the step has used. `begin_step` has set the next loss scale."""
        self.access.untrained.carry_over(unscale * self.reducer.loss_scale)
        self.reducer.weight = None
        self.access.discard()

    def resume_step(self, weight: float | None) -> None:
        """Go on accumulating into gradient shards that a checkpoint has filled."""
        self.reducer.weight, self.reducer.has_reduced = weight, True
        self.access.had_backward = self.access.had_loss = True

    # As a `Participant`, which documents these

    def reduction(self) -> Op | None:
        return None if self.reducer.holds_back else self.reducer.op

    def backward_needs_peers(self) -> bool:
        return self.stage == 3 or not self.reducer.holds_back

    def awaits_update(self) -> bool:
        return self.access.uncounted and self.reducer.at_boundary and bool(self.reducer.gradients)

    def _before_reduction(self) -> None:
        self.access.write_back()
        self.access.unused = None


def _widened(loss: Tensor) -> Tensor:
    return loss.to(torch.promote_types(loss.dtype, torch.float32))
