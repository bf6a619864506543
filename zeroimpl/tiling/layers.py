"""Finding the MLPs and the head of a Hugging Face model, and the forwards that tile them."""

import re
import warnings
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from zeroimpl.config.findings import Findings
from zeroimpl.config.tiling import Tiling
from zeroimpl.tiling.compute import Tiles, even_sizes, map_tiles
from zeroimpl.tiling.head import Head, Rows
from zeroimpl.tiling.logits import lazy_logits
from zeroimpl.tiling.mixing import MLP, is_mixing_mlp
from zeroimpl.tiling.sizes import experts_tile, mlp_tile
from zeroimpl.tiling.weights import Weights
from zeroimpl.torch_private import forward_hooks, forward_pre_hooks, uncompiled, unwrapped

Forward = Callable[..., Any]

_MIXES_TOKENS = re.compile(
    r"Conv\dd|ConvTranspose|(Batch|Group|Instance)Norm|Pool|Pad\dd|Attention"
)
"""In the names of classes. GPT-2's `Conv1D`, with a capital D, is a linear layer."""
_ROUTES = re.compile(r"(^|\.)(\w*router|(deepspeed_|local_)?experts)(\.|$)")
"""In the paths of modules. A router's outputs are recorded, and it may balance a whole batch."""


class TiledLayers(NamedTuple):
    mlps: list[nn.Module]
    experts: list[nn.Module]
    heads: list[nn.Module]


def find_tiled_layers(
    model: nn.Module, settings: Tiling, split: Container[Tensor] = ()
) -> TiledLayers:
    """Return what the config asks to tile. It changes nothing, and raises if it finds nothing.

    Experts with `split` parameters are left out: each tile would be an exchange with other ranks.
    """
    if not settings.enabled:
        return TiledLayers([], [], [])
    heads = list(dict.fromkeys(_heads(model))) if settings.logits else []
    mlps = list(dict.fromkeys(_mlps(model))) if settings.mlps else []
    experts = list(dict.fromkeys(_experts(model, split))) if settings.mlps else []
    findings, name = Findings(), type(model).__name__
    no_mlp = "no unsplit experts or token-wise module of a class named *MLP, *FFN or *FeedForward"
    if not (heads or mlps or experts):
        lacks = [no_mlp] * settings.mlps + ["no get_output_embeddings()"] * settings.logits
        findings.refuse(
            "zeroimpl.tiling",
            f"finds nothing to tile: {name} has {', and '.join(lacks)}; turn it off, and call "
            "zeroimpl.tiling.TiledMLP or TiledFusedLogitsLoss in the model",
        )
    elif settings.mlps and not (mlps or experts):
        findings.warn(
            "zeroimpl.tiling.mlps",
            f"has no effect, so only the logits are tiled: {name} has {no_mlp}; set it to false",
        )
    findings.report()
    return TiledLayers(mlps, experts, heads)


def _heads(model: nn.Module) -> Iterator[nn.Module]:
    for module in model.modules():
        if hasattr(type(module), "get_output_embeddings"):
            head = module.get_output_embeddings()  # type: ignore[operator]
            for one in head if isinstance(head, nn.ModuleList) else [head]:
                if isinstance(one, nn.Module) and _is_token_wise(one):
                    yield unwrapped(one)


def _mlps(module: nn.Module) -> Iterator[nn.Module]:
    """Yield the outermost ones, but no single routed expert."""
    for name, child in module.named_children():
        if MLP.search(type(child).__name__) and _is_token_wise(child):
            yield child
        elif not _ROUTES.search(name):
            yield from _mlps(child)


def _experts(model: nn.Module, split: Container[Tensor]) -> Iterator[nn.Module]:
    """Yield the modules of stacked experts, or the wrappers of LoRA that stand in their place."""
    for path, module in model.named_modules():
        if path.rpartition(".")[2] == "experts":
            params = list(module.parameters())
            if any(p.dim() == 3 for p in params) and not any(p in split for p in params):
                yield module


def _is_token_wise(module: nn.Module) -> bool:
    """Tell from its parts. A weight of three dimensions is a stack of experts, or mixes in time."""
    params = list(module.parameters())
    if not params or any(param.dim() > 2 for param in params):
        return False
    return not any(
        _MIXES_TOKENS.search(type(part).__name__) or _ROUTES.search(path) or is_mixing_mlp(part)
        for path, part in module.named_modules()
    )


@uncompiled
def tiled_mlp(
    module: nn.Module, tokens: int | None, forward: Forward, /, *args: Any, **kwargs: Any
) -> Any:
    """Call an MLP in tiles. Its tensors, such as its input and a residual, must have one shape."""
    inputs = _tensors_among(args, kwargs)
    if not inputs or not all(_has_rows(x) and x.shape == inputs[0].shape for x in inputs):
        return forward(*args, **kwargs)
    most = tokens or mlp_tile(widest(module), inputs[0].device)
    return _in_tiles(module, most, forward, args, kwargs)


@uncompiled
def tiled_experts(
    module: nn.Module, tokens: int | None, forward: Forward, /, *args: Any, **kwargs: Any
) -> Any:
    """Call stacked experts in tiles, if they get tokens, each token's experts and their weights."""
    inputs = _tensors_among(args, kwargs)
    if len(inputs) != 3 or not all(x.dim() == 2 and len(x) == len(inputs[0]) for x in inputs):
        return forward(*args, **kwargs)
    hidden, chosen, _ = inputs
    if not _has_rows(hidden) or chosen.is_floating_point():
        return forward(*args, **kwargs)
    experts = max(len(param) for param in module.parameters() if param.dim() == 3)
    most = tokens or experts_tile(experts, chosen.shape[1], hidden.device)
    return _in_tiles(module, most, forward, args, kwargs)


def _tensors_among(args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Tensor]:
    return [x for x in (*args, *kwargs.values()) if isinstance(x, Tensor)]


def _in_tiles(
    module: nn.Module, most: int, forward: Forward, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Any:
    """Cut all tensors among the arguments, as if their batch were one sequence."""
    inputs = _tensors_among(args, kwargs)
    leading = inputs[0].shape[:-1]
    if leading.numel() <= most or _must_run_whole(module):
        return forward(*args, **kwargs)
    count, names = len(args), list(kwargs)
    # `call` lives until backward, and must not keep the tensors, which a checkpoint would free.
    others = [Tensor if isinstance(x, Tensor) else x for x in (*args, *kwargs.values())]

    def call(*tensors: Tensor) -> Tensor:
        given = iter(tensors)
        values = [next(given) if x is Tensor else x for x in others]
        return forward(*values[:count], **dict(zip(names, values[count:], strict=True)))

    as_one_sequence = *(1,) * (len(leading) - 1), leading.numel(), -1
    sizes, weights = even_sizes(leading.numel(), most), Weights(module.parameters())
    tiles = Tiles(call, sizes, weights, -2, -2, module=module)
    return map_tiles(tiles, *(x.reshape(as_one_sequence) for x in inputs)).view(*leading, -1)


def _must_run_whole(module: nn.Module) -> bool:
    """Tiles run without a graph, and cannot share the graph of `functional_call`'s weights."""
    for path, part in module.named_modules():
        hooks = (
            getattr(hook, "func", hook) for hook in forward_pre_hooks(part) + forward_hooks(part)
        )
        if path and not all(
            str(getattr(h, "__module__", "")).startswith("zeroimpl.") for h in hooks
        ):
            warnings.warn(
                f"zeroimpl.tiling leaves {type(module).__name__} untiled while its {path} has a "
                "forward hook, which may need the whole tensors and their gradients.",
                stacklevel=1,
            )
            return True
    return any(param.grad_fn is not None for param in module.parameters())


def widest(module: nn.Module) -> int:
    """Return the width of the largest activation. A quantized weight's shape does not tell it."""
    widths = [getattr(part, "out_features", 0) for part in module.modules()]
    return max(widths) or max(max(param.shape, default=1) for param in module.parameters())


@uncompiled
def lazy_head(
    module: nn.Module, tokens: int | None, forward: Forward, /, *args: Any, **kwargs: Any
) -> Any:
    """Return lazy logits, unless each sequence has one token, as in `generate`.

    Short sequences get lazy logits too. Reading them after the forward gathers the head, and ranks
    that run the same script must do that at the same points, whatever their lengths.
    """
    if kwargs or len(args) != 1 or not _has_rows(hidden := args[0]) or hidden.shape[-2] == 1:
        return forward(*args, **kwargs)
    if _must_run_whole(module):
        return forward(hidden)
    if (head := Head(module, forward, hidden, tokens)).is_random:
        return forward(hidden)
    return lazy_logits(Rows(head, hidden.reshape(-1, hidden.shape[-1])), hidden.shape[:-1])


def _has_rows(x: object) -> bool:
    if not isinstance(x, Tensor) or x.is_nested or x.layout is not torch.strided:
        return False
    return x.dim() >= 2 and x.is_floating_point() and x.numel() > 0
