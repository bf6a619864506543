"""Tensors without memory: see Note [Placeholder] in `sharding/parameters/placeholder.py`."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from zeroimpl.torch_private.compiler import skip_frames
from zeroimpl.torch_private.tensors import storage_address, without_overrides

_KEY = "DeferredInit"
"""A dispatch key above autograd that torch reserves for outside libraries, and does not use."""

_KEYS = torch._C.DispatchKeySet(torch._C._dispatch_key_parse(_KEY))
_SET_DATA_CHECK = "aten::_has_compatible_shallow_copy_type"


class _NoMemory(Tensor):
    """Only used to create a tensor without storage, which torch allows only for a subclass."""

    @classmethod
    def __torch_dispatch__(cls, *_: Any) -> Any:
        return NotImplemented


def tensor_without_memory(
    shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype, device: torch.device, why: str
) -> Tensor:
    """Return a plain tensor that has no storage, and whose operators go to `intercept_operators`.

    Asking for its data pointer raises, with the message `why` where torch's build allows one.
    """
    _let_set_data_pass()
    wrapper = Tensor._make_wrapper_subclass(
        _NoMemory, shape, strides, dtype=dtype, device=device, _extra_dispatch_keys=_KEYS
    )
    tensor = torch.empty(0, dtype=dtype, device=device)
    with without_overrides():
        tensor.data = wrapper  # this copies every dispatch key except Python's
    torch._C._set_throw_on_mutable_data_ptr(tensor)
    if explain := getattr(torch._C, "_set_storage_data_ptr_access_error_msg", None):  # CUDA builds
        explain(storage_address(tensor), why)
    return tensor


@cache
def _let_set_data_pass() -> torch.library.Library:
    """Exempt the operator that `tensor.data = other` calls, which reads no elements."""
    library = torch.library.Library("aten", "IMPL")
    library.impl(_SET_DATA_CHECK, torch.library.fallthrough_kernel, _KEY)
    return library  # the cache keeps it, and so the registration, alive


def is_intercepted(tensor: Tensor) -> bool:
    """Tell whether a tensor is, or points at, a `tensor_without_memory`."""
    return (torch._C._dispatch_keys(tensor) & _KEYS) == _KEYS


@contextmanager
def not_intercepted() -> Iterator[None]:
    """Stop intercepting, for operators that read no element. Any other would crash."""
    with without_overrides(), torch._C._ExcludeDispatchKeyGuard(_KEYS):
        yield


@cache
def intercept_operators(handler: Callable[..., Any]) -> dict[str, torch.library.Library]:
    """Call `handler(operator, *args, **kwargs)` for each operator on a tensor without memory.

    Under a dispatch mode, torch cannot call a fallback that is written in Python. So each operator
    that exists now gets a kernel of its own, which takes about 0.1 s in all, and only operators
    that are registered later rely on the fallback.
    """

    def kernel(space: str, name: str, overload: str, /, *args: Any, **kwargs: Any) -> Any:
        packet = getattr(getattr(torch.ops, space), name)
        return handler(getattr(packet, overload or "default"), *args, **kwargs)

    skip_frames(kernel, callees=True)
    libraries = {"_": torch.library.Library("_", "IMPL")}
    libraries["_"].fallback(handler, _KEY)
    for qualified in set(torch._C._dispatch_get_all_op_names()) - {_SET_DATA_CHECK}:
        space, _, rest = qualified.partition("::")
        name, _, overload = rest.partition(".")
        if space not in libraries:
            libraries[space] = torch.library.Library(space, "IMPL")
        native: Any = libraries[space].m
        native.impl(qualified, _KEY, partial(kernel, space, name, overload), False)
    return libraries


@cache
def intercept_torchscript(handler: Callable[..., Any]) -> None:
    """Call `handler(function, args, kwargs)` for each call from Python into TorchScript.

    TorchScript ignores `__torch_function__`, and its fused kernels read memory without calling any
    operator, so nothing else would notice that it uses a tensor.
    """

    def patch(kind: Any) -> None:
        call = kind.__call__

        def __call__(*args: Any, **kwargs: Any) -> Any:
            return handler(call, args, kwargs)

        skip_frames(__call__, callees=True)
        kind.__call__ = __call__

    patch(torch._C.ScriptFunction)
    patch(torch._C.ScriptMethod)
