"""Runs a model without values, on torch's fake tensors, which choose kernels as real ones do."""

from collections.abc import Callable
from copy import deepcopy
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch._subclasses.fake_tensor import (
    DataDependentOutputException,
    DynamicOutputShapeException,
    FakeTensor,
    FakeTensorMode,
    UnsupportedOperatorException,
)
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from zeroimpl.sharding.precision import Precision
from zeroimpl.tools.estimate.recording import tensors_in
from zeroimpl.tools.estimate.repeats import RepeatedBlocks, empty_copy

NEEDS_VALUES = (
    DataDependentOutputException,
    DynamicOutputShapeException,
    UnsupportedOperatorException,
)
"""What fake tensors raise for a model that reads them, or whose kernel cannot do without values."""
_MAX_REAL_NUMEL = 2**22
"""Larger tensors are fake even if they do not depend on a weight."""


class FakeWeightsMode(TorchDispatchMode):
    """Makes every tensor that depends on a weight fake, and leaves other small tensors real.

    Models read their positions and masks to choose a kernel. If those were fake too, a model would
    fall back to a slower kernel, which needs other memory.
    """

    def __init__(self, tokens: int = 0) -> None:
        """Integers stay real if they are a few for each of `tokens`, or the bytes of those."""
        super().__init__()
        self._most_integers = max(_MAX_REAL_NUMEL, 32 * tokens)
        self._fake = FakeTensorMode(allow_non_fake_inputs=True, allow_fallback_kernels=False)

    def copy_of(
        self, model: nn.Module, precision: Precision, runs: list[RepeatedBlocks]
    ) -> nn.Module:
        """Copy a meta model, with fake weights in the dtypes of training."""
        skipped = [model.get_submodule(path) for run in runs for path in run.skipped]
        made: dict[int, Any] = {id(block): empty_copy(block) for block in skipped}
        unused = {param for block in skipped for param in block.parameters()}
        with self._fake:
            for name, param in model.named_parameters():
                if param not in unused:
                    empty = torch.empty(param.shape, dtype=precision.of_parameter(name, param))
                    made[id(param)] = nn.Parameter(empty, param.requires_grad)
        with self:
            for name, buffer in model.named_buffers():
                made[id(buffer)] = torch.zeros(
                    buffer.shape, dtype=precision.of_buffer(name, buffer)
                )
        return deepcopy(model, made)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, inputs = kwargs or {}, tensors_in([args, kwargs])
        if func is torch.ops.aten._grouped_mm.default:
            return _grouped_product(*args[:3], **kwargs)
        if func is torch.ops.aten.rand.default:  # so that LayerDrop keeps every block
            func = torch.ops.aten.ones.default
        if any(isinstance(tensor, FakeTensor) for tensor in inputs):
            return func(*args, **kwargs)
        looks = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & {*func.tags}
        if not (looks or func._schema.is_mutable or func.is_view):
            with self._fake:
                result = func(*args, **kwargs)
            if any(map(self._is_large, tensors_in(result))):
                return result
        return func(*args, **kwargs)

    def _is_large(self, tensor: Tensor) -> bool:
        most = _MAX_REAL_NUMEL if tensor.is_floating_point() else self._most_integers
        return tensor.numel() > most


def _grouped_product(left: Tensor, right: Tensor, offs: Tensor | None = None, **_: Any) -> Tensor:
    """Make the result of the experts' product. torch's fake kernel refuses all dtypes but bf16."""
    groups: tuple[int, ...] = ()
    if left.dim() == right.dim():
        groups = (len(left if offs is None else offs),)
    fake = left if isinstance(left, FakeTensor) else right
    return fake.new_empty(*groups, left.shape[-2], right.shape[-1])


class GpuKernelsMode(TorchFunctionMode):
    """Makes dropout and attention on the CPU save for backward what they do on a GPU.

    That is one byte for each element of a dropout, and no matrix of scores.
    """

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is F.dropout:
            return _dropout(*args, **kwargs)
        if func is F.scaled_dot_product_attention:
            return _attention(*args, **kwargs)
        return func(*args, **kwargs)


def _dropout(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    return torch.native_dropout(input, p, True)[0] if p and training else input


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    *args: Any,
    **kwargs: Any,
) -> Tensor:
    """The CPU's fused kernel takes no dropout, no trained mask, and only heads of one width."""
    if attn_mask is not None and attn_mask.requires_grad:
        query, attn_mask = _WithMask.apply(query, attn_mask), attn_mask.detach()
    width, widest = value.shape[-1], max(query.shape[-1], value.shape[-1])
    query, key, value = (
        t if t.shape[-1] == widest else F.pad(t, (0, widest - t.shape[-1]))
        for t in (query, key, value)
    )
    output = F.scaled_dot_product_attention(query, key, value, attn_mask, 0.0, *args, **kwargs)
    return output if width == widest else output[..., :width]


class _WithMask(torch.autograd.Function):
    """Passes the query on, and in backward allocates the gradient of a mask, such as T5's bias."""

    @staticmethod
    def forward(ctx: Any, query: Tensor, mask: Tensor) -> Tensor:
        ctx.shape, ctx.dtype = mask.shape, mask.dtype
        return query.view_as(query)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        return grad, grad.new_empty(ctx.shape, dtype=ctx.dtype)
