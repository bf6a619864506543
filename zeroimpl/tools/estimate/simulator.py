"""A rehearsal: the engine's own coordinator and schedule follow a tape, with doubles for units.

So what is gathered when, under any budget, is decided by the code that decides it in training.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from itertools import islice
from types import SimpleNamespace
from typing import Any

import torch

from zeroimpl.config.schema import ZeroOptimization
from zeroimpl.device.device import Device
from zeroimpl.metrics.counters import Stats
from zeroimpl.schedule.order import Collective, Op
from zeroimpl.schedule.schedule import CollectiveSchedule, PassKind
from zeroimpl.sharding.gatherer import BackwardToken, Gatherer
from zeroimpl.sharding.plan import Plan
from zeroimpl.sharding.unit import UnitState
from zeroimpl.tools.estimate.fakes import Log, Logged, Move, ReducerDouble, UnitDouble
from zeroimpl.tools.estimate.op_trace import Act, OpEvent, Tape


class _Passes:
    """As much of `Passes` as the coordinator uses."""

    def __init__(self, executor: "Simulator") -> None:
        self.schedule = CollectiveSchedule(lambda message: [(message, 1)], executor)
        self.kind: PassKind | None = None
        self.key: object = None
        self.epoch, self.opened, self._executor = 0, False, executor

    def open(self, reason: Collective) -> CollectiveSchedule:
        if not self.opened:
            assert self.kind is not None
            self.schedule.open(self.kind, (self.key,), self._executor.gatherer.resident())
            self.opened = True
        return self.schedule

    def need(self, entry: Collective, at_hand: bool = False) -> None:
        self.open(entry)
        self.schedule.need(entry, at_hand)


class Simulator:
    def __init__(self, plan: Plan, zero: ZeroOptimization, tape: Tape) -> None:
        self._zero, self._tape, self._log = zero, tape, Log()
        self._units: list[Any] = [UnitDouble(n, u, self._log) for n, u in enumerate(plan.units)]
        self._homes = {p.name: unit for unit in self._units for p in unit.plan.parameters}
        self._sites: dict[str, list[Any]] = defaultdict(list)
        for unit in (unit for unit in self._units if not unit.plan.persistent):
            for path in unit.plan.modules:
                self._sites[path].append(unit)

        passes: Any = _Passes(self)
        self._passes: _Passes = passes
        resources: Any = SimpleNamespace(device=Device(torch.device("cpu")), stats=Stats())
        self.gatherer = Gatherer(passes, resources, zero, dict(enumerate(self._units)))
        self._reducer = ReducerDouble(zero, self._units, self._passes.need, self._log)
        self._tokens: dict[str, list[BackwardToken]] = defaultdict(list)
        self._held: Counter[UnitDouble] = Counter()
        self._read_ahead: set[int] = set()

    def run(self, accumulation: int, has_replicas: bool) -> list[Logged]:
        """One step learns the scripts, and the next is counted. Like micro-batches run once."""
        early = None if self._zero.stage < 2 else Op.REDUCE_WITHIN if has_replicas else Op.REDUCE
        batches = [(early, 1), (early, accumulation - 2), (Op.REDUCE, 1)]
        if accumulation == 1 or early is None:  # one that holds back sends nothing
            batches = batches[-1:]
        elif accumulation == 2 or early is Op.REDUCE:
            batches = [(early, 1), (Op.REDUCE, accumulation - 1)]
        self._step(dict.fromkeys((op, 0) for op, _ in batches), counted=False)
        self._step(batches, counted=True)
        return self._log.moves

    # The schedule's executor

    def launcher(self, entry: Collective) -> Any:
        return self.launch

    def launch(self, entry: Collective, wanted: bool) -> bool:
        unit = self._units[entry.unit]
        if entry.op.reduces:
            return self._reducer.launch(unit, entry.op)
        upcoming = (e for e in self._passes.schedule.upcoming() if e.op is Op.GATHER)
        for gather in (entry, *islice(upcoming, self._zero.offload_param.buffer_count)):
            if gather.unit not in self._read_ahead:
                self._read_ahead.add(gather.unit)
                self._log.add(Move.READ_AHEAD, gather.unit)
        self._read_ahead.remove(entry.unit)
        if wanted and unit.state is UnitState.RELEASED:
            unit.gather()
        else:
            self._log.add(Move.SERVE, entry.unit)
        return False

    def reserve(self, entry: Collective, reserved: bool) -> None:
        self.gatherer.reserve(entry, reserved)

    def knows(self, entry: Collective) -> bool:
        return True

    def may_prefetch(self, current: Collective, ahead: Sequence[Collective]) -> bool:
        return self.gatherer.budget.may_prefetch([self._units[e.unit].numel for e in ahead])

    # Following the tape

    def _step(self, batches: Iterable[tuple[Op | None, int]], counted: bool) -> None:
        for op, times in batches:
            self._follow(op)
            self._log.add(Move.COUNT, times)
        self.gatherer.release_all()
        self._log.add(Move.UPDATE)
        self._log.add(Move.COUNT, int(counted))

    def _follow(self, op: Op | None) -> None:
        self._reducer.op, self._log.activations = op, 0
        self._begin(PassKind.FORWARD, None)
        for event in self._tape:
            self._log.allocate(event.rise, event.net)
            if event.act is Act.ENTER or event.act is Act.LEAVE:
                if event.name in self._sites:
                    self._call(event, self._sites[event.name])
            elif event.name in self._homes:
                self._use(event, self._homes[event.name])
            elif event.act is Act.TURN:
                self._end()
                self._begin(PassKind.BACKWARD, op)
        self._reducer.pass_is_ending()
        self._end()
        self._tokens.clear()

    def _call(self, event: OpEvent, units: list[Any]) -> None:
        if event.act is Act.ENTER:
            self._hold(units, called=True)
            self._held.update(units)
        else:
            self.gatherer.drop(units)
            self._held.subtract(units)

    def _hold(self, units: list[Any], called: bool) -> None:
        self.gatherer.hold(units, called)
        for unit in units if self._passes.kind is PassKind.BACKWARD else ():
            unit.viewed = unit.plan.trainable

    def _use(self, event: OpEvent, unit: Any) -> None:
        if event.act is Act.DELIVER:
            unit.viewed &= not self._reducer.completes(unit)
            self.gatherer.release_unaliased()
            self._reducer.deliver(unit)
        elif unit.plan.persistent:
            self._log.allocate(0, event.cast if event.act is Act.SAVE else -event.cast)
        elif event.act is Act.SAVE:
            self._tokens[event.name].append(self.gatherer.token(unit))
        elif event.act is Act.READ:
            tokens = self._tokens[event.name]
            self.gatherer.fetch(unit, tokens.pop() if tokens else BackwardToken())
        elif event.act is Act.ON_DEMAND and not self._held[unit]:
            self._hold([unit], called=False)
            self.gatherer.drop([unit])

    def _begin(self, kind: PassKind, key: object) -> None:
        self._passes.epoch += 1
        self.gatherer.pre_pass(kind)
        self._passes.kind, self._passes.key = kind, key

    def _end(self) -> None:
        if self._passes.opened:
            self._passes.schedule.close()
        self._reducer.finish_transfers()
        for unit in self._units:
            unit.viewed = False
        self.gatherer.post_pass()
        self._passes.kind, self._passes.opened = None, False
