"""What an engine shows of itself to a save or a load, and the names of its tensors."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from zeroimpl.checkpoint.contents import OUTSIDE
from zeroimpl.checkpoint.safetensors import Described
from zeroimpl.config import Config
from zeroimpl.optim.step import Stepper
from zeroimpl.runtime.runtime import Runtime
from zeroimpl.sharding.home import Home, home_of


@dataclass
class Job:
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
    def home(self) -> Home | None:
        return home_of(self.tensor)

    @cached_property
    def described(self) -> Described:
        """From the plan, since a released parameter is slow to answer."""
        if (home := self.home) is None:
            return Described(tuple(self.tensor.shape), self.tensor.dtype)
        return Described(
            tuple(home.unit.plan.parameters[home.position].shape), home.unit.plan.dtype
        )


class Inventory:
    """The model's state dict, and the parameters that are trained without being in it."""

    def __init__(self, job: Job) -> None:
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
            if param not in items and home_of(param):
                taken = names[param] in self.keys  # by what a hook has made of the parameter
                items[param] = Item(
                    param, [f"{OUTSIDE}: {names[param]})" if taken else names[param]]
                )
        self.items = items


def plain_name(key: str) -> str:
    """A checkpoint does not depend on what has been through `torch.compile`."""
    return ".".join(part for part in key.split(".") if part != "_orig_mod")


def order_of(home: Home) -> list[int]:
    """Return a parameter's dimensions in its shard, from the slowest to the fastest."""
    strides = home.unit.strides[home.position]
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
    if home_of(value):
        return True
    plain = type(value).__torch_dispatch__ is Tensor.__torch_dispatch__
    return plain and value.layout is torch.strided and not (value.is_quantized or value.is_nested)
