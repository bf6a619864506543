"""Which optimizers give the same result on flat pieces as on whole tensors.

Adafactor, or another library's LAMB, runs on pieces without complaint and gives wrong weights.
"""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from zeroimpl.optim.fused_adam import FusedAdam
from zeroimpl.optim.state import SCALARS
from zeroimpl.optim.updaters import Updater

_NAMES = "ASGD Adadelta Adagrad Adam AdamW Adamax NAdam RAdam RMSprop Rprop SGD"
_KNOWN = {FusedAdam, *(getattr(torch.optim, name) for name in _NAMES.split())}
_SAMPLE = torch.Size([2])


def require_elementwise(optimizer: Optimizer, device: torch.device) -> None:
    """Try an unknown optimizer on a small matrix, whole and in pieces, and refuse a difference."""
    if type(optimizer) in _KNOWN:
        return
    refusal = ValueError(
        f"{type(optimizer).__name__} is not element-wise: on the flat pieces that ranks own, it "
        "would not do what it does on whole tensors. Use an optimizer that updates each element "
        "from that element's gradient and state alone, such as AdamW or SGD."
    )
    generator = torch.Generator().manual_seed(0)
    start, *grads = torch.randn(4, 6, 8, generator=generator).to(device)
    for group in optimizer.param_groups:
        try:
            whole = _try(optimizer, group, [start], [[grad] for grad in grads])[0]
            pieces = _try(optimizer, group, _cut(start), [_cut(grad) for grad in grads])[0]
        except Exception as error:
            raise refusal from error
        moved = (whole - start.flatten()).abs().max()
        if not moved > 0 or not (whole - pieces).abs().max() <= 1e-3 * moved:
            raise refusal


def count_state_tensors(updater: Updater, device: torch.device) -> int:
    """Say how many elements of state the optimizer will keep for each weight."""
    optimizer, keys = updater.optimizer, set()
    for group in optimizer.param_groups:
        known = [(p.shape, optimizer.state[p]) for p in group["params"] if optimizer.state.get(p)]
        for shape, state in known or [(_SAMPLE, sample_state(updater, group, device))]:
            keys |= {k for k, v in state.items() if torch.is_tensor(v) and v.shape == shape}
    return len(keys - set(SCALARS))


def sample_state(updater: Updater, group: dict[str, Any], device: torch.device) -> dict[str, Any]:
    """Return the state that a parameter of a group has after a step, for its keys and types."""
    optimizer, ones = updater.optimizer, torch.ones(_SAMPLE, device=device)
    if (known := updater.sample_state(group, ones)) is not None:
        return known
    try:
        return _try(optimizer, group, [ones], [[ones]])[1][0]
    except KeyError:  # it makes its state when it is built, as Adagrad may
        return next((optimizer.state[p] for p in group["params"] if optimizer.state.get(p)), {})


def _cut(matrix: Tensor) -> list[Tensor]:
    return list(matrix.flatten().split([5, 43]))


def _try(
    optimizer: Optimizer, group: dict[str, Any], start: list[Tensor], grads: list[list[Tensor]]
) -> tuple[Tensor, list[dict[str, Any]]]:
    """Step a twin of the optimizer as the engine would, and return the weights and states."""
    twin = object.__new__(type(optimizer))
    settings = {**group, "params": []}
    if settings.get("lr") is not None:
        settings["lr"] = 0.1  # a warm-up may have set it to zero
    vars(twin).update(vars(optimizer), state=defaultdict(dict), param_groups=[settings])
    updater = Updater(twin)
    weights = [piece.clone() for piece in start]
    states: list[dict[str, Any]] = [{} for _ in weights]
    for step in grads:
        for piece, grad, state in zip(weights, step, states, strict=True):
            piece.grad = grad.clone()
            updater.step_on({0: [piece]}, {piece: state})
        updater.finish()
    return torch.cat([piece.flatten() for piece in weights]), states
