"""Whole tensors out of shards, one parameter at a time: what is behind `p.grad`."""

from collections.abc import Callable
from itertools import chain

import torch
from torch import Tensor

from zeroimpl.schedule.passes import PassManager
from zeroimpl.sharding.gradients.untrained import UntrainedGradients
from zeroimpl.sharding.parameters.full_gradient import SPENT, FullGradient, is_shared
from zeroimpl.sharding.parameters.info import ParamInfo, name_of
from zeroimpl.sharding.reducer import Reducer
from zeroimpl.torch_private import in_backward, version


def assemble(
    passes: PassManager, info: ParamInfo, piece: Tensor, out: Tensor | None = None
) -> Tensor:
    """Join every rank's piece of a parameter. The ranks must have met just before."""
    unit, index = info
    plan, resources = unit.plan.parameters[index], unit.resources
    if resources.stores.disks:
        passes.exchange(None)  # that every rank could read its piece
        resources.stores.check()
    flat = resources.device.zeros(plan.numel, piece.dtype) if out is None else out.zero_()
    flat[unit.pieces[index].in_parameter] = piece
    resources.comm.timed(resources.comm.shard.all_reduce)(flat).wait()
    return flat


def shaped(info: ParamInfo, flat: Tensor) -> Tensor:
    unit, index = info
    return flat.as_strided(unit.plan.parameters[index].shape, unit.strides[index])


class GradientAccess:
    """Lends whole gradients, unscaled and averaged over ranks, and takes edits of them back."""

    def __init__(self, passes: PassManager, reducer: Reducer, flush: Callable[..., None]) -> None:
        self._passes, self._reducer, self._flush = passes, reducer, flush
        self.untrained = UntrainedGradients(passes, reducer, flush)
        self.assembled: dict[ParamInfo, FullGradient] = {}
        """See Note [Gradient views]."""
        self._given: dict[ParamInfo, tuple[Tensor, int]] = {}
        """What has been assigned to `p.grad`, with its version, while the script may edit it."""
        self._stamps: dict[ParamInfo, object] = {}
        self.accumulating = False
        """The last `step` was not a boundary, so it kept the gradients for the next."""
        self.outlasts_zero_grad = False
        """Those gradients do, as in DeepSpeed's partitions. Its scripts count on that."""
        self.uncounted = False
        """There are gradients of a micro-batch that no `step` has ended."""
        self.had_backward = False
        self.had_loss = False
        """One of those backwards was not just a part of a forward."""
        self.unused: set[ParamInfo] | None = None
        """See `_find_unused`. It is None after each backward or reduction."""
        self._spent: set[ParamInfo] = set()
        self._assigned: dict[ParamInfo, bool] = {}  # since then; False for `p.grad = None`

    def stamp(self, info: ParamInfo) -> object | None:
        """Whether `p.grad` exists does not depend on what this rank's backward has reached."""
        if info in self._spent:
            return SPENT
        if info.unit not in self._reducer.gradients:
            exists = self.untrained.exists(info)
        elif info in self._assigned:
            exists = self._assigned[info]
        else:
            exists = self.had_backward or self._reducer.has_reduced
            exists = exists and (in_backward() or info not in self._find_unused(info))
        return self._stamps.setdefault(info, object()) if exists else None

    def _find_unused(self, asked: ParamInfo) -> set[ParamInfo]:
        """Return the trained parameters that have no gradient on any rank. All must ask."""
        if self.unused is None:
            reducer = self._reducer
            mine = {unit.number: gradient.used for unit, gradient in reducer.gradients.items()}
            for (unit, index), _ in reducer.inner.waiting:
                mine[unit.number] = mine.get(unit.number, 0) | 1 << index
            purpose = f"a use of the gradient of {name_of(asked)}, the first since backward"
            _, everyone = self._passes.barrier(purpose, tuple(mine.items()))
            for number, used in chain(*set(everyone)):
                mine[number] = mine.get(number, 0) | used
            self.unused = {
                ParamInfo(unit, index)
                for unit in reducer.gradients
                for index in range(len(unit.params))
                if not mine[unit.number] >> index & 1
            }
        return self.unused

    def note_spent(self, unused: dict[int, int]) -> None:
        """A plain `optimizer.step()` leaves `p.grad`, by which wrappers tell what it has moved."""
        self._spent = {
            ParamInfo(unit, index)
            for unit in self._reducer.gradients
            for index in range(len(unit.params))
            if not unused.get(unit.number, 0) >> index & 1
        }

    def note_backward(self, inside_forward: bool = False) -> None:
        if self.assembled or self._given:
            self._outdate_copies()
        self.had_backward = self.uncounted = self.untrained.outdated = True
        self.had_loss |= not inside_forward
        self._assigned.clear()
        self._spent.clear()
        self.unused = None

    def meet(self, info: ParamInfo) -> tuple[bool, float]:
        """Complete the shards. Return whether any rank has the gradient, and how to unscale it."""
        self.untrained.check(info)
        self.follow_given(info)
        self._flush()
        used = bool(self._reducer.gradient_of(info.unit).used >> info.position & 1)
        purpose = f"a use of the gradient of {name_of(info)}"
        _, messages = self._passes.barrier(purpose, (used, self._reducer.weight))
        uses, weights = zip(*messages, strict=True)
        return any(uses), self._reducer.unscale(weights)

    @torch.no_grad()
    def assemble_whole(self, info: ParamInfo) -> Tensor:
        """Assemble the whole gradient, into the same memory for as long as that has views."""
        self.follow_given(info)
        self.refuse_late_edits()
        for other, full in list(self.assembled.items()):
            if other == info or not full.is_reachable:
                self._take_back(other, full)
                if other != info:
                    del self.assembled[other]
        _, unscale = self.meet(info)
        earlier = self.assembled[info].flat if info in self.assembled else None
        flat = assemble(self._passes, info, self.piece(info, unscale), earlier)
        full = self.assembled.setdefault(info, FullGradient(flat, unscale))
        full.unscale, full.is_open, full.is_outdated, full.when_closed = unscale, True, False, None
        return shaped(info, flat)

    def piece(self, info: ParamInfo, unscale: float, dtype: torch.dtype | None = None) -> Tensor:
        """Return a copy of this rank's piece, by default in the dtype of its master."""
        unit, index = info
        gradient = self._reducer.gradient_of(unit)
        piece = gradient.shard.read(unit.pieces[index].in_shard)
        piece = piece.to(torch.promote_types(unit.plan.dtype, torch.float32))
        piece = piece * unscale if gradient.filled else torch.zeros_like(piece)
        return piece.to(dtype or unit.master_dtype)

    def replace_piece(self, info: ParamInfo, value: Tensor) -> None:
        """Set this rank's piece, as every rank does."""
        self._given.pop(info, None)
        self.write_back()
        self._write_piece(info, value, unscale=self.meet(info)[1])
        self._reducer.gradient_of(info.unit).used |= 1 << info.position
        self._note_assignment(info, True)

    def _write_piece(self, info: ParamInfo, value: Tensor, unscale: float) -> None:
        """Elements that are as they were are not rounded again."""
        unit, index = info
        gradient = self._reducer.gradient_of(unit)
        changed = value != self.piece(info, unscale)
        if not gradient.filled:
            gradient.write(0)
            gradient.filled = True
        if changed.any():
            span = unit.pieces[index].in_shard
            wide = torch.promote_types(value.dtype, torch.float32)
            gradient.write(
                torch.where(changed, value.to(wide) / unscale, gradient.shard.read(span)), span
            )

    def assign(self, info: ParamInfo, value: Tensor | None) -> None:
        """Handle `p.grad = value`. Values that differ between ranks are averaged."""
        unit, index = info
        reducer, plan = self._reducer, unit.plan.parameters[index]
        if value is not None and value.shape != plan.shape:
            raise ValueError(
                f"The gradient of {plan.name} must have shape {plan.shape}, "
                f"not {tuple(value.shape)}."
            )
        if info in self._spent:
            self._spent.remove(info)
            if value is None:
                return
        if unit.plan.trainable:
            if value is None and not self.may_clear():
                return
            self._meet_to_clear(f"an assignment to the gradient of {plan.name}")
        elif not self.untrained.exists(info) and value is None:
            return
        self._given = {
            other: (given, seen)
            for other, (given, seen) in self._given.items()
            if other != info and (version(given) != seen or is_shared(given))
        }
        if (full := self.assembled.pop(info, None)) is not None:
            full.is_cleared = True
        self._stamps.pop(info, None)
        self.write_back()
        reducer.discard_one(unit, index)
        if value is not None:
            unscale = reducer.unscale([]) if reducer.weight is None else self.meet(info)[1]
            factor = 1 / (unscale * reducer.share * self._passes.control.size)
            reducer.put(
                reducer.gradient_of(unit), index, value.to(unit.resources.device.where), factor
            )
            if not value.is_inference() and value.layout is torch.strided:
                self._given[info] = value.detach(), version(value)
        self._note_assignment(info, value is not None)

    def follow_given(self, only: ParamInfo | None = None) -> None:
        """Assign again what the script has edited since `p.grad = value`, alike on all ranks."""
        for info in [info for info in self._given if only in (None, info)]:
            if info in self._given and version(self._given[info][0]) != self._given[info][1]:
                stamp = self._stamps.get(info)
                self.assign(info, self._given[info][0])
                self._stamps.update({info: stamp} if stamp else {})

    def _note_assignment(self, info: ParamInfo, exists: bool) -> None:
        if not info.unit.plan.trainable:
            self.untrained.note_assignment(info, exists)
            return
        self._assigned[info] = exists
        count = sum(len(trained.params) for trained in self._reducer.gradients)
        unused = (self.unused or set()) - self._assigned.keys()
        if len(self._assigned) + len(unused) == count and not any(self._assigned.values()):
            self.discard()  # this was the end of `model.zero_grad()`

    def write_back(self) -> None:
        """Write back the edits of all loans, and close them: the shards are about to change."""
        for info, full in list(self.assembled.items()):
            if full.is_open and is_shared(full.flat):
                full.when_closed = full.flat.clone()
            self._take_back(info, full)
            if not full.is_reachable:
                del self.assembled[info]

    def refuse_late_edits(self) -> None:
        """Raise for an edit of a closed loan, which only an untracked alias can have made."""
        for info, full in self.assembled.items():
            before, now = full.when_closed, full.flat.view(torch.uint8)
            if before is not None and not torch.equal(before.view(torch.uint8), now):
                full.when_closed = None
                raise RuntimeError(
                    f"The gradient of {name_of(info)} was edited through a NumPy array or an "
                    "address from before the last assignment to a gradient, so the edit would be "
                    "lost. Take that from p.grad again just before the edit."
                )

    def _outdate_copies(self) -> None:
        """Prepare for a backward, which adds to the shards alone. See Note [Gradient views]."""
        self.refuse_late_edits()
        copies = [(info, given) for info, (given, _) in self._given.items()]
        for info, copy in copies + [(info, full.flat) for info, full in self.assembled.items()]:
            if is_shared(copy):
                raise RuntimeError(
                    f"The script still has a tensor or an array that shares its memory with the "
                    f"gradient of {name_of(info)}. A backward adds to the shards, and would leave "
                    "it with old values. Delete it first, or use copies, as in p.grad = x.clone() "
                    "and p.grad.numpy().copy()."
                )
        self._given.clear()
        self.write_back()
        for full in self.assembled.values():
            full.is_outdated = True

    def end_micro_batch(self, updated: bool) -> None:
        self.accumulating, self.uncounted = not updated, False

    def may_clear(self) -> bool:
        """A loop that clears them after every `step` would lose all micro-batches but one."""
        if not (self.accumulating and self.had_backward) or self.uncounted:
            return True
        if self.outlasts_zero_grad:
            return False
        raise RuntimeError(
            "Clearing gradients between accumulation steps would discard the earlier "
            "micro-batches. engine.step() clears them after each update, so remove the "
            "zero_grad(). To drop a step on purpose, call it between backward and engine.step()."
        )

    def zero_grad(self, untrained_too: bool = False) -> None:
        if not self.may_clear():
            return
        self._meet_to_clear("zero_grad()")
        self.discard()
        if untrained_too:
            if any(gradient.filled for gradient in self._reducer.untrained.values()):
                self._passes.barrier("zero_grad()")
            self._stamps.clear()
            self.untrained.discard()
            while self.assembled:
                self.assembled.popitem()[1].is_cleared = True

    def discard(self) -> None:
        """Forget the gradients of the trained units."""
        if self._reducer.untrained:
            self.write_back()
            if self._reducer.weight is not None:
                self.untrained.lose_weights()
        self._reducer.discard()
        for info in [info for info in self.assembled if info.unit.plan.trainable]:
            self.assembled.pop(info).is_cleared = True
        self._given.clear()
        self._stamps = {h: stamp for h, stamp in self._stamps.items() if not h.unit.plan.trainable}
        self._assigned.clear()
        self._spent.clear()
        self.unused = None
        self.had_backward = self.had_loss = self.uncounted = False

    def _meet_to_clear(self, purpose: str) -> None:
        """Once reduced, a rank's gradients lie in all shards, and only all ranks can drop them."""
        if self._reducer.has_reduced:
            self._passes.barrier(purpose)

    @torch.no_grad()
    def _take_back(self, info: ParamInfo, full: FullGradient) -> None:
        if full.is_open:
            mine = full.flat[info.unit.pieces[info.position].in_parameter]
            self._write_piece(info, mine, full.unscale)
            full.is_open = False
