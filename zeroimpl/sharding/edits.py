"""Noticing the edits of a gathered unit, and writing them back to its shard.

Note [Edits]
    A script may edit a gathered weight in place. The unit detects that by the parameters' version
    counters, by `maybe_edited` where they would not move, and failing both by its `EditWatch`. Each
    rank then writes its own slice of the buffer back to its shard, without communication, so all
    ranks must make the same edit. To verify that, each records a checksum of the whole parameter,
    which `edit_check` compares.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from zeroimpl.sharding.binding import BoundUnit
from zeroimpl.sharding.edit_watch import EditWatch
from zeroimpl.sharding.parameters.merging import Merges
from zeroimpl.sharding.parameters.raw import checksum
from zeroimpl.sharding.plan import UnitPlan
from zeroimpl.sharding.shards import Resources
from zeroimpl.torch_private import version


class EditableUnit(BoundUnit):
    """The layer of a `Unit` that knows whether its buffer has been edited, and keeps the edits."""

    def __init__(
        self, number: int, plan: UnitPlan, params: Sequence[nn.Parameter], resources: Resources
    ) -> None:
        super().__init__(number, plan, params, resources)
        self.is_rounded = False
        """`full` has approximate weights, as from a quantized gather, which suit only computing."""
        self._before_edits: Tensor | None = None
        """While it is rounded, a copy of this rank's slice, by which to find the edited elements.
        """
        self.maybe_edited = False
        """Something has had access to the weights in a way that moves no version counter."""
        self.data_uses = 0
        """How often a parameter's `.data` has been taken or assigned."""
        self.watch = EditWatch(resources.device.is_host)
        self.edit_checksums: dict[int, Any] = {}
        """By position, the checksums of the parameters that were edited since the last check.

        A persistent unit's may be None, since the check takes them afresh.
        """
        self._unverified: set[int] = set()
        """The positions that were edited since the last gather."""
        self._lost_edits: dict[int, Tensor] = {}
        """By position, whether a later gather has brought something else than this rank's edit."""
        self.merges: Merges | None = None
        """Set inside `GatheredParameters`: see Note [Merge and unmerge]."""
        self.version_aliases: list[Tensor] = []
        """Plain tensors that share the parameters' version counters, which are quick to read."""
        self._versions = 0
        """The sum of those counters when they were last read."""

    def note_edit_on_any_rank(self, of_rounded: bool) -> None:
        """React to an edit that some rank has made. All ranks learn of it in the same vote.

        If the edit was of rounded weights, the unit's gathers are exact from then on. Otherwise a
        module that rewrites its weights in each pass would round away every small update.
        """
        self._quantized &= not of_rounded
        if self.secondary is not None:
            self.secondary.valid = False  # see Note [Secondary]

    def versions_changed(self) -> bool:
        """Return whether any parameter's version counter has moved since the last call."""
        before, self._versions = self._versions, sum(map(version, self.version_aliases))
        return before != self._versions

    def write_back_edits(self, search: bool = True) -> None:
        """Write this rank's slice of the buffer to the shard, if need be: see Note [Edits].

        Args:
            search: read the slice, to find edits that have left no other sign.
        """
        if not self._bound:
            return
        edited, wait = self.versions_changed() or self.maybe_edited, self.merges is not None
        if not (edited or (search and self.watch.finds_edit(self._own_slice(), wait))):
            return
        self._copy_in_external()
        self._watch_for_edits()
        assert self.full is not None
        mine = self._own_slice()
        self.master_is_behind |= self.plan.persistent or self._update_shard(mine)
        self._update_copies(self.full)
        positions = () if self.is_rounded else range(len(self.params))  # ranks round differently
        later = self.plan.persistent
        self.edit_checksums = {i: None if later else self._checksum_of(i) for i in positions}
        self._unverified.update(positions)
        self.maybe_edited = self.is_aliased() and (self.maybe_edited or bool(self.external))

    def take_edit_checksums(self) -> tuple[dict[int, int], list[int]]:
        """Return the checksums, and the positions whose edit a gather has contradicted. Reset both.

        A persistent unit's are taken afresh, since a collective may have edited it unnoticed.
        """
        totals, lost = self.edit_checksums, self._lost_edits
        self.edit_checksums, self._lost_edits = {}, {}
        if self.plan.persistent:
            totals = {index: self._checksum_of(index) for index in totals if self.full is not None}
        return {i: int(total) for i, total in totals.items()}, [i for i in lost if lost[i]]

    def _own_slice(self) -> Tensor:
        assert self.full is not None
        return self.resources.comm.shard.own_slice(self.full)

    def _watch_for_edits(self) -> None:
        """A persistent unit needs no watch, since its own slice is its shard."""
        if self._bound and not self.plan.persistent:
            self.watch.start(self._own_slice())

    def _update_shard(self, mine: Tensor) -> bool:
        """Write this rank's slice to the shard, and return whether that may have changed it.

        A shard on disk is compared first, which spares it the write if nothing has changed.
        """
        if self._before_edits is not None:  # only edited elements may replace the exact ones
            before, self._before_edits = self._before_edits, mine.clone()
            if (kept := mine == before).all():
                return False
            self.resources.edited.add((self.number, True))
            mine = torch.where(kept, self.shard.read(), mine)
        if not self.shard.store.in_memory:
            with self.shard.viewing(on_host=False) as stored:
                if torch.equal(stored.view(torch.uint8), mine.view(torch.uint8)):
                    return False
        self.shard.write(mine)
        return True

    def _verify_edits(self) -> None:
        """Compare a fresh gather with this rank's last edits, whose checksums may be replaced."""
        for index in self._unverified & self.edit_checksums.keys():
            differs = self._checksum_of(index) != self.edit_checksums[index]
            self._lost_edits[index] = differs | self._lost_edits.get(index, False)
        self._unverified = set()

    def _checksum_of(self, index: int) -> Tensor:
        assert self.full is not None
        start = self.layout.offsets[index]
        return checksum(self.full[start : start + self.plan.parameters[index].numel])

    def _bump_versions(self, changed: Iterable[int]) -> None:
        """Move version counters, so that autograd refuses a backward through the old weights."""
        torch.autograd.graph.increment_version([self.version_aliases[index] for index in changed])
        self.versions_changed()
