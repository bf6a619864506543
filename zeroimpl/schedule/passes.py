"""Where passes begin and end, for all engines on one set of ranks.

A pass is an outermost module call or an outermost backward. Whatever starts inside it, such as a
recompute, another engine's forward or a touch, is part of it. Engines share one schedule, since
two engines under one loss would otherwise wait for each other.
"""

import weakref
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from itertools import chain, count
from typing import Any, NamedTuple, NoReturn, Protocol, TypeVar

import torch.distributed as dist

from zeroimpl.distributed.control_group import ControlGroup
from zeroimpl.distributed.tally import Tally, by_rank, take_tally
from zeroimpl.distributed.tree import Combine
from zeroimpl.metrics.timeline import Span, Waited
from zeroimpl.schedule.order import Collective, Op
from zeroimpl.schedule.schedule import CollectiveSchedule, Launch, PassKind
from zeroimpl.storage.stores import Failure, OffloadError
from zeroimpl.torch_private import after_backward, in_backward, uncompiled

T = TypeVar("T")

_PHASES = {kind: kind.name.lower() for kind in PassKind}


class Participant(Protocol):
    """One engine's runtime, as the passes see it."""

    @property
    def gatherer(self) -> Any:
        """Its `resident`, `reserve` and `may_prefetch` tell the schedule what is in memory."""

    def launcher(self, entry: Collective) -> Launch: ...

    def describe(self, entry: Collective) -> str: ...

    def reduction(self) -> Op | None:
        """Say what a backward does with complete gradients now."""

    def backward_needs_peers(self) -> bool: ...

    def awaits_update(self) -> bool:
        """Tell whether this rank has had a backward, and its next `step` is an update."""

    def pre_pass(self, kind: PassKind) -> None: ...

    def before_pass_closes(self, kind: PassKind) -> None:
        """Ask for the reductions that are still due, so that peers that wait for them go on."""

    def post_pass(self, kind: PassKind) -> None:
        """Tidy up. The schedule is closed."""

    def finish_transfers(self) -> None: ...

    def note_edit(self, number: int, of_rounded: bool) -> None:
        """Take note that some rank has edited a unit."""

    def fail(self, failure: Failure) -> None:
        """Take note that its swap file has failed on some rank."""

    def take_codec_error(self) -> Exception | None:
        """Return what a codec has raised since the last call."""

    def drop_step(self) -> None:
        """Forget the gradients and the gathered weights, which a failed codec has spoilt."""


@dataclass
class LossFactors:
    """What engines have done to the loss of the running backward."""

    factor: float = 1.0
    """What `engine.backward` has multiplied it by."""
    prescale: float = 1.0
    """What `engine.scale` has multiplied it by."""
    weight: float | None = None
    divided: bool = True
    """Whether it is one of several accumulation steps that are to be averaged."""
    by_engine: bool = False
    """Whether `engine.backward` has started this backward."""
    is_scaled: bool = False
    """Whether an engine that has a loss scale has applied it."""


@dataclass
class _Pass:
    kind: PassKind
    key: Hashable | None
    participants: list[Participant]
    """Keeps engines from being collected while peers may count on them."""
    span: Span
    required: bool = False
    """Peers may need this rank, so the pass must reach the schedule even if it needs nothing."""
    opened: bool = False
    fences: int = 0
    ends_with_autograd: bool = False
    abandoned: bool = False


@dataclass
class _History:
    """The forwards since the last backward. They say which script the next backward follows."""

    digest: int = 0
    participants: set[int] = field(default_factory=set)


class _Message(NamedTuple):
    """A value on its way through a vote, with the news that every vote carries to all ranks."""

    value: Any
    failures: list[tuple[int, int, Failure | str]]
    """A global rank, the number of its member, and a failed swap file or a codec's error."""
    edited: set[tuple[int, bool]]


class PassManager:
    def __init__(self, control: ControlGroup) -> None:
        self.control = control
        control.describe = self._describe
        self.schedule = CollectiveSchedule(self._tally, self)
        self.participants: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self.owners: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        """The member that has each unit."""
        self.participant_numbers, self.unit_numbers = count(), count()
        self.epoch = 0
        """Changes at a meeting, and when a pass other than a touch begins or ends."""
        self.loss = LossFactors()
        self.edited: set[tuple[int, bool]] = set()
        """What the next exchange is to tell all ranks, for `note_edit`."""
        self.waited: Waited = defaultdict(float)
        self._current: _Pass | None = None
        self._history = _History()
        self._waiting: Collective | str = "starting up"
        self._failures: dict[int, Failure] = {}
        self._spoilt: list[Participant] = []
        """Members whose codec has failed in the running pass."""

    @property
    def kind(self) -> PassKind | None:
        return None if self._current is None else self._current.kind

    # Boundaries

    def begin(
        self, kind: PassKind, key: tuple[int, ...] | None = None, required: bool = False
    ) -> bool:
        """Begin a pass unless one is running, and say whether the caller must `end` it."""
        self.recover()
        if in_backward():
            self.notice_backward()
        begun = self._current is None
        if self._current is None:
            self._current = self._new_pass(kind, key)
        self._current.required |= required
        if kind is PassKind.FORWARD and begun:
            assert key is not None
            self._history.digest = hash((self._history.digest, key))
            self._history.participants.add(key[0])
        return begun

    def require(self) -> None:
        """Note that peers may need this rank in the running pass."""
        assert self._current is not None
        self._current.required = True

    def notice_backward(self) -> None:
        """Called from inside autograd, which a plain `loss.backward()` starts unannounced."""
        if self._current is None:
            self._current = current = self._new_pass(PassKind.BACKWARD, ())
            current.ends_with_autograd = True
            current.required = any(m.backward_needs_peers() for m in self._recent_participants(()))
            self._history = _History()
            after_backward(self.end)
            current.span.end_with_backward()

    @uncompiled  # autograd calls it, also in a backward that a compiled function has started
    def end(self) -> None:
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
            self._drop_spoilt_steps()
            current.span.end()
            self._current = None
            self.epoch += current.kind is not PassKind.ON_DEMAND
            self.loss = LossFactors()

    def recover(self) -> None:
        """End a plain backward that raised: autograd then calls nobody back."""
        if self._current is not None and self._current.ends_with_autograd and not in_backward():
            self.end()

    @contextmanager
    def during(
        self, kind: PassKind, key: tuple[int, ...] | None = None, required: bool = False
    ) -> Iterator[None]:
        begun = self.begin(kind, key, required)
        if begun and kind is PassKind.BACKWARD:
            self._history = _History()
        try:
            yield
        finally:
            if begun:
                self.end()

    # Inside and between passes

    def open(self, reason: Collective | str) -> CollectiveSchedule:
        """Take the running pass to the schedule. A pass that needs no peer never gets there."""
        current = self._current
        assert current is not None
        self._waiting = reason
        if not current.opened:
            key = None if current.key is None else (current.key, current.fences)
            resident = [
                number
                for participant in current.participants
                for number in participant.gatherer.resident()
            ]
            last = current.kind is PassKind.ON_DEMAND and any(
                m.awaits_update() for m in current.participants
            )
            self.schedule.open(PassKind.LATE_ON_DEMAND if last else current.kind, key, resident)
            current.opened = current.required = True
        return self.schedule

    def catch_up(self) -> None:
        """Before a shard is written, wait for ranks that are still running the model on it."""
        with self.during(PassKind.ON_DEMAND, required=True):
            pass

    @uncompiled
    def barrier(
        self, purpose: str, message: Any = None, idle_may_join: bool = False
    ) -> tuple[str, list[Any]]:
        """Wait for all ranks; see `CollectiveSchedule.barrier`. Inside a pass, this is a fence.

        A fence cuts the pass in two, each part with a script of its own, so that no rank has
        launched anything that another has not.
        """
        self.recover()
        if in_backward():
            self.notice_backward()
        if self._current is not None:
            self._close(self._current)
            self._current.fences += 1
        else:
            self.epoch += 1  # what one rank has touched alone, all must now ask for together
        self._waiting = f"waiting for all ranks in {purpose}"
        participants = list(self.participants.values())
        result = self.schedule.barrier(purpose, message, idle_may_join)
        for participant in participants:
            participant.finish_transfers()
        return result

    # Votes, and the failures that they report: see Note [Failures]

    def report(self, participant: int, failure: Failure) -> None:
        self._failures[participant] = failure

    def exchange(self, message: Any) -> list[Any]:
        """Like `ControlGroup.exchange`, but raise on all ranks if one has a failure to report."""
        return by_rank(self._tally(message))

    def all_reduce(self, value: T, combine: Combine[T]) -> T:
        """Like `ControlGroup.all_reduce`, but raise on all ranks if one has a failure to report."""

        def combine_messages(parts: Sequence[tuple]) -> tuple:
            values, failures, edits = zip(*parts, strict=True)
            return combine(values), list(chain(*failures)), set().union(*edits)

        control, cause = self.control, None
        rank = control.global_ranks[control.rank]
        mine = _Message(value, [(rank, *each) for each in self._failures.items()], self.edited)
        self._failures, self.edited = {}, set()
        for number, participant in list(self.participants.items()):
            if (error := participant.take_codec_error()) is not None:
                mine.failures.append((rank, number, repr(cause := error)))
        plain: tuple = tuple(mine)  # which pickles faster
        vote = partial(control.all_reduce, plain, combine_messages)
        heard = _Message(*control.timeline.wait("vote", "all ranks", self.waited, vote))
        for number, of_rounded in heard.edited:
            if (owner := self.owners.get(number)) is not None:
                owner.note_edit(number, of_rounded)
        if heard.failures:
            self._abandon(heard, cause)
        return heard.value

    def _tally(self, message: Any) -> Tally:
        return take_tally(message, self.all_reduce)

    def _abandon(self, heard: _Message, cause: Exception | None) -> NoReturn:
        self.schedule.abandon()
        for participant in list(self.participants.values()):
            participant.finish_transfers()
        if (current := self._current) is not None:
            current.abandoned, current.required, current.opened = True, False, False
        for rank, number, failure in reversed(heard.failures):  # the lowest rank's is raised
            owner = self.participants.get(number)
            if isinstance(failure, Failure):
                error: Exception = OffloadError(
                    f"Offload has failed on rank {rank}. {failure.message}"
                )
                if owner is not None:
                    owner.fail(failure._replace(message=str(error)))
            else:
                error = RuntimeError(
                    f"A codec has raised {failure} on rank {rank}, whose log has the traceback. "
                    "The step's gradients are dropped on all ranks; the weights and the "
                    "optimizer's state are unharmed."
                )
                self._spoilt += [owner] if owner is not None else []
        if current is None:
            self._drop_spoilt_steps()
        raise error from cause

    def _drop_spoilt_steps(self) -> None:
        while self._spoilt:
            self._spoilt.pop().drop_step()

    # The schedule's executor

    def launcher(self, entry: Collective) -> Launch:
        if not self.knows(entry):
            raise RuntimeError(
                f"Another rank uses a sharded model that rank {self.control.rank} does not have. "
                "Create engines on all ranks, and keep them until all ranks are done with them."
            )
        return self.owners[entry.unit].launcher(entry)

    def reserve(self, entry: Collective, reserved: bool) -> None:
        self.owners[entry.unit].gatherer.reserve(entry, reserved)

    def knows(self, entry: Collective) -> bool:
        return entry.unit in self.owners

    def may_prefetch(self, current: Collective, ahead: Sequence[Collective]) -> bool:
        owner = self.owners[current.unit]
        same_engine = all(self.owners[entry.unit] is owner for entry in ahead)
        return same_engine and owner.gatherer.may_prefetch(current, ahead)

    def _new_pass(self, kind: PassKind, key: tuple[int, ...] | None) -> _Pass:
        participants = list(self.participants.values())
        if kind is PassKind.BACKWARD:
            assert key is not None
            ops = (participant.reduction() for participant in self._recent_participants(key))
            key = (*key, self._history.digest, *(int(op or 0) for op in ops))
        self.epoch += kind is not PassKind.ON_DEMAND
        for participant in participants:
            participant.pre_pass(kind)
        return _Pass(kind, key, participants, self.control.timeline.span("phase", _PHASES[kind]))

    def _recent_participants(self, callers: Iterable[int]) -> list[Participant]:
        numbers = sorted(self._history.participants.union(callers))
        return [participant for number in numbers if (participant := self.participants.get(number))]

    def _close(self, current: _Pass) -> None:
        if current.required:
            self.open(f"ending a {current.kind.name.lower()} pass")
            self.schedule.close()
            current.opened = False
            for participant in current.participants:
                participant.finish_transfers()

    def _describe(self) -> str:
        waiting = self._waiting
        if isinstance(waiting, str):
            return waiting
        return self.owners[waiting.unit].describe(waiting) if self.knows(waiting) else "in a pass"


_world: object = None
_passes: dict[tuple[int, ...], PassManager] = {}


def passes_for(group: dist.ProcessGroup, timeout: float) -> PassManager:
    """Return the one `PassManager` of a group's ranks. The first call connects them."""
    global _world
    if _world is not dist.group.WORLD:
        _world = dist.group.WORLD
        _passes.clear()
    ranks = tuple(dist.get_process_group_ranks(group))
    if ranks not in _passes:
        _passes[ranks] = PassManager(ControlGroup(group, timeout))
    return _passes[ranks]
