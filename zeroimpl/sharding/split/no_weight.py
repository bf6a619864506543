"""The backward of a loss that counts for nothing, with split layers: see Note [No weight]."""

from collections.abc import Callable, Iterable
from functools import partial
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
    engines = list(cast("Iterable[Runtime]", passes.participants.values()))
    replaced = [
        (table, handle.id, table[handle.id], engine.used_for_peers)
        for engine in engines
        for handle in engine.gradient_hooks.values()
        if handle is not None and (table := handle.hooks_dict_ref())
    ]
    try:
        for table, key, hook, used_for_peers in replaced:
            table[key] = partial(_drop_unless_in, used_for_peers, hook)
        loss.backward(torch.zeros_like(loss), retain_graph)
    finally:
        for table, key, hook, _ in replaced:
            if key in table:  # unless the parameter has left its engine meanwhile
                table[key] = hook
        for engine in engines:
            engine.used_for_peers.clear()


@uncompiled
def _drop_unless_in(
    kept: set[nn.Parameter], hook: Callable[[nn.Parameter], None], param: nn.Parameter
) -> None:
    if param in kept:
        hook(param)
    else:
        take_local_grad(param)
