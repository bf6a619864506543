"""The operations on a tensor that need none of its values, and so gather nothing."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from zeroimpl.torch_private import not_intercepted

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
_OPERATIONS = frozenset(
    getattr(owner, name)
    for owner, names in ((Tensor, _METHODS), (torch, _FUNCTIONS))
    for name in names.split()
    if hasattr(owner, name)
)
_ATTRIBUTES_WITH_VALUES = frozenset(
    ("T", "mT", "H", "mH", "real", "imag", "data", "__cuda_array_interface__")
)
_MOVES = frozenset(
    getattr(Tensor, name) for name in ("to", "cpu", "cuda", "float", "half", "bfloat16", "double")
)
_ADDRESSES = "const_data_ptr data_ptr storage untyped_storage"
GIVE_ADDRESS = frozenset(getattr(Tensor, n) for n in _ADDRESSES.split() if hasattr(Tensor, n))
_VIEW_CHANGES = """
    as_strided_ resize_ resize_as_ share_memory_ squeeze_ storage_offset swapaxes_ swapdims_ t_
    transpose_ unsqueeze_
"""
_CHANGE_VIEW = frozenset(
    (Tensor.data.__set__, *(getattr(Tensor, name) for name in _VIEW_CHANGES.split()))  # type: ignore[attr-defined]
)
_SET_REQUIRES_GRAD = Tensor.requires_grad.__set__  # type: ignore[attr-defined]


def is_metadata(func: Callable[..., Any]) -> bool:
    """Tell whether it needs no value of its first argument. `x.new(weight)` reads its second."""
    if func in _OPERATIONS:
        return True
    if getattr(func, "__name__", None) not in ("__get__", "__set__", "__delete__"):
        return False
    descriptor = func.__self__  # type: ignore[attr-defined]
    name = getattr(descriptor, "__name__", None) or descriptor.fget.__name__
    return name not in _ATTRIBUTES_WITH_VALUES


def is_no_op_move(func: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    """Tell whether this is a `to` that would return its tensor as it is."""
    if func not in _MOVES or "memory_format" in kwargs:
        return False
    with not_intercepted():
        probe = args[0].new_empty(0)
        return func(probe, *args[1:], **kwargs) is probe


def needs_own_memory(func: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    """Tell whether a call takes a tensor's address, makes it a leaf, or changes what it views."""
    if func in (Tensor.requires_grad_, _SET_REQUIRES_GRAD):
        return all((*args[1:], *kwargs.values()))
    return func in GIVE_ADDRESS or func in _CHANGE_VIEW


def run_autograd_grad(
    outputs: Any, inputs: Sequence[Any], materialize_grads: bool = False, **options: Any
) -> tuple[Tensor | None, ...]:
    """Run `torch.autograd.grad`, which names parameters without reading them."""
    with not_intercepted():
        edges = [
            torch.autograd.graph.get_gradient_edge(x) if isinstance(x, Tensor) else x
            for x in inputs
        ]
    grads: Sequence[Tensor | None] = torch.autograd.grad(outputs, edges, **options)
    if materialize_grads:
        grads = [
            torch.zeros_like(x) if g is None else g for x, g in zip(inputs, grads, strict=True)
        ]
    return tuple(grads)
