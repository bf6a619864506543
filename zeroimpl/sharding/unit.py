"""A unit: parameters that share one flat buffer, and this rank's shard of it.

    state      `full`       what the parameters point at
    RELEASED   None         one shared NaN, stretched to their true shapes
    ARRIVING   being filled
    GATHERED   complete     views of `full`, from the first time that Python needs them

A persistent unit keeps `full`, and its shard is a view of it.
"""

import enum
import weakref
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from zeroimpl.comm.codecs import is_quantizable
from zeroimpl.comm.collectives import Transfer
from zeroimpl.comm.mesh import Mesh
from zeroimpl.comm.topology import Route
from zeroimpl.device.device import Device
from zeroimpl.device.pages import outside_inference_mode, with_own_storage
from zeroimpl.observe.counters import Stats
from zeroimpl.sharding import parameter as managed
from zeroimpl.sharding.plan import UnitPlan
from zeroimpl.sharding.precision import master_dtype
from zeroimpl.sharding.secondary import Secondary
from zeroimpl.storage.placement import DEVICE
from zeroimpl.storage.pool import BufferPool
from zeroimpl.storage.shard import Content, Shard, Store
from zeroimpl.storage.stores import Stores
from zeroimpl.storage.window import WHOLE
from zeroimpl.torch_private import storage_users, version, without_overrides

unit_at: dict[int, weakref.ref["Unit"]] = {}
"""The gathered units that will be released again, by the address of their buffer."""


@dataclass
class Resources:
    """What all units of one engine share."""

    device: Device
    mesh: Mesh
    stores: Stores
    pool: BufferPool
    stats: Stats
    edited: set[tuple[int, bool]] = field(default_factory=set)
    """For `Unit.hear_of_edit` on all ranks: the unit's number, and the argument."""


class State(enum.Enum):
    RELEASED = enum.auto()
    ARRIVING = enum.auto()
    GATHERED = enum.auto()


class Unit:
    def __init__(
        self,
        number: int,
        plan: UnitPlan,
        params: Sequence[nn.Parameter],
        keeper: managed.Keeper,
        resources: Resources,
    ) -> None:
        """Lay out a unit of zeros. The parameters are unchanged until `take_over`."""
        self.number, self.plan, self.params, self.keeper = number, plan, list(params), keeper
        self.numel, self.residents = plan.numel, len(params)
        self.resources = resources
        group, stores = resources.mesh.shard, resources.stores
        self.layout = plan.layout(resources.mesh.topology)
        self.pieces = [self.layout.piece(index, group.rank) for index in range(len(params))]
        self.strides = [managed.dense_strides(param) for param in params]
        shapes = (parameter.shape for parameter in plan.parameters)
        self.geometry = list(zip(shapes, self.strides, self.layout.offsets, strict=True))

        numel = self.layout.shard_numel
        again = plan.secondary_numel(resources.mesh.topology)
        self.locations = stores.placement.place(numel, plan.persistent, plan.trainable, again)
        self.optimizer_store = stores[self.locations.optimizer]
        self.full: Tensor | None = None
        if plan.persistent:
            self.full = self._allocate_whole()
        else:
            self.shard = stores[self.locations.weights].allocate(Content.WEIGHTS, numel, plan.dtype)
        self._master = self._allocate_master() if plan.trainable else None
        self.secondary: Secondary | None = None
        if again and (near := resources.mesh.secondary):
            second = stores[self.locations.weights].allocate(Content.WEIGHTS, again, plan.dtype)
            self.secondary = Secondary(second, near.own_span(self.layout.numel))
        self._quantized = resources.mesh.topology.quantizes_weights and is_quantizable(plan.dtype)
        self.is_rounded = False
        """`full` holds quantized weights, which are good for computing with and nothing else."""
        self._as_gathered: Tensor | None = None

        self.state = State.GATHERED if plan.persistent else State.RELEASED
        self.maybe_edited = False
        """Set when someone gets at the weights in a way that moves no version counter."""
        self._transfer = Transfer()
        self._at_exit: weakref.finalize | None = None
        self._bound = False
        self._exposed = False
        self._versions = 0
        nothing = resources.device.zeros(1, plan.dtype).squeeze()
        if plan.dtype.is_floating_point or plan.dtype.is_complex:
            nothing.fill_(torch.nan)
        self._placeholders = [nothing.expand(parameter.shape) for parameter in plan.parameters]
        self._classes = [managed.classes_for(param) for param in params]

    @property
    def master(self) -> Shard:
        """This rank's weights at the optimizer's precision."""
        return self.shard if self._master is None else self._master

    @property
    def has_master(self) -> bool:
        return self._master is not None

    def keep_master(self) -> None:
        """Keep 16-bit weights in fp32 as well, from now on."""
        if self._master is None and (master := self._allocate_master()) is not None:
            master.copy_from(self.shard)
            self._master = master

    def view(self, flat: Tensor, index: int) -> Tensor:
        """Return one parameter's part of any buffer that has this unit's layout."""
        return flat.as_strided(*self.geometry[index])

    def flatten(self, index: int, value: Tensor) -> Tensor:
        """Order the elements of a whole tensor as the parameter's are in the buffer."""
        strides = self.strides[index]
        return value.permute(sorted(range(len(strides)), key=lambda d: -strides[d])).reshape(-1)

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
        if self.plan.persistent:
            self.expose()
        self.note_versions()

    def vacate(self, index: int) -> None:
        """Let a parameter leave. A stand-in keeps its place for the sake of those that stay."""
        self.absorb_edits()
        value = self._placeholders[index]
        if self._bound and self.full is not None:
            value = self.view(self.full, index)
        self.params[index] = nn.Parameter(value.data, requires_grad=False)
        self._classes[index] = managed.Classes(nn.Parameter, nn.Parameter)
        self.residents -= 1
        self.note_versions()

    # Gather and release

    def gather(self, exact: bool) -> None:
        """Launch the all-gather. Until `wait`, any use of a parameter is a touch."""
        resources = self.resources
        if self.full is None:
            self.full = resources.pool.take(self.layout.numel, self.plan.dtype)
            resources.stats.add_live(self.numel)
            unit_at[self.full.data_ptr()] = weakref.ref(self)
        self.hide()
        self._transfer = self.gather_into(self.full, exact)
        self.state, self.is_rounded = State.ARRIVING, self._quantized and not exact

    def gather_into(self, full: Tensor, exact: bool) -> Transfer:
        mesh, secondary = self.resources.mesh, None if exact else self.secondary
        self.resources.stats.gathers[self.plan.name] += 1
        if secondary is not None and secondary.valid:
            with secondary.copying_to(full):
                return mesh.gather(full, Route.SECONDARY, self.plan.name)
        route = Route.QUANTIZED if self._quantized and not exact else Route.EXACT
        with self.shard.copying_to(mesh.shard.own_slice(full)):
            transfer = mesh.gather(full, route, self.plan.name)
        return transfer if secondary is None else secondary.fill_after(transfer, full)

    def prefetch(self) -> None:
        """Start to read the shard that the next gather will."""
        (self.secondary.shard if self.secondary and self.secondary.valid else self.shard).prefetch()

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
        self.resources.stats.add_live(-self.numel)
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
            self._at_exit = weakref.finalize(self, self._transfer.wait)
            if wait or self.is_aliased():  # otherwise the first use waits
                self.expose()

    def move_weights(self, store: Store, non_blocking: bool) -> None:
        """Take the weights off the device, or back. Persistent ones return at their next use."""
        stored = self._whole if self.plan.persistent else self.shard
        if stored.home.on_host or stored.store.on_host == store.on_host:
            return
        if self.plan.persistent and store.on_host:
            if self.is_aliased():  # the view would keep the memory, and lose track of the weights
                return
            self._unbind()
            self.full = None
        stored.move(store, non_blocking=non_blocking)
        if self.secondary is not None:
            self.secondary.shard.move(store, non_blocking=non_blocking)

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
            return self.resources.pool.views(self.full) > 1 + self._bound * len(self.params)
        with without_overrides():
            return any(storage_users(param.untyped_storage()) > 2 for param in self.params)

    def note_versions(self) -> bool:
        """Tell whether a version counter has moved since the last call."""
        with without_overrides():
            before, self._versions = self._versions, sum(map(version, self.params))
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

    def write_piece(self, index: int, piece: Tensor) -> None:
        self.shard.write(piece, self.pieces[index].in_shard)
        if self._master is not None:
            self._master.write(piece, self.pieces[index].in_shard)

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

    def _update_secondary(self, values: Tensor, offset: int = 0) -> None:
        if self.secondary is not None:
            self.secondary.follow(values, offset)
            self.resources.edited.add((self.number, False))

    def _update_master(self, span: slice) -> None:
        """An element that was not edited keeps its precision."""
        if self._master is None:
            return
        window = self._master.open(span)
        with self.shard.viewing(span, self._master.store.on_host) as weights:
            master = window.wait()
            kept = master.to(weights.dtype) == weights
            if changed := not window.is_copy or not kept.all():
                torch.where(kept, master, weights, out=master)
        window.close(changed)

    def _count_edit(self, changed: Iterable[int]) -> None:
        """Move version counters, so that autograd notices a change between forward and backward."""
        with without_overrides():
            torch.autograd.graph.increment_version([self.params[index] for index in changed])
        self.note_versions()

    def _allocate_whole(self) -> Tensor:
        resources, numel = self.resources, self.layout.numel
        self._whole = resources.stores[DEVICE].allocate(Content.WEIGHTS, numel, self.plan.dtype)
        self.shard = self._whole.part(resources.mesh.shard.own_span(numel))
        return self._whole.at_home()

    def _allocate_master(self) -> Shard | None:
        if (dtype := master_dtype(self.plan.dtype)) == self.plan.dtype:
            return None
        return self.optimizer_store.allocate(Content.MASTERS, self.layout.shard_numel, dtype)

    def _unbind(self) -> None:
        self.wait()
        self.absorb_edits()
        self.hide()
        if self._bound:
            managed.point_at(self.params, self._placeholders)
            self._bound = False

    def _bind(self) -> None:
        assert self.full is not None
        with outside_inference_mode():
            views = [self.full.as_strided(*geometry) for geometry in self.geometry]
            if self.plan.persistent:  # or saving one weight would save them all
                views = [with_own_storage(view) for view in views]
        managed.point_at(self.params, views)
        self._bound = True

    def _move_to_new_buffer(self) -> None:
        """The old buffer is not written, as someone may have kept the old `p.data`."""
        if self.plan.persistent:
            full = self._allocate_whole()
        else:
            full = self.resources.pool.take(self.layout.numel, self.plan.dtype).zero_()
            self._give_buffer()
            unit_at[full.data_ptr()] = weakref.ref(self)
        for index, param in enumerate(self.params):
            self.view(full, index).copy_(param)
        self.full = full
        self._bind()

    def _give_buffer(self) -> None:
        assert self.full is not None
        del unit_at[self.full.data_ptr()]
        self.resources.pool.give(self.full)
