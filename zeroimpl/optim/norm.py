"""The global norm of the gradients, in which every element counts once."""

import math
from collections.abc import Iterable, Iterator, Sequence

import torch

from zeroimpl.kernels import squared_norm
from zeroimpl.runtime.reducer import Gradient, Norm
from zeroimpl.runtime.runtime import Runtime


class GlobalNorm:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime

    def own_part(self, whatever_the_replica: bool = False) -> tuple[float, str | None]:
        """Return this rank's part of the square, and a parameter whose gradient is not finite.

        Replicas hold the same shards, so only the first has a part, unless `whatever_the_replica`.
        """
        runtime = self._runtime
        counted = whatever_the_replica or runtime.resources.mesh.replicate.rank == 0
        filled = [g for g in runtime.reducer.gradients.values() if g.filled and counted]
        total = _total([gradient.squared_norm() for gradient in filled])
        return total, None if math.isfinite(total) else next(_not_finite(filled), None)

    def of(self, parts: Iterable[float], unscale: float) -> float:
        """Return the norm, given every rank's part. Call it on all ranks, once a step."""
        return math.sqrt(sum(parts)) * unscale


def _total(norms: Sequence[Norm]) -> float:
    """Add in one order wherever the norms were taken, with one wait for the device."""
    remote = [norm for norm in norms if isinstance(norm, torch.Tensor)]
    fetched = iter(torch.stack(remote).tolist() if remote else ())
    return sum((n if isinstance(n, float) else next(fetched) for n in norms), 0.0)


def _not_finite(gradients: Sequence[Gradient]) -> Iterator[str]:
    for gradient in (g for g in gradients if not math.isfinite(g.squared_norm())):
        for plan, piece in zip(gradient.unit.plan.parameters, gradient.unit.pieces, strict=True):
            if not squared_norm(gradient.shard.read(piece.in_shard)).isfinite():
                yield plan.name
