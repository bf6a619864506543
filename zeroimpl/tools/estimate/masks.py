"""Gives a sliced fake copy its lazy masks, without looking at every pair of tokens.

The engine finds each query's keys by evaluating the model's mask, and then attends piece by piece:
see Note [Key ranges]. A recording has no padding and no packed documents, so its only masks are
windows. Two queries show the width, and one piece of each kind stands for all that are like it.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from zeroimpl.parallel.sequence.masks import LazyMask, wrapped_sdpa_masks
from zeroimpl.parallel.sequence.ranges import KeyRanges, Piece, tile_size
from zeroimpl.tools.estimate.recording import Recorder

_NEVER_SKIP = {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}


def windows(recorder: Recorder, on_gpus: bool) -> AbstractContextManager[None]:
    """Replace Transformers' function for the masks of "sdpa". The engine wraps this one."""
    tile = tile_size(torch.device("cuda" if on_gpus else "cpu"))
    return wrapped_sdpa_masks(partial(_window_mask, recorder, tile))


def _window_mask(
    recorder: Recorder, tile: int, build: Callable[..., Any], /, *args: Any, **given: Any
) -> Tensor | None:
    length = given.get("q_length", 0)
    if args or length != given.get("kv_length") or length <= tile_size(torch.device("cpu")):
        return build(*args, **given)
    if build(**given | {"mask_function": lambda batch, *_: batch >= 0, "use_vmap": False}) is None:
        return None
    rows = (
        build(**given | _NEVER_SKIP | {"q_offset": query, "q_length": 1})
        for query in (length // 2, length - 1)
    )
    width = max(int(row[0].sum()) for row in rows)
    return LazyMask.of(_Window(given["batch_size"], length, width, min(tile, length), recorder))


class _Window(KeyRanges):
    """Each query sees the `width` keys up to its own."""

    def __init__(self, batch: int, length: int, width: int, tile: int, recorder: Recorder) -> None:
        stop = torch.arange(1, length + 1).expand(batch, length)
        seen = torch.ones(batch, length, dtype=torch.bool)
        super().__init__((stop - width).clamp(min=0), stop, seen)
        start = width if width >= tile else 0
        last = slice(length - tile, length), slice(max(length - tile - width + 1, 0), length)
        counts = [
            (Piece(0, slice(0, start), slice(0, start), is_causal=True), batch * (start > 0)),
            (Piece(0, *last, needs_mask=True), batch * math.ceil((length - start) / tile)),
        ]
        vars(self)["pieces"] = _RepeatedPieces(counts, recorder)


class _RepeatedPieces:
    """Yields each piece once, and has its operators counted as often as it occurs."""

    def __init__(self, counts: list[tuple[Piece, int]], recorder: Recorder) -> None:
        self._counts, self._recorder = counts, recorder

    def __iter__(self) -> Iterator[Piece]:
        for piece, times in self._counts:
            if times:
                with self._recorder.repeating(times):
                    yield piece
