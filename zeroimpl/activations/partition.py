"""Splitting an input over the model-parallel ranks, which all hold the same one.

Note [No barrier]
    The all-gather in backward blocks outside the engine's schedule. That is usually a risk of
    deadlock, since a peer may be waiting for this rank in a vote, and calls for `engine.fence()`.
    Here it is safe without one. The ranks of a model-parallel group run the same code on the same
    data, so they arrive after the same votes and launches: none of them can be waiting for the
    schedule while another waits here. A barrier would even be wrong, since it needs all of the
    engine's ranks, and data-parallel ranks may make different numbers of checkpoints.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

_GETTERS = ("get_tensor_model_parallel_group", "get_model_parallel_group")
_SAMPLES = 64


def model_parallel_group(mpu: Any) -> dist.ProcessGroup:
    getter = next((getattr(mpu, name) for name in _GETTERS if hasattr(mpu, name)), None)
    group = None if getter is None else getter()
    if not isinstance(group, dist.ProcessGroup):
        raise TypeError(
            f"mpu_ needs a method {_GETTERS[0]} or {_GETTERS[1]} that returns this rank's "
            "torch.distributed group. Without model parallelism, pass None."
        )
    return group


class ActivationPartition:
    """Rank r keeps the r-th of N equal parts of a flat tensor. The last ones may end in padding."""

    def __init__(self, group: dist.ProcessGroup | None) -> None:
        self._group = group
        self.rank, self.size = (0, 1) if group is None else (group.rank(), group.size())
        self._checked = self.size == 1

    def part_numel(self, numel: int) -> int:
        return -(-numel // self.size)

    def own_part(self, flat: Tensor) -> Tensor:
        length = self.part_numel(len(flat))
        return flat[self.rank * length : (self.rank + 1) * length]

    def gather(self, padded: Tensor) -> None:
        """Fill in the other ranks' parts. See Note [No barrier]."""
        if self.size > 1:
            gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
            gather(padded, self.own_part(padded), self._group)

    def check_once(self, flats: Sequence[Tensor]) -> None:
        """Compare samples of the first inputs. Parts of unequal ones would be joined unnoticed."""
        if self._checked:
            return
        sizes = [(len(flat), flat.dtype) for flat in flats]
        strided = [flat[:: -(-len(flat) // _SAMPLES)] for flat in flats]
        samples = torch.cat([sample.cpu().to(torch.complex128) for sample in strided])
        everyone: list[Any] = [None] * self.size
        dist.all_gather_object(everyone, (sizes, samples), self._group)
        first_sizes, first = everyone[0]
        for rank, (sizes, samples) in enumerate(everyone):
            if sizes != first_sizes or not samples.allclose(first, 2e-2, 1e-4, equal_nan=True):
                raise ValueError(
                    "partition_activations needs the same inputs on all ranks of the mpu's "
                    f"model-parallel group, but those of its ranks 0 and {rank} differ. Give them "
                    "the same batch, set no_checkpointing = True on a tensor that is meant to "
                    "differ, or turn the option off."
                )
        self._checked = True
