"""The gradient of a `SplitUnit`, which collects and is reduced as that of its local tensors.

Note [Whole gradients]
    A split layer gives gradients to its local tensors: see Note [Split parameters]. A use of the
    parameter itself, as in a weight penalty or in `p.grad = x`, gives one of the whole shape. Most
    of that belongs to the other ranks of the group, so it cannot go into the unit's full buffer.

    It waits here, and the rank asks for `Op.REDUCE_WHOLE` in place of a plain reduction. That first
    sends each rank of the group its part, to be added to its full buffer. A rank that has no such
    gradient sends zeros, so any rank can serve the entry in passing.

        rank 0   whole  | a  b |       ->   full buffer += a + c     ->   the usual reduce-scatter
        rank 1   whole  | c  d |       ->   full buffer += b + d
"""

from collections.abc import Iterator
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from zeroimpl.config import Config
from zeroimpl.schedule.order import Collective, Op
from zeroimpl.sharding.gradients.gradient import Gradient, GradientStorage, scale_into
from zeroimpl.sharding.precision import master_dtype
from zeroimpl.sharding.split.unit import SplitUnit
from zeroimpl.sharding.unit import Unit
from zeroimpl.storage.locations import DEVICE

if TYPE_CHECKING:
    from zeroimpl.sharding.reducer import Reducer


def make_gradient(unit: Unit, config: Config) -> Gradient:
    return SplitGradient(unit, config) if isinstance(unit, SplitUnit) else Gradient(unit, config)


class SplitGradient(Gradient):
    """A `Gradient` that also holds the whole gradients that have yet to be sent."""

    unit: SplitUnit

    def __init__(self, unit: SplitUnit, config: Config) -> None:
        super().__init__(unit, config)
        self._whole: dict[int, Tensor] = {}
        """By position. Each has at least 32 bits, so any number of terms may add up in it."""
        if self.expected:
            self.expected = sum(map(bool, self.local.layout.numels))  # an empty tensor gets none

    def set_aside(self, index: int, grad: Tensor, factor: float) -> bool:
        if grad.shape == self.local.plan.parameters[index].shape:
            return False
        self.used |= 1 << index
        place, add = self._claim_whole(index)
        scale_into(grad, place, factor, add)
        return True

    def discard_one(self, index: int) -> None:
        self._discard_whole(index)
        super().discard_one(index)

    def clear(self) -> None:
        for index in list(self._whole):
            self._discard_whole(index)
        super().clear()

    def scatter(self) -> Iterator[tuple[int, Tensor]]:
        """Send the parts to their ranks, and yield each that arrives. All ranks must consume it."""
        unit = self.unit
        pool, group = unit.resources.pool, unit.group
        for index, plan in enumerate(unit.plan.parameters):
            whole, filled = self._claim_whole(index)
            outgoing = (whole if filled else whole.zero_()).view(-1)
            sizes = [spans[index].stop - spans[index].start for spans in unit.layout.spans]
            mine, shape = sizes[group.rank], unit.local.plan.parameters[index].shape
            memory = pool.take(max(mine * group.size, 1), whole.dtype)
            incoming, name = memory[: mine * group.size], f"the gradient of {plan.name}"
            group.all_to_all(name, incoming, outgoing, [mine] * group.size, sizes).wait()
            if mine:
                yield index, incoming.view(group.size, *shape).sum(0)
            pool.give(memory)
            self._discard_whole(index)

    def _claim_whole(self, index: int) -> tuple[Tensor, bool]:
        filled, plan = index in self._whole, self.unit.plan.parameters[index]
        if not filled:
            flat = self.unit.resources.pool.take(plan.numel, master_dtype(plan.dtype))
            self._whole[index], self.own_op = flat.view(plan.shape), Op.REDUCE_WHOLE
        return self._whole[index], filled

    def _discard_whole(self, index: int) -> None:
        if index in self._whole:
            self.unit.resources.pool.give(self._whole.pop(index))
        if not self._whole:
            self.own_op = None

    def _plan_storage(self, config: Config) -> GradientStorage:
        """Let the gradient of local tensors that no other rank has collect in its shard.

        The shard is then a kept buffer at any stage, which spares a second buffer and a copy.
        """
        storage, engines = super()._plan_storage(config), self.unit.owner.resources.comm
        is_alone = self.comm.shard.size == self.comm.replicate.size == engines.replicate.size == 1
        fits = storage.shard == storage.full == self.reduce_dtype
        on_device = self.unit.locations.gradients == DEVICE
        return storage._replace(shard=None) if is_alone and fits and on_device else storage


def reduce_whole(reducer: "Reducer", unit: Unit, entry: Collective, wanted: bool) -> bool:
    """Launch `Op.REDUCE_WHOLE`, and return whether this rank had gradients for it."""
    reducer.before_launch()  # which may bring more whole gradients
    gradient = reducer.gradient_of(unit)
    assert isinstance(gradient, SplitGradient)
    had_gradients, used = gradient.is_unreduced, gradient.used
    for index, part in gradient.scatter():
        place, add = reducer.claim(gradient, index)
        scale_into(part, place, 1.0, add)
    gradient.used = used  # a part that arrives may be no more than a peer's zeros
    reducer.launch(entry._replace(op=Op.REDUCE), wanted)
    return had_gradients


def with_whole_shape(unit: Unit, index: int, grad: Tensor) -> Tensor:
    """Return the gradient of a split parameter, given that or the gradient of its local tensor."""
    assert isinstance(unit, SplitUnit)
    if grad.shape == (shape := unit.plan.parameters[index].shape):
        return grad
    whole = torch.zeros(shape, dtype=grad.dtype, device=grad.device)
    whole.view(-1)[unit.local_spans[index]] = grad.to_dense().flatten()
    return whole
