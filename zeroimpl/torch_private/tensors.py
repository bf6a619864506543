"""Storages, version counters, subclasses and pytrees.

What runs for every saved tensor or gradient is bound without a wrapper.
"""

from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree

storage_address: Callable[[Tensor], int] = vars(torch._C)["_storage_address"]
"""Return a number that all tensors on one storage share. It raises if there is no storage."""

version: Callable[[Tensor], int] = attrgetter("_version")
"""Return a tensor's version counter, which counts in-place edits of it and of its views."""

without_overrides: Callable[[], Any] = torch._C.DisableTorchFunctionSubclass
"""A context manager that disables the `__torch_function__` of tensor subclasses."""

NO_OVERRIDE: Any = torch._C._disabled_torch_function_impl
"""Assign this to a subclass's `__torch_function__` to have torch treat it as a plain tensor."""

tree_leaves, tree_map = _pytree.tree_leaves, _pytree.tree_map
tree_flatten, tree_unflatten = _pytree.tree_flatten, _pytree.tree_unflatten
"""torch's walk over nested lists, tuples, dicts and registered classes, such as a ModelOutput."""


def storage_users(storage: torch.UntypedStorage) -> int:
    """Count the references to a storage: one per tensor on it, and one for `storage` itself."""
    return torch._C._storage_Use_Count(storage._cdata)


def lazy_clone(tensor: Tensor) -> Tensor:
    """Return a copy that shares the tensor's memory until either is written, if torch can."""
    try:
        return torch._lazy_clone(tensor)
    except RuntimeError:  # the memory is not that of the usual allocator
        return tensor.clone()


def lazily_shared_address(tensor: Tensor) -> int | None:
    """Return the address of either side of a `lazy_clone`, or None once it has been written.

    `data_ptr` counts as a write, and so would make the copy.
    """
    is_lazy = tensor.layout is torch.strided and vars(torch._C)["_is_cow_tensor"](tensor)
    return vars(torch._C)["_data_address"](tensor) if is_lazy else None


def view_base(tensor: Tensor) -> Tensor:
    """Return the tensor that `tensor` is a view of, or `tensor` itself."""
    return tensor if (base := tensor._base) is None else base


def wrapper_like(wrapper: Tensor, device: torch.device) -> Tensor:
    """Return a frozen wrapper subclass with another's attributes, and so its inner tensors."""
    twin = Tensor._make_wrapper_subclass(
        type(wrapper), wrapper.shape, wrapper.stride(), dtype=wrapper.dtype, device=device
    )
    vars(twin).update(vars(wrapper))
    return twin


def wrapper_of(kind: Any, shape: Sequence[int], strides: Sequence[int], like: Tensor) -> Any:
    """Return a wrapper subclass without memory, with the dtype and device of `like`."""
    return Tensor._make_wrapper_subclass(kind, shape, strides, dtype=like.dtype, device=like.device)
