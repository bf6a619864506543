"""The optimizers that zeroimpl has of its own, and the updater for any optimizer."""

import torch
from torch.optim import Optimizer

from zeroimpl.config import Config, ConfigError
from zeroimpl.optim import fused, lamb, muon, onebit, pieces
from zeroimpl.optim.elementwise import elementwise_updater
from zeroimpl.optim.updaters import Updater

_FAMILIES = (onebit, lamb, muon, pieces, fused)
"""The first that knows an optimizer updates it. A 1-bit one is also an Adam or a LAMB."""

OFFERED = {name: kind for family in _FAMILIES for name, kind in family.OFFERED.items()}
"""By the name that a config gives them."""


def updater_for(
    optimizer: Optimizer, config: Config, device: torch.device, as_given: bool = False
) -> Updater:
    """With `as_given`, one of torch's optimizers runs its own code."""
    found = (family.updater_for(optimizer, config) for family in _FAMILIES)
    updater = None if as_given else next(filter(None, found), None)
    if updater is None:
        updater = elementwise_updater(optimizer, device)
    if config.bf16.bf16_optimizer_states and updater.state_dtype is None:
        raise ConfigError(
            f"bf16.bf16_optimizer_states: {type(optimizer).__name__} does not run on the fused "
            "kernel here; remove this key, or use Adam, AdamW, Lion, Adagrad or SGD"
        )
    return updater
