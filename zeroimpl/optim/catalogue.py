"""The optimizers that zeroimpl has of its own, and the updater for any optimizer."""

from importlib import import_module
from importlib.util import find_spec
from typing import Any

import torch
from torch.optim import Optimizer

from zeroimpl.config import Config
from zeroimpl.optim.elementwise import require_elementwise
from zeroimpl.optim.updaters import Updater


def _modules() -> list[Any]:
    names = (f"zeroimpl.optim.{name}" for name in ("onebit", "lamb", "muon", "fused"))
    return [import_module(name) for name in names if find_spec(name)]


def offered() -> dict[str, type[Optimizer]]:
    """By the name that a config gives them."""
    return {k: v for module in _modules() for k, v in getattr(module, "OFFERED", {}).items()}


def updater_for(
    optimizer: Optimizer, config: Config, device: torch.device, as_given: bool = False
) -> Updater:
    """With `as_given`, one of torch's optimizers runs its own code."""
    for module in () if as_given else _modules():
        if updater := module.updater_for(optimizer, config):
            return updater
    require_elementwise(optimizer, device)
    return Updater(optimizer)
