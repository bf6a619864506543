"""The coordinator: gather a unit before its use, and release it after.

A visit is one stay of a unit in memory. It starts when the unit is needed. It ends in a sweep,
which runs just before another unit's visit starts, unless the unit is

- held, by a running module or by the user,
- expected back: another of its modules is still to run, or backward has weights of it to read,
- or within the reuse distance.

Whether a unit is being visited follows from this rank's control flow alone, so a rank needs the
same entries whether or not prefetch has brought them in. The buffer itself stays for as long as
there is a visit, the schedule has reserved it, or it has an alias: see Note [Aliases].
"""

import weakref
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from zeroimpl.comm.collectives import Transfer
from zeroimpl.runtime.budget import Budget
from zeroimpl.runtime.passes import Passes
from zeroimpl.runtime.schedule import Kind
from zeroimpl.runtime.script import Entry, Op
from zeroimpl.sharding.shards import Resources
from zeroimpl.sharding.unit import State, Unit
from zeroimpl.torch_private import in_backward

MOST_EXPECTED = 3
"""What is expected may never come, so only so many units wait for it, tied ones aside."""


class Ticket:
    """Shared by the weights that autograd saved in one visit. It dies with the last of them."""


@dataclass
class _Visit:
    epoch: int = -1
    clock: int = 0
    holders: int = 0
    calls_to_come: int = 0
    outside_pass: bool = False
    stays_hidden: bool = False
    ticket: weakref.ref[Ticket] | None = None
    awaited: list[weakref.ref[Ticket]] = field(default_factory=list)

    def is_expected(self) -> bool:
        return self.calls_to_come > 0 or any(ticket() for ticket in self.awaited)


class Coordinator:
    def __init__(self, passes: Passes, resources: Resources, budget: Budget) -> None:
        self._passes, self._resources, self.budget = passes, resources, budget
        self._visits: dict[Unit, _Visit] = {}  # least recently used first
        self._reserved: Counter[Unit] = Counter()
        self._aliased: dict[Unit, None] = {}
        """Units that stay gathered only because a tensor shares their memory."""
        self._aliased_in_pass: dict[Unit, None] = {}
        """Those of them whose alias may soon be gone, since it is from the running pass."""
        self.addressed: list[Tensor] = []
        """Aliases of hidden weights whose addresses someone has taken, which keep those valid."""
        self.holds_everything = False
        """The user has gathered the whole model, so a forward needs no peer."""
        self._device_type = resources.device.where.type
        self._clock = 0  # the elements of all units used so far
        self._scratch: tuple[Tensor, Transfer] | None = None

    # Uses

    def hold(self, units: Sequence[Unit], called: bool, compiled: bool = False) -> None:
        """Expose units until `drop`, for a call of one of their modules or else for a touch."""
        sharded = [unit for unit in units if not unit.plan.persistent]
        for unit in sharded:
            self._visit(unit).holders += 1
        for unit in sharded:
            visit = self._visits[unit]
            if self._start(unit, visit) and not visit.outside_pass:
                visit.calls_to_come = len(unit.plan.modules)
            if called and not unit.plan.tied:  # a tied unit stays for the whole pass
                visit.calls_to_come -= 1
        for unit in units:
            if called and not compiled and self._is_cast_unseen(unit):
                self._visits[unit].stays_hidden = True
            else:
                unit.expose()

    def drop(self, units: Sequence[Unit]) -> None:
        for unit in units:
            if (visit := self._visits.get(unit)) is not None:
                visit.holders -= 1
                self._use(unit, visit)
                visit.outside_pass |= self._passes.kind is None
                unit.maybe_edited |= visit.outside_pass
                if not visit.holders or visit.stays_hidden:
                    unit.hide()
                visit.stays_hidden &= visit.holders > 0

    def ticket(self, unit: Unit) -> Ticket:
        """Return the ticket for a weight that autograd is saving."""
        visit = self._visits.get(unit) or _Visit()
        ticket = visit.ticket() if visit.ticket else None
        if ticket is None:
            ticket = Ticket()
            visit.ticket = weakref.ref(ticket)
            if in_backward():  # a recompute, whose backward comes at once
                visit.awaited.append(visit.ticket)
        return ticket

    def fetch(self, unit: Unit, ticket: Ticket) -> Tensor:
        """Return the buffer, for autograd to read a saved weight from."""
        if self._passes.kind is Kind.BACKWARD:
            if not self._is_being_read(unit, ticket):
                self._await(unit, ticket)
        else:
            with self._passes.during(Kind.TOUCH):
                self._await(unit, ticket)
        unit.write_back_edits()
        assert unit.full is not None
        return unit.full

    # The schedule's side

    def launch(self, unit: Unit, wanted: bool, exact: bool) -> None:
        if (wanted and unit.state is State.RELEASED) or unit.state is State.OUTDATED:
            unit.gather(exact)
            return
        # Only peers need this gather, but all ranks must take part in it.
        unit.write_back_edits()
        self.finish_transfers()
        scratch = self._resources.pool.take(unit.layout.numel, unit.plan.dtype)
        self._scratch = scratch, unit.gather_into(scratch, exact)

    def reserve(self, unit: Unit, reserved: bool) -> None:
        self._reserved[unit] += 1 if reserved else -1
        if not self._reserved[unit]:
            del self._reserved[unit]
            self._release_if_unwanted(unit)

    def resident(self) -> list[int]:
        return [unit.number for unit in {**self._visits, **self._aliased} if unit.is_in_memory]

    def finish_transfers(self) -> None:
        if self._scratch is not None:
            (scratch, transfer), self._scratch = self._scratch, None
            transfer.wait()
            self._resources.pool.give(scratch)

    # Between passes

    def pass_begins(self, kind: Kind, units: Iterable[Unit]) -> None:
        if kind is not Kind.TOUCH:
            self.release_touched()
        visits = (self._visits.get(unit) for unit in units if not unit.plan.persistent)
        self.holds_everything = all(visit and visit.holders for visit in visits)

    def tidy_after_pass(self) -> None:
        for visit in self._visits.values():
            visit.calls_to_come = 0
            visit.awaited.clear()
        self._sweep()
        self._suspect_edits()

    def release_touched(self) -> None:
        """End the visits that began outside a pass, so that their edits reach the shards."""
        self.addressed.clear()
        for unit, visit in list(self._visits.items()):
            if visit.outside_pass and not visit.holders:
                self._end(unit)
        for unit in list(self._aliased):
            self._release_if_unwanted(unit)

    def release_unaliased(self) -> None:
        """Release the units that views from this pass, such as a recompute's, no longer keep."""
        if self._aliased_in_pass:
            units, self._aliased_in_pass = self._aliased_in_pass, {}
            for unit in units:
                self._release_if_unwanted(unit)

    def release_all(self) -> list[Unit]:
        """Release every unit, since the shards are about to be used. Return those that stay."""
        self.release_touched()
        for unit, visit in list(self._visits.items()):
            if not visit.holders:
                self._end(unit)
        self._suspect_edits()
        staying = list({**self._visits, **self._aliased})
        for unit in staying:
            unit.write_back_edits()
        return staying

    def refresh(self, units: Sequence[Unit]) -> None:
        """Gather those of `release_all`'s units again whose shards have changed.

        Call it on all ranks. Each may have other aliases, so it serves the others in any case.
        """
        with self._passes.during(Kind.TOUCH, required=True):
            for unit in units:
                if unit.is_rounded:
                    unit.outdate()
                if unit.state is State.OUTDATED:
                    self._passes.need(Entry(Op.GATHER_EXACT, unit.number))
        for unit in (unit for unit in units if unit.is_in_memory):
            unit.expose()
            if unit not in self._visits:
                unit.hide()

    def forget(self, unit: Unit) -> None:
        """Release a unit that is being dissolved."""
        self._visits.pop(unit, None)
        self._aliased.pop(unit, None)
        self._aliased_in_pass.pop(unit, None)
        if not unit.plan.persistent and unit.state is not State.RELEASED:
            unit.release()

    def _is_cast_unseen(self, unit: Unit) -> bool:
        """Only during a touch can autocast's copy of a weight be told from any other tensor."""
        if unit.plan.persistent or unit.plan.dtype != torch.float32:
            return False
        return torch.is_grad_enabled() and self._autocasts()

    def _autocasts(self) -> bool:
        return torch.is_autocast_enabled(self._device_type)

    def _visit(self, unit: Unit) -> _Visit:
        visit = self._visits.get(unit) or _Visit()
        self._use(unit, visit)
        return visit

    def _use(self, unit: Unit, visit: _Visit) -> None:
        if next(reversed(self._visits), None) is not unit:
            self._clock += unit.numel
            self._visits.pop(unit, None)
            self._visits[unit] = visit
        visit.clock = self._clock

    def _is_being_read(self, unit: Unit, ticket: Ticket) -> bool:
        """Tell whether `_await` has just run for another of these weights."""
        visit = self._visits.get(unit)
        if visit is None or visit.clock != self._clock or visit.epoch != self._passes.epoch:
            return False
        return unit.state is State.GATHERED and weakref.ref(ticket) in visit.awaited

    def _await(self, unit: Unit, ticket: Ticket) -> None:
        visit = self._visit(unit)
        if (awaited := weakref.ref(ticket)) not in visit.awaited:
            visit.awaited.append(awaited)
        visit.holders += 1
        try:
            self._start(unit, visit)
        finally:
            visit.holders -= 1
        unit.wait()

    def _start(self, unit: Unit, visit: _Visit) -> bool:
        """Tell the schedule of a visit that is new in this pass, and say whether it was."""
        passes = self._passes
        if visit.epoch == passes.epoch or self.holds_everything:
            return False
        visit.epoch, visit.ticket = passes.epoch, None
        visit.outside_pass = passes.kind is Kind.TOUCH
        if visit.outside_pass and unit.is_rounded:
            unit.wait()
            unit.write_back_edits()
            unit.outdate()
        entry = Entry(Op.GATHER_EXACT if visit.outside_pass else Op.GATHER, unit.number)
        at_hand = unit.is_in_memory
        self._resources.stats.prefetch_hits += unit.state is State.ARRIVING
        try:
            passes.open(entry)
            self._sweep()
            passes.need(entry, at_hand)
        except BaseException:
            visit.epoch = -1  # nothing was gathered, so the next use must ask again
            raise
        return True

    def _sweep(self) -> None:
        expected, distance = 0, self.budget.reuse_distance
        carried = (u for u in self._reserved if u.state is State.GATHERED and u not in self._visits)
        room = self.budget.for_reuse - sum(unit.numel for unit in carried)
        for unit, visit in reversed(list(self._visits.items())):
            age = self._clock - visit.clock
            if visit.holders or (age == 0 and visit.ticket and visit.ticket()):
                continue  # the last unit of a forward is the first of its backward
            if visit.is_expected():
                expected += not unit.plan.tied
                if unit.plan.tied or expected <= MOST_EXPECTED:
                    continue
            if distance and age <= distance and unit.numel <= room and not visit.outside_pass:
                room -= unit.numel
            else:
                self._end(unit)
        self.release_unaliased()

    def _end(self, unit: Unit) -> None:
        del self._visits[unit]
        self._release_if_unwanted(unit)

    def _suspect_edits(self) -> None:
        """An alias that outlives a pass is the script's, which may edit through it unnoticed."""
        self._aliased_in_pass.clear()
        for unit in self._aliased:
            unit.maybe_edited = True

    def _release_if_unwanted(self, unit: Unit) -> None:
        if unit in self._visits or unit in self._reserved or unit.state is State.RELEASED:
            return
        if unit.keeps_buffer():
            self._aliased[unit] = None
            if self._passes.kind is not None:
                self._aliased_in_pass[unit] = None
            return
        self._aliased.pop(unit, None)
        unit.release()
        if self._autocasts():
            torch.clear_autocast_cache()  # or it would hold a cast of the whole model
