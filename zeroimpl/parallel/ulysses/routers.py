"""Giving a mixture the auxiliary loss of the whole batch, where its script slices.

That loss is a product of two means over the tokens, so the slices' own do not add up to it. The
decoder therefore returns the router's logits of all tokens, and the model around it gets the mask
of all tokens. Each rank's loss then has the whole term, as a mean over the group needs it.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from zeroimpl.parallel.sequence.exchange import Gathering


def wants_router_logits(decoder: Any, arguments: Mapping[str, Any]) -> bool:
    given = arguments.get("output_router_logits")
    return bool(getattr(decoder.config, "output_router_logits", False) if given is None else given)


def gather_router_logits(output: Any, lengths: Sequence[int], rank: int, gather: Gathering) -> None:
    """Replace the logits in a decoder's output, which are (batch * tokens, experts)."""

    def whole(local: Tensor) -> Tensor:
        by_token = local.reshape(-1, lengths[rank], local.shape[-1]).transpose(0, 1)
        gathered = gather(by_token.flatten(1), lengths).unflatten(1, by_token.shape[1:])
        return gathered.transpose(0, 1).flatten(0, 1)

    if isinstance(output, dict) and output.get("router_logits"):
        output["router_logits"] = tuple(map(whole, output["router_logits"]))


def share_auxiliary_loss(model: Any, output: Any, ranks: int) -> None:
    """With `num_items_in_batch` the ranks' losses are added up, so each keeps its share of it."""
    if isinstance(output, dict) and "loss" in output and "aux_loss" in output:
        whole = model.config.get_text_config().router_aux_loss_coef * output["aux_loss"]
        output["loss"] = output["loss"] - whole * (1 - 1 / ranks)
