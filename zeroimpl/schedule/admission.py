"""Carrying out what a vote has decided about model collectives: see Note [Model collectives]."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from zeroimpl.schedule.model_collectives import Doing, decide, explain
from zeroimpl.schedule.order import Collective
from zeroimpl.schedule.schedule import OutOfStepError

if TYPE_CHECKING:
    from zeroimpl.schedule.passes import PassManager


def admit(passes: "PassManager", doing: Sequence[Doing]) -> tuple[Sequence[Collective], bool]:
    """Raise, or help a peer, if the verdict says so. `Executor.admit` says what it returns."""
    control = passes.control
    verdict = decide(doing, lambda entry: passes.owner_of(entry).groups)
    if verdict.divergence is not None:
        shares_batch = passes.owner_of(verdict.divergence.entry).shares_batch
        message = explain(verdict.divergence, control.global_ranks, passes.name_of, shares_batch)
        passes.give_up_step()  # some backwards are half done
        raise OutOfStepError(message)
    if (entry := dict(verdict.helpers).get(control.rank)) is not None:
        with passes.helping():
            passes.owner_of(entry).help()
    return verdict.launch, control.rank in verdict.proceed
