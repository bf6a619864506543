"""The backward of a loss that counts for nothing, with split layers: see Note [No weight]."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, cast

import torch
from torch import Tensor, nn

from zeroimpl.schedule.passes import PassManager
from zeroimpl.sharding.parameters.raw import take_local_grad
from zeroimpl.torch_private import uncompiled

if TYPE_CHECKING:
    from zeroimpl.sharding.runtime import Runtime


def backward_for_peers(passes: PassManager, loss: Tensor, retain_graph: bool | None) -> None:
    """Run autograd, and drop the gradients that can only have come from this rank's own loss.

    The gradient hooks of all engines are replaced meanwhile, so other backwards need no such test.
    """
    engines = cast("Iterable[Runtime]", passes.participants.values())
    replaced = [
        (table, handle.id, table[handle.id])
        for engine in engines
        for param, handle in engine.gradient_hooks.items()
        if handle is not None and param not in engine.used_for_peers
        if (table := handle.hooks_dict_ref())
    ]
    try:
        for table, key, _ in replaced:
            table[key] = _drop_gradient
        loss.backward(torch.zeros_like(loss), retain_graph)
    finally:
        for table, key, hook in replaced:
            if key in table:  # unless a hook of the script's has destroyed the engine
                table[key] = hook


@uncompiled
def _drop_gradient(param: nn.Parameter) -> None:
    take_local_grad(param)
