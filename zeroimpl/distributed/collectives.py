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

Every collective is asynchronous and returns a `Transfer`. The caller must keep the buffers alive,
and leave them alone, until it has waited for that. On a GPU neither the launch nor the wait blocks
the host: see Note [Fork and join] in `device/device.py`.

`Collectives` is the interface, and `StockCollectives` implements it with NCCL or another back end.
CPU ranks use the subclasses in `cpu/`.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from zeroimpl.device.device import Device
from zeroimpl.device.host import Host
from zeroimpl.distributed.communicators import Communicator, Role, communicator_for
from zeroimpl.distributed.control_group import ControlGroup
from zeroimpl.distributed.cpu.gloo import HostWork
from zeroimpl.torch_private import backend_all_gather, backend_all_reduce, backend_reduce_scatter

Wait = Callable[[], object]
BOTH = (Role.GATHERS, Role.REDUCTIONS)
Sizes = Sequence[int] | None
"""The number of elements for each rank in an all-to-all. None means equal slices."""


class Transfer:
    """A collective that has been launched, like torch's `Work`. `Transfer()` is already complete.

    `waits` are the functions that complete it. `terms` are the tensors that a reduction leaves.
    """

    def __init__(self, waits: Sequence[Wait] = (), terms: Sequence[Tensor] = ()) -> None:
        self._waits, self._terms = waits, terms

    def wait(self) -> Sequence[Tensor]:
        """Complete the collective. A reduction returns the tensors whose sum is this rank's result.

        With NCCL that is a single tensor. If a signal interrupts the wait, the next call starts
        again from the first of the `waits`, so each of them must be safe to repeat.
        """
        for wait in self._waits:
            wait()
        terms, self._waits, self._terms = self._terms, (), ()
        return terms


class Collectives:
    """The interface for one group of ranks, and its implementation for a group of one rank."""

    rank = 0
    size = 1

    def __init__(self, device: Device) -> None:
        self._device = device

    def own_span(self, numel: int) -> slice:
        """Return the indices of this rank's slice in a full buffer of `numel` elements."""
        length = numel // self.size
        return slice(self.rank * length, (self.rank + 1) * length)

    def own_slice(self, full: Tensor) -> Tensor:
        return full[self.own_span(full.numel())]

    def scratch_numel(self, numel: int) -> int:
        """Return how many elements of scratch `reduce_scatter` needs for a buffer of `numel`."""
        return 0

    def all_gather(self, full: Tensor) -> Transfer:
        """Fill the other ranks' slices of `full`, in place.

        Waiting for it also waits for the work that was queued on the stream that launched it, such
        as the copy of this rank's shard into `full`.
        """
        return Transfer([partial(self._device.join, self._device.mark())])

    def as_ring(self) -> "Collectives":
        """Return collectives for the same ranks that use a ring, so a slice enters a node once."""
        return self

    def reduce_scatter(self, full: Tensor, scratch: Tensor | None) -> Transfer:
        """Sum this rank's slice of `full` over all ranks. It may overwrite `full`."""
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
    """Calls the back end's own collectives, on communicators that belong to zeroimpl.

    Gathers and reductions have a communicator each. If `roles` names only one of the two, that
    communicator runs every collective, which saves the device memory of the other.
    """

    def __init__(self, control: ControlGroup, device: Device, roles: Sequence[Role] = BOTH) -> None:
        super().__init__(device)
        self._control, self.rank, self.size = control, control.rank, control.size
        self._gathers = communicator_for(control, device, roles[0])
        self._reductions = communicator_for(control, device, roles[-1])
        self._in_place = self._gathers.backend_name in ("gloo", "nccl")
        """Other back ends need not let a result overlap its source, and MPI forbids it."""

    def all_gather(self, full: Tensor) -> Transfer:
        mine = self.own_slice(full)
        if not self._in_place:
            mine = mine.new_empty(len(mine)).copy_(mine)
        return self._run(self._gathers, backend_all_gather, _as_bytes(full), _as_bytes(mine))

    def reduce_scatter(self, full: Tensor, scratch: Tensor | None) -> Transfer:
        mine, terms = self.own_slice(full), self._summable(full)
        total = mine if self._in_place else terms.new_empty(len(mine))
        tensors = _as_real(total), _as_real(terms)
        transfer = self._run(self._reductions, backend_reduce_scatter, *tensors)
        return _with_result_in(mine, total, transfer)

    def all_reduce(self, full: Tensor) -> Transfer:
        total = self._summable(full)
        transfer = self._run(self._reductions, backend_all_reduce, _as_real(total))
        return _with_result_in(full, total, transfer)

    def broadcast(self, full: Tensor, source: int) -> Transfer:
        options = dist.BroadcastOptions()
        options.rootRank = source
        data = _as_bytes(full)
        return self._run(self._gathers, lambda backend, t: backend.broadcast([t], options), data)

    def all_to_all(
        self, incoming: Tensor, outgoing: Tensor, sizes_in: Sizes = None, sizes_out: Sizes = None
    ) -> Transfer:
        pairs = (incoming, sizes_in), (outgoing, sizes_out)
        nbytes = [[n * flat.itemsize for n in self._sizes(flat, sizes)] for flat, sizes in pairs]

        def start(backend: Any, *tensors: Tensor) -> Any:
            return backend.alltoall_base(*tensors, *nbytes, dist.AllToAllOptions())

        return self._run(self._reductions, start, _as_bytes(incoming), _as_bytes(outgoing))

    def _summable(self, full: Tensor) -> Tensor:
        """Return `full`, or an fp32 copy for MPI, most builds of which cannot add 16-bit floats."""
        widen = self._reductions.backend_name == "mpi" and full.itemsize == 2
        return full.float() if widen else full

    def _run(self, communicator: Communicator, start: Callable, *tensors: Tensor) -> Transfer:
        """Launch `start(backend, *tensors)`, which leaves its result in the first tensor."""
        control = self._control
        if communicator.has_stream:
            work = control.launch(communicator.launch, start, *tensors)
            return Transfer([partial(control.launch, communicator.join, work, tensors)])
        start = partial(start, communicator.backend)
        if communicator.backend_name != "mpi":
            return Transfer([HostWork(control, start, tensors).wait])
        # MPI collectives block, and use host memory only: see Note [MPI].
        if self._device.is_host:
            HostWork(control, start, tensors).wait()
            return Transfer()
        host = Host(self._device, pinned=False)
        on_host = [host.empty(len(t) or 1, t.dtype)[: len(t)].copy_(t) for t in tensors]
        self._device.synchronize(self._device.mark())
        control.wait(control.start(start, *on_host))
        tensors[0].copy_(on_host[0])
        return Transfer([partial(self._device.join, self._device.mark())])


def _with_result_in(result: Tensor, total: Tensor, transfer: Transfer) -> Transfer:
    """Extend a reduction into `total`, which may be a temporary, to put its sum in `result`."""
    copy = [] if total is result else [partial(result.copy_, total)]
    return Transfer([transfer.wait, *copy], [result])


class FakeCollectives(Collectives):
    """For torch's fake process group. It sends nothing, as if all ranks held the same data."""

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


def _as_bytes(flat: Tensor) -> Tensor:
    """View a tensor as bytes, so that a back end can move dtypes that it does not support."""
    return flat.view(torch.uint8) if flat.numel() else flat.new_empty(0, dtype=torch.uint8)


def _as_real(flat: Tensor) -> Tensor:
    """View complex numbers as pairs of real ones, which every back end can add."""
    return torch.view_as_real(flat).view(-1) if flat.is_complex() else flat
