"""The tables and hooks that modules and optimizers keep."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

# Modules


def children(module: torch.nn.Module) -> dict[str, Any]:
    """Return the module's own dict of children, which is far faster than `named_children`."""
    return module._modules


def member_tables(module: torch.nn.Module) -> list[dict[str, Any]]:
    """Return the module's own dicts of children and parameters. A scripted module has none."""
    return [table for table in (module._modules, module._parameters) if isinstance(table, dict)]


def saved_buffers(model: torch.nn.Module) -> dict[str, Tensor]:
    """Return the buffers that a state dict would have, without running its hooks."""
    return {
        name: buffer
        for path, module in model.named_modules(remove_duplicate=False)
        for name, buffer in module.named_buffers(path, recurse=False)
        if name.rpartition(".")[2] not in module._non_persistent_buffers_set
    }


def with_parameters(module: torch.nn.Module, values: dict[str, Tensor]) -> torch.nn.Module:
    """Return a shallow copy of a module, which has these tensors in place of some parameters."""
    twin = object.__new__(type(module))
    vars(twin).update(vars(module), _parameters={**module._parameters, **values})
    vars(twin).pop("forward", None)  # it would be bound to the original
    return twin


def forward_pre_hooks(module: torch.nn.Module) -> list[Callable[..., Any]]:
    return list(module._forward_pre_hooks.values())


def forward_hooks(module: torch.nn.Module) -> list[Callable[..., Any]]:
    return list(module._forward_hooks.values())


def count_module_hooks(module: torch.nn.Module) -> int:
    """Count the forward and backward hooks that a call of a module runs, global ones included."""
    kinds = ("forward_pre_hooks", "forward_hooks", "backward_pre_hooks", "backward_hooks")
    everyones = vars(torch.nn.modules.module)
    return sum(len(vars(module)[f"_{k}"]) + len(everyones[f"_global_{k}"]) for k in kinds)


def first_forward_hook(module: torch.nn.Module) -> Callable[..., Any] | None:
    """Return the forward hook that torch calls first for a module. Global hooks come first."""
    hooks = torch.nn.modules.module._global_forward_hooks or module._forward_hooks
    return next(iter(hooks.values()), None)


def hook_before_loading(module: torch.nn.Module, hook: Callable[..., None]) -> RemovableHandle:
    """Register a pre-hook for `load_state_dict`, even on a scripted module, which hides it."""
    return torch.nn.Module._register_load_state_dict_pre_hook(module, hook, with_module=True)


# Optimizers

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
    """Tell torch's learning-rate schedulers that the optimizer has stepped, or they would warn."""
    vars(optimizer)["_opt_called"] = True
