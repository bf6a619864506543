"""Keeping the tokens of a loss with a weight of 0 out of the experts' gradients.

Note [NaN without weight]
    A rank whose loss has no weight sends zeros for its tokens' gradients: see Note [No weight].
    But its tokens may be NaN, or overflow inside an expert, and zero times NaN would spoil a sum
    that has the peers' tokens too. The weight is known only in backward, and an expert may be any
    module. So the ranks say in backward's roll call whether they have a weight. If one has none,
    autograd is given finite numbers in place of any others that the experts have saved.

    That must not hide a NaN in a token that counts. Its result was NaN too, so the token's own rank
    then sends NaN for its gradient, and the step is skipped as it would be without split experts.
"""

from contextlib import AbstractContextManager

import torch
from torch import Tensor, nn

from zeroimpl.parallel.collectives import ModelCollective
from zeroimpl.sharding.runtime import Runtime
from zeroimpl.sharding.saved_weights import mending_activations

_LARGE = 1e9
"""Stands for infinity. It is beyond any clamp's limit, and its cube is finite."""


class WeightlessRows:
    """One layer's part in Note [NaN without weight]. `backward` takes gradients to its experts."""

    def __init__(self, backward: ModelCollective, runtime: Runtime) -> None:
        self._backward, self._runtime = backward, runtime
        self.used_for_peers: set[nn.Parameter] = set()
        """The model's parameters that the layer applies to peers' tokens, beside local tensors."""
        self._any = False
        """Whether some rank of the group had no weight in the layer's latest backward."""

    def tolerated(self) -> AbstractContextManager[None]:
        """Return the context in which to run the experts on the rows that have arrived."""
        return mending_activations(self._mend)

    def enter_backward(self, call: int, grad: Tensor, marks: Tensor) -> Tensor:
        """Take the roll call, and return what to send for the gradient of this rank's results."""
        if has_none := not self._runtime.passes.loss.factor:
            self._runtime.used_for_peers |= self.used_for_peers
        answers = self._backward.enter(torch.tensor(has_none, device="cpu"), call)
        self._any = bool(answers.numpy().any())
        return self._backward.own_gradient(grad + marks if self._any else grad)

    def _mend(self, saved: Tensor) -> Tensor:
        if not (self._any and saved.is_floating_point() and saved.itemsize > 1):
            return saved
        large = min(_LARGE, torch.finfo(saved.dtype).max / 4)
        return saved.nan_to_num(1.0, large, -large)  # not 0, by which a backward may divide


def nan_marks(results: Tensor) -> Tensor:
    """Return a column with NaN for each result that is not finite, and otherwise 0.

    One element tells, since an expert's last product spreads a NaN over its row.
    """
    return results[..., :1] * 0
