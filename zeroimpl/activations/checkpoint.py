"""`checkpoint`: torch's non-reentrant checkpoint, with inputs that may wait on a shelf.

Torch is given the tensors among the arguments, and saves them. For one that is on the shelf it is
given a stand-in: one element, stretched to the same shape. A checkpoint around this one then sees
the same tensors in its forward and in its recompute, even if the options differ between the two.
"""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.utils.checkpoint
from torch import Tensor

from zeroimpl.activations.checkpointer import Checkpointer
from zeroimpl.activations.settings import current_checkpointer
from zeroimpl.activations.store import StoredActivation
from zeroimpl.torch_private import version

Result = TypeVar("Result")

_nested = ContextVar("nested", default=False)
"""A checkpointed function is running. Its recompute brings back the inputs of those inside it."""


def checkpoint(function: Callable[..., Result], /, *args: Any, **kwargs: Any) -> Result:
    """Return `function(*args, **kwargs)`, and keep only the arguments for backward.

    Backward calls the function again, with the same random state and autocast. Tensors may be
    nested in tuples, lists and dicts. `configure`, or the config of the engine whose model is
    running, says where they are kept.
    """
    if not callable(function):
        raise TypeError(
            f"checkpoint needs a function or a module first, not a {type(function).__name__}. "
            "Write checkpoint(layer, x), and not checkpoint(layer(x))."
        )
    if not torch.is_grad_enabled():
        return function(*args, **kwargs)
    return _Call(function, current_checkpointer()).forward(args, kwargs)


non_reentrant_checkpoint = checkpoint


@dataclass
class _Hole:
    """Marks the place of a tensor among the arguments."""

    index: int


class _Call:
    """Lives as long as autograd may ask for the recompute, and so do its copies."""

    def __init__(self, function: Callable[..., Any], checkpointer: Checkpointer) -> None:
        self._function, self._checkpointer = function, checkpointer
        self._copies: dict[int, StoredActivation] = {}

    def forward(self, args: Any, kwargs: Any) -> Any:
        self._template, tensors = _take_apart((args, kwargs))
        self._originals: Any = args, kwargs
        accelerators = (t.device for t in tensors if t.device.type not in ("cpu", "meta"))
        self._device = device = next(accelerators, torch.device("cpu"))
        taken = {
            index: tensor
            for index, tensor in enumerate(tensors)
            if not _nested.get() and self._checkpointer.takes(tensor, device)
        }
        versions = [version(tensor) for tensor in taken.values()]
        passed = [_stand_in(t) if index in taken else t for index, t in enumerate(tensors)]
        with ExitStack() as stack:
            stack.enter_context(self._checkpointer.boundary("forward", self._function, device))
            if taken:
                self._shelf = self._checkpointer.shelf(device)
                copies = stack.enter_context(self._shelf.storing(list(taken.values())))
                self._copies = dict(zip(taken, copies, strict=True))
            result = torch.utils.checkpoint.checkpoint(self._run, *passed, use_reentrant=False)
        if versions != [version(tensor) for tensor in taken.values()]:
            raise RuntimeError(
                "A checkpointed function has edited one of its inputs in place, so it cannot be "
                "recomputed from them. Clone the input inside the function, or use an operation "
                "that is not in place."
            )
        return result

    def _run(self, *passed: Tensor) -> Any:
        """Torch calls this for the forward, and again for each recompute."""
        originals, self._originals = self._originals, None
        if originals is not None:
            return self._call(*originals)
        with self._checkpointer.boundary("recompute", self._function, self._device):
            tensors = list(passed)
            for index, copy in self._copies.items():
                tensors[index] = self._shelf.restore(copy)
            return self._call(*_put_together(self._template, tensors))

    def _call(self, args: Any, kwargs: Any) -> Any:
        token = _nested.set(True)
        try:
            return self._function(*args, **kwargs)
        finally:
            _nested.reset(token)


def _stand_in(tensor: Tensor) -> Tensor:
    return tensor.new_empty(()).expand(tensor.shape)


def _take_apart(arguments: Any) -> tuple[Any, list[Tensor]]:
    """Return the arguments with holes in place of their tensors, and each tensor once."""
    holes: dict[int, _Hole] = {}
    tensors: list[Tensor] = []

    def take(leaf: Any) -> Any:
        if not isinstance(leaf, Tensor) or leaf.is_inference():  # which autograd cannot save
            return leaf
        if id(leaf) not in holes:
            holes[id(leaf)] = _Hole(len(tensors))
            tensors.append(leaf)
        return holes[id(leaf)]

    return _map(take, arguments), tensors


def _put_together(template: Any, tensors: Sequence[Tensor]) -> Any:
    return _map(lambda leaf: tensors[leaf.index] if isinstance(leaf, _Hole) else leaf, template)


def _map(change: Callable[[Any], Any], value: Any) -> Any:
    if type(value) is dict:
        return {key: _map(change, item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_map(change, item) for item in value)
    if isinstance(value, tuple) and hasattr(value, "_make"):
        return value._make(_map(change, item) for item in value)
    return change(value)
