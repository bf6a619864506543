"""From hidden states to per-token results, through a language model's head.

`Head` says how rows of hidden states become results, and `Rows` says which rows there are. Code
whose hidden states are spread over several ranks needs only a subclass of `Rows`.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from zeroimpl.tiling.compute import Autocast, Tiles, even_sizes, map_tiles, sum_tiles
from zeroimpl.tiling.sizes import logits_tile
from zeroimpl.tiling.weights import Weights
from zeroimpl.torch_private import version

TileFunction = Callable[..., Tensor]
"""Takes a tile's logits, (rows, vocabulary), and that tile's rows of any further tensors."""

_TOO_LATE = (
    "These logits cannot be computed any more, because {} have changed since the forward, and "
    "zeroimpl.tiling keeps no logits. Read them before the step, take logits.clone() to keep them, "
    "or set zeroimpl.tiling.logits to false."
)


class Head:
    """One call of a head, which can be carried out later, and as it would have been then.

    Args:
        forward: the module's forward, without its hooks.
        hidden: the call's hidden states. One row of them shows the logits' width and dtype.
        tile: the most rows in a tile. With None, it follows from the vocabulary.
    """

    def __init__(
        self, module: nn.Module, forward: TileFunction, hidden: Tensor, tile: int | None = None
    ) -> None:
        self._forward, self._autocast = forward, Autocast.now(hidden.device)
        self.weights = Weights(module.parameters())
        self._switches = [(vars(part), _switches_of(part)) for part in module.modules()]
        with self.weights.held(), torch.no_grad(), self._autocast.again():
            self.sample = forward(hidden.new_zeros(1, hidden.shape[-1]))
        """The logits of one token."""
        self.tile = tile or logits_tile(self.sample.shape[-1], hidden.device)

    def per_token(self, function: TileFunction, hidden: Tensor, *others: Tensor) -> Tensor:
        """Return `function(head(hidden), *others)`, which has one row for each row of `hidden`."""
        return map_tiles(self._tiles(function, len(hidden), 0), hidden, *others)

    def total(self, function: TileFunction, hidden: Tensor, *others: Tensor) -> Tensor:
        """Return the sum of a `function` that gives one number for a tile. It is cheaper."""
        tiles = self._tiles(function, len(hidden), None)
        if torch.float16 == self.sample.dtype:  # also under an autocast that has ended since
            return map_tiles(tiles, hidden, *others).sum(0)
        return sum_tiles(tiles, hidden, *others)

    def _tiles(self, function: TileFunction, rows: int, output_dim: int | None) -> Tiles:
        if self.weights.have_changed():
            raise RuntimeError(_TOO_LATE.format("the head's weights"))
        sizes = even_sizes(rows, self.tile)
        return Tiles(partial(self._tile, function), sizes, self.weights, output_dim=output_dim)

    def _tile(self, function: TileFunction, hidden: Tensor, *others: Tensor) -> Tensor:
        with self._switched_back(), self._autocast.again():
            logits = self._forward(hidden)
        return function(logits, *others)

    @contextmanager
    def _switched_back(self) -> Iterator[None]:
        """Undo, for a `with` block, an `eval()` or the end of PEFT's `disable_adapter()`."""
        now = [(state, {key: state[key] for key in then}) for state, then in self._switches]
        try:
            for state, then in self._switches:
                state.update(then)
            yield
        finally:
            for state, values in now:
                state.update(values)


def _switches_of(module: nn.Module) -> dict[str, Any]:
    return {key: x for key, x in vars(module).items() if isinstance(x, bool | str | list)}


class Rows:
    """The hidden states behind some logits, (tokens, width), and their head.

    An `index` lists the numbers of the rows that are wanted. With None, all are, in their order.
    """

    def __init__(self, head: Head, hidden: Tensor) -> None:
        self.head, self.hidden = head, hidden
        self._version = None if hidden.is_inference() else version(hidden)
        self.is_bypassed = False
        """A gradient will reach the head without passing through whole logits."""

    def per_token(self, function: TileFunction, index: Tensor | None, *others: Tensor) -> Tensor:
        return self.head.per_token(function, self.select(index), *others)

    def total(self, function: TileFunction, index: Tensor | None, *others: Tensor) -> Tensor:
        return self.head.total(function, self.select(index), *others)

    def select(self, index: Tensor | None) -> Tensor:
        if self._version is not None and self._version != version(self.hidden):
            raise RuntimeError(_TOO_LATE.format("the hidden states"))
        return self.hidden if index is None else self.hidden.index_select(0, index)
