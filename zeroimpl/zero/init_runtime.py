"""The depot: the runtime that keeps sharded parameters until an engine takes them.

Every parameter is a frozen unit of its own, so that it can be cast, resized, discarded or handed
over without regard to its neighbours. There are no module hooks, and every use is a touch.

Parameters made from a parameter in the depot. No registration hook sees them come.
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
from zeroimpl.device.memory import trim_heap
from zeroimpl.schedule.agreement import agree
from zeroimpl.schedule.passes import PassManager
from zeroimpl.sharding.parameters.classes import Classes, ManagedParam, move_out
from zeroimpl.sharding.parameters.info import ParamInfo, name_of, param_info
from zeroimpl.sharding.parameters.placeholder import has_copies
from zeroimpl.sharding.parameters.raw import dense_strides, set_local_grad
from zeroimpl.sharding.plan import ParameterPlan, UnitPlan
from zeroimpl.sharding.runtime import Runtime, hook_gradient
from zeroimpl.sharding.unit import Unit
from zeroimpl.storage.placement import Location
from zeroimpl.storage.pool import BufferPool


class InitUnit(Unit):
    """A unit whose parameters notice being copied."""

    def take_over(self) -> None:
        super().take_over()
        self._classes = [_noticing(classes) for classes in self._classes]
        for param, classes in zip(self.params, self._classes, strict=True):
            param.__class__ = classes.sharded


class _Noticing:
    __slots__ = ()

    def __deepcopy__(self: Any, memo: dict[int, Any]) -> nn.Parameter:
        """`nn.TransformerEncoder` copies all its layers before it registers the first."""
        copy = super().__deepcopy__(memo)  # type: ignore[misc]
        info: Any = param_info(self)
        info.unit.owner.copied(info, copy)
        return copy

    def detach(self: Any) -> Tensor:
        """`nn.Parameter(weight)`, as in `weight_norm`, insists on the class of a plain parameter.

        The two are meant to share their memory, so this one becomes whole again.
        """
        if sys._getframe(1).f_code is not nn.Parameter.__new__.__code__:
            return super().detach()  # type: ignore[misc]
        move_out(self, self.data.clone())
        twin = nn.Parameter(self.data, requires_grad=False)
        twin.__class__ = type(self)
        return twin


@cache
def _noticing(classes: Classes) -> Classes:
    return Classes(*(type(base.__name__, (_Noticing, base), {}) for base in classes))


class InitRuntime(Runtime):
    def __init__(self, passes: PassManager, device: Device, config: Config) -> None:
        """`config` comes from `depot_config`. Call this on every rank."""
        # A unit lives as long as its parameter: building a model discards some, to tie others.
        units: weakref.WeakValueDictionary[int, Unit] = weakref.WeakValueDictionary()
        super().__init__(passes, device, config, pool=_PoolWithoutSpares(device), units=units)
        self.offload = config.zero_optimization.offload_param
        if self.offload.device == "nvme":
            disk = Location("disk", directory=self.offload.nvme_path)
            agree(passes, "opening the swap file", lambda: (self.resources.stores[disk], {}))
        self.on_copy: Callable[[str, nn.Parameter], None] | None = None
        """Called with a name and each deep copy of a parameter."""
        self._guards: dict[int, RemovableHandle | None] = {}

    def shard(self, name: str, param: nn.Parameter, value: Tensor) -> Unit:
        """Shard a parameter with rank 0's `value`. The ranks must have just met."""
        self.resources.pool.clear()
        unit = self.admit(name, param, value)
        whole = unit.flatten(0, value).to(self.resources.device.where).contiguous()
        self.resources.comm.broadcast(whole, source=0)
        unit.write_piece(0, whole[unit.pieces[0].in_parameter])
        return unit

    def admit(self, name: str, param: nn.Parameter, like: Tensor) -> Unit:
        """Give a parameter a shard of zeros, for the shape, strides and dtype of `like`.

        One that is here already keeps its number, by which the ranks know it.
        """
        info = param_info(param)
        number = next(self.passes.unit_numbers) if info is None else info.unit.number
        described = ParameterPlan(name, tuple(like.shape), like.dtype, trainable=False)
        twin = nn.Parameter(_on_meta(like, like.dtype), requires_grad=False)
        twin.__class__ = param.original if isinstance(param, ManagedParam) else type(param)
        unit = InitUnit(number, UnitPlan(name, (described,), ()), [twin], self, self.resources)
        unit.params = [param]  # the twin only lent its strides and class
        if param.is_meta:
            leave_meta(param, self.resources.device.empty(0, like.dtype))
        unit.take_over()
        self.units[number], self.passes.owners[number] = unit, self
        self._guards[number] = hook_gradient(param, _refuse_gradient)
        return unit

    def cast(self, param: nn.Parameter, dtype: torch.dtype) -> None:
        """Change a parameter's dtype without communication: the layout counts elements."""
        info = param_info(param)
        assert info is not None
        if dtype != param.dtype:
            self.resources.pool.clear()
            self.admit(name_of(info), param, _on_meta(param, dtype)).shard.copy_from(
                info.unit.shard
            )

    def tidy(self) -> None:
        """Release what has been touched, unless a view may still edit it, and free memory."""
        self.gatherer.release_on_demand()
        self.resources.stores.settle()
        self.resources.stores.staging.clear()
        self.resources.pool.clear()

    # As the keeper of its parameters

    def replace(self, param: nn.Parameter, value: Tensor) -> None:
        info = param_info(param)
        assert info is not None
        name = name_of(info)
        if has_copies(info.unit.placeholders[info.position], param):
            info.unit.leave_to_aliases(info.position, param.data)

        def check() -> tuple[Tensor, dict[str, str]]:
            allowed = nn.Parameter(value.detach(), param.requires_grad)  # integers have no gradient
            return allowed.detach(), {f"the new data of {name}": describe(value)}

        checked = agree(self.passes, "changing the shape or dtype of a sharded parameter", check)
        if value.numel():
            self.shard(name, param, checked)
        else:
            move_out(param, checked)

    def copied(self, info: ParamInfo, copy: nn.Parameter) -> None:
        if self.on_copy is not None:
            self.on_copy(name_of(info), copy)

    def forget(self, param: nn.Parameter, value: Tensor) -> None:
        info = param_info(param)
        assert info is not None
        if (guard := self._guards.pop(info.unit.number, None)) is not None:
            guard.remove()
        super().forget(param, value)

    def exclusive_parameters(self) -> Iterable[nn.Parameter]:
        return ()

    def close(self) -> None:
        """An empty depot stays open, since more parameters may come."""


def depot_config(offload: OffloadParam, aio: Aio) -> Config:
    if offload.device == "nvme" and offload.nvme_path is None:
        raise ValueError(
            'Weights on "nvme" need a config with zero_optimization.offload_param.nvme_path.'
        )
    return Config(zero_optimization=ZeroOptimization(stage=3, offload_param=offload), aio=aio)


def can_shard(param: Tensor) -> bool:
    """Tell whether a parameter has elements, and can lie in a flat buffer."""
    ordinary = type(param).__torch_dispatch__ is Tensor.__torch_dispatch__
    if nn.parameter.is_lazy(param) or not ordinary:
        return False
    return param.layout is torch.strided and not param.is_quantized and param.numel() > 0


def describe(tensor: Tensor) -> str:
    """Say what decides where a tensor's elements lie in the shards."""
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
    info = param_info(param)
    assert info is not None
    set_local_grad(param, None)
    raise RuntimeError(
        f"{name_of(info)} is sharded but in no engine, so nothing would average its gradient over "
        "the ranks. Pass the model to ZeroEngine before training, or freeze it with "
        "requires_grad_(False)."
    )


class _PoolWithoutSpares(BufferPool):
    """Recycling saves time, and while a model is built only memory matters."""

    def give(self, buffer: Tensor) -> None:
        super().give(buffer)
        super().clear()

    def take(self, numel: int, dtype: torch.dtype) -> Tensor:
        self.clear()
        return super().take(numel, dtype)

    def clear(self) -> None:
        super().clear()
        trim_heap()  # of the holes that whole tensors leave between shards
