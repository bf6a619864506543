"""Which operations on a tensor need none of its values, and so need no gather."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from zeroimpl.sharding.parameters.raw import DATA
from zeroimpl.torch_private import not_intercepted


def _members(owner: object, names: str) -> set[Any]:
    """Look up functions by name, and skip those that this version of torch lacks."""
    return {getattr(owner, name) for name in names.split() if hasattr(owner, name)}


_METHODS = """
    __dir__ __hash__ __len__ dim element_size get_device has_names is_complex is_conj
    is_floating_point is_inference is_neg is_pinned is_same_size is_shared is_signed ndimension
    nelement new new_empty new_empty_strided new_full new_ones new_zeros numel register_hook
    register_post_accumulate_grad_hook requires_grad_ retain_grad size stride
    is_contiguous dim_order
"""
_FUNCTIONS = """
    empty_like full_like is_complex is_floating_point numel ones_like rand_like randint_like
    randn_like result_type zeros_like
"""
_OPERATIONS = _members(Tensor, _METHODS) | _members(torch, _FUNCTIONS)
_ATTRIBUTES_WITH_VALUES = {"T", "mT", "H", "mH", "real", "imag", "data", "__cuda_array_interface__"}
_MOVES = _members(Tensor, "to cpu cuda float half bfloat16 double")
GIVE_ADDRESS = _members(Tensor, "const_data_ptr data_ptr storage untyped_storage")
_VIEW_CHANGES = """
    as_strided_ resize_ resize_as_ share_memory_ squeeze_ storage_offset swapaxes_ swapdims_ t_
    transpose_ unsqueeze_
"""
_CHANGE_VIEW = _members(Tensor, _VIEW_CHANGES) | {DATA.__set__}
_SET_REQUIRES_GRAD = Tensor.requires_grad.__set__  # type: ignore[attr-defined]


def is_metadata(func: Callable[..., Any]) -> bool:
    """Return whether a function or an attribute reads no element of its first argument.

    It may still read its other arguments, as `x.new(weight)` does.
    """
    if func in _OPERATIONS:
        return True
    if getattr(func, "__name__", None) not in ("__get__", "__set__", "__delete__"):
        return False
    descriptor = func.__self__  # type: ignore[attr-defined]
    name = getattr(descriptor, "__name__", None) or descriptor.fget.__name__
    return name not in _ATTRIBUTES_WITH_VALUES


def is_no_op_move(func: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    """Return whether a call is a `to`, or the like, that would return its tensor unchanged."""
    if func not in _MOVES or "memory_format" in kwargs:
        return False
    with not_intercepted():
        probe = args[0].new_empty(0)
        return func(probe, *args[1:], **kwargs) is probe


def needs_own_memory(func: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    """Return whether a call takes a tensor's address, makes it a leaf, or changes what it views.

    Such a call is about the tensor itself, so it cannot be run on a temporary that has the values.
    """
    if func in (Tensor.requires_grad_, _SET_REQUIRES_GRAD):
        return all((*args[1:], *kwargs.values()))
    return func in GIVE_ADDRESS or func in _CHANGE_VIEW


def run_autograd_grad(
    outputs: Any, inputs: Sequence[Any], materialize_grads: bool = False, **options: Any
) -> tuple[Tensor | None, ...]:
    """Run `torch.autograd.grad` with gradient edges in place of parameters, to gather none."""
    with not_intercepted():
        edges = [get_gradient_edge(x) if isinstance(x, Tensor) else x for x in inputs]
    grads = zip(inputs, torch.autograd.grad(outputs, edges, **options), strict=True)
    return tuple(torch.zeros_like(x) if g is None and materialize_grads else g for x, g in grads)
