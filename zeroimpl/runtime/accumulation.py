"""Where the gradients of several micro-batches add up, and in which dtype.

Note [Accumulating 16-bit gradients]
    bf16 has 8 significant bits, so a sum that is 256 times a term no longer grows by it. Unless
    `grad_accum_dtype` asks for 16 bits, no long sum is kept in them:

    - Reductions add up in an fp32 shard. If the config announces accumulation, that shard is there
      from the start. Otherwise it replaces the 16-bit shard at a unit's third reduction in a step.
    - A 16-bit full buffer takes at most `MOST_IN_16_BITS` backwards. It is then reduced into the
      shard, even under `no_sync`. At stage 0, where it is the shard, it is cast to fp32.

    Gradients still travel in the communication dtype, but a running sum does not travel repeatedly.
"""

from typing import NamedTuple

import torch

from zeroimpl.comm.topology import Topology
from zeroimpl.config import Config
from zeroimpl.sharding.precision import gradient_dtypes, master_dtype, named_dtype

MOST_IN_16_BITS = 8
"""A sum of so many terms in bf16 is off by about 0.3%."""
MOST_REDUCTIONS_IN_16_BITS = 2
"""One backward alone reduces a unit twice if gradients come in a new order. That adds no memory."""


class GradientStorage(NamedTuple):
    """The dtypes in which a unit's gradient is stored when a step begins."""

    full: torch.dtype
    """Of a full buffer that outlasts a backward. Stages 0 and 1 always have one."""
    shard: torch.dtype | None
    """None where the shard is a view of that buffer."""
    widens: bool
    """Whether sums move to fp32 before 16 bits would lose them."""
    reduces_early: bool
    """Whether a full buffer that is held back is reduced after `MOST_IN_16_BITS` backwards."""


def gradient_storage(config: Config, dtype: torch.dtype, topology: Topology) -> GradientStorage:
    """Decide for a unit whose weights have `dtype`."""
    summed, wire = gradient_dtypes(config, dtype)
    asked, stage = named_dtype(config.data_types.grad_accum_dtype), config.zero_optimization.stage
    widens = 2 in (summed.itemsize, wire.itemsize) and not (asked and asked.itemsize == 2)
    if not widens or summed.itemsize > 2:
        return GradientStorage(summed, summed if stage >= 2 else None, widens, False)
    wide, batches = master_dtype(summed), config.batch_sizes(topology.everyone.size).accumulation
    if stage >= 2:
        return GradientStorage(summed, wide if batches > 1 else summed, True, True)
    if topology.shard.size == 1:  # the full buffer is the shard
        return GradientStorage(wide if batches > MOST_IN_16_BITS else summed, None, True, False)
    return GradientStorage(summed, wide if batches > MOST_IN_16_BITS else None, True, True)


def early_reductions(batches: int) -> int:
    """Count the reductions before the boundary, where stage 1 `reduces_early`."""
    return (batches - 1) // MOST_IN_16_BITS
