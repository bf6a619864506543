"""Initialising a mixture that Transformers' `from_config` builds under a stage 3 config.

Transformers then builds the model in `zero.Init` with its initialisers off, and afterwards runs
them on rank 0, with each module's parameters gathered. That would put a layer's experts whole on
every rank. So for a model with stacks (see Note [Stacks]), all ranks run the initialisers instead,
with rank 0's random numbers. The values are the same. A large convolution's weight counts
as a stack too. Other models are left to Transformers.
"""

import sys
from functools import wraps
from typing import Any

from zeroimpl.sharding.parameters.info import param_info
from zeroimpl.zero.construction import PURPOSE
from zeroimpl.zero.generators import rank_0_generators
from zeroimpl.zero.init_runtime import InitRuntime
from zeroimpl.zero.stacks import is_stack

_INTEGRATION = "transformers.integrations.deepspeed"


def wrap_initialiser() -> None:
    """Install the wrapper, if Transformers has been imported."""
    integration: Any = sys.modules.get(_INTEGRATION)
    original = getattr(integration, "initialize_weights_zero3", None)
    if original is None or hasattr(original, "slices_stacks"):
        return

    @wraps(original)
    def initialize(model: Any) -> None:
        infos = [param_info(param) for param in model.parameters() if is_stack(param)]
        runtime = infos[0].unit.owner if infos and infos[0] else None
        if not isinstance(runtime, InitRuntime):
            return original(model)
        runtime.passes.barrier(PURPOSE)
        with rank_0_generators(runtime.passes.control, runtime.resources.device):
            model.initialize_weights()
        return runtime.free_memory()

    vars(initialize)["slices_stacks"] = True
    integration.initialize_weights_zero3 = initialize
