"""Computing the large gradients straight into the reducer's buffer, on CPU ranks.

Autograd allocates each gradient afresh. For an embedding table and a language model's head, the
page faults of that cost more than the optimizer does, and for a smaller layer the reducer's copy
is still a pass over memory. So hooks take what such a gradient is made of (rows and their indices,
or the two factors of a product) and compute it in its place. They leave the work to autograd if a
hook on the weight, `autograd.grad` or `create_graph` needs the tensor.

This is an optimisation only. Nothing in `sharding/` knows of it.
"""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from zeroimpl.sharding.parameters.info import ParamInfo, param_info
from zeroimpl.sharding.runtime import Runtime
from zeroimpl.sharding.saved_weights import models_own_hooks
from zeroimpl.torch_private import (
    count_gradient_hooks,
    first_forward_hook,
    in_plain_backward,
    is_checkpoint_hook,
    operators_are_intercepted,
    uncompiled,
)

LARGE_LINEAR = 2**23
"""Elements. The C allocator recycles the memory of smaller gradients."""
MEDIUM_LINEAR = 2**20
"""Elements. The copy of such a gradient still takes several times as long as the hook."""


class Rows(NamedTuple):
    """A gradient that is zero but for some rows, which may repeat."""

    indices: Tensor
    values: Tensor

    def put(self, place: Tensor, factor: float, add: bool) -> None:
        (place if add else place.zero_()).index_add_(0, self.indices, self.values * factor)


class Product(NamedTuple):
    left: Tensor
    right: Tensor

    def put(self, place: Tensor, factor: float, add: bool) -> None:
        place.addmm_(self.left, self.right, beta=add, alpha=factor)


def hook_cpu_gradients(model: nn.Module, runtime: Runtime) -> None:
    for module in model.modules() if runtime.resources.device.is_host else ():
        if is_plain(module, nn.Embedding) or is_large_linear(module):
            hook: Any = _after_lookup if isinstance(module, nn.Embedding) else _after_linear
            handle = module.register_forward_hook(hook, prepend=True)
            runtime.other_hooks[module, "cpu gradient"] = handle


def is_plain(module: nn.Module, kind: type[nn.Module]) -> bool:
    """Tell whether it runs torch's own forward, which a script may have replaced in any place."""
    if not isinstance(module, kind):
        return False
    forward = type(module).forward
    unpatched = getattr(forward, "__globals__", None) is vars(sys.modules[kind.__module__])
    return forward is kind.forward and unpatched and "forward" not in vars(module)


def is_large_linear(module: nn.Module) -> bool:
    """A layer of medium size counts only if it is trained in fp32, since a hook is not free."""
    weight = dict(module.named_parameters(recurse=False)).get("weight")
    if weight is None or not _is_linear(module):
        return False
    is_served = weight.requires_grad and weight.dtype == torch.float32
    return weight.numel() >= (min(MEDIUM_LINEAR, LARGE_LINEAR) if is_served else LARGE_LINEAR)


def _is_linear(module: nn.Module) -> bool:
    """GPT-2's `Conv1D` is a linear layer with a transposed weight."""
    conv1d = getattr(sys.modules.get("transformers.pytorch_utils"), "Conv1D", nn.Linear)
    return is_plain(module, nn.Linear) or is_plain(module, conv1d)


def _bypassable(weight: Tensor) -> ParamInfo | None:
    """Return the weight's info, if the running backward may bypass autograd for it."""
    info = param_info(weight)
    if info is None or not in_plain_backward() or not weight.requires_grad:
        return None
    if info.unit.local is not info.unit or not info.unit.owner.passes.loss.factor:
        return None  # see Note [Whole gradients] and Note [No weight]
    if count_gradient_hooks(weight) > 1:  # the runtime's own is one
        return None
    if (gradient := info.unit.owner.reducer.gradients.get(info.unit)) is None:
        return None
    dtypes = {info.unit.plan.dtype, gradient.reduce_dtype, gradient.shard.dtype}
    return info if dtypes == {torch.float32} else None  # 16 bits would round after every term


@torch.no_grad()
def _deliver(info: ParamInfo, grad: Rows | Product) -> None:
    """Do what `post_accumulate_grad` does, for a gradient that is computed in its place."""
    runtime = info.unit.owner
    if runtime.note_gradient():
        grad.put(*runtime.reducer.slot(*info))
        runtime.reducer.count_delivery(info.unit)
    else:
        grad.put(runtime.reducer.inner.sum_of(info, runtime.passes.loss.prescale), 1.0, add=True)


def _after_lookup(module: nn.Embedding, args: Any, output: Tensor) -> None:
    """Intercept the lookup's gradient. A `Hook` here would break a compiled graph."""
    if torch.compiler.is_compiling() or not args or module.scale_grad_by_freq:
        return
    node = output.grad_fn
    if node is not None and node.name() == "EmbeddingBackward0":
        weight = getattr(node.next_functions[0][0], "variable", None)
        if weight is not None and param_info(weight):
            node.register_prehook(partial(_take_rows, weight, args[0].clone(), module.padding_idx))


@uncompiled
def _take_rows(
    weight: nn.Parameter, indices: Tensor, padding: int | None, grads: tuple[Tensor | None]
) -> tuple[None] | None:
    """Return no gradient to autograd, or None to leave it as it is."""
    (values,) = grads
    if values is None or (info := _bypassable(weight)) is None:
        return None
    indices, values = indices.reshape(-1), values.reshape(indices.numel(), weight.shape[1])
    if padding is not None:
        values = values.masked_fill((indices == padding % len(weight)).unsqueeze(1), 0)
    _deliver(info, Rows(indices, values))
    return (None,)


def _after_linear(module: Any, args: Any, output: Tensor) -> Tensor | None:
    """Give the output a backward function that can leave the weight's gradient uncomputed."""
    if torch.compiler.is_compiling() or not (args and torch.is_grad_enabled()):
        return None
    if torch.jit.is_tracing() or not _is_bare_product(module):
        return None
    x, weight = args[0], module.weight
    plain = all(type(t) is Tensor and t.layout is torch.strided for t in (x, output))
    if not plain or x.is_nested or not x.is_contiguous() or param_info(weight) is None:
        return None
    in_fp32 = x.dtype == output.dtype == weight.dtype == torch.float32
    if not (in_fp32 and output.requires_grad and weight.requires_grad):
        return None
    return diverted(module, x, output, partial(_offer, weight))


def diverted(module: Any, x: Tensor, output: Tensor, offer: Callable[[Product], Any]) -> Tensor:
    """Return a linear layer's output, with a `_LinearBackward` for its history if that pays.

    A non-reentrant checkpoint's recompute stops before its last product, but would have to run that
    to reach this node. Only a large layer gains more than that costs.
    """
    weight, hooks = module.weight, models_own_hooks()
    if hooks is not None and is_checkpoint_hook(hooks[0]) and weight.numel() < LARGE_LINEAR:
        return output
    transposed = not isinstance(module, nn.Linear)
    return _LinearBackward.apply(x, weight, module.bias, [output.detach()], offer, transposed)


def _is_bare_product(module: nn.Module) -> bool:
    """Tell whether nothing can have come between the layer's parameters and this output."""
    if not _is_linear(module) or first_forward_hook(module) is not _after_linear:
        return False
    names = {name for name, _ in module.named_parameters(recurse=False)}
    own = "weight" in names and ("bias" in names or module.bias is None)
    return own and not operators_are_intercepted()


def _offer(weight: Tensor, product: Product) -> bool:
    if (info := _bypassable(weight)) is not None:
        _deliver(info, product)
    return info is not None


class _LinearBackward(torch.autograd.Function):
    """A linear layer's backward. `offer` may take the factors of the weight's gradient."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Any, output: Any, offer: Any, transposed: bool
    ) -> Tensor:
        ctx.save_for_backward(x, weight if ctx.needs_input_grad[0] else None)
        ctx.offer, ctx.transposed = offer, transposed
        return output.pop()  # from a list, since autograd would take an argument for a view

    @staticmethod
    @uncompiled
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), (for_x, _, for_bias, *_) = ctx.saved_tensors, ctx.needs_input_grad
        rows, inputs = grad.reshape(-1, grad.shape[-1]), x.reshape(-1, x.shape[-1])
        product = Product(inputs.t(), rows) if ctx.transposed else Product(rows.t(), inputs)
        dense = None if ctx.offer(product) else product.left @ product.right
        return (
            grad @ (weight.t() if ctx.transposed else weight) if for_x else None,
            dense,
            rows.sum(0) if for_bias else None,
            *(None,) * 3,
        )
