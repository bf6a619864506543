"""DeepSpeed's Ulysses, set up as its tutorial does it, with the loss of Transformers' `Trainer`.

The tutorial's own loss, a differentiable all-gather, makes the gradients too large by the number of
ranks. Here each rank divides the sum over its tokens by the whole sequence's number of labels.
"""

from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from benchmarks.training.workloads import Workload


def split_attention(model: nn.Module, workload: Workload) -> Any:
    """Replace the attention function of this process, and return the `mpu` for the engine."""
    from deepspeed.runtime.sequence_parallel.ulysses_sp import UlyssesSPAttentionHF

    return UlyssesSPAttentionHF.register_with_transformers(
        model,
        "sdpa",
        dist.get_world_size(),
        workload.sequences,
        seq_length=workload.tokens,
        seq_length_is_variable=False,
    )


def step(engine: Any, mpu: Any, batch: torch.Tensor) -> torch.Tensor:
    """Return a loss whose mean over the ranks is the batch's, which spares a collective."""
    from deepspeed.runtime.sequence_parallel.ulysses_sp import UlyssesSPDataLoaderAdapter

    group = mpu.get_sequence_parallel_group()
    positions = torch.arange(batch.shape[1], device=batch.device).expand_as(batch).contiguous()
    loader = [{"input_ids": batch, "labels": batch, "position_ids": positions}]
    own = next(UlyssesSPDataLoaderAdapter(loader, group.rank(), group, group.size(), batch.device))
    labels = own["shift_labels"].ne(-100).sum()
    dist.all_reduce(labels, group=group)
    loss = engine(**own, labels=own["shift_labels"], num_items_in_batch=labels).loss
    engine.backward(loss)
    engine.step()
    return loss.detach() * group.size()
