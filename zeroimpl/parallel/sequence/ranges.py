"""Attention under a mask that is never built whole.

Note [Key ranges]
    A mask of S x S does not shrink with the number of ranks, and torch's attention saves a copy of
    it in floating point for each layer. But padding, packed documents and sliding windows all let a
    query see one range of keys, less those that no query sees. That takes three numbers a token.

    Attention then runs on one piece of the queries at a time, with the keys in their ranges:

        # . . . . . . .
        # # . . . . . .    a document: torch's causal kernel, with no mask
        # # # . . . . .
        # # # . . . . .    a tile of padding: no mask either
        # # # . . . . .
        . . . # # # . .    a tile under a sliding window: a small mask, built for the call
        . . . . # # # .

    Pieces overlap in their keys, and autograd would give each a gradient the size of all keys. So
    backward computes each piece again, and adds up the gradients in place.
"""

from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.autograd.graph import saved_tensors_hooks

from zeroimpl.tiling.compute import Autocast, RandomState
from zeroimpl.torch_private import uncompiled


def tile_size(device: torch.device) -> int:
    """Return for how many queries at most a part of the mask is built."""
    return 128 if device.type == "cpu" else 1024


class Piece(NamedTuple):
    """One call of attention."""

    sequence: int
    queries: slice
    keys: slice
    is_causal: bool = False
    needs_mask: bool = False

    def of(self, query: Tensor, *others: Tensor) -> list[Tensor]:
        """Return its views of a query, and of keys or values: (batch, heads, tokens, width)."""
        return [
            query[self.sequence, None, :, self.queries],
            *(other[self.sequence, None, :, self.keys] for other in others),
        ]


class KeyRanges:
    """A mask, as three tensors of (batch, tokens): see Note [Key ranges].

    Args:
        first: the first key that each query sees.
        stop: the one after its last. It equals `first` if the query sees none.
        seen: whether any query sees each key.
    """

    def __init__(self, first: Tensor, stop: Tensor, seen: Tensor) -> None:
        self.first, self.stop, self.seen = first, stop, seen

    @classmethod
    def find(cls, tiles: Iterator[Tensor]) -> "KeyRanges | None":
        """Given a mask as tiles of (batch, queries, keys), return its ranges if they say it all."""
        found, seen = [], None
        for tile in tiles:
            ones = tile.view(torch.uint8)
            counts, first = ones.sum(-1, dtype=torch.int32), ones.argmax(-1)
            stop = torch.where(counts > 0, ones.shape[-1] - ones.flip(-1).argmax(-1), first)
            found.append(torch.stack([first, stop, counts]))
            seen = tile.any(1) if seen is None else seen | tile.any(1)
        assert seen is not None
        first, stop, counts = torch.cat(found, -1)
        ranges = cls(first, stop, seen)
        return ranges if torch.equal(ranges._counts(), counts) else None

    def _counts(self) -> Tensor:
        """Return how many keys each query sees."""
        before = F.pad(self.seen.cumsum(1), (1, 0))
        return before.gather(1, self.stop) - before.gather(1, self.first)

    def mask(self, sequences: slice, queries: slice, keys: slice) -> Tensor:
        """Build a part of the mask, (sequences, 1, queries, keys)."""
        numbers = torch.arange(*keys.indices(self.seen.shape[1]), device=self.seen.device)
        mask = numbers >= self.first[sequences, None, queries, None]
        mask &= numbers < self.stop[sequences, None, queries, None]
        return mask.logical_and_(self.seen[sequences, None, None, keys])

    @cached_property
    def pieces(self) -> list[Piece]:
        table = torch.stack([self.first, self.stop, self._counts()], 1).cpu().numpy()
        tile = tile_size(self.seen.device)
        return [piece for n, row in enumerate(table) for piece in _divide(n, tile, *row)]

    @uncompiled
    def attend(self, query: Tensor, key: Tensor, value: Tensor, **options: Any) -> Tensor:
        """Return what `scaled_dot_product_attention` would under the mask."""

        def attend(piece: Piece, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
            sequence = slice(piece.sequence, piece.sequence + 1)
            mask = self.mask(sequence, piece.queries, piece.keys) if piece.needs_mask else None
            return F.scaled_dot_product_attention(
                query, key, value, mask, is_causal=piece.is_causal, **options
            )

        return _InPieces.apply(self.pieces, attend, query, key, value)


def _divide(sequence: int, tile: int, first: Any, stop: Any, counts: Any) -> Iterator[Piece]:
    """Make a piece of each document that is longer than a tile, and cut the rest into tiles."""
    start = 0
    while start < len(first):
        own = slice(start, start + _document_length(start, first, stop, counts))
        if own.stop - start >= tile:
            yield Piece(sequence, own, own, is_causal=True)
        else:
            own = slice(start, _end_of_tile(start, tile, first))
            sees = counts[own] > 0
            # Queries that see nothing get one masked key, and so whatever torch returns for them.
            low, high = (first[own][sees].min(), stop[own].max()) if sees.any() else (0, 1)
            needs_mask = bool((counts[own] < high - low).any())
            yield Piece(sequence, own, slice(int(low), int(high)), needs_mask=needs_mask)
        start = own.stop


def _document_length(start: int, first: Any, stop: Any, counts: Any) -> int:
    """Return how many queries from `start` on see exactly the keys from there up to themselves."""
    if first[start] != start:
        return 0
    lengths = np.arange(1, len(first) - start + 1)
    fits = (
        (first[start:] == start) & (stop[start:] == start + lengths) & (counts[start:] == lengths)
    )
    return int(np.append(fits, False).argmin())


def _end_of_tile(start: int, tile: int, first: Any) -> int:
    """A tile ends early where its last document starts, since that one may be long."""
    if (end := start + tile) >= len(first):
        return len(first)
    last = int(first[end])
    return last if start < last < end and first[last] == last else end


class _InPieces(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, pieces: list[Piece], attend: Callable[..., Tensor], *tensors: Tensor
    ) -> Tensor:
        query, output = tensors[0], None
        ctx.pieces, ctx.attend = pieces, attend
        ctx.autocast, ctx.random = Autocast.now(query.device), RandomState(query)
        ctx.save_for_backward(*tensors)
        for piece in pieces:
            result = attend(piece, *piece.of(*tensors))
            if output is None:  # Tokens come before heads in memory, as in torch's own output.
                shape = (*query.shape[:3], result.shape[3])
                output = torch.empty_permuted(
                    shape, (0, 2, 1, 3), dtype=result.dtype, device=result.device
                )
            piece.of(output)[0].copy_(result)
        assert output is not None
        return output

    @staticmethod
    @once_differentiable
    @uncompiled
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        query, *others = tensors = ctx.saved_tensors
        wide = torch.promote_types(query.dtype, torch.float32)
        totals = [torch.zeros_like(query), *(torch.zeros_like(t, dtype=wide) for t in others)]
        with ctx.random.again():
            for piece in ctx.pieces:
                leaves = [view.detach().requires_grad_() for view in piece.of(*tensors)]
                # These hooks hide the piece from those of a checkpoint or an offloader around it.
                hidden = saved_tensors_hooks(Tensor.detach, lambda saved: saved)
                with torch.enable_grad(), hidden, ctx.autocast.again():
                    result = ctx.attend(piece, *leaves)
                grads = torch.autograd.grad(result, leaves, piece.of(grad))
                for total, part in zip(piece.of(*totals), grads, strict=True):
                    total.add_(part)
        return None, None, *totals
