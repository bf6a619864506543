"""Collectives on flat buffers, behind one interface.

With N ranks, a full buffer is N equal slices, and rank r owns slice r:

    all-gather        rank 0  [a . .]      [a b c]      every rank sends its slice to all
                      rank 1  [. b .]  ->  [a b c]
                      rank 2  [. . c]      [a b c]

    reduce-scatter    rank 0  [a b c]      [a+d+g . .]  every rank sends each slice to its owner
                      rank 1  [d e f]  ->  [. b+e+h .]
                      rank 2  [g h i]      [. . c+f+i]

    all-to-all        rank 0  [a b c]      [a d g]      the same, with no sum, into another buffer
                      rank 1  [d e f]  ->  [b e h]
                      rank 2  [g h i]      [c f i]

Every call returns at once. The caller keeps its buffers untouched until it has waited. On a GPU,
the call and the wait are those of Note [Fork and join], and neither holds up the host.
"""

import time
import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from zeroimpl.device.device import Device
from zeroimpl.device.host import Host
from zeroimpl.device.memory import with_own_storage
from zeroimpl.distributed.communicators import (
    BOTH,
    Communicator,
    Role,
    backend_all_reduce,
    communicator_for,
)
from zeroimpl.distributed.control_group import ControlGroup
from zeroimpl.torch_private import backend_all_gather, backend_reduce_scatter

_LETTING_GO = 1.0
"""The most seconds to wait for gloo to drop its tensors. A profiler may keep them for good."""

Sizes = Sequence[int] | None
"""The elements for each rank. None is equal slices."""


class Transfer:
    """A collective in flight."""

    def __init__(
        self, waits: Sequence[Callable[[], object]] = (), terms: Sequence[Tensor] = ()
    ) -> None:
        self._waits, self._terms = waits, terms

    def wait(self) -> Sequence[Tensor]:
        """Finish. A reduction returns the terms whose sum is this rank's result.

        After an interrupt, the next call starts over. So each of the waits must bear repeating.
        """
        for wait in self._waits:
            wait()
        terms, self._waits, self._terms = self._terms, (), ()
        return terms


class Collectives:
    """A group of one rank. Subclasses add peers."""

    rank = 0
    size = 1

    def __init__(self, device: Device) -> None:
        self._device = device

    def own_span(self, numel: int) -> slice:
        length = numel // self.size
        return slice(self.rank * length, (self.rank + 1) * length)

    def own_slice(self, full: Tensor) -> Tensor:
        return full[self.own_span(full.numel())]

    def scratch_numel(self, numel: int) -> int:
        """Say how much scratch `reduce_scatter` needs for a buffer of `numel` elements."""
        return 0

    def all_gather(self, full: Tensor) -> Transfer:
        """Fill the other ranks' slices of `full`. Waiting joins the current stream too."""
        return Transfer([partial(self._device.join, self._device.mark())])

    def in_a_ring(self) -> "Collectives":
        """Return collectives whose slices cross between two nodes once."""
        return self

    def reduce_scatter(self, full: Tensor, scratch: Tensor | None) -> Transfer:
        return Transfer(terms=[full])

    def all_reduce(self, full: Tensor) -> Transfer:
        return Transfer(terms=[full])

    def broadcast(self, full: Tensor, source: int) -> Transfer:
        return Transfer()

    def all_to_all(
        self, incoming: Tensor, outgoing: Tensor, sizes_in: Sizes = None, sizes_out: Sizes = None
    ) -> Transfer:
        incoming.copy_(outgoing)
        return Transfer()

    def _sizes(self, flat: Tensor, sizes: Sizes) -> list[int]:
        return [len(flat) // self.size] * self.size if sizes is None else list(sizes)


class StockCollectives(Collectives):
    """The back end's own collectives. With one of the `roles`, one communicator runs them all."""

    def __init__(self, control: ControlGroup, device: Device, roles: Sequence[Role] = BOTH) -> None:
        super().__init__(device)
        self._control, self.rank, self.size = control, control.rank, control.size
        self._gathers = communicator_for(control, device, roles[0])
        self._reductions = communicator_for(control, device, roles[-1])
        self._in_place = self._gathers.backend_name in ("gloo", "nccl")
        """Others need not allow a result to overlap its source, and MPI forbids it."""

    def all_gather(self, full: Tensor) -> Transfer:
        mine = self.own_slice(full)
        if not self._in_place:
            mine = mine.new_empty(len(mine)).copy_(mine)
        return self._run(self._gathers, backend_all_gather, _bytes(full), _bytes(mine))

    def reduce_scatter(self, full: Tensor, scratch: Tensor | None) -> Transfer:
        mine, terms = self.own_slice(full), self._summable(full)
        total = mine if self._in_place else terms.new_empty(len(mine))
        transfer = self._run(self._reductions, backend_reduce_scatter, _real(total), _real(terms))
        return _leaving_in(mine, total, transfer)

    def all_reduce(self, full: Tensor) -> Transfer:
        total = self._summable(full)
        transfer = self._run(self._reductions, backend_all_reduce, _real(total))
        return _leaving_in(full, total, transfer)

    def broadcast(self, full: Tensor, source: int) -> Transfer:
        options = dist.BroadcastOptions()
        options.rootRank = source

        def start(backend: Any, tensor: Tensor) -> Any:
            return backend.broadcast([tensor], options)

        return self._run(self._gathers, start, _bytes(full))

    def all_to_all(
        self, incoming: Tensor, outgoing: Tensor, sizes_in: Sizes = None, sizes_out: Sizes = None
    ) -> Transfer:
        pairs = (incoming, sizes_in), (outgoing, sizes_out)
        nbytes = [[n * flat.itemsize for n in self._sizes(flat, sizes)] for flat, sizes in pairs]

        def start(backend: Any, *tensors: Tensor) -> Any:
            return backend.alltoall_base(*tensors, *nbytes, dist.AllToAllOptions())

        return self._run(self._reductions, start, _bytes(incoming), _bytes(outgoing))

    def _summable(self, full: Tensor) -> Tensor:
        """Most builds of MPI cannot add 16-bit floats."""
        widen = self._reductions.backend_name == "mpi" and full.itemsize == 2
        return full.float() if widen else full

    def _run(
        self, communicator: Communicator, start: Callable[..., Any], *tensors: Tensor
    ) -> Transfer:
        control = self._control
        if communicator.has_stream:
            work = control.launch(communicator.launch, start, *tensors)
            return Transfer([partial(control.launch, communicator.join, work, tensors)])
        start = partial(start, communicator.backend)
        if communicator.backend_name != "mpi":
            return Transfer([_HostWork(control, start, tensors).wait])
        # See Note [MPI]. The first tensor takes the result.
        if self._device.is_host:
            _HostWork(control, start, tensors).wait()
            return Transfer()
        host = Host(self._device, pinned=False)
        on_host = [host.empty(len(t) or 1, t.dtype)[: len(t)].copy_(t) for t in tensors]
        self._device.synchronize(self._device.mark())
        control.wait(control.start(start, *on_host))
        tensors[0].copy_(on_host[0])
        return Transfer([partial(self._device.join, self._device.mark())])


def _leaving_in(result: Tensor, total: Tensor, transfer: Transfer) -> Transfer:
    """Finish a reduction into `total`, which may be a temporary, with the sum in `result`."""
    copy = [] if total is result else [partial(result.copy_, total)]
    return Transfer([transfer.wait, *copy], [result])


class _HostWork:
    """A collective that a thread of the back end runs, and that the host waits for.

    gloo's thread reports it as done before it lets go of the tensors. Meanwhile they would pass for
    a user's views of the buffer, which keep a unit gathered. So gloo gets the memory as storages of
    its own, and `wait` sees them die. It is not enough that their last user has gone, since its
    thread may yet need the GIL to free them.
    """

    def __init__(
        self, control: ControlGroup, start: Callable[..., Any], tensors: Sequence[Tensor]
    ) -> None:
        lent = [with_own_storage(tensor) for tensor in tensors]
        self._storages = [weakref.ref(tensor.untyped_storage()) for tensor in lent]
        self._control, self._works = control, [control.start(start, *lent)]

    def wait(self) -> None:
        if self._works:
            self._control.wait(self._works[0])
            self._works.clear()
        deadline = time.monotonic() + _LETTING_GO
        while any(s() is not None for s in self._storages) and time.monotonic() < deadline:
            time.sleep(0)


class DirectCollectives(StockCollectives):
    """Sends and receives straight into place, for CPU ranks.

    gloo's own all-gather goes through a temporary, and its reduce-scatter all-reduces a copy of
    the whole buffer. Messages between two ranks arrive in order, so one tag serves for all.
    """

    def __init__(self, control: ControlGroup, device: Device) -> None:
        self._gloo = control.data
        super().__init__(control, device)

    def scratch_numel(self, numel: int) -> int:
        return numel - numel // self.size

    def in_a_ring(self) -> Collectives:
        return StockCollectives(self._control, self._device)

    def all_gather(self, full: Tensor) -> Transfer:
        slices, peers = full.chunk(self.size), self._control.peers
        mine = [slices[self.rank]] * len(peers)
        return Transfer(self._swap_slices(mine, [slices[peer] for peer in peers]))

    def reduce_scatter(self, full: Tensor, scratch: Tensor | None) -> Transfer:
        assert scratch is not None
        slices, peers = full.chunk(self.size), self._control.peers
        received = scratch.chunk(len(peers))
        waits = self._swap_slices([slices[peer] for peer in peers], received)
        return Transfer(waits, [slices[self.rank], *received])

    def all_to_all(
        self, incoming: Tensor, outgoing: Tensor, sizes_in: Sizes = None, sizes_out: Sizes = None
    ) -> Transfer:
        received = incoming.split(self._sizes(incoming, sizes_in))
        sent, peers = outgoing.split(self._sizes(outgoing, sizes_out)), self._control.peers
        received[self.rank].copy_(sent[self.rank])
        return Transfer(self._swap([sent[p] for p in peers], [received[p] for p in peers]))

    def _swap_slices(
        self, outgoing: Sequence[Tensor], incoming: Sequence[Tensor]
    ) -> list[Callable[[], object]]:
        """All are of one size, which all ranks know."""
        return self._swap(outgoing, incoming)

    def _swap(
        self, outgoing: Sequence[Tensor], incoming: Sequence[Tensor]
    ) -> list[Callable[[], object]]:
        control = self._control
        return [
            partial(self._wait_once, control.start(operation, [tensor], peer, 0))
            for operation, tensors in ((self._gloo.recv, incoming), (self._gloo.send, outgoing))
            for peer, tensor in zip(control.peers, tensors, strict=True)
            if tensor.numel()
        ]

    def _wait_once(self, work: dist.Work) -> None:
        """A second wait for a message would be one for the next."""
        if self._control.failure is not None or not work.is_completed():
            self._control.wait(work)


class FakeCollectives(Collectives):
    """For torch's fake process group. Nothing travels, and all ranks seem to hold the same."""

    def __init__(self, rank: int, size: int, device: Device) -> None:
        super().__init__(device)
        self.rank, self.size = rank, size

    def all_gather(self, full: Tensor) -> Transfer:
        rows = full.view(self.size, -1)
        rows[: self.rank] = rows[self.rank]
        rows[self.rank + 1 :] = rows[self.rank]
        return super().all_gather(full)

    def reduce_scatter(self, full: Tensor, scratch: Tensor | None) -> Transfer:
        return Transfer(terms=[self.own_slice(full)])

    def all_to_all(
        self, incoming: Tensor, outgoing: Tensor, sizes_in: Sizes = None, sizes_out: Sizes = None
    ) -> Transfer:
        incoming.zero_()
        return Transfer()


def _bytes(flat: Tensor) -> Tensor:
    """Back ends know few dtypes, and moving data needs none."""
    return flat.view(torch.uint8) if flat.numel() else flat.new_empty(0, dtype=torch.uint8)


def _real(flat: Tensor) -> Tensor:
    return torch.view_as_real(flat).view(-1) if flat.is_complex() else flat
