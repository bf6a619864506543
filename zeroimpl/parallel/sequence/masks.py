"""Having Transformers build a `LazyMask` for "sdpa", in place of a mask of S x S.

The model's own mask function is evaluated once, a tile of queries at a time, and only the keys that
each query sees are kept: see Note [Key ranges]. A mask that has no such form is built whole.
"""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import cache, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from zeroimpl.parallel.sequence.ranges import KeyRanges, tile_size
from zeroimpl.torch_private import tree_map, uncompiled, without_overrides, wrapper_of

_SDPA_ARGUMENTS = "query", "key", "value", "attn_mask", "dropout_p", "is_causal"


def lazy_masks() -> AbstractContextManager[None]:
    return wrapped_sdpa_masks(_build)


@contextmanager
def wrapped_sdpa_masks(wrapper: Callable[..., Tensor | None]) -> Iterator[None]:
    """Wrap Transformers' function for the masks of "sdpa", for a block. `wrapper` gets it first."""
    module = sys.modules.get("transformers.masking_utils")
    builders = getattr(module, "ALL_MASK_ATTENTION_FUNCTIONS", {})
    build = builders.get("sdpa")
    if build is None or getattr(build, "func", None) is wrapper:
        yield
        return
    builders["sdpa"] = partial(wrapper, build)
    try:
        yield
    finally:
        del builders["sdpa"]  # which uncovers the one that all registries share
        if builders["sdpa"] is not build:
            builders["sdpa"] = build


@uncompiled
def _build(build: Callable[..., Tensor | None], /, *args: Any, **given: Any) -> Tensor | None:
    length = given.get("q_length")
    if args or length is None or length != given.get("kv_length"):
        return build(*args, **given)
    # Under a pattern that takes no memory, see whether Transformers needs a mask at all.
    sample = build(**given | {"mask_function": _everything, "use_vmap": False})
    if sample is None:
        return None
    tile, has_values = tile_size(sample.device), type(sample) is Tensor and not sample.is_meta
    if length <= tile or not has_values or sample.dtype != torch.bool:
        return build(**given)

    def tiles() -> Iterator[Tensor]:
        always = {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}
        for start in range(0, length, tile):
            offset, size = given.get("q_offset", 0) + start, min(tile, length - start)
            part = build(**given | always | {"q_offset": offset, "q_length": size})
            assert part is not None
            yield part[:, 0]

    ranges = KeyRanges.find(tiles())
    return build(**given) if ranges is None else LazyMask.of(ranges)


def _everything(batch: Tensor, *_: Tensor) -> Tensor:
    return torch.ones_like(batch, dtype=torch.bool)


class LazyMask(Tensor):
    """A mask of (batch, 1, tokens, tokens), which attention uses by its ranges.

    Any other use of its values builds it. From then on attention uses that tensor too, since it
    may have been edited.
    """

    _ranges: KeyRanges
    _whole: Any
    """Returns the whole mask, which it builds once. Aliases share it."""

    @staticmethod
    def of(ranges: KeyRanges, whole: Any = None) -> "LazyMask":
        batch, length = ranges.seen.shape
        shape, strides = (batch, 1, length, length), (length**2, length**2, length, 1)
        mask = wrapper_of(LazyMask, shape, strides, ranges.seen)
        mask._ranges, mask._whole = ranges, whole or cache(partial(ranges.mask, *[slice(None)] * 3))
        return mask

    @classmethod
    @uncompiled
    def __torch_function__(
        cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        with without_overrides():
            if func is F.scaled_dot_product_attention:
                given = dict(zip(_SDPA_ARGUMENTS, args, strict=False)) | kwargs
                mask, is_causal = given.pop("attn_mask"), given.pop("is_causal", False)
                if not is_causal and mask._suits(given["query"], given["key"], given["value"]):
                    return mask._ranges.attend(**given)
                args, kwargs = tree_map(_values_of, (tuple(args), kwargs))
            return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if func in (torch.ops.aten.detach.default, torch.ops.aten.alias.default):
            return LazyMask.of(args[0]._ranges, args[0]._whole)
        args, kwargs = tree_map(_values_of, (tuple(args), kwargs or {}))
        return func(*args, **kwargs)

    def _suits(self, *tensors: Tensor) -> bool:
        """Tell whether attention on these tensors can run by the ranges."""
        fits = all(t.dim() == 4 and t.shape[::2] == self._ranges.seen.shape for t in tensors)
        return fits and not self._whole.cache_info().currsize


def _values_of(value: Any) -> Any:
    return value._whole() if isinstance(value, LazyMask) else value
