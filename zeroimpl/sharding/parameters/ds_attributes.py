"""The attributes that DeepSpeed puts on a parameter at stage 3. The core reads none of them.

Libraries such as Transformers take `hasattr(param, "ds_id")` to mean that a parameter is sharded.

In DeepSpeed, `ds_tensor` is where a rank's weights are stored, so scripts free the GPU with

    param.ds_tensor.data = param.ds_tensor.data.to("cpu")

Here that part is a piece of a unit's shard, which may also have an fp32 master and a gathered copy.
So `ds_tensor` is a `LocalPiece`, a handle without memory of its own.
"""

import enum
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from zeroimpl.sharding.parameters.info import ParamInfo, known_info
from zeroimpl.sharding.parameters.metadata import is_metadata, is_no_op_move
from zeroimpl.sharding.parameters.on_demand import ShardedParam
from zeroimpl.sharding.parameters.placeholder import Source, placeholder
from zeroimpl.sharding.parameters.raw import point_at
from zeroimpl.torch_private import not_intercepted, tree_map

_READ_ONLY = (
    "ds_tensor can be read, and moved between the GPU and the host, but not changed. Use "
    "safe_set_local_fp32_param, or edit the parameter inside GatheredParameters."
)


class ZeroParamStatus(enum.Enum):
    """The values of `ds_status`. A parameter whose gather is in flight is `NOT_AVAILABLE` here."""

    AVAILABLE = 1
    NOT_AVAILABLE = 2
    INFLIGHT = 3


class DeepSpeedAttributes:
    """Mixed into `ManagedParam`. Below stage 3, each of these raises `AttributeError`."""

    __slots__ = ()

    @property
    def ds_id(self: Any) -> int:
        unit, index = _info_at_stage_3(self)
        return unit.number << 32 | index

    @property
    def ds_shape(self: Any) -> torch.Size:
        unit, index = _info_at_stage_3(self)
        return torch.Size(unit.plan.parameters[index].shape)

    @property
    def ds_numel(self: Any) -> int:
        return self.ds_shape.numel()

    @property
    def ds_status(self: Any) -> ZeroParamStatus:
        unit = _info_at_stage_3(self).unit
        released = isinstance(self, ShardedParam) and not unit.plan.persistent
        return ZeroParamStatus.NOT_AVAILABLE if released else ZeroParamStatus.AVAILABLE

    @property
    def ds_tensor(self: Any) -> Tensor:
        """This rank's piece, flat and read-only. Its length differs between ranks."""
        return LocalPiece.of(_info_at_stage_3(self))

    @property
    def partition_numel(self: Any) -> Callable[[], int]:
        """A function that returns how many of the elements a rank holds on average, rounded up."""
        ranks = _info_at_stage_3(self).unit.resources.comm.shard.size
        return lambda: -(-self.ds_numel // ranks)


def _info_at_stage_3(param: Tensor) -> ParamInfo:
    if (info := known_info(param)).unit.owner.stage != 3:
        raise AttributeError("Parameters have DeepSpeed's attributes only at stage 3.")
    return info


class LocalPiece(Tensor):
    """The value of `ds_tensor`: a handle on this rank's piece of a parameter.

    Reading it copies the current values. Assigning the same values on another device to its `.data`
    moves the shard. Anything that would change the values is an error.
    """

    info: ParamInfo

    @staticmethod
    def of(info: ParamInfo) -> "LocalPiece":
        handle: Any = _placeholder(info)
        handle.__class__, handle.info = LocalPiece, info
        return handle

    @property
    def data(self) -> Tensor:
        return LocalPiece.of(self.info)

    @data.setter
    def data(self, value: Tensor) -> None:
        if isinstance(value, LocalPiece) and value.info == self.info:
            return
        stored = _read(self.info)
        alike = (value.shape, value.dtype) == (stored.shape, stored.dtype)
        if not alike or not torch.equal(_bytes(value.to(stored.device)), _bytes(stored)):
            raise RuntimeError(_READ_ONLY)
        unit = self.info.unit
        unit.owner.move(self.info, to_host=unit.resources.device.is_offloaded(value))
        point_at([self], [_placeholder(self.info)])

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs, first = kwargs or {}, args[0] if args else None
        if isinstance(first, LocalPiece):
            if is_metadata(func):
                with not_intercepted():
                    return func(*args, **kwargs)
            if is_no_op_move(func, args, kwargs):
                return first
            name = getattr(func, "__name__", "")
            if name == "__setitem__" or (name.endswith("_") and not name.endswith("__")):
                raise RuntimeError(_READ_ONLY)
        args, kwargs = tree_map(_with_values, (args, kwargs))
        return func(*args, **kwargs)

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(_with_values(self))

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self.clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.clone().__reduce_ex__(protocol)


def _placeholder(info: ParamInfo) -> Tensor:
    """Return a placeholder with the piece's length, on the device where the shard is stored."""
    unit, index = info
    device = torch.device("cpu") if unit.weights_store.on_host else unit.resources.device.where
    source = Source(partial(_read_only_copy, info, device))
    return placeholder([unit.pieces[index].length], [1], unit.plan.dtype, device, source)


def _read(info: ParamInfo) -> Tensor:
    """Return a copy of the piece on the device, including any edits of the gathered parameter."""
    unit, index = info
    span = unit.pieces[index].in_shard
    unit.wait()
    unit.sync_master(span)
    piece = unit.shard.read(span)
    unit.resources.stores.check()
    return piece


def _read_only_copy(info: ParamInfo, device: torch.device) -> Tensor:
    """Return the piece as an inference tensor, which torch refuses to edit, even through a view."""
    piece = _read(info)
    with torch.inference_mode():
        return piece.to(device, copy=True)


def _with_values(leaf: Any) -> Any:
    return _read_only_copy(leaf.info, leaf.device) if isinstance(leaf, LocalPiece) else leaf


def _bytes(tensor: Tensor) -> Tensor:
    return tensor.clone(memory_format=torch.contiguous_format).view(torch.uint8)
