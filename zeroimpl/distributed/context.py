"""The mesh: a topology's groups, connected, and the way that each gather and reduction takes.

The collectives that an optimizer has of its own.
"""

from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import replace
from functools import cache, partial
from typing import Any

from torch import Tensor

from zeroimpl.config import Config
from zeroimpl.device.device import Device
from zeroimpl.distributed.codecs import BUILT_IN, Codecs, is_quantizable
from zeroimpl.distributed.collectives import (
    Collectives,
    DirectCollectives,
    FakeCollectives,
    StockCollectives,
    Transfer,
)
from zeroimpl.distributed.comm_stream import CommStream, comm_stream_for
from zeroimpl.distributed.communicators import BOTH, Role, backend_name
from zeroimpl.distributed.control_group import ControlGroup
from zeroimpl.distributed.courier import NearCollectives, courier_for
from zeroimpl.distributed.hierarchical import Feedback, HierarchicalCollectives, Split
from zeroimpl.distributed.topology import Grid, RankGroup, Route, Sent, Topology
from zeroimpl.metrics.counters import Stats
from zeroimpl.metrics.timeline import Flight, Flights

Launcher = Callable[..., Transfer]


class OptimizerCollectives:
    """A group's collectives for an optimizer. They wait for their result, and count their bytes."""

    def __init__(
        self, collectives: Collectives, group: RankGroup, counted: Callable[..., Any], stats: Stats
    ) -> None:
        self._collectives, self._group, self._counted = collectives, group, counted
        self.rank, self.size, self._stats = group.rank, group.size, stats

    def all_reduce(self, full: Tensor) -> None:
        self._run(self._group.all_reduce(full.nbytes), self._collectives.all_reduce, full)

    def all_gather(self, full: Tensor) -> None:
        group, collectives = self._group, self._collectives
        if group.remote_count:
            group, collectives = replace(group, ring=True), collectives.in_a_ring()
        self._run(group.spread(full.nbytes), collectives.all_gather, full)

    def all_to_all(
        self,
        incoming: Tensor,
        outgoing: Tensor,
        incoming_sizes: Sequence[int] | None = None,
        outgoing_sizes: Sequence[int] | None = None,
    ) -> None:
        sent = self._group.all_to_all(outgoing.nbytes)
        if outgoing_sizes is not None:
            sent = self._group.uneven([size * outgoing.itemsize for size in outgoing_sizes])
        collective = self._collectives.all_to_all
        self._run(sent, collective, incoming, outgoing, incoming_sizes, outgoing_sizes)

    def _run(self, sent: Sent, collective: Launcher, *args: Any) -> None:
        self._stats.optimizer_bytes += sent.total
        collective, flight = self._counted("optimizer", collective.__name__, sent, collective)
        flight.wait(collective(*args).wait)


def topology_of(
    control: ControlGroup,
    device: Device,
    config: Config,
    grid: Grid | None = None,
    codecs: Codecs = BUILT_IN,
) -> Topology:
    wanted = config.zeroimpl.collectives
    direct = wanted == "sockets" or (wanted == "auto" and backend_name(control, device) == "gloo")
    ring = not direct or not device.is_host or control.is_fake
    return Topology(config, control.rank, control.nodes, ring, grid, codecs.packings())


class CommContext:
    def __init__(
        self,
        control: ControlGroup,
        device: Device,
        topology: Topology,
        stats: Stats,
        collectives: str = "auto",
        codecs: Codecs = BUILT_IN,
    ) -> None:
        """Connect, with all ranks. `collectives` is the config's key."""
        self.topology, self._control, self._device, self._stats = topology, control, device, stats
        self._streams: set[CommStream] = set()
        self.timer: Launcher | None = None
        """While `wall_clock_breakdown` or `comms_logger` is on, it makes each collective's call."""
        self.flights: Flights = partial(Flight, control.timeline, stats.wait_seconds)
        self._stock = collectives == "stock"
        self.codecs = Codecs(*map(copy, codecs))  # each keeps the error of this mesh alone
        self._gather_price, self._reduce_price = cache(topology.gather), cache(topology.reduce)
        near = collectives == "auto" and control.size > 1 and not topology.shard.ring
        self._courier = courier_for(control) if near else None
        # A communicator takes device memory, so a group gets only those that it will use.
        in_hops = [Role.REDUCTIONS]  # what is left for it is an optimizer's own collectives
        self.shard = self._connect(topology.shard, in_hops if topology.two_hops else BOTH)
        self.replicate = self._connect(topology.replicate, [Role.REDUCTIONS])
        self.everyone = self._connect(topology.everyone, [Role.REDUCTIONS])

        self._gathers: dict[Route, Collectives | HierarchicalCollectives] = {
            Route.EXACT: self.shard
        }
        if topology.two_hops:
            self._gathers[Route.EXACT] = self._gather_in_hops(quantized=False)
        if topology.quantizes_weights:
            self._gathers[Route.QUANTIZED] = self._gather_in_hops(quantized=True)
        self.secondary: Collectives | None = None
        if topology.secondary is not None:
            self.secondary = self._connect(topology.secondary, [Role.GATHERS])
            self._gathers[Route.SECONDARY] = self.secondary
        self._reductions = {
            (quantizable, replicas): self._reduction(quantizable, replicas)
            for quantizable in (False, True)
            for replicas in (False, True)
        }

    def all_gather(self, full: Tensor, route: Route, name: str) -> Transfer:
        """Fill the other ranks' slices of a unit's buffer. `name` is the unit's, for traces."""
        sent = self._gather_price(full.numel(), full.itemsize, route)
        self._stats.gather_bytes += sent.total
        all_gather, flight = self._counted("gather", name, sent, self._gathers[route].all_gather)
        return _InFlight(flight, all_gather(full))

    def reduce_scatter(
        self,
        full: Tensor,
        replicas: bool,
        name: str,
        borrow: Callable[[int], Tensor],
        feedback: Feedback | None = None,
    ) -> Transfer:
        """Sum this rank's slice over the shard group and, with `replicas`, over all ranks.

        `borrow` gives a buffer of so many elements that lasts until the result has been used.
        """
        quantizable = is_quantizable(full.dtype)
        sent = self._reduce_price(full.numel(), full.itemsize, quantizable, replicas)
        self._stats.reduce_bytes += sent.total
        collective: Launcher
        rest: list[Any]
        if hierarchical := self._reductions[quantizable, replicas]:
            collective, rest = hierarchical.reduce_scatter, [feedback]
        elif replicas and self.replicate.size > 1:
            collective, rest = self.replicate.all_reduce, []
        else:
            numel = self.shard.scratch_numel(full.numel())
            collective, rest = self.shard.reduce_scatter, [borrow(numel) if numel else None]
        collective, flight = self._counted("reduce", name, sent, collective)
        return _InFlight(flight, collective(full, *rest))

    def broadcast(self, full: Tensor, source: int) -> None:
        self.timed(self.everyone.broadcast)(full, source).wait()

    def timed(self, collective: Launcher) -> Launcher:
        return collective if self.timer is None else partial(self.timer, collective)

    def _counted(
        self, kind: str, name: str, sent: Sent, collective: Launcher
    ) -> tuple[Launcher, Flight]:
        """Count a collective's bytes, and wrap it for any trace or timer that is running."""
        self._stats.internode_bytes += sent.internode
        flight = self.flights(kind, name, sent.total)
        return flight.recorded(self.timed(collective)), flight

    def take_codec_error(self) -> Exception | None:
        """Return what a codec has raised in the collectives launched so far, and forget it."""
        if not self._streams:
            return None
        for stream in self._streams:
            stream.finish()
        errors = [codec.error for codec in self.codecs]
        for codec in self.codecs:
            codec.error = None
        return next(filter(None, errors), None)

    @property
    def buffer_bytes(self) -> int:
        return sum(stream.nbytes for stream in self._streams)

    def free_buffers(self) -> None:
        for stream in self._streams:
            stream.clear()

    def for_optimizer(self, collectives: Collectives) -> OptimizerCollectives:
        """`collectives` is `shard`, `replicate` or `everyone`."""
        names = (name for name in ("shard", "replicate") if getattr(self, name) is collectives)
        group = getattr(self.topology, next(names, "everyone"))
        return OptimizerCollectives(collectives, group, self._counted, self._stats)

    def _reduction(self, quantizable: bool, replicas: bool) -> HierarchicalCollectives | None:
        """Return None where one exact collective does it."""
        topology = self.topology
        quantized = quantizable and topology.quantizes_across
        split, replicas = quantized or topology.two_hops, replicas and self.replicate.size > 1
        last_quantized = replicas and quantizable and topology.quantizes_replicas
        if not (split or last_quantized or (replicas and self.shard.size > 1)):
            return None
        stream, alone = self._stream(Role.REDUCTIONS), Collectives(self._device)
        if split:
            shard = self._split(stream, topology.within, topology.across, quantized)
        else:
            shard = Split(alone, self._on_stream(topology.shard, stream))
        if last_quantized:
            last = self._split(stream, topology.replicas_within, topology.replicas_across, True)
        else:
            last = Split(alone, self._on_stream(topology.replicate, stream) if replicas else alone)
        return HierarchicalCollectives(stream, shard, last, self.codecs)

    def _gather_in_hops(self, quantized: bool) -> HierarchicalCollectives:
        stream, alone = self._stream(Role.GATHERS), Collectives(self._device)
        shard = self._split(stream, self.topology.within, self.topology.across, quantized)
        return HierarchicalCollectives(stream, shard, Split(alone, alone), self.codecs)

    def _stream(self, role: Role) -> CommStream:
        self._streams.add(stream := comm_stream_for(self._control, self._device, role))
        return stream

    def _split(
        self, stream: CommStream, within: RankGroup, across: RankGroup, quantized: bool
    ) -> Split:
        return Split(self._on_stream(within, stream), self._on_stream(across, stream), quantized)

    def _on_stream(self, group: RankGroup, stream: CommStream) -> Collectives:
        return self._connect(group, [stream.role], stream.thread)

    def _connect(self, group: RankGroup, roles: Sequence[Role], thread: str = "") -> Collectives:
        if group.size == 1 and not (self._stock and self._control.size == 1):
            return Collectives(self._device)
        if self._control.is_fake:
            return FakeCollectives(group.rank, group.size, self._device)
        control = self._control.among(group.ranks, thread)
        if group.ring:
            return StockCollectives(control, self._device, roles)
        courier = None if thread or group.remote_count else self._courier
        if courier is not None and len(courier.peers.keys() & group.ranks) == group.size - 1:
            return NearCollectives(control, self._device, courier, group.ranks)
        return DirectCollectives(control, self._device)


class _InFlight(Transfer):
    def __init__(self, flight: Flight, transfer: Transfer) -> None:
        self._flight: Flight | None = flight
        self._transfer = transfer

    def wait(self) -> Sequence[Tensor]:
        terms = () if self._flight is None else self._flight.wait(self._transfer.wait)
        self._flight = None
        return terms
