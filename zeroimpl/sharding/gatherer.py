"""The gatherer: all-gather a unit's weights before their use, and release them after it.

A unit becomes resident when this rank needs it. Each time that another unit becomes resident, the
earlier ones are released, except those that are

- held, by a module that is running or by the user,
- expected back: another of their modules is still to run, or backward has yet to read them,
- or within `max_reuse_distance`.

Residency follows from this rank's control flow alone, so a rank asks the schedule for the same
gathers whether or not prefetch has already launched them. The buffer itself stays while the unit is
resident, is reserved for a prefetch, or has an alias: see Note [Aliases].
"""

import weakref
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice

import torch
from torch import Tensor

from zeroimpl.config.schema import ZeroOptimization
from zeroimpl.distributed.collectives import Transfer
from zeroimpl.schedule.order import Collective, Op
from zeroimpl.schedule.passes import PassManager
from zeroimpl.schedule.schedule import PassKind
from zeroimpl.sharding.budget import GatherBudget
from zeroimpl.sharding.plan import UnitPlan
from zeroimpl.sharding.shards import Resources
from zeroimpl.sharding.unit import Unit, UnitState
from zeroimpl.torch_private import in_backward

MOST_EXPECTED = 3
"""What is expected may never come, so only so many units wait for it, tied ones aside."""


class BackwardToken:
    """Shared by the weights that autograd has saved in one residency. It dies with the last."""


@dataclass
class _Residency:
    """Why a unit is in memory on this rank."""

    epoch: int = -1
    """The `PassManager.epoch` in which the schedule was last told that this rank needs it."""
    clock: int = 0
    """The elements of all units used before its last use, by which reuse distance is measured."""
    holders: int = 0
    calls_to_come: int = 0
    """How many of its modules have yet to run in this pass."""
    outside_pass: bool = False
    """The script has used it between passes, and may have edited it."""
    stays_sharded: bool = False
    """Its parameters stay `ShardedParam`s in the running call: see `_hides_casts`."""
    token: weakref.ref[BackwardToken] | None = None
    awaited: list[weakref.ref[BackwardToken]] = field(default_factory=list)
    """The tokens of saved weights that backward has begun to read."""

    def is_expected(self) -> bool:
        return self.calls_to_come > 0 or any(token() for token in self.awaited)


class Gatherer:
    """Decides which units are in memory. `Runtime` owns it.

    The forward hooks call `hold` and `drop`, and autograd's unpack hook calls `fetch`. Those ask
    the schedule for a gather, and the schedule calls `launch` when it is that gather's turn.
    `UnitState` has the states that a unit goes through.
    """

    def __init__(
        self,
        passes: PassManager,
        resources: Resources,
        settings: ZeroOptimization,
        units: Mapping[int, Unit],
        prefetch_policy: Callable[[UnitPlan, Sequence[UnitPlan]], bool] | None = None,
    ) -> None:
        self._passes, self._resources, self._settings = passes, resources, settings
        self._units, self._prefetch_policy = units, prefetch_policy
        self.set_budget()
        self._resident: dict[Unit, _Residency] = {}  # least recently used first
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

    def set_budget(self) -> None:
        """Work out the limits for the units that there are now."""
        self.budget = GatherBudget(self._settings, [unit.plan for unit in self._units.values()])

    # Uses

    def hold(self, units: Sequence[Unit], called: bool, compiled: bool = False) -> None:
        """Expose units until `drop`, for a call of one of their modules or else for a touch."""
        sharded = [unit for unit in units if not unit.plan.persistent]
        for unit in sharded:
            self._residency(unit).holders += 1
        for unit in sharded:
            residency = self._resident[unit]
            if self._request(unit, residency) and not residency.outside_pass:
                residency.calls_to_come = len(unit.plan.modules)
            if called and not unit.plan.tied:  # a tied unit stays for the whole pass
                residency.calls_to_come -= 1
        for unit in units:
            if called and not compiled and self._hides_casts(unit):
                self._resident[unit].stays_sharded = True
            else:
                unit.to_gathered()

    def drop(self, units: Sequence[Unit]) -> None:
        for unit in units:
            if (residency := self._resident.get(unit)) is not None:
                residency.holders -= 1
                self._use(unit, residency)
                residency.outside_pass |= self._passes.kind is None
                unit.maybe_edited |= residency.outside_pass
                if not residency.holders or residency.stays_sharded:
                    unit.to_sharded()
                residency.stays_sharded &= residency.holders > 0

    def token(self, unit: Unit) -> BackwardToken:
        """Return the ticket for a weight that autograd is saving."""
        residency = self._resident.get(unit) or _Residency()
        token = residency.token() if residency.token else None
        if token is None:
            token = BackwardToken()
            residency.token = weakref.ref(token)
            if in_backward():  # a recompute, whose backward comes at once
                residency.awaited.append(residency.token)
        return token

    def fetch(self, unit: Unit, token: BackwardToken) -> Tensor:
        """Return the buffer, for autograd to read a saved weight from."""
        if self._passes.kind is PassKind.BACKWARD:
            if not self._is_being_read(unit, token):
                self._await(unit, token)
        else:
            with self._passes.during(PassKind.ON_DEMAND):
                self._await(unit, token)
        unit.write_back_edits()
        assert unit.full is not None
        return unit.full

    # Called by the schedule, on all ranks in the same order

    def launch(self, entry: Collective, wanted: bool) -> bool:
        """Start a unit's all-gather. Unless it is `wanted`, only peers need the result."""
        unit, exact = self._units[entry.unit], entry.op is Op.GATHER_EXACT
        if self._resources.stores.disks:
            self._read_ahead(unit, exact)
        if (wanted and unit.state is UnitState.RELEASED) or unit.state is UnitState.OUTDATED:
            unit.gather(exact)
        else:
            unit.write_back_edits()
            self.finish_transfers()
            scratch = self._resources.pool.take(unit.layout.numel, unit.plan.dtype)
            self._scratch = scratch, unit.gather(exact, into=scratch)
        return False

    def may_prefetch(self, current: Collective, ahead: Sequence[Collective]) -> bool:
        plans, policy = [self._units[entry.unit].plan for entry in ahead], self._prefetch_policy
        sizes = [plan.numel for plan in plans]
        if policy is None:
            return self.budget.may_prefetch(sizes)
        return self.budget.has_room(sizes) and bool(policy(self._units[current.unit].plan, plans))

    def reserve(self, entry: Collective, reserved: bool) -> None:
        """Keep a prefetched unit's buffer until its turn comes, or stop doing so."""
        unit = self._units[entry.unit]
        self._reserved[unit] += 1 if reserved else -1
        if not self._reserved[unit]:
            del self._reserved[unit]
            self._release_if_unwanted(unit)

    def resident(self) -> list[int]:
        return [unit.number for unit in {**self._resident, **self._aliased} if unit.is_in_memory]

    def finish_transfers(self) -> None:
        if self._scratch is not None:
            (scratch, transfer), self._scratch = self._scratch, None
            transfer.wait()
            self._resources.pool.give(scratch)

    # Between passes

    def pre_pass(self, kind: PassKind) -> None:
        if kind is not PassKind.ON_DEMAND:
            self.release_on_demand()
        visits = (
            self._resident.get(unit) for unit in self._units.values() if not unit.plan.persistent
        )
        self.holds_everything = all(residency and residency.holders for residency in visits)

    def post_pass(self) -> None:
        for residency in self._resident.values():
            residency.calls_to_come = 0
            residency.awaited.clear()
        self._release_unneeded()
        self._suspect_edits()

    def release_on_demand(self) -> None:
        """End the visits that began outside a pass, so that their edits reach the shards."""
        self.addressed.clear()
        for unit, residency in list(self._resident.items()):
            if residency.outside_pass and not residency.holders:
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
        self.release_on_demand()
        for unit, residency in list(self._resident.items()):
            if not residency.holders:
                self._end(unit)
        self._suspect_edits()
        staying = list({**self._resident, **self._aliased})
        for unit in staying:
            unit.write_back_edits()
        return staying

    def refresh(self, units: Sequence[Unit]) -> None:
        """Gather those of `release_all`'s units again whose shards have changed.

        Call it on all ranks. Each may have other aliases, so it serves the others in any case.
        """
        with self._passes.during(PassKind.ON_DEMAND, required=True):
            for unit in units:
                if unit.is_rounded:
                    unit.outdate()
                if unit.state is UnitState.OUTDATED:
                    entry = Collective(Op.GATHER_EXACT, unit.number)
                    self._passes.open(entry).need(entry)
        for unit in (unit for unit in units if unit.is_in_memory):
            unit.to_gathered()
            if unit not in self._resident:
                unit.to_sharded()

    def forget(self, unit: Unit) -> None:
        """Release a unit that is being dissolved."""
        self._resident.pop(unit, None)
        self._aliased.pop(unit, None)
        self._aliased_in_pass.pop(unit, None)
        if not unit.plan.persistent and unit.state is not UnitState.RELEASED:
            unit.release()

    def _read_ahead(self, unit: Unit, exact: bool) -> None:
        """Keep the disk busy with the shards that the schedule will gather after this one."""
        upcoming = (e.unit for e in self._passes.schedule.upcoming() if e.op is Op.GATHER)
        (unit.shard if exact else unit).prefetch()
        for number in islice(upcoming, self._settings.offload_param.buffer_count):
            if number in self._units:
                self._units[number].prefetch()

    def _hides_casts(self, unit: Unit) -> bool:
        """Only during a touch can autocast's copy of a weight be told from any other tensor."""
        if unit.plan.persistent or unit.plan.dtype != torch.float32:
            return False
        return torch.is_grad_enabled() and self._autocasts()

    def _autocasts(self) -> bool:
        return torch.is_autocast_enabled(self._device_type)

    def _residency(self, unit: Unit) -> _Residency:
        residency = self._resident.get(unit) or _Residency()
        self._use(unit, residency)
        return residency

    def _use(self, unit: Unit, residency: _Residency) -> None:
        if next(reversed(self._resident), None) is not unit:
            self._clock += unit.numel
            self._resident.pop(unit, None)
            self._resident[unit] = residency
        residency.clock = self._clock

    def _is_being_read(self, unit: Unit, token: BackwardToken) -> bool:
        """Tell whether `_await` has just run for another of these weights."""
        residency = self._resident.get(unit)
        if (
            residency is None
            or residency.clock != self._clock
            or residency.epoch != self._passes.epoch
        ):
            return False
        return unit.state is UnitState.GATHERED and weakref.ref(token) in residency.awaited

    def _await(self, unit: Unit, token: BackwardToken) -> None:
        residency = self._residency(unit)
        if (awaited := weakref.ref(token)) not in residency.awaited:
            residency.awaited.append(awaited)
        residency.holders += 1
        try:
            self._request(unit, residency)
        finally:
            residency.holders -= 1
        unit.wait()

    def _request(self, unit: Unit, residency: _Residency) -> bool:
        """Tell the schedule of a visit that is new in this pass, and say whether it was."""
        passes = self._passes
        if residency.epoch == passes.epoch or self.holds_everything:
            return False
        residency.epoch, residency.token = passes.epoch, None
        residency.outside_pass = passes.kind is PassKind.ON_DEMAND
        if residency.outside_pass and unit.is_rounded:
            unit.wait()
            unit.write_back_edits()
            unit.outdate()
        entry = Collective(Op.GATHER_EXACT if residency.outside_pass else Op.GATHER, unit.number)
        at_hand = unit.is_in_memory
        self._resources.stats.prefetch_hits += unit.state is UnitState.ARRIVING
        try:
            schedule = passes.open(entry)
            self._release_unneeded()
            schedule.need(entry, at_hand)
        except BaseException:
            residency.epoch = -1  # nothing was gathered, so the next use must ask again
            raise
        return True

    def _release_unneeded(self) -> None:
        expected, distance = 0, self.budget.reuse_distance
        carried = (
            u for u in self._reserved if u.state is UnitState.GATHERED and u not in self._resident
        )
        room = self.budget.for_reuse - sum(unit.numel for unit in carried)
        for unit, residency in reversed(list(self._resident.items())):
            age = self._clock - residency.clock
            if residency.holders or (age == 0 and residency.token and residency.token()):
                continue  # the last unit of a forward is the first of its backward
            if residency.is_expected():
                expected += not unit.plan.tied
                if unit.plan.tied or expected <= MOST_EXPECTED:
                    continue
            if distance and age <= distance and unit.numel <= room and not residency.outside_pass:
                room -= unit.numel
            else:
                self._end(unit)
        self.release_unaliased()

    def _end(self, unit: Unit) -> None:
        del self._resident[unit]
        self._release_if_unwanted(unit)

    def _suspect_edits(self) -> None:
        """An alias that outlives a pass is the script's, which may edit through it unnoticed."""
        self._aliased_in_pass.clear()
        for unit in self._aliased:
            unit.maybe_edited = True

    def _release_if_unwanted(self, unit: Unit) -> None:
        if unit in self._resident or unit in self._reserved or unit.state is UnitState.RELEASED:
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
