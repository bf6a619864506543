"""Collectives on flat buffers, behind one interface.

With N ranks, a full buffer is N equal slices, and rank r owns slice r:

    all-gather        rank 0  [a . .]      [a b c]      every rank sends its slice to all
                      rank 1  [. b .]  ->  [a b c]
                      rank 2  [. . c]      [a b c]

    reduce-scatter    rank 0  [a b c]      [a+d+g . .]  every rank sends each slice to its owner
                      rank 1  [d e f]  ->  [. b+e+h .]
                      rank 2  [g h i]      [. . c+f+i]

Every call returns at once. The caller keeps its buffers untouched until it has waited.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from zeroimpl.comm.link import Link
from zeroimpl.device.device import Device
from zeroimpl.torch_private import gloo_reduce_scatter


class Transfer:
    """A collective in flight."""

    def __init__(
        self,
        link: Link | None = None,
        works: Sequence[dist.Work] = (),
        terms: Sequence[Tensor] = (),
        on_host: bool = True,
    ) -> None:
        self._link, self._works, self._terms, self._on_host = link, works, terms, on_host

    def wait(self) -> Sequence[Tensor]:
        """Finish. A reduction returns the terms whose sum is this rank's result."""
        works, terms, self._works, self._terms = self._works, self._terms, (), ()
        for work in works:
            assert self._link is not None
            self._link.wait(work, self._on_host)
        return terms


class Collectives:
    """A group of one rank. Subclasses add peers."""

    rank = 0
    size = 1

    def own_span(self, numel: int) -> slice:
        length = numel // self.size
        return slice(self.rank * length, (self.rank + 1) * length)

    def own_slice(self, full: Tensor) -> Tensor:
        return full[self.own_span(full.numel())]

    def scratch_numel(self, numel: int) -> int:
        """Say how much scratch `reduce_scatter` needs for a buffer of `numel` elements."""
        return 0

    def all_gather(self, full: Tensor) -> Transfer:
        """Fill the other ranks' slices of `full`."""
        return Transfer()

    def reduce_scatter(self, full: Tensor, scratch: Tensor | None) -> Transfer:
        return Transfer(terms=[full])

    def all_reduce(self, full: Tensor) -> Transfer:
        return Transfer(terms=[full])

    def broadcast(self, full: Tensor, source: int) -> Transfer:
        return Transfer()


class StockCollectives(Collectives):
    """The back end's own collectives. NCCL runs them in place, on a stream of its own."""

    def __init__(self, link: Link) -> None:
        self._link, self.rank, self.size = link, link.rank, link.size

    def all_gather(self, full: Tensor) -> Transfer:
        gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
        return self._run(gather, _bytes(full), _bytes(self.own_slice(full)))

    def reduce_scatter(self, full: Tensor, scratch: Tensor | None) -> Transfer:
        link, mine = self._link, self.own_slice(full)
        if full.is_cpu:  # gloo's ignores the timeout of `wait`, and obeys that of its connections
            work = link.launch(gloo_reduce_scatter, link.data, _real(mine), _real(full))
            return Transfer(link, [work], [mine])
        reduce = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor
        return self._run(reduce, _real(mine), _real(full), terms=[mine])

    def all_reduce(self, full: Tensor) -> Transfer:
        return self._run(dist.all_reduce, _real(full), terms=[full])

    def broadcast(self, full: Tensor, source: int) -> Transfer:
        return self._run(dist.broadcast, _bytes(full), self._link.global_ranks[source])

    def _run(self, collective: Any, *args: Any, terms: Sequence[Tensor] = ()) -> Transfer:
        work = self._link.launch(collective, *args, group=self._link.group, async_op=True)
        return Transfer(self._link, [work], terms, on_host=args[0].is_cpu)


class DirectCollectives(Collectives):
    """Sends and receives straight into place, for CPU ranks.

    gloo's own all-gather goes through a temporary, and its reduce-scatter all-reduces a copy of
    the whole buffer. Messages between two ranks arrive in order, so one tag serves for all.
    """

    def __init__(self, link: Link) -> None:
        self._link, self.rank, self.size = link, link.rank, link.size
        self._peers = link.peers

    def scratch_numel(self, numel: int) -> int:
        return numel - numel // self.size

    def all_gather(self, full: Tensor) -> Transfer:
        slices, peers = full.chunk(self.size), self._peers
        works = self._swap([slices[self.rank]] * len(peers), [slices[peer] for peer in peers])
        return Transfer(self._link, works)

    def reduce_scatter(self, full: Tensor, scratch: Tensor | None) -> Transfer:
        assert scratch is not None
        slices, received = full.chunk(self.size), scratch.chunk(len(self._peers))
        works = self._swap([slices[peer] for peer in self._peers], received)
        return Transfer(self._link, works, [slices[self.rank], *received])

    def all_reduce(self, full: Tensor) -> Transfer:
        link = self._link
        return Transfer(link, [link.launch(link.data.allreduce, [_real(full)])], [full])

    def broadcast(self, full: Tensor, source: int) -> Transfer:
        link = self._link
        return Transfer(link, [link.launch(link.data.broadcast, _bytes(full), source)])

    def _swap(self, outgoing: Sequence[Tensor], incoming: Sequence[Tensor]) -> list[dist.Work]:
        link = self._link
        return [
            link.launch(operation, [tensor], peer, 0)
            for operation, tensors in ((link.data.recv, incoming), (link.data.send, outgoing))
            for peer, tensor in zip(self._peers, tensors, strict=True)
        ]


def _bytes(flat: Tensor) -> Tensor:
    """Back ends know few dtypes, and moving data needs none."""
    return flat.view(torch.uint8)


def _real(flat: Tensor) -> Tensor:
    return torch.view_as_real(flat).view(-1) if flat.is_complex() else flat


class Mesh:
    """The ranks as a (replicate, shard) pair of groups. Stage 0 is a shard group of one rank."""

    def __init__(self, link: Link, device: Device, *, sharded: bool, stock: bool) -> None:
        alone = Collectives()
        if link.size == 1:
            self.everyone = alone
        elif stock or not device.is_cpu:
            self.everyone = StockCollectives(link)
        else:
            self.everyone = DirectCollectives(link)
        self.replicate, self.shard = (alone, self.everyone) if sharded else (self.everyone, alone)

    def reduce(self, full: Tensor, scratch: Tensor | None) -> Transfer:
        """Sum a buffer over all ranks, for the slice that this rank owns."""
        if self.replicate.size > 1:
            return self.replicate.all_reduce(full)
        return self.shard.reduce_scatter(full, scratch)

    def gather_bytes(self, full: Tensor) -> int:
        return full.nbytes - full.nbytes // self.shard.size

    def reduce_bytes(self, full: Tensor) -> int:
        shard = full.nbytes // self.shard.size
        return self.gather_bytes(full) + 2 * (shard - shard // self.replicate.size)
