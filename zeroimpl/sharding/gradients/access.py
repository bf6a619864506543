"""`p.grad` on top of gradient shards.

The reducer takes each gradient from autograd at once, so no rank has a whole one. The shards are
the only true state, and all that a script gets from `p.grad` is a copy of them, kept consistent as
a write-back cache is:

    test       `p.grad` is None, or a `DeferredGradient` with the gradient's *stamp*. Clearing or
               replacing the gradient retires the stamp, which makes older handles raise.
    read       Using the handle assembles a whole copy, a `FullGradient`, unscaled and averaged.
    edit       The script edits that copy in place. Before anything else uses the shards, each rank
               writes its own piece of the copy back.
    assign     `p.grad = x` gives `x` to the reducer, as if autograd had delivered it. `x` then
               counts as a copy too: if the script edits it, it is assigned again.
    backward   It adds to the shards alone, so the copies that the script still holds are assembled
               again at its end: see Note [Gradient views].

A read, an assignment and the first test after a backward need all ranks. Each leads to a barrier,
so a rank that does one alone gets an `OutOfStepError` and does not hang.
"""

from collections.abc import Callable, Iterable, Mapping
from itertools import chain

import torch
from torch import Tensor

from zeroimpl.schedule.passes import PassManager
from zeroimpl.sharding.gradients.copies import FullGradient, held_by_the_script
from zeroimpl.sharding.gradients.untrained import UntrainedGradients
from zeroimpl.sharding.parameters.deferred_gradient import SPENT
from zeroimpl.sharding.parameters.info import ParamInfo, name_of
from zeroimpl.sharding.reducer import Reducer
from zeroimpl.sharding.unit import Unit
from zeroimpl.torch_private import in_backward


def assemble(passes: PassManager, info: ParamInfo, piece: Tensor) -> Tensor:
    """Join all ranks' pieces of a parameter into one flat tensor. Call it right after a barrier.

    The pieces differ in length, so each rank puts its own among zeros, and those are all-reduced.
    """
    unit, index = info
    plan, resources = unit.plan.parameters[index], unit.resources
    if resources.stores.disks:
        passes.exchange(None)  # which raises if any rank has failed to read its piece
        resources.stores.check()
    flat = resources.device.zeros(plan.numel, piece.dtype)
    flat[unit.pieces[index].in_parameter] = piece
    resources.comm.timed(resources.comm.shard.all_reduce)(flat).wait()
    return flat


def shaped(info: ParamInfo, flat: Tensor) -> Tensor:
    """View the result of `assemble` with the parameter's shape and strides."""
    return flat.as_strided(*info.unit.geometry[info.position][:2])


class GradientAccess:
    """Owns the stamps and the whole copies of one engine's gradients. `Runtime` owns it.

    `ManagedParam.grad` calls `stamp` and `assign`, and `DeferredGradient` calls `assemble_whole`.
    The runtime and the step call `write_back` before they use the shards, and report the events of
    a step, which set the flags:

        event                      had_backward   uncounted   accumulating
        a backward                 True           True
        a step that accumulates                   False       True
        a step that updates        False          False       False
    """

    def __init__(self, passes: PassManager, reducer: Reducer, flush: Callable[..., None]) -> None:
        self._passes, self._reducer, self._flush = passes, reducer, flush
        self.untrained = UntrainedGradients(passes, reducer, flush)

        # Which gradients exist
        self._stamps: dict[ParamInfo, object] = {}
        self.unused: set[ParamInfo] | None = None
        """The cached result of `_find_unused`. Each backward or reduction resets it to None."""
        self._assigned: dict[ParamInfo, bool] = {}
        """Those assigned to since the last backward, with False for `p.grad = None`."""
        self._spent: set[ParamInfo] = set()
        """Those whose stamp is `SPENT`."""

        # The copies
        self._copies: dict[ParamInfo, FullGradient] = {}
        self._handed_out: set[ParamInfo] = set()
        """Those of which any rank may hold a copy. This set is the same on all ranks."""
        self._are_outdated = False
        """A backward is adding to the shards, and the copies have yet to follow."""
        self._last_copies: dict[ParamInfo, Tensor | None] = {}
        """Those that the last clearing has cut off, for `keep_as_zeros` to take up again."""

        # The progress of the step
        self.had_backward = False
        self.had_loss = False
        """One of the backwards was that of a loss, and not one inside a forward."""
        self.uncounted = False
        """There are gradients of a micro-batch that no `step` has ended yet."""
        self.accumulating = False
        """The last `step` was not at a boundary, so it kept the gradients for the next."""
        self.outlasts_zero_grad = False
        """`zero_grad` leaves such gradients and does not raise, as DeepSpeed's clients expect."""

    # Test

    def stamp(self, info: ParamInfo) -> object | None:
        """Return the token that identifies a parameter's gradient, or None if it has none.

        A gradient exists if any rank has produced it, so all ranks get the same answer.
        """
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
        """Return the trained parameters that have no gradient on any rank. All ranks must ask."""
        if self.unused is None:
            reducer = self._reducer
            used = {unit.number: gradient.used for unit, gradient in reducer.gradients.items()}
            for (unit, index), _ in reducer.inner.waiting:
                used[unit.number] = used.get(unit.number, 0) | 1 << index
            purpose = f"a use of the gradient of {name_of(asked)}, the first since backward"
            _, everyone = self._passes.barrier(purpose, tuple(used.items()))
            for number, bits in chain(*set(everyone)):
                used[number] = used.get(number, 0) | bits
            self.unused = self._trained_except(used)
        return self.unused

    def _trained_except(self, bits: Mapping[int, int]) -> set[ParamInfo]:
        """Return the trained parameters whose bit is not set. `bits` is by the unit's number."""
        infos = (ParamInfo(u, i) for u in self._reducer.gradients for i in range(len(u.params)))
        return {info for info in infos if not bits.get(info.unit.number, 0) >> info.position & 1}

    # Read

    @torch.no_grad()
    def assemble_whole(self, info: ParamInfo) -> Tensor:
        """Return a copy of the whole gradient. While it has views, it stays in the same memory."""
        self.reassign_edited(info)
        self.write_back(spare_others_than=info)  # so a loop over all gradients holds one at a time
        _, unscale = self.sync_shards(info)
        whole = shaped(info, assemble(self._passes, info, self.piece(info, unscale))).detach()
        if info in self._copies:
            self._copies[info].tensor.data.copy_(whole)
        self._copies.setdefault(info, FullGradient(whole)).open(unscale)
        self._handed_out.add(info)
        return self._copies[info].tensor.detach()

    def refresh_copies(self) -> None:
        """At the end of a backward, assemble again the gradients that any rank holds a copy of."""
        if self._handed_out:
            if not self._are_outdated:  # this rank has had no copy for `note_backward` to look at
                self.reassign_edited()
            infos = {(info.unit.number, info.position): info for info in self._handed_out}
            held = held_by_the_script(self._copies)
            mine = [key for key, info in infos.items() if info in held]
            _, everyone = self._passes.barrier("a backward after a use of p.grad", mine)
            self.write_back()
            self._handed_out = set()
            self._copies = {info: copy for info, copy in self._copies.items() if info in held}
            for key in sorted(set(chain(*everyone))):
                self.assemble_whole(infos[key])
        self._are_outdated = False

    def sync_shards(self, info: ParamInfo) -> tuple[bool, float]:
        """Bring the shards up to date, by reducing what has been held back. Call it on all ranks.

        Return whether any rank has the gradient, and the factor that unscales the shards.
        """
        self.untrained.check(info)
        self.reassign_edited(info)
        self._flush()
        used = bool(self._reducer.gradient_of(info.unit).used >> info.position & 1)
        purpose = f"a use of the gradient of {name_of(info)}"
        _, messages = self._passes.barrier(purpose, (used, self._reducer.weight))
        uses, weights = zip(*messages, strict=True)
        return any(uses), self._reducer.unscale(weights)

    def piece(self, info: ParamInfo, unscale: float, dtype: torch.dtype | None = None) -> Tensor:
        """Return an unscaled copy of this rank's piece, by default in the dtype of the update."""
        unit, index = info
        gradient = self._reducer.gradient_of(unit)
        piece = gradient.shard.read(unit.pieces[index].in_shard)
        piece = piece.to(torch.promote_types(unit.plan.dtype, torch.float32))
        piece = piece * unscale if gradient.filled else torch.zeros_like(piece)
        return piece.to(dtype or unit.update_dtype)

    # Edit

    @torch.no_grad()
    def write_back(self, spare_others_than: ParamInfo | None = None) -> None:
        """Write the edits of the open copies to the shards, which are about to be used.

        The copies that the script still holds are closed, and the others forgotten. If one is
        named, the other held copies stay open.
        """
        held = held_by_the_script(self._copies) if self._copies else ()
        for info, copy in list(self._copies.items()):
            if info in held and spare_others_than not in (None, info):
                continue
            if copy.unscale is not None:
                whole = info.unit.flatten(info.position, copy.tensor)
                self._write_piece(
                    info, whole[info.unit.pieces[info.position].in_parameter], copy.unscale
                )
                if info in held:
                    copy.close()
                else:
                    del self._copies[info]
            elif info not in held and not copy.was_edited_since_closing():
                del self._copies[info]

    def _write_piece(self, info: ParamInfo, value: Tensor, unscale: float) -> None:
        """Write an unscaled piece to the shard. Elements that are unchanged keep their bits."""
        gradient = self._reducer.gradient_of(info.unit)
        changed = value != self.piece(info, unscale, value.dtype)
        if not gradient.filled:
            gradient.write(0)
            gradient.filled = True
        if changed.any():
            span = info.unit.pieces[info.position].in_shard
            scaled = value.to(torch.promote_types(value.dtype, torch.float32)) / unscale
            gradient.write(torch.where(changed, scaled, gradient.shard.read(span)), span)

    # Assign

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
            self._barrier_to_clear(f"an assignment to the gradient of {plan.name}")
        elif not self.untrained.exists(info) and value is None:  # `exists` may be a barrier too
            return

        self._retire([info])
        self.write_back()
        reducer.discard_one(unit, index)

        if value is not None:
            unscale = reducer.unscale([]) if reducer.weight is None else self.sync_shards(info)[1]
            factor = 1 / (unscale * reducer.share * self._passes.control.size)
            on_device = value.to(unit.resources.device.where)
            reducer.put(reducer.gradient_of(unit), index, on_device, factor)
            self._handed_out.add(info)
            can_follow = value.layout is torch.strided and 0 not in value.stride()
            if can_follow and on_device is value and not value.is_inference():
                self._copies[info] = FullGradient(value.detach())
                self._copies[info].close()
        self._note_assignment(info, value is not None)

    def reassign_edited(self, only: ParamInfo | None = None) -> None:
        """Assign again each closed copy that the script has edited, as it must on all ranks."""
        for info in [info for info in self._copies if only in (None, info)]:
            if info in self._copies and self._copies[info].was_edited_since_closing():
                stamp = self._stamps.get(info)
                self.assign(info, self._copies[info].tensor)
                self._stamps.update({info: stamp} if stamp else {})  # it is the same gradient

    def replace_piece(self, info: ParamInfo, value: Tensor) -> None:
        """Set this rank's piece of a gradient, straight in the shard. Call it on all ranks."""
        self._copies.pop(info, None)  # as after `p.grad = x`, earlier views keep their values
        self.write_back()
        self._write_piece(info, value, unscale=self.sync_shards(info)[1])
        self._reducer.gradient_of(info.unit).used |= 1 << info.position
        self._note_assignment(info, True)

    def _note_assignment(self, info: ParamInfo, exists: bool) -> None:
        if not info.unit.plan.trainable:
            self.untrained.note_assignment(info, exists)
            return
        self._assigned[info] = exists
        count = sum(len(trained.params) for trained in self._reducer.gradients)
        unused = (self.unused or set()) - self._assigned.keys()
        if len(self._assigned) + len(unused) == count and not any(self._assigned.values()):
            self.discard()  # `model.zero_grad()` has just set the last gradient to None

    # Backward and step

    def note_backward(self, inside_forward: bool = False) -> None:
        """Prepare for autograd to add to the shards. It is called for every gradient."""
        if self._copies:
            if not self._are_outdated:
                self._are_outdated = True
                self.reassign_edited()
            if any(copy.unscale is not None for copy in self._copies.values()):
                self.write_back()
        if self._last_copies:
            self._last_copies = {}
        self.had_backward = self.uncounted = self.untrained.outdated = True
        self.had_loss |= not inside_forward
        self._assigned.clear()
        self._spent.clear()
        self.unused = None

    def end_micro_batch(self, updated: bool) -> None:
        self.accumulating, self.uncounted = not updated, False

    def note_spent(self, unused: dict[int, int] | None) -> None:
        """After `optimizer.step()`, keep `p.grad` from being None for all but the `unused` bits.

        A plain optimizer leaves the gradients, and wrappers such as Lookahead test them to see
        which parameters it has updated. After `engine.step()`, which clears them, `unused` is None.
        """
        if unused is None:
            self._last_copies = {}
        else:
            self._spent = self._trained_except(unused)

    # Clear

    def may_clear(self) -> bool:
        """Return whether `zero_grad` is to clear the gradients now, or raise.

        A loop that calls it after every `step` would silently lose all micro-batches but the last.
        """
        if not (self.accumulating and self.had_backward) or self.uncounted:
            return True
        if self.outlasts_zero_grad:
            return False
        raise RuntimeError(
            "Clearing gradients between accumulation steps would discard the earlier "
            "micro-batches. engine.step() clears them after each update, so remove the "
            "zero_grad(). To drop a step on purpose, call it between backward and engine.step()."
        )

    def zero_grad(self, set_to_none: bool = True, untrained_too: bool = False) -> None:
        if not self.may_clear():
            return
        self._barrier_to_clear("zero_grad()")
        existing = set() if set_to_none else self._with_gradient()
        self.discard()
        if untrained_too:
            if any(gradient.filled for gradient in self._reducer.untrained.values()):
                self._passes.barrier("zero_grad()")
            self._retire([*self._stamps, *self._handed_out])
            self.untrained.discard()
        self.keep_as_zeros(existing)
        self._last_copies = {}

    def _with_gradient(self) -> set[ParamInfo]:
        """Return the trained parameters that have a gradient on any rank. All ranks must ask."""
        trained = sorted(self._trained_except({}), key=lambda i: (i.unit.number, i.position))
        return {info for info in trained if self.stamp(info) is not None}

    @torch.no_grad()
    def keep_as_zeros(self, infos: Iterable[ParamInfo]) -> None:
        """Give cleared parameters a gradient of zeros, as `zero_grad(set_to_none=False)` does.

        The next step then moves them by their momentum and weight decay even if they go unused.
        """
        for info in infos:
            gradient = self._reducer.gradient_of(info.unit)
            if not gradient.filled and gradient.pending is None:  # or its reduction brings zeros
                gradient.write(0)
                gradient.filled = True
            gradient.used |= 1 << info.position
            self._spent.discard(info)
            self._assigned[info] = True
            if info in self._last_copies:
                self._handed_out.add(info)
                if (tensor := self._last_copies.pop(info)) is not None:
                    tensor.data.zero_()
                    self._copies[info] = FullGradient(tensor)
                    self._copies[info].close()

    def discard(self) -> None:
        """Clear the gradients of the trained units. No reduction may be in flight."""
        if self._reducer.untrained:
            self.write_back()
            if self._reducer.weight is not None:
                self.untrained.lose_weights()
        self._reducer.discard()
        trained = [i for i in {*self._stamps, *self._handed_out} if i.unit.plan.trainable]
        held = held_by_the_script(self._copies)
        for info in self._handed_out.intersection(trained):
            self._last_copies[info] = self._copies[info].tensor if info in held else None
        self._retire(trained)
        self._assigned.clear()
        self._spent.clear()
        self.unused = None
        self.had_backward = self.had_loss = self.uncounted = self._are_outdated = False

    def forget(self, unit: Unit) -> None:
        """Take note that a unit has been dissolved."""
        self._retire(ParamInfo(unit, index) for index in range(len(unit.params)))
        self._last_copies = {}
        self.untrained.forget(unit)

    def _retire(self, infos: Iterable[ParamInfo]) -> None:
        """Cut the handles and copies of these gradients off. The copies keep their last values."""
        for info in infos:
            self._stamps.pop(info, None)
            self._copies.pop(info, None)
            self._handed_out.discard(info)

    def _barrier_to_clear(self, purpose: str) -> None:
        """Once reduced, a rank's gradients are in all shards, so all ranks must clear them."""
        if self._reducer.has_reduced:
            self._passes.barrier(purpose)
