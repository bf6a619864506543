"""What `torch.compile` may see of zeroimpl: the weights that are exposed, and nothing else."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

from torch import Tensor

from zeroimpl import torch_private

if TYPE_CHECKING:
    from zeroimpl.sharding.home import Home

Function = TypeVar("Function", bound=Callable[..., Any])

_REASON = (
    "zeroimpl gathers weights and reduces gradients here, which cannot be part of a graph. "
    "Compile each block instead, or leave out fullgraph=True."
)


def uncompiled(function: Function) -> Function:
    """Like `torch.compiler.disable`, but with no wrapper to pay for, and no import of dynamo."""
    torch_private.break_graph_at(function, _REASON)
    torch_private.skip_frames(function, callees=True)
    return function


def uncompiled_itself(function: Function) -> Function:
    """The same, for a function whose callees are the user's, and are to be compiled."""
    torch_private.break_graph_at(function, _REASON)
    torch_private.skip_frames(function, callees=False)
    return function


def admit_to_graph(weight: Tensor, home: "Home", hidden: bool, backend: Any) -> None:
    """Let dynamo make a weight an input of the graph that it is tracing, or stop it."""
    plan = home.unit.plan
    name = plan.parameters[home.position].name
    if hidden:  # a graph would read the placeholder, whereas an eager use is a touch
        torch_private.break_graph(
            f"{name} is used outside the call of its own module, where zeroimpl has yet to "
            "gather it.",
            "Compile a module that contains it, name it in the config's zeroimpl.unsharded, or "
            "leave out fullgraph=True.",
        )
    if not plan.persistent and torch_private.records_cuda_graphs(backend):
        raise RuntimeError(
            f"CUDA graphs need {name} at a fixed address, but stage 3 gathers it into any free "
            'buffer. Compile with mode="default" or "max-autotune-no-cudagraphs", or use stage 2.'
        )
    torch_private.guard_class(weight)  # so that the graph never runs while it is hidden
