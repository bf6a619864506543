"""The smaller functions of `deepspeed.zero` and `deepspeed.utils` that clients import.

Several do little or nothing here, because zeroimpl gathers a parameter wherever it is used: see
Note [On-demand gathers].
"""

import enum
import io
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager
from copy import copy
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from zeroimpl.checkpoint.contents import Checkpoint
from zeroimpl.checkpoint.objects import encode
from zeroimpl.checkpoint.opening import open_alone
from zeroimpl.torch_private import tree_map
from zeroimpl.zero import accessors
from zeroimpl.zero.gathered import GatheredParameters


class OffloadDeviceEnum(str, enum.Enum):
    none = "none"
    cpu = "cpu"
    nvme = "nvme"


def register_external_parameter(module: nn.Module, parameter: nn.Parameter) -> None:
    """Only check the arguments: any module may use any parameter without declaring it."""
    if not isinstance(module, nn.Module) or not isinstance(parameter, nn.Parameter):
        raise TypeError(
            f"Expected a module and a parameter, but got a {type(module).__name__} and a "
            f"{type(parameter).__name__}."
        )


unregister_external_parameter = register_external_parameter


def zero_wrapper_for_fp_tensor_constructor(
    fn: Callable[..., Any], *args: Any, **kwargs: Any
) -> Callable[..., Any]:
    """Return `fn`. Transformers swaps this to unpatch torch's constructors; `Init` patches none."""
    return fn


@contextmanager
def unwrap_model_for_generation(model: nn.Module) -> Iterator[None]:
    """Keep all weights gathered, so that each rank can generate without its peers."""
    with GatheredParameters(model.parameters()):
        yield


def safe_get_full_fp32_param(param: Tensor) -> Tensor | None:
    """Return the master weight, or None for a frozen parameter.

    DeepSpeed keeps masters only of what it trains, and its scripts take None to mean "frozen". The
    getters of `zeroimpl.utils` return the weight instead, since a frozen EMA has masters too.
    """
    return accessors.safe_get_full_fp32_param(param) if param.requires_grad else None


def safe_get_local_fp32_param(param: Tensor) -> Tensor | None:
    """Return this rank's piece of the master weight, or None for a frozen parameter."""
    return accessors.safe_get_local_fp32_param(param) if param.requires_grad else None


def get_optim_files(checkpoint_dir: str | os.PathLike[str]) -> list[io.BytesIO]:
    """Return one in-memory file that holds only the stage.

    Lightning's checkpoint converter asks this function and the next for the paths of DeepSpeed's
    pickles, and passes them to `torch.load`. zeroimpl writes no such files, so the converter gets
    file objects with the parts that it reads.
    """
    with _open_tag(checkpoint_dir) as checkpoint:
        return [io.BytesIO(encode({"optimizer_state_dict": {"zero_stage": checkpoint.stage}}))]


def get_model_state_file(checkpoint_dir: str | os.PathLike[str], zero_stage: int) -> io.BytesIO:
    """Return an in-memory file with the `client_state`, which does not depend on the stage."""
    with _open_tag(checkpoint_dir) as checkpoint:
        return io.BytesIO(encode(checkpoint.training().client_state))


def _open_tag(directory: str | os.PathLike[str]) -> closing[Checkpoint]:
    path = Path(directory).absolute()
    return closing(open_alone(path.parent, path.name))


def clone_tensors_for_torch_save(item: Any, device: torch.device | str = "cpu") -> Any:
    """Copy nested tensors, so that none is a view of a flat buffer. Tied weights share a copy."""
    copies: dict[Any, Tensor] = {}

    def clone(value: Any) -> Any:
        if isinstance(value, Tensor):
            if (key := _identity(value)) not in copies:
                copies[key] = value.detach().to(device, copy=True)
            return copies[key]
        if isinstance(value, Mapping):  # A copy keeps its class, and a state dict's `_metadata`.
            members, value = walk(list(value.items())), copy(value)
            value.update(members)
        return value

    walk = partial(tree_map, clone, is_leaf=lambda value: isinstance(value, Mapping))
    return walk(item)


def _identity(tensor: torch.Tensor) -> Any:
    """Return a key that is equal for tensors that view the same memory in the same way."""
    if type(tensor) is not torch.Tensor or tensor.layout is not torch.strided:
        return id(tensor)
    return tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()
