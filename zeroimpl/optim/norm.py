"""The global norm of the gradients, in which every element counts once."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import nn

from zeroimpl.kernels import squared_norm
from zeroimpl.schedule.passes import PassManager
from zeroimpl.sharding.gradients.gradient import Culprit, Gradient, Norm, not_finite
from zeroimpl.sharding.runtime import Runtime


class ModelParallel(NamedTuple):
    """The ranks over which the script itself has split the model, as Megatron does."""

    passes: PassManager
    tensor_rank: int

    def counts(self, param: nn.Parameter) -> bool:
        """A weight that several of these ranks hold whole counts on one of them."""
        marks = vars(param)
        split = marks.get("tensor_model_parallel") or marks.get("model_parallel")
        return not marks.get("shared") and bool(split or self.tensor_rank == 0)


class GlobalNorm:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self.model_parallel: ModelParallel | None = None

    def own_part(self, whatever_the_replica: bool = False) -> tuple[float, Culprit | None]:
        """Return this rank's part of the square, and the first gradient that is not finite.

        Replicas hold the same shards, so only the first has a part, unless `whatever_the_replica`.
        """
        runtime = self._runtime
        counted = whatever_the_replica or runtime.resources.comm.replicate.rank == 0
        filled = [g for g in runtime.reducer.gradients.values() if g.filled and counted]
        total = _total([norm for gradient in filled for norm in self._squares(gradient)])
        return total, None if math.isfinite(total) else next(not_finite(filled), None)

    def of(self, square: float, unscale: float) -> float:
        """Return the norm, given the sum of all ranks' parts. Call it on all ranks, once a step."""
        norm = math.sqrt(square) * unscale
        if self.model_parallel is None:
            return norm
        return math.hypot(*self.model_parallel.passes.barrier("the step of a split model", norm)[1])

    def _squares(self, gradient: Gradient) -> Iterator[Norm]:
        unit, parallel = gradient.unit, self.model_parallel
        if parallel is None or all(map(parallel.counts, unit.params)):
            yield gradient.squared_norm()
            return
        yield gradient.squared_norm() * 0  # an overflow counts wherever it is
        for param, piece in zip(unit.params, unit.pieces, strict=True):
            if piece.length and parallel.counts(param):
                yield squared_norm(gradient.shard.read(piece.in_shard))


def _total(norms: Sequence[Norm]) -> float:
    """Add in one order wherever the norms were taken, with one wait for the device."""
    remote = [norm for norm in norms if isinstance(norm, torch.Tensor)]
    fetched = iter(torch.stack(remote).tolist() if remote else ())
    return sum((n if isinstance(n, float) else next(fetched) for n in norms), 0.0)
