"""Collectives of several hops, exact or quantized. Each is one job: see Note [Lanes].

Two nodes of two ranks gather the slices a, b, c and d:

                 own          across nodes    within the node   in order
    rank 0    [a . | . .]     [a c | . .]      [a c | b d]      [a b c d]
    rank 1    [. . | b .]     [. . | b d]      [a c | b d]      [a b c d]
    rank 2    [. c | . .]     [a c | . .]      [a c | b d]      [a b c d]
    rank 3    [. . | . d]     [. . | b d]      [a c | b d]      [a b c d]

A reduction takes the same way backwards, and then sums this rank's slice over its replicas.
"""

from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from zeroimpl.distributed.codecs import Codecs
from zeroimpl.distributed.collectives import Collectives, Transfer
from zeroimpl.distributed.comm_stream import CommStream


class Split(NamedTuple):
    """A group as two hops. If it has only one, that is `across`."""

    within: Collectives
    across: Collectives
    quantized: bool = False
    """Whether what goes across is."""

    def own_place(self, staged: Tensor) -> Tensor:
        return self.across.own_slice(self.within.own_slice(staged))

    def spread(self, staged: Tensor) -> None:
        """Fill in all other ranks' places."""
        self.across.all_gather(self.within.own_slice(staged)).wait()
        self.within.all_gather(staged).wait()


class Feedback(NamedTuple):
    """A running mean of what quantizing has lost, which is added to what is quantized next."""

    errors: Tensor
    beta: float
    loss_scale: float
    """The errors are kept without it, since it changes."""

    def of(self, span: slice) -> "Feedback":
        return self._replace(errors=self.errors[span])


class HierarchicalCollectives:
    def __init__(self, stream: CommStream, shard: Split, replicas: Split, codecs: Codecs) -> None:
        self._codecs = codecs
        self._stream, self._shard, self._replicas = stream, shard, replicas
        self._nodes, self._local = shard.across.size, shard.within.size

    def all_gather(self, full: Tensor) -> Transfer:
        gather = self._gather_quantized if self._shard.quantized else self._gather
        return self._stream.run(partial(gather, full))

    def reduce_scatter(self, full: Tensor, feedback: Feedback | None) -> Transfer:
        return self._stream.run(partial(self._reduce, full, feedback), [self._own_slice(full)])

    def _gather(self, full: Tensor) -> None:
        staged = self._stream.buffer("staged", len(full), full.dtype)
        self._shard.own_place(staged).copy_(self._own_slice(full))
        source, target = self._spread(staged), full.view(self._nodes, self._local, -1)
        node, local = self._shard.across.rank, self._shard.within.rank
        # This rank's slice may be its shard, which others read meanwhile.
        for nodes in (slice(node), slice(node + 1, None)):
            target[nodes] = source[nodes]
        for ranks in (slice(local), slice(local + 1, None)):
            target[node, ranks] = source[node, ranks]

    def _gather_quantized(self, full: Tensor) -> None:
        """This rank's slice is rounded too, so that all ranks compute with the same weights."""
        codec = self._codecs.weights
        staged = self._stream.buffer("staged", codec.nbytes(len(full)), torch.uint8)
        codec.encode(self._own_slice(full), self._shard.own_place(staged))
        codec.decode(self._flat("packets", self._spread(staged)), full)

    def _spread(self, staged: Tensor) -> Tensor:
        """Return all slices, by node and by rank within it."""
        self._shard.spread(staged)
        return staged.view(self._local, self._nodes, -1).transpose(0, 1)

    def _reduce(self, full: Tensor, feedback: Feedback | None) -> None:
        shard, replicas = self._shard, self._replicas
        staged = self._flat("staged", full.view(self._nodes, self._local, -1).transpose(0, 1))
        sums = self._sum(shard.within, staged)
        if shard.quantized:
            first = feedback and feedback.of(slice(len(sums)))
            sums = self._sum_quantized(shard.across, sums, first)
        else:
            sums = self._sum(shard.across, sums)
        if replicas.quantized:
            self._all_reduce_quantized(sums, feedback)
        else:
            replicas.across.all_reduce(sums).wait()
        if sums.data_ptr() != (mine := self._own_slice(full)).data_ptr():
            mine.copy_(sums)

    def _all_reduce_quantized(self, values: Tensor, feedback: Feedback | None) -> None:
        """All replicas decode the same packets, so they stay alike."""
        replicas, codec = self._replicas, self._codecs.sums
        sums = self._sum(replicas.within, values)
        last = feedback and feedback.of(slice(-len(sums), None))
        sums = self._sum_quantized(replicas.across, sums, last)
        packets = self._stream.buffer("packets", codec.nbytes(len(values)), torch.uint8)
        codec.encode(sums, replicas.own_place(packets))
        replicas.spread(packets)
        codec.decode(packets, values)

    def _sum(self, group: Collectives, values: Tensor) -> Tensor:
        """Leave the sum of all ranks in this rank's slice of `values`, and return that."""
        scratch = self._stream.buffer("scratch", group.scratch_numel(len(values)), values.dtype)
        mine, *terms = group.reduce_scatter(values, scratch).wait()
        for term in terms:
            mine.add_(term)
        return mine

    def _sum_quantized(
        self, group: Collectives, values: Tensor, feedback: Feedback | None
    ) -> Tensor:
        """Likewise. Each term is rounded once, whereas a ring would round at every rank."""
        codec = self._codecs.gradients
        nbytes, own = codec.nbytes(len(values)), group.own_span(len(values))
        sent, received = self._stream.buffer("packets", 2 * nbytes, torch.uint8).chunk(2)
        others = [
            (slice(start, stop), slice(codec.nbytes(start), codec.nbytes(stop)))
            for start, stop in ((0, own.start), (own.stop, len(values)))
        ]
        for span, in_packets in others:
            self._encode(values[span], sent[in_packets], feedback and feedback.of(span))
        group.all_to_all(received, sent).wait()
        for span, in_packets in others:
            codec.decode(received[in_packets], values[span])
        total = self._stream.buffer("scratch", own.stop - own.start, values.dtype)
        return values[own].copy_(torch.sum(values.view(group.size, -1), 0, out=total))

    def _encode(self, values: Tensor, packet: Tensor, feedback: Feedback | None) -> None:
        codec = self._codecs.gradients
        if feedback is None:
            codec.encode(values, packet)
            return
        errors, beta, loss_scale = feedback
        wanted = self._stream.buffer("scratch", len(values), torch.float32)
        codec.encode(wanted.copy_(errors).mul_(loss_scale).add_(values), packet)
        codec.decode(packet, values)
        lost = wanted.sub_(values).nan_to_num_(0, 0, 0)  # an overflow must not outlive its step
        errors.copy_(lost.mul_((1 - beta) / loss_scale).add_(errors, alpha=beta))

    def _flat(self, name: str, tensor: Tensor) -> Tensor:
        if not tensor.is_contiguous():
            flat = self._stream.buffer(name, tensor.numel(), tensor.dtype)
            tensor = flat.view(tensor.shape).copy_(tensor)
        return tensor.view(-1)

    def _own_slice(self, full: Tensor) -> Tensor:
        return self._shard.within.own_slice(self._shard.across.own_slice(full))
