"""`InitRuntime`: the owner of sharded parameters that no engine has taken yet.

`zero.Init` and `load_safetensors` put parameters here. Each is a frozen unit of its own, so that it
can be cast, resized, discarded or handed to an engine without regard to its neighbours. There are
no module hooks, so every use of a weight is an on-demand gather.
"""

import sys
import weakref
from collections.abc import Callable, Iterable
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from zeroimpl.config import Config
from zeroimpl.config.offload import Aio, OffloadParam
from zeroimpl.config.schema import ZeroOptimization
from zeroimpl.device.device import Device
from zeroimpl.device.heap import trim_heap
from zeroimpl.schedule.agreement import agree
from zeroimpl.schedule.passes import PassManager
from zeroimpl.sharding.adapters.base import SMALL_PART, adapter_of, plain_tensors
from zeroimpl.sharding.adapters.wrappers import WrapperHandle, is_wrapper
from zeroimpl.sharding.parameters.classes import Classes, ManagedParam, move_out
from zeroimpl.sharding.parameters.info import name_of, param_info
from zeroimpl.sharding.parameters.placeholder import has_copies
from zeroimpl.sharding.parameters.raw import (
    checksum,
    dense_strides,
    hook_gradient,
    point_at,
    set_local_grad,
)
from zeroimpl.sharding.plan import ParameterPlan, UnitPlan
from zeroimpl.sharding.runtime import Runtime
from zeroimpl.sharding.unit import Unit
from zeroimpl.storage.locations import Location
from zeroimpl.storage.pool import BufferPool
from zeroimpl.torch_private import uncompiled
from zeroimpl.zero.accessors import sharded_info
from zeroimpl.zero.stacks import as_initialiser, empty_slices, is_stack


class InitUnit(Unit):
    """A unit whose parameter also has the methods of `_CopyHooks` and `_SlicedInitialisers`."""

    def take_over(self) -> None:
        super().take_over()
        self._classes = [_with_hooks(classes) for classes in self._classes]
        for param, classes in zip(self.params, self._classes, strict=True):
            param.__class__ = classes.sharded

    def write_slice(self, first: int, values: Tensor) -> None:
        """Keep what falls in this rank's piece of some flat values, which start at `first`."""
        piece = self.pieces[0].in_parameter
        start, stop = max(first, piece.start), min(first + len(values), piece.stop)
        if start < stop:
            to_shard = self.pieces[0].in_shard.start - piece.start
            span = slice(start + to_shard, stop + to_shard)
            self.shard.write(values[start - first : stop - first], span)

    @torch.no_grad()
    def initialise(self, fill: Callable[[Tensor], object]) -> None:
        """Like `write`, for a released stack whose values `fill` makes: see Note [Stacks]."""
        checksums: Any = 0
        for first, values in empty_slices(self.numel, self.plan.dtype, self.resources.device):
            fill(values)
            self.write_slice(first, values)
            checksums += checksum(values, first)
        self.edit_checksums[0] = checksums
        self._lost_edits.clear()
        self._unverified.add(0)
        self._bump_versions([0])


class _CopyHooks:
    """Notices when a new parameter is made from this one, which no registration hook reports."""

    __slots__ = ()

    def __deepcopy__(self: Any, memo: dict[int, Any]) -> nn.Parameter:
        """Report the copy now: `nn.TransformerEncoder` copies all layers before it adds any."""
        copy = super().__deepcopy__(memo)  # type: ignore[misc]
        info: Any = param_info(self)
        if (on_copy := info.unit.owner.on_copy) is not None:
            on_copy(name_of(info), copy)
        return copy

    def detach(self: Any) -> Tensor:
        """Support `nn.Parameter(weight)`, as in `weight_norm`, which calls this method.

        That constructor insists on a result of the parameter's own class. The two parameters are
        meant to share their memory, so this one leaves its unit and becomes whole again.
        """
        if sys._getframe(1).f_code is not nn.Parameter.__new__.__code__:
            return super().detach()  # type: ignore[misc]
        move_out(self, self.data.clone())
        twin = nn.Parameter(self.data, requires_grad=False)
        twin.__class__ = type(self)
        return twin


class _SlicedInitialisers:
    """Runs an element-wise initialiser of a sharded stack without a gather."""

    __slots__ = ()

    @classmethod
    @uncompiled
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if (call := as_initialiser(func, args, kwargs or {})) is not None:
            owner = sharded_info(call[0]).unit.owner
            if isinstance(owner, InitRuntime) and owner.initialise_in_slices(*call):
                return call[0]
        return super().__torch_function__(func, types, args, kwargs)  # type: ignore[misc]


@cache
def _with_hooks(classes: Classes) -> Classes:
    name = classes.gathered.__name__
    sharded = type(name, (_CopyHooks, _SlicedInitialisers, classes.sharded), {})
    return Classes(type(name, (_CopyHooks, classes.gathered), {}), sharded)


class InitRuntime(Runtime):
    """A stage 3 `Runtime` with no model, whose units come and go one parameter at a time.

    The parameters keep it alive. A parameter comes through `shard` or `add_parameter`, and leaves
    through `forget` when an engine takes it. Build it on every rank, with a config from
    `init_config`.
    """

    def __init__(self, passes: PassManager, device: Device, config: Config) -> None:
        # A unit lives only as long as its parameter, since tying weights discards parameters.
        units: weakref.WeakValueDictionary[int, Unit] = weakref.WeakValueDictionary()
        super().__init__(passes, device, config, pool=_PoolWithoutSpares(device), units=units)
        self.offload = config.zero_optimization.offload_param
        if self.offload.device == "nvme":
            disk = Location("disk", directory=self.offload.nvme_path)
            agree(passes, "opening the swap file", lambda: (self.resources.stores[disk], {}))
        self.on_copy: Callable[[str, nn.Parameter], None] | None = None
        """If set, it is called with the name and the copy whenever a parameter is deep-copied."""
        self._guards: dict[int, RemovableHandle | None] = {}
        """By unit, the hook that raises if a backward reaches the parameter."""
        self._built_on_gpu: set[int] = set()
        """The units of the stacks that must be initialised whole: see Note [Stacks]."""

    def shard(self, name: str, param: nn.Parameter, value: Tensor) -> Unit:
        """Shard a parameter with rank 0's `value`. It broadcasts, so call it after a barrier."""
        self.resources.pool.clear()
        unit = self.add_parameter(name, param, value)
        flat, device = unit.flatten(0, value), self.resources.device
        if not is_stack(value):
            whole = flat.to(device.where).contiguous()
            self.resources.comm.broadcast(whole, source=0)
            unit.write_piece(0, whole[unit.pieces[0].in_parameter])
            return unit
        if not value.is_cpu:
            self._built_on_gpu.add(unit.number)
        for first, values in empty_slices(len(flat), flat.dtype, device):
            self.resources.comm.broadcast(values.copy_(flat[first:][: len(values)]), source=0)
            unit.write_slice(first, values)
        return unit

    def initialise_in_slices(self, param: Tensor, fill: Callable[[Tensor], object]) -> bool:
        """Fill a stack that is not in memory, and return whether the parameter is such a one."""
        unit = sharded_info(param).unit
        if not is_stack(param) or unit.number in self._built_on_gpu or self.in_pass():
            return False
        self.gatherer.release_on_demand()
        if not isinstance(unit, InitUnit) or unit.full is not None:
            return False
        self.check_weights()
        self.passes.catch_up()
        unit.initialise(fill)
        return True

    def shard_alike(self, name: str, param: nn.Parameter) -> Unit:
        """Shard a parameter whose value is the same on all ranks. Only one piece of it is read."""
        value = param.detach()
        unit = self.add_parameter(name, param, value)
        unit.write_piece(0, unit.flatten(0, value)[unit.pieces[0].in_parameter])
        return unit

    def shard_packed(self, name: str, layer: nn.Module, weight: nn.Parameter) -> None:
        """Shard a quantized weight's parts with rank 0's values. Call it after a barrier.

        Small parts stay whole, as they do in an engine: see Note [Parts].
        """
        adapter, where = adapter_of(weight), self.resources.device.where
        assert adapter is not None
        adapter.prepare(layer, weight)
        large = _large_parts(weight)
        for part_name, part in list(plain_tensors(weight, name)):
            if param_info(part) is not None:
                continue
            if any(part is other for other in large):
                self.shard(part_name, part, part.detach())
            elif part.numel():
                value = part.detach().to(where, copy=True, memory_format=torch.contiguous_format)
                self.resources.comm.broadcast(value.view(-1), source=0)
                point_at([part], [value])
        if is_wrapper(weight):
            WrapperHandle(weight, where, gathers=True)  # for good, or until an engine's is removed

    def add_parameter(self, name: str, param: nn.Parameter, like: Tensor) -> InitUnit:
        """Give a parameter a unit whose shard is zeros, with the layout and dtype of `like`.

        A parameter that is here already keeps its unit's number, by which the ranks know it.
        """
        info = param_info(param)
        number = next(self.passes.unit_numbers) if info is None else info.unit.number
        described = ParameterPlan(name, tuple(like.shape), like.dtype, trainable=False)
        twin = nn.Parameter(_on_meta(like, like.dtype), requires_grad=False)
        twin.__class__ = param.original if isinstance(param, ManagedParam) else type(param)
        unit = InitUnit(number, UnitPlan(name, (described,), ()), [twin], self, self.resources)
        unit.params = [param]  # the twin has only supplied the strides and the class
        if param.is_meta:
            leave_meta(param, self.resources.device.empty(0, like.dtype))
        unit.take_over()
        self.units[number], self.passes.owners[number] = unit, self
        self._guards[number] = hook_gradient(param, _refuse_gradient)
        return unit

    def cast(self, param: nn.Parameter, dtype: torch.dtype) -> None:
        """Change a parameter's dtype without communication: the layout counts elements."""
        info = sharded_info(param)
        if dtype != param.dtype:
            self.resources.pool.clear()
            unit = self.add_parameter(name_of(info), param, _on_meta(param, dtype))
            unit.shard.copy_from(info.unit.shard)

    def share_shard(self, param: nn.Parameter, other: nn.Parameter) -> None:
        """Let a new parameter take the place of `other`, which the model no longer has."""
        info = sharded_info(other)
        self.gatherer.release_all()
        unit = self.add_parameter(name_of(info), param, _on_meta(other, other.dtype))
        unit.shard = info.unit.shard

    def free_memory(self) -> None:
        """Release the gathered units, unless a view may still edit one, and free idle buffers."""
        self.gatherer.release_on_demand()
        self.resources.stores.settle()
        self.resources.stores.free_buffers()
        self.resources.stores.staging.clear()
        self.resources.pool.clear()

    # What the parameters ask of their owner

    def replace(self, param: nn.Parameter, value: Tensor) -> None:
        """Handle `param.data = value` with another shape or dtype, by sharding the new value."""
        info = sharded_info(param)
        name = name_of(info)
        if has_copies(info.unit.placeholders[info.position], param):
            info.unit.leave_to_aliases(info.position, param.data)

        def check() -> tuple[Tensor, dict[str, str]]:
            allowed = nn.Parameter(value.detach(), param.requires_grad)  # raises for integers
            return allowed.detach(), {f"the new data of {name}": describe(value)}

        checked = agree(self.passes, "changing the shape or dtype of a sharded parameter", check)
        if value.numel():
            self.shard(name, param, checked)
        else:
            move_out(param, checked)

    def forget(self, param: nn.Parameter, value: Tensor) -> None:
        if (guard := self._guards.pop(sharded_info(param).unit.number, None)) is not None:
            guard.remove()
        super().forget(param, value)

    def exclusive_parameters(self) -> Iterable[nn.Parameter]:
        """Return none, since an engine may take any subset of these parameters."""
        return ()

    def close(self) -> None:
        """Stay open when the last parameter has left, since more may come."""


def init_config(offload: OffloadParam, aio: Aio) -> Config:
    """Return the config of an `InitRuntime` that keeps its shards where `offload` says."""
    if offload.device == "nvme" and offload.nvme_path is None:
        raise ValueError(
            'Weights on "nvme" need a config with zero_optimization.offload_param.nvme_path.'
        )
    return Config(zero_optimization=ZeroOptimization(stage=3, offload_param=offload), aio=aio)


def can_shard(param: Tensor) -> bool:
    """Tell whether a parameter is a plain dense tensor with at least one element."""
    ordinary = type(param).__torch_dispatch__ is Tensor.__torch_dispatch__
    if nn.parameter.is_lazy(param) or not ordinary:
        return False
    return param.layout is torch.strided and not param.is_quantized and param.numel() > 0


def is_packed(param: Tensor) -> bool:
    """Tell whether a weight has been quantized. Until then, bitsandbytes' are plain parameters."""
    adapter = adapter_of(param)
    if adapter is None or param.is_meta:
        return False
    return bool(adapter.parts(param)) or not param.is_floating_point()


def has_whole_parts(weight: Tensor) -> bool:
    """Tell whether `shard_packed` has anything left to do for a quantized weight."""
    return any(param_info(part) is None for part in _large_parts(weight))


def _large_parts(weight: Tensor) -> list[Tensor]:
    """Return the parts to shard. The first always is, so that a tiny weight too is taken once."""
    parts = [part for _, part in plain_tensors(weight) if can_shard(part)]
    return parts[:1] + [part for part in parts[1:] if part.numel() > SMALL_PART]


def describe(tensor: Tensor) -> str:
    """Describe the shape, strides and dtype, which must be equal on all ranks to shard a tensor."""
    if is_packed(tensor):
        return "; ".join(f"{n} {_layout(part)}".strip() for n, part in plain_tensors(tensor))
    return _layout(tensor)


def _layout(tensor: Tensor) -> str:
    order = "" if tensor.is_contiguous() else f" with strides {dense_strides(tensor)}"
    return f"{tuple(tensor.shape)}{order}, {tensor.dtype}"


def leave_meta(param: nn.Parameter, value: Tensor) -> None:
    """Do `param.data = value`, which torch refuses for a parameter on the meta device."""
    real = nn.Parameter(value, param.requires_grad)
    real.__class__ = type(param)
    vars(real).update(vars(param))
    torch.utils.swap_tensors(param, real)


def _on_meta(like: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.empty_strided(like.shape, like.stride(), dtype=dtype, device="meta")


def _refuse_gradient(param: nn.Parameter) -> None:
    set_local_grad(param, None)
    raise RuntimeError(
        f"{name_of(sharded_info(param))} is sharded but in no engine, so nothing would average its "
        "gradient over the ranks. Pass the model to ZeroEngine before training, or freeze it with "
        "requires_grad_(False)."
    )


class _PoolWithoutSpares(BufferPool):
    """Frees each buffer at once, since memory matters more than time while a model is built."""

    def give(self, buffer: Tensor) -> None:
        super().give(buffer)
        super().clear()

    def take(self, numel: int, dtype: torch.dtype) -> Tensor:
        self.clear()
        return super().take(numel, dtype)

    def clear(self) -> None:
        super().clear()
        trim_heap()  # gives back the holes that freed whole tensors leave between the shards
