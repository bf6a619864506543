"""Finding the *mixers* of a block: the modules in which one token's output depends on another's.

Everything else in a block runs on this rank's tokens. A mixer is one of two kinds:

    split   plain attention. Each rank runs it for all tokens and a share of the heads
    whole   anything else: linear attention, Mamba, a convolution, attention with an indexer.
            Each rank gathers its input, runs all of it, and keeps its own tokens of the output

Running a module whole is always right, and only costs time and memory. So a module that is not
known to treat each token by itself counts as a whole mixer. It is known to if its class has one of
the usual names, and neither its code nor its parts show a sign of counting or shifting tokens.
"""

import inspect
import re
from collections.abc import Iterator
from typing import NamedTuple

from torch import nn

from zeroimpl.parallel.sequence.interface import is_attention
from zeroimpl.sharding.plan import join_path
from zeroimpl.tiling.mixing import MIXING_NAMES, is_mixing_mlp, names_in

_TOKEN_WISE = re.compile(
    r"(MLP|Mlp|Mo[Ee](Block|Layer)?|FeedForward|FFN|Experts|Router|Gate|Gating|Intermediate"
    r"|Output|Norm|NormGated|Conv1D|Embedding|HyperConnection|Activation)$"
)
_MIXING_MODULES = (
    *(nn.RNNBase, nn.MultiheadAttention, nn.GroupNorm, nn.LocalResponseNorm, nn.Upsample),
    *(kind for name, kind in vars(nn).items() if re.search(r"[123]d$", name)),
)
"""The latter are torch's convolutions, pools and pads, and its norms over a batch or a sequence."""
_MASKING_NAMES = re.compile(r".*(_mask_|dynamic_mask).*|scaled_dot_product_attention")
"""An attention module with these makes a mask of its own, or goes around the interface."""


class Mixer(NamedTuple):
    path: str
    module: nn.Module
    is_split: bool


def mixers_in(path: str, module: nn.Module) -> Iterator[Mixer]:
    """Yield the mixers among a module's descendants."""
    for name, child in module.named_children():
        inner = join_path(path, name)
        if is_attention(child):
            is_plain = not mixes_by_itself(child) and not any(mixers_in(inner, child))
            # Some models also attend over each token's earlier layers, with no mask.
            is_over_tokens = "attention_mask" in inspect.signature(child.forward).parameters
            yield Mixer(inner, child, is_plain and is_over_tokens)
        elif _only_holds_others(child):
            yield from mixers_in(inner, child)
        elif not is_token_wise(child):
            yield Mixer(inner, child, is_split=False)


def is_token_wise(module: nn.Module) -> bool:
    if any(mixes_by_itself(part) or is_attention(part) for part in module.modules()):
        return False
    is_simple = all(param.dim() < 2 for param in module.parameters())
    is_small = is_simple and not any(True for _ in module.children())
    return is_small or is_linear(module) or bool(_TOKEN_WISE.search(type(module).__name__))


def is_linear(module: nn.Module) -> bool:
    """Adapters' and quantizers' linear layers have the two sizes, too."""
    return hasattr(module, "in_features") and hasattr(module, "out_features")


def mixes_by_itself(module: nn.Module) -> bool:
    """Return whether a module's own code shows a sign of it. Experts count tokens to sort them."""
    if isinstance(module, _MIXING_MODULES):
        return True
    kind: type = type(module)
    if hasattr(kind, "_zeroimpl_split"):  # DeepSpeed's `MoE`, whose tokens compete for its capacity
        return True
    names = names_in(kind)
    if is_attention(module) and any(map(_MASKING_NAMES.fullmatch, names)):
        return True
    sorts = hasattr(module, "num_experts") or hasattr(module, "top_k")
    return not sorts and (is_mixing_mlp(module) or any(map(MIXING_NAMES.fullmatch, names)))


def _only_holds_others(module: nn.Module) -> bool:
    """As a list does, a checkpoint's wrapper, or BERT's module of an attention and its output."""
    if isinstance(module, nn.ModuleList | nn.ModuleDict | nn.Sequential):
        return True
    is_wrapper = type(module).__name__.endswith("Wrapper") and not is_linear(module)
    holds = is_wrapper or any(map(is_attention, module.modules()))
    return holds and not mixes_by_itself(module)
