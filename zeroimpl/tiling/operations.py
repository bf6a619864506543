"""The operations that lazy logits record or do tile by tile: see Note [Lazy logits].

Each handler takes the function and its arguments. It returns `NotImplemented` for a form of the
call that it does not know, and the logits are then materialized.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from zeroimpl.tiling.compute import Autocast
from zeroimpl.tiling.logits import MISSED_HOOK, LazyLogits, Recipe, name_of
from zeroimpl.torch_private import storage_address, tree_leaves, without_overrides

Function = Callable[..., Any]

_METADATA = """
    __hash__ __len__ _version device dim dtype element_size get_device grad_fn is_complex
    is_contiguous is_cpu is_cuda is_floating_point is_leaf is_meta is_mps is_nested is_quantized
    is_sparse is_xpu layout ndim ndimension nelement new_empty new_full new_ones new_zeros numel
    requires_grad shape size stride
"""
_NEEDS_SAMPLE = ("new_empty", "new_full", "new_ones", "new_zeros")


def run_lazily(func: Function, args: Any, kwargs: dict[str, Any]) -> Any:
    """Return the result of a call on lazy logits, or `NotImplemented` if it needs their values."""
    name = name_of(func)
    is_attribute = name != getattr(func, "__name__", "")
    if not (
        is_attribute or any(func is getattr(space, name, None) for space in (Tensor, torch, F))
    ):
        name = _OPERATORS.get(func, "")
    if not args and "input" in kwargs:
        kwargs = dict(kwargs)
        args = (kwargs.pop("input"),)
    lazy = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, LazyLogits)]
    if (handler := _HANDLERS.get(name)) is None or not lazy:
        return NotImplemented
    if handler is not _watch_gradient and not all(logits.is_lazy for logits in lazy):
        return NotImplemented
    if handler is _elementwise:
        return _elementwise(func, args, kwargs)
    if handler is _in_place:
        func = getattr(Tensor, _IN_PLACE[name])
    if len(lazy) > 1 or lazy[0] is not args[0] or "out" in kwargs:
        return NotImplemented
    return handler(func, *args, **kwargs)


def _metadata(func: Function, logits: LazyLogits, *args: Any, **kwargs: Any) -> Any:
    if func.__name__ in _NEEDS_SAMPLE:
        return func(logits.recipe.sample, *args, **kwargs)
    with without_overrides():
        return func(logits, *args, **kwargs)


def _detach(func: Function, logits: LazyLogits) -> Tensor:
    return logits.derive(is_view=True, differentiable=False)


def _watch_gradient(func: Function, logits: LazyLogits, *args: Any) -> Any:
    """A hook sees the gradient of the whole logits, which a tiled loss has never passed through."""
    if args and getattr(args[0], "__module__", None) == "torch.autograd.graph":
        return _metadata(func, logits, *args)  # the counter of FLOPs only asks where backward is
    rows = logits.recipe.rows
    if logits.recipe.differentiable:
        if rows.paths > (0 if logits.is_lazy else 1):  # once materialized, it is a path itself
            raise RuntimeError(MISSED_HOOK.format(func.__name__))
        rows.is_watched = True
    return NotImplemented


# Operations on each token alone, which are recorded


def _record(logits: LazyLogits, steps: Function, sample: Tensor, is_view: bool = False) -> Tensor:
    """Return logits with new steps. They run under the autocast of now, whenever they do."""
    autocast = Autocast.now(sample.device)

    def recorded(tile: Tensor) -> Tensor:
        with autocast.again():
            return steps(tile)

    return logits.derive(is_view, steps=recorded, sample=sample)


def _then(logits: LazyLogits, step: Function, is_view: bool = False) -> Tensor:
    earlier = logits.recipe.steps
    return _record(logits, lambda tile: step(earlier(tile)), step(logits.recipe.sample), is_view)


def _elementwise(func: Function, args: Any, kwargs: dict[str, Any]) -> Any:
    """The other operands may be numbers, constants for each word, or logits of the same tokens."""
    operands = [*args, *kwargs.values()]
    lazy = [x for x in operands if isinstance(x, LazyLogits)]
    if not lazy or "out" in kwargs or kwargs.get("inplace"):
        return NotImplemented
    first = lazy[0].recipe
    for position, x in enumerate(operands):
        if isinstance(x, LazyLogits):
            other = operands[position] = x.recipe
            same = other.rows is first.rows and other.index is first.index
            if not same or other.differentiable != first.differentiable:
                return NotImplemented
        elif isinstance(x, Tensor):
            if x.requires_grad or x.shape[:-1].numel() != 1 or x.dim() > first.index.dim():
                return NotImplemented
            operands[position] = x.reshape(x.shape[-1:]).clone()
    count, keys = len(args), list(kwargs)

    def call(values_of: Callable[[Recipe], Tensor]) -> Tensor:
        values = [values_of(x) if isinstance(x, Recipe) else x for x in operands]
        return func(*values[:count], **dict(zip(keys, values[count:], strict=True)))

    sample = call(lambda recipe: recipe.sample)
    if sample is NotImplemented or not sample.is_floating_point():
        return NotImplemented
    return _record(lazy[0], lambda tile: call(lambda recipe: recipe.steps(tile)), sample)


def _in_place(func: Function, logits: LazyLogits, *args: Any, **kwargs: Any) -> Any:
    """Record `logits /= temperature` and its like. `func` is the form that is not in place."""
    if logits.recipe.differentiable and not torch.is_grad_enabled():
        return NotImplemented
    result = _elementwise(func, (logits, *args), kwargs)
    if result is NotImplemented or (result.shape, result.dtype) != (logits.shape, logits.dtype):
        return NotImplemented
    return logits.edited(result)


def _cast(func: Function, logits: LazyLogits, *args: Any, **kwargs: Any) -> Any:
    sample = logits.recipe.sample
    cast = func(sample, *args, **kwargs)
    if cast is sample:
        return logits
    if cast.device != sample.device or not cast.is_floating_point() or kwargs.get("copy"):
        return NotImplemented
    return _then(logits, lambda tile: tile.to(cast.dtype))


def _is_vocabulary(logits: Tensor, dim: Any) -> bool:
    return type(dim) is int and dim in (-1, logits.dim() - 1)


def _softmax(func: Function, logits: LazyLogits, dim: Any = None, *args: Any, **kwargs: Any) -> Any:
    if not _is_vocabulary(logits, dim):
        return NotImplemented
    return _then(logits, lambda tile: func(tile, -1, *args, **kwargs))


# Views and slices of the tokens, which apply to the index


def _with_index(logits: LazyLogits, index: Tensor, in_order: bool) -> Tensor:
    recipe = logits.recipe
    is_view = storage_address(index) == storage_address(recipe.index)
    return logits.derive(is_view, index=index, in_order=in_order and recipe.in_order)


def _reshape(func: Function, logits: LazyLogits, *args: Any, **kwargs: Any) -> Any:
    """Any change of shape that leaves the vocabulary as the last dimension."""
    twin = torch.empty_strided(logits.shape, logits.stride(), dtype=logits.dtype, device="meta")
    result = func(twin, *args, **kwargs)
    if result is twin:
        return logits
    if result.shape[-1:] != twin.shape[-1:] or result.dtype != twin.dtype or not twin.numel():
        return NotImplemented
    index = logits.recipe.index.reshape(*result.shape[:-1], 1)
    return _with_index(logits, index.contiguous() if result.is_contiguous() else index, True)


def _split(func: Function, logits: LazyLogits, *args: Any, **kwargs: Any) -> Any:
    position = 0 if func.__name__ == "unbind" else 1
    if _is_vocabulary(logits, args[position] if len(args) > position else kwargs.get("dim", 0)):
        return NotImplemented
    parts = func(logits.recipe.index, *args, **kwargs)
    return tuple(_with_index(logits, part, False) for part in parts)


def _getitem(func: Function, logits: LazyLogits, key: Any) -> Any:
    """Any index of the tokens, with a slice of the vocabulary."""
    keys = list(key) if isinstance(key, tuple) else [key]
    if any(isinstance(k, bool | list) or not _is_index(k) for k in keys):
        return NotImplemented
    used = sum(_dimensions_indexed(k) for k in keys)
    words = slice(None)
    if used == logits.dim() or any(k is ... for k in keys[:-1]):
        if not isinstance(words := keys[-1], slice):
            return NotImplemented
        keys[-1] = slice(None)
    index = logits.recipe.index[tuple(keys)]
    whole = all(k is ... or (isinstance(k, slice) and k == slice(None)) for k in keys)
    result: Any = _with_index(logits, logits.recipe.index if whole else index, whole)
    if words == slice(None):
        return result
    return _then(result, lambda tile: tile[:, words], is_view=True)


def _is_index(key: Any) -> bool:
    if isinstance(key, Tensor):
        return key.dtype in (torch.bool, torch.int32, torch.int64)
    return key is None or key is ... or isinstance(key, int | slice)


def _dimensions_indexed(key: Any) -> int:
    if isinstance(key, Tensor) and key.dtype == torch.bool:
        return key.dim()
    return 0 if key is None or key is ... else 1


# Reductions over the vocabulary, which are computed tile by tile


def _reduce(
    func: Function, logits: LazyLogits, dim: Any = None, keepdim: bool = False, **kwargs: Any
) -> Any:
    if not _is_vocabulary(logits, dim):
        return NotImplemented
    with torch.set_grad_enabled(torch.is_grad_enabled() and func.__name__ != "argmax"):
        return logits.recipe.per_token(lambda tile: func(tile, -1, keepdim, **kwargs))


def _gather(func: Function, logits: LazyLogits, dim: Any, index: Tensor, **kwargs: Any) -> Any:
    recipe = logits.recipe
    if not _is_vocabulary(logits, dim) or index.shape[:-1] != recipe.tokens or kwargs:
        return NotImplemented
    words = index.reshape(recipe.tokens.numel(), index.shape[-1])
    return recipe.per_token(lambda tile, wanted: tile.gather(-1, wanted), words)


def _loss(func: Function, logits: LazyLogits, target: Tensor, **options: Any) -> Any:
    """`cross_entropy` or `nll_loss`, which pass all their options by keyword."""
    recipe, weight = logits.recipe, options.get("weight")
    reduction = options.pop("reduction", "mean")
    legacy = options.get("size_average") is not None or options.get("reduce") is not None
    if logits.dim() != 2 or target.shape != recipe.tokens or target.is_floating_point() or legacy:
        return NotImplemented
    if reduction not in ("none", "sum", "mean"):
        return NotImplemented

    def losses(tile: Tensor, labels: Tensor) -> Tensor:
        return func(tile, labels, reduction="none", **options)

    if reduction == "none":
        return recipe.per_token(losses, target)
    dtype = losses(recipe.sample, target.new_zeros(1)).dtype
    wide = torch.promote_types(dtype, torch.float32)
    total = recipe.total(lambda tile, labels: losses(tile, labels).sum(dtype=wide), target)
    if reduction == "mean":
        counted = target != options.get("ignore_index", -100)
        count = counted.sum() if weight is None else (weight[target * counted] * counted).sum()
        # As in torch, the mean of no tokens is NaN, and its gradient is zero.
        total = (total / count.masked_fill(count == 0, 1)).masked_fill(count == 0, torch.nan)
    return total.to(dtype)


_ARITHMETIC = ("add", "sub", "mul", "div")
_IN_PLACE = {f"{name}_": name for name in (*_ARITHMETIC, "tanh", "clamp", "masked_fill")}
_IN_PLACE |= {f"__i{name}__": name for name in _ARITHMETIC} | {"__itruediv__": "div"}
_OPERATORS: dict[Function, str] = {Tensor.__rtruediv__: "div", Tensor.__pow__: "pow"}
"""The operators whose functions go by another name."""
_NAMES: dict[Function, str] = {
    _metadata: _METADATA,
    _detach: "detach data",
    _watch_gradient: "register_hook retain_grad",
    _elementwise: """
        __add__ __mul__ __neg__ __radd__ __rmul__ __rsub__ __sub__ __truediv__ add clamp clip div
        exp log masked_fill mul neg pow sigmoid square sub tanh true_divide
    """,
    _in_place: " ".join(_IN_PLACE),
    _cast: "bfloat16 double float half to type_as",
    _softmax: "log_softmax softmax",
    _reshape: "contiguous flatten reshape squeeze unflatten unsqueeze view",
    _split: "chunk split unbind",
    _getitem: "__getitem__",
    _reduce: "amax amin argmax logsumexp mean sum",
    _gather: "gather",
    _loss: "cross_entropy nll_loss",
}
_HANDLERS = {name: handler for handler, names in _NAMES.items() for name in names.split()}
