"""What the step needs for an optimizer that works from each rank's own gradient, at stage 0.

Note [The norm without a reduction]
    Clipping wants the norm of the sum of the ranks' gradients, which nobody has. The ranks' own
    norms will not do: with N ranks they can overstate it by a factor of sqrt(N), and the step
    would shrink by as much when compression begins. So each rank folds its gradient, with random
    signs, into a few hundred buckets. Such a sketch keeps norms to a few percent, and the sum of
    the sketches is the sketch of the sum.
"""

from abc import ABC, abstractmethod
from functools import cached_property

import torch
import torch.nn.functional as F
from torch import Tensor

from zeroimpl.optim.updaters import Updater
from zeroimpl.sharding.runtime import Runtime
from zeroimpl.sharding.unit import Unit

BUCKETS = 512
_CHUNK = BUCKETS * 2**11


class LocalUpdater(Updater, ABC):
    """Exchanges what it needs by itself, and does all of its work in `begin`, without tiles."""

    @abstractmethod
    def wants_own_gradients(self) -> bool:
        """Tell whether the next step can do without a reduction of all gradients."""

    def apart(self) -> dict[Unit, list[int]]:
        """Return the positions of the parameters whose weights differ between ranks."""
        return {}

    def reconcile(self, runtime: Runtime) -> None:
        """Make those weights equal. The ranks have met."""


def keeps_own_gradients(runtime: Runtime) -> bool:
    """Once some gradients have been reduced, as for a read of `p.grad`, the step reduces all."""
    return runtime.reducer.stays_local and not runtime.reducer.has_reduced


class Sketcher:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime

    def agreement(self) -> float:
        """Estimate the squared norm of the ranks' sum, over the sum of their squared norms.

        It is 1 for unrelated gradients and N for equal ones. Call it on all ranks.
        """
        comm, sketch = self._runtime.resources.comm, self._sketch()
        sums = torch.cat([sketch, sketch.square().sum().view(1)])
        comm.for_optimizer(comm.replicate).all_reduce(sums)
        together, apart = torch.stack([sums[:-1].square().sum(), sums[-1]]).tolist()
        return together / apart if apart else 1.0

    def _sketch(self) -> Tensor:
        sketch = self._runtime.resources.device.zeros(BUCKETS, torch.float32)
        for gradient in self._runtime.reducer.gradients.values():
            with gradient.shard.viewing() as flat:
                for chunk in flat.split(_CHUNK):
                    signed = F.pad(chunk * self._signs[: len(chunk)], (0, -len(chunk) % BUCKETS))
                    # All chunks have the same signs, so their elements must not meet.
                    sketch = sketch.roll(1) + signed.view(-1, BUCKETS).sum(0, dtype=torch.float32)
        return sketch

    @cached_property
    def _signs(self) -> Tensor:
        generator = torch.Generator().manual_seed(0)
        bits = torch.randint(2, (_CHUNK,), generator=generator, dtype=torch.int8, device="cpu")
        return (2 * bits - 1).to(self._runtime.resources.device.where)
