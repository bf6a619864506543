"""The parts of an ordinary `torch.optim.Optimizer` that all of zeroimpl's optimizers share."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

Group = Mapping[str, Any]
"""One of an optimizer's `param_groups`."""


def run_closure(closure: Callable[[], Any] | None) -> Any:
    """Run the closure that `step` was given, if any, and return its loss."""
    with torch.enable_grad():
        return None if closure is None else closure()


def with_gradients(optimizer: Optimizer) -> Iterator[tuple[dict[str, Any], Tensor, Tensor]]:
    """Yield (group, parameter, gradient) for each parameter that has a gradient."""
    for group in optimizer.param_groups:
        yield from ((group, p, p.grad) for p in group["params"] if p.grad is not None)


def check_options(group: Group, *non_negative: str) -> None:
    """Raise unless the betas are in [0, 1), and lr, eps, weight_decay and the others at least 0."""
    betas = group.get("betas", (0, 0))
    if len(betas) != 2 or not all(0 <= beta < 1 for beta in betas):
        raise ValueError(f"betas must be two numbers in [0, 1), got {betas}.")
    for name in ("lr", "eps", "weight_decay", *non_negative):
        if not group.get(name, 0) >= 0:
            raise ValueError(f"{name} must be at least 0, got {group[name]}.")
