"""The whole copies of gradients that a script can reach.

Note [Gradient views]
    In plain PyTorch, `p.grad.view(-1)`, `p.grad.numpy()` and the `x` of `p.grad = x` share the
    gradient's memory: they see later backwards, and editing them edits the gradient. Here they
    share the memory of a copy. For as long as the script holds any of them, `GradientAccess` keeps
    that copy equal to the shards: it writes edits back before the shards are used, and assembles
    the gradient into the same memory again at the end of each backward.
"""

from collections import Counter
from dataclasses import dataclass

import torch
from torch import Tensor

from zeroimpl.sharding.parameters.info import ParamInfo
from zeroimpl.torch_private import storage_address, storage_users, version


@dataclass(eq=False)
class FullGradient:
    """This rank's copy of one parameter's whole gradient. It is in one of two states.

    open     It has just been assembled. Each rank can write its own piece of an edit back.
    closed   The shards may have changed their form since. An edit must be assigned anew.
    """

    tensor: Tensor
    unscale: float | None = None
    """While it is open, the factor by which the shards were multiplied to give it."""
    _when_closed: tuple[Tensor, int] | None = None

    def open(self, unscale: float) -> None:
        self.unscale, self._when_closed = unscale, None

    def close(self) -> None:
        self.unscale, self._when_closed = None, (self.tensor.clone(), version(self.tensor))

    def was_edited_since_closing(self) -> bool:
        """An edit through `.data` or NumPy moves no version counter, so values are compared too."""
        if self._when_closed is None:
            return False
        values, seen = self._when_closed
        same = torch.isclose(self.tensor, values, rtol=0, atol=0, equal_nan=True)
        return version(self.tensor) != seen or not same.all()


def held_by_the_script(copies: dict[ParamInfo, FullGradient]) -> set[ParamInfo]:
    """Return the parameters whose copies share their storage with a tensor or an array elsewhere.

    Several copies may share one storage, as when a script assigns slices of a flat buffer.
    """
    ours = Counter(storage_address(copy.tensor) for copy in copies.values())
    return {
        info
        for info, copy in copies.items()
        if storage_users(copy.tensor.untyped_storage()) > 1 + ours[storage_address(copy.tensor)]
    }
