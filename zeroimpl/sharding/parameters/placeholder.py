"""What a parameter points at while its values are on other ranks, or on their way.

Note [Placeholder]
    `__torch_function__` sees only calls from Python. TorchScript, `vmap`, `torch.tensor`, backward
    and C++ extensions go past it. So a placeholder has the true shape and strides, but no memory,
    and it carries a dispatch key of its own. Every operator that is given one comes to
    `parameter._intercept` first, which fetches the values. Code that asks for its address raises.

    `param.data = placeholder` copies the key and the storage, and so do torch's own shallow copies,
    such as the one that autograd makes of what a saved-tensor hook returns. The storage therefore
    carries a `Source`, by which any such tensor finds its values.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from zeroimpl.device.memory import outside_inference_mode
from zeroimpl.torch_private import (
    is_intercepted,
    storage_users,
    tensor_without_memory,
    without_overrides,
)

_SOURCE = "zeroimpl_source"
_NO_ADDRESS = (
    "This weight or gradient is sharded, and has no memory here for native code to read. Pass it "
    "p.data or p.grad.clone(), or call it inside zeroimpl.zero.GatheredParameters."
)


@dataclass
class Source:
    fetch: Callable[[], Tensor]
    """Return a tensor on the real memory. It may be another placeholder."""
    redirected: bool = False
    """The parameter has been given other memory, or another unit, since."""

    def redirect(self, memory: Tensor) -> None:
        """Stand for `memory` from now on, which lives for as long as anything does."""
        self.fetch, self.redirected = lambda: memory, True


def placeholder(
    shape: Sequence[int],
    strides: Sequence[int],
    dtype: torch.dtype,
    device: torch.device,
    source: Source,
) -> Tensor:
    with outside_inference_mode():
        tensor = tensor_without_memory(shape, strides, dtype, device, _NO_ADDRESS)
    setattr(tensor.untyped_storage(), _SOURCE, source)
    return tensor


def source_of(tensor: Tensor) -> Source | None:
    """Return None for a tensor that has memory."""
    with without_overrides():
        return getattr(tensor.untyped_storage(), _SOURCE) if is_intercepted(tensor) else None


def has_copies(original: Tensor, param: Tensor) -> bool:
    """Tell whether any tensor but its parameter points at a placeholder."""
    with without_overrides():
        return storage_users(original.untyped_storage()) > 2 + is_intercepted(param)
