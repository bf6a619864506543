"""Where a gathered unit's parameters point: into its buffer, or elsewhere. See Note [Aliases]."""

import weakref
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from zeroimpl.device.memory import outside_inference_mode, with_own_storage
from zeroimpl.sharding.parameters.aliasing import Claim, is_in_shared_memory
from zeroimpl.sharding.parameters.raw import memory_of, point_at
from zeroimpl.sharding.plan import UnitPlan
from zeroimpl.sharding.shards import Resources, UnitShards
from zeroimpl.torch_private import storage_address, storage_users, without_overrides

if TYPE_CHECKING:
    from zeroimpl.sharding.unit import Unit

unit_at: dict[int, weakref.ref["Unit"]] = {}
"""The gathered units that will be released again, by the address of their buffer's storage."""


class BoundUnit(UnitShards):
    """The part of a `Unit` that owns its full buffer, and knows what else points into that."""

    def __init__(
        self, number: int, plan: UnitPlan, params: Sequence[nn.Parameter], resources: Resources
    ) -> None:
        super().__init__(number, plan, params, resources)
        self.params = list(params)
        self.full: Tensor | None = self._whole.at_home() if plan.persistent else None
        self.external: dict[int, Claim] = {}
        """By position, the parameters whose memory is not in `full`."""
        self._bound = False
        """Whether the others point into `full`, and not at placeholders."""
        self._own_views: list[Tensor] = []
        """What a persistent unit's parameters point at. Each has a storage of its own."""

    def is_aliased(self) -> bool:
        """Tell whether another tensor, or another process, may share a parameter's memory."""
        if self.plan.persistent or self.external:
            return bool(self.external) or any(map(self._has_alias, range(len(self._own_views))))
        return self._has_alias(0)

    def make_external(self, index: int) -> None:
        """Keep a parameter's memory apart from the shard, so that another unit may write to it."""
        if index not in self.external:
            self._move_to_new_buffer()
            self._follow_assignments()

    def _bind(self) -> None:
        self._point_at(self._views())
        self._bound = True
        if self.external:
            self._copy_out(self.external)

    def _point_at(self, tensors: Sequence[Tensor]) -> None:
        params = self.params
        if self.external:
            inside = [index for index in range(len(params)) if index not in self.external]
            params, tensors = [params[i] for i in inside], [tensors[i] for i in inside]
        point_at(params, tensors)

    def _views(self) -> list[Tensor]:
        assert self.full is not None
        if not self.plan.persistent:
            return list(map(self.resources.pool.view_cache(self.full).__getitem__, self.geometry))
        if not self._own_views:
            self._own_views = [self._own_view(index) for index in range(len(self.params))]
        return self._own_views

    def _own_view(self, index: int) -> Tensor:
        assert self.full is not None
        with outside_inference_mode():  # with the buffer's storage, saving one would save them all
            return with_own_storage(self.view(self.full, index))

    # External parameters

    def _point_elsewhere(self, index: int, memory: Tensor) -> None:
        assert self.full is not None
        point_at([self.params[index]], [memory])
        self.external[index] = Claim(self.params[index])
        with without_overrides():
            if self._is_in_place(index):
                del self.external[index]
            elif storage_address(memory) == storage_address(self.full):
                self._follow_assignments()  # before autograd takes a note of where it lies

    def _has_alias(self, index: int) -> bool:
        """Of a parameter's place in the buffer. In a pool's buffer, all places count as one."""
        assert self.full is not None
        if self.plan.persistent:
            inside = int(self._bound and index not in self.external)
            return storage_users(self._own_views[index].untyped_storage()) > 2 + inside
        inside = self._bound * (len(self.params) - len(self.external))
        return self.resources.pool.users(self.full) > 1 + inside or is_in_shared_memory(self.full)

    def _is_in_place(self, index: int) -> bool:
        """Tell whether a parameter points at its place in the buffer."""
        assert self.full is not None
        param, (shape, strides, offset) = self.params[index], self.geometry[index]
        address = self.full.data_ptr() + offset * self.full.itemsize
        return (param.data_ptr(), param.stride(), param.shape) == (address, strides, shape)

    def _strays(self) -> list[int]:
        with without_overrides():
            return [index for index in range(len(self.params)) if not self._is_in_place(index)]

    @torch.no_grad()
    def _follow_assignments(self) -> None:
        """Copy external parameters into the buffer, and take back those that nothing shares."""
        self.external = {index: Claim(self.params[index]) for index in self._strays()}
        if not self.external:
            return
        for index in self.external:
            self.require_shape(index)
        for index in self.external if self.plan.persistent else ():
            if is_in_shared_memory(self._own_views[index]):  # it has moved with the parameter
                self._own_views[index] = self._own_view(index)
        if any(map(self._has_alias, self.external)):
            self._move_to_new_buffer()
        assert self.full is not None
        with without_overrides():
            for index in self.external:
                self.view(self.full, index).copy_(self.params[index])
        self.external = {
            index: claim for index, claim in self.external.items() if claim.is_needed()
        }
        self._point_at(self._views())

    def require_shape(self, index: int) -> None:
        """Take back a change of shape, such as that of `resize_` or `squeeze_`, and raise."""
        param, plan = self.params[index], self.plan.parameters[index]
        if (shape := tuple(param.shape)) != plan.shape:
            self.external.pop(index, None)
            point_at([param], [self._views()[index]])
            raise RuntimeError(
                f"{plan.name} was given the shape {shape} in place, but an engine has it as "
                f"{plan.shape}. Change shapes before building the engine."
            )

    @torch.no_grad()
    def _copy_out(self, positions: Iterable[int]) -> None:
        for index in positions:
            assert self.full is not None
            memory_of(self.params[index]).copy_(self.view(self.full, index))

    def _move_to_new_buffer(self) -> None:
        """Leave the old buffer to its aliases. All parameters are then external."""
        assert self.full is not None
        pool, old = self.resources.pool, self.full
        if self.plan.persistent:
            self.full = self._allocate_whole()
            self._own_views = [self._own_view(index) for index in range(len(self.params))]
        else:
            self.full = pool.take(self.layout.numel, self.plan.dtype).zero_()
            unit_at[storage_address(self.full)] = unit_at.pop(storage_address(old))
            pool.abandon(old)
        self.external = {index: Claim(param) for index, param in enumerate(self.params)}
