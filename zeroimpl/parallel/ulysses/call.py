"""One forward on a slice that the script has made, and its masks for the whole sequence."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from zeroimpl.parallel.sequence.finding import Decoder
from zeroimpl.torch_private import uncompiled

MASKING = "transformers.masking_utils"


@dataclass
class ScriptCall:
    """One forward on a slice. It travels down as a keyword, so that a recompute finds it again."""

    decoder: Decoder
    tokens: range
    """This rank's, of each sequence."""
    lengths: list[int]
    """For each rank, its number of tokens."""
    own_mask: Any
    attention_mask: Any
    """Of all tokens, as is `position_ids`."""
    position_ids: Tensor

    @property
    def length(self) -> int:
        return sum(self.lengths)

    def positions_like(self, local: Tensor) -> Tensor:
        """A model with several positions for each token finds its documents in the first."""
        whole = self.position_ids
        return whole[0] if whole.dim() > local.dim() else whole


@contextmanager
def whole_masks(model: nn.Module, call: ScriptCall) -> Iterator[None]:
    """Replace the functions by which a model's forward builds masks, for a block."""
    names = inspect.unwrap(type(model).forward).__globals__
    builders = {
        name: function
        for name, function in names.items()
        if name.startswith("create_") and getattr(function, "__module__", None) == MASKING
    }
    names.update({name: partial(_whole_mask, call, each) for name, each in builders.items()})
    try:
        yield
    finally:
        names.update(builders)


@uncompiled
def _whole_mask(call: ScriptCall, build: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    arguments = {**dict(zip(inspect.signature(build).parameters, args, strict=False)), **kwargs}
    if arguments["config"].model_type != call.decoder.module.config.model_type:
        return build(*args, **kwargs)  # a vision tower's
    name = "inputs_embeds" if "inputs_embeds" in arguments else "input_embeds"
    arguments[name] = arguments[name][:, :1].expand(-1, call.length, -1)
    if isinstance(mask := arguments.get("attention_mask"), Tensor) and mask.dim() == 2:
        arguments["attention_mask"] = call.attention_mask
    if (local := arguments.get("position_ids")) is not None:
        arguments["position_ids"] = call.positions_like(local)
    if arguments.get("cache_position") is not None:
        arguments["cache_position"] = torch.arange(call.length, device=call.position_ids.device)
    if (blocks := arguments.get("block_sequence_ids")) is not None:
        if (blocks >= 0).any():
            raise ValueError(
                "UlyssesSPAttentionHF cannot mask the blocks of an image, since a slice may end "
                "within one. Give the engine whole batches, with sequence_parallel_size."
            )
        arguments["block_sequence_ids"] = None
    return build(**arguments)


def check_mask(mask: Any, length: int) -> None:
    if mask is not None and mask.shape[-1] != length:
        raise ValueError(
            f"The attention has got a mask of shape {tuple(mask.shape)}, but the ranks of its "
            f"sequence group have {length} tokens in all. Give the model a mask of shape (batch, "
            "this rank's tokens), or one of four dimensions for the whole sequence."
        )
