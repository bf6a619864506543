"""Where a gathered unit's parameters point: into the unit's buffer, or at memory outside it.

In an ordinary step, `_bind` makes all parameters views of the buffer, and `is_aliased` finds no
other user of it. The rest of this file is for scripts that keep aliases of weights.

Note [Aliases]
    In plain PyTorch, `p.data`, `p.detach()` and views of `p` see its updates and can edit it. After
    `p.data = other`, that is true of `other`, while the earlier aliases keep the old values. Three
    rules give the same behaviour here. All rest on counting the users of a storage.

    - A unit stays gathered while any tensor points into its buffer, and after a step it is gathered
      into the same buffer again. So a view costs the memory of its unit for as long as it lives.
    - A parameter that `p.data = other` has pointed elsewhere stays there while anything else uses
      that memory. It is then *external*: the unit copies it into the buffer to look for edits, and
      copies updates out to it.
    - Copying it in would overwrite any aliases of its old place in the buffer. If there may be
      some, the unit leaves the whole buffer to them and takes a new one. Its other parameters are
      then external too, until those aliases are gone.
"""

import weakref
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from zeroimpl.device.memory import outside_inference_mode, with_own_storage
from zeroimpl.sharding.parameters.aliasing import MemoryRange, is_in_shared_memory
from zeroimpl.sharding.parameters.raw import memory_of, point_at
from zeroimpl.sharding.plan import UnitPlan
from zeroimpl.sharding.shards import Resources, UnitShards
from zeroimpl.torch_private import storage_address, storage_users, without_overrides

if TYPE_CHECKING:
    from zeroimpl.sharding.unit import Unit

unit_at: dict[int, weakref.ref["Unit"]] = {}
"""The units that are gathered and not persistent, by the address of their buffer's storage."""


class MemoryClaim:
    """An external parameter's use of a storage.

    The claims on a storage are registered with it. So parameters that are separate parts of one
    tensor, as after `vector_to_parameters`, do not count each other as aliases.
    """

    def __init__(self, param: Tensor) -> None:
        with without_overrides():
            self._storage, self.extent = param.untyped_storage(), MemoryRange.of(param)
            self._is_cpu = param.is_cpu
            steps = zip(param.shape, param.stride(), strict=True)
            self._is_expanded = any(size > 1 and not stride for size, stride in steps)
        self._claims = vars(self._storage).setdefault("zeroimpl_claims", weakref.WeakSet())
        self._claims.add(self)

    def is_needed(self) -> bool:
        """Return whether anything could notice the parameter moving back into its unit."""
        if self._is_expanded:
            return False  # its elements overlap, so no update can be written to it
        if storage_users(self._storage) > 1 + len(self._claims):
            return True
        if self._is_cpu and self._storage.is_shared():
            return True
        _, start, stop = self.extent
        others = (claim.extent for claim in self._claims if claim is not self)
        return any(other.start < stop and start < other.stop for other in others)


class BoundUnit(UnitShards):
    """The layer of a `Unit` that has the parameters and the full buffer, and tracks aliases."""

    def __init__(
        self, number: int, plan: UnitPlan, params: Sequence[nn.Parameter], resources: Resources
    ) -> None:
        super().__init__(number, plan, params, resources)
        self.params = list(params)
        self.full: Tensor | None = self._whole.at_home() if plan.persistent else None
        """The whole flat buffer, or None while the unit is released."""
        self.external: dict[int, MemoryClaim] = {}
        """By position, the parameters whose memory is outside `full`."""
        self._bound = False
        """Whether all other parameters point into `full`, and not at placeholders."""
        self._persistent_views: list[Tensor] = []
        """What a persistent unit's parameters point at: parts of `full`, each with its own storage.
        """

    def is_aliased(self) -> bool:
        """Return whether another tensor, or another process, may share a parameter's memory."""
        if self.plan.persistent or self.external:
            return bool(self.external) or any(
                map(self._has_alias, range(len(self._persistent_views)))
            )
        return self._has_alias(0)

    def make_external(self, index: int) -> None:
        """Keep a parameter's memory apart from the shard, so that a tied one may write to it."""
        if index not in self.external:
            self._move_to_new_buffer()
            self._copy_in_external()

    def _bind(self) -> None:
        """Point the parameters into the buffer, and copy its values to the external ones."""
        self._point_at(self._views())
        self._bound = True
        if self.external:
            self._copy_out_external(self.external)

    def _point_at(self, tensors: Sequence[Tensor]) -> None:
        """Point each parameter that is not external at the tensor of its position."""
        params = self.params
        if self.external:
            inside = [index for index in range(len(params)) if index not in self.external]
            params, tensors = [params[i] for i in inside], [tensors[i] for i in inside]
        point_at(params, tensors)

    def _views(self) -> list[Tensor]:
        assert self.full is not None
        if not self.plan.persistent:
            return list(map(self.resources.pool.view_cache(self.full).__getitem__, self.geometry))
        if not self._persistent_views:
            self._persistent_views = [
                self._persistent_view(index) for index in range(len(self.params))
            ]
        return self._persistent_views

    def _persistent_view(self, index: int) -> Tensor:
        assert self.full is not None
        with outside_inference_mode():  # on the buffer's storage, saving one would save them all
            return with_own_storage(self.view(self.full, index))

    # External parameters

    def _point_elsewhere(self, index: int, memory: Tensor) -> None:
        """Point a parameter at `memory`, which makes it external unless that is its own place."""
        assert self.full is not None
        point_at([self.params[index]], [memory])
        self.external[index] = MemoryClaim(self.params[index])
        with without_overrides():
            if self._is_in_place(index):
                del self.external[index]
            elif storage_address(memory) == storage_address(self.full):
                self._copy_in_external()  # before autograd saves a reference to that place

    def _has_alias(self, index: int) -> bool:
        """Return whether a parameter's place in the buffer has users other than the unit's own.

        A buffer from the pool is one storage, so there an alias of any place counts for all.
        """
        assert self.full is not None
        if self.plan.persistent:
            inside = int(self._bound and index not in self.external)
            return storage_users(self._persistent_views[index].untyped_storage()) > 2 + inside
        inside = self._bound * (len(self.params) - len(self.external))
        return self.resources.pool.users(self.full) > 1 + inside or is_in_shared_memory(self.full)

    def _is_in_place(self, index: int) -> bool:
        """Return whether a parameter points at its own place in the buffer."""
        assert self.full is not None
        param, (shape, strides, offset) = self.params[index], self.geometry[index]
        address = self.full.data_ptr() + offset * self.full.itemsize
        return (param.data_ptr(), param.stride(), param.shape) == (address, strides, shape)

    def _displaced(self) -> list[int]:
        """Return the positions of the parameters that point anywhere else."""
        with without_overrides():
            return [index for index in range(len(self.params)) if not self._is_in_place(index)]

    @torch.no_grad()
    def _copy_in_external(self) -> None:
        """Copy external parameters into the buffer. Point those back at it that nothing shares."""
        self.external = {index: MemoryClaim(self.params[index]) for index in self._displaced()}
        if not self.external:
            return
        for index in self.external:
            self.require_shape(index)
        for index in self.external if self.plan.persistent else ():
            if is_in_shared_memory(self._persistent_views[index]):  # `share_memory_` has moved it
                self._persistent_views[index] = self._persistent_view(index)
        if any(map(self._has_alias, self.external)):
            self._move_to_new_buffer()
        assert self.full is not None
        with without_overrides():
            for index in self.external:
                self.view(self.full, index).copy_(self.params[index])
        self.external = {i: claim for i, claim in self.external.items() if claim.is_needed()}
        self._point_at(self._views())

    def require_shape(self, index: int) -> None:
        """If an operation such as `resize_` has changed a parameter's shape, undo it and raise."""
        param, plan = self.params[index], self.plan.parameters[index]
        if (shape := tuple(param.shape)) != plan.shape:
            self.external.pop(index, None)
            point_at([param], [self._views()[index]])
            raise RuntimeError(
                f"{plan.name} was given the shape {shape} in place, but an engine has it as "
                f"{plan.shape}. Change shapes before building the engine."
            )

    @torch.no_grad()
    def _copy_out_external(self, positions: Iterable[int]) -> None:
        for index in positions:
            assert self.full is not None
            memory_of(self.params[index]).copy_(self.view(self.full, index))

    def _move_to_new_buffer(self) -> None:
        """Leave the old buffer to its aliases. The parameters stay in it too, as external ones."""
        assert self.full is not None
        pool, old = self.resources.pool, self.full
        if self.plan.persistent:
            self.full = self._allocate_whole()
            self._persistent_views = [
                self._persistent_view(index) for index in range(len(self.params))
            ]
        else:
            self.full = pool.take(self.layout.numel, self.plan.dtype).zero_()
            unit_at[storage_address(self.full)] = unit_at.pop(storage_address(old))
            pool.abandon(old)
        self.external = {index: MemoryClaim(param) for index, param in enumerate(self.params)}
