"""What DeepSpeed's stage 3 has its clients do. Most of it is not needed here: see Note [Touch].

The alias's getters of master weights, which give None for a frozen parameter.

DeepSpeed keeps masters only of what it trains, and its scripts take None to mean "frozen". The
getters of `zeroimpl.utils` return the weight instead, since a frozen EMA has masters too.

What Lightning's converter reads of a checkpoint besides its weights.

It asks for the paths of two of DeepSpeed's pickles and gives them to `torch.load`. zeroimpl writes
no such files, so it gets files in memory that hold the parts that it reads.

Preparing a state dict for `torch.save`.
"""

import enum
import io
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager
from copy import copy
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from zeroimpl.checkpoint.contents import Checkpoint
from zeroimpl.checkpoint.objects import encode
from zeroimpl.checkpoint.opening import open_alone
from zeroimpl.zero import accessors
from zeroimpl.zero.gathered import GatheredParameters


class OffloadDeviceEnum(str, enum.Enum):
    none = "none"
    cpu = "cpu"
    nvme = "nvme"


def register_external_parameter(module: nn.Module, parameter: nn.Parameter) -> None:
    """Any module may use any parameter without saying so, so this only checks its arguments."""
    if not isinstance(module, nn.Module) or not isinstance(parameter, nn.Parameter):
        raise TypeError(
            f"Expected a module and a parameter, but got a {type(module).__name__} and a "
            f"{type(parameter).__name__}."
        )


unregister_external_parameter = register_external_parameter


def zero_wrapper_for_fp_tensor_constructor(
    fn: Callable[..., Any], *args: Any, **kwargs: Any
) -> Callable[..., Any]:
    """`Init` leaves torch's constructors as they are, which Transformers swaps this to achieve."""
    return fn


@contextmanager
def unwrap_model_for_generation(model: nn.Module) -> Iterator[None]:
    """Hold all weights, so that each rank generates on its own."""
    with GatheredParameters(model.parameters()):
        yield


def safe_get_full_fp32_param(param: Tensor) -> Tensor | None:
    return accessors.safe_get_full_fp32_param(param) if param.requires_grad else None


def safe_get_local_fp32_param(param: Tensor) -> Tensor | None:
    return accessors.safe_get_local_fp32_param(param) if param.requires_grad else None


def get_optim_files(checkpoint_dir: str | os.PathLike[str]) -> list[io.BytesIO]:
    """Return one file, with the stage and nothing else."""
    with _open_tag(checkpoint_dir) as checkpoint:
        return [io.BytesIO(encode({"optimizer_state_dict": {"zero_stage": checkpoint.stage}}))]


def get_model_state_file(checkpoint_dir: str | os.PathLike[str], zero_stage: int) -> io.BytesIO:
    """Return a file with the `client_state`, which lies in the same place at every stage."""
    with _open_tag(checkpoint_dir) as checkpoint:
        return io.BytesIO(encode(checkpoint.training().client_state))


def _open_tag(directory: str | os.PathLike[str]) -> closing[Checkpoint]:
    path = Path(directory).absolute()
    return closing(open_alone(path.parent, path.name))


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
