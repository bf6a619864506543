"""`SlicedCall`: one forward of a decoder, of which this rank computes a slice of the tokens."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from zeroimpl.parallel.sequence.exchange import Gathering, even_spans
from zeroimpl.parallel.sequence.sliced import Places, Sliced, whole_of
from zeroimpl.parallel.sequence.token_wise import is_sliced

KEYWORD = "zeroimpl_sequence_call"
"""It travels down as this keyword argument, so that a checkpoint's recompute finds it again."""
CACHES = ("cache", "cache_params", "past_key_values", "layer_past")


@dataclass
class SlicedCall:
    """Converts between the three forms of a tensor: whole, `Sliced`, and local.

    A local tensor is plain, and has only this rank's tokens: (batch, tokens, ...).
    """

    places: Places
    """Of the (batch, length) tokens."""
    device: torch.device
    shares_embedded: bool
    """The ranks have the same `inputs_embeds`, which need a gradient."""
    position_ids: Any = None
    """Of all tokens. Flash attention finds the packed documents in them."""

    def __post_init__(self) -> None:
        self.batch, self.length = self.places.shape
        self._spans = even_spans(self.length, self.places.size)
        self.tokens = self._spans[self.places.rank]
        """This rank's, of each sequence."""

    def own(self, whole: Tensor, dim: int = 1) -> Tensor:
        """Return a view of this rank's tokens."""
        return whole.narrow(dim, self.tokens.start, len(self.tokens))

    def local(self, hidden: Tensor) -> Tensor:
        """Return the local form of a whole or `Sliced` tensor."""
        if is_sliced(hidden) and hidden.places.is_like(self._places_of(hidden.shape)):
            return hidden.rows().view(self.batch, len(self.tokens), *hidden.shape[2:])
        return self.own(whole_of(hidden)).clone()  # so that the whole one can be freed

    def sliced(self, local: Tensor) -> Tensor:
        """Wrap a local tensor. A router's logits have the batch and the tokens in one dimension."""
        if local.dim() == 2:
            return Sliced.of(local, self.places.with_owners(self.places.owners.flatten()))
        return Sliced.of(local.flatten(0, -2), self._places_of(local.shape))

    def whole(self, local: Tensor, dim: int, gathering: Gathering) -> Tensor:
        """Gather a local tensor. It needs the whole group."""
        if local.is_complex():
            pairs = self.whole(torch.view_as_real(local), dim % local.dim(), gathering)
            return torch.view_as_complex(pairs)
        rows = local.movedim(dim, 0)
        whole = gathering(rows.reshape(len(rows), -1), [len(span) for span in self._spans])
        return whole.view(self.length, *rows.shape[1:]).movedim(0, dim).contiguous()

    def _places_of(self, shape: torch.Size) -> Places:
        """A token may have several rows, as with hyper-connections."""
        if not (rows := shape[2:-1]):
            return self.places
        owners = self.places.owners[(..., *[None] * len(rows))]
        return self.places.with_owners(owners.expand(-1, -1, *rows))
