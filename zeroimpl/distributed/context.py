"""`CommContext`: the one object through which an engine gathers and reduces tensors.

It plays the part that the device mesh and its process groups play in FSDP2. `Topology` says which
groups there are. This module connects them, and chooses an implementation for each collective:

    StockCollectives         GPUs, or any back end but gloo: the back end's own collectives
    DirectCollectives        CPU ranks on gloo: point-to-point sends
    PeerMemoryCollectives    CPU ranks of one host: reads of the peer's memory
    HierarchicalCollectives  several of the above in a row, for hybrid sharding and ZeRO++
"""

from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import replace
from functools import cache, partial
from typing import Any, NamedTuple

from torch import Tensor

from zeroimpl.config import Config
from zeroimpl.device.device import Device
from zeroimpl.distributed.codecs import BUILT_IN, Codecs, is_quantizable
from zeroimpl.distributed.collectives import (
    BOTH,
    Collectives,
    FakeCollectives,
    Sizes,
    StockCollectives,
    Transfer,
)
from zeroimpl.distributed.comm_stream import CommStream, comm_stream_for
from zeroimpl.distributed.communicators import Role, backend_name
from zeroimpl.distributed.control_group import ControlGroup
from zeroimpl.distributed.cpu.direct import DirectCollectives
from zeroimpl.distributed.cpu.peer_memory import PeerMemoryCollectives, peer_memory_for
from zeroimpl.distributed.hierarchical import Feedback, HierarchicalCollectives, PhaseGroups
from zeroimpl.distributed.mesh import Mesh
from zeroimpl.distributed.model_group import ModelGroup
from zeroimpl.distributed.topology import RankGroup, Route, Sent, Topology
from zeroimpl.metrics.counters import Stats
from zeroimpl.metrics.timeline import Flight, Flights

Launcher = Callable[..., Transfer]


def topology_of(
    control: ControlGroup,
    device: Device,
    config: Config,
    given: Mesh | None = None,
    codecs: Codecs = BUILT_IN,
) -> Topology:
    """Return this rank's topology, given the back end that its collectives will use."""
    wanted = config.zeroimpl.collectives
    direct = wanted == "sockets" or (wanted == "auto" and backend_name(control, device) == "gloo")
    ring = not direct or not device.is_host or control.is_fake
    return Topology(config, control.rank, control.nodes, ring, given, codecs.packings())


class SplitComms(NamedTuple):
    """The connected groups of a `SplitTopology`."""

    whole: "CommContext"
    local: "CommContext"
    group: ModelGroup


class CommContext:
    """Launches one engine's collectives, and counts and traces what they send.

    It owns a connected `Collectives` for each group of the topology, and copies of the codecs.
    `Runtime` creates it. `Unit.gather` calls `all_gather`, the reducer calls `reduce_scatter`, and
    optimizers that communicate use `for_optimizer`. Only `__init__`, `split` and `model_group`
    connect.

        shard       the ranks across which a unit is sharded
        replicate   the ranks that hold the same shard, as at stage 0 and under hybrid sharding
        everyone    all ranks of the engine
        secondary   the ranks that share ZeRO++'s secondary copy of the weights, or None
    """

    def __init__(
        self,
        control: ControlGroup,
        device: Device,
        topology: Topology,
        stats: Stats,
        collectives: str = "auto",
        codecs: Codecs = BUILT_IN,
    ) -> None:
        """Connect the groups, which needs all ranks. `collectives` is `zeroimpl.collectives`."""
        self.topology, self._control, self._device, self._stats = topology, control, device, stats
        self._streams: set[CommStream] = set()
        self.timer: Launcher | None = None
        """If set, every collective is launched through it, for the timers and `comms_logger`."""
        self.roll_call_timer: Callable[[Callable[[], Tensor]], Tensor] | None = None
        self.flights: Flights = partial(Flight, control.timeline, stats.wait_seconds)
        self._stock, self._collectives = collectives == "stock", collectives
        self.splits: dict[tuple[str, int], SplitComms] = {}
        self.model_groups: dict[tuple[str, int], ModelGroup] = {}
        self.codecs = Codecs(*map(copy, codecs))  # copies, since a codec stores its error
        self._sent_by_gather, self._sent_by_reduce = cache(topology.gather), cache(topology.reduce)
        try_peer_memory = collectives == "auto" and control.size > 1 and not topology.shard.ring
        self._peer_memory = peer_memory_for(control) if try_peer_memory else None

        # A communicator takes device memory, so a group gets only those that it will use. If units
        # travel hierarchically, `shard` is left with only the optimizer's own collectives.
        self.shard = self._connect(
            topology.shard, [Role.REDUCTIONS] if topology.hierarchical else BOTH
        )
        self.replicate = self._connect(topology.replicate, [Role.REDUCTIONS])
        self.everyone = self._connect(topology.everyone, [Role.REDUCTIONS])

        exact = self._hierarchical_gather(quantized=False) if topology.hierarchical else self.shard
        self._gathers = {Route.EXACT: exact}
        if topology.quantizes_weights:
            self._gathers[Route.QUANTIZED] = self._hierarchical_gather(quantized=True)
        self.secondary: Collectives | None = None
        if topology.secondary is not None:
            self.secondary = self._connect(topology.secondary, [Role.GATHERS])
            self._gathers[Route.SECONDARY] = self.secondary
        self._reductions = {
            (quantizable, replicas): self._reduction_for(quantizable, replicas)
            for quantizable in (False, True)
            for replicas in (False, True)
        }

    def split(self, dimension: str, ways: int) -> SplitComms:
        """Return the groups of split parameters. The first call connects, and needs all ranks."""
        if (dimension, ways) not in self.splits:
            control, split = self._control, self.topology.split(dimension, ways)
            whole, local = (
                CommContext(control, self._device, topology, self._stats, self._collectives)
                for topology in (split.whole, split.local)
            )
            group = self.model_group(dimension, ways)
            self.splits[dimension, ways] = SplitComms(whole, local, group)
        return self.splits[dimension, ways]

    def model_group(self, dimension: str, ways: int) -> ModelGroup:
        """Return the ranks that compute a layer together. The first call connects them."""
        if (dimension, ways) not in self.model_groups:
            control, (group, _) = self._control, self.topology.model_groups(dimension, ways)
            own = None if control.is_fake else control.for_split_layers(group.ranks)
            collectives = self._connect(group, [Role.MODEL])
            connected = ModelGroup(group, collectives, own, self._run_for_model)
            self.model_groups[dimension, ways] = connected
        return self.model_groups[dimension, ways]

    # The collectives of a training step

    def all_gather(self, full: Tensor, route: Route, name: str) -> Transfer:
        """Start to fill the other ranks' slices of a unit's buffer. Traces show it as `name`."""
        sent = self._sent_by_gather(full.numel(), full.itemsize, route)
        self._stats.gather_bytes += sent.total
        all_gather, flight = self._counted("gather", name, sent, self._gathers[route].all_gather)
        return _TracedTransfer(flight, all_gather(full))

    def all_gather_later(self, full: Tensor, name: str) -> Callable[[], Transfer]:
        """Count an exact gather now, and return the function that launches it."""
        if self.shard.size == 1:
            return partial(Collectives(self._device).all_gather, full)
        sent = self._sent_by_gather(full.numel(), full.itemsize, Route.EXACT)
        self._stats.gather_bytes += sent.total
        self._stats.internode_bytes += sent.internode
        all_gather = self.timed(self._gathers[Route.EXACT].all_gather)

        def launch() -> Transfer:
            flight = self.flights("gather", name, sent.total)
            return _TracedTransfer(flight, flight.recorded(all_gather)(full))

        return launch

    def reduce_scatter(
        self,
        full: Tensor,
        replicas: bool,
        name: str,
        borrow: Callable[[int], Tensor],
        feedback: Feedback | None = None,
    ) -> Transfer:
        """Start to sum this rank's slice over the shard group, or with `replicas` over all ranks.

        `borrow(numel)` must return a scratch buffer that stays valid until the result has been
        used. Only CPU ranks call it. `feedback` applies only if the gradient is quantized.
        """
        quantizable = is_quantizable(full.dtype)
        sent = self._sent_by_reduce(full.numel(), full.itemsize, quantizable, replicas)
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
        return _TracedTransfer(flight, collective(full, *rest))

    def broadcast(self, full: Tensor, source: int) -> None:
        """Copy `full` from rank `source` to all ranks, and wait for that."""
        self.timed(self.everyone.broadcast)(full, source).wait()

    def for_optimizer(self, collectives: Collectives) -> "OptimizerCollectives":
        """Wrap `shard`, `replicate` or `everyone` for an optimizer's own collectives."""
        names = (name for name in ("shard", "replicate") if getattr(self, name) is collectives)
        group = getattr(self.topology, next(names, "everyone"))
        return OptimizerCollectives(collectives, group, self._run_for_optimizer)

    def _run_for_optimizer(self, sent: Sent, collective: Launcher, *args: Any) -> None:
        self._stats.optimizer_bytes += sent.total
        collective, flight = self._counted("optimizer", collective.__name__, sent, collective)
        flight.wait(collective(*args).wait)

    def _run_for_model(self, name: str, sent: Sent, collective: Launcher, *args: Any) -> Transfer:
        self._stats.model_bytes += sent.total
        collective, flight = self._counted("model", name, sent, collective)
        return _TracedTransfer(flight, collective(*args))

    def wait_in_roll_call(self, name: str, roll_call: Callable[[], Tensor]) -> Tensor:
        """Run the roll call of the model collective `name`, and count its time as a wait."""
        timed = self.roll_call_timer
        wait = roll_call if timed is None else partial(timed, roll_call)
        return self._control.timeline.wait("roll_call", name, self._stats.wait_seconds, wait)

    # Counters, errors and buffers

    def with_splits(self) -> list["CommContext"]:
        """Return this context, and those of the split parameters."""
        return [
            self,
            *(one for split in self.splits.values() for one in (split.whole, split.local)),
        ]

    def timed(self, collective: Launcher, kind: str = "") -> Launcher:
        """Return `collective`, wrapped in the `timer` if there is one."""
        return collective if self.timer is None else partial(self.timer, kind, collective)

    def _counted(
        self, kind: str, name: str, sent: Sent, collective: Launcher
    ) -> tuple[Launcher, Flight]:
        """Count a collective's bytes between nodes, and wrap it for any running trace or timer.

        The caller makes the call itself, which keeps the stack from a hook to NCCL short.
        """
        self._stats.internode_bytes += sent.internode
        flight = self.flights(kind, name, sent.total)
        return flight.recorded(self.timed(collective, kind)), flight

    def take_codec_error(self) -> Exception | None:
        """Return and clear the error that a codec has raised in any collective launched so far."""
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
        """The memory that hierarchical collectives keep for their temporaries."""
        return sum(stream.nbytes for stream in self._all_streams())

    def free_buffers(self) -> None:
        for stream in self._all_streams():
            stream.clear()

    def _all_streams(self) -> set[CommStream]:
        return {stream for context in self.with_splits() for stream in context._streams}

    # Connecting

    def _hierarchical_gather(self, quantized: bool) -> HierarchicalCollectives:
        topology, alone = self.topology, Collectives(self._device)
        stream, connect = self._stream(Role.GATHERS)
        shard = PhaseGroups(connect(topology.within), connect(topology.across), quantized)
        return HierarchicalCollectives(stream, shard, PhaseGroups(alone, alone), self.codecs)

    def _reduction_for(self, quantizable: bool, replicas: bool) -> HierarchicalCollectives | None:
        """Connect the phases of a reduction. Return None if one exact collective is enough."""
        topology, replicas = self.topology, replicas and self.replicate.size > 1
        quantized = quantizable and topology.quantizes_across
        two_phases, alone = quantized or topology.hierarchical, Collectives(self._device)
        quantized_replicas = replicas and quantizable and topology.quantizes_replicas
        if not (two_phases or quantized_replicas or (replicas and self.shard.size > 1)):
            return None
        stream, connect = self._stream(Role.REDUCTIONS)
        if two_phases:
            shard = PhaseGroups(connect(topology.within), connect(topology.across), quantized)
        else:
            shard = PhaseGroups(alone, connect(topology.shard))
        if quantized_replicas:
            within, across = topology.replicas_within, topology.replicas_across
            replicate = PhaseGroups(connect(within), connect(across), quantized=True)
        else:
            replicate = PhaseGroups(alone, connect(topology.replicate) if replicas else alone)
        return HierarchicalCollectives(stream, shard, replicate, self.codecs)

    def _stream(self, role: Role) -> tuple[CommStream, Callable[[RankGroup], Collectives]]:
        """Return a communication stream, and a function that connects a group for use on it."""
        self._streams.add(stream := comm_stream_for(self._control, self._device, role))
        return stream, partial(self._connect, roles=[role], thread=stream.thread)

    def _connect(self, group: RankGroup, roles: Sequence[Role], thread: str = "") -> Collectives:
        """Connect a group, with the fastest implementation that its ranks allow."""
        if group.size == 1 and not (self._stock and self._control.size == 1):
            return Collectives(self._device)
        if self._control.is_fake:
            return FakeCollectives(group.rank, group.size, self._device)
        control = self._control.among(group.ranks, thread)
        if group.ring:
            return StockCollectives(control, self._device, roles)
        peer_memory = None if thread or group.remote_count else self._peer_memory
        if peer_memory and len(peer_memory.peers.keys() & group.ranks) == group.size - 1:
            return PeerMemoryCollectives(control, self._device, peer_memory, group.ranks)
        return DirectCollectives(control, self._device)


class _TracedTransfer(Transfer):
    """A transfer whose wait is added to the counters of waiting time, and shown in traces."""

    def __init__(self, flight: Flight, transfer: Transfer) -> None:
        self._flight: Flight | None = flight
        self._transfer = transfer

    def wait(self) -> Sequence[Tensor]:
        terms = () if self._flight is None else self._flight.wait(self._transfer.wait)
        self._flight = None
        return terms


class OptimizerCollectives:
    """One group's collectives for an optimizer such as LAMB, Muon or 1-bit Adam.

    Unlike those of `Collectives`, each call waits for its result. The bytes count as
    `optimizer_bytes`.
    """

    def __init__(self, collectives: Collectives, group: RankGroup, run: Callable) -> None:
        self._collectives, self._group, self._run = collectives, group, run
        self.rank, self.size = group.rank, group.size

    def all_reduce(self, full: Tensor) -> None:
        self._run(self._group.all_reduce(full.nbytes), self._collectives.all_reduce, full)

    def all_gather(self, full: Tensor) -> None:
        group, collectives = self._group, self._collectives
        if group.remote_count:
            group, collectives = replace(group, ring=True), collectives.as_ring()
        self._run(group.spread(full.nbytes), collectives.all_gather, full)

    def all_to_all(
        self, incoming: Tensor, outgoing: Tensor, sizes_in: Sizes = None, sizes_out: Sizes = None
    ) -> None:
        sent = self._group.all_to_all(outgoing.nbytes)
        if sizes_out is not None:
            sent = self._group.uneven([size * outgoing.itemsize for size in sizes_out])
        self._run(sent, self._collectives.all_to_all, incoming, outgoing, sizes_in, sizes_out)
