"""Finding the layers of a model that are to be split."""

from collections.abc import Mapping
from typing import Protocol

from torch import nn

from zeroimpl.config import Config
from zeroimpl.distributed.mesh import Mesh
from zeroimpl.parallel.experts.chosen_groups import check_groups_are_used, with_size_of_mesh
from zeroimpl.parallel.experts.finding import split_stacked_experts
from zeroimpl.parallel.sequence.splitting import split_sequences
from zeroimpl.sharding.runtime import Runtime
from zeroimpl.sharding.split.placement import Placement


class SplitLayer(Protocol):
    """One layer that is to be split. Making it changes nothing, so a refused model still works."""

    @property
    def placements(self) -> Mapping[nn.Parameter, Placement]: ...

    @property
    def token_width(self) -> int:
        """The elements of a token that travels, from which `forecast` works out the traffic."""

    def apply(self, runtime: Runtime) -> None:
        """Make the layer run split, until the runtime closes. Call it on all ranks."""


def find_split_layers(model: nn.Module, config: Config, mesh: Mesh) -> list[SplitLayer]:
    """Ask each kind of parallelism for its layers, and each module that splits itself."""
    config = with_size_of_mesh(config, mesh)
    layers: list[SplitLayer] = [*split_stacked_experts(model, config, mesh)]
    for path, module in model.named_modules():
        if (split := getattr(type(module), "_zeroimpl_split", None)) is not None:
            layers += split(module, path, mesh)
    check_groups_are_used(model, mesh, placements_of(layers))
    return [*layers, *split_sequences(model, mesh)]


def placements_of(layers: list[SplitLayer]) -> dict[nn.Parameter, Placement]:
    return {param: place for layer in layers for param, place in layer.placements.items()}
