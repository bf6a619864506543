"""The compressed optimizers, which send one bit an element in place of the gradient all-reduce.

    updater.py                      the step that they share: start here
    exchange.py                     the compressed all-reduce, with error feedback
    param_step.py                   Adam's arithmetic for one parameter
    adam.py, zero_one.py, lamb.py   1-bit Adam, 0/1 Adam and 1-bit LAMB

docs/guides/compressed-optimizers.md describes them for users.
"""

import logging
from typing import Any

import torch.distributed as dist
from torch.optim import Optimizer

from zeroimpl.config import Config
from zeroimpl.optim.onebit.adam import OneBitAdam, OneBitAdamUpdater
from zeroimpl.optim.onebit.lamb import COEFF, FACTOR, FRESH, OneBitLamb, OneBitLambUpdater
from zeroimpl.optim.onebit.param_step import VARIANCE_STEPS
from zeroimpl.optim.onebit.zero_one import ZeroOneAdam, ZeroOneAdamUpdater
from zeroimpl.optim.optimizers.fused_updater import FusedUpdater
from zeroimpl.optim.optimizers.lamb import LambUpdater
from zeroimpl.optim.updaters import Updater, steps_like

__all__ = ["OFFERED", "OneBitAdam", "OneBitLamb", "ZeroOneAdam", "thaw", "updater_for"]

logger = logging.getLogger("zeroimpl")

_UPDATERS: dict[type[Optimizer], tuple[type[Updater], type[Updater]]] = {
    OneBitAdam: (OneBitAdamUpdater, FusedUpdater),
    ZeroOneAdam: (ZeroOneAdamUpdater, FusedUpdater),
    OneBitLamb: (OneBitLambUpdater, LambUpdater),
}
"""Each optimizer's updater at stage 0, and the uncompressed one that runs it at other stages."""

OFFERED = {optimizer.__name__: optimizer for optimizer in _UPDATERS}


def updater_for(optimizer: Optimizer, config: Config) -> Updater | None:
    """Return the updater of a compressed optimizer, or None for any other optimizer."""
    if (kind := next((k for k in _UPDATERS if steps_like(optimizer, k)), None)) is None:
        return None
    compressed, uncompressed = _UPDATERS[kind]
    if (stage := config.zero_optimization.stage) == 0:
        return compressed(optimizer)
    if not dist.is_initialized() or dist.get_rank() == 0:
        logger.warning(
            "%s runs uncompressed at stage %d, since compression needs the whole momentum on "
            "every rank. Set zero_optimization.stage to 0 to compress.",
            type(optimizer).__name__,
            stage,
        )
    return uncompressed(optimizer)


def thaw(state: dict[str, Any]) -> None:
    """Convert a compressed optimizer's state for one parameter to the uncompressed one's, in place.

    `state` may have only some of the parameter's keys.
    """
    if VARIANCE_STEPS in state:  # so that the bias correction suits the variance
        state["step"] = state.pop(VARIANCE_STEPS)
    for key in (FRESH, COEFF, FACTOR):
        state.pop(key, None)
