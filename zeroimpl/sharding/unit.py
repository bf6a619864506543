"""A unit: parameters that share one flat buffer, which is all-gathered and released as a whole.

At stage 3 a unit goes round RELEASED -> ARRIVING -> GATHERED -> RELEASED for each use:

    state      `full`         what the parameters point at
    RELEASED   None           placeholders: see Note [Placeholder]
    ARRIVING   being filled   placeholders
    GATHERED   complete       views of `full`, once `to_gathered` has been called
    OUTDATED   old weights    placeholders, until the next gather fills the same buffer

Backward reads `full` directly, so it leaves the parameters on their placeholders. A unit is
OUTDATED if its shards have changed while something kept its buffer.

A *persistent* unit is never released. Below stage 3 all units are persistent. Its shard is a view
of `full`, and it is gathered only after a step, to bring in the other ranks' updates.
"""

import enum
import os
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from zeroimpl.distributed.collectives import Transfer
from zeroimpl.distributed.topology import Route
from zeroimpl.sharding.binding import MemoryClaim, unit_at
from zeroimpl.sharding.edits import EditableUnit
from zeroimpl.sharding.parameters import classes as managed
from zeroimpl.sharding.parameters import on_demand
from zeroimpl.sharding.parameters.info import ParamInfo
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
    """See the table at the top of this file."""

    RELEASED = enum.auto()
    ARRIVING = enum.auto()
    GATHERED = enum.auto()
    OUTDATED = enum.auto()


class Unit(EditableUnit):
    """Gathers and releases one unit's weights, and keeps the buffer and the shards consistent.

    `Runtime` owns it. The `Gatherer` decides when to call `gather`, `to_gathered`, `to_sharded` and
    `release`, and the step calls `finish_update`. Its bases hold its shards (`UnitShards`) and its
    full buffer (`BoundUnit`), and take edits from the one to the other (`EditableUnit`). A
    parameter's *position* or index is its place in `params`.
    """

    def __init__(
        self,
        number: int,
        plan: UnitPlan,
        params: Sequence[nn.Parameter],
        owner: "Runtime",
        resources: Resources,
    ) -> None:
        """Allocate the shards, as zeros. The parameters are unchanged until `take_over`."""
        super().__init__(number, plan, params, resources)
        self.owner, self.num_params = owner, len(params)
        self.state = UnitState.GATHERED if plan.persistent else UnitState.RELEASED
        self.leaving: set[int] = set()
        """The positions of the parameters that the script has moved to the host so far."""
        self._transfer = Transfer()
        self._at_exit: weakref.finalize | None = None
        self._is_readable = False
        """The parameters have their gathered classes."""
        self._guards: dict[int, weakref.ref[nn.Parameter]] = {}
        """Weak references, which make `torch.utils.swap_tensors` refuse the parameters."""
        on_demand.intercept_placeholders()
        self.sources: dict[int, Source] = {}
        """By position, how placeholders and saved-weight references find a parameter's values."""
        self.placeholders = [self._new_placeholder(index) for index in range(len(params))]
        self._classes = [managed.classes_for(param) for param in params]

    # Coming and going

    @torch.no_grad()
    def copy_in(self) -> None:
        """Fill the shards with rank 0's values of the parameters. Call it on all ranks."""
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
        """Move the parameters into this unit, which frees their own memory."""
        for index, param in enumerate(self.params):
            managed.move_in(param, ParamInfo(self, index), self.placeholders[index])
        self._guards = {index: weakref.ref(param) for index, param in enumerate(self.params)}
        self.version_aliases = [version_alias(param) for param in self.params]
        if self.plan.persistent:
            self.to_gathered()
        self.versions_changed()

    def attach(self, modules: Mapping[str, nn.Module]) -> None:
        """Let a subclass find its layers by their paths. Call it on all ranks."""

    def for_call(self) -> "Unit":
        """Return what a module's call is to hold: this unit, or its stand-in in the `UnitTable`."""
        return self

    @property
    def local(self) -> "Unit":
        """The unit of the tensors that this rank computes with: see Note [Split parameters]."""
        return self

    def remove_param(self, index: int, value: Tensor) -> None:
        """Let a parameter leave for the memory of `value`. A dummy parameter takes its position.

        The unit's other parameters leave before the script runs again, so edits need to be written
        back only when the first one does.
        """
        if self.num_params == len(self.params):
            self.write_back_edits()
        self.leave_to_aliases(index, value)
        self.external.pop(index, None)
        del self._guards[index]
        place = self.placeholders[index]
        if self._bound and self.full is not None:
            place = (
                self._persistent_views[index]
                if self._persistent_views
                else self.view(self.full, index)
            )
        self.params[index] = nn.Parameter(self.resources.device.empty(0, place.dtype), False)
        point_at([self.params[index]], [place])
        self._classes[index] = managed.Classes(nn.Parameter, nn.Parameter)
        self._versions -= version(self.version_aliases[index])
        self.version_aliases[index] = version_alias(self.params[index])
        self.num_params -= 1

    # Gather and release

    def gather(self, exact: bool, into: Tensor | None = None) -> Transfer:
        """Launch the all-gather of the weights. The parameters stay sharded until `to_gathered`.

        Args:
            exact: read the primary shards, and do not quantize them, whatever ZeRO++ is set to.
            into: a scratch buffer, for a gather that only peers need. The unit's state is
                unchanged.
        """
        comm, name = self.resources.comm, self.plan.name
        full = self._buffer_to_fill() if into is None else into
        secondary, quantized = None if exact else self.secondary, self._quantized and not exact
        self.resources.stats.gathers[name] += 1
        if secondary is not None and secondary.valid:
            with secondary.copying_to(full):
                transfer = comm.all_gather(full, Route.SECONDARY, name)
        else:
            route = Route.QUANTIZED if quantized else Route.EXACT
            with self.shard.copying_to(comm.shard.own_slice(full)):
                transfer = comm.all_gather(full, route, name)
            transfer = transfer if secondary is None else secondary.fill_after(transfer, full)
        if into is None:
            self._transfer, self.state, self.is_rounded = transfer, UnitState.ARRIVING, quantized
        return transfer

    def wait(self) -> None:
        """Wait for the gather in flight, or bring a persistent unit back from the host."""
        if self.state is UnitState.ARRIVING:
            self._transfer.wait()
            self.state = UnitState.GATHERED
            if self._at_exit is not None:
                self._at_exit.detach()
            if self._unverified and not self.is_rounded:
                self._verify_edits()
        elif self.full is None and self.plan.persistent:
            self.full = self._whole.at_home()

    def to_gathered(self) -> None:
        """Point the parameters at the buffer, and give them the class of ordinary tensors."""
        if not self._is_readable:
            self.wait()
            if not self._bound:
                self._bind()
                self._watch_for_edits()
                if self.is_rounded:
                    self._before_edits = self._own_slice().clone()
            for param, classes in zip(self.params, self._classes, strict=True):
                param.__class__ = classes.gathered
            self._is_readable = True

    def to_sharded(self) -> None:
        """Make every use of the parameters an on-demand gather. The buffer stays."""
        if self._is_readable:
            for param, classes in zip(self.params, self._classes, strict=True):
                param.__class__ = classes.sharded
            self._is_readable = False

    def release(self) -> None:
        """Write back any edits, point the parameters at placeholders, and give back the buffer."""
        self.wait()
        self.write_back_edits()
        self._unbind()
        assert self.full is not None
        del unit_at[storage_address(self.full)]
        self.resources.pool.give(self.full)
        self.resources.add_live(-self.numel)
        self.full, self.state, self.maybe_edited = None, UnitState.RELEASED, False
        self.is_rounded, self._before_edits = False, None

    def outdate(self) -> None:
        """Have the next use gather again, into the same buffer. Write back any edits first."""
        self._unbind()
        self.state, self.is_rounded, self._before_edits = UnitState.OUTDATED, False, None

    @property
    def is_in_memory(self) -> bool:
        """Whether `full` has the weights, or a gather is bringing them."""
        return self.state is UnitState.GATHERED or self.state is UnitState.ARRIVING

    def finish_update(self, changed: Iterable[int], wait: bool) -> None:
        """Make the next forward see the shards that all ranks have just updated.

        Args:
            changed: the positions of the parameters that were updated.
            wait: complete a persistent unit's gather now, and not at its first use.
        """
        self._note_update(changed)
        if not self.plan.persistent:
            return
        if self.resources.comm.shard.size == 1:
            self._copy_out_external(self.external)
            return
        wait = wait or self.is_aliased()  # an alias could read the buffer at any time
        self._wait_before_exit(self.gather(exact=True))
        if wait:
            self.to_gathered()

    def finish_update_later(
        self, changed: Iterable[int], defer: Callable[[Callable[[], Transfer]], Transfer]
    ) -> None:
        """Like `finish_update`, for an update that a worker has yet to make.

        A persistent unit gives `defer` the launch of its gather: see Note [Deferred gathers].
        """
        self._note_update(changed)
        if self.plan.persistent:
            comm, full = self.resources.comm, self._buffer_to_fill()
            if comm.shard.size > 1:
                self.resources.stats.gathers[self.plan.name] += 1
            launch = comm.all_gather_later(full, self.plan.name)
            self._transfer = defer(lambda: self._wait_before_exit(launch()))
            self.state = UnitState.ARRIVING

    def _note_update(self, changed: Iterable[int]) -> None:
        self._bump_versions(changed)
        self.edit_checksums.clear()
        self._lost_edits.clear()
        if self.secondary is not None:
            self.secondary.valid = False
        if not self.plan.persistent and self.full is not None:
            self.outdate()

    def _wait_before_exit(self, gather: Transfer) -> Transfer:
        """Peers need this rank's part of a gather even if the script drops the model, or ends."""
        self._at_exit = weakref.finalize(self, _wait_at_exit, gather, os.getpid())
        return gather

    def broadcast(self, source: int) -> None:
        """Replace the gathered weights of all ranks with those of one, and write them back."""
        self._copy_in_external()
        assert self.full is not None
        self.resources.comm.broadcast(self.full, source)
        self._copy_out_external(self.external)
        self._lost_edits.clear()  # all ranks have one value again
        self.maybe_edited = True
        self.write_back_edits()

    def move_weights(self, store: ShardStore, non_blocking: bool) -> None:
        """Move the weights off the device, or back. A persistent unit returns at its next use."""
        if self.shard.home.on_host or self.weights_store.on_host == store.on_host:
            return
        if self.plan.persistent and store.on_host:
            self.wait()
            self.write_back_edits()
            if self.is_aliased():
                return  # the alias would keep the memory, and no longer follow the weights
            self._unbind()
            self.full, self._persistent_views = None, []
        stored = self._whole if self.plan.persistent else self.shard
        stored.move(store, non_blocking=non_blocking)
        if self.secondary is not None:
            self.secondary.shard.move(store, non_blocking=non_blocking)

    # What a script does to the weights: see Note [Edits] and Note [Aliases]

    def has_live_alias(self) -> bool:
        """Return whether releasing the unit would cut an alias off from its parameter."""
        self.wait()
        self.maybe_edited |= (moved := self.versions_changed())  # `set_` may have moved a parameter
        if moved or not all(map(MemoryClaim.is_needed, self.external.values())):
            self.write_back_edits()
        return self.is_aliased()

    def sync_master(self, search: slice | None = WHOLE) -> None:
        """Write back edits to the shard and to the master, which is about to be used.

        A persistent unit can be edited without any sign, for example by a collective, which moves
        no version counter. So the span `search` of its shard is always compared with the master.
        """
        if self.plan.persistent and self._bound and search in (None, WHOLE):
            self.maybe_edited |= bool(self._displaced())  # as by sending one to another process
        self.write_back_edits()
        if self.master_is_behind:
            self._update_master(WHOLE)
        elif search is not None and self.local.plan.persistent:
            self._update_master(search)

    def rebind(self, index: int, value: Tensor) -> None:
        """Do `param.data = value`, for a gathered parameter and a value of its shape and dtype."""
        memory, self.maybe_edited = memory_of(self.params[index]), True
        with without_overrides():
            if (value.data_ptr(), value.stride()) != (memory.data_ptr(), memory.stride()):
                self.leave_to_aliases(index, memory)
                self._point_elsewhere(index, value)

    def move_to(self, index: int, memory: Tensor) -> None:
        """Copy a gathered parameter to other memory, and point it there.

        Unlike with `rebind`, deferred tensors and saved-weight references follow the parameter.
        """
        self.maybe_edited = True
        self._point_elsewhere(index, memory.copy_(memory_of(self.params[index])))

    def leave_to_aliases(self, index: int, memory: Tensor) -> None:
        """Point the tensors that have stood for a parameter so far at `memory`, and not at it.

        So an earlier `p.detach()` keeps the old values after `p.data = other`, as in plain PyTorch.
        """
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
        self.edit_checksums[index] = checksum(flat.to(self.resources.device.where, self.plan.dtype))
        self._lost_edits.pop(index, None)
        self._unverified.add(index)
        self._update_copies(flat, self.layout.offsets[index])
        if self.full is not None:
            self.view(self.full, index).copy_(value)
            self._copy_out_external({index} & self.external.keys())
            self._watch_for_edits()
        self._bump_versions([index])

    def restore_precision(self, index: int, saved: Tensor) -> None:
        """Load a saved piece of the master, in the elements where it still rounds to the weight."""
        where = self.pieces[index].in_shard
        self.sync_master(where)
        with self.master.editing(where) as master:
            saved, weights = saved.to(master.device), self.shard.read(where).to(master.device)
            master.copy_(torch.where(saved.to(self.plan.dtype) == weights, saved, master))

    def _new_placeholder(self, index: int) -> Tensor:
        shape, strides, _ = self.geometry[index]
        self.sources[index] = Source(partial(on_demand.fetch_weight, weakref.ref(self), index))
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
        """Point the parameters at their placeholders."""
        self.to_sharded()
        if self._bound:
            self._point_at(self.placeholders)
            self.watch.stop()
            self._bound = False


def _wait_at_exit(transfer: Transfer, rank_pid: int) -> None:
    if os.getpid() == rank_pid:  # a forked child inherits finalizers
        transfer.wait()
