"""Doubles of a unit and of the reducer. They decide as the real ones do, and only log it."""

import enum
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from zeroimpl.config.schema import ZeroOptimization
from zeroimpl.schedule.order import Collective, Op
from zeroimpl.sharding.plan import UnitPlan
from zeroimpl.sharding.reducer import MOST_FILLING, MOST_IN_FLIGHT
from zeroimpl.sharding.unit import UnitState


class Move(enum.IntEnum):
    """What the runtime does with a unit's memory, whichever stores hold it."""

    READ_AHEAD = enum.auto()
    GATHER = enum.auto()
    SERVE = enum.auto()
    """A gather that nothing here waits for."""
    RELEASE = enum.auto()
    FILL = enum.auto()
    """The unit's first gradient has come."""
    REDUCE = enum.auto()
    REDUCE_WITHIN = enum.auto()
    FINISH = enum.auto()
    """The oldest reduction is waited for."""

    # These are about no unit.
    JOIN = enum.auto()
    UPDATE = enum.auto()
    ACTIVATIONS = enum.auto()
    """They have reached so many bytes since the last move."""
    COUNT = enum.auto()
    """A step has all that came since the last count so many times."""


class Logged(NamedTuple):
    move: Move
    number: int
    """The unit's, or the figure that the move speaks of."""


class Log:
    def __init__(self) -> None:
        self.moves: list[Logged] = []
        self.activations = self._most = 0

    def allocate(self, rise: int, net: int) -> None:
        self._most = max(self._most, self.activations + rise)
        self.activations += net

    def add(self, move: Move, number: int = 0) -> None:
        if self._most:
            self.moves.append(Logged(Move.ACTIVATIONS, self._most))
        self.moves.append(Logged(move, number))
        self._most = self.activations


class UnitDouble:
    """As much of a `Unit` as the coordinator uses."""

    is_rounded = maybe_edited = False
    full = "the buffer"

    def __init__(self, number: int, plan: UnitPlan, log: Log) -> None:
        self.number, self.plan, self.numel, self._log = number, plan, plan.numel, log
        self.state = UnitState.GATHERED if plan.persistent else UnitState.RELEASED
        self.viewed = False
        """A recompute's views keep the buffer until the unit's backward is done."""

    def keeps_buffer(self) -> bool:
        return self.viewed

    def gather(self) -> None:
        self._log.add(Move.GATHER, self.number)
        self.state = UnitState.GATHERED

    def release(self) -> None:
        self._log.add(Move.RELEASE, self.number)
        self.state = UnitState.RELEASED

    def _nothing(self) -> None:
        pass

    @property
    def is_in_memory(self) -> bool:
        return self.state is UnitState.GATHERED

    wait = to_gathered = to_sharded = write_back_edits = _nothing


@dataclass(eq=False)
class _Gradient:
    unit: UnitDouble
    expected: int
    deliveries: int = 0
    pending: bool = False


class ReducerDouble:
    def __init__(
        self,
        zero: ZeroOptimization,
        units: list[UnitDouble],
        need: Callable[[Collective], None],
        log: Log,
    ) -> None:
        self._zero, self._need, self._log = zero, need, log
        self._gradients = {
            unit: _Gradient(unit, 0 if unit.plan.tied else len(unit.plan.parameters))
            for unit in units
            if unit.plan.trainable
        }
        self._filling: dict[_Gradient, None] = {}
        self._in_flight: deque[UnitDouble] = deque()
        self.op: Op | None = None
        """How this backward reduces. None holds the gradients back."""

    def completes(self, unit: UnitDouble) -> bool:
        """Tell whether the next gradient of a unit is its last."""
        return self._gradients[unit].deliveries + 1 >= self._gradients[unit].expected

    def deliver(self, unit: UnitDouble) -> None:
        gradient = self._open(unit)
        gradient.deliveries += 1
        if self.op is None:
            return
        self._filling.pop(gradient, None)
        if gradient.deliveries == gradient.expected:
            self._need(Collective(self.op, unit.number))
        elif self._zero.stage >= 2 and not unit.plan.tied:
            self._filling[gradient] = None
            if len(self._filling) > MOST_FILLING:
                self._need(Collective(self.op, next(iter(self._filling)).unit.number))

    def pass_is_ending(self) -> None:
        for gradient in reversed(self._gradients.values()):
            if gradient.deliveries:
                gradient.expected, gradient.deliveries = gradient.deliveries, 0
                if gradient.pending and self.op is not None:
                    self._need(Collective(self.op, gradient.unit.number))

    def launch(self, unit: UnitDouble, op: Op) -> bool:
        had_gradients = self._gradients[unit].pending
        while self._must_wait(unit):
            self._finish_oldest()
        gradient = self._open(unit)
        gradient.pending = False
        self._filling.pop(gradient, None)
        self._log.add(Move.REDUCE if op is Op.REDUCE else Move.REDUCE_WITHIN, unit.number)
        self._in_flight.append(unit)
        if not self._zero.overlap_comm:
            self.finish_transfers()
        return had_gradients

    def finish_transfers(self) -> None:
        while self._in_flight:
            self._finish_oldest()
        self._log.add(Move.JOIN)

    def _open(self, unit: UnitDouble) -> _Gradient:
        gradient = self._gradients[unit]
        if not gradient.pending and self._zero.stage >= 2:
            self._log.add(Move.FILL, unit.number)
        gradient.pending = True
        return gradient

    def _must_wait(self, unit: UnitDouble) -> bool:
        others = self._in_flight
        numel = unit.numel + sum(other.numel for other in others)
        full = len(others) >= MOST_IN_FLIGHT or numel > (self._zero.reduce_bucket_size or 0)
        return bool(others) and (full or unit in others)

    def _finish_oldest(self) -> None:
        self._log.add(Move.FINISH, self._in_flight.popleft().number)
