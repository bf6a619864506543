"""What an engine shows of itself to a save or a load, and the names of its tensors.

Keeping an interrupted update out of everything that saves or exports weights.

An exception inside the step, such as Ctrl-C, leaves some shards updated and others not. Such
weights belong to no step of the run, so they are refused until a checkpoint has been loaded.
"""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from zeroimpl.checkpoint.contents import OUTSIDE, CheckpointError
from zeroimpl.checkpoint.safetensors.header import Described
from zeroimpl.config import Config
from zeroimpl.optim.step import Stepper
from zeroimpl.sharding.call_scope import Hook
from zeroimpl.sharding.parameters.info import ParamInfo, param_info
from zeroimpl.sharding.runtime import Runtime


@dataclass
class EngineState:
    model: nn.Module
    config: Config
    runtime: Runtime
    stepper: Stepper | None
    scheduler: Any
    accumulation_steps: int

    def reconcile(self) -> None:
        """After local steps each rank has other weights, and a file holds only one copy."""
        if self.stepper is not None:
            self.stepper.reconcile()

    @property
    def groups(self) -> list[dict[str, Any]]:
        return self.stepper.updater.optimizer.param_groups if self.stepper else []

    @property
    def named_groups(self) -> list[dict[str, Tensor]]:
        names = {param: plain_name(name) for name, param in self.model.named_parameters()}
        return [
            {names.get(param, f"{OUTSIDE} {i})"): param for i, param in enumerate(group["params"])}
            for group in self.groups
        ]


@dataclass
class Item:
    """A tensor of the model, under all of its names."""

    tensor: Tensor
    names: list[str] = field(default_factory=list)

    @property
    def name(self) -> str:
        return self.names[0]

    @property
    def info(self) -> ParamInfo | None:
        return param_info(self.tensor)

    @cached_property
    def described(self) -> Described:
        """From the plan, since a released parameter is slow to answer."""
        if (info := self.info) is None:
            return Described(tuple(self.tensor.shape), self.tensor.dtype)
        return Described(
            tuple(info.unit.plan.parameters[info.position].shape), info.unit.plan.dtype
        )


class Inventory:
    """The model's state dict, and the parameters that are trained without being in it."""

    def __init__(self, job: EngineState) -> None:
        self.state = job.model.state_dict(keep_vars=True)
        self.keys = {plain_name(key): key for key in self.state}
        """The state dict's key for each name."""
        self.extras: dict[str, Any] = {}
        items: dict[Tensor, Item] = {}
        for name, key in self.keys.items():
            if _is_dense(value := self.state[key]):
                items.setdefault(value, Item(value)).names.append(name)
            else:
                self.extras[name] = value
        names = {param: plain_name(name) for name, param in job.model.named_parameters()}
        optimized = [param for group in job.groups for param in group["params"]]
        outside = (param for param in optimized if param not in names)
        names.update({param: f"{OUTSIDE} {i})" for i, param in enumerate(list(outside))})
        for param in optimized:
            if param not in items and param_info(param):
                taken = names[param] in self.keys  # by what a hook has made of the parameter
                items[param] = Item(
                    param, [f"{OUTSIDE}: {names[param]})" if taken else names[param]]
                )
        self.items = items


def plain_name(key: str) -> str:
    """A checkpoint does not depend on what has been through `torch.compile`."""
    return ".".join(part for part in key.split(".") if part != "_orig_mod")


def order_of(info: ParamInfo) -> list[int]:
    """Return a parameter's dimensions in its shard, from the slowest to the fastest."""
    strides = info.unit.strides[info.position]
    return sorted(range(len(strides)), key=lambda dimension: -strides[dimension])


def model_config(model: nn.Module) -> str | None:
    """Return a Transformers model's `config.json`."""
    model = dict(model.named_children()).get("_orig_mod", model)
    config: Any = getattr(model, "config", None)
    if hasattr(type(model), "config_class") and hasattr(config, "to_json_string"):
        return config.to_json_string()
    return None


def _is_dense(value: Any) -> bool:
    if not isinstance(value, Tensor):
        return False
    if param_info(value):
        return True
    plain = type(value).__torch_dispatch__ is Tensor.__torch_dispatch__
    return plain and value.layout is torch.strided and not (value.is_quantized or value.is_nested)


def refuse_half_an_update(stepper: Stepper | None) -> None:
    """After a disk has failed, all ranks have been told, and may save what is left."""
    if stepper is not None and stepper.half_updated and stepper.runtime.failure is None:
        raise CheckpointError(
            "The last update was interrupted, so only some of the weights have taken it. "
            "Resume from an earlier checkpoint. To save on a signal, train inside "
            "engine.save_before_leaving(), which finishes the step first."
        )


def guard_state_dicts(stepper: Stepper, model: nn.Module) -> None:
    """Make `state_dict()` refuse too, which is where `save_pretrained` and `torch.save` start."""
    reference = weakref.ref(stepper)  # the model must not keep the optimizer's state alive

    def refuse(*_: Any) -> None:
        refuse_half_an_update(reference())

    hooks, optimizer, hook = stepper.runtime.other_hooks, stepper.updater.optimizer, Hook(refuse)
    hooks[model, "state_dict"] = nn.Module.register_state_dict_pre_hook(model, hook)
    hooks[model, "optimizer.state_dict"] = optimizer.register_state_dict_pre_hook(hook)


@contextmanager
def unguarded(stepper: Stepper | None) -> Iterator[None]:
    """Let a load list the tensors of the model that it is going to repair."""
    if stepper is None:
        yield
        return
    before, stepper.half_updated = stepper.half_updated, False
    try:
        yield
    finally:
        stepper.half_updated = before
