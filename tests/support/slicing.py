"""What a DeepSpeed script does to slice its own sequences, and a model that it might write."""

from types import SimpleNamespace

import torch
import torch.distributed as dist
from oracle import seeded
from torch import nn
from torch.nn import functional

from zeroimpl.sequence import DistributedAttention

WORDS = 19


def causal(query, key, value, batch_first=True):
    """Takes and returns (batch, tokens, heads, width), or with the tokens first."""
    order = (0, 2, 1, 3) if batch_first else (1, 2, 0, 3)
    tensors = (tensor.permute(order) for tensor in (query, key, value))
    output = functional.scaled_dot_product_attention(*tensors, is_causal=True, enable_gqa=True)
    return output.transpose(1, 2) if batch_first else output.permute(2, 0, 1, 3)


class Block(nn.Module):
    """Six heads share three key heads."""

    def __init__(self):
        super().__init__()
        self.project, self.out, self.attention = nn.Linear(7, 24), nn.Linear(12, 7), None

    def forward(self, x):
        tensors = self.project(x).unflatten(-1, (12, 2)).split([6, 3, 3], 2)
        mixed = causal(*tensors) if self.attention is None else self.attention(*tensors, 0)
        return x + self.out(mixed.flatten(2)).tanh()


def own_model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Embedding(WORDS, 7), Block(), Block(), nn.Linear(7, WORDS))


def wrap_attention(model, group):
    for block in model[1:3]:
        block.attention = DistributedAttention(causal, group)


def tokens(rank, step):
    """In odd steps, the first rank of a group has no label."""
    ids, labels = torch.randint(WORDS, (2, 2, 9 + 2 * rank), generator=seeded(rank, step))
    labels[:, : 7 * (step % 2)] = -100
    return ids, labels


def summed(logits, labels):
    return functional.cross_entropy(logits.flatten(0, 1).float(), labels.flatten(), reduction="sum")


def whole_loss(model, rank, step):
    ids, labels = tokens(rank, step)
    return summed(model(ids), labels) / (labels >= 0).sum()


def sliced_sum(engine, step):
    """Return this rank's sum of losses, its number of labels, and the group's."""
    group, whole = engine.seq_parallel_group, tokens(engine.dp_rank, step)
    ids, labels = (each.tensor_split(group.size(), 1)[group.rank()] for each in whole)
    return summed(engine(ids), labels), (labels >= 0).sum(), (whole[1] >= 0).sum()


def group_of(*all_ranks):
    return dist.new_subgroups_by_enumeration([list(ranks) for ranks in all_ranks])[0]


def megatron_mpu():
    """Two sequence groups of four ranks, which are not neighbours."""
    sequence, data = group_of((0, 2), (1, 3)), group_of((0, 1), (2, 3))
    return SimpleNamespace(
        get_sequence_parallel_group=lambda: sequence,
        get_data_parallel_group=lambda: data,
        get_sequence_data_parallel_group=lambda: dist.group.WORLD,
    )
