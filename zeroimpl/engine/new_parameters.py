"""Noticing parameters that a script adds to the model after the engine has been built.

A parameter that is in no unit gets only its own rank's gradient, so the ranks would drift apart.
"""

from itertools import chain

import torch
from torch import nn

from zeroimpl.sharding.parameters.info import param_info
from zeroimpl.torch_private import member_tables


class NewParameters:
    """Scans the model around each forward. Parameters that a forward itself makes are ignored."""

    def __init__(self, model: nn.Module, device: torch.device) -> None:
        self._model, self._device = model, device
        self._found: set[nn.Parameter] = set()
        self._look()

    def take(self) -> list[nn.Parameter]:
        """Return the parameters that `scan` has found since the last call."""
        found, self._found = self._found, set()
        return [param for param in self._model.parameters() if param in found] if found else []

    def scan(self, after_forward: bool) -> None:
        """Find the new parameters that require a gradient. This does not communicate."""
        if self._members() == self._seen:
            return
        before, modules = set(self._seen), list(self._model.modules())
        self._look()
        if after_forward:
            modules = [module for module in modules[1:] if id(module) not in before]
        params = dict.fromkeys(p for module in modules for p in module.parameters(recurse=False))
        new = (p for p in params if id(p) not in before and param_info(p) is None)
        real = (p for p in new if isinstance(p, nn.Parameter) and not nn.parameter.is_lazy(p))
        self._found.update(p for p in real if p.requires_grad and p.device == self._device)

    def _look(self) -> None:
        self._tables = [t for module in self._model.modules() for t in member_tables(module)]
        self._seen = self._members()
        self._alive = [member for table in self._tables for member in table.values()]  # for `id`

    def _members(self) -> list[int]:
        """List all submodules and parameters by id, in a tenth of the time of `parameters()`."""
        return list(map(id, chain.from_iterable(map(dict.values, self._tables))))
