"""Checking, at the step, that all ranks have made the same edits of the weights.

Each rank writes only its own slice of an edit to its shard. If the edits differ, or one rank makes
none, the shards hold a mix that no rank has computed. So a unit keeps a checksum of each whole
parameter that it has written back (`Unit.edit_checksums`), and the step compares them.
"""

from collections import Counter
from collections.abc import Sequence

from zeroimpl.sharding.parameters.raw import checksum
from zeroimpl.sharding.runtime import Runtime

Checksums = dict[tuple[int, int], int]
"""By the unit's number and the parameter's position."""


def has_edits(runtime: Runtime) -> bool:
    """Write back what has been edited in persistent units, and say whether any unit has edits."""
    for unit in runtime.reducer.gradients:
        unit.write_back_edits()
    return any(unit.edit_checksums for unit in runtime.units.values())


def check_edits(runtime: Runtime) -> None:
    """Raise if the shards are not what some rank has written. Call it on all ranks."""
    passes, units, mine = runtime.passes, runtime.units, Checksums()
    for unit in units.values():
        mine.update({(unit.number, i): int(total) for i, total in unit.edit_checksums.items()})
        unit.edit_checksums.clear()
    everyone = passes.exchange(mine)
    disputed = {key for theirs in everyone for key, _ in theirs.items() ^ everyone[0].items()}
    if not disputed:
        return
    # A rank that has only read `p.data` has a checksum too, so the shards must decide.
    pieces = Checksums()
    for number, index in disputed:
        unit = units[number]
        pieces[number, index] = int(checksum(unit.shard.read(unit.pieces[index].in_shard)))
    stored, replicas = passes.all_reduce(pieces, _added), runtime.resources.comm.replicate.size
    for number, index in sorted(disputed):
        plan = units[number].plan
        for rank, theirs in zip(passes.control.global_ranks, everyone, strict=True):
            if (number, index) in theirs and replicas * theirs[number, index] != stored[
                number, index
            ]:
                raise RuntimeError(
                    f"Rank {rank} has edited {plan.parameters[index].name} in a way that another "
                    "rank has not, so the ranks no longer hold one weight. Make the same edit on "
                    "every rank. For a random edit, or one rank's, use `with zeroimpl.zero."
                    "GatheredParameters(params, modifier_rank=0):`. Statistics that follow each "
                    "rank's data belong in a buffer."
                )


def _added(parts: Sequence[Checksums]) -> Checksums:
    total = Counter[tuple[int, int]]()
    for part in parts:
        total.update(part)
    return dict(total)
