"""`checkpoint`: torch's non-reentrant checkpoint, with inputs that may be stored elsewhere.

Torch is given the tensors among the arguments, and saves them for the recompute. For a tensor that
goes to the `ActivationStore`, it is given a stand-in: one element, expanded to the same shape. A
checkpoint around this one then sees the same number and shapes of saved tensors in its forward and
in its recompute, even if the options differ between the two.
"""

from collections.abc import Callable
from contextlib import ExitStack
from contextvars import ContextVar
from typing import Any, TypeVar

import torch
import torch.utils.checkpoint
from torch import Tensor

from zeroimpl.activations.checkpointer import Checkpointer
from zeroimpl.activations.settings import current_checkpointer
from zeroimpl.activations.store import StoredActivation
from zeroimpl.torch_private import tree_flatten, tree_unflatten, version

Result = TypeVar("Result")

_nested = ContextVar("nested", default=False)
"""True while a checkpointed function runs. Checkpoints inside it need not store their inputs."""


def checkpoint(function: Callable[..., Result], /, *args: Any, **kwargs: Any) -> Result:
    """Return `function(*args, **kwargs)`, and keep only the arguments for backward.

    Backward calls the function again, with the same random state and autocast. Tensors may be
    nested in tuples, lists, dicts and whatever else torch's pytree walks. `configure`, or the
    config of the engine whose model is running, says where they are kept.
    """
    if not callable(function):
        raise TypeError(
            f"checkpoint needs a function or a module first, not a {type(function).__name__}. "
            "Write checkpoint(layer, x), and not checkpoint(layer(x))."
        )
    if not torch.is_grad_enabled():
        return function(*args, **kwargs)
    return _CheckpointCall(function, current_checkpointer()).forward(args, kwargs)


non_reentrant_checkpoint = checkpoint


class _CheckpointCall:
    """One call of `checkpoint`. It owns the stored copies of the inputs.

    The autograd graph keeps it alive for as long as a recompute is possible. It holds the original
    arguments only until the forward has begun.
    """

    def __init__(self, function: Callable[..., Any], checkpointer: Checkpointer) -> None:
        self._function, self._checkpointer = function, checkpointer
        self._copies: dict[int, StoredActivation] = {}
        self._wraps: dict[int, Callable[[Tensor], Tensor]] = {}
        """For an input that holds only this rank's tokens, torch is given just those."""

    def forward(self, args: Any, kwargs: Any) -> Any:
        leaves, self._structure = tree_flatten((args, kwargs))
        # Torch gets each tensor once, except inference tensors, which autograd cannot save.
        by_id = {id(t): t for t in leaves if isinstance(t, Tensor) and not t.is_inference()}
        tensors, indices = list(by_id.values()), {key: index for index, key in enumerate(by_id)}
        self._leaves = [(indices[id(x)], None) if id(x) in by_id else (None, x) for x in leaves]
        """Each leaf of the arguments, as an index into the tensors or else as itself."""
        self._originals: Any = args, kwargs
        for index, tensor in enumerate(tensors):
            if (unwrap := getattr(type(tensor), "_zeroimpl_unwrap", None)) is not None:
                tensors[index], self._wraps[index] = unwrap(tensor)
        accelerators = (t.device for t in tensors if t.device.type not in ("cpu", "meta"))
        self._device = device = next(accelerators, torch.device("cpu"))
        stored = {
            index: tensor
            for index, tensor in enumerate(tensors)
            if not _nested.get() and self._checkpointer.should_store(tensor, device)
        }
        versions = [version(tensor) for tensor in stored.values()]
        stand_ins = {index: t.new_empty(()).expand(t.shape) for index, t in stored.items()}
        passed = [stand_ins.get(index, tensor) for index, tensor in enumerate(tensors)]
        with ExitStack() as stack:
            stack.enter_context(self._checkpointer.boundary("forward", self._function, device))
            if stored:
                self._store = self._checkpointer.store(device)
                copies = stack.enter_context(self._store.storing(list(stored.values())))
                self._copies = dict(zip(stored, copies, strict=True))
            result = torch.utils.checkpoint.checkpoint(self._run, *passed, use_reentrant=False)
        if versions != [version(tensor) for tensor in stored.values()]:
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
                tensors[index] = self._store.restore(copy)
            for index, wrap in self._wraps.items():
                tensors[index] = wrap(tensors[index])
            leaves = [leaf if index is None else tensors[index] for index, leaf in self._leaves]
            return self._call(*tree_unflatten(leaves, self._structure))

    def _call(self, args: Any, kwargs: Any) -> Any:
        token = _nested.set(True)
        try:
            return self._function(*args, **kwargs)
        finally:
            _nested.reset(token)
