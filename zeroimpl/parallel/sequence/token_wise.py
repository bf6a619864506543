"""The functions that run on a `Sliced` tensor's own rows, since they treat each token by itself.

They are those between a model's embedding and its first block, and between its last block and a
loss. A function that is not here, or that is used across tokens, gathers the tensor.

A result with one number for each token, such as a log-probability, is small. It is gathered at
once, so a script gets a plain tensor, and may read it on one rank alone.
"""

from collections.abc import Callable, Sequence
from math import prod
from typing import Any, TypeGuard

import torch
from torch import Tensor

from zeroimpl.parallel.sequence.randomness import OwnRandomNumbers
from zeroimpl.parallel.sequence.sliced import (
    RULES,
    Places,
    Rule,
    Sliced,
    gradient_of_rows,
    on_wrapper,
    select_rows,
    whole_of,
)
from zeroimpl.torch_private import tree_leaves, tree_map, view_base


def _rule(names: str) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        RULES.update(dict.fromkeys(names.split(), rule))
        return rule

    return register


def is_sliced(value: Any) -> TypeGuard[Sliced]:
    """Return whether a value is a `Sliced` that has not been gathered."""
    return isinstance(value, Sliced) and not value.is_gathered


def of_rows(rows: Any, places: Places) -> Any:
    """Wrap each (rows, features) tensor, and gather those with a number for each token."""
    if not isinstance(rows, Tensor):
        return type(rows)([of_rows(each, places) for each in rows])
    if rows.dim() == 1:
        return places.gather(rows[:, None]).squeeze(-1)
    return places.gather(rows) if rows.shape[1] == 1 else Sliced.of(rows, places)


# What needs no values

_rule("""shape dtype device layout ndim size dim numel nelement __len__ __hash__ element_size
    itemsize nbytes is_floating_point is_complex is_cuda is_cpu is_meta is_sparse is_nested
    is_quantized is_contiguous is_leaf grad grad_fn requires_grad requires_grad_ output_nr _version
    is_inference stride get_device ndimension is_xpu is_mps retains_grad _backward_hooks
    _base _is_view new_zeros new_ones new_full new_empty new_tensor""")(on_wrapper)


@_rule("register_hook retain_grad")
def _watched(func: Any, sliced: Sliced, *args: Any, **kwargs: Any) -> Any:
    if sliced.is_gathered:
        return NotImplemented
    sliced.watch_gradient()
    return on_wrapper(func, sliced, *args, **kwargs)


@_rule("backward")
def _backward(func: Any, outputs: Any, grad_tensors: Any = None, **options: Any) -> Any:
    """As a reentrant checkpoint around a block calls it."""
    if not isinstance(grad_tensors, list) or options["inputs"] is not None:
        return NotImplemented
    pairs = [
        (output.rows(), gradient_of_rows(grad, output.places))
        if is_sliced(output) and grad is not None
        else (whole_of(output), whole_of(grad))
        for output, grad in zip(outputs, grad_tensors, strict=True)
    ]
    return func(*zip(*pairs, strict=True), **options)


# Element by element


@_rule("""add sub mul div true_divide pow neg __add__ __radd__ __sub__ __rsub__ __mul__ __rmul__
    __truediv__ __rtruediv__ __rdiv__ __pow__ __neg__ tanh exp log sigmoid abs sqrt rsqrt square
    gelu relu silu clamp clip masked_fill""")
def _pointwise(func: Any, *args: Any, **kwargs: Any) -> Any:
    tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
    sliced = [tensor for tensor in tensors if is_sliced(tensor)]
    if not sliced or "out" in kwargs or kwargs.get("inplace"):
        return NotImplemented
    places = sliced[0].places
    if not all(other.places.is_like(places) for other in sliced):
        return NotImplemented
    if torch.broadcast_shapes(*(tensor.shape for tensor in tensors))[:-1] != places.shape:
        return NotImplemented

    def own_rows(value: Any) -> Any:
        if is_sliced(value):
            return value.rows()
        value = whole_of(value)
        return places.take(value) if isinstance(value, Tensor) and value.dim() > 1 else value

    args, kwargs = tree_map(own_rows, (args, kwargs))
    return Sliced.of(func(*args, **kwargs), places)


@_rule("dropout")
def _dropout(func: Any, sliced: Any, *args: Any, **kwargs: Any) -> Any:
    if not is_sliced(sliced):
        return NotImplemented
    with OwnRandomNumbers(sliced.device, sliced.places.rank):
        return _pointwise(func, sliced, *args, **kwargs)


@_rule("add_ sub_ mul_ div_ __iadd__ __isub__ __imul__ __itruediv__ __idiv__ tanh_ clamp_")
def _in_place(func: Any, sliced: Any, *args: Any, **kwargs: Any) -> Any:
    """With numbers alone, as for a temperature."""
    if not is_sliced(sliced) or any(torch.is_tensor(a) for a in (*args, *kwargs.values())):
        return NotImplemented
    sliced.note_edit(func(sliced.rows(), *args, **kwargs))
    return sliced


@_rule("to type_as float double half bfloat16 contiguous clone detach")
def _cast(func: Any, sliced: Any, *args: Any, **kwargs: Any) -> Any:
    """A move to another device gathers, since the group's collectives would not reach it there."""
    if not is_sliced(sliced):
        return NotImplemented
    args = tuple(arg.new_empty(0) if isinstance(arg, Sliced) else arg for arg in args)
    result = func(rows := sliced.rows(), *args, **kwargs)
    if result.device != rows.device:
        return NotImplemented
    if result is rows:
        return sliced
    return Sliced.of(result, sliced.places, sliced if func.__name__ == "detach" else None)


# Along the last dimension


@_rule("softmax log_softmax logsumexp sum mean amax amin max min argmax argmin gather")
def _along_features(func: Any, sliced: Any, *args: Any, **kwargs: Any) -> Any:
    dim = args[0] if args else kwargs.get("dim")
    if not is_sliced(sliced) or not isinstance(dim, int) or dim not in (-1, sliced.dim() - 1):
        return NotImplemented
    indices = [arg for arg in (*args, *kwargs.values()) if isinstance(arg, Tensor)]
    if "out" in kwargs or any(index.shape[:-1] != sliced.places.shape for index in indices):
        return NotImplemented
    args, kwargs = ((-1, *args[1:]), kwargs) if args else (args, {**kwargs, "dim": -1})
    args, kwargs = tree_map(
        lambda arg: sliced.places.take(whole_of(arg)) if isinstance(arg, Tensor) else arg,
        (args, kwargs),
    )
    return of_rows(func(sliced.rows(), *args, **kwargs), sliced.places)


@_rule("linear")
def _linear(func: Any, sliced: Any = None, *args: Any, **kwargs: Any) -> Any:
    others = (*args, *kwargs.values())
    if not is_sliced(sliced) or any(isinstance(other, Sliced) for other in others):
        return NotImplemented
    return of_rows(func(sliced.rows(), *args, **kwargs), sliced.places)


@_rule("cross_entropy nll_loss")
def _cross_entropy(func: Any, logits: Any, target: Tensor, **options: Any) -> Any:
    """Compute each token's loss on its rank. Every rank gets the sum, or the mean over all."""
    is_usual = not any(options[key] is not None for key in ("weight", "size_average", "reduce"))
    if not (is_sliced(logits) and logits.dim() == 2 and target.shape == logits.shape[:1]):
        return NotImplemented
    if not is_usual or options["reduction"] not in ("none", "sum", "mean"):
        return NotImplemented
    places, reduction = logits.places, options["reduction"]
    own = places.take(whole_of(target)[:, None]).flatten()
    if reduction == "none":
        return of_rows(func(logits.rows(), own, **options), places)
    may_overflow = logits.dtype == torch.float16  # the sum, where the mean would not
    losses = func(logits.rows(), own, **options | {"reduction": "none" if may_overflow else "sum"})
    total = _sum_over_ranks(losses.float().sum() if may_overflow else losses, places)
    if reduction == "sum":
        return total.to(losses.dtype)
    count = (target != options["ignore_index"]).sum()
    # As in torch, the mean of no tokens is NaN, and its gradient is zero.
    return (total / count.clamp(min=1)).to(losses.dtype).masked_fill(count == 0, torch.nan)


@_rule("kl_div")
def _kl_div(func: Any, *args: Any, reduction: str, **options: Any) -> Any:
    """As in distillation, from the logits of two models."""
    if reduction == "mean" or any(options[key] is not None for key in ("size_average", "reduce")):
        return NotImplemented
    terms = _pointwise(func, *args, reduction="none", **options)
    if terms is NotImplemented or reduction == "none":
        return terms
    total = _sum_over_ranks(terms.rows().sum(), terms.places)
    return total / len(args[0]) if reduction == "batchmean" else total


def _sum_over_ranks(number: Tensor, places: Places) -> Tensor:
    return places.gathering(number.view(1, 1), [1] * places.size).sum()


# Rearranging tokens. Each function is applied to the table of the rows' numbers.


def _rearranged(sliced: Sliced, arrange: Callable[[Tensor], Any]) -> Any:
    """`arrange` gets the rows' numbers with a last dimension of 1, and returns one or several."""
    places, rows = sliced.places, sliced.rows()
    owners = places.owners.flatten()
    local_numbers = (owners == places.rank).cumsum(0) - 1
    everything = torch.arange(len(owners), device="cpu")

    def pick(numbers: Tensor) -> Sliced:
        new = places.with_owners(owners[numbers[..., 0]])
        is_view = view_base(numbers) is everything  # a mask or a tensor as an index gives a copy
        picked = select_rows(rows, local_numbers[numbers.flatten()[new.mine]], copy=not is_view)
        return Sliced.of(picked, new, sliced if is_view else None)

    found = arrange(everything.view(*places.shape, 1))
    return pick(found) if isinstance(found, Tensor) else tuple(map(pick, found))


@_rule("view reshape flatten view_as reshape_as squeeze unsqueeze")
def _reshape(func: Any, sliced: Any, *args: Any, **kwargs: Any) -> Any:
    if not is_sliced(sliced):
        return NotImplemented
    args = tuple(_shape_only(arg) if isinstance(arg, Tensor) else arg for arg in args)
    found = func(_shape_only(sliced), *args, **kwargs)
    if found.dim() < 2 or found.shape[-1] != sliced.shape[-1] or found.dtype != sliced.dtype:
        return NotImplemented
    places = sliced.places.with_owners(sliced.places.owners.reshape(found.shape[:-1]))
    return Sliced.of(sliced.rows(), places, view_of=sliced)


@_rule("split chunk unbind")
def _divide(func: Any, sliced: Any, *args: Any, **kwargs: Any) -> Any:
    if not is_sliced(sliced):
        return NotImplemented
    parts = func(_shape_only(sliced), *args, **kwargs)
    dim = kwargs.get("dim", args[-1] if len(args) == 1 + (func.__name__ != "unbind") else 0)
    if dim in (-1, sliced.dim() - 1) or any(part.dim() < 2 for part in parts):
        return NotImplemented
    return _rearranged(sliced, lambda numbers: func(numbers, *args, **kwargs))


@_rule("__getitem__")
def _index(func: Any, sliced: Any, index: Any) -> Any:
    """The last dimension may only be cut, as when a padded vocabulary is."""
    parts = _spelt_out(index, sliced.dim()) if is_sliced(sliced) else None
    if parts is None or not isinstance(features := parts[-1], slice):
        return NotImplemented
    on_host = tuple(part.cpu() if isinstance(part, Tensor) else part for part in parts[:-1])
    shape = sliced.places.owners[on_host].shape
    if not shape or not prod(shape):
        return NotImplemented
    if features != slice(None):
        sliced = Sliced.of(sliced.rows()[:, features], sliced.places, view_of=sliced)
    picked = _rearranged(sliced, lambda numbers: numbers[on_host])
    if sliced.dim() > 2 and prod(shape) <= len(sliced):
        picked.whole()  # one token of each sequence is small, too
    return picked


def _spelt_out(index: Any, dims: int) -> Sequence[Any] | None:
    """Return an index that names every dimension, with no ellipsis. None if it is unusual."""
    parts = list(index) if isinstance(index, tuple) else [index]
    usual = int, slice, Tensor, type(None), type(...)
    if not all(isinstance(part, usual) and not isinstance(part, Sliced | bool) for part in parts):
        return None
    masks = [part for part in parts if isinstance(part, Tensor) and part.dtype == torch.bool]
    named = sum(part is not None and part is not ... for part in parts)
    rest = [slice(None)] * (dims - named - sum(mask.dim() - 1 for mask in masks))
    at = next((n for n, part in enumerate(parts) if part is ...), len(parts))
    return [*parts[:at], *rest, *parts[at + 1 :]]


def _shape_only(tensor: Tensor) -> Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
