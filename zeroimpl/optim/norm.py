"""The global gradient norm, which decides both clipping and whether a step overflowed.

Each rank sums the squares of its gradient shards, and the step all-reduces those sums. Every
element must count exactly once, also where replicas or model-parallel ranks hold copies of it.

Note [The norm without a reduction]
    A compressed optimizer never reduces the gradients, so no rank has the sum whose norm clipping
    needs. The ranks' own norms are no substitute: with N ranks they can be off by a factor of
    sqrt(N), and the step size would jump by as much when compression begins. So each rank
    multiplies its gradient by fixed random signs and adds the elements into a few hundred buckets
    (a count sketch). A sketch preserves norms to a few percent, and the sum of the sketches is the
    sketch of the sum, so one tiny all-reduce estimates the norm.
"""

import math
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from zeroimpl.kernels import squared_norm
from zeroimpl.schedule.passes import PassManager
from zeroimpl.sharding.gradients.gradient import Culprit, Gradient, Norm, not_finite
from zeroimpl.sharding.runtime import Runtime

_BUCKETS = 512
_CHUNK = _BUCKETS * 2**11


class ModelParallel(NamedTuple):
    """The ranks across which the script itself has split the model, as Megatron does."""

    passes: PassManager
    tensor_rank: int

    def counts(self, param: nn.Parameter) -> bool:
        """Tell whether this rank counts a parameter. An unsplit one counts on rank 0 only."""
        marks = vars(param)
        split = marks.get("tensor_model_parallel") or marks.get("model_parallel")
        return not marks.get("shared") and bool(split or self.tensor_rank == 0)


class GlobalNorm:
    """Computes the gradient norm in two halves, before and after the all-reduce of `Stepper`."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self.model_parallel: ModelParallel | None = None

    def own_part(self, unreduced: bool, other: Norm) -> tuple[float, Culprit | None, float]:
        """Return this rank's term of the squared norm, and its first gradient that is not finite.

        The third result is the value of `other`, which shares the norm's one wait for a GPU.

        Replicas hold the same shards, so only the first replica counts them. If the gradients are
        `unreduced`, every rank counts its own, and must call this: see
        Note [The norm without a reduction].
        """
        filled = [g for g in self._runtime.reducer.gradients.values() if g.filled]
        filled = [g for g in filled if unreduced or g.unit.resources.comm.replicate.rank == 0]
        value, *squares = _read([other, *(norm for g in filled for norm in self._squares(g))])
        total = sum(squares, 0.0)
        culprit = None if math.isfinite(total) else next(not_finite(filled), None)
        return total * self._estimate_alignment() if unreduced else total, culprit, value

    def of(self, square: float, unscale: float) -> float:
        """Return the unscaled norm, given the sum of all ranks' terms. All ranks call it once."""
        norm = math.sqrt(square) * unscale
        if self.model_parallel is None:
            return norm
        return math.hypot(*self.model_parallel.passes.barrier("the step of a split model", norm)[1])

    def _squares(self, gradient: Gradient) -> Iterator[Norm]:
        unit, parallel = gradient.unit, self.model_parallel
        if parallel is None or all(map(parallel.counts, unit.params)):
            yield gradient.squared_norm()
            return
        yield gradient.squared_norm() * 0  # NaN if any element overflowed, counted or not
        for param, piece in zip(unit.params, unit.pieces, strict=True):
            if piece.length and parallel.counts(param):
                yield squared_norm(gradient.shard.read(piece.in_shard))

    def _estimate_alignment(self) -> float:
        """Estimate the squared norm of the ranks' sum, divided by the sum of their squared norms.

        The result is 1 for unrelated gradients, and N for N equal ones.
        """
        comm, sketch = self._runtime.resources.comm, self._sketch()
        sums = torch.cat([sketch, sketch.square().sum().view(1)])
        comm.for_optimizer(comm.replicate).all_reduce(sums)
        of_sum, of_each = torch.stack([sums[:-1].square().sum(), sums[-1]]).tolist()
        return of_sum / of_each if of_each else 1.0

    def _sketch(self) -> Tensor:
        sketch = self._runtime.resources.device.zeros(_BUCKETS, torch.float32)
        for gradient in self._runtime.reducer.gradients.values():
            with gradient.shard.viewing() as flat:
                for chunk in flat.split(_CHUNK):
                    signed = F.pad(chunk * self._signs[: len(chunk)], (0, -len(chunk) % _BUCKETS))
                    # All chunks reuse the same signs, so each must use other buckets.
                    sketch = sketch.roll(1) + signed.view(-1, _BUCKETS).sum(0, dtype=torch.float32)
        return sketch

    @cached_property
    def _signs(self) -> Tensor:
        generator = torch.Generator().manual_seed(0)
        bits = torch.randint(2, (_CHUNK,), generator=generator, dtype=torch.int8, device="cpu")
        return (2 * bits - 1).to(self._runtime.resources.device.where)


def _read(norms: Sequence[Norm]) -> list[float]:
    """Return the values of floats and device tensors, with a single wait for the device."""
    remote = [norm for norm in norms if isinstance(norm, Tensor)]
    fetched = iter(torch.stack(remote).tolist() if remote else ())
    return [n if isinstance(n, float) else next(fetched) for n in norms]
