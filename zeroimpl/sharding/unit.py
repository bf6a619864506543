"""A unit: parameters that share one flat buffer, which is gathered and released.

    state      `full`       what the parameters point at
    RELEASED   None         one shared NaN, stretched to their true shapes
    ARRIVING   being filled
    GATHERED   complete     views of `full`, from the first time that Python needs them

A persistent unit keeps `full`, and its shard is a view of it.
"""

import enum
import os
import weakref
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor, nn

from zeroimpl.comm.collectives import Transfer
from zeroimpl.device.pages import outside_inference_mode, with_own_storage
from zeroimpl.sharding import parameter as managed
from zeroimpl.sharding.plan import UnitPlan
from zeroimpl.sharding.shards import Resources, Shards
from zeroimpl.storage.shard import Store
from zeroimpl.storage.window import WHOLE
from zeroimpl.torch_private import storage_address, storage_users, version, without_overrides

unit_at: dict[int, weakref.ref["Unit"]] = {}
"""The gathered units that will be released again, by the address of their buffer's storage."""


class State(enum.Enum):
    RELEASED = enum.auto()
    ARRIVING = enum.auto()
    GATHERED = enum.auto()


class Unit(Shards):
    def __init__(
        self,
        number: int,
        plan: UnitPlan,
        params: Sequence[nn.Parameter],
        keeper: managed.Keeper,
        resources: Resources,
    ) -> None:
        """Lay out a unit of zeros. The parameters are unchanged until `take_over`."""
        super().__init__(number, plan, params, resources)
        self.params, self.keeper, self.residents = list(params), keeper, len(params)
        self.full: Tensor | None = self._whole.at_home() if plan.persistent else None
        self.is_rounded = False
        """`full` holds quantized weights, which are good for computing with and nothing else."""
        self._as_gathered: Tensor | None = None

        self.state = State.GATHERED if plan.persistent else State.RELEASED
        self.maybe_edited = False
        """Set when someone gets at the weights in a way that moves no version counter."""
        self.leaving: set[int] = set()
        """The positions of the parameters that the script has moved to the host so far."""
        self._transfer = Transfer()
        self._at_exit: weakref.finalize | None = None
        self._bound = False
        self._exposed = False
        self.version_aliases: list[Tensor] = []
        """Plain tensors that share the parameters' version counters, which are quick to read."""
        self._versions = 0
        nothing = resources.device.zeros(1, plan.dtype).squeeze()
        if plan.dtype.is_floating_point or plan.dtype.is_complex:
            nothing.fill_(torch.nan)
        self._placeholders = [nothing.expand(parameter.shape) for parameter in plan.parameters]
        self._classes = [managed.classes_for(param) for param in params]

    # Coming and going

    @torch.no_grad()
    def copy_in(self) -> None:
        """Take rank 0's values of the parameters."""
        pool, mesh = self.resources.pool, self.resources.mesh
        full = self.full
        if full is None:
            full = pool.take(self.layout.numel, self.plan.dtype).zero_()
        for index, param in enumerate(self.params):
            self.view(full, index).copy_(param)
        mesh.broadcast(full, source=0)
        if self._master is not None:
            self._master.write(mesh.shard.own_slice(full))
        if self.full is None:
            self.shard.write(mesh.shard.own_slice(full))
            pool.give(full)

    def take_over(self) -> None:
        """Make this unit the home of its parameters, which frees their own memory."""
        for index, param in enumerate(self.params):
            managed.move_in(param, managed.Home(self, index), self._placeholders[index])
        with without_overrides(), outside_inference_mode():
            self.version_aliases = [param.detach() for param in self.params]
        if self.plan.persistent:
            self.expose()
        self.note_versions()

    def vacate(self, index: int) -> None:
        """Let a parameter leave. A stand-in keeps its place for the sake of those that stay."""
        value = self._placeholders[index]
        if self._bound and self.full is not None:
            value = self.view(self.full, index)
        self.params[index] = nn.Parameter(value.data, requires_grad=False)
        self._classes[index] = managed.Classes(nn.Parameter, nn.Parameter)
        self._versions -= version(self.version_aliases[index])  # the others' edits still show
        self.version_aliases[index] = self._placeholders[index].data
        self.residents -= 1

    # Gather and release

    def gather(self, exact: bool) -> None:
        """Launch the all-gather. Until `wait`, any use of a parameter is a touch."""
        resources = self.resources
        if self.full is None:
            self.full = resources.pool.take(self.layout.numel, self.plan.dtype)
            resources.add_live(self.numel)
            unit_at[storage_address(self.full)] = weakref.ref(self)
        self.hide()
        self._transfer = self.gather_into(self.full, exact)
        self.state, self.is_rounded = State.ARRIVING, self._quantized and not exact

    def wait(self) -> None:
        """Complete `full`, if the unit is to have one."""
        if self.state is State.ARRIVING:
            self._transfer.wait()
            self.state = State.GATHERED
            if self._at_exit is not None:
                self._at_exit.detach()
        elif self.full is None and self.plan.persistent:
            self.full = self._whole.at_home()

    def expose(self) -> None:
        """Make the parameters ordinary tensors."""
        if not self._exposed:
            self.wait()
            if not self._bound:
                self._bind()
                if self.is_rounded and self.full is not None:
                    self._as_gathered = self.resources.mesh.shard.own_slice(self.full).clone()
            for param, classes in zip(self.params, self._classes, strict=True):
                param.__class__ = classes.exposed
            self._exposed = True

    def hide(self) -> None:
        """Make every use of the parameters a touch. The buffer stays."""
        if self._exposed:
            for param, classes in zip(self.params, self._classes, strict=True):
                param.__class__ = classes.hidden
            self._exposed = False

    def release(self) -> None:
        """Give up the buffer. Views of it stay valid: see Note [Letting go]."""
        self._unbind()
        self._give_buffer()
        self.resources.add_live(-self.numel)
        self.full, self.state, self.maybe_edited = None, State.RELEASED, False
        self.is_rounded, self._as_gathered = False, None

    def publish(self, changed: Iterable[int], wait: bool) -> None:
        """Make a shard that all ranks have just updated the one that the next forward sees."""
        self._count_edit(changed)
        if self.secondary is not None:
            self.secondary.valid = False
        if self.plan.persistent and self.resources.mesh.shard.size > 1:
            self.gather(exact=True)
            # Peers need this rank's part even if the script now drops the model, or ends.
            self._at_exit = weakref.finalize(self, _finish, self._transfer, os.getpid())
            if wait or self.is_aliased():  # otherwise the first use waits
                self.expose()

    def move_weights(self, store: Store, non_blocking: bool) -> None:
        """Take the weights off the device, or back. Persistent ones return at their next use."""
        if self.shard.home.on_host or self.weights_store.on_host == store.on_host:
            return
        if self.plan.persistent and store.on_host:
            if self._bound and self.is_aliased():
                return  # the view would keep the memory, and lose track of the weights
            self._unbind()
            self.full = None
        stored = self._whole if self.plan.persistent else self.shard
        stored.move(store, non_blocking=non_blocking)
        if self.secondary is not None:
            self.secondary.shard.move(store, non_blocking=non_blocking)

    @property
    def is_away(self) -> bool:
        """Whether `move_weights` has left persistent parameters pointing at no values."""
        return self.plan.persistent and not self._bound

    # Edits

    def hear_of_edit(self, of_rounded: bool) -> None:
        """Some rank has edited the unit, and all learn of it in the same vote.

        A module that rewrote rounded weights in each pass would undo every small update.
        """
        self._quantized &= not of_rounded
        if self.secondary is not None:
            self.secondary.valid = False  # see Note [Secondary]

    def is_aliased(self) -> bool:
        """Tell whether a tensor other than the parameters points into the buffer."""
        assert self.full is not None
        if not self.plan.persistent:
            return self.resources.pool.users(self.full) > 1 + self._bound * len(self.params)
        with without_overrides():
            return any(storage_users(param.untyped_storage()) > 2 for param in self.params)

    def note_versions(self) -> bool:
        """Tell whether a version counter has moved since the last call."""
        before, self._versions = self._versions, sum(map(version, self.version_aliases))
        return before != self._versions

    def absorb_edits(self, search: slice | None = WHOLE) -> None:
        """Carry this rank's slice of in-place edits over to the shard and the master.

        Persistent weights are always within reach, even of a collective that moves no version
        counter. So the span `search` is compared with the master whatever has been noticed.
        """
        if not self._bound:
            return
        if self.note_versions() or self.maybe_edited:
            search = WHOLE
        elif search is None or not (self.plan.persistent and self.has_master):
            return
        self.follow_assignments()
        assert self.full is not None
        mine = self.resources.mesh.shard.own_slice(self.full)
        if self.plan.persistent or self._update_shard(mine):
            self._update_master(search)
        self._update_secondary(self.full)
        self.maybe_edited = self.maybe_edited and self.is_aliased()

    def follow_assignments(self) -> None:
        """Bring back into the buffer the parameters that `p.data = other` has pointed elsewhere."""
        assert self.full is not None
        with torch.no_grad(), without_overrides():
            starts = (offset * self.full.itemsize for offset in self.layout.offsets)
            expected = [
                (self.full.data_ptr() + s, k) for s, k in zip(starts, self.strides, strict=True)
            ]
            if [(param.data_ptr(), param.stride()) for param in self.params] != expected:
                self._move_to_new_buffer()

    @torch.no_grad()
    def write(self, index: int, value: Tensor) -> None:
        """Set a parameter, without communication, to a value that every rank has."""
        piece = self.pieces[index]
        self.wait()
        self.absorb_edits(piece.in_shard)
        flat = self.flatten(index, value)
        self.write_piece(index, flat[piece.in_parameter])
        self._update_secondary(flat, self.layout.offsets[index])
        if self.full is not None:
            self.view(self.full, index).copy_(value)
        self._count_edit([index])

    def restore_precision(self, index: int, saved: Tensor) -> None:
        """Take a saved piece of the master, wherever it still rounds to the weight."""
        where = self.pieces[index].in_shard
        self.absorb_edits(where)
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

    def _count_edit(self, changed: Iterable[int]) -> None:
        """Move version counters, so that autograd notices a change between forward and backward."""
        torch.autograd.graph.increment_version([self.version_aliases[index] for index in changed])
        self.note_versions()

    def _unbind(self) -> None:
        self.wait()
        self.absorb_edits()
        self.hide()
        if self._bound:
            managed.point_at(self.params, self._placeholders)
            self._bound = False

    def _bind(self) -> None:
        assert self.full is not None
        if self.plan.persistent:
            with outside_inference_mode():  # or saving one weight would save them all
                views = [with_own_storage(self.full.as_strided(*each)) for each in self.geometry]
        else:
            views = list(map(self.resources.pool.view_cache(self.full).__getitem__, self.geometry))
        managed.point_at(self.params, views)
        self._bound = True

    def _move_to_new_buffer(self) -> None:
        """The old buffer is not written, as someone may have kept the old `p.data`."""
        if self.plan.persistent:
            full = self._allocate_whole()
        else:
            full = self.resources.pool.take(self.layout.numel, self.plan.dtype).zero_()
            self._give_buffer()
            unit_at[storage_address(full)] = weakref.ref(self)
        for index, param in enumerate(self.params):
            self.view(full, index).copy_(param)
        self.full = full
        self._bind()

    def _give_buffer(self) -> None:
        assert self.full is not None
        del unit_at[storage_address(self.full)]
        self.resources.pool.give(self.full)


def _finish(transfer: Transfer, rank_pid: int) -> None:
    if os.getpid() == rank_pid:  # a forked child inherits finalizers
        transfer.wait()
