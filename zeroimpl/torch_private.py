"""Every call into torch that torch does not promise to keep. Each has a test."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

PackHook = Callable[[Tensor], Any]
UnpackHook = Callable[[Any], Tensor]


def storage_users(storage: torch.UntypedStorage) -> int:
    """Count the references to a storage: one per tensor on it, and one for `storage` itself."""
    return torch._C._storage_Use_Count(storage._cdata)


def version(tensor: Tensor) -> int:
    """Count the in-place edits that autograd has seen on a tensor and its views."""
    return tensor._version


def view_base(tensor: Tensor) -> Tensor:
    """Return the tensor that `tensor` is a view of, or `tensor` itself."""
    base = tensor._base
    return tensor if base is None else base


def without_overrides() -> AbstractContextManager[None]:
    """Switch off the `__torch_function__` of tensor subclasses."""
    return torch._C.DisableTorchFunctionSubclass()


def in_backward() -> bool:
    """Tell whether autograd is running the caller."""
    return torch._C._current_graph_task_id() != -1


def in_plain_backward() -> bool:
    """Tell whether the running backward accumulates into all leaves, and builds no graph."""
    return torch.autograd._is_checkpoint_valid() and not torch.is_grad_enabled()


def count_gradient_hooks(leaf: Tensor) -> int:
    """Count those that run before its gradient is accumulated, and after."""
    with without_overrides():
        return len(leaf._backward_hooks or ()) + len(leaf._post_accumulate_grad_hooks or ())


def after_backward(callback: Callable[[], None]) -> None:
    """Have autograd call `callback` when the running backward ends without an error."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def top_saved_tensor_hooks() -> tuple[PackHook, UnpackHook] | None:
    """Return the innermost pair of saved-tensor hooks, the only pair that autograd applies."""
    return torch._C._autograd._top_saved_tensors_default_hooks(False)


def push_saved_tensor_hooks(pack: PackHook, unpack: UnpackHook) -> None:
    torch._C._autograd._push_saved_tensors_default_hooks(pack, unpack)


def pop_saved_tensor_hooks() -> None:
    torch._C._autograd._pop_saved_tensors_default_hooks()


def is_checkpoint_hook(pack: PackHook) -> bool:
    """Tell whether a pack hook belongs to non-reentrant activation checkpointing."""
    return getattr(pack, "__module__", None) == "torch.utils.checkpoint"


def cast_source(tensor: Tensor) -> Tensor | None:
    """Return the leaf that `tensor` is an unedited cast of, if autograd recorded one."""
    node = tensor.grad_fn
    if node is None or node.name() != "ToCopyBackward0" or tensor._version:
        return None
    return getattr(node.next_functions[0][0], "variable", None)


def group_store(group: dist.ProcessGroup) -> dist.Store:
    """Return the key-value store through which a group's ranks found each other."""
    return dist.distributed_c10d._get_process_group_store(group)


def backend_all_gather(backend: Any, full: Tensor, mine: Tensor) -> dist.Work:
    """Start gloo's or NCCL's own all-gather on connections that belong to no process group."""
    return backend._allgather_base(full, mine)


def backend_reduce_scatter(backend: Any, mine: Tensor, full: Tensor) -> dist.Work:
    return backend._reduce_scatter_base(mine, full)


def set_backend_timeout(options: Any, timeout: timedelta) -> None:
    options._timeout = timeout


_STEP_HOOKS = ("_optimizer_step_pre_hooks", "_optimizer_step_post_hooks")


def step_hooks(optimizer: torch.optim.Optimizer) -> list[list[Callable[..., Any]]]:
    """Return the hooks that run before an optimizer's step, and those that run after it."""
    return [list(vars(optimizer)[name].values()) for name in _STEP_HOOKS]


@contextmanager
def without_step_hooks(optimizer: torch.optim.Optimizer) -> Iterator[None]:
    hooks = {name: vars(optimizer)[name] for name in _STEP_HOOKS}
    vars(optimizer).update({name: {} for name in _STEP_HOOKS})
    try:
        yield
    finally:
        vars(optimizer).update(hooks)


def note_step(optimizer: torch.optim.Optimizer) -> None:
    """Tell torch's schedulers that the optimizer has stepped, or they warn of a wrong order."""
    vars(optimizer)["_opt_called"] = True
