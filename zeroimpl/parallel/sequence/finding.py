"""Finding the part of a Transformers model that the engine can run on a slice of the tokens.

    model                    anything around it: a head and a loss, PEFT, a vision tower
        decoder              takes `input_ids`, and builds the mask and the positions
            embed_tokens
            layers           the *blocks*, each with a mixer or two, and usually an MLP
            norm
        lm_head

An encoder such as BERT has the same parts, and counts as a decoder here.
"""

import inspect
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, NoReturn

from torch import nn

from zeroimpl.config import ConfigError
from zeroimpl.parallel.sequence.interface import is_attention
from zeroimpl.parallel.sequence.mixers import Mixer, is_linear, mixers_in, mixes_by_itself
from zeroimpl.sharding.plan import join_path, lineage


class Decoder(NamedTuple):
    """The modules of one decoder, by their paths."""

    path: str
    module: Any
    blocks: dict[str, nn.Module]
    mixers: dict[str, list[Mixer]]
    """By their block."""
    token_wise: list[nn.Module]
    """The norms and linear layers before and after the blocks, the head among them."""


def find_decoders(model: nn.Module) -> list[Decoder]:
    """Return a model's decoders, or raise a `ConfigError` if one of them cannot be sliced."""
    modules = dict(model.named_modules())
    found: dict[str, list[str]] = {}
    for path, module in modules.items():
        if is_attention(module):
            models = [outer for outer in lineage(path) if _is_model(modules[outer])]
            if models and "input_ids" in parameter_names(modules[models[-1]]):
                found.setdefault(models[-1], []).append(path)
    return [_decoder(path, attentions, modules) for path, attentions in found.items()]


def parameter_names(module: nn.Module) -> list[str]:
    """Return the names of a forward's parameters, without `self`."""
    return list(inspect.signature(type(module).forward).parameters)[1:]


def refuse(path: str, module: nn.Module, why: str) -> NoReturn:
    raise ConfigError(
        f"sequence_parallel_size: cannot slice the tokens of {path or 'the model'} "
        f"({type(module).__name__}), since {why}; remove this key. zeroimpl.tiling and activation "
        "checkpointing also make room for long sequences"
    )


def _is_model(module: nn.Module) -> bool:
    return hasattr(type(module), "main_input_name")


def _decoder(path: str, attentions: list[str], modules: Mapping[str, nn.Module]) -> Decoder:
    module: Any = modules[path]
    flags = ("is_encoder_decoder", "add_cross_attention")
    if any(getattr(module.config, flag, False) for flag in flags):
        refuse(path, module, "it attends to a second sequence")
    if hasattr(module.config, "altup_num_inputs"):  # Gemma 3n
        refuse(path, module, "its blocks get several hidden states for each token, stacked")
    stacks = {_stack_of(path, attention, modules) for attention in attentions} - {""}
    blocks = {
        join_path(stack, name): block
        for stack in sorted(stacks)
        for name, block in modules[stack].named_children()
    }
    mixers = {name: list(mixers_in(name, block)) for name, block in blocks.items()}
    for name, block in blocks.items():
        # torch's own, such as a convolution, are called with the tokens in another dimension.
        is_bare = any(type(mixer.module).__module__.startswith("torch.") for mixer in mixers[name])
        if is_bare or is_attention(block) or mixes_by_itself(block):
            refuse(name, block, "its own forward mixes tokens")
    within = _token_wise(module, {modules[stack] for stack in stacks})
    around = (child for outer in lineage(path) for child in modules[outer].children())
    token_wise = dict.fromkeys([*within, *filter(_is_token_wise, around)])
    return Decoder(path, module, blocks, mixers, list(token_wise))


def _stack_of(decoder: str, attention: str, modules: Mapping[str, nn.Module]) -> str:
    """Return the list of blocks that an attention module is in, if any."""
    for outer in lineage(attention):
        if len(outer) > len(decoder) and isinstance(modules[outer], nn.ModuleList):
            return outer
    return ""


def _token_wise(module: nn.Module, stacks: set[nn.Module]) -> Iterator[nn.Module]:
    for child in module.children():
        if _is_token_wise(child):
            yield child
        elif child not in stacks:
            yield from _token_wise(child, stacks)


def _is_token_wise(module: nn.Module) -> bool:
    return is_linear(module) or type(module).__name__.endswith(("RMSNorm", "LayerNorm"))
