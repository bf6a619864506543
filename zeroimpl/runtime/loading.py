"""`load_state_dict` on a sharded model: each rank takes its own slice, at full precision.

Torch then copies the value into the parameter. That changes no weight any more, so the masters keep
their precision.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from zeroimpl.runtime.access import name_of
from zeroimpl.runtime.hooks import Hook
from zeroimpl.runtime.runtime import Runtime
from zeroimpl.sharding.home import home_of
from zeroimpl.sharding.parameter import Deferred
from zeroimpl.torch_private import hook_before_loading


def hook_loading(runtime: Runtime, model: nn.Module) -> None:
    for module in model.modules():
        if module not in runtime.load_hooks and any(map(home_of, module.parameters(False))):
            runtime.load_hooks[module] = hook_before_loading(module, Hook(_load))


def _load(
    module: nn.Module, state: Mapping[str, Any], prefix: str, metadata: Mapping[str, Any], *_: Any
) -> None:
    for name, param in module.named_parameters(recurse=False, remove_duplicate=False):
        value, home = state.get(prefix + name), home_of(param)
        if home is None or not isinstance(value, torch.Tensor) or value.shape != param.shape:
            continue
        if metadata.get("assign_to_params_buffers"):
            raise RuntimeError(
                f"assign=True would replace {name_of(home)} with a parameter that is neither "
                "sharded nor trained. Load with assign=False, or before building the engine."
            )
        if home.unit.has_master and not isinstance(value, Deferred):
            home.unit.keeper.write(home, value.detach())
