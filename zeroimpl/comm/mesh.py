"""The mesh: a topology's groups, connected, and the way that each gather and reduction takes."""

from collections.abc import Sequence
from copy import copy
from functools import cache, partial
from typing import Any

from torch import Tensor

from zeroimpl.comm.backends import BOTH, Role, backend_name
from zeroimpl.comm.codecs import BUILT_IN, Codecs, is_quantizable
from zeroimpl.comm.collectives import (
    Collectives,
    DirectCollectives,
    FakeCollectives,
    StockCollectives,
    Transfer,
)
from zeroimpl.comm.courier import NearCollectives, courier_for
from zeroimpl.comm.hops import Feedback, Hops, Split
from zeroimpl.comm.lane import Lane, lane_for
from zeroimpl.comm.link import Link
from zeroimpl.comm.peers import Launcher, Peers
from zeroimpl.comm.topology import Grid, Group, Route, Sent, Topology
from zeroimpl.config import Config
from zeroimpl.device.device import Device
from zeroimpl.observe.counters import Stats
from zeroimpl.observe.timeline import Flight, Flights


def topology_of(
    link: Link, device: Device, config: Config, grid: Grid | None = None, codecs: Codecs = BUILT_IN
) -> Topology:
    wanted = config.zeroimpl.collectives
    direct = wanted == "sockets" or (wanted == "auto" and backend_name(link, device) == "gloo")
    ring = not direct or not device.is_host or link.is_fake
    return Topology(config, link.rank, link.nodes, ring, grid, codecs.packings())


class Mesh:
    def __init__(
        self,
        link: Link,
        device: Device,
        topology: Topology,
        stats: Stats,
        collectives: str = "auto",
        codecs: Codecs = BUILT_IN,
    ) -> None:
        """Connect, with all ranks. `collectives` is the config's key."""
        self.topology, self._link, self._device, self._stats = topology, link, device, stats
        self._lanes: set[Lane] = set()
        self.launcher: Launcher = lambda collective, *args: collective(*args)
        """Every gather and reduction is launched through this, where a meter can stand in."""
        self.flights: Flights = partial(Flight, link.timeline, stats.wait_seconds)
        self._stock = collectives == "stock"
        self.codecs = Codecs(*map(copy, codecs))  # each keeps the error of this mesh alone
        self._gather_price, self._reduce_price = cache(topology.gather), cache(topology.reduce)
        near = collectives == "auto" and link.size > 1 and not topology.shard.ring
        self._courier = courier_for(link) if near else None
        # A communicator takes device memory, so a group gets only those that it will use.
        in_hops = [Role.REDUCTIONS]  # what is left for it is an optimizer's own collectives
        self.shard = self._connect(topology.shard, in_hops if topology.two_hops else BOTH)
        self.replicate = self._connect(topology.replicate, [Role.REDUCTIONS])
        self.everyone = self._connect(topology.everyone, [Role.REDUCTIONS])

        self._gathers: dict[Route, Collectives | Hops] = {Route.EXACT: self.shard}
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

    def gather(self, full: Tensor, route: Route, name: str) -> Transfer:
        sent = self._gather_price(full.numel(), full.itemsize, route)
        self._stats.gather_bytes += sent.total
        return self.launch("gather", name, sent, self._gathers[route].all_gather, full)

    def scratch_numel(self, full: Tensor, replicas: bool) -> int:
        """Say how much scratch `reduce` needs. A lane has its own."""
        hops = self._reductions[is_quantizable(full.dtype), replicas]
        return 0 if hops else self.shard.scratch_numel(full.numel())

    def reduce(
        self,
        full: Tensor,
        scratch: Tensor | None,
        replicas: bool,
        feedback: Feedback | None,
        name: str,
    ) -> Transfer:
        """Sum this rank's slice over the shard group and, with `replicas`, over all ranks."""
        quantizable = is_quantizable(full.dtype)
        sent = self._reduce_price(full.numel(), full.itemsize, quantizable, replicas)
        self._stats.reduce_bytes += sent.total
        launch = partial(self.launch, "reduce", name, sent)
        if hops := self._reductions[quantizable, replicas]:
            return launch(hops.reduce_scatter, full, feedback)
        if replicas and self.replicate.size > 1:
            return launch(self.replicate.all_reduce, full)
        return launch(self.shard.reduce_scatter, full, scratch)

    def launch(
        self, kind: str, name: str, sent: Sent, collective: Launcher, *args: Any
    ) -> Transfer:
        self._stats.internode_bytes += sent.internode
        flight = self.flights(kind, name, sent.total)
        return _InFlight(flight, flight.launch(self.launcher, collective, *args))

    def broadcast(self, full: Tensor, source: int) -> None:
        self.launcher(self.everyone.broadcast, full, source).wait()

    def take_codec_error(self) -> Exception | None:
        """Return what a codec has raised in the collectives launched so far, and forget it."""
        if not self._lanes:
            return None
        for lane in self._lanes:
            lane.finish()
        errors = [codec.error for codec in self.codecs]
        for codec in self.codecs:
            codec.error = None
        return next(filter(None, errors), None)

    @property
    def buffer_bytes(self) -> int:
        return sum(lane.nbytes for lane in self._lanes)

    def free_buffers(self) -> None:
        for lane in self._lanes:
            lane.clear()

    def for_optimizer(self, collectives: Collectives) -> Peers:
        """`collectives` is `shard`, `replicate` or `everyone`."""
        names = (name for name in ("shard", "replicate") if getattr(self, name) is collectives)
        group = getattr(self.topology, next(names, "everyone"))
        return Peers(collectives, group, self.launch, self._stats)

    def _reduction(self, quantizable: bool, replicas: bool) -> Hops | None:
        """Return None where one exact collective does it."""
        topology = self.topology
        quantized = quantizable and topology.quantizes_across
        split, replicas = quantized or topology.two_hops, replicas and self.replicate.size > 1
        last_quantized = replicas and quantizable and topology.quantizes_replicas
        if not (split or last_quantized or (replicas and self.shard.size > 1)):
            return None
        lane, alone = self._lane(Role.REDUCTIONS), Collectives(self._device)
        if split:
            shard = self._split(lane, topology.within, topology.across, quantized)
        else:
            shard = Split(alone, self._on_lane(topology.shard, lane))
        if last_quantized:
            last = self._split(lane, topology.replicas_within, topology.replicas_across, True)
        else:
            last = Split(alone, self._on_lane(topology.replicate, lane) if replicas else alone)
        return Hops(lane, shard, last, self.codecs)

    def _gather_in_hops(self, quantized: bool) -> Hops:
        lane, alone = self._lane(Role.GATHERS), Collectives(self._device)
        shard = self._split(lane, self.topology.within, self.topology.across, quantized)
        return Hops(lane, shard, Split(alone, alone), self.codecs)

    def _lane(self, role: Role) -> Lane:
        self._lanes.add(lane := lane_for(self._link, self._device, role))
        return lane

    def _split(self, lane: Lane, within: Group, across: Group, quantized: bool) -> Split:
        return Split(self._on_lane(within, lane), self._on_lane(across, lane), quantized)

    def _on_lane(self, group: Group, lane: Lane) -> Collectives:
        return self._connect(group, [lane.role], lane.thread)

    def _connect(self, group: Group, roles: Sequence[Role], thread: str = "") -> Collectives:
        if group.size == 1 and not (self._stock and self._link.size == 1):
            return Collectives(self._device)
        if self._link.is_fake:
            return FakeCollectives(group.rank, group.size, self._device)
        link = self._link.among(group.ranks, thread)
        if group.ring:
            return StockCollectives(link, self._device, roles)
        courier = None if thread or group.remote_count else self._courier
        if courier is not None and len(courier.peers.keys() & group.ranks) == group.size - 1:
            return NearCollectives(link, self._device, courier, group.ranks)
        return DirectCollectives(link, self._device)


class _InFlight(Transfer):
    def __init__(self, flight: Flight, transfer: Transfer) -> None:
        self._flight: Flight | None = flight
        self._transfer = transfer

    def wait(self) -> Sequence[Tensor]:
        terms = () if self._flight is None else self._flight.wait(self._transfer.wait)
        self._flight = None
        return terms
