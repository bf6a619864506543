"""What DeepSpeed's stage 3 has its clients do. Most of it is not needed here: see Note [Touch]."""

import enum
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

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
