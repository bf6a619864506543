"""A short cut for the gradient of an embedding, on CPU ranks. Nothing else depends on it.

A batch looks up a few rows, yet autograd makes a gradient the size of the table, and a second one
to add it to that of a tied head. On a CPU the page faults of those cost more than the optimizer.
So the rows go straight to the reducer, unless a hook on the weight or the kind of backward asks
for the dense gradient.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from zeroimpl.runtime.reducer import Rows
from zeroimpl.runtime.runtime import Runtime, runtime_of
from zeroimpl.sharding.parameter import home_of
from zeroimpl.sharding.tracing import uncompiled
from zeroimpl.torch_private import count_gradient_hooks, in_plain_backward


def hook_embeddings(model: nn.Module, runtime: Runtime) -> None:
    for module in model.modules() if runtime.resources.device.is_host else ():
        if type(module).forward is nn.Embedding.forward and "forward" not in vars(module):
            hook = module.register_forward_hook(_after_lookup, prepend=True)
            runtime.other_hooks[module, "rows"] = hook


def _after_lookup(module: nn.Embedding, args: Any, output: Tensor) -> None:
    """Not a `Hook`, which would break a compiled graph."""
    if torch.compiler.is_compiling() or not args or module.scale_grad_by_freq:
        return
    node = output.grad_fn
    if node is not None and node.name() == "EmbeddingBackward0":
        weight = getattr(node.next_functions[0][0], "variable", None)
        if weight is not None and home_of(weight):
            node.register_prehook(partial(_divert, weight, args[0].clone(), module.padding_idx))


@uncompiled
def _divert(
    weight: nn.Parameter, indices: Tensor, padding: int | None, grads: tuple[Tensor | None]
) -> tuple[None] | None:
    """Return no gradient to autograd, or None to leave it as it is."""
    (values,), home = grads, home_of(weight)
    if values is None or home is None or not in_plain_backward():
        return None
    if count_gradient_hooks(weight) > 1:  # the runtime's own is one
        return None
    runtime = runtime_of(home)
    if not weight.requires_grad or not runtime.reducer.takes_rows(home.unit):
        return None
    indices, values = indices.reshape(-1), values.reshape(indices.numel(), weight.shape[1])
    if padding is not None:
        values = values.masked_fill((indices == padding % len(weight)).unsqueeze(1), 0)
    runtime.accept(home, Rows(indices, values))
    return (None,)
