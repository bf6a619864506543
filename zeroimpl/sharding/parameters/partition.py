"""`param.ds_tensor`: this rank's piece of a parameter at stage 3.

In DeepSpeed that tensor is where the weights are stored, so a script frees the GPU with

    param.ds_tensor.data = param.ds_tensor.data.to("cpu")

Here the piece is a run of a unit's shard, which may have an fp32 master and a gathered copy. So
`ds_tensor` is a handle without memory of its own. Reading it copies the current values, the
assignment above moves the shard, and anything that would change the values is an error.
"""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from zeroimpl.sharding.parameters.metadata import is_metadata, is_no_op_move
from zeroimpl.sharding.parameters.placeholder import Source, placeholder
from zeroimpl.torch_private import not_intercepted, without_overrides

if TYPE_CHECKING:
    from zeroimpl.sharding.parameters.info import ParamInfo

_READ_ONLY = (
    "ds_tensor can be read, and moved between the GPU and the host, but not changed. Use "
    "safe_set_local_fp32_param, or edit the parameter inside GatheredParameters."
)


class LocalPiece(Tensor):
    info: "ParamInfo"

    @staticmethod
    def of(info: "ParamInfo") -> "LocalPiece":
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
        with without_overrides():
            Tensor.data.__set__(self, _placeholder(self.info))  # type: ignore[attr-defined]

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs, first = kwargs or {}, args[0] if args else None
        if is_metadata(func) and isinstance(first, LocalPiece):
            with not_intercepted():
                return func(*args, **kwargs)
        if isinstance(first, LocalPiece):
            if is_no_op_move(func, args, kwargs):
                return first
            if _is_in_place(func):
                raise RuntimeError(_READ_ONLY)
        return func(*_with_values(args), **{k: _with_values(v) for k, v in kwargs.items()})

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(_with_values(self))

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self.clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.clone().__reduce_ex__(protocol)


def _placeholder(info: "ParamInfo") -> Tensor:
    """Return one with the piece's length, on the side where the shard lies."""
    unit, index = info
    device = torch.device("cpu") if unit.weights_store.on_host else unit.resources.device.where
    source = Source(partial(_read_only_copy, info, device))
    return placeholder([unit.pieces[index].length], [1], unit.plan.dtype, device, source)


def _read(info: "ParamInfo") -> Tensor:
    """Return a copy of the piece on the device, with any edits of the gathered parameter."""
    unit, index = info
    span = unit.pieces[index].in_shard
    unit.wait()
    unit.sync_master(span)
    piece = unit.shard.read(span)
    unit.resources.stores.check()
    return piece


def _read_only_copy(info: "ParamInfo", device: torch.device) -> Tensor:
    """torch refuses edits of inference tensors, even through views."""
    piece = _read(info)
    with torch.inference_mode():
        return piece.to(device, copy=True)


def _with_values(value: Any) -> Any:
    """Replace handles by copies."""
    if isinstance(value, LocalPiece):
        return _read_only_copy(value.info, value.device)
    return type(value)(map(_with_values, value)) if type(value) in (list, tuple) else value


def _is_in_place(func: Callable[..., Any]) -> bool:
    name = getattr(func, "__name__", "")
    return name == "__setitem__" or (name.endswith("_") and not name.endswith("__"))


def _bytes(tensor: Tensor) -> Tensor:
    return tensor.clone(memory_format=torch.contiguous_format).view(torch.uint8)
