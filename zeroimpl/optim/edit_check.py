"""Checking, at the step, that all ranks have edited the weights in the same way.

When a script edits a gathered weight, each rank writes only its own slice of the result back to its
shard. If the edits differ, or one rank makes none, the shards hold a mix that no rank has computed.
So a unit keeps a checksum of each whole parameter that it has written back (`Unit.edit_checksums`),
and the step compares them across ranks.
"""

from collections import Counter
from collections.abc import Sequence

from zeroimpl.sharding.parameters.raw import checksum
from zeroimpl.sharding.runtime import Runtime

Checksums = dict[tuple[int, int], int]
"""Checksums by the unit's number and the parameter's position."""


def has_edits(runtime: Runtime) -> bool:
    """Write back edits of the trained units, and tell whether any unit has been edited."""
    for unit in runtime.reducer.gradients:
        unit.write_back_edits()
    return any(unit.edit_checksums for unit in runtime.units.values())


def check_edits(runtime: Runtime) -> None:
    """Raise if some rank's edit is not what the shards now hold. Call it on all ranks."""
    passes, units, mine = runtime.passes, runtime.units, Checksums()
    for unit in units.values():
        mine.update({(unit.number, i): int(total) for i, total in unit.edit_checksums.items()})
        unit.edit_checksums.clear()
    everyone = passes.exchange(mine)
    disputed = {key for theirs in everyone for key, _ in theirs.items() ^ everyone[0].items()}
    if not disputed:
        return
    # A rank that has merely read `p.data` also has a checksum, which its peers lack. That is
    # harmless if it matches the shards. Checksums of pieces add up to that of the whole parameter.
    pieces = Checksums()
    for number, index in disputed:
        unit = units[number]
        pieces[number, index] = int(checksum(unit.shard.read(unit.pieces[index].in_shard)))
    stored, replicas = passes.all_reduce(pieces, _added), runtime.resources.comm.replicate.size
    for key in sorted(disputed):
        name = units[key[0]].plan.parameters[key[1]].name
        for rank, theirs in zip(passes.control.global_ranks, everyone, strict=True):
            if key in theirs and replicas * theirs[key] != stored[key]:
                raise RuntimeError(
                    f"Rank {rank} has edited {name} in a way that another "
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
