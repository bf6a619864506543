"""Autograd's state, its saved-tensor hooks, and the modes and transforms around an operator."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import wraps
from threading import get_ident
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.utils._python_dispatch import (
    _disable_current_modes,
    _get_current_dispatch_mode,
    _pop_mode_temporarily,
)

from zeroimpl.torch_private.tensors import tree_leaves, without_overrides

_NO_CONTEXT = nullcontext()


# The graph, and the running backward

next_node_number: Callable[[], int] = vars(torch._C._autograd)["_get_sequence_nr"]
"""Return the number that autograd will give to the next node that this thread makes."""


def function_nodes(output: Any, first: int) -> Iterator[Any]:
    """Yield the `ctx` of each `autograd.Function` behind an output, from node number `first` on."""
    stack, seen = [x.grad_fn for x in tree_leaves(output) if isinstance(x, Tensor)], set()
    while stack:
        node = stack.pop()
        if node is not None and node not in seen and node._sequence_nr() >= first:
            seen.add(node)
            stack += [earlier for earlier, _ in node.next_functions]
            if is_function_node(node):
                yield node


def is_function_node(node: Any) -> bool:
    """Return whether a node of the graph is the `ctx` of an `autograd.Function`."""
    return isinstance(node, torch.autograd.function.BackwardCFunction)


def output_numel(node: Any) -> int:
    """Return the number of elements in the first output of the operation behind a node."""
    return torch.Size(node._input_metadata[0].shape).numel()


def in_backward() -> bool:
    """Tell whether the caller is running inside a backward pass of autograd."""
    return torch._C._current_graph_task_id() != -1


def in_function_forward() -> bool:
    """Tell whether the caller is running inside the forward of an `autograd.Function`."""
    return not torch._C._is_fwd_grad_enabled()


def reaches_all_leaves() -> bool:
    """Tell whether the running backward is neither `autograd.grad` nor one with `inputs`."""
    return torch.autograd._is_checkpoint_valid()


def in_plain_backward() -> bool:
    """Tell whether the running backward accumulates into all leaves, and builds no graph."""
    return reaches_all_leaves() and not torch.is_grad_enabled()


def after_backward(callback: Callable[[], None]) -> None:
    """Have autograd call `callback` when the running backward ends without an error."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def count_gradient_hooks(leaf: Tensor) -> int:
    """Count a leaf's hooks, both those before and those after its gradient is accumulated."""
    with without_overrides():
        return len(leaf._backward_hooks or ()) + len(leaf._post_accumulate_grad_hooks or ())


@contextmanager
def without_tensor_hooks(leaves: Sequence[Tensor]) -> Iterator[None]:
    """Suspend the hooks of `register_hook` on leaves, which even `autograd.grad` would run."""
    with without_overrides():
        tables = [(hooks, dict(hooks)) for leaf in leaves if (hooks := leaf._backward_hooks)]
    for hooks, _ in tables:
        hooks.clear()
    try:
        yield
    finally:
        for hooks, before in tables:
            hooks.update(before)


def cast_source(tensor: Tensor) -> Tensor | None:
    """Return the leaf that `tensor` is an unedited cast of, if autograd recorded one."""
    node = tensor.grad_fn
    if node is None or node.name() != "ToCopyBackward0" or tensor._version:
        return None
    return getattr(node.next_functions[0][0], "variable", None)


# Saved-tensor hooks

PackHook = Callable[[Tensor], Any]
UnpackHook = Callable[[Any], Tensor]


def top_saved_tensor_hooks() -> tuple[PackHook, UnpackHook] | None:
    """Return the innermost pair of saved-tensor hooks, the only pair that autograd applies."""
    return torch._C._autograd._top_saved_tensors_default_hooks(False)


def push_saved_tensor_hooks(pack: PackHook, unpack: UnpackHook) -> None:
    torch._C._autograd._push_saved_tensors_default_hooks(pack, unpack)


def pop_saved_tensor_hooks() -> None:
    torch._C._autograd._pop_saved_tensors_default_hooks()


def saved_tensor_hooks_are_allowed() -> bool:
    """Return False inside `torch.func.grad` and its relatives, which forbid such hooks."""
    return torch._C._autograd._saved_tensors_hooks_is_enabled()  # type: ignore[attr-defined]


def is_checkpoint_hook(pack: PackHook) -> bool:
    """Tell whether a pack hook belongs to non-reentrant activation checkpointing."""
    return getattr(pack, "__module__", None) == "torch.utils.checkpoint"


@contextmanager
def yielding_saved_tensor_hooks(pack: PackHook, unpack: UnpackHook) -> Iterator[None]:
    """Apply saved-tensor hooks that are suspended while `torch.func` forbids hooks.

    Ordinary hooks would make `torch.func.grad` raise. torch has no callback for the moment at which
    it forbids or allows hooks, so those two functions are wrapped inside the block.
    """
    switches: Any = torch._C._autograd
    forbid, allow = switches._saved_tensors_hooks_disable, switches._saved_tensors_hooks_enable
    suspended: set[int] = set()  # each thread has its own hooks

    @wraps(forbid)
    def suspend(*args: Any, **kwargs: Any) -> None:
        if top_saved_tensor_hooks() == (pack, unpack):
            pop_saved_tensor_hooks()
            suspended.add(get_ident())
        try:
            forbid(*args, **kwargs)
        except RuntimeError:  # there are other hooks
            resume()
            raise

    @wraps(allow)
    def resume() -> None:
        allow()
        if get_ident() in suspended:
            suspended.remove(get_ident())
            push_saved_tensor_hooks(pack, unpack)

    push_saved_tensor_hooks(pack, unpack)
    switches._saved_tensors_hooks_disable = suspend
    switches._saved_tensors_hooks_enable = resume
    try:
        yield
    finally:
        switches._saved_tensors_hooks_disable = forbid
        switches._saved_tensors_hooks_enable = allow
        pop_saved_tensor_hooks()


# Dispatch modes and torch.func


def operators_are_intercepted() -> bool:
    """Tell whether a mode, `torch.func`, forward-mode autograd or a patch may change `F.linear`."""
    modes = torch._C._len_torch_function_stack() + torch._C._len_torch_dispatch_stack()
    transforms = torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0
    return bool(modes) or transforms or torch.nn.functional.linear is not torch._C._nn.linear


def outside_transforms() -> AbstractContextManager[Any]:
    """Hide the operators inside the block from whatever is transforming the model's operators.

    zeroimpl's own copies need this. Selective checkpointing expects a recompute to run exactly the
    operators of its forward, `torch.func` refuses writes to outside buffers, and a tracer's fake
    mode would skip them.
    """
    top, transforms = _get_current_dispatch_mode(), torch._C._are_functorch_transforms_active()
    if top is None and not transforms:
        return _NO_CONTEXT
    return _without_transforms(top, transforms)


@contextmanager
def _without_transforms(top: Any, transforms: bool) -> Iterator[None]:
    with ExitStack() as stack:
        if transforms:
            stack.enter_context(torch._C._DisableFuncTorch())
        if type(top).__module__ == "torch.utils.checkpoint":
            stack.enter_context(_pop_mode_temporarily())
        elif top is not None and top.is_infra_mode():
            stack.enter_context(_disable_current_modes())
        yield
