"""Deciding, in a vote, which of the model's own collectives can go ahead. Pure logic.

Note [Model collectives]
    A split layer has collectives of its own, such as the all-to-all that takes tokens to their
    experts. They differ from a gather in one way: a rank cannot serve one in passing, since it has
    to compute in between. So all ranks of a group must *enter* it together.

    Such a collective is an entry of the learnt order like any other. What all ranks launch for it
    is a roll call: a few bytes within each group, which say whether the rank has entered. Only if
    the whole group has, does it send its tensors. So a rank never waits in the model's collective
    for a peer that waits in a vote, and a group may skip a layer that another group runs.

    A rank that misses a peer in the roll call does not know yet why. So it asks in votes, and after
    each, all ranks take the first of these that applies:

    launch    Whatever can go ahead does: a gather, a reduction, or a model collective that a whole
              group asks for. The peer may only have left the learnt order, and enter later.
    help      A forward without gradients needs nothing of a peer but its weights. So the peer runs
              the layer on an empty input, from inside its vote. That lets ranks generate different
              numbers of tokens.
    proceed   A peer that waits to open or to close a pass of its own goes on, as after a call of a
              vision tower that only it has needed. It may yet come to the layer.
    diverge   Nothing can move any more, so all ranks raise.
"""

import enum
from collections.abc import Callable, Sequence
from typing import NamedTuple

from zeroimpl.schedule.order import Collective, Op

GroupsOf = Callable[[Collective], Sequence[Sequence[int]]]
"""Returns the groups that each enter a model collective together. They cover all ranks."""


class NotAsking(enum.Enum):
    """What a rank does in a vote if it asks for nothing."""

    BETWEEN_PASSES = enum.auto()
    """It waits to open a pass, or to close one whose order no other rank follows."""
    ENDING = enum.auto()
    """It waits to close the pass that all ranks have opened together."""
    AT_BARRIER = enum.auto()


Doing = Collective | NotAsking


class Divergence(NamedTuple):
    """Rank `inside` has entered a model collective, and `absent`, of its group, never will."""

    entry: Collective
    inside: int
    absent: int
    instead: Doing


class Verdict(NamedTuple):
    """The outcome of a vote. Exactly one of the fields is set."""

    launch: Sequence[Collective] = ()
    helpers: Sequence[tuple[int, Collective]] = ()
    """The ranks that are to run a layer on an empty input, each with the entry asked for."""
    proceed: Sequence[int] = ()
    """The ranks that are to stop waiting between passes."""
    divergence: Divergence | None = None


def decide(doing: Sequence[Doing], groups_of: GroupsOf) -> Verdict:
    """Given what each rank does in a vote, return what happens next. All ranks find the same."""
    launch: list[Collective] = []
    blocked: list[list[Divergence]] = []  # for each group that lacks ranks, one for each of those
    for entry in sorted({each for each in doing if isinstance(each, Collective)}):
        is_complete = not entry.op.is_models
        for group in groups_of(entry) if entry.op.is_models else ():
            if inside := [rank for rank in group if doing[rank] == entry]:
                if entry.op in (Op.MODEL_CONFLICT, Op.MODEL_UNEVENLY_FROZEN):
                    return Verdict(divergence=Divergence(entry, inside[0], inside[-1], entry))
                absent = [rank for rank in group if doing[rank] != entry]
                blocked.append([Divergence(entry, inside[0], r, doing[r]) for r in absent])
                is_complete |= not absent
        if is_complete:
            launch.append(entry)
    if launch:
        return Verdict(launch=launch)
    if helped := [each for group in blocked if all(map(_can_help, group)) for each in group]:
        entry = helped[0].entry  # one at a time, so that no rank both helps and is helped
        return Verdict(helpers=[(each.absent, entry) for each in helped if each.entry == entry])
    missing = [each for group in blocked for each in group]
    if proceed := [each.absent for each in missing if each.instead is NotAsking.BETWEEN_PASSES]:
        return Verdict(proceed=proceed)
    return Verdict(divergence=missing[0])


def _can_help(found: Divergence) -> bool:
    """A rank that asks for any other model collective may be half way through a layer."""
    is_free = isinstance(found.instead, NotAsking) or found.instead.op is Op.MODEL_INFERENCE
    return is_free and found.entry.op is Op.MODEL_INFERENCE


def explain(
    found: Divergence,
    ranks: Sequence[int],
    name_of: Callable[[Collective], str],
    shares_batch: bool = False,
) -> str:
    """Return the error message. `ranks` are the numbers by which the user knows the ranks.

    With `shares_batch`, the group is a sequence group. Otherwise it shares a layer.
    """
    inside, absent, what = ranks[found.inside], ranks[found.absent], name_of(found.entry)
    if found.entry.op is Op.MODEL_CONFLICT:
        return (
            f"The ranks of rank {inside}'s group are all {what}, but not in the same backward. "
            "They must run the backwards of their forwards in the same order, and either all with "
            "engine.backward(loss) or all with loss.backward(). Ranks that have the loss of one "
            f"batch must pass it with the same weight. {_DROPPED}"
        )
    if found.entry.op is Op.MODEL_UNEVENLY_FROZEN:
        return (
            f"The ranks of rank {inside}'s group are {what}, but have not frozen the same "
            "parameters of it. Each computes its part of that layer for the others' losses too, so "
            f"set requires_grad alike on all ranks. {_DROPPED}"
        )
    if isinstance(found.instead, Collective):
        other = f"is {name_of(found.instead)}"
    elif found.instead is NotAsking.ENDING:
        other = "has ended its pass without it, or has raised an exception"
    else:
        other = "waits for all ranks, as in a step or at the end of engine.join()"
    if shares_batch:
        return (
            f"Rank {inside} is {what}, but rank {absent}, which holds other tokens of that batch, "
            f"{other}. All ranks of a sequence group must run each forward and backward, and each "
            "use of the logits or hidden states. Compute a result such as the accuracy on all of "
            f"them, even if only one prints it. {_DROPPED}"
        )
    return (
        f"Rank {inside} is {what}, but rank {absent}, which holds another part of that layer, "
        f"{other}. Ranks that share a split layer must run its forward and its backward together. "
        "Run it on all of them, if need be on an empty batch or with a weight of 0, and give them "
        f"the same number of batches. To evaluate on one rank, use torch.no_grad(). {_DROPPED}"
    )


_DROPPED = "The step's gradients are dropped on all ranks."
