"""The tensor that a parameter points at while its values are on other ranks, or still arriving.

Note [Placeholder]
    `__torch_function__` sees only calls from Python. TorchScript, `vmap`, `torch.tensor`, backward
    and C++ extensions bypass it, and would read whatever memory the parameter has. So a placeholder
    has the true shape and strides but no memory, and carries a dispatch key of its own. torch sends
    every operator that is given one to `on_demand.py`, which first fetches the values. Native code
    that asks for its address gets an error.

    `param.data = placeholder` copies the key and the storage to the parameter. So do torch's own
    shallow copies, such as the one that autograd makes of what a saved-tensor hook returns. The
    storage therefore carries a `Source`, by which any such tensor finds its values.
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
    """Where the values of a placeholder, and of all shallow copies of it, come from."""

    fetch: Callable[[], Tensor]
    """Returns a tensor that has the values. That may itself be on a placeholder."""
    redirected: bool = False
    """The parameter has since been given other memory or another unit, and has left these values.
    """

    def redirect(self, memory: Tensor) -> None:
        """Stand for `memory` from now on, and keep it for as long as any such tensor lives."""
        self.fetch, self.redirected = lambda: memory, True


def placeholder(
    shape: Sequence[int],
    strides: Sequence[int],
    dtype: torch.dtype,
    device: torch.device,
    source: Source,
) -> Tensor:
    """Return a tensor without memory, whose values come from `source`."""
    with outside_inference_mode():
        tensor = tensor_without_memory(shape, strides, dtype, device, _NO_ADDRESS)
    setattr(tensor.untyped_storage(), _SOURCE, source)
    return tensor


def source_of(tensor: Tensor) -> Source | None:
    """Return the source of a tensor that is on a placeholder, or None for one that has memory."""
    with without_overrides():
        return getattr(tensor.untyped_storage(), _SOURCE) if is_intercepted(tensor) else None


def has_copies(original: Tensor, param: Tensor) -> bool:
    """Return whether any tensor other than its parameter points at the placeholder `original`."""
    with without_overrides():
        return storage_users(original.untyped_storage()) > 2 + is_intercepted(param)
