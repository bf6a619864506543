"""Keeping an interrupted update out of everything that saves or exports weights.

An exception inside the step, such as Ctrl-C, or a disk that fails during the update, leaves some
shards updated and others not. Such weights belong to no step of the run, so they are refused.
"""

import weakref
from typing import Any

from torch import nn

from zeroimpl.checkpoint.contents import CheckpointError
from zeroimpl.optim.step import Stepper
from zeroimpl.sharding.call_scope import Hook


def refuse_half_an_update(stepper: Stepper | None) -> None:
    """Wait for the last update, and raise if it was interrupted or has failed."""
    if stepper is None:
        return
    stepper.wait()
    runtime = stepper.runtime
    if runtime.failed_during_update:
        raise CheckpointError(
            f"The last update has failed, so only some of the weights have taken it. "
            f"{runtime.failure} To rescue weights that are not on that disk as they are, call "
            "engine.destroy() and save the model."
        )
    if stepper.half_updated and runtime.failure is None:  # or a vote has stopped it in time
        raise CheckpointError(
            "The last update was interrupted, so only some of the weights have taken it. "
            "Resume from an earlier checkpoint. To save on a signal, train inside "
            "engine.save_before_leaving(), which finishes the step first."
        )


def guard_state_dicts(stepper: Stepper, model: nn.Module) -> None:
    """Make `state_dict()` raise too, since `save_pretrained` and `torch.save` begin with it."""
    reference = weakref.ref(stepper)  # the model must not keep the optimizer's state alive

    def refuse(*_: Any) -> None:
        refuse_half_an_update(reference())

    hooks, optimizer, hook = stepper.runtime.other_hooks, stepper.updater.optimizer, Hook(refuse)
    hooks[model, "state_dict"] = nn.Module.register_state_dict_pre_hook(model, hook)
    hooks[model, "optimizer.state_dict"] = optimizer.register_state_dict_pre_hook(hook)
