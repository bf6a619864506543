"""Makes a model's fake copy run its MLPs and its head in tiles, as `zeroimpl.tiling` does.

The engine's own tiled forwards run. A long sequence has hundreds of tiles, so each loop ends after
its second, whose operators are counted for all that are left. Only the first differs from the
others, since the result and the sums of the gradients do not yet exist.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from zeroimpl.config.tiling import Tiling
from zeroimpl.engine.simulation.events import EventKind
from zeroimpl.engine.tiled_layers import tile
from zeroimpl.tiling.compute import Tiles, rehearsal
from zeroimpl.tiling.layers import TiledLayers, find_tiled_layers, widest
from zeroimpl.tiling.sizes import logits_tile, mlp_tile
from zeroimpl.tiling.weights import Tokens, Weights
from zeroimpl.tools.estimate.recording import Recorder

_TILES_THAT_RUN = 2


def tile_copy(copy: nn.Module, settings: Tiling, on_gpus: bool) -> None:
    """Fake tensors are on the CPU, so the sizes of a GPU's tiles are set here.

    Routed experts stay untiled, so their activations are overestimated.
    """
    layers, device = find_tiled_layers(copy, settings), torch.device("cuda" if on_gpus else "cpu")
    for mlp in layers.mlps:
        tokens = settings.mlp_tokens or mlp_tile(widest(mlp), device)
        tile(TiledLayers([mlp], [], []), Tiling(mlp_tokens=tokens))
    for head in layers.heads:
        tokens = settings.logits_tokens or logits_tile(widest(head), device)
        tile(TiledLayers([], [], [head]), Tiling(logits_tokens=tokens))


@contextmanager
def few_tiles(recorder: Recorder) -> Iterator[None]:
    """Cut all loops over tiles short, and record what they do to the weights."""
    token = rehearsal.set(lambda t: t if isinstance(t, _FewTiles) else _FewTiles(t, recorder))
    try:
        yield
    finally:
        rehearsal.reset(token)


class _FewTiles(Tiles):
    def __init__(self, tiles: Tiles, recorder: Recorder) -> None:
        vars(self).update(vars(tiles), weights=_RecordedWeights(tiles.weights, recorder))
        self._recorder = recorder

    def of(self, inputs: Sequence[Tensor]) -> Iterator[list[Tensor]]:
        for number, arguments in enumerate(super().of(inputs), 1):
            is_last = number == _TILES_THAT_RUN
            with self._recorder.repeating(len(self.sizes) - number + 1 if is_last else 1):
                yield arguments
            if is_last:
                return

    def parts_of(self, output: Tensor) -> Sequence[Tensor]:
        return super().parts_of(output)[:_TILES_THAT_RUN]


class _RecordedWeights(Weights):
    """Adds events where `Weights` would call the gatherer."""

    def __init__(self, weights: Weights, recorder: Recorder) -> None:
        vars(self).update(vars(weights))
        self._recorder = recorder

    @contextmanager
    def held(self, tokens: Tokens | None = None) -> Iterator[None]:
        if tokens is not None:
            self._recorder.add_for_weights(EventKind.UNPACK, self._plain)
        self._recorder.add_for_weights(EventKind.HOLD, self._plain)
        try:
            yield
        finally:
            self._recorder.add_for_weights(EventKind.DROP, self._plain)

    def tokens(self) -> dict[Any, Any]:
        self._recorder.add_for_weights(EventKind.SAVE, self._plain)
        return {}
