"""Choosing and stepping the learning-rate scheduler."""

import inspect
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from zeroimpl.config import Config
from zeroimpl.optim.factory import build_scheduler


def choose_scheduler(given: Any, config: Config, optimizer: Optimizer | None) -> Any:
    if optimizer is None:
        if given is not None:
            raise ValueError("An lr_scheduler needs an optimizer, and this engine has none.")
        return None
    if given is None:
        return build_scheduler(config.scheduler, optimizer)
    scheduler = given(optimizer) if callable(given) and not _is_scheduler(given) else given
    if not _is_scheduler(scheduler):
        raise TypeError(
            "lr_scheduler must have a step() method, or be a function that builds such an object "
            f"from the optimizer, not a {type(scheduler).__name__}."
        )
    driven = getattr(scheduler, "optimizer", optimizer)
    if getattr(driven, "param_groups", None) is not optimizer.param_groups:
        raise ValueError(
            "lr_scheduler was built on another optimizer than the engine's. Pass that one as "
            "optimizer, or pass a function that builds the scheduler from the engine's."
        )
    return scheduler


def step_scheduler(scheduler: Any, arguments: dict[str, Any] | None, samples: int | None) -> None:
    if arguments:
        scheduler.step(**arguments)
    elif isinstance(scheduler, ReduceLROnPlateau):
        return  # only the user has its metric
    elif _counts_samples(scheduler):
        scheduler.step(samples)
    else:
        scheduler.step()


def _counts_samples(scheduler: Any) -> bool:
    """Megatron's schedulers must be told how many samples a step had."""
    first = next(iter(inspect.signature(scheduler.step).parameters.values()), None)
    return first is not None and first.default is first.empty and first.kind < first.VAR_POSITIONAL


def _is_scheduler(candidate: Any) -> bool:
    return hasattr(candidate, "step") and not isinstance(candidate, type)
