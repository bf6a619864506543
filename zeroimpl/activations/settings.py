"""Finding the options of a call of `checkpoint`.

They have two sources. The `activation_checkpointing` block of an engine's config applies while that
engine's model runs, which hooks on its modules keep track of. What is passed to `configure` applies
to the whole process, and overrides the block.
"""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch.distributed as dist
from torch import nn

from zeroimpl.activations.checkpointer import Checkpointer
from zeroimpl.activations.partition import model_parallel_group
from zeroimpl.config import ConfigSource, load_config, read_config
from zeroimpl.config.offload import ActivationCheckpointing
from zeroimpl.sharding.call_scope import CallScope
from zeroimpl.sharding.plan import is_called
from zeroimpl.sharding.runtime import Runtime

_BLOCK = "activation_checkpointing"


@dataclass(eq=False)
class _Scope:
    """One engine's block. The hooks on its model keep it alive, and with it its `Checkpointer`."""

    block: ActivationCheckpointing


class _ScopeHooks(CallScope):
    """Makes an engine's block the current one during each call of one of its modules."""

    def __init__(self, module: nn.Module, scope: _Scope) -> None:
        super().__init__(module)
        self._scope = scope

    @contextmanager
    def around_forward(self, module: nn.Module) -> Iterator[None]:
        _scopes.append(self._scope)
        try:
            yield
        finally:
            _scopes.pop()


@dataclass
class _Configuration:
    """The arguments of the last `configure`, and the checkpointers that were made with them."""

    options: dict[str, Any] | None = None
    group: dist.ProcessGroup | None = None
    checkpointers: weakref.WeakKeyDictionary[_Scope, Checkpointer] = field(
        default_factory=weakref.WeakKeyDictionary
    )


_configuration = _Configuration()
_scopes = [_Scope(ActivationCheckpointing())]
"""A stack: the defaults, and then the blocks of the engines whose models are running."""


def configure(
    mpu_: Any,
    deepspeed_config: ConfigSource = None,
    partition_activations: bool | None = None,
    contiguous_checkpointing: bool | None = None,
    num_checkpoints: int | None = None,
    checkpoint_in_cpu: bool | None = None,
    synchronize: bool | None = None,
    profile: bool | None = None,
) -> None:
    """Set the options of all checkpoints in this process, in place of an earlier call's.

    An option that is None comes from `deepspeed_config`, or without one from the config of the
    engine whose model is running.

    Args:
        mpu_: has `get_tensor_model_parallel_group()` or `get_model_parallel_group()`. None keeps
            that of an earlier call, if there is one.
        deepspeed_config: a dict or a path. Only its `activation_checkpointing` block is read.
        partition_activations: each model-parallel rank keeps one part of every input.
        contiguous_checkpointing: keep the inputs side by side in one reused buffer.
        num_checkpoints: how many checkpoints that buffer has room for at first.
        checkpoint_in_cpu: keep the inputs in host memory.
        synchronize: wait for the device before and after each forward and recompute.
        profile: print the time of each forward and recompute, on rank 0.
    """
    global _configuration
    arguments = {
        "partition_activations": partition_activations,
        "contiguous_checkpointing": contiguous_checkpointing,
        "num_checkpoints": num_checkpoints,
        "checkpoint_in_cpu": checkpoint_in_cpu,
        "synchronize": synchronize,
        "profile": profile,
    }
    given = {name: value for name, value in arguments.items() if value is not None}
    options = _checked(given).model_dump(exclude_unset=True)
    if deepspeed_config is not None:
        options = _checked(read_config(deepspeed_config).get(_BLOCK, {})).model_dump() | options
    group = _configuration.group if mpu_ is None else model_parallel_group(mpu_)
    _configuration = _Configuration(options, group)


def is_configured() -> bool:
    """Tell whether `configure` has been called."""
    return _configuration.options is not None


def reset() -> None:
    """Free the reused buffers. It is safe at any time, and the options stay."""
    for checkpointer in _configuration.checkpointers.values():
        checkpointer.free()


def current_checkpointer() -> Checkpointer:
    scope, checkpointers = _scopes[-1], _configuration.checkpointers
    if scope not in checkpointers:
        options = scope.block.model_copy(update=_configuration.options)
        checkpointers[scope] = Checkpointer(options, _configuration.group)
    return checkpointers[scope]


def hook_checkpointing(model: nn.Module, block: ActivationCheckpointing, runtime: Runtime) -> None:
    """Apply an engine's block while its model, or any part of it, runs, until `runtime` closes.

    Torch's own layers make no checkpoints, so they go without hooks.
    """
    if block.model_dump() == ActivationCheckpointing().model_dump():
        return
    scope = _Scope(block)
    for module in model.modules():
        from_torch = type(module).__module__.startswith("torch.")
        if is_called(module) and (module is model or not from_torch):
            hooks: Any = _ScopeHooks(module, scope)
            runtime.other_hooks[module, _BLOCK] = hooks


def _checked(block: Any) -> ActivationCheckpointing:
    return load_config({_BLOCK: block}).activation_checkpointing
