"""Hierarchical collectives, exact or quantized: one phase across nodes, and one within each node.

A hierarchical gather sends each slice between two nodes only once. Here two nodes of two ranks each
gather the slices a, b, c and d. The phases work in a staging buffer, which is ordered so that each
phase is a plain all-gather. A final copy puts the slices in the order of the ranks.

                 own          across nodes    within the node   in order
    rank 0    [a . | . .]     [a c | . .]      [a c | b d]      [a b c d]
    rank 1    [. . | b .]     [. . | b d]      [a c | b d]      [a b c d]
    rank 2    [. c | . .]     [a c | . .]      [a c | b d]      [a b c d]
    rank 3    [. . | . d]     [. . | b d]      [a c | b d]      [a b c d]

A reduce-scatter runs the same phases in reverse. Under hybrid sharding it then all-reduces this
rank's slice across the replicas. All phases of one collective form one job: see
Note [Communication streams] in `comm_stream.py`.
"""

from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from zeroimpl.distributed.codecs import Codecs
from zeroimpl.distributed.collectives import Collectives, Transfer
from zeroimpl.distributed.comm_stream import CommStream


class PhaseGroups(NamedTuple):
    """A group of ranks, split into the ranks `within` this node and their peers `across` nodes.

    For a collective with a single phase, `across` is the whole group and `within` is one rank.
    """

    within: Collectives
    across: Collectives
    quantized: bool = False
    """Whether the data that goes `across` is quantized."""

    def staged_slice(self, staged: Tensor) -> Tensor:
        """Return this rank's slice of a staging buffer."""
        return self.across.own_slice(self.within.own_slice(staged))

    def all_gather(self, staged: Tensor) -> None:
        """Fill the other ranks' slices of a staging buffer, first across nodes and then within."""
        self.across.all_gather(self.within.own_slice(staged)).wait()
        self.within.all_gather(staged).wait()


class Feedback(NamedTuple):
    """Error feedback: a running mean of the quantization error, added to the next gradient."""

    errors: Tensor
    beta: float
    """The weight of the old mean when a new error is averaged in."""
    loss_scale: float
    """The scale of the gradients. `errors` is stored unscaled, because the scale changes."""

    def of(self, span: slice) -> "Feedback":
        return self._replace(errors=self.errors[span])


class HierarchicalCollectives:
    """Gathers and reduces a unit's buffer in several phases, on a communication stream.

    `CommContext` makes one for each combination of groups and codecs that the config needs. `shard`
    holds the ranks that share the buffer, and `replicas` those that hold the same slice.
    """

    def __init__(
        self, stream: CommStream, shard: PhaseGroups, replicas: PhaseGroups, codecs: Codecs
    ) -> None:
        self._stream, self._shard, self._replicas, self._codecs = stream, shard, replicas, codecs
        self._nodes, self._per_node = shard.across.size, shard.within.size

    def all_gather(self, full: Tensor) -> Transfer:
        gather = self._gather_quantized if self._shard.quantized else self._gather
        return self._stream.run(partial(gather, full))

    def reduce_scatter(self, full: Tensor, feedback: Feedback | None) -> Transfer:
        return self._stream.run(partial(self._reduce, full, feedback), [self._own_slice(full)])

    def _gather(self, full: Tensor) -> None:
        staged = self._stream.buffer("staged", len(full), full.dtype)
        self._shard.staged_slice(staged).copy_(self._own_slice(full))
        source, target = self._gather_staged(staged), full.view(self._nodes, self._per_node, -1)
        node, local = self._shard.across.rank, self._shard.within.rank
        # Copy all slices but this rank's own. That one may be the shard itself, which other
        # streams may be reading.
        for nodes in (slice(node), slice(node + 1, None)):
            target[nodes] = source[nodes]
        for ranks in (slice(local), slice(local + 1, None)):
            target[node, ranks] = source[node, ranks]

    def _gather_quantized(self, full: Tensor) -> None:
        """Gather encoded slices. Each rank decodes its own too, so all get identical weights."""
        codec = self._codecs.weights
        staged = self._stream.buffer("staged", codec.nbytes(len(full)), torch.uint8)
        codec.encode(self._own_slice(full), self._shard.staged_slice(staged))
        codec.decode(self._contiguous("packets", self._gather_staged(staged)), full)

    def _gather_staged(self, staged: Tensor) -> Tensor:
        """Gather a staging buffer, and return a view of shape (nodes, ranks per node, slice)."""
        self._shard.all_gather(staged)
        return staged.view(self._per_node, self._nodes, -1).transpose(0, 1)

    def _reduce(self, full: Tensor, feedback: Feedback | None) -> None:
        """Sum within the node, across nodes and across replicas, into this rank's slice."""
        shard, replicas = self._shard, self._replicas
        staged = self._contiguous(
            "staged", full.view(self._nodes, self._per_node, -1).transpose(0, 1)
        )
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
        """All-reduce across the replicas, as a quantized reduce-scatter and a quantized all-gather.

        Every replica decodes the same bytes at the end, so the replicas stay bit-identical.
        """
        replicas, codec = self._replicas, self._codecs.sums
        sums = self._sum(replicas.within, values)
        last = feedback and feedback.of(slice(-len(sums), None))
        sums = self._sum_quantized(replicas.across, sums, last)
        packets = self._stream.buffer("packets", codec.nbytes(len(values)), torch.uint8)
        codec.encode(sums, replicas.staged_slice(packets))
        replicas.all_gather(packets)
        codec.decode(packets, values)

    def _sum(self, group: Collectives, values: Tensor) -> Tensor:
        """Reduce-scatter `values` exactly, in place, and return this rank's slice."""
        scratch = self._stream.buffer("scratch", group.scratch_numel(len(values)), values.dtype)
        mine, *terms = group.reduce_scatter(values, scratch).wait()
        for term in terms:
            mine.add_(term)
        return mine

    def _sum_quantized(
        self, group: Collectives, values: Tensor, feedback: Feedback | None
    ) -> Tensor:
        """Reduce-scatter `values` through the codec, in place, and return this rank's slice.

        Each rank encodes the other ranks' slices and sends them with an all-to-all. It then decodes
        what it has received, and adds that to its own exact slice. So each term is rounded once,
        whereas a ring would round the partial sum again at every rank.
        """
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
        """Encode gradients. With `feedback`, add the earlier error first, and then update it."""
        codec = self._codecs.gradients
        if feedback is None:
            codec.encode(values, packet)
            return
        errors, beta, loss_scale = feedback
        corrected = self._stream.buffer("scratch", len(values), torch.float32)
        codec.encode(corrected.copy_(errors).mul_(loss_scale).add_(values), packet)
        codec.decode(packet, values)
        residual = corrected.sub_(values).nan_to_num_(
            0, 0, 0
        )  # keep an overflow out of later steps
        errors.copy_(residual.mul_((1 - beta) / loss_scale).add_(errors, alpha=beta))

    def _contiguous(self, name: str, tensor: Tensor) -> Tensor:
        """Flatten a tensor, through the stream's buffer `name` if that takes a copy."""
        if not tensor.is_contiguous():
            flat = self._stream.buffer(name, tensor.numel(), tensor.dtype)
            tensor = flat.view(tensor.shape).copy_(tensor)
        return tensor.view(-1)

    def _own_slice(self, full: Tensor) -> Tensor:
        return self._shard.within.own_slice(self._shard.across.own_slice(full))
