"""Showing the loss of a plain `loss.backward()` to the engines whose script slices.

They must see it to count it once: see Note [Shares of the loss]. Autograd has no hook for the root
of a backward, so `torch.autograd.backward` is wrapped, for as long as there is such an engine.
"""

import weakref
from collections.abc import Callable
from functools import wraps
from typing import Any

import torch
from torch import Tensor

from zeroimpl.parallel.ulysses.loss import GroupLoss
from zeroimpl.schedule.loss_factors import LossFactors
from zeroimpl.torch_private import in_backward, uncompiled

_watchers: list[weakref.ref[GroupLoss]] = []
_wrapper: Any = None


def watch_plain_backwards(watcher: GroupLoss) -> Callable[[], object]:
    """Return a function that ends the watch. It also ends when `watcher` is freed."""
    global _wrapper
    if _wrapper is None:
        _wrapper = torch.autograd.backward = _wrapped(torch.autograd.backward)
    _watchers.append(reference := weakref.ref(watcher))
    return weakref.finalize(watcher, _forget, reference)


def _forget(reference: weakref.ref[GroupLoss]) -> None:
    """A wrapper that someone else has wrapped in turn stays, and does nothing."""
    global _wrapper
    _watchers.remove(reference)
    if not _watchers and torch.autograd.backward is _wrapper:
        torch.autograd.backward, _wrapper = vars(_wrapper)["__wrapped__"], None


def _wrapped(original: Callable[..., None]) -> Any:
    @wraps(original)
    def backward(tensors: Any, *args: Any, **kwargs: Any) -> None:
        original(_own_shares(tensors), *args, **kwargs)

    return backward


@uncompiled
def _own_shares(roots: Any) -> Any:
    if type(roots) in (list, tuple):  # a `GradientEdge` is a tuple of another kind
        return [_own_shares(root) for root in roots]
    if isinstance(roots, Tensor) and roots.numel() == 1 and not in_backward():
        for watcher in [reference() for reference in _watchers]:
            if watcher is not None and watcher.has_run_forward():
                return watcher.own_share(roots, LossFactors(), None)
    return roots
