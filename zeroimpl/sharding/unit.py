"""A unit: parameters that share one flat buffer, which is gathered and released.

    state      `full`         what the parameters point at
    RELEASED   None           placeholders: see Note [Placeholder]
    ARRIVING   being filled   placeholders
    GATHERED   complete       views of `full`, from the first time that Python needs them
    OUTDATED   old weights    placeholders, until the next gather fills the same buffer

A persistent unit keeps `full`, and its shard is a view of it.
"""

import enum
import os
import weakref
from collections.abc import Iterable, Sequence
from functools import partial
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from zeroimpl.distributed.collectives import Transfer
from zeroimpl.distributed.topology import Route
from zeroimpl.sharding.binding import BoundUnit, unit_at
from zeroimpl.sharding.parameters import classes as managed
from zeroimpl.sharding.parameters.aliasing import Claim
from zeroimpl.sharding.parameters.info import ParamInfo
from zeroimpl.sharding.parameters.merging import Merges
from zeroimpl.sharding.parameters.placeholder import Source, placeholder
from zeroimpl.sharding.parameters.raw import checksum, memory_of, point_at, version_alias
from zeroimpl.sharding.plan import UnitPlan
from zeroimpl.sharding.shards import Resources
from zeroimpl.storage.shard import ShardStore
from zeroimpl.storage.window import WHOLE
from zeroimpl.torch_private import storage_address, version, without_overrides

if TYPE_CHECKING:
    from zeroimpl.sharding.runtime import Runtime


class UnitState(enum.Enum):
    RELEASED = enum.auto()
    ARRIVING = enum.auto()
    GATHERED = enum.auto()
    OUTDATED = enum.auto()


class Unit(BoundUnit):
    """The runtime owns it, and the coordinator decides when it is gathered and released."""

    def __init__(
        self,
        number: int,
        plan: UnitPlan,
        params: Sequence[nn.Parameter],
        owner: "Runtime",
        resources: Resources,
    ) -> None:
        """Lay out a unit of zeros. The parameters are unchanged until `take_over`."""
        super().__init__(number, plan, params, resources)
        self.owner, self.residents = owner, len(params)
        self.is_rounded = False
        """`full` holds quantized weights, which are good for computing with and nothing else."""
        self._as_gathered: Tensor | None = None

        self.state = UnitState.GATHERED if plan.persistent else UnitState.RELEASED
        self.maybe_edited = False
        """Set when someone gets at the weights in a way that moves no version counter."""
        self.edit_checksums: dict[int, Tensor] = {}
        """By position, of the whole parameters as this rank has written them since the step."""
        self.merges: Merges | None = None
        """Set inside `GatheredParameters`."""
        self.leaving: set[int] = set()
        """The positions of the parameters that the script has moved to the host so far."""
        self._transfer = Transfer()
        self._at_exit: weakref.finalize | None = None
        self._is_readable = False
        self.version_aliases: list[Tensor] = []
        """Plain tensors that share the parameters' version counters, which are quick to read."""
        self._versions = 0
        self._guards: dict[int, weakref.ref[nn.Parameter]] = {}
        """`torch.utils.swap_tensors` refuses a tensor with a weak reference, as it must here."""
        managed.intercept_placeholders()
        self.sources: dict[int, Source] = {}
        """By position, how placeholders and autograd's notes find a parameter's values."""
        self.placeholders = [self._new_placeholder(index) for index in range(len(params))]
        self._classes = [managed.classes_for(param) for param in params]

    # Coming and going

    @torch.no_grad()
    def copy_in(self) -> None:
        """Take rank 0's values of the parameters."""
        pool, comm = self.resources.pool, self.resources.comm
        full = self.full
        if full is None:
            full = pool.take(self.layout.numel, self.plan.dtype).zero_()
        for index, param in enumerate(self.params):
            self.view(full, index).copy_(param)
        comm.broadcast(full, source=0)
        if self._master is not None:
            self._master.write(comm.shard.own_slice(full))
        if self.full is None:
            self.shard.write(comm.shard.own_slice(full))
            pool.give(full)

    def take_over(self) -> None:
        """Make this unit the home of its parameters, which frees their own memory."""
        for index, param in enumerate(self.params):
            managed.move_in(param, ParamInfo(self, index), self.placeholders[index])
        self._guards = {index: weakref.ref(param) for index, param in enumerate(self.params)}
        self.version_aliases = [version_alias(param) for param in self.params]
        if self.plan.persistent:
            self.to_gathered()
        self.note_versions()

    def vacate(self, index: int, value: Tensor) -> None:
        """Let a parameter leave for the memory of `value`. A stand-in keeps its place.

        The others follow before the script runs again, so only the first can bring edits.
        """
        if self.residents == len(self.params):
            self.write_back_edits()
        self.leave_to_aliases(index, value)
        self.external.pop(index, None)
        del self._guards[index]
        place = self.placeholders[index]
        if self._bound and self.full is not None:
            place = self._own_views[index] if self._own_views else self.view(self.full, index)
        self.params[index] = nn.Parameter(self.resources.device.empty(0, place.dtype), False)
        point_at([self.params[index]], [place])
        self._classes[index] = managed.Classes(nn.Parameter, nn.Parameter)
        self._versions -= version(self.version_aliases[index])
        self.version_aliases[index] = version_alias(self.params[index])
        self.residents -= 1

    # Gather and release

    def gather(self, exact: bool, into: Tensor | None = None) -> Transfer:
        """Launch the all-gather of the weights. Until `wait`, the parameters stay sharded.

        Args:
            exact: read the primary shards, and do not quantize them, whatever ZeRO++ is set to.
            into: a scratch buffer, for a gather that only peers need. The unit stays as it is.
        """
        comm, name = self.resources.comm, self.plan.name
        full = self._buffer_to_fill() if into is None else into
        secondary, quantized = None if exact else self.secondary, self._quantized and not exact
        self.resources.stats.gathers[name] += 1
        if secondary is not None and secondary.valid:
            with secondary.copying_to(full):
                transfer = comm.all_gather(full, Route.SECONDARY, name)
        else:
            with self.shard.copying_to(comm.shard.own_slice(full)):
                transfer = comm.all_gather(
                    full, Route.QUANTIZED if quantized else Route.EXACT, name
                )
            transfer = transfer if secondary is None else secondary.fill_after(transfer, full)
        if into is None:
            self._transfer, self.state, self.is_rounded = transfer, UnitState.ARRIVING, quantized
        return transfer

    def wait(self) -> None:
        """Complete `full`, if the unit is to have one."""
        if self.state is UnitState.ARRIVING:
            self._transfer.wait()
            self.state = UnitState.GATHERED
            if self._at_exit is not None:
                self._at_exit.detach()
        elif self.full is None and self.plan.persistent:
            self.full = self._whole.at_home()

    def to_gathered(self) -> None:
        """Make the parameters ordinary tensors."""
        if not self._is_readable:
            self.wait()
            if not self._bound:
                self._bind()
                if self.is_rounded and self.full is not None:
                    self._as_gathered = self.resources.comm.shard.own_slice(self.full).clone()
            for param, classes in zip(self.params, self._classes, strict=True):
                param.__class__ = classes.gathered
            self._is_readable = True

    def to_sharded(self) -> None:
        """Make every use of the parameters a touch. The buffer stays."""
        if self._is_readable:
            for param, classes in zip(self.params, self._classes, strict=True):
                param.__class__ = classes.sharded
            self._is_readable = False

    def release(self) -> None:
        """Give up the buffer."""
        self.wait()
        self.write_back_edits()
        self._unbind()
        assert self.full is not None
        del unit_at[storage_address(self.full)]
        self.resources.pool.give(self.full)
        self.resources.add_live(-self.numel)
        self.full, self.state, self.maybe_edited = None, UnitState.RELEASED, False
        self.is_rounded, self._as_gathered = False, None

    def outdate(self) -> None:
        """Have the next use gather into the same buffer. Edits must have been written back."""
        self._unbind()
        self.state, self.is_rounded, self._as_gathered = UnitState.OUTDATED, False, None

    @property
    def is_in_memory(self) -> bool:
        """Whether `full` has the weights, or a gather is bringing them."""
        return self.state is UnitState.GATHERED or self.state is UnitState.ARRIVING

    def finish_update(self, changed: Iterable[int], wait: bool) -> None:
        """Make a shard that all ranks have just updated the one that the next forward sees."""
        self._count_edit(changed)
        self.edit_checksums.clear()
        if self.secondary is not None:
            self.secondary.valid = False
        if not self.plan.persistent:
            if self.full is not None:
                self.outdate()
        elif self.resources.comm.shard.size > 1:
            wait = wait or self.is_aliased()  # otherwise the first use waits
            self.gather(exact=True)
            # Peers need this rank's part even if the script now drops the model, or ends.
            self._at_exit = weakref.finalize(self, _finish, self._transfer, os.getpid())
            if wait:
                self.to_gathered()
        else:
            self._copy_out(self.external)

    def broadcast(self, source: int) -> None:
        """Give all ranks the gathered weights of one, as an edit."""
        self._follow_assignments()
        assert self.full is not None
        self.resources.comm.broadcast(self.full, source)
        self._copy_out(self.external)
        self.maybe_edited = True
        self.write_back_edits()

    def move_weights(self, store: ShardStore, non_blocking: bool) -> None:
        """Take the weights off the device, or back. Persistent ones return at their next use."""
        if self.shard.home.on_host or self.weights_store.on_host == store.on_host:
            return
        if self.plan.persistent and store.on_host:
            self.wait()
            self.write_back_edits()
            if self.is_aliased():
                return  # the view would keep the memory, and lose track of the weights
            self._unbind()
            self.full, self._own_views = None, []
        stored = self._whole if self.plan.persistent else self.shard
        stored.move(store, non_blocking=non_blocking)
        if self.secondary is not None:
            self.secondary.shard.move(store, non_blocking=non_blocking)

    # Edits

    def note_edit_on_any_rank(self, of_rounded: bool) -> None:
        """Some rank has edited the unit, and all learn of it in the same vote.

        A module that rewrote rounded weights in each pass would undo every small update.
        """
        self._quantized &= not of_rounded
        if self.secondary is not None:
            self.secondary.valid = False  # see Note [Secondary]

    def keeps_buffer(self) -> bool:
        """Tell whether releasing the unit would cut an alias off from its parameter."""
        self.wait()
        self.maybe_edited |= (moved := self.note_versions())  # `set_` may point one elsewhere
        if moved or not all(map(Claim.is_needed, self.external.values())):
            self.write_back_edits()
        return self.is_aliased()

    def note_versions(self) -> bool:
        """Tell whether a version counter has moved since the last call."""
        before, self._versions = self._versions, sum(map(version, self.version_aliases))
        return before != self._versions

    def write_back_edits(self) -> None:
        """Carry this rank's slice of in-place edits and assignments over to the shard."""
        if not self._bound or not (self.note_versions() or self.maybe_edited):
            return
        self._follow_assignments()
        assert self.full is not None
        mine = self.resources.comm.shard.own_slice(self.full)
        self.master_is_behind |= self.plan.persistent or self._update_shard(mine)
        self._update_secondary(self.full)
        for index, start in enumerate(self.layout.offsets):
            self._note_edit(index, self.full[start : start + self.plan.parameters[index].numel])
        self.maybe_edited = self.is_aliased() and (self.maybe_edited or bool(self.external))

    def sync_master(self, search: slice | None = WHOLE) -> None:
        """Carry edits over to the master as well, which is about to be used.

        Persistent weights are always within reach, even of a collective that moves no version
        counter. So the span `search` is compared with the master whatever has been noticed.
        """
        if self.plan.persistent and self._bound and search in (None, WHOLE):
            self.maybe_edited |= bool(self._strays())  # sending one to a process moves its memory
        self.write_back_edits()
        if self.master_is_behind:
            self._update_master(WHOLE)
        elif search is not None and self.plan.persistent:
            self._update_master(search)

    def rebind(self, index: int, value: Tensor) -> None:
        """Do `param.data = value`, for an exposed parameter and a value of its shape and dtype."""
        memory, self.maybe_edited = memory_of(self.params[index]), True
        with without_overrides():
            if (value.data_ptr(), value.stride()) != (memory.data_ptr(), memory.stride()):
                self.leave_to_aliases(index, memory)
                self._point_elsewhere(index, value)

    def move_to(self, index: int, memory: Tensor) -> None:
        """Give an exposed parameter other memory, with its values. What stands for it follows."""
        self.maybe_edited = True
        self._point_elsewhere(index, memory.copy_(memory_of(self.params[index])))

    def leave_to_aliases(self, index: int, memory: Tensor) -> None:
        """Let all that has stood for a parameter so far, such as `p.detach()`, mean `memory`."""
        self.sources[index].redirect(memory)
        self.placeholders[index] = self._new_placeholder(index)

    @torch.no_grad()
    def write(self, index: int, value: Tensor) -> None:
        """Set a parameter, without communication, to a value that every rank has."""
        piece = self.pieces[index]
        self.wait()
        self.sync_master(piece.in_shard)
        flat = self.flatten(index, value)
        self.write_piece(index, flat[piece.in_parameter])
        self._note_edit(index, flat)
        self._update_secondary(flat, self.layout.offsets[index])
        if self.full is not None:
            self.view(self.full, index).copy_(value)
            self._copy_out({index} & self.external.keys())
        self._count_edit([index])

    def restore_precision(self, index: int, saved: Tensor) -> None:
        """Take a saved piece of the master, wherever it still rounds to the weight."""
        where = self.pieces[index].in_shard
        self.sync_master(where)
        with self.master.editing(where) as master:
            saved, weights = saved.to(master.device), self.shard.read(where).to(master.device)
            master.copy_(torch.where(saved.to(self.plan.dtype) == weights, saved, master))

    def _update_shard(self, mine: Tensor) -> bool:
        """Say whether it may have changed. A disk is spared the write if it has not."""
        if self._as_gathered is not None:  # what was only rounded must not reach the shard
            before, self._as_gathered = self._as_gathered, mine.clone()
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

    def _note_edit(self, index: int, flat: Tensor) -> None:
        """Each rank keeps all of its edit of a frozen persistent weight, as it does a buffer's."""
        if self.is_rounded:
            self.edit_checksums.pop(index, None)
        elif self.plan.trainable or not self.plan.persistent:
            self.edit_checksums[index] = checksum(flat.to(self.plan.dtype))

    def _count_edit(self, changed: Iterable[int]) -> None:
        """Move version counters, so that autograd notices a change between forward and backward."""
        torch.autograd.graph.increment_version([self.version_aliases[index] for index in changed])
        self.note_versions()

    def _new_placeholder(self, index: int) -> Tensor:
        shape, strides, _ = self.geometry[index]
        self.sources[index] = Source(partial(managed.fetch_weight, weakref.ref(self), index))
        device = self.resources.device.where
        return placeholder(shape, strides, self.plan.dtype, device, self.sources[index])

    def _buffer_to_fill(self) -> Tensor:
        if self.full is None:
            self.full = self.resources.pool.take(self.layout.numel, self.plan.dtype)
            self.resources.add_live(self.numel)
            unit_at[storage_address(self.full)] = weakref.ref(self)
        self._unbind()
        return self.full

    def _unbind(self) -> None:
        self.to_sharded()
        if self._bound:
            self._point_at(self.placeholders)
            self._bound = False


def _finish(transfer: Transfer, rank_pid: int) -> None:
    if os.getpid() == rank_pid:  # a forked child inherits finalizers
        transfer.wait()
