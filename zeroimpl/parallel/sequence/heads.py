"""Attention over all tokens, for this rank's share of the heads.

The query heads are divided as evenly as they go, and each rank gets the key and value heads that
its query heads use. With 6 query heads and 3 key heads:

    ranks   query heads                 key heads
    3       (0 1) (2 3) (4 5)           (0) (1) (2)
    6       (0) (1) (2) (3) (4) (5)     (0) (0) (1) (1) (2) (2)
    2       (0 1 2) (3 4 5)             (0 1) (1 2), which are repeated to (0 0 1) (1 2 2)

With more ranks than query heads, the last ranks get none, and only send and receive.
"""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import count
from typing import NamedTuple

import torch
from torch import Tensor

from zeroimpl.parallel.sequence.exchange import Meeting, Trade, even_spans, meeting
from zeroimpl.sharding.runtime import Runtime
from zeroimpl.torch_private import uncompiled, uncompiled_itself


class Share(NamedTuple):
    """What a rank has between the two all-to-alls."""

    heads: range
    """Its query heads."""
    all_heads: int
    lengths: Sequence[int]
    """How many of the tokens have come from each rank."""


Attention = Callable[[Tensor, Tensor, Tensor, Share], Tensor]
"""Takes a query, a key and a value, and returns the output. All are (tokens, batch, heads, width).

The key and the value may have fewer heads, each of which serves equally many query heads.
"""


class SplitAttention:
    """One attention layer's four collectives. All ranks make it.

    Args:
        make_meeting: takes a collective's name, and the width of its roll call.
    """

    def __init__(self, make_meeting: Callable[[str, int], Meeting], path: str) -> None:
        self._there = make_meeting(f"sending heads to {path}", 2)
        self._back = make_meeting(f"returning heads from {path}", 0)
        self._back_backward = make_meeting(f"sending gradients to {path}", 0)
        self._there_backward = make_meeting(f"returning gradients from {path}", 0)
        self._calls = count()

    @classmethod
    def of_engine(cls, runtime: Runtime, path: str) -> "SplitAttention":
        return cls(partial(meeting, runtime), path)

    @uncompiled_itself
    def __call__(self, attend: Attention, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """Given this rank's tokens, (tokens, batch, heads, width), return their output."""
        there, share, (query, key, value) = self._to_heads(query, key, value)
        if share.heads:
            output = attend(query, key, value, share)
        else:  # but the peers need this rank in the backward
            output = (value + (query.sum() + key.sum())).to(_attention_dtype(query))
        return self._to_tokens(there, output)

    @uncompiled
    def _to_heads(self, *tensors: Tensor) -> tuple[Trade, Share, Sequence[Tensor]]:
        query, key, value = tensors
        heads, key_heads, group = query.shape[2], key.shape[2], self._there.group
        if heads % key_heads or key.shape[:3] != value.shape[:3] or len(key) != len(query):
            shapes = ", ".join(str(tuple(tensor.shape)) for tensor in tensors)
            raise ValueError(
                f"Cannot go on {self._there.name}: as (tokens, batch, heads, width), its query, "
                f"key and value are {shapes}. Sequence parallelism needs a key for each token, "
                "with no cache, and equally many query heads for each key head."
            )
        lengths, each = self._enter(tensors), heads // key_heads
        spans = even_spans(heads, group.size)
        key_spans = [range(s.start // each, -(-s.stop // each)) for s in spans]
        meetings = self._there, self._there_backward
        trade = Trade(*meetings, lengths, (spans, key_spans, key_spans), next(self._calls))
        query, key, value = trade.to_heads(*tensors)

        mine, first = spans[group.rank], key_spans[group.rank].start
        used = [head // each - first for head in mine]
        if len({used.count(head) for head in used}) > 1:
            key, value = (_picked(tensor, used) for tensor in (key, value))
        return trade, Share(mine, heads, lengths), (query, key, value)

    @uncompiled
    def _to_tokens(self, there: Trade, output: Tensor) -> Tensor:
        self._back.enter()
        back = Trade(self._back, self._back_backward, there.lengths, there.spans[:1], there.call)
        return back.to_tokens(output)[0]

    def _enter(self, tensors: Sequence[Tensor]) -> list[int]:
        """Take the roll call, and return each rank's number of tokens."""
        needs_grad = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)
        facts = hash((needs_grad, *((*t.shape[1:], t.itemsize) for t in tensors)))
        answers = self._there.enter(torch.tensor([len(tensors[0]), facts], device="cpu"))
        lengths, all_facts = answers.T.tolist()
        if len(set(all_facts)) > 1:
            raise RuntimeError(
                f"The ranks that are {self._there.name} differ in their batch size, their dtype, "
                "or in whether they need gradients. Give the ranks of a sequence group slices of "
                "one batch, and run the model alike on all of them."
            )
        return lengths


def _picked(tensor: Tensor, heads: Sequence[int]) -> Tensor:
    """A list as an index would be copied to the device, and the host would wait for that."""
    parts = tensor.unbind(2)
    return torch.stack([parts[head] for head in heads], 2)


def _attention_dtype(query: Tensor) -> torch.dtype:
    """Return the dtype in which the peers' attention returns its output."""
    device = query.device.type
    casts = torch.is_autocast_enabled(device) and query.dtype != torch.float64
    return torch.get_autocast_dtype(device) if casts else query.dtype
