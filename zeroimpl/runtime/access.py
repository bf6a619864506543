"""Whole tensors out of shards, one parameter at a time: what is behind `p.grad`."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from zeroimpl.runtime.passes import Passes
from zeroimpl.runtime.reducer import Reducer
from zeroimpl.sharding.parameter import Home
from zeroimpl.sharding.unit import Resources
from zeroimpl.torch_private import storage_users


def name_of(home: Home) -> str:
    return home.unit.plan.parameters[home.position].name


def assemble(resources: Resources, home: Home, piece: Tensor, out: Tensor | None = None) -> Tensor:
    """Join every rank's piece of a parameter. The ranks must have met just before."""
    unit, index = home
    plan = unit.plan.parameters[index]
    flat = resources.device.zeros(plan.numel, piece.dtype) if out is None else out.zero_()
    flat[unit.pieces[index].in_parameter] = piece
    resources.mesh.shard.all_reduce(flat).wait()
    return flat


def shaped(home: Home, flat: Tensor) -> Tensor:
    unit, index = home
    return flat.as_strided(unit.plan.parameters[index].shape, unit.strides[index])


class _Loan(NamedTuple):
    flat: Tensor
    unscale: float


class GradientAccess:
    """Lends whole gradients, unscaled and averaged over ranks, and takes edits of them back."""

    def __init__(
        self, passes: Passes, resources: Resources, reducer: Reducer, flush: Callable[[], None]
    ) -> None:
        self._passes, self._resources, self._reducer = passes, resources, reducer
        self._flush = flush
        self._loans: dict[Home, _Loan] = {}
        self.had_backward = False
        self._assigned: dict[Home, bool] = {}  # since then; False for `p.grad = None`

    def has(self, home: Home) -> bool:
        """Say whether `p.grad` exists. It does not depend on what this rank's backward reached."""
        return home.unit in self._reducer.gradients and self._assigned.get(home, self.had_backward)

    def note_backward(self) -> None:
        self.settle()
        self.had_backward = True
        self._assigned.clear()

    def meet(self, home: Home) -> tuple[bool, float]:
        """Complete the shards. Return whether any rank has the gradient, and how to unscale it."""
        self._flush()
        used = bool(self._reducer.gradients[home.unit].used >> home.position & 1)
        purpose = f"a use of the gradient of {name_of(home)}"
        _, messages = self._passes.meet(purpose, (used, self._reducer.weight))
        uses, weights = zip(*messages, strict=True)
        return any(uses), self._reducer.unscale(weights)

    @torch.no_grad()
    def borrow(self, home: Home) -> Tensor:
        for other, loan in list(self._loans.items()):
            if other == home or storage_users(loan.flat.untyped_storage()) <= 2:
                self._take_back(other, loan)
                if other != home:
                    del self._loans[other]
        _, unscale = self.meet(home)
        earlier = self._loans.get(home)
        flat = assemble(self._resources, home, self.piece(home, unscale), earlier and earlier.flat)
        self._loans[home] = _Loan(flat, unscale)
        return shaped(home, flat)

    def piece(self, home: Home, unscale: float) -> Tensor:
        """Return a copy of this rank's piece."""
        unit, index = home
        gradient = self._reducer.gradients[unit]
        piece = gradient.shard[unit.pieces[index].in_shard].to(unit.master.dtype)
        return piece * unscale if gradient.filled else torch.zeros_like(piece)

    def replace_piece(self, home: Home, value: Tensor) -> None:
        """Set this rank's piece, as every rank does."""
        self.settle()
        self._write_piece(home, value, unscale=self.meet(home)[1])
        self._reducer.gradients[home.unit].used |= 1 << home.position
        self._assigned[home] = True

    def _write_piece(self, home: Home, value: Tensor, unscale: float) -> None:
        """Elements that are as they were are not rounded again."""
        unit, index = home
        gradient = self._reducer.gradients[unit]
        changed = value != self.piece(home, unscale)
        if not gradient.filled:
            gradient.shard.zero_()
            gradient.filled = True
        piece = gradient.shard[unit.pieces[index].in_shard]
        piece.copy_(torch.where(changed, value / unscale, piece))

    def assign(self, home: Home, value: Tensor | None) -> None:
        """Handle `p.grad = value`. Values that differ between ranks are averaged."""
        unit, index = home
        reducer, plan = self._reducer, unit.plan.parameters[index]
        if value is not None and value.shape != plan.shape:
            raise ValueError(
                f"The gradient of {plan.name} must have shape {plan.shape}, "
                f"not {tuple(value.shape)}."
            )
        self._loans.pop(home, None)
        self.settle()
        reducer.discard_one(unit, index)
        if value is not None:
            unscale = reducer.unscale([]) if reducer.weight is None else self.meet(home)[1]
            factor = 1 / (unscale * reducer.share * self._passes.link.size)
            reducer.put(reducer.gradients[unit], index, value.to(unit.shard.device), factor)
        self._assigned[home] = value is not None

    def settle(self) -> None:
        """Take back all loans, because the shards are about to change."""
        while self._loans:
            self._take_back(*self._loans.popitem())

    def discard(self) -> None:
        self._loans.clear()
        self._assigned.clear()
        self.had_backward = False

    @torch.no_grad()
    def _take_back(self, home: Home, loan: _Loan) -> None:
        mine = loan.flat[home.unit.pieces[home.position].in_parameter]
        self._write_piece(home, mine, loan.unscale)
