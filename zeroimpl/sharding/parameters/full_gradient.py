"""A whole gradient that has been assembled from the shards, because the script uses `p.grad`.

Note [Gradient views]
    In plain PyTorch, `p.grad.view(-1)` sees later backwards, and edits of it count. Here the whole
    gradient is a copy, which a backward leaves behind. So a torch operation that returns a view of
    it returns a `Deferred` instead, whose next use after a backward assembles the gradient again.

    What torch cannot track, such as a NumPy array, an address, or the tensor `x` of `p.grad = x`,
    works until the next backward. If it still exists then, that backward raises.
"""

import weakref
from dataclasses import dataclass, field

from torch import Tensor

from zeroimpl.torch_private import storage_users

SPENT = object()
"""The stamp of a gradient that an `optimizer.step()` has used up, and nobody has cleared."""


@dataclass(eq=False)
class FullGradient:
    """`GradientAccess` makes it, and keeps it for as long as the script can reach its memory."""

    flat: Tensor
    unscale: float
    """What the shards were multiplied by."""
    is_open: bool = True
    """Edits of `flat` will be written back. It closes whenever the shards are about to change."""
    is_outdated: bool = False
    """A backward has added to the shards since it was assembled."""
    is_cleared: bool = False
    """The parameter no longer has this gradient."""
    when_closed: Tensor | None = None
    """A copy by which to notice a later edit, if something untracked could make one."""
    views: weakref.WeakValueDictionary[int, Tensor] = field(
        default_factory=weakref.WeakValueDictionary
    )

    @property
    def is_reachable(self) -> bool:
        return bool(self.views) or is_shared(self.flat)


def is_shared(tensor: Tensor) -> bool:
    """Tell whether another tensor, or a NumPy array, has the same storage."""
    return storage_users(tensor.untyped_storage()) > 2
