"""One unit's gradient: the full buffer that collects it, and this rank's shard of the reduced sum.

The reducer decides when to fill and reduce the buffer. This file decides where the gradients of
several micro-batches add up, and in which dtype.

Note [Accumulating 16-bit gradients]
    bf16 has 8 significant bits, so adding a term to a sum that is 256 times as large changes
    nothing. Unless `grad_accum_dtype` asks for 16 bits, no long sum is therefore kept in them:

    - Reductions add up in an fp32 shard. If the config has accumulation steps, that shard exists
      from the start. Otherwise it replaces the 16-bit shard at a unit's third reduction in a step.
    - A 16-bit full buffer takes at most `MAX_BACKWARDS_IN_16_BITS` backwards. It is then reduced
      into the shard, even under `no_sync`. At stage 0, where it is the shard, it is cast to fp32.

    Each reduction still sends the reduce dtype, but a running sum is not sent, and rounded, again
    and again.
"""

import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from zeroimpl.config import Config
from zeroimpl.device.memory import outside_inference_mode
from zeroimpl.distributed.codecs import is_quantizable
from zeroimpl.distributed.topology import Topology
from zeroimpl.kernels import squared_norm
from zeroimpl.schedule.order import Op
from zeroimpl.sharding.plan import UnitPlan
from zeroimpl.sharding.precision import gradient_dtypes, master_dtype, named_dtype
from zeroimpl.sharding.unit import Unit
from zeroimpl.storage.pool import Views
from zeroimpl.storage.shard import Content, Shard
from zeroimpl.storage.window import WHOLE, Window

MAX_BACKWARDS_IN_16_BITS = 8
"""A sum of this many terms in bf16 is off by about 0.3%."""
MAX_REDUCTIONS_IN_16_BITS = 2
"""A single backward reduces a unit twice if its gradients arrive in a new order, and that alone
should not allocate an fp32 shard.
"""


class GradientStorage(NamedTuple):
    """The dtypes in which a unit's gradient is stored when a step begins."""

    full: torch.dtype
    """The dtype of a full buffer that is kept after a backward, as it always is at stages 0 and 1.
    """
    shard: torch.dtype | None
    """The dtype of the shard, or None if the shard is a view of that buffer."""
    widens: bool
    """Whether sums move to fp32 before 16 bits would lose them."""
    reduces_early: bool
    """Whether a full buffer that is held back is reduced after `MAX_BACKWARDS_IN_16_BITS`."""


def gradient_storage(config: Config, dtype: torch.dtype, topology: Topology) -> GradientStorage:
    """Choose the dtypes for a unit whose weights have `dtype`."""
    summed, reduced = gradient_dtypes(config, dtype)
    asked, stage = named_dtype(config.data_types.grad_accum_dtype), config.zero_optimization.stage
    widens = 2 in (summed.itemsize, reduced.itemsize) and not (asked and asked.itemsize == 2)
    if not widens or summed.itemsize > 2:
        return GradientStorage(summed, summed if stage >= 2 else None, widens, False)
    wide, batches = master_dtype(summed), config.batch_sizes(len(topology.nodes)).accumulation
    if stage >= 2:
        return GradientStorage(summed, wide if batches > 1 else summed, True, True)
    is_long = batches > MAX_BACKWARDS_IN_16_BITS
    if topology.shard.size == 1:  # the full buffer is the shard
        return GradientStorage(wide if is_long else summed, None, True, False)
    return GradientStorage(summed, wide if is_long else None, True, True)


def early_reductions(batches: int) -> int:
    """Count the reductions before the accumulation boundary, at stage 1 with `reduces_early`."""
    return (batches - 1) // MAX_BACKWARDS_IN_16_BITS


ERROR = "error"
"""The key in `Gradient.carried` of the error feedback of quantized gradients."""
ERROR_DTYPE = torch.bfloat16

Norm = float | Tensor
"""A squared norm. On a GPU it stays a tensor, since reading it would make the host wait."""
Culprit = tuple[int, int, str]
"""A parameter whose gradient is not finite: its unit's number, its position there, and its name."""


class Gradient:
    """Owns one unit's gradient shard, and its full buffer while that is being filled.

    The `Reducer` owns it and drives both parts. The step reads the shard, and then calls `clear`.

        full buffer   none --begin--> pending, filled by `claim` --complete--> being reduced
        shard         arbitrary --receive--> filled; each further `receive` adds to it
    """

    def __init__(self, unit: Unit, config: Config) -> None:
        self.unit, self.local, self.comm = unit, unit.local, unit.local.resources.comm
        """The full buffer has the layout of `local`, which is usually the unit itself."""
        resources, layout = unit.resources, self.local.layout
        self.reduce_dtype = gradient_dtypes(config, unit.plan.dtype)[1]
        self.storage = self._plan_storage(config)
        self._store = store = resources.stores[unit.locations.gradients]
        self.kept: Shard | None = None
        """The full buffer of stages 0 and 1, which is never freed. Later stages use the pool."""
        if config.zero_optimization.stage < 2 or self.storage.shard is None:
            self.kept = store.allocate(Content.GRADIENTS, layout.numel, self.storage.full)
        self.shard = self._planned_shard()
        self.is_widened = False
        """An fp32 shard has replaced the planned one: see Note [Accumulating 16-bit gradients]."""
        self.reductions = 0
        """How many reductions have added to the shard since the last step. All ranks agree on this.
        """
        self.last_reduction = 0
        """The number of the latest of them among all the engine's reductions."""
        self.filled = False
        """The shard holds a sum. Until then its contents are arbitrary."""
        self.partial = False
        """That sum lacks the other replicas' gradients. All ranks agree on this."""
        self.norm: Norm | None = None
        """Its squared norm, if that was taken on its way to an offloaded store, to spare a read."""
        self.summarize: Callable[[Tensor], object] | None = None
        """An updater's function, which is shown the shard on the device at that moment too."""
        self.summary: object = None
        """What it has returned, unless the shard has changed since."""
        self.carried: dict[str, Shard] = {}
        """What this rank alone carries from step to step, such as the errors of compression."""
        if numel := error_numel(config, self.local.plan, self.comm.topology):
            self.carried[ERROR] = store.allocate(Content.GRADIENTS, numel, ERROR_DTYPE)

        self.pending: Tensor | None = None
        """The full buffer, while it holds something that has not been reduced."""
        self.own_op: Op | None = None
        """While a subclass has gradients set aside, the only reduction that takes them along."""
        self._places: Views | None = None
        self.backwards = 0
        """How many backwards have added to the pending buffer."""
        self.written = 0
        """A bit for each parameter whose place in the pending buffer holds a gradient."""
        self.used = 0
        """A bit for each parameter that has had a gradient on this rank since the last step."""
        self.deliveries = 0
        """How many gradients autograd has delivered in the running pass."""
        self.recent: deque[int] = deque(maxlen=4)
        """That number for each of the last few passes."""
        self.expected = 0 if unit.plan.tied else len(unit.params)
        """How many deliveries make the unit complete. It is learnt, since some parameters get no
        gradient and others several. A tied unit starts at 0, and so waits for the end of the pass.
        """
        gaps = layout.padding()
        self._padding = torch.tensor(gaps, device=resources.device.where) if gaps else None

    @property
    def is_unreduced(self) -> bool:
        """Whether some of the gradient has yet to be added up over all ranks."""
        return self.pending is not None or self.partial or self.own_op is not None

    @property
    def shard_is_view(self) -> bool:
        """Whether the shard is this rank's slice of the kept buffer."""
        return self.storage.shard is None and not self.is_widened

    def discard_one(self, index: int) -> None:
        """Forget one parameter's gradient."""
        self.used &= ~(1 << index)
        self.written &= ~(1 << index)
        if self.filled:
            self.write(0, self.unit.pieces[index].in_shard)

    def clear(self) -> None:
        """Forget the gradient. At stages 2 and 3, a widened shard stays while the steps need it."""
        if self.pending is not None and self.kept is None:
            self.unit.resources.pool.give(self.pending)
        self.take_pending()
        if self.is_widened:
            # A swap file never reuses an offset, so a shard on disk is widened once and for all.
            unneeded = 0 < self.reductions <= MAX_REDUCTIONS_IN_16_BITS and self._store.in_memory
            if unneeded or self.kept is not None:
                self.shard, self.is_widened = self._planned_shard(), False
        self.filled, self.partial, self.used, self.reductions = False, False, 0, 0
        self.summary = None

    # The full buffer

    def begin(self, full: Tensor, places: Views) -> None:
        """Start filling a full buffer, whose contents are arbitrary. `places` caches its views."""
        self.pending, self._places, self.written, self.backwards = full, places, 0, 0

    def widen_pending(self) -> None:
        """Cast a 16-bit full buffer to fp32, so that it can take more backwards."""
        if self.storage.widens and self.pending is not None and self.pending.itemsize == 2:
            self._recast_pending(torch.float32)

    def _recast_pending(self, dtype: torch.dtype) -> None:
        """Replace the full buffer with a copy in another dtype."""
        old, pool = self.pending, self.unit.resources.pool
        assert old is not None
        if self.kept is None:
            self.pending = pool.take(len(old), dtype).copy_(old)
            self._places = pool.view_cache(self.pending)
            pool.give(old)
            return
        self.kept = self._store.allocate(Content.GRADIENTS, len(old), dtype)
        self.pending = self.kept.at_home().copy_(old)
        self._places = Views(self.pending)
        if self.shard_is_view:
            self.shard = self._planned_shard()

    def claim(self, index: int) -> tuple[Tensor, bool]:
        """Return a parameter's place in the full buffer, and whether it holds a gradient yet."""
        assert self._places is not None
        place, bit = self._places[self.local.geometry[index]], 1 << index
        filled = bool(self.written & bit)
        self.written |= bit
        self.used |= bit
        return place, filled

    def set_aside(self, index: int, grad: Tensor, factor: float) -> bool:
        """Return False. A subclass may keep a gradient that has no place in the full buffer."""
        return False

    def complete(self) -> Tensor:
        """Hand over the full buffer for reduction, with zeros wherever no gradient has come."""
        full, unit, end = self.take_pending(), self.local, self.local.layout.end
        assert full is not None
        if not self.written:
            return full.zero_()
        for index in range(len(unit.params)):
            if not self.written >> index & 1:
                unit.view(full, index).zero_()
        if self._padding is not None:
            full.index_fill_(0, self._padding, 0)
        if end < unit.layout.numel:
            full[end:].zero_()
        return full

    def take_pending(self) -> Tensor | None:
        """Hand over the full buffer as it is. A kept one first returns to its planned dtype."""
        if self.kept is not None and self.kept.dtype != self.storage.full:
            self._recast_pending(self.storage.full)
        full, self.pending, self._places = self.pending, None, None
        return full

    # The shard

    def widen_shard(self) -> None:
        """Replace the shard with a separate one in fp32, so that it can take more reductions."""
        old = self.shard
        if self.storage.widens and (self.shard_is_view or old.dtype.itemsize == 2):
            self.shard = self._store.allocate(Content.GRADIENTS, old.numel, master_dtype(old.dtype))
            self.is_widened = True
            if self.filled:
                old.move(old.home)
                self.shard.copy_from(old)

    def prepare_for_checkpoint(self) -> None:
        """Widen the shard, so that the engine that saves it and one that loads it go on alike."""
        self.widen_shard()
        self.reductions = MAX_REDUCTIONS_IN_16_BITS + 1

    def receive(self, window: Window, terms: Sequence[Tensor]) -> None:
        """Add the terms of a finished reduction to the shard, through a window on it."""
        resources, shard = self.unit.resources, window.wait()
        if self.is_widened and self.reductions <= MAX_REDUCTIONS_IN_16_BITS:
            # Round as the planned shard would, so that a step does not depend on those before it.
            narrow = resources.device.empty(len(shard), self.storage.full)
            _sum_into(narrow, [shard, *terms] if self.filled else terms, add=False)
            shard.copy_(narrow)
        else:
            _sum_into(shard, terms, add=self.filled)
        if not resources.comm.codecs.gradients.keeps_zeros:
            self._clear_padding(shard)
        self.norm = _norm(shard, resources.device.is_host) if window.is_copy else None
        self.summary = self.summarize(shard) if self.summarize and window.is_copy else None
        window.close(changed=True)
        self.filled = True

    def squared_norm(self) -> Norm:
        if self.norm is not None:
            return self.norm
        with self.shard.viewing() as shard:
            return _norm(shard, self.shard.store.on_host or self.unit.resources.device.is_host)

    def write(self, value: Tensor | int, span: slice = WHOLE) -> None:
        self.shard.write(value, span)
        self.norm = self.summary = None

    def _plan_storage(self, config: Config) -> GradientStorage:
        return gradient_storage(config, self.unit.plan.dtype, self.comm.topology)

    def _planned_shard(self) -> Shard:
        layout = self.local.layout
        if self.storage.shard is not None:
            return self._store.allocate(Content.GRADIENTS, layout.shard_numel, self.storage.shard)
        assert self.kept is not None
        return self.kept.part(self.comm.shard.own_span(layout.numel))

    def _clear_padding(self, shard: Tensor) -> None:
        """Zero the shard's padding, which a codec may have filled, and which the norm includes."""
        start = 0
        for piece in (piece.in_shard for piece in self.unit.pieces if piece.length):
            shard[start : piece.start].zero_()
            start = piece.stop
        shard[start:].zero_()


def error_numel(config: Config, plan: UnitPlan, topology: Topology) -> int:
    """Return how many elements of error feedback a unit's gradient carries on each rank."""
    reduce_dtype = gradient_dtypes(config, plan.dtype)[1]
    if config.zero_optimization.zeropp_loco_param is None or not is_quantizable(reduce_dtype):
        return 0
    return topology.quantized_elements(plan.layout(topology).numel)


def not_finite(gradients: Iterable[Gradient]) -> Iterator[Culprit]:
    """Yield the parameters whose piece on this rank has an infinity or a NaN."""
    for gradient in (g for g in gradients if g.filled and not math.isfinite(g.squared_norm())):
        unit = gradient.unit
        for position, piece in enumerate(unit.pieces):
            if not squared_norm(gradient.shard.read(piece.in_shard)).isfinite():
                yield unit.number, position, unit.plan.parameters[position].name


def _norm(shard: Tensor, on_host: bool) -> Norm:
    norm = squared_norm(shard)
    return norm.item() if on_host else norm


def scale_into(grad: Tensor, place: Tensor, factor: float, add: bool) -> None:
    """Write or add `factor` times a gradient to its place, casting it in the same pass."""
    grad = grad.detach() if grad.requires_grad else grad
    grad = grad.to_dense() if grad.layout is not torch.strided else grad
    itemsize = place.itemsize
    if add:
        if itemsize < 4 and factor != 1:  # `alpha` would be rounded to 16 bits
            grad, factor = grad * factor, 1
        place.add_(grad, alpha=factor)
    elif itemsize > grad.itemsize:
        place.copy_(grad).mul_(factor)
    else:
        torch.mul(grad, _scalar(factor, double=itemsize > 4), out=place)


@lru_cache(maxsize=16)
def _scalar(value: float, double: bool) -> Tensor:
    """Cache a factor as a tensor: converting a Python number costs more than a small product."""
    with outside_inference_mode():
        return torch.tensor(value, dtype=torch.float64 if double else torch.float32, device="cpu")


def _sum_into(shard: Tensor, terms: Sequence[Tensor], add: bool) -> None:
    """Write or add the sum of `terms` to the shard, of which the first may be the shard itself."""
    if not add:
        first, *terms = terms
        if terms and first.dtype == shard.dtype:
            torch.add(first, terms.pop(0), out=shard)
        elif first.data_ptr() != shard.data_ptr():
            shard.copy_(first)
    for term in terms:
        shard.add_(term)
