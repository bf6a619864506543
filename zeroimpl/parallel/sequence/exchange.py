"""The two all-to-alls of sequence parallelism.

With five tokens a to e and four heads 0 to 3, on two ranks:

              by tokens                          by heads
    rank 0    a b c, heads 0-3    --to_heads-->  a b c d e, heads 0 1
    rank 1    d e,   heads 0-3    <-to_tokens--  a b c d e, heads 2 3

Neither the tokens nor the heads need to divide evenly, so nothing is padded. Several ranks may get
the same head, as under grouped-query attention. `to_tokens` adds up what they return for it, which
makes each all-to-all the backward of the other. If all ranks get all heads, the two are an
all-gather and a reduce-scatter.

Tensors here are (tokens, batch, heads, width), with any strides. Several travel in one message,
which has a row for each token. So what arrives by heads is in order, and is used where it lies.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import partial, reduce
from itertools import accumulate, count
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from zeroimpl.distributed.collectives import Transfer
from zeroimpl.distributed.mesh import SEQUENCE
from zeroimpl.parallel.collectives import ModelCollective
from zeroimpl.sharding.runtime import Runtime
from zeroimpl.torch_private import uncompiled

Spans = Sequence[range]
"""For each rank, its heads of one tensor."""


class Group(Protocol):
    """The part of a `ModelGroup` that is used here."""

    rank: int
    size: int

    def unbroken(self, name: str) -> AbstractContextManager[None]: ...

    def all_to_all(
        self,
        name: str,
        incoming: Tensor,
        outgoing: Tensor,
        rows_in: Sequence[int],
        rows_out: Sequence[int],
    ) -> Transfer: ...


class Meeting(Protocol):
    """The part of a `ModelCollective` that is used here."""

    name: str

    @property
    def group(self) -> Group: ...

    def enter(self, message: Tensor | None = None, call: int = 0) -> Tensor: ...


class Trade(NamedTuple):
    """One all-to-all in either direction, with its backward."""

    forward: Meeting
    backward: Meeting
    lengths: Sequence[int]
    """For each rank, its number of tokens."""
    spans: Sequence[Spans]
    """For each tensor."""
    call: int
    """The number of its forward. It is the same on all ranks of the group."""

    def to_heads(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        """Launch it. The group must have entered `forward`."""
        return _AllToAll.apply(self, True, *tensors)

    def to_tokens(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        """Launch it. The group must have entered `forward`."""
        return _AllToAll.apply(self, False, *tensors)


def meeting(runtime: Runtime, name: str, width: int = 0) -> ModelCollective:
    """Make a collective of the engine's sequence groups. Call it on all ranks."""
    ways = runtime.resources.comm.topology.mesh.sequence_size
    return ModelCollective(runtime, SEQUENCE, ways, name, width)


class Gathering:
    """Puts together tensors of which each rank has some rows. All ranks make it."""

    def __init__(self, make_meeting: Callable[[str, int], Meeting], what: str) -> None:
        self._forward = make_meeting(f"gathering all tokens of {what}", 1)
        self._backward = make_meeting(f"returning the gradients of all tokens of {what}", 0)
        self._calls = count()

    @classmethod
    def of_engine(cls, runtime: Runtime, what: str) -> "Gathering":
        return cls(partial(meeting, runtime), what)

    @uncompiled
    def __call__(self, rows: Tensor, lengths: Sequence[int], reverse: bool = False) -> Tensor:
        """Return all ranks' rows in rank order. In `reverse`, sum each rank's rows on that rank."""
        facts = hash((*lengths, rows.shape[1], rows.itemsize, rows.requires_grad, reverse))
        if len(set(self._forward.enter(torch.tensor([facts], device="cpu"))[:, 0].tolist())) > 1:
            raise RuntimeError(
                f"The ranks that are {self._forward.name} do so for different tensors. Run the "
                "same operations on the model's outputs on all ranks of a sequence group."
            )
        everything = [[range(1)] * len(lengths)]
        trade = Trade(self._forward, self._backward, lengths, everything, next(self._calls))
        (result,) = (trade.to_tokens if reverse else trade.to_heads)(rows[:, None, None])
        return result.flatten(1)


class _AllToAll(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, trade: Trade, to_heads: bool, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.trade, ctx.to_heads = trade, to_heads
        with trade.forward.group.unbroken(trade.forward.name):
            results = (_to_heads if to_heads else _to_tokens)(trade, tensors)
        # Detached, since autograd lets no one edit a view that a `Function` has made.
        return tuple(r.to(t.dtype).detach() for r, t in zip(results, tensors, strict=True))

    @staticmethod
    @uncompiled
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        trade: Trade = ctx.trade
        trade.backward.enter(call=trade.call)
        back = trade._replace(forward=trade.backward)
        return None, None, *_AllToAll.apply(back, not ctx.to_heads, *grads)


def _to_heads(trade: Trade, tensors: Sequence[Tensor]) -> list[Tensor]:
    by_tokens, by_heads = _buffers(trade, tensors)
    for rank, message in enumerate(by_tokens.messages):
        parts = _parts(message, trade, tensors, rank)
        for part, tensor, spans in zip(parts, tensors, trade.spans, strict=True):
            part.copy_(_heads(tensor, spans[rank]))
    _send(trade, by_tokens, by_heads)
    return _parts(by_heads.rows, trade, tensors, trade.forward.group.rank)


def _to_tokens(trade: Trade, tensors: Sequence[Tensor]) -> list[Tensor]:
    me = trade.forward.group.rank
    by_tokens, by_heads = _buffers(trade, tensors)
    for part, tensor in zip(_parts(by_heads.rows, trade, tensors, me), tensors, strict=True):
        part.copy_(tensor)
    _send(trade, by_heads, by_tokens)
    del by_heads
    arrived = [_parts(rows, trade, tensors, rank) for rank, rows in enumerate(by_tokens.messages)]
    results = []
    for parts, spans in zip(zip(*arrived, strict=True), trade.spans, strict=True):
        tokens, batch, _, width = parts[0].shape
        heads = max(span.stop for span in spans)
        # Batch first in memory, as the layers around attention have it.
        result = parts[0].new_empty(batch, tokens, heads, width).transpose(0, 1)
        if sum(map(len, spans)) == heads:
            torch.cat(parts, 2, out=result)
        else:
            result.zero_()
            for part, span in zip(parts, spans, strict=True):
                _heads(result, span).add_(part)
        results.append(result)
    return results


class _Buffer(NamedTuple):
    """The messages to or from each rank, one after the other. Each is (tokens, elements)."""

    flat: Tensor
    messages: list[Tensor]

    @property
    def rows(self) -> Tensor:
        """All messages as one, which they are if their rows are equally wide."""
        return self.flat.view(sum(map(len, self.messages)), self.messages[0].shape[1])


def _buffers(trade: Trade, tensors: Sequence[Tensor]) -> tuple[_Buffer, _Buffer]:
    """Allocate this rank's tokens for each rank's heads, and each rank's tokens for its heads."""
    me, ranks = trade.forward.group.rank, range(len(trade.lengths))
    widths = [sum(_widths(trade, tensors, rank)) for rank in ranks]
    dtype = reduce(torch.promote_types, (tensor.dtype for tensor in tensors))

    def allocate(shapes: list[tuple[int, int]]) -> _Buffer:
        sizes = [tokens * width for tokens, width in shapes]
        flat = tensors[0].new_empty(sum(sizes), dtype=dtype)
        return _Buffer(flat, [p.view(s) for p, s in zip(flat.split(sizes), shapes, strict=True)])

    return (
        allocate([(trade.lengths[me], width) for width in widths]),
        allocate([(length, widths[me]) for length in trade.lengths]),
    )


def _widths(trade: Trade, tensors: Sequence[Tensor], rank: int) -> list[int]:
    """Return how many elements each tensor has in a row of a rank's heads."""
    pairs = zip(tensors, trade.spans, strict=True)
    return [tensor.shape[1] * len(spans[rank]) * tensor.shape[3] for tensor, spans in pairs]


def _parts(rows: Tensor, trade: Trade, tensors: Sequence[Tensor], rank: int) -> list[Tensor]:
    """Return a view of each tensor within the rows of a rank's heads."""
    columns = rows.split(_widths(trade, tensors, rank), 1)
    return [
        part.unflatten(1, (tensor.shape[1], len(spans[rank]), tensor.shape[3]))
        for part, tensor, spans in zip(columns, tensors, trade.spans, strict=True)
    ]


def _heads(tensor: Tensor, span: range) -> Tensor:
    return tensor.narrow(2, span.start, len(span))


def _send(trade: Trade, outgoing: _Buffer, incoming: _Buffer) -> None:
    sizes = ([message.numel() for message in each.messages] for each in (incoming, outgoing))
    trade.forward.group.all_to_all(trade.forward.name, incoming.flat, outgoing.flat, *sizes).wait()


def even_spans(total: int, ranks: int) -> list[range]:
    """Divide tokens or heads among ranks. The first ranks get one more, if they do not divide."""
    sizes = [total // ranks + (rank < total % ranks) for rank in range(ranks)]
    return [range(end - size, end) for end, size in zip(accumulate(sizes), sizes, strict=True)]
