"""A copy of an optimizer with other tensors for parameters, on which to try what it does.

`copy.deepcopy` will not do: it would copy the weights and their state, and `Optimizer` leaves its
attributes out of a copy.
"""

import random
from collections import OrderedDict, defaultdict, deque
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from copy import copy, deepcopy
from types import MethodType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

_LARGEST_COPIED = 2**16
"""In elements. A larger tensor in an attribute belongs to the real parameters."""


def replicate(optimizer: Optimizer, members: Mapping[int, list[Tensor]]) -> Optimizer:
    """Return a copy without state or hooks. `members` has the parameters of some of its groups."""
    copies = {id(g["params"]): members.get(n, []) for n, g in enumerate(optimizer.param_groups)}
    return _copy(optimizer, {key: list(params) for key, params in copies.items()}, owned=True)


@contextmanager
def trying(device: torch.device) -> Iterator[None]:
    """Keep a trial from moving the random generators, and from spending minutes on compiling."""
    python, numpy = random.getstate(), np.random.get_state()
    try:
        forked = torch.random.fork_rng([device] if device.type == "cuda" else [])
        with forked, torch.compiler.set_stance("force_eager"):
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)


def _copy(value: Any, copies: dict[int, Any], owned: bool) -> Any:
    """Copy what a step may change. Other objects are followed only if an optimizer `owned` them."""
    if isinstance(value, int | float | str | None):
        return value
    if id(value) in copies:
        return copies[id(value)]
    if isinstance(value, Tensor):
        small = not isinstance(value, nn.Parameter) and value.numel() <= _LARGEST_COPIED
        return copies.setdefault(id(value), value.detach().clone() if small else torch.empty(0))
    if isinstance(value, torch.Generator | random.Random | np.random.Generator):
        return deepcopy(value)
    if isinstance(value, MethodType) and id(value.__self__) in copies:
        return MethodType(value.__func__, copies[id(value.__self__)])
    if type(value) in (tuple, set):
        return type(value)(_copy(item, copies, owned) for item in value)
    if type(value) in (list, deque):
        copies[id(value)] = items = copy(value)
        items.clear()
        items.extend([_copy(item, copies, owned) for item in value])
        return items
    if type(value) in (dict, OrderedDict, defaultdict):
        copies[id(value)] = entries = copy(value)
        entries.update({key: _copy(item, copies, owned) for key, item in value.items()})
        return entries
    if isinstance(value, Optimizer):
        copies[id(value.state)] = defaultdict(dict)
        return _copy_object(value, copies, owned=True)
    if isinstance(value, nn.Module):  # through which a trial could reach the real weights
        return nn.Module()
    is_ordinary = type(value).__new__ is object.__new__ and not hasattr(value, "__del__")
    if owned and is_ordinary and hasattr(value, "__dict__"):
        return _copy_object(value, copies, owned=False)
    return value


def _copy_object(value: Any, copies: dict[int, Any], owned: bool) -> Any:
    copies[id(value)] = twin = object.__new__(type(value))
    for name, item in vars(value).items():
        if name.startswith("_optimizer_") and name.endswith("_hooks"):
            vars(twin)[name] = OrderedDict()
        # A method that a scheduler or an engine has wrapped would lead back to the original.
        elif not (callable(item) and callable(getattr(type(value), name, None))):
            vars(twin)[name] = _copy(item, copies, owned)
    return twin
