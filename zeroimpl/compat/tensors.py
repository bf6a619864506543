"""Preparing a state dict for `torch.save`."""

from collections.abc import Mapping
from copy import copy
from typing import Any

import torch


def clone_tensors_for_torch_save(item: Any, device: torch.device | str = "cpu") -> Any:
    """Copy the tensors in nested lists, tuples and dicts. Tied weights share one copy."""
    copies: dict[Any, torch.Tensor] = {}

    def clone(value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            if (key := _identity(value)) not in copies:
                copies[key] = value.detach().to(device, copy=True)
            return copies[key]
        if isinstance(value, Mapping):
            cloned: Any = copy(value)
            cloned.update({key: clone(member) for key, member in value.items()})
            return cloned
        if isinstance(value, list | tuple):
            members = [clone(member) for member in value]
            return type(value)(*members) if hasattr(value, "_fields") else type(value)(members)
        return value

    return clone(item)


def _identity(tensor: torch.Tensor) -> Any:
    if type(tensor) is not torch.Tensor or tensor.layout is not torch.strided:
        return id(tensor)
    return tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()
