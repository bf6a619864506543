"""Where passes begin and end, for all the engines on one set of ranks.

A pass is an outermost module call or an outermost backward. Whatever starts inside it is a part of
it: a checkpoint's recompute, another engine's forward, or an on-demand gather. All engines share
one schedule, because two engines under one loss would otherwise wait for each other.

A pass has two levels. `begin` and `end` are local, and cost no communication. The pass is *opened*
in the schedule, with a vote, only when it first needs a collective, or at its end if peers may need
this rank. So a forward below stage 3 takes no vote, and one rank can run it alone.
"""

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from itertools import count
from typing import Any, NoReturn, Protocol

import torch.distributed as dist

from zeroimpl.distributed.control_group import ControlGroup
from zeroimpl.metrics.timeline import Span
from zeroimpl.schedule import admission
from zeroimpl.schedule.loss_factors import LossFactors
from zeroimpl.schedule.model_collectives import Doing
from zeroimpl.schedule.order import Collective, Op
from zeroimpl.schedule.schedule import CollectiveSchedule, Launch, PassKind
from zeroimpl.schedule.votes import Failures, Voter, Votes
from zeroimpl.torch_private import after_backward, in_backward, uncompiled

_PHASES = {kind: kind.name.lower() for kind in PassKind}


class Participant(Voter, Protocol):
    """What `PassManager` needs from an engine. `Runtime` implements it.

    In each pass, every participant gets these calls, whether or not the pass runs its model:

        pre_pass -> before_pass_closes -> finish_transfers -> post_pass

    `finish_transfers` is left out if the pass has involved no other rank.
    """

    @property
    def gatherer(self) -> Any:
        """Its `Gatherer`, of which `in_memory`, `reserve` and `may_prefetch` are called."""

    def launcher(self, entry: Collective) -> Launch:
        """Return the function that launches a collective on one of this engine's units."""

    def describe(self, entry: Collective) -> str:
        """Name a collective for a hang report, in the user's terms: "gathering wte.weight"."""

    def reduction(self) -> Op | None:
        """Return how a backward would reduce gradients now, or None if it would hold them back.

        This is a part of the key of the order that the backward follows.
        """

    def backward_needs_peers(self) -> bool:
        """Return whether a backward would gather or reduce now, and so involves all ranks."""

    def has_split_layers(self) -> bool:
        """Return whether the peers need this rank's backward even if its loss has no weight."""

    def awaits_update(self) -> bool:
        """Return whether this rank has run a backward, and its next `step` updates the weights."""

    def pre_pass(self, kind: PassKind) -> None:
        """Prepare for a pass. It is not open in the schedule yet, so this must not communicate."""

    def before_pass_closes(self, kind: PassKind) -> None:
        """Ask for the reductions that are still due. It is the last chance to need a collective."""

    def post_pass(self, kind: PassKind) -> None:
        """Release what the pass no longer needs. It is closed, so this must not communicate."""

    def finish_transfers(self) -> None:
        """Wait for the reductions in flight, and for any gather that only peers needed."""


@dataclass
class _Pass:
    """The running pass."""

    kind: PassKind
    key: Hashable | None
    """Names the learnt order. An on-demand pass has None, and learns nothing."""
    participants: list[Participant]
    """Strong references, so that no engine is collected while peers may need its shards."""
    span: Span
    required: bool = False
    """Peers may need this rank, so the pass must open and close even if it needs nothing itself."""
    opened: bool = False
    """It is open in the schedule."""
    barriers: int = 0
    """How many barriers have divided it. Each part has a learnt order of its own."""
    ends_with_autograd: bool = False
    """It is a plain `loss.backward()`, so only a callback from autograd can end it."""
    abandoned: bool = False
    """A vote has reported a failure, after which no rank launches anything more in it."""


@dataclass
class _Forwards:
    """The forwards since the last backward. They decide which order the next backward follows."""

    digest: int = 0
    participants: set[int] = field(default_factory=set)


class PassManager(Votes):
    """Tracks the running pass, and connects the schedule to the engines on one set of ranks.

    It owns the `CollectiveSchedule` and the `ControlGroup`, and refers to the engines weakly.
    `passes_for` makes it. The hooks and `Runtime` wrap their work in `during`, the `Gatherer` and
    the `Reducer` reach the schedule through `open`, and whatever needs all ranks calls `barrier`.

        no pass --begin--> running --open--> open in the schedule --end--> no pass

    Its base, `Votes`, has `exchange` and `all_reduce`, through which every vote goes.
    """

    def __init__(self, control: ControlGroup) -> None:
        super().__init__(control)
        control.describe = self._describe
        self.schedule = CollectiveSchedule(self._tally, self)
        self.participant_numbers, self.unit_numbers = count(), count()
        self.epoch = 0
        """Advances when a pass other than an on-demand one begins or ends, and at a barrier between
        passes. The gatherer tells the schedule only once in an epoch that it needs a resident unit.
        """
        self.loss = LossFactors()
        self.is_helping = False
        """The running pass is one of `helping`."""
        self.after_barrier: Callable[[str], None] | None = None
        """Called with the purpose of each barrier between passes: see Note [Automatic fences]."""
        self._current: _Pass | None = None
        self._forwards = _Forwards()
        self._waiting: Collective | str = "starting up"
        """What this rank last began to wait for, which a hang report shows."""

    @property
    def kind(self) -> PassKind | None:
        """The kind of the running pass, or None between passes."""
        return None if self._current is None else self._current.kind

    # Beginning and ending a pass

    def begin(
        self, kind: PassKind, key: tuple[int, ...] | None = None, required: bool = False
    ) -> bool:
        """Begin a pass unless one is running. Return whether it did: the caller must then `end` it.

        Args:
            key: names the learnt order. Its first element is the number of the calling participant.
            required: see `require`.
        """
        self.recover()
        if in_backward():
            self.notice_backward()
        begun = self._current is None
        if self._current is None:
            self._current = self._new_pass(kind, key)
        self._current.required |= required
        if kind is PassKind.FORWARD and begun:
            assert key is not None
            self._forwards.digest = hash((self._forwards.digest, key))
            self._forwards.participants.add(key[0])
        return begun

    def require(self) -> None:
        """Have the running pass open even if this rank needs nothing, since peers may need it."""
        assert self._current is not None
        self._current.required = True

    def notice_backward(self) -> None:
        """Begin a pass for a plain `loss.backward()`, which is first seen inside autograd."""
        if self._current is None:
            self._current = current = self._new_pass(PassKind.BACKWARD, ())
            current.ends_with_autograd = True
            current.required = any(p.backward_needs_peers() for p in self.recent_participants(()))
            self._forwards = _Forwards()
            after_backward(self.end)
            current.span.end_with_backward()

    @uncompiled  # autograd calls it, also in a backward that a compiled function has started
    def end(self) -> None:
        """Finish the running pass's reductions, close it in the schedule, and release units."""
        current = self._current
        assert current is not None
        self.control.timeline.backward_reaches(None)
        try:
            if self.control.failure is None:
                for participant in () if current.abandoned else current.participants:
                    participant.before_pass_closes(current.kind)
                self._close(current)
                for participant in current.participants:
                    participant.post_pass(current.kind)
        finally:
            self._drop_corrupted_steps()
            current.span.end()
            self._current = self.deferred.need = None
            self.epoch += current.kind is not PassKind.ON_DEMAND
            self.loss = LossFactors()

    def recover(self) -> None:
        """End the pass of a plain `loss.backward()` that raised, since autograd will not."""
        if self._current is not None and self._current.ends_with_autograd and not in_backward():
            self._current.ends_with_autograd = False  # ending it may lead here again
            self.end()

    @contextmanager
    def during(
        self, kind: PassKind, key: tuple[int, ...] | None = None, required: bool = False
    ) -> Iterator[None]:
        """Run a `with` block as a pass, or as a part of the one that is running. See `begin`."""
        begun = self.begin(kind, key, required)
        if begun and kind is PassKind.BACKWARD:
            self._forwards = _Forwards()
        try:
            yield
        finally:
            if begun:
                self.end()

    # Inside and between passes

    def open(self, reason: Collective | str) -> CollectiveSchedule:
        """Open the running pass in the schedule, unless it is open, and return the schedule.

        `reason` is what the caller is about to wait for, and is shown in a hang report.
        """
        assert self._current is not None
        self._waiting = reason
        if not self._current.opened:
            self.open_offering(reason, 0)
        return self.schedule

    def open_offering(self, reason: Collective | str, offer: int) -> int:
        """Open a pass that is not open yet. Return the least offer of the ranks that do so too."""
        current = self._current
        assert current is not None and not current.opened
        self._waiting = reason
        key = None if current.key is None else (current.key, current.barriers)
        engines, kind = current.participants, current.kind
        gathered = [number for engine in engines for number in engine.gatherer.in_memory()]
        if kind is PassKind.ON_DEMAND and any(engine.awaits_update() for engine in engines):
            kind = PassKind.LATE_ON_DEMAND
        if kind is PassKind.FORWARD:
            self.deferred.enter_schedule(key, self._need)
        least = self.schedule.open(kind, key, gathered, offer)
        current.opened = current.required = True
        return least

    def catch_up(self) -> None:
        """Before writing to a shard, wait for the ranks that are still running the model on it."""
        with self.during(PassKind.ON_DEMAND, required=True):
            pass

    @uncompiled
    def barrier(
        self, purpose: str, message: Any = None, idle_may_join: bool = False
    ) -> tuple[str, list[Any]]:
        """Wait for all ranks, and finish the transfers in flight. See `CollectiveSchedule.barrier`.

        Inside a pass, it first closes the pass in the schedule, so that no rank has launched a
        collective that another has not. The rest of the pass opens again, with an order of its own.
        """
        self.recover()
        if in_backward():
            self.notice_backward()
        if self._current is not None:
            self._close(self._current)
            self._current.barriers += 1
        else:
            self.epoch += 1  # so all ranks ask again for a unit that only some have gathered
        self._waiting = f"waiting for all ranks in {purpose}"
        participants = list(self.participants.values())
        result = self.schedule.barrier(purpose, message, idle_may_join)
        while participants:  # no reference may be left for `after_barrier`
            participants.pop(0).finish_transfers()
        if self.after_barrier is not None and self._current is None:
            self.after_barrier(purpose)
        return result

    @contextmanager
    def helping(self) -> Iterator[None]:
        """From inside a vote, run a `with` block as a part of the inference that peers are in.

        This rank may be in the middle of a pass of its own, so participants are not told of this.
        """
        outer, waiting, participants = self._current, self._waiting, [*self.participants.values()]
        span = self.control.timeline.span("phase", _PHASES[PassKind.INFERENCE])
        self._current = current = _Pass(PassKind.INFERENCE, None, participants, span, opened=True)
        self.is_helping, self.epoch = True, self.epoch + 1
        try:
            yield
        finally:
            span.end()
            self._current, self._waiting = outer, waiting
            self.is_helping, self.epoch = False, self.epoch + 1
            if current.abandoned:
                self._give_up_pass()
            if outer is None:
                self._drop_corrupted_steps()
                for participant in participants:
                    participant.post_pass(current.kind)

    # Giving up a pass

    def _abandon(self, failures: Failures, cause: Exception | None) -> NoReturn:
        self._give_up_pass()
        error = self._tell_participants(failures)
        if self._current is None:
            self._drop_corrupted_steps()
        raise error from cause

    def give_up_step(self) -> None:
        """Give up the running pass and all engines' gradients. Call it on all ranks, and raise."""
        self._give_up_pass()
        self._corrupted = list(self.participants.values())
        if self._current is None:
            self._drop_corrupted_steps()

    def _give_up_pass(self) -> None:
        self.schedule.abandon()
        for participant in list(self.participants.values()):
            participant.finish_transfers()
        if (current := self._current) is not None:
            current.abandoned, current.required, current.opened = True, False, False
        self.deferred.leave_schedule()

    # As the schedule's `Executor`, which documents these

    def launcher(self, entry: Collective) -> Launch:
        if entry.op is Op.GATHER_DEFERRED:
            return self.deferred.launch
        launch = self.owner_of(entry).launcher(entry)
        return partial(self.deferred.launch_before, launch) if self.deferred.need else launch

    def reserve(self, entry: Collective, reserved: bool) -> None:
        self.owners[entry.unit].gatherer.reserve(entry, reserved)

    def knows(self, entry: Collective) -> bool:
        return entry.unit in self.owners

    def may_prefetch(self, current: Collective, ahead: Sequence[Collective]) -> bool:
        owner = self.owners[current.unit]
        same_engine = all(self.owners[entry.unit] is owner for entry in ahead)
        return same_engine and owner.gatherer.may_prefetch(current, ahead)

    def admit(self, doing: Sequence[Doing]) -> tuple[Sequence[Collective], bool]:
        return admission.admit(self, doing)

    def owner_of(self, entry: Collective) -> Any:
        if entry.unit not in self.owners:
            raise RuntimeError(
                f"Another rank uses a sharded model that rank {self.control.rank} does not have. "
                "Create engines on all ranks, and keep them until all ranks are done with them."
            )
        return self.owners[entry.unit]

    def _new_pass(self, kind: PassKind, key: tuple[int, ...] | None) -> _Pass:
        """Tell the participants that a pass begins. A backward's key includes its forwards."""
        participants = list(self.participants.values())
        if kind is PassKind.BACKWARD:
            assert key is not None
            ops = (participant.reduction() for participant in self.recent_participants(key))
            key = (*key, self._forwards.digest, *(int(op or 0) for op in ops))
        self.epoch += kind is not PassKind.ON_DEMAND
        for participant in participants:
            participant.pre_pass(kind)
        return _Pass(kind, key, participants, self.control.timeline.span("phase", _PHASES[kind]))

    def recent_participants(self, callers: Iterable[int]) -> list[Participant]:
        """Return the callers, and the participants with a forward since the last backward."""
        numbers = sorted(self._forwards.participants.union(callers))
        return [participant for number in numbers if (participant := self.participants.get(number))]

    def _close(self, current: _Pass) -> None:
        if current.required:
            self.open(f"ending a {current.kind.name.lower()} pass")
            self.schedule.close()
            current.opened = False
            self.deferred.leave_schedule()
            for participant in current.participants:
                participant.finish_transfers()

    def _need(self, entry: Collective) -> None:
        self.open(entry).need(entry)

    def _describe(self) -> str:
        waiting = self._waiting
        return waiting if isinstance(waiting, str) else self.name_of(waiting)

    def name_of(self, entry: Collective) -> str:
        return self.owners[entry.unit].describe(entry) if self.knows(entry) else "in a pass"


_world: object = None
_managers: dict[tuple[int, ...], PassManager] = {}


def passes_for(group: dist.ProcessGroup, timeout: float) -> PassManager:
    """Return the `PassManager` of a group's ranks. The first call, on all ranks, connects them."""
    global _world
    if _world is not dist.group.WORLD:
        _world = dist.group.WORLD
        _managers.clear()
    ranks = tuple(dist.get_process_group_ranks(group))
    if ranks not in _managers:
        _managers[ranks] = PassManager(ControlGroup(group, timeout))
    return _managers[ranks]
