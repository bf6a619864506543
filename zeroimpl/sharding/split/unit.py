"""The two units of Note [Split parameters]: one for the whole tensors, one for the local ones."""

import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from zeroimpl.distributed.collectives import Transfer
from zeroimpl.distributed.topology import Route
from zeroimpl.schedule.schedule import PassKind
from zeroimpl.sharding.parameters.info import INFO, ParamInfo, known_info, param_info
from zeroimpl.sharding.parameters.raw import hook_gradient, take_local_grad
from zeroimpl.sharding.plan import UnitPlan
from zeroimpl.sharding.shards import Resources
from zeroimpl.sharding.split import handover
from zeroimpl.sharding.split.placement import SplitLayout
from zeroimpl.sharding.split.plan import local_plan
from zeroimpl.sharding.unit import Unit, UnitState
from zeroimpl.storage.locations import Locations
from zeroimpl.storage.shard import Shard, ShardStore
from zeroimpl.storage.window import WHOLE
from zeroimpl.torch_private import count_gradient_hooks, uncompiled, version

if TYPE_CHECKING:
    from zeroimpl.sharding.runtime import Runtime

_HOOKED = (
    "A split parameter has a gradient hook, so its layer runs unsplit: every rank gathers all its "
    "experts, which is slower and takes more memory. Remove the hook, and read p.grad instead."
)


class SplitUnit(Unit):
    """A layer's split parameters, whole. It owns their `LocalUnit`, whose shard is its own too.

    It is gathered only if the script uses such a parameter itself. A call of the layer holds the
    local unit in its place. Whatever changes the shard is passed on to that unit.
    """

    layout: SplitLayout
    has_unchecked_edit = False
    """A vote has told of an edit on some rank, which `check_before_serving` has yet to compare."""

    def __init__(
        self,
        number: int,
        plan: UnitPlan,
        params: Sequence[nn.Parameter],
        owner: "Runtime",
        resources: Resources,
    ) -> None:
        assert plan.placement is not None
        comms = resources.comm.split(plan.placement.dimension, plan.placement.ways)
        self._local = self._make_local(plan, owner, replace(resources, comm=comms.local))
        super().__init__(number, plan, params, owner, replace(resources, comm=comms.whole))
        self.group = comms.group
        self._passed_on = [0] * len(params)
        """Each parameter's version when its local tensor last followed it."""
        self.local_spans = self.layout.spans[comms.group.rank]
        """For each parameter, where this rank's local tensor lies in the flattened whole."""

    @property
    def local(self) -> "LocalUnit":
        return self._local

    @property
    def shard(self) -> Shard:
        return self._local.shard

    @shard.setter
    def shard(self, shard: Shard) -> None:
        self._local.shard = shard

    @property
    def weights_store(self) -> ShardStore:
        return self._local.weights_store

    # Coming and going

    @torch.no_grad()
    def copy_in(self) -> None:
        handover.fill(self)

    def attach(self, modules: Mapping[str, nn.Module]) -> None:
        self._local.take_over()
        self._passed_on = list(map(version, self.version_aliases))

    def for_call(self) -> Unit:
        """Return the local unit, unless the layer is to run unsplit, as it would at stage 3.

        It does while the script holds the whole tensors, and then needs no peer. It also does if a
        hook on a parameter is to see the gradient of this rank's loss, which only that gives.
        """
        if not self.owner.passes.is_helping and (self._is_readable or self._has_gradient_hooks()):
            return self
        self.write_back_edits()  # those of an alias
        return self._local

    def remove_param(self, index: int, value: Tensor) -> None:
        super().remove_param(index, value)
        if not self.num_params:
            self._local.close()

    def _has_gradient_hooks(self) -> bool:
        if self.owner.passes.kind is PassKind.INFERENCE or not torch.is_grad_enabled():
            return False
        if hooked := any(count_gradient_hooks(param) > 1 for param in self.params):
            warnings.warn(_HOOKED, stacklevel=1)
        return hooked

    # Gathering the whole tensors

    def gather(self, exact: bool, into: Tensor | None = None) -> Transfer:
        """All-gather the shards side by side, and on arrival copy each piece to its place."""
        comm, pool = self.resources.comm, self.resources.pool
        shards = pool.take(self.layout.numel, self.plan.dtype) if into is None else into
        self._local.write_back_edits()
        self.resources.stats.gathers[self.plan.name] += 1
        with self.shard.copying_to(comm.shard.own_slice(shards)):
            transfer = comm.all_gather(shards, Route.EXACT, self.plan.name)
        if into is None:
            arrange = partial(self._arrange, [shards], self._buffer_to_fill())
            self._transfer = transfer = Transfer([transfer.wait, arrange])
            self.state = UnitState.ARRIVING
        return transfer

    def _arrange(self, borrowed: list[Tensor], full: Tensor) -> None:
        """It takes the shards out of `borrowed`, since a transfer may repeat its waits."""
        if not borrowed:
            return
        for rank, shard in enumerate(borrowed[0].view(-1, self.layout.shard_numel)):
            for index, offset in enumerate(self.layout.offsets):
                piece = self.layout.piece(index, rank)
                full[offset:][piece.in_parameter].copy_(shard[piece.in_shard])
        self.resources.pool.give(borrowed.pop())

    def wait(self) -> None:
        self._local.wait()
        super().wait()

    # Changes of the shard

    def finish_update(self, changed: Iterable[int], wait: bool) -> None:
        self._note_update(changed := list(changed))
        self._local.finish_update(changed, wait)

    def finish_update_later(
        self, changed: Iterable[int], defer: Callable[[Callable[[], Transfer]], Transfer]
    ) -> None:
        self._note_update(changed := list(changed))
        self._local.finish_update_later(changed, defer)

    def move_weights(self, store: ShardStore, non_blocking: bool) -> None:
        self._local.move_weights(store, non_blocking)

    def sync_master(self, search: slice | None = WHOLE) -> None:
        local = self._local
        local.write_back_edits()
        self.master_is_behind |= local.master_is_behind
        local.master_is_behind = False
        super().sync_master(search)

    def _update_shard(self, mine: Tensor) -> bool:
        self._local.wait()  # a gather in flight reads the shard
        return super()._update_shard(mine)

    def _update_copies(self, values: Tensor, offset: int = 0) -> None:
        """Pass an edit on to the local tensors. Every rank has it whole, so none gathers."""
        for index, start in enumerate(self.layout.offsets):
            if offset <= start < offset + len(values):
                self._local.follow(index, values[start - offset :][self.local_spans[index]])
        self._pass_on_versions()
        self.owner.passes.edited.add((self.number, False))

    def note_edit_on_any_rank(self, of_rounded: bool) -> None:
        super().note_edit_on_any_rank(of_rounded)
        self.has_unchecked_edit = True

    def _bump_versions(self, changed: Iterable[int]) -> None:
        super()._bump_versions(changed)
        self._pass_on_versions()

    def _pass_on_versions(self) -> None:
        """Have autograd refuse a backward after an edit, but not after a read, as by a penalty."""
        before, self._passed_on = self._passed_on, list(map(version, self.version_aliases))
        if moved := [index for index, now in enumerate(self._passed_on) if now != before[index]]:
            self._local._bump_versions(moved)

    def _own_slice(self) -> Tensor:
        """Return a copy of this rank's pieces of the buffer, laid out as its shard."""
        assert self.full is not None
        mine = self.resources.device.zeros(self.layout.shard_numel, self.plan.dtype)
        for offset, piece in zip(self.layout.offsets, self.pieces, strict=True):
            mine[piece.in_shard].copy_(self.full[offset:][piece.in_parameter])
        return mine

    def _make_local(self, plan: UnitPlan, owner: "Runtime", resources: Resources) -> "LocalUnit":
        return LocalUnit(self, plan, owner, resources)

    def _strides_of(self, param: Tensor) -> tuple[int, ...]:
        """Row-major, whatever the model had, so that a local tensor is one range of the whole."""
        return torch.empty(param.shape, device="meta").stride()

    def _place(self, numel: int, secondary: int) -> Locations:
        return self._local.locations

    def _allocate_shard(self, numel: int) -> Shard:
        return self._local.shard


class LocalUnit(Unit):
    """This rank's local tensors of the parameters of a `SplitUnit`, its `whole`, in the same order.

    It is that unit's stand-in in the `UnitTable`. The gatherer and the saved-tensor hooks treat it
    as any unit. Its parameters are in no model, and their gradients are delivered to `whole`.
    """

    def __init__(
        self, whole: SplitUnit, plan: UnitPlan, owner: "Runtime", resources: Resources
    ) -> None:
        self.whole, self._is_trained = whole, plan.trainable
        plan = local_plan(plan, owner.resources.comm.topology, owner.settings)
        twins = [nn.Parameter(torch.empty(p.shape, device="meta")) for p in plan.parameters]
        super().__init__(next(owner.passes.unit_numbers), plan, twins, owner, resources)
        self.params = [nn.Parameter(resources.device.empty(0, plan.dtype), False) for _ in twins]

    def take_over(self) -> None:
        super().take_over()
        self.owner.stand_ins[self.number], self.owner.passes.owners[self.number] = self, self.owner
        for param in self.params:
            hook_gradient(param, post_accumulate_split_grad)

    def close(self) -> None:
        self.wait()
        self.owner.gatherer.forget(self)
        del self.owner.stand_ins[self.number], self.owner.passes.owners[self.number]
        self.num_params = 0
        for param in self.params:
            del vars(param)[INFO]

    @torch.no_grad()
    def follow(self, index: int, flat: Tensor) -> None:
        """Give the buffer, if any, the values that all ranks have written to the shards."""
        self.wait()
        self.edit_checksums.pop(index, None)
        if self.full is not None:
            self.full[self.layout.offsets[index] :][: len(flat)].copy_(flat)
            self._watch_for_edits()

    def _place(self, numel: int, secondary: int) -> Locations:
        return self.resources.stores.locator.place(numel, self.plan.persistent, self._is_trained)


@uncompiled
def post_accumulate_split_grad(param: nn.Parameter) -> None:
    """Like the hook of `hooks.py`, for a local tensor, and for the whole parameter too."""
    if (info := param_info(param)) is not None and (grad := take_local_grad(param)) is not None:
        unit, index = info
        whole = unit.whole if isinstance(unit, LocalUnit) else unit
        runtime, reducer = unit.owner, unit.owner.reducer
        if runtime.note_gradient():
            reducer.count_loss()
            reducer.put(reducer.gradient_of(whole), index, grad, reducer.correction())
            reducer.count_delivery(whole)
        else:
            reducer.inner.add(ParamInfo(whole, index), grad, runtime.passes.loss.prescale)


def runs_split(param: nn.Parameter) -> bool:
    """Return whether the running call of its layer holds a split parameter's local tensor."""
    info = param_info(param)
    return info is not None and info.unit.for_call() is not info.unit


def local_tensor(param: nn.Parameter) -> nn.Parameter:
    """Return the part of a split parameter that this rank computes with. It may be empty."""
    unit, index = known_info(param)
    local = unit.local.params[index]
    if local.requires_grad != param.requires_grad:
        local.requires_grad_(param.requires_grad)
    return local


@contextmanager
def local_tensors(layer: nn.Module) -> Iterator[None]:
    """Put the local tensors in the place of a layer's split parameters, for a `with` block."""
    swapped = [
        (vars(module)["_parameters"], name, param)
        for module in layer.modules()
        for name, param in module.named_parameters(recurse=False, remove_duplicate=False)
        if (info := param_info(param)) is not None and isinstance(info.unit, SplitUnit)
    ]
    try:
        for parameters, name, param in swapped:
            parameters[name] = local_tensor(param)
        yield
    finally:
        for parameters, name, param in swapped:
            parameters[name] = param
