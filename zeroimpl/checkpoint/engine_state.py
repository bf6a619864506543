"""What a save or a load sees of an engine, and the names under which it knows the tensors."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from zeroimpl.checkpoint.contents import OUTSIDE
from zeroimpl.checkpoint.safetensors import TensorSpec
from zeroimpl.config import Config
from zeroimpl.distributed.mesh import Mesh
from zeroimpl.optim.step import Stepper
from zeroimpl.sharding.adapters import adapted_weights, plain_tensors
from zeroimpl.sharding.parameters.info import ParamInfo, param_info
from zeroimpl.sharding.runtime import Runtime


@dataclass
class EngineState:
    """The parts of an engine that are saved or loaded. The engine makes one for each call."""

    model: nn.Module
    config: Config
    runtime: Runtime
    stepper: Stepper | None
    scheduler: Any
    accumulation_steps: int

    def reconcile(self) -> None:
        """Make the ranks' weights equal, if an optimizer's local steps have made them differ."""
        if self.stepper is not None:
            self.stepper.reconcile()

    @property
    def mesh(self) -> Mesh:
        return self.runtime.resources.comm.topology.mesh

    @property
    def groups(self) -> list[dict[str, Any]]:
        return self.stepper.updater.optimizer.param_groups if self.stepper else []

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """The shapes of the model's parameters and buffers, by name."""
        named = *self.model.named_parameters(), *self.model.named_buffers()
        return {plain_name(name): NamedTensor(tensor).described.shape for name, tensor in named}

    @property
    def named_groups(self) -> list[dict[str, Tensor]]:
        """The optimizer's parameter groups, each as a dict from names to parameters."""
        names = {param: plain_name(name) for name, param in self.model.named_parameters()}
        return [
            {names.get(param, f"{OUTSIDE} {i})"): param for i, param in enumerate(group["params"])}
            for group in self.groups
        ]


@dataclass
class NamedTensor:
    """A tensor of the model with its names. A tied tensor has several, and the first counts."""

    tensor: Tensor
    names: list[str] = field(default_factory=list)

    @property
    def name(self) -> str:
        return self.names[0]

    @property
    def info(self) -> ParamInfo | None:
        """None unless it is a sharded parameter."""
        return param_info(self.tensor)

    @cached_property
    def described(self) -> TensorSpec:
        """The shape and dtype. They come from the plan, since a sharded parameter's are slow."""
        if (info := self.info) is None:
            return TensorSpec(tuple(self.tensor.shape), self.tensor.dtype)
        plan = info.unit.plan
        return TensorSpec(tuple(plan.parameters[info.position].shape), plan.dtype)


class Inventory:
    """All that is saved of a model: its state dict, and parameters that only the optimizer has."""

    def __init__(self, engine: EngineState) -> None:
        self.state = engine.model.state_dict(keep_vars=True)
        _add_parts(self.state, engine.model)
        self.keys = {plain_name(key): key for key in self.state}
        """The state dict's key for each name."""
        self.extras: dict[str, Any] = {}
        """The state dict's values that are not dense tensors, such as a module's extra state."""
        items: dict[Tensor, NamedTensor] = {}
        for name, key in self.keys.items():
            if _is_dense(value := self.state[key]):
                items.setdefault(value, NamedTensor(value)).names.append(name)
            else:
                self.extras[name] = value
        names = {param: plain_name(name) for name, param in engine.model.named_parameters()}
        optimized = [param for group in engine.groups for param in group["params"]]
        outside = (param for param in optimized if param not in names)
        names.update({param: f"{OUTSIDE} {i})" for i, param in enumerate(list(outside))})
        for param in optimized:
            if param not in items and param_info(param):
                # A state dict hook may have put another tensor under the parameter's own name.
                name = f"{OUTSIDE}: {names[param]})" if names[param] in self.keys else names[param]
                items[param] = NamedTensor(param, [name])
        self.items = items
        """Each dense tensor once, even if it is tied."""


def plain_name(key: str) -> str:
    """Remove the `_orig_mod` that `torch.compile` adds, so that names do not depend on it."""
    return ".".join(part for part in key.split(".") if part != "_orig_mod")


def order_of(info: ParamInfo) -> list[int]:
    """Return a parameter's dimensions in its shard, from the slowest to the fastest."""
    strides = info.unit.strides[info.position]
    return sorted(range(len(strides)), key=lambda dimension: -strides[dimension])


def part_to_save(info: ParamInfo, shared: bool = True) -> tuple[int, slice]:
    """Return the first element of a parameter that this rank saves, and the span in its shard.

    That is the rank's piece, cut down to its share of the shard if the shard has replicas. If
    the writing is not to be `shared`, the first replica has all of it.
    """
    unit, index = info
    piece, replicas, numel = unit.pieces[index], unit.resources.comm.replicate, unit.shard.numel
    writers = replicas.size if shared else 1
    start = max(piece.in_shard.start, numel * replicas.rank // writers)
    stop = min(piece.in_shard.stop, numel * (replicas.rank + 1) // writers)
    return piece.in_parameter.start + start - piece.in_shard.start, slice(start, stop)


def model_config(model: nn.Module) -> str | None:
    """Return a Transformers model's `config.json`."""
    model = dict(model.named_children()).get("_orig_mod", model)
    config: Any = getattr(model, "config", None)
    if hasattr(type(model), "config_class") and hasattr(config, "to_json_string"):
        return config.to_json_string()
    return None


def _add_parts(state: dict[str, Any], model: nn.Module) -> None:
    """Put the plain tensors of quantized weights into a state dict: see Note [Parts]."""
    adapted = {
        weight for _, _, weight, adapter in adapted_weights(model) if not adapter.in_state_dict
    }
    for key, value in list(state.items()):
        if isinstance(value, Tensor) and value in adapted:
            del state[key]
            state.update(plain_tensors(value, key))


def _is_dense(value: Any) -> bool:
    if not isinstance(value, Tensor):
        return False
    if param_info(value):
        return True
    plain = type(value).__torch_dispatch__ is Tensor.__torch_dispatch__
    return plain and value.layout is torch.strided and not (value.is_quantized or value.is_nested)
