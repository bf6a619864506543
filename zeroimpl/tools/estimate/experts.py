"""Makes a model's fake copy run its experts as one rank of an expert group does.

The engine's own split layers run, on a runtime whose peers are pretended. Only the router's choice
is replaced, since a fake tensor has none: the tokens go to the experts in turn. So each rank
computes as many rows as it sends, which is the best case.
"""

from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from zeroimpl.config import Config, ConfigError
from zeroimpl.config.expert_parallel import ExpertParallel
from zeroimpl.distributed.mesh import Mesh
from zeroimpl.parallel.experts.exchange import usable_sizes
from zeroimpl.parallel.splits import find_split_layers, placements_of
from zeroimpl.sharding.parameters.info import INFO, ParamInfo
from zeroimpl.tools.estimate.pretended import PretendedRanks


def expert_size(config: Config) -> int:
    return config.expert_parallel.autoep_size if config.expert_parallel.enabled else 1


def expert_sizes(model: nn.Module, mesh: Mesh) -> list[int]:
    """Return the sizes above 1 with which the model's experts can be split on this mesh, if any."""
    counts = {getattr(module, "num_experts", None) for module in model.modules()}
    sizes = usable_sizes(mesh, [count for count in counts if isinstance(count, int)])[1:]
    block = ExpertParallel(enabled=True, autoep_size=sizes[0]) if sizes else ExpertParallel()
    try:
        layers = find_split_layers(model, Config(expert_parallel=block), mesh)
        return sizes if placements_of(layers) else []
    except ConfigError:  # it is no mixture, or its experts cannot be split
        return []


class PretendedExpertGroup(PretendedRanks):
    """Splits the experts of a fake copy, whose parameters become rank 0's local tensors."""

    def __init__(self, copy: nn.Module, config: Config) -> None:
        super().__init__(expert_size(config), Config())
        self._layers = find_split_layers(copy, config, self.mesh)
        for layer in self._layers:
            layer.apply(self.runtime)
        experts: dict[str, int] = {}
        for param, placement in placements_of(self._layers).items():
            experts[placement.module] = placement.bounds[-1]
            param.data = param.new_empty(placement.local_shape(tuple(param.shape), 0))
            # As much of a `SplitUnit` as `runs_split` and `local_tensor` look at.
            unit: Any = SimpleNamespace(local=SimpleNamespace(params=[param]), for_call=object)
            vars(param)[INFO] = ParamInfo(unit, 0)
        for path, count in experts.items():
            hook = partial(_route_evenly, count)
            copy.get_submodule(path).register_forward_pre_hook(hook, with_kwargs=True)


def _route_evenly(experts: int, _: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
    def evenly(value: Any) -> Any:
        if not isinstance(value, Tensor) or value.is_floating_point():
            return value
        return (torch.arange(value.numel()) % experts).view(value.shape)

    return tuple(map(evenly, args)), {name: evenly(value) for name, value in kwargs.items()}
