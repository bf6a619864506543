"""The schedule: how ranks that run different code launch the same collectives. Pure logic.

Note [One order]
    Collectives are matched by their order alone. If one rank gathers block 3 while another gathers
    block 4, and the blocks have the same size, the all-gather succeeds and both get wrong weights.
    So the sequence of collectives depends only on what all ranks know. A rank's own control flow
    decides when it advances through that sequence, and never what it launches.

    What all ranks know comes from votes. A vote is one round of small control messages, in which
    every rank learns what every other is doing. A pass has these steps:

    open    The ranks vote on the kind of pass. If all name the same one, they follow the order that
            they have learnt for it: see `order.py`.
    need    A rank that needs entry k of the order launches all entries up to k, including those
            that only its peers need, and then as many more as prefetch allows. This takes no vote.
    ask     A rank that needs something else launches the rest of the order, and asks for it in a
            vote. All ranks then launch everything that was asked for, sorted.
    close   A rank launches the rest of the order, and votes until no rank asks for more. The order
            then learns from what the ranks needed.

    For example, the order of a forward is G0 G1 G2, where G1 is the gather of unit 1. Rank 0 skips
    unit 1, and rank 1 also uses unit 5, which is new. Both launch the same sequence:

        rank 0     need G0   (skips)   need G2   close, and serve   close
        rank 1     need G0   need G1   need G2   ask for G5         close
        launched   G0        G1        G2        G5

    A learnt pass takes two votes, one to open and one to close. The first pass of a kind has an
    empty order, so it also takes one vote for each collective.

    Outside a pass, ranks call `barrier` before whatever they must do together, such as the step. A
    rank *serves* its peers in every vote, which means that it launches what they ask for. So a rank
    that arrives early does not block those that are still running the model.
"""

import enum
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import reduce
from operator import or_
from typing import Any, NamedTuple, Protocol

from zeroimpl.distributed.tally import Tally, by_rank
from zeroimpl.schedule.model_collectives import Doing, NotAsking
from zeroimpl.schedule.order import Collective, CollectiveOrder, Op

IDLE = "the end of engine.join()"
"""The purpose of the barrier in which a rank waits once it has run out of batches."""
_MAX_ORDERS = 64
"""Beyond this many learnt orders, the least recently used one is forgotten."""


class PassKind(enum.IntEnum):
    """The kinds of pass. If ranks open different kinds, the lowest runs while the others serve it.

    That brings the ranks back in line after one has, say, generated more tokens than the rest. An
    on-demand gather comes after inference because it may edit weights that the slower rank is still
    using.
    """

    INFERENCE = 0
    """A forward without gradients."""
    ON_DEMAND = 1
    """A use of a weight outside any forward or backward."""
    FORWARD = 2
    BACKWARD = 3
    FLUSH = 4
    """The reduction of gradients that earlier backwards have held back."""
    LATE_ON_DEMAND = 5
    """An on-demand gather between this rank's backward and the update. It comes last because a
    slower rank may have more micro-batches to run, which must not see an edit that the script makes
    after them.
    """


Launch = Callable[[Collective, bool], bool]
"""Starts a collective, given whether this rank needs its result. Returns whether this rank has put
gradients into it.
"""


class Executor(Protocol):
    """What the schedule needs from the engines. `PassManager` implements it."""

    def launcher(self, entry: Collective) -> Launch:
        """Return `Gatherer.launch` or `Reducer.launch` of the engine that has the entry's unit."""

    def reserve(self, entry: Collective, reserved: bool) -> None:
        """Keep a gathered unit in memory until its entry is reached, or stop doing so."""

    def knows(self, entry: Collective) -> bool:
        """Return whether the entry's unit still exists on this rank."""

    def may_prefetch(self, current: Collective, ahead: Sequence[Collective]) -> bool:
        """See `order.MayPrefetch`. The answer must be the same on every rank."""

    def admit(self, doing: Sequence[Doing]) -> tuple[Sequence[Collective], bool]:
        """Carry out the `Verdict` of a vote in which a rank has asked for a model collective.

        Return what to launch, and whether this rank is to proceed.
        """


class OutOfStepError(RuntimeError):
    """Ranks are in different calls that each need all of them."""


class _State(enum.IntEnum):
    """The call from which a rank votes."""

    OPEN = 0
    ASK = 1
    CLOSE = 2
    BARRIER = 3


class _Ballot(NamedTuple):
    """What a run of neighbouring ranks has said in a vote: see `distributed/tally.py`."""

    state: int
    digest: int
    """The hash of all the collectives that they have launched so far."""
    detail: Any
    """Depends on the state: an `_Opening`, the entry asked for, a report of use, or a message."""
    ranks: int
    """How many ranks the run has."""


class _Opening(NamedTuple):
    """The detail of a vote to open a pass."""

    kind: int
    key: Hashable
    gathered: tuple[int, ...]
    outdated: bool
    """The learnt order names a unit that this rank no longer has, so all ranks must forget it."""
    offer: int = 0
    """See `open`. An ordinary pass does not send it."""


@dataclass
class _Progress:
    """This rank's position in the open pass."""

    order: CollectiveOrder | None = None
    """None between passes, and in a pass for which the ranks have not all named the same order."""
    gathered: frozenset[int] = frozenset()
    """The units that all ranks had in memory when the pass opened. Their gathers are omitted."""
    turn: int = -1
    """The index of the last entry that this rank has needed or skipped."""
    launched: int = 0
    """How many of `order.launches` it has launched."""
    reserved: dict[int, Collective] = field(default_factory=dict)
    """By index, the gathers after `turn` whose units are already being kept in memory."""
    used: int = 0
    """A bit for each index of the order that this rank has used."""
    sequence: list[Collective] = field(default_factory=list)
    """All that this rank has used, in order. Its peers are told only if it has `missed`."""
    missed: bool = False
    """This rank has needed an entry that the rest of the order did not have."""


class CollectiveSchedule:
    """One rank's side of the protocol in Note [One order]. It owns the learnt orders.

    `PassManager` owns it, and calls `open`, `close` and `barrier`. In between, the `Gatherer` and
    the `Reducer` call `need`, and the schedule calls their `launch` back through the `Executor`.

        between passes --open--> in a pass --close, or abandon--> between passes

    Args:
        tally: holds one vote. It takes this rank's message, and returns those of all ranks.
    """

    def __init__(self, tally: Callable[[Any], Tally], executor: Executor) -> None:
        self._tally, self._executor = tally, executor
        self._orders: OrderedDict[Hashable, CollectiveOrder] = OrderedDict()
        self._progress = _Progress()
        self._digest = 0
        self._proceeds = False
        """The last vote has found that a peer waits for this rank in a model collective."""
        self.votes = 0
        self.before_serving: Callable[[Sequence[Collective]], None] | None = None
        """All ranks call it with what a vote asks for, if some of them are outside that pass."""

    def open(
        self, kind: PassKind, key: Hashable | None, gathered: Sequence[int] = (), offer: int = 0
    ) -> int:
        """Begin a pass, serving other ranks for as long as they are in one that comes first.

        Return the least `offer` of the ranks that open the same pass with this one.

        Args:
            key: together with `kind`, names the order to follow. With None, nothing is learnt.
            gathered: the numbers of the units that this rank has in memory.
        """
        order = self._orders.get((kind, key))
        outdated = order is not None and not all(map(self._executor.knows, order.entries))
        self._progress = _Progress()
        while True:
            if self._progress.missed:  # it has run a layer for its peers, which may release units
                gathered = ()
            detail = int(kind), key, tuple(gathered), outdated, *([offer] if offer else [])
            ballots = self._vote(_State.OPEN, detail)
            if self._proceeds:
                return offer  # it joins the pass of that peer, which follows no order
            if any(ballot.state in (_State.ASK, _State.CLOSE) for ballot in ballots):
                continue  # some ranks are still in an earlier pass
            opening = [_Opening(*b.detail) for b in ballots if b.state == _State.OPEN]
            first = min(other.kind for other in opening)
            if kind == first or (kind, first) == (PassKind.LATE_ON_DEMAND, PassKind.ON_DEMAND):
                break
        self._progress = progress = _Progress()
        offers = [other.offer for other in opening if (other.kind, other.key) == (kind, key)]
        if key is None or len(offers) < len(ballots):
            return min(offers)  # with no order that all follow, each collective takes a vote
        if any(other.outdated for other in opening):
            del self._orders[kind, key]
        progress.order = order = self._order_for((kind, key))
        progress.gathered = frozenset(gathered).intersection(*(o.gathered for o in opening))
        if progress.gathered:
            for index, entry in enumerate(order.entries):
                if self._is_omitted(entry):
                    self._reserve(index, entry)
        return min(offers)

    def need(self, entry: Collective, in_memory: bool = False) -> None:
        """Return once `entry` has been launched.

        If the order lacks the entry, this rank asks for it in a vote. A gather whose unit is
        already `in_memory` needs no vote, and is only recorded so that the order learns it.
        """
        progress = self._progress
        index = progress.order.find(entry, progress.turn) if progress.order else None
        if index is not None:
            self._advance(index, needed=True)
            return
        progress.missed = True
        if not in_memory:
            self._launch_remaining()
            self._vote(_State.ASK, (int(entry.op), entry.unit), wanted=entry)
        progress.sequence.append(entry)

    def enter(self, entry: Collective, all_entered: Callable[[], bool]) -> None:
        """Like `need`, until a roll call finds the whole group: see Note [Model collectives]."""
        self.need(entry)
        if not all_entered():
            self._progress.missed = True
            self._launch_remaining()
        while not all_entered():
            self._vote(_State.ASK, (int(entry.op), entry.unit), wanted=entry)

    def close(self) -> None:
        """End the pass, and learn from it. When this returns, no peer's pass needs this rank."""
        self._launch_remaining()
        progress, self._progress = self._progress, _Progress()
        report: int | list[tuple[int, int]] | None = progress.used if progress.order else None
        if progress.missed and progress.order:
            report = [(int(op), unit) for op, unit in progress.sequence]
        while True:
            ballots = self._vote(_State.CLOSE, report)
            if self._proceeds or all(ballot.state != _State.ASK for ballot in ballots):
                break
        if progress.order:
            reports = [ballot.detail for ballot in ballots]
            progress.order.learn(
                reduce(or_, (used for used in reports if isinstance(used, int)), 0),
                [_entries(pairs) for pairs in reports if isinstance(pairs, list)],
            )
            self._digest = hash((self._digest, progress.order.digest))

    def barrier(
        self, purpose: str, message: Any = None, idle_may_join: bool = False
    ) -> tuple[str, list[Any]]:
        """Serve peers until all ranks have come. Return the purpose, and every rank's message.

        All ranks must give the same `purpose`, which names the call that they are in. The exception
        is a rank whose purpose is `IDLE`: it adopts that of the others, if they set
        `idle_may_join`.
        """
        while True:
            ballots = self._vote(_State.BARRIER, (purpose, message, idle_may_join))
            if all(ballot.state == _State.BARRIER for ballot in ballots):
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
        """Yield the collectives that come next, so that their shards can be read ahead."""
        progress, order = self._progress, self._progress.order
        if order is not None:
            places = range(progress.launched, len(order.launches))
            entries = (order.entries[order.launches[place]] for place in places)
            yield from (entry for entry in entries if not self._is_omitted(entry))

    def abandon(self) -> None:
        """Drop the open pass without closing it. All ranks must do so after the same vote."""
        for index in list(self._progress.reserved):
            self._unreserve(index)
        self._progress = _Progress()

    def _advance(self, turn: int, needed: bool) -> None:
        """Move to entry `turn` of the order, and launch everything that is due by then.

        The entries before it are skipped, and so is that entry unless it is `needed`. A skipped
        entry is launched all the same, for the peers. A gather after `turn` is a prefetch, and its
        unit stays reserved until this rank reaches or skips it.
        """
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
            if self._is_omitted(entry):
                continue
            if entry.op is Op.GATHER and index > turn:
                self._reserve(index, entry)
            if self._launcher(entry)(entry, not skipped) and skipped:
                self._record_use(index, entry)  # it carried gradients, so the order should keep it
        if needed:
            self._record_use(turn, order.entries[turn])
            if turn in progress.reserved:
                self._unreserve(turn)

    def _launch_remaining(self) -> None:
        """Launch the collectives left in the order, so that peers waiting on them can go on."""
        if self._progress.order:
            self._advance(len(self._progress.order.entries), needed=False)

    def _vote(self, state: _State, detail: Any, wanted: Collective | None = None) -> list[_Ballot]:
        """Hold one vote, check that all ranks are in step, and launch what any of them asks for."""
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
        asked = _entries(sorted({b.detail for b in ballots if b.state == _State.ASK}))
        self._proceeds = False
        if self.before_serving and any(b.state in (_State.OPEN, _State.BARRIER) for b in ballots):
            self.before_serving(asked)
        if asked and asked[-1].op.is_models:
            doing = by_rank([(_doing(ballot), ballot.ranks) for ballot in ballots])
            asked, self._proceeds = self._executor.admit(doing)
        for entry in asked:
            self._launcher(entry)(entry, entry == wanted)
        return ballots

    def _launcher(self, entry: Collective) -> Launch:
        """Add a collective to the running hash, and return the function that launches it."""
        self._digest = hash((self._digest, int(entry.op), entry.unit))
        return self._executor.launcher(entry)

    def _is_omitted(self, entry: Collective) -> bool:
        return entry.op is Op.GATHER and entry.unit in self._progress.gathered

    def _record_use(self, index: int, entry: Collective) -> None:
        self._progress.used |= 1 << index
        self._progress.sequence.append(entry)

    def _reserve(self, index: int, entry: Collective) -> None:
        self._progress.reserved[index] = entry
        self._executor.reserve(entry, True)

    def _unreserve(self, index: int) -> None:
        self._executor.reserve(self._progress.reserved.pop(index), False)

    def _order_for(self, key: Hashable) -> CollectiveOrder:
        """Return the learnt order of a key. That of a new key is empty."""
        if key not in self._orders:
            self._orders[key] = CollectiveOrder(self._executor.may_prefetch)
            if len(self._orders) > _MAX_ORDERS:
                self._orders.popitem(last=False)
        self._orders.move_to_end(key)
        return self._orders[key]


def _doing(ballot: _Ballot) -> Doing:
    if ballot.state == _State.ASK:
        return _entries([ballot.detail])[0]
    if ballot.state == _State.CLOSE and ballot.detail is not None:
        return NotAsking.ENDING
    return NotAsking.AT_BARRIER if ballot.state == _State.BARRIER else NotAsking.BETWEEN_PASSES


def _entries(pairs: Sequence[tuple[int, int]]) -> Sequence[Collective]:
    return [Collective(Op(op), unit) for op, unit in pairs]
