"""The reducer: from each parameter's gradient to the shard of the rank that owns it.

    autograd --copy, scale, cast--> full buffer --reduce-scatter--> added to the shard

At stages 2 and 3 the full buffer is taken from the pool for one unit's backward. At stages 0 and 1
it is kept, gradients add up in it until the accumulation boundary, and the shard is a view of it.
Long sums of 16-bit gradients go elsewhere: see Note [Accumulating 16-bit gradients].

With replicas (hybrid sharding), the shards of stages 2 and 3 hold their own shard group's sum until
the boundary. The last reduction takes that sum along, and adds up the replicas.

Shards accumulate and a missing gradient is zeros, so reducing a unit early, twice, or only because
a peer needs it never changes the result.
"""

from collections import deque
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import count
from typing import NamedTuple

from torch import Tensor

from zeroimpl.config import Config
from zeroimpl.distributed.collectives import Transfer
from zeroimpl.distributed.hierarchical import Feedback
from zeroimpl.schedule.loss_factors import LossFactors
from zeroimpl.schedule.order import Collective, Op
from zeroimpl.schedule.passes import PassManager
from zeroimpl.schedule.schedule import PassKind
from zeroimpl.sharding.gradients.gradient import (
    ERROR,
    MAX_BACKWARDS_IN_16_BITS,
    MAX_REDUCTIONS_IN_16_BITS,
    Gradient,
    scale_into,
)
from zeroimpl.sharding.gradients.inner import InnerGradients
from zeroimpl.sharding.parameters.info import ParamInfo
from zeroimpl.sharding.shards import Resources
from zeroimpl.sharding.unit import Unit
from zeroimpl.storage.pool import Views
from zeroimpl.storage.window import Window

MAX_IN_FLIGHT = 4
"""More reductions than this hide no more time, however large `reduce_bucket_size` is."""
MAX_FILLING = 4
"""Beyond this many incomplete units, the stalest is reduced: the rest of it may never come."""


class _Reduction(NamedTuple):
    """A reduce-scatter in flight, with the memory that must stay untouched until it ends."""

    gradient: Gradient
    transfer: Transfer
    borrowed: list[Tensor]
    """Buffers of the pool."""
    window: Window
    """On the shard. It is opened early, so that an offloaded sum travels in the meantime."""
    errors: Window | None


class Reducer:
    """Owns one `Gradient` for each unit, and the reductions in flight.

    `Runtime` owns it, and alone changes its settings. The post-accumulate hook calls `deliver`,
    and the schedule calls `launch`. In a backward, a unit's gradient goes through these states:

        empty -> filling its full buffer -> in flight -> added to its shard
    """

    def __init__(
        self,
        passes: PassManager,
        resources: Resources,
        config: Config,
        units: Mapping[int, Unit],
        before_launch: Callable[[], None],
        make_gradient: Callable[[Unit, Config], Gradient],
    ) -> None:
        self._passes, self._resources, self._config = passes, resources, config
        self._units, self.before_launch, self._make_gradient = units, before_launch, make_gradient
        self.gradients: dict[Unit, Gradient] = {}
        """Of the units that the engine trains."""
        self.untrained: dict[Unit, Gradient] = {}
        """Of any others that have had a gradient: see `gradients/untrained.py`."""
        self.inner = InnerGradients()
        self.after_reduction: Callable[[Gradient], None] | None = None
        """Called when a reduction has reached its shard: see Note [Speculation]."""
        self._launches = count(1)
        mesh = resources.comm.topology.mesh
        self.share = mesh.gradient_share(mean=config.gradient_allreduce_op == "mean")
        """What each rank's gradient is multiplied by, so that their sum is the mean."""

        # The settings of a step and of a micro-batch
        self.loss_scale, self.has_loss_scale = 1.0, False
        self.stays_local = False
        """The optimizer wants each rank's own gradients: see `finish_alone`."""
        self.at_boundary = True
        self.batch_factor = 1.0
        """What a backward without a weight counts for: one over the accumulation steps."""
        self.no_sync = False

        # What has happened since the gradients were last cleared
        self.weight: float | None = None
        """The sum of the weights that this rank's losses were given."""
        self.has_reduced = False
        self.backwards = 0
        self.in_backward = False
        """The running pass is a backward of this engine's model."""
        self.last_correction = 1.0
        self._weighed: LossFactors | None = None  # the last loss that `weight` includes
        self._held_back = 0  # backwards since the last reduction
        self._reduces_early = False
        self._filling: dict[Gradient, None] = {}  # least recently delivered to first
        self._in_flight: deque[_Reduction] = deque()

    @property
    def holds_back(self) -> bool:
        """Whether gradients stay on this rank when a backward ends."""
        if self.stays_local:
            return True
        if self._reduces_early and self._held_back + 1 >= MAX_BACKWARDS_IN_16_BITS:
            return False
        return self.no_sync or (self._config.zero_optimization.stage < 2 and not self.at_boundary)

    @property
    def op(self) -> Op:
        """How a backward reduces, unless it holds back."""
        waits = self._resources.comm.replicate.size > 1 and not self.at_boundary
        return (
            Op.REDUCE_WITHIN if waits and self._config.zero_optimization.stage >= 2 else Op.REDUCE
        )

    def add(self, unit: Unit) -> None:
        self.gradients[unit] = gradient = self._make_gradient(unit, self._config)
        self._reduces_early |= gradient.storage.reduces_early

    def gradient_of(self, unit: Unit) -> Gradient:
        if (gradient := self.gradients.get(unit) or self.untrained.get(unit)) is None:
            self.untrained[unit] = gradient = self._make_gradient(unit, self._config)
        return gradient

    def all_gradients(self) -> list[Gradient]:
        return [*self.gradients.values(), *self.untrained.values()]

    # During backward

    def deliver(self, unit: Unit, index: int, grad: Tensor) -> None:
        """Copy one parameter's gradient into the full buffer, and reduce that if it is complete."""
        scale_into(grad, *self.slot(unit, index))
        self.count_delivery(unit)

    def slot(self, unit: Unit, index: int) -> tuple[Tensor, float, bool]:
        """Return where the running backward's gradient goes, its factor, and whether to add it."""
        self.count_loss()
        place, add = self.claim(self.gradient_of(unit), index)
        return place, self.correction() * self.share, add

    def count_delivery(self, unit: Unit) -> None:
        """Ask the schedule to reduce a unit once it has had all the gradients that it expects."""
        gradient = self.gradient_of(unit)
        gradient.deliveries += 1
        if self.holds_back:
            return
        self._filling.pop(gradient, None)
        if gradient.deliveries != gradient.expected:
            if gradient.kept is None and not unit.plan.tied:
                self._filling[gradient] = None
            if len(self._filling) <= MAX_FILLING or gradient not in self._filling:
                return
            gradient = next(iter(self._filling))
        entry = Collective(gradient.own_op or self.op, gradient.unit.number)
        self._passes.open(entry).need(entry)

    def put(self, gradient: Gradient, index: int, grad: Tensor, factor: float) -> None:
        """Add `factor` times a gradient of any origin, which a `Gradient` may set aside."""
        if not gradient.set_aside(index, grad, factor * self.share):
            place, add = self.claim(gradient, index)
            scale_into(grad, place, factor * self.share, add)

    def claim(self, gradient: Gradient, index: int) -> tuple[Tensor, bool]:
        """Like `Gradient.claim`, but first give the gradient a full buffer that can take more."""
        if gradient.pending is None:
            self._open(gradient)
        elif gradient.backwards >= MAX_BACKWARDS_IN_16_BITS:
            gradient.widen_pending()
        return gradient.claim(index)

    def factor_for(self, loss: LossFactors) -> float:
        """Return what this engine wants a loss to be multiplied by."""
        if loss.weight is not None:
            return self.loss_scale * loss.weight
        return self.loss_scale * (self.batch_factor if loss.divided else 1.0)

    def correction(self) -> float:
        """Return the factor that a gradient still lacks: another engine may have run backward."""
        loss = self._passes.loss
        if loss.weight is not None:  # which is the same for both engines, and may be 0
            return self.loss_scale / (loss.loss_scale * loss.prescale)
        return self.factor_for(loss) / (loss.factor * loss.prescale)

    def count_loss(self) -> None:
        """Take in, once, the running loss's weight and the gradients that its forward has made."""
        loss = self._passes.loss
        if self.inner.waiting or self.inner.counted_with is not None:
            self.count_inner(loss)
        if loss.weight is not None and loss is not self._weighed:
            self.weight, self._weighed = (self.weight or 0.0) + loss.weight, loss

    def count_inner(self, loss: LossFactors) -> None:
        """Add the gradients of the backwards inside a forward, as a part of this loss."""
        for (unit, index), grad, factor in self.inner.take(loss, self.factor_for(loss)):
            self.put(self.gradient_of(unit), index, grad, factor)
            if self._passes.kind is PassKind.BACKWARD:
                self.count_delivery(unit)

    def before_pass_closes(self, kind: PassKind) -> None:
        """Reduce the units that are still incomplete, and learn how many gradients each gets."""
        if kind is PassKind.BACKWARD:
            self.last_correction = self.correction()
        for gradient in reversed(self.all_gradients()):
            if gradient.deliveries:
                gradient.recent.append(gradient.deliveries)
                gradient.expected, gradient.deliveries = max(gradient.recent), 0
                gradient.backwards += 1
                if (gradient.pending is not None or gradient.own_op) and not self.holds_back:
                    entry = Collective(gradient.own_op or self.op, gradient.unit.number)
                    self._passes.open(entry).need(entry)
        if self.in_backward:
            self.backwards += 1
            self._held_back = self._held_back + 1 if self.holds_back else 0
            self.in_backward = False

    def reduce_pending(self, gradients: Sequence[Gradient]) -> None:
        """Reduce what has been held back, over all ranks."""
        self._held_back = 0
        for gradient in reversed(gradients):
            if gradient.is_unreduced:
                entry = Collective(gradient.own_op or Op.REDUCE, gradient.unit.number)
                self._passes.open(entry).need(entry)

    def finish_alone(self) -> None:
        """At stage 0, fill the shards without a reduction. Their sum over ranks is the gradient."""
        if self.inner.waiting:
            self.count_inner(LossFactors())
        for gradient in self.gradients.values():
            self._complete(gradient)
            gradient.filled, gradient.norm = True, None

    # Called by the schedule, on all ranks in the same order

    def launch(self, entry: Collective, wanted: bool) -> bool:
        """Start a unit's reduce-scatter, and return whether this rank had gradients for it."""
        self.before_launch()
        unit, replicas = self._units[entry.unit], entry.op is Op.REDUCE
        gradient, resources = self.gradient_of(unit), self._resources
        had_gradients, gradient.last_reduction = gradient.is_unreduced, next(self._launches)
        self.has_reduced |= unit.plan.trainable
        self._make_room(gradient.local.numel)
        self._finish_earlier(gradient)
        full = self._complete(gradient)
        if gradient.reductions and not gradient.partial and gradient.storage.widens:
            replicas = True  # or the sum so far would travel, and be rounded, once more
        if not (gradient.partial and replicas):  # which moves the sum so far to the full buffer
            if gradient.reductions >= MAX_REDUCTIONS_IN_16_BITS:
                gradient.widen_shard()
            gradient.reductions += 1
        if gradient.partial == replicas:
            self._switch_replicas(gradient, full)
        window = gradient.shard.open(on_host=False, read=gradient.filled)

        borrowed = [full] if gradient.kept is None else []
        if full.dtype != gradient.reduce_dtype:
            full = resources.pool.take(len(full), gradient.reduce_dtype).copy_(full)
            borrowed.append(full)

        def borrow(numel: int) -> Tensor:
            borrowed.append(resources.pool.take(numel, gradient.reduce_dtype))
            return borrowed[-1]

        errors = feedback = None
        if (loco := self._config.zero_optimization.zeropp_loco_param) and ERROR in gradient.carried:
            errors = gradient.carried[ERROR].open(on_host=False)
            feedback = Feedback(errors.wait(), loco.err_beta, self.loss_scale)
        transfer = gradient.comm.reduce_scatter(full, replicas, unit.plan.name, borrow, feedback)
        self._in_flight.append(_Reduction(gradient, transfer, borrowed, window, errors))
        resources.stats.reductions[unit.plan.name] += 1
        if not self._config.zero_optimization.overlap_comm:
            self.finish_transfers()
        return had_gradients

    def finish_transfers(self) -> None:
        while self._in_flight:
            self._finish_oldest()
        self._resources.stores.copy_engine.settle()

    # After backward

    def unscale(self, weights: Sequence[float | None]) -> float:
        """Return the factor that turns the shards into true gradients, given all ranks' weights."""
        total = sum(weight or 0.0 for weight in weights)
        return 1 / (self.loss_scale * (total * self.share if total else 1.0))

    def discard_one(self, unit: Unit, index: int) -> None:
        """Forget one gradient. There must have been a barrier since the last reduction."""
        self.inner.discard_one(ParamInfo(unit, index))
        self.gradient_of(unit).discard_one(index)

    def discard(self) -> None:
        """Forget the gradients of the trained units. No reduction may be in flight."""
        self.weight, self.has_reduced, self._held_back, self.backwards = None, False, 0, 0
        self._filling.clear()
        self.inner.discard()
        for gradient in self.gradients.values():
            gradient.clear()

    def forget_errors(self) -> None:
        """Zero the error feedback of quantized gradients."""
        for gradient in self.gradients.values():
            if ERROR in gradient.carried:
                gradient.carried[ERROR].write(0)

    def _open(self, gradient: Gradient) -> None:
        """Give a gradient a full buffer to fill."""
        if gradient.kept is None:
            pool = self._resources.pool
            dtype = gradient.storage.full if self.holds_back else gradient.reduce_dtype
            full = pool.take(gradient.local.layout.numel, dtype)
            gradient.begin(full, pool.view_cache(full))
            return
        self._finish_earlier(gradient)
        if gradient.reductions >= MAX_REDUCTIONS_IN_16_BITS:
            gradient.widen_shard()
        gradient.begin(kept := gradient.kept.at_home(), Views(kept))
        if gradient.filled and gradient.shard_is_view:
            # The sum so far stays in the buffer and is reduced again, so only one rank may have it.
            if gradient.comm.shard.size > 1 or gradient.comm.replicate.rank > 0:
                mine = gradient.shard.read() if gradient.comm.replicate.rank == 0 else 0
                kept.zero_()
                gradient.write(mine)
            gradient.written, gradient.filled = -1, False

    def _complete(self, gradient: Gradient) -> Tensor:
        if gradient.pending is None:
            self._open(gradient)
        self._filling.pop(gradient, None)
        return gradient.complete()

    def _switch_replicas(self, gradient: Gradient, full: Tensor) -> None:
        """Turn the all-reduce across replicas on or off, counting the sum so far exactly once.

        Turned on, each replica's own sum moves into `full`, to be added up with the rest. Turned
        off, the sum of all replicas stays in the first replica's shard alone.
        """
        comm = gradient.comm
        if gradient.partial:
            with gradient.shard.viewing(on_host=False) as so_far:
                comm.shard.own_slice(full).add_(so_far)
        gradient.filled &= not gradient.partial and comm.replicate.rank == 0
        gradient.partial = not gradient.partial

    def _make_room(self, numel: int) -> None:
        """Finish earlier reductions until one of `numel` elements fits in `reduce_bucket_size`."""
        bucket = self._config.zero_optimization.reduce_bucket_size or 0
        while self._in_flight and (
            len(self._in_flight) >= MAX_IN_FLIGHT
            or numel + sum(reduction.gradient.local.numel for reduction in self._in_flight) > bucket
        ):
            self._finish_oldest()

    def _finish_earlier(self, gradient: Gradient) -> None:
        while any(reduction.gradient is gradient for reduction in self._in_flight):
            self._finish_oldest()

    def _finish_oldest(self) -> None:
        """Wait for a reduce-scatter, add its result to the shard, and give back its buffers."""
        gradient, transfer, borrowed, window, errors = self._in_flight.popleft()
        terms = transfer.wait()
        if errors is not None:
            errors.close(changed=True)
        gradient.receive(window, terms)
        if self.after_reduction is not None:
            window.when_closed(partial(self.after_reduction, gradient))
        if not gradient.shard.store.in_memory:
            self._resources.device.return_free_memory()
        for buffer in borrowed:
            self._resources.pool.give(buffer)
