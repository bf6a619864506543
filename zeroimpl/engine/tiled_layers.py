"""Giving a model's MLPs and heads their tiled forwards, for as long as an engine has the model."""

from functools import partial

from torch import nn

from zeroimpl.config.tiling import Tiling
from zeroimpl.parallel.replaced_forward import LastingForward, ReplacedForward
from zeroimpl.tiling.layers import TiledLayers, lazy_head, tiled_experts, tiled_mlp


def tile(layers: TiledLayers, settings: Tiling) -> dict[tuple[nn.Module, str], ReplacedForward]:
    """Replace the forwards, and return the replacements, for `Runtime.other_hooks`."""
    kinds = [
        (layers.mlps, LastingForward, tiled_mlp, settings.mlp_tokens),  # see Note [Shared experts]
        (layers.experts, ReplacedForward, tiled_experts, settings.mlp_tokens),
        (layers.heads, ReplacedForward, lazy_head, settings.logits_tokens),
    ]
    return {
        (module, "tiling"): kind.around(module, partial(tiled, module, tokens))
        for modules, kind, tiled, tokens in kinds
        for module in modules
    }
