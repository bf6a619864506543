"""What `torch.compile` may see of zeroimpl: the weights that are exposed, and nothing else."""

from typing import TYPE_CHECKING, Any

from torch import Tensor

from zeroimpl import torch_private

if TYPE_CHECKING:
    from zeroimpl.sharding.parameters.info import ParamInfo


def admit_to_graph(weight: Tensor, info: "ParamInfo", sharded: bool, backend: Any) -> None:
    """Let dynamo make a weight an input of the graph that it is tracing, or stop it."""
    plan = info.unit.plan
    name = plan.parameters[info.position].name
    if sharded:  # a graph would read the placeholder, whereas an eager use is a touch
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
