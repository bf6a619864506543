"""The schedule: why collectives always match. Pure logic, with no torch in it.

Note [One order]
    Blocks of equal size make mismatched collectives succeed, with wrong weights. So the sequence
    of collectives depends only on what all ranks know. A rank's own control flow decides when it
    advances, never what it sends.

    What all ranks know comes from votes: rounds in which every rank tells all others what it is
    doing. A pass goes like this:

    open    Ranks vote on the kind of pass. If all name the same one, they follow its script.
    need    A rank that needs entry k of the script launches all entries before it, also those
            that only its peers need, and then runs ahead as far as prefetch allows.
    ask     A rank that needs something else launches the rest of the script and asks in a vote.
            All ranks launch the union of what was asked, in sorted order.
    close   A rank launches the rest of the script and votes until nobody asks. The script then
            learns from what the ranks needed. The first pass of a kind runs wholly on votes.

    Outside a pass, ranks `barrier` for whatever they must do together, such as the step. A rank
    serves its peers in every vote, so one that arrives early holds nobody up.
"""

import enum
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import reduce
from operator import or_
from typing import Any, NamedTuple, Protocol

from zeroimpl.distributed.tally import Tally, by_rank
from zeroimpl.schedule.order import Collective, CollectiveOrder, Op

IDLE = "the end of engine.join()"
_MOST_ORDERS = 64


class PassKind(enum.IntEnum):
    """Kinds of pass. Where ranks open different ones, the lowest runs while the others serve.

    That brings ranks back in line after one has, say, generated for longer than the rest. A
    touch waits for that too, since it may edit weights that the slower rank is still using.
    """

    INFERENCE = 0
    ON_DEMAND = 1
    FORWARD = 2
    BACKWARD = 3
    FLUSH = 4
    LATE_ON_DEMAND = 5
    """How a touch opens between a rank's backward and the update. A slower rank may have more
    forwards and backwards to run, which must not see an edit that follows them in the script.
    """


Launch = Callable[[Collective, bool], bool]
"""Starts a collective, given whether this rank needs its result. It returns whether this rank had
gradients to put into it.
"""


class Executor(Protocol):
    """What the schedule needs of the engines. In training, that is `PassManager`."""

    def launcher(self, entry: Collective) -> Launch:
        """Return `Gatherer.launch` or `Reducer.launch`, of the engine that has the unit."""

    def reserve(self, entry: Collective, reserved: bool) -> None:
        """Keep a gather's unit in memory for an entry that is still to come, or stop doing so."""

    def knows(self, entry: Collective) -> bool:
        """Say whether the entry's unit still exists."""

    def may_prefetch(self, current: Collective, ahead: Sequence[Collective]) -> bool:
        """See `script.MayPrefetch`. The answer must be the same on every rank."""


class OutOfStepError(RuntimeError):
    """Ranks are in different calls that each need all of them."""


class _State(enum.IntEnum):
    OPEN = 0
    ASK = 1
    CLOSE = 2
    MEET = 3


class _Ballot(NamedTuple):
    """What a run of neighbouring ranks has said in a vote."""

    state: int
    digest: int
    detail: Any
    ranks: int


class _Opening(NamedTuple):
    kind: int
    key: Hashable
    resident: tuple[int, ...]
    outdated: bool
    """The script names a unit that this rank no longer has."""


@dataclass
class _Progress:
    """Where this rank stands in a pass."""

    order: CollectiveOrder | None = None
    resident: frozenset[int] = frozenset()
    """The units that all ranks held when the pass opened. Their gathers are left out."""
    turn: int = -1
    """The index of the last entry that this rank needed or went past."""
    launched: int = 0
    reserved: set[int] = field(default_factory=set)
    used: int = 0
    trace: list[Collective] = field(default_factory=list)
    missed: bool = False


class CollectiveSchedule:
    def __init__(self, tally: Callable[[Any], Tally], executor: Executor) -> None:
        self._tally = tally
        self._executor = executor
        self._orders: OrderedDict[Hashable, CollectiveOrder] = OrderedDict()
        self._progress = _Progress()
        self._digest = 0
        self.votes = 0

    def open(self, kind: PassKind, key: Hashable | None, resident: Sequence[int] = ()) -> None:
        """Begin a pass. `key` names its script, and `resident` the units that this rank holds."""
        order = self._orders.get((kind, key))
        outdated = order is not None and not all(map(self._executor.knows, order.entries))
        while True:
            ballots = self._vote(_State.OPEN, (int(kind), key, tuple(resident), outdated))
            if any(ballot.state in (_State.ASK, _State.CLOSE) for ballot in ballots):
                continue
            opening = [_Opening(*b.detail) for b in ballots if b.state == _State.OPEN]
            first = min(other.kind for other in opening)
            if kind == first or (kind, first) == (PassKind.LATE_ON_DEMAND, PassKind.ON_DEMAND):
                break
        self._progress = progress = _Progress()
        if key is None or sum((o.kind, o.key) == (kind, key) for o in opening) < len(ballots):
            return
        if any(other.outdated for other in opening):
            del self._orders[kind, key]
        progress.order = order = self._order((kind, key))
        progress.resident = frozenset(resident).intersection(*(o.resident for o in opening))
        if progress.resident:
            for index, entry in enumerate(order.entries):
                if self._left_out(entry):
                    self._reserve(index)

    def need(self, entry: Collective, at_hand: bool = False) -> None:
        """Return once `entry` is launched. `at_hand` spares the vote if it is not in the script."""
        progress = self._progress
        index = progress.order.find(entry, progress.turn) if progress.order else None
        if index is not None:
            self._advance(index, needed=True)
            return
        progress.missed = True
        if not at_hand:
            self.ask([entry])
        progress.trace.append(entry)

    def ask(self, entries: Sequence[Collective]) -> None:
        """Have all ranks launch `entries`, whatever the script says."""
        self._drain()
        self._vote(_State.ASK, [(int(op), unit) for op, unit in entries], wanted=entries)

    def close(self) -> None:
        """End the pass. No rank needs this one any more when it returns."""
        self._drain()
        progress, self._progress = self._progress, _Progress()
        report: int | list[tuple[int, int]] = progress.used
        if progress.missed and progress.order:
            report = [(int(op), unit) for op, unit in progress.trace]
        while True:
            ballots = self._vote(_State.CLOSE, report)
            if all(ballot.state != _State.ASK for ballot in ballots):
                break
        if progress.order:
            reports = [ballot.detail for ballot in ballots]
            progress.order.learn(
                reduce(or_, (used for used in reports if isinstance(used, int)), 0),
                [_entries(trace) for trace in reports if isinstance(trace, list)],
            )
            self._digest = hash((self._digest, progress.order.digest))

    def barrier(
        self, purpose: str, message: Any = None, idle_may_join: bool = False
    ) -> tuple[str, list[Any]]:
        """Serve until all ranks are here, and return the purpose and every rank's message.

        A rank whose purpose is `IDLE` takes on that of the others, if they allow it.
        """
        while True:
            ballots = self._vote(_State.MEET, (purpose, message, idle_may_join))
            if all(ballot.state == _State.MEET for ballot in ballots):
                break
        named = list(dict.fromkeys(ballot.detail[0] for ballot in ballots))
        if IDLE in named and any(ballot.detail[2] for ballot in ballots):
            named.remove(IDLE)
        if len(named) > 1:
            everyone = by_rank([(ballot.detail[0], ballot.ranks) for ballot in ballots])
            where = "; ".join(f"rank {everyone.index(name)} is in {name}" for name in named)
            remedy = (
                "A rank that has run out of batches takes part in passes and steps only, so move "
                "the other call out of the block."
                if IDLE in named
                else "Make these calls on every rank, in the same order. If ranks have different "
                "numbers of batches, put the loop inside `with engine.join():`."
            )
            raise OutOfStepError(
                f"Ranks are in different calls that each need all of them: {where}. {remedy}"
            )
        return named[0], by_rank([(ballot.detail[1], ballot.ranks) for ballot in ballots])

    def upcoming(self) -> Iterator[Collective]:
        """Yield what the script will launch next. A rank may prepare for it in any way it likes."""
        progress, order = self._progress, self._progress.order
        if order is not None:
            places = range(progress.launched, len(order.launches))
            entries = (order.entries[order.launches[place]] for place in places)
            yield from (entry for entry in entries if not self._left_out(entry))

    def abandon(self) -> None:
        """Forget the pass, as all ranks do in the same vote."""
        for index in list(self._progress.reserved):
            self._unreserve(index)
        self._progress = _Progress()

    def _advance(self, turn: int, needed: bool) -> None:
        """Make it the turn of an index, and launch all that is due by then."""
        progress, order = self._progress, self._progress.order
        assert order is not None
        progress.turn = turn
        for index in sorted(progress.reserved):
            if index < turn or (index == turn and not needed):
                self._unreserve(index)
        while progress.launched < len(order.launches):
            index = order.launches[progress.launched]
            if order.due[index] > turn:
                break
            progress.launched += 1
            entry, skipped = order.entries[index], index < turn or (index == turn and not needed)
            if self._left_out(entry):
                continue
            if entry.op is Op.GATHER and index > turn:
                self._reserve(index)
            if self._launcher(entry)(entry, not skipped) and skipped:
                self._note(index)  # gradients left with it, so it is worth keeping in the script
        if needed:
            self._note(turn)
            if turn in progress.reserved:
                self._unreserve(turn)

    def _drain(self) -> None:
        if self._progress.order:
            self._advance(len(self._progress.order.entries), needed=False)

    def _vote(self, state: _State, detail: Any, wanted: Sequence[Collective] = ()) -> list[_Ballot]:
        """Hold one round, and launch what ranks ask for in it."""
        self.votes += 1
        tally = self._tally((int(state), self._digest, detail))
        ballots = [_Ballot._make((*said, ranks)) for said, ranks in tally]
        if len({ballot.digest for ballot in ballots}) > 1:
            raise OutOfStepError(
                "Ranks have launched different collectives, so their results cannot be trusted. "
                "This happens after an interrupt, or when several threads use the model at once. "
                "Restart the job, and call the model from one thread. A prefetch policy of your "
                "own must give the same answers on all ranks."
            )
        asked = {e for b in ballots if b.state == _State.ASK for e in _entries(b.detail)}
        for entry in sorted(asked):
            self._launcher(entry)(entry, entry in wanted)
        return ballots

    def _launcher(self, entry: Collective) -> Launch:
        """Add a collective to the running hash, and return the function that launches it."""
        self._digest = hash((self._digest, int(entry.op), entry.unit))
        return self._executor.launcher(entry)

    def _left_out(self, entry: Collective) -> bool:
        return entry.op is Op.GATHER and entry.unit in self._progress.resident

    def _note(self, index: int) -> None:
        assert self._progress.order is not None
        self._progress.used |= 1 << index
        self._progress.trace.append(self._progress.order.entries[index])

    def _reserve(self, index: int) -> None:
        assert self._progress.order is not None
        self._progress.reserved.add(index)
        self._executor.reserve(self._progress.order.entries[index], True)

    def _unreserve(self, index: int) -> None:
        assert self._progress.order is not None
        self._progress.reserved.remove(index)
        self._executor.reserve(self._progress.order.entries[index], False)

    def _order(self, key: Hashable) -> CollectiveOrder:
        if key not in self._orders:
            self._orders[key] = CollectiveOrder(self._executor.may_prefetch)
            if len(self._orders) > _MOST_ORDERS:
                self._orders.popitem(last=False)
        self._orders.move_to_end(key)
        return self._orders[key]


def _entries(pairs: Sequence[tuple[int, int]]) -> list[Collective]:
    return [Collective(Op(op), unit) for op, unit in pairs]
