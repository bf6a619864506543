"""The reducer: from each parameter's gradient to the owner's shard.

    autograd --copy, scale, cast--> full buffer --reduce-scatter--> shard --(+)--> ...

At stages 2 and 3 the full buffer is borrowed for one unit's backward. At stages 0 and 1 it is
kept, gradients add up in it until the accumulation boundary, and the shard is a view of it.
Long sums of 16-bit gradients go elsewhere: see Note [Accumulating 16-bit gradients].

With replicas, the shards of stages 2 and 3 hold their own shard group's sum until the boundary.
The last reduction takes that along, and adds up the replicas.

Shards accumulate and a missing gradient is zeros, so reducing a unit early, twice, or only for
the sake of a peer never changes the result.
"""

from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from zeroimpl.comm.collectives import Transfer
from zeroimpl.comm.hops import Feedback
from zeroimpl.config import Config
from zeroimpl.device.heap import HeapGuard
from zeroimpl.runtime.accumulation import MOST_IN_16_BITS, MOST_REDUCTIONS_IN_16_BITS
from zeroimpl.runtime.gradient import ERROR, Gradient, Recipe
from zeroimpl.runtime.inner_gradients import InnerGradients
from zeroimpl.runtime.passes import LossFactors, Passes
from zeroimpl.runtime.schedule import Kind
from zeroimpl.runtime.script import Entry, Op
from zeroimpl.sharding.home import Home
from zeroimpl.sharding.shards import Resources
from zeroimpl.sharding.unit import Unit
from zeroimpl.storage.pool import Views
from zeroimpl.storage.window import Window

MOST_IN_FLIGHT = 4
"""More reductions than this hide no more time, however large the bucket."""
MOST_FILLING = 4
"""Beyond this many incomplete units, the stalest is reduced: the rest of it may never come."""


UNSCALED_LOSS = (
    "This engine trains in fp16 with a loss scale, but a backward has run on a loss that was not "
    "scaled, so small gradients would be rounded to zero. Call this engine's backward(loss), or "
    "engine.scale(loss).backward(), which each tile of a tiled loss needs too."
)


class _Reduction(NamedTuple):
    gradient: Gradient
    transfer: Transfer
    borrowed: list[Tensor]
    window: Window
    """On the shard. It is opened early, so that the sum so far travels meanwhile."""
    errors: Window | None


class Reducer:
    def __init__(self, passes: Passes, resources: Resources, config: Config) -> None:
        self._passes, self._resources, self._config = passes, resources, config
        self.gradients: dict[Unit, Gradient] = {}
        """Of the units that the engine trains."""
        self.untrained: dict[Unit, Gradient] = {}
        """Of any others that have had a gradient: see `untrained.py`."""
        self.inner = InnerGradients()
        self._in_flight: deque[_Reduction] = deque()
        self._filling: dict[Gradient, None] = {}  # least recently delivered to first
        self.share = 1 / passes.link.size if config.gradient_allreduce_op == "mean" else 1.0
        self.loss_scale = 1.0
        self.has_loss_scale = False
        self.batch_factor = 1.0
        """What a backward without a weight counts for: one over the accumulation steps."""
        self.weight: float | None = None
        """The sum of the weights that this rank's losses were given since the last step."""
        self.last_correction = 1.0
        self.has_reduced = False
        self._weighed: LossFactors | None = None
        self.at_boundary = True
        self.no_sync = False
        self.stays_local = False
        """The optimizer wants each rank's own gradients: see `finish_alone`."""
        self.in_backward = False
        """The running pass is a backward of this engine's model."""
        self.backwards = 0
        """How many of those this rank has run since the gradients were last cleared."""
        self._held_back = 0  # backwards since the last reduction
        self._reduces_early = False
        self._heap = HeapGuard()

    @property
    def holds_back(self) -> bool:
        """Whether gradients stay on this rank when a backward ends."""
        if self.stays_local:
            return True
        if self._reduces_early and self._held_back + 1 >= MOST_IN_16_BITS:
            return False
        return self.no_sync or (self._config.zero_optimization.stage < 2 and not self.at_boundary)

    @property
    def op(self) -> Op:
        """How a backward reduces, unless it holds back."""
        waits = self._resources.mesh.replicate.size > 1 and not self.at_boundary
        return (
            Op.REDUCE_WITHIN if waits and self._config.zero_optimization.stage >= 2 else Op.REDUCE
        )

    def add(self, unit: Unit) -> None:
        self.gradients[unit] = gradient = Gradient(unit, self._config)
        self._reduces_early |= gradient.storage.reduces_early

    def gradient_of(self, unit: Unit) -> Gradient:
        if (gradient := self.gradients.get(unit) or self.untrained.get(unit)) is None:
            self.untrained[unit] = gradient = Gradient(unit, self._config)
        return gradient

    def all_gradients(self) -> list[Gradient]:
        return [*self.gradients.values(), *self.untrained.values()]

    def takes_recipes(self, unit: Unit) -> bool:
        """In 16 bits, adding term by term would round too often."""
        if (gradient := self.gradients.get(unit)) is None:
            return False
        return unit.plan.dtype == gradient.wire_dtype == gradient.shard.dtype == torch.float32

    # During backward

    def deliver(self, unit: Unit, index: int, grad: Tensor | Recipe) -> None:
        """Take one parameter's gradient, and reduce the unit if that completes it."""
        if self.inner.waiting or self.inner.counted_with is not None:
            self.count_inner(self._passes.loss)
        gradient = self.gradient_of(unit)
        if self._passes.loss.weight is not None:
            self.count_weight()
        self.put(gradient, index, grad, self._correction())
        self._count_delivery(gradient)

    def _count_delivery(self, gradient: Gradient) -> None:
        unit = gradient.unit
        gradient.deliveries += 1
        if self.holds_back:
            return
        self._filling.pop(gradient, None)
        if gradient.deliveries == gradient.expected:
            self._passes.need(Entry(self.op, unit.number))
        elif gradient.kept is None and not unit.plan.tied:
            self._filling[gradient] = None
            if len(self._filling) > MOST_FILLING:
                self._passes.need(Entry(self.op, next(iter(self._filling)).unit.number))

    def count_inner(self, loss: LossFactors) -> None:
        """Add the gradients that the forward has made, as a part of this loss."""
        for (unit, index), grad, factor in self.inner.take(self.factor_for(loss)):
            self.put(self.gradient_of(unit), index, grad, factor)
            if self._passes.kind is Kind.BACKWARD:
                self._count_delivery(self.gradient_of(unit))

    def factor_for(self, loss: LossFactors) -> float:
        """Return what this engine wants a loss to be multiplied by."""
        if loss.weight is not None:
            return self.loss_scale * loss.weight
        return self.loss_scale * (self.batch_factor if loss.divided else 1.0)

    def count_weight(self) -> None:
        """Add the weight of the running backward, once."""
        loss = self._passes.loss
        if loss.weight is not None and loss is not self._weighed:
            self.weight, self._weighed = (self.weight or 0.0) + loss.weight, loss

    def put(self, gradient: Gradient, index: int, grad: Tensor | Recipe, factor: float) -> None:
        """Add a gradient to the full buffer."""
        if gradient.pending is None:
            self._open(gradient)
        elif gradient.backwards >= MOST_IN_16_BITS:
            gradient.widen_pending()
        gradient.put(index, grad, factor * self.share)

    def pass_is_ending(self, kind: Kind) -> None:
        if kind is Kind.BACKWARD:
            self.last_correction = self._correction()
        for gradient in reversed(self.all_gradients()):
            if gradient.deliveries:
                gradient.recent.append(gradient.deliveries)
                gradient.expected, gradient.deliveries = max(gradient.recent), 0
                gradient.backwards += 1
                if gradient.pending is not None and not self.holds_back:
                    self._passes.need(Entry(self.op, gradient.unit.number))
        if self.in_backward:
            self.backwards += 1
            self._held_back, self.in_backward = self._held_back + 1 if self.holds_back else 0, False

    def reduce_pending(self, gradients: Sequence[Gradient]) -> None:
        self._held_back = 0
        for gradient in reversed(gradients):
            if gradient.is_unreduced:
                self._passes.need(Entry(Op.REDUCE, gradient.unit.number))

    def finish_alone(self) -> None:
        """At stage 0, fill the shards without a reduction. Their sum over ranks is the gradient."""
        if self.inner.waiting:
            self.count_inner(LossFactors())
        for gradient in self.gradients.values():
            self._complete(gradient)
            gradient.filled, gradient.norm = True, None

    # The schedule's side

    def launch(self, unit: Unit, replicas: bool) -> bool:
        gradient, resources = self.gradient_of(unit), self._resources
        had_gradients = gradient.is_unreduced
        self.has_reduced |= unit.plan.trainable
        self._make_room(unit.numel)
        self._finish_earlier(gradient)
        full = self._complete(gradient)
        if gradient.reductions and not gradient.partial and gradient.storage.widens:
            replicas = True  # or the sum so far would travel, and be rounded, once more
        if not (gradient.partial and replicas):  # which moves the sum so far to the full buffer
            if gradient.reductions >= MOST_REDUCTIONS_IN_16_BITS:
                gradient.widen_shard()
            gradient.reductions += 1
        if gradient.partial == replicas:
            self._recount(gradient, full)
        window = gradient.shard.open(on_host=False, read=gradient.filled)

        borrowed = [full] if gradient.kept is None else []
        if full.dtype != gradient.wire_dtype:
            full = resources.pool.take(len(full), gradient.wire_dtype).copy_(full)
            borrowed.append(full)
        scratch = None
        if numel := resources.mesh.scratch_numel(full, replicas):
            borrowed.append(scratch := resources.pool.take(numel, full.dtype))
        errors = feedback = None
        if (loco := self._config.zero_optimization.zeropp_loco_param) and ERROR in gradient.carried:
            errors = gradient.carried[ERROR].open(on_host=False)
            feedback = Feedback(errors.wait(), loco.err_beta, self.loss_scale)
        transfer = resources.mesh.reduce(full, scratch, replicas, feedback, unit.plan.name)
        self._in_flight.append(_Reduction(gradient, transfer, borrowed, window, errors))
        resources.stats.reductions[unit.plan.name] += 1
        if not self._config.zero_optimization.overlap_comm:
            self.finish_transfers()
        return had_gradients

    def finish_transfers(self) -> None:
        while self._in_flight:
            self._finish_oldest()
        self._resources.stores.bridge.settle()

    # After backward

    def unscale(self, weights: Sequence[float | None]) -> float:
        """Return what turns the shards into true gradients, given every rank's `weight`."""
        total = sum(weight or 0.0 for weight in weights)
        return 1 / (self.loss_scale * (total * self.share if total else 1.0))

    def discard_one(self, unit: Unit, index: int) -> None:
        """Forget one gradient. The ranks must have met since the last reduction."""
        gradient = self.gradient_of(unit)
        self.inner.discard_one(Home(unit, index))
        gradient.used &= ~(1 << index)
        gradient.written &= ~(1 << index)
        if gradient.filled:
            gradient.write(0, unit.pieces[index].in_shard)

    def discard(self) -> None:
        """Forget the gradients of the trained units. No reduction may be in flight."""
        self.weight, self.has_reduced, self._held_back = None, False, 0
        self.backwards = 0
        self._filling.clear()
        self.inner.discard()
        for gradient in self.gradients.values():
            gradient.clear()

    def forget_errors(self) -> None:
        for gradient in self.gradients.values():
            if ERROR in gradient.carried:
                gradient.carried[ERROR].write(0)

    def _correction(self) -> float:
        """The loss may have been scaled by this engine, by another one, or by none."""
        loss = self._passes.loss
        return self.factor_for(loss) / (loss.factor * loss.prescale or 1.0)

    def _open(self, gradient: Gradient) -> None:
        """Give it a full buffer."""
        if gradient.kept is None:
            pool = self._resources.pool
            dtype = gradient.storage.full if self.holds_back else gradient.wire_dtype
            gradient.begin(
                full := pool.take(gradient.unit.layout.numel, dtype), pool.view_cache(full)
            )
            return
        self._finish_earlier(gradient)
        if gradient.reductions >= MOST_REDUCTIONS_IN_16_BITS:
            gradient.widen_shard()
        gradient.begin(kept := gradient.kept.at_home(), Views(kept))
        if gradient.filled and gradient.shard_is_view:
            # The sum so far stays in the buffer and is reduced again, so only one rank may have it.
            mine = gradient.shard.read() if self._resources.mesh.replicate.rank == 0 else 0
            kept.zero_()
            gradient.write(mine)
            gradient.written, gradient.filled = -1, False

    def _complete(self, gradient: Gradient) -> Tensor:
        if gradient.pending is None:
            self._open(gradient)
        self._filling.pop(gradient, None)
        return gradient.complete()

    def _recount(self, gradient: Gradient, full: Tensor) -> None:
        """Go from the sum of all replicas to each one's own, or back, and count nothing twice."""
        mesh = self._resources.mesh
        if gradient.partial:
            with gradient.shard.viewing(on_host=False) as so_far:
                mesh.shard.own_slice(full).add_(so_far)
        gradient.filled &= not gradient.partial and mesh.replicate.rank == 0
        gradient.partial = not gradient.partial

    def _make_room(self, numel: int) -> None:
        bucket = self._config.zero_optimization.reduce_bucket_size or 0
        while self._in_flight and (
            len(self._in_flight) >= MOST_IN_FLIGHT
            or numel + sum(reduction.gradient.unit.numel for reduction in self._in_flight) > bucket
        ):
            self._finish_oldest()

    def _finish_earlier(self, gradient: Gradient) -> None:
        while any(reduction.gradient is gradient for reduction in self._in_flight):
            self._finish_oldest()

    def _finish_oldest(self) -> None:
        gradient, transfer, borrowed, window, errors = self._in_flight.popleft()
        terms = transfer.wait()
        if errors is not None:
            errors.close(changed=True)
        gradient.receive(window, terms)
        if not gradient.shard.store.in_memory:
            self._heap.check()
        for buffer in borrowed:
            self._resources.pool.give(buffer)
