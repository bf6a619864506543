"""Giving a model's MLPs and heads their tiled forwards, for as long as an engine has the model."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import nn

from zeroimpl.config.tiling import Tiling
from zeroimpl.parallel.replaced_forward import LastingForward, ReplacedForward
from zeroimpl.tiling.layers import TiledLayers, lazy_head, tiled_mlp


def tile(layers: TiledLayers, settings: Tiling) -> dict[tuple[nn.Module, str], ReplacedForward]:
    """Replace the forwards, and return the replacements, for `Runtime.other_hooks`."""
    replaced = {}
    for mlp in layers.mlps:
        replaced[mlp, "tiling"] = _replace(LastingForward, mlp, tiled_mlp, settings.mlp_tokens)
    for head in layers.heads:
        replaced[head, "tiling"] = _replace(
            ReplacedForward, head, lazy_head, settings.logits_tokens
        )
    return replaced


def _replace(
    kind: type[ReplacedForward], module: nn.Module, tiled: Callable[..., Any], tokens: int | None
) -> ReplacedForward:
    def original(*args: Any, **kwargs: Any) -> Any:
        return replaced.original(*args, **kwargs)

    replaced = kind(module, partial(tiled, module, original, tokens))
    return replaced
