"""From hidden states to per-token results, through a language model's head.

`Head` says how rows of hidden states become results, and `Rows` says which rows there are.
"""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial

import torch
from torch import Tensor, nn

from zeroimpl.device.rng import default_generator
from zeroimpl.tiling.compute import Autocast, Tiles, even_sizes, map_tiles, sum_tiles
from zeroimpl.tiling.sizes import logits_tile
from zeroimpl.tiling.switches import Switches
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
        layers = (part for part in module.modules() if isinstance(part, nn.Dropout))
        self._dropouts = [layer for layer in layers if layer.training and 0 < layer.p < 1]
        self._dropped: list[tuple[torch.Size, float]] = []
        """For each call of a dropout layer, the shape of one token's mask and its probability."""

        def note(x: Tensor, p: float) -> Tensor:
            self._dropped.append((x.shape[1:], p))
            return x

        generator = default_generator(hidden.device)
        before = generator.get_state()
        with self.weights.held(), torch.no_grad(), self._autocast.again():
            self._row_sums = self.weights.row_sums()
            self.sample = self._call(hidden.new_zeros(1, hidden.shape[-1]), note)
        """The logits of one token."""
        self.is_random = not torch.equal(generator.get_state(), before)
        """It draws numbers outside its dropout layers, so each use would see other logits."""
        generator.set_state(before)
        self._switches, self._data_uses = Switches(module), self.weights.data_uses()
        self.tile = tile or logits_tile(self.sample.shape[-1], hidden.device)

    def per_token(self, function: TileFunction, hidden: Tensor, *others: Tensor) -> Tensor:
        """Return `function(head(hidden), *others)`, which has one row for each row of `hidden`.

        These rows' part of `draw_masks` comes before `others`.
        """
        return map_tiles(self._tiles(function, len(hidden), 0), hidden, *others)

    def total(self, function: TileFunction, hidden: Tensor, *others: Tensor) -> Tensor:
        """Return the sum of a `function` that gives one number for a tile. It is cheaper."""
        tiles = self._tiles(function, len(hidden), None)
        if torch.float16 == self.sample.dtype:  # also under an autocast that has ended since
            return map_tiles(tiles, hidden, *others).sum(0)
        return sum_tiles(tiles, hidden, *others)

    def _tiles(self, function: TileFunction, rows: int, output_dim: int | None) -> Tiles:
        frozen_since = not all(param.requires_grad for param in self.weights.trained)
        if self.weights.have_changed() or (frozen_since and torch.is_grad_enabled()):
            raise RuntimeError(_TOO_LATE.format("the head's weights"))
        if self.weights.are_between_passes():
            self._data_uses = -1  # an alias from before the forward may have been edited by now
        sizes = even_sizes(rows, self.tile)
        return Tiles(partial(self._tile, function), sizes, self.weights, output_dim=output_dim)

    def _tile(self, function: TileFunction, hidden: Tensor, *others: Tensor) -> Tensor:
        self._refuse_edits_through_data()
        count = len(self._dropped)
        masks = iter(others[:count])
        with self._switches.again():
            logits = self._call(hidden, lambda x, p: x * next(masks) / (1 - p))
        return function(logits, *others[count:])

    def _refuse_edits_through_data(self) -> None:
        """A moving average is swapped in and out that way. Comparing makes the host wait."""
        if (uses := self.weights.data_uses()) != self._data_uses:
            with self._autocast.again():
                if not all(map(torch.equal, self.weights.row_sums(), self._row_sums)):
                    raise RuntimeError(_TOO_LATE.format("the head's weights"))
            self._data_uses = uses

    def _call(self, hidden: Tensor, dropout: Callable[[Tensor, float], Tensor]) -> Tensor:
        """Run the head, with `dropout` in the place of each of its dropout layers."""
        with ExitStack() as stack, self._autocast.again():
            for layer in self._dropouts:
                stack.callback(layer.train, layer.training)
                hook = layer.eval().register_forward_hook(lambda m, _, x: dropout(x, m.p))
                stack.enter_context(hook)
            return self._forward(hidden)

    def draw_masks(self, rows: int) -> list[Tensor]:
        """Draw dropout's masks once, so that all uses of a token's logits see the same values."""
        empty = partial(self.sample.new_empty, dtype=torch.bool)
        return [empty(rows, *shape).bernoulli_(1 - p) for shape, p in self._dropped]


class Rows:
    """The hidden states behind some logits, (tokens, width), and their head.

    An `index` lists the numbers of the rows that are wanted. With None, all are, in their order.
    """

    def __init__(self, head: Head, hidden: Tensor) -> None:
        self.head, self.hidden, self._masks = head, hidden, head.draw_masks(len(hidden))
        self._version = None if hidden.is_inference() else version(hidden)
        self.paths = 0
        """How many results have been computed whose gradients will reach the head."""
        self.is_watched = False
        """A hook on some logits expects all of the gradient, so there must be no second path."""

    def per_token(self, function: TileFunction, index: Tensor | None, *others: Tensor) -> Tensor:
        return self.head.per_token(function, *self._select(index), *others)

    def total(self, function: TileFunction, index: Tensor | None, *others: Tensor) -> Tensor:
        return self.head.total(function, *self._select(index), *others)

    def _select(self, index: Tensor | None) -> list[Tensor]:
        if self._version is not None and self._version != version(self.hidden):
            raise RuntimeError(_TOO_LATE.format("the hidden states"))
        return [
            x if index is None else x.index_select(0, index) for x in (self.hidden, *self._masks)
        ]
