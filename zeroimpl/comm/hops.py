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

from zeroimpl.comm.codecs import GRADIENTS, WEIGHTS
from zeroimpl.comm.collectives import Collectives, Transfer
from zeroimpl.comm.lane import Lane


class Hop(NamedTuple):
    group: Collectives
    quantized: bool = False


class Feedback(NamedTuple):
    """A running mean of what quantizing has lost, which is added to what is quantized next."""

    errors: Tensor
    beta: float
    loss_scale: float
    """The errors are kept without it, since it changes."""

    def of(self, span: slice) -> "Feedback":
        return self._replace(errors=self.errors[span])


class Hops:
    def __init__(self, lane: Lane, within: Collectives, across: Hop, replicate: Hop) -> None:
        self._lane, self._within, self._across, self._replicate = lane, within, across, replicate
        self._nodes, self._local = across.group.size, within.size

    def all_gather(self, full: Tensor) -> Transfer:
        gather = self._gather_quantized if self._across.quantized else self._gather
        return self._lane.run(partial(gather, full))

    def reduce_scatter(self, full: Tensor, feedback: Feedback | None) -> Transfer:
        return self._lane.run(partial(self._reduce, full, feedback), [self._own_slice(full)])

    def _gather(self, full: Tensor) -> None:
        staged = self._lane.buffer("staged", len(full), full.dtype)
        self._own_place(staged).copy_(self._own_slice(full))
        source, target = self._spread(staged), full.view(self._nodes, self._local, -1)
        node, local = self._across.group.rank, self._within.rank
        # This rank's slice may be its shard, which others read meanwhile.
        for nodes in (slice(node), slice(node + 1, None)):
            target[nodes] = source[nodes]
        for ranks in (slice(local), slice(local + 1, None)):
            target[node, ranks] = source[node, ranks]

    def _gather_quantized(self, full: Tensor) -> None:
        """This rank's slice is rounded too, so that all ranks compute with the same weights."""
        staged = self._lane.buffer("staged", WEIGHTS.nbytes(len(full)), torch.uint8)
        WEIGHTS.encode(self._own_slice(full), self._own_place(staged))
        WEIGHTS.decode(self._flat("packets", self._spread(staged)), full)

    def _spread(self, staged: Tensor) -> Tensor:
        """Return all slices, by node and by rank within it."""
        self._across.group.all_gather(self._within.own_slice(staged)).wait()
        self._within.all_gather(staged).wait()
        return staged.view(self._local, self._nodes, -1).transpose(0, 1)

    def _reduce(self, full: Tensor, feedback: Feedback | None) -> None:
        staged = self._flat("staged", full.view(self._nodes, self._local, -1).transpose(0, 1))
        sums = self._sum(self._within, staged)
        across, replicate = self._across.group, self._replicate.group
        if self._across.quantized:
            sums = self._sum_quantized(across, sums, feedback and feedback.of(slice(len(sums))))
        else:
            sums = self._sum(across, sums)
        if self._replicate.quantized:
            last = feedback and feedback.of(slice(-len(sums), None))
            packets = self._lane.buffer("sums", WEIGHTS.nbytes(len(sums)), torch.uint8)
            WEIGHTS.encode(self._sum_quantized(replicate, sums, last), replicate.own_slice(packets))
            replicate.all_gather(packets).wait()
            WEIGHTS.decode(packets, sums)
        else:
            replicate.all_reduce(sums).wait()
        if sums.data_ptr() != (mine := self._own_slice(full)).data_ptr():
            mine.copy_(sums)

    def _sum(self, group: Collectives, values: Tensor) -> Tensor:
        """Leave the sum of all ranks in this rank's slice of `values`, and return that."""
        scratch = self._lane.buffer("scratch", group.scratch_numel(len(values)), values.dtype)
        mine, *terms = group.reduce_scatter(values, scratch).wait()
        for term in terms:
            mine.add_(term)
        return mine

    def _sum_quantized(
        self, group: Collectives, values: Tensor, feedback: Feedback | None
    ) -> Tensor:
        """Likewise. Each term is rounded once, whereas a ring would round at every rank."""
        nbytes, own = GRADIENTS.nbytes(len(values)), group.own_span(len(values))
        sent, received = self._lane.buffer("packets", 2 * nbytes, torch.uint8).chunk(2)
        others = [
            (slice(start, stop), slice(GRADIENTS.nbytes(start), GRADIENTS.nbytes(stop)))
            for start, stop in ((0, own.start), (own.stop, len(values)))
        ]
        for span, in_packets in others:
            self._encode(values[span], sent[in_packets], feedback and feedback.of(span))
        group.all_to_all(received, sent).wait()
        for span, in_packets in others:
            GRADIENTS.decode(received[in_packets], values[span])
        total = self._lane.buffer("scratch", own.stop - own.start, values.dtype)
        return values[own].copy_(torch.sum(values.view(group.size, -1), 0, out=total))

    def _encode(self, values: Tensor, packet: Tensor, feedback: Feedback | None) -> None:
        if feedback is None:
            GRADIENTS.encode(values, packet)
            return
        errors, beta, loss_scale = feedback
        wanted = self._lane.buffer("scratch", len(values), torch.float32)
        GRADIENTS.encode(wanted.copy_(errors).mul_(loss_scale).add_(values), packet)
        GRADIENTS.decode(packet, values)
        lost = wanted.sub_(values).nan_to_num_(0, 0, 0)  # an overflow must not outlive its step
        errors.copy_(lost.mul_((1 - beta) / loss_scale).add_(errors, alpha=beta))

    def _flat(self, name: str, tensor: Tensor) -> Tensor:
        if not tensor.is_contiguous():
            flat = self._lane.buffer(name, tensor.numel(), tensor.dtype)
            tensor = flat.view(tensor.shape).copy_(tensor)
        return tensor.view(-1)

    def _own_slice(self, full: Tensor) -> Tensor:
        return self._within.own_slice(self._across.group.own_slice(full))

    def _own_place(self, staged: Tensor) -> Tensor:
        return self._across.group.own_slice(self._within.own_slice(staged))
