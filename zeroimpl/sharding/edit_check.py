"""Checking that all ranks have edited the weights in the same way.

When a script edits a gathered weight, each rank writes only its own slice of the result back to its
shard. If the edits differ, or one rank makes none, the shards hold a mix that no rank has computed.
So a unit keeps a checksum of each whole parameter that it has written back (`Unit.edit_checksums`).
They are compared before the shards are put to use: in the step, a save, an export at stage 3, and
when an engine takes parameters over from `zero.Init`. A split unit's are also compared before it
serves a lone rank, which may have loaded or merged weights as if it had the whole model.

NumPy, DLPack, a collective or a kernel can edit a persistent unit without any sign. But every rank
has all of such a unit, so the step and a save also compare one digest of these `Copies`. Only if
that differs are the checksums of their parameters compared, to name the culprit.

Only the ranks of a shard group are compared, since one gather gives them the same bits. Replicas
update on their own, as under DDP, and may round apart on different hardware. No tolerance tells
that from an edit, so where `differing_replicas` finds any, a save stores the first replica alone.
"""

from collections import Counter
from collections.abc import Iterable, Sequence

import torch

from zeroimpl.schedule.order import Collective, Op
from zeroimpl.schedule.passes import PassManager
from zeroimpl.sharding.edit_watch import digests, joint_digest
from zeroimpl.sharding.parameters.raw import checksum
from zeroimpl.sharding.runtime import Runtime
from zeroimpl.sharding.split.edits import differing_local_edits
from zeroimpl.sharding.split.unit import SplitUnit
from zeroimpl.sharding.unit import Unit

Checksums = dict[tuple[int, int], int]
"""Checksums by the unit's number and the parameter's position."""


class Copies:
    """This rank's copies of the persistent ones among some units. Making it starts reading them."""

    def __init__(self, runtime: Runtime, units: Iterable[Unit]) -> None:
        self._group = runtime.resources.comm.shard
        units = units if self._group.size > 1 else ()
        self._units = [unit for unit in units if unit.plan.persistent and unit.full is not None]
        for unit in self._units:
            unit.wait()
        buffers = [unit.full for unit in self._units if unit.full is not None]
        self.digest = joint_digest(buffers, runtime.resources.device.is_host)
        """It has the form of a `Norm`, so that the step reads both from a GPU at once."""

    def mismatch(self, digest: float) -> int:
        """Given the value of `digest`, return a number that sums to 0 if the ranks agree."""
        return _cancelling(int(digest), self._group.rank, self._group.size)

    def as_edited(self) -> list[Unit]:
        """Have `check_edits` compare all their parameters, and return the units."""
        for unit in self._units:
            unit.edit_checksums = dict.fromkeys(range(len(unit.params)))
        return self._units


def differing_replicas(runtime: Runtime) -> list[Unit]:
    """Return the persistent units whose replicas differ in any bit. Call it on all ranks.

    An edit of any other unit is seen when it is written back, and so by `check_edits`.
    """
    units = [unit for unit in runtime.units.values() if unit.local.plan.persistent]
    if not (units := [unit for unit in units if unit.resources.comm.replicate.size > 1]):
        return []
    own = []
    for unit in units:
        with unit.shard.viewing(on_host=False) as shard:
            own += digests([shard], runtime.resources.device.is_host)
    mine = Checksums()
    for unit, digest in zip(units, own, strict=True):
        replicas = unit.resources.comm.replicate
        mine[unit.number, 0] = _cancelling(int(digest), replicas.rank, replicas.size)
    totals = runtime.passes.all_reduce(mine, _added)
    return [unit for unit in units if totals[unit.number, 0]]


def edited_units(runtime: Runtime) -> list[Unit]:
    """Write back the edits of the trained units, and return the units that the step must check.

    Each rank computes with its own copy of a frozen persistent unit, as it does with a buffer. So
    those may differ until `check_all_edits`.
    """
    for unit in runtime.reducer.gradients:
        unit.write_back_edits()
        if unit.plan.placement is not None:
            unit.local.write_back_edits()
    missed, units = _with_missed_edits(runtime.units.values()), runtime.units.values()
    split = [unit for unit in units if unit.plan.placement and unit.local.edit_checksums]
    edited = (unit for unit in units if unit.edit_checksums or unit in missed or unit in split)
    return [unit for unit in edited if unit.plan.trainable or not unit.plan.persistent]


def check_all_edits(runtime: Runtime, purpose: str, units: Iterable[Unit] | None = None) -> None:
    """Wait for all ranks, and check the edits of these units, or by default of all."""
    runtime.passes.barrier(purpose)
    units = list(runtime.units.values() if units is None else units)
    for unit in units:
        unit.write_back_edits()
    check_edits(runtime, units)


def check_before_serving(passes: PassManager, asked: Sequence[Collective]) -> None:
    """Check the edited split units that ranks ask for. All ranks call it from the same vote."""
    for entry in asked:
        if entry.op not in (Op.GATHER, Op.GATHER_EXACT, Op.MODEL_INFERENCE):
            continue
        owner, gathers = passes.owner_of(entry), entry.op is not Op.MODEL_INFERENCE
        runtime = owner if gathers else owner.runtime
        used = [runtime.units.get(entry.unit)] if gathers else runtime.units.values()
        if units := [u for u in used if isinstance(u, SplitUnit) and u.has_unchecked_edit]:
            for unit in units:
                unit.write_back_edits()
            try:
                check_edits(runtime, units)
            except RuntimeError:
                if passes.control.failure is None:
                    passes.give_up_step()
                raise
            for unit in units:
                unit.has_unchecked_edit = False


def check_edits(runtime: Runtime, units: Iterable[Unit]) -> None:
    """Raise if some rank's edit is not what the shards now hold. Call it on all ranks."""
    passes, mine, mixed, units = runtime.passes, Checksums(), [], list(units)
    missed = [unit.plan.name for unit in _with_missed_edits(units)]
    for unit in units:
        unit.watch.missed = unit.local.watch.missed = None
        totals, lost = unit.take_edit_checksums()
        mine |= {(unit.number, index): total for index, total in totals.items()}
        mixed += [(unit.number, index) for index in lost]
    everyone, mixed_by_rank, names = zip(*passes.exchange((mine, mixed, missed)), strict=True)
    if name := next((name for theirs in names for name in theirs), None):
        raise RuntimeError(
            f"A gathered weight of {name} was written to in a way that torch does not record, as "
            "by a collective, DLPack or a native kernel, and that edit has been lost. Pass such "
            "code `p.data`, taken in the same call, and not `p` or `p.detach()`."
        )
    ranks = passes.control.global_ranks
    culprits = [
        (key, rank) for rank, keys in zip(ranks, mixed_by_rank, strict=True) for key in keys
    ]
    if disputed := {key for theirs in everyone for key, _ in theirs.items() ^ everyone[0].items()}:
        # A rank that has merely read `p.data` also has a checksum, which its peers lack. That is
        # harmless if it matches the shards. Checksums of pieces add up to that of the parameter.
        pieces = {key: _piece_checksum(runtime.units[key[0]], key[1]) for key in disputed}
        stored = passes.all_reduce(pieces, _added)
        replicas = {key: runtime.units[key[0]].resources.comm.replicate.size for key in disputed}
        for rank, theirs in zip(ranks, everyone, strict=True):
            wrong = (
                k for k in disputed & theirs.keys() if (replicas[k] * theirs[k] - stored[k]) % 2**64
            )
            culprits += [(key, rank) for key in wrong]
    if runtime.has_split_layers():
        culprits += differing_local_edits(passes, units)
    if culprits:
        (number, index), rank = min(culprits)
        raise RuntimeError(
            f"Rank {rank} has edited {runtime.units[number].plan.parameters[index].name} in a way "
            "that another rank has not, so the ranks no longer hold one weight. Make the same edit "
            "on every rank. For a random edit, or one rank's, use `with zeroimpl.zero."
            "GatheredParameters(params, modifier_rank=0):`. Statistics that follow each rank's "
            "data belong in a buffer."
        )


def _with_missed_edits(units: Iterable[Unit]) -> list[Unit]:
    """Return the units whose `EditWatch` has found an edit too late. It reads a GPU only once."""
    watches = [(unit, unit.watch) for unit in units]
    watches += [(unit, unit.local.watch) for unit, _ in watches if unit.plan.placement]
    flags = [(unit, watch.missed) for unit, watch in watches if watch.missed is not None]
    values = torch.stack([flag for _, flag in flags]).tolist() if flags else []
    return [unit for (unit, _), is_set in zip(flags, values, strict=True) if is_set]


def _cancelling(digest: int, rank: int, size: int) -> int:
    """Return this rank's term of a sum over its group, which is 0 if all have the same digest."""
    return digest if rank else digest * (1 - size)


def _piece_checksum(unit: Unit, index: int) -> int:
    piece = unit.pieces[index]
    return int(checksum(unit.shard.read(piece.in_shard), piece.in_parameter.start))


def _added(parts: Sequence[Checksums]) -> Checksums:
    total = Counter[tuple[int, int]]()
    for part in parts:
        total.update(part)
    return dict(total)
