"""The simulator: one rank's training steps, on the engine's own `Runtime` and a fake device.

    list of events --> Gatherer, Reducer --> schedule --> units, pools, windows, stores --> fakes
    (for the model)    '------------------ the code that runs in training ------------'

The events make the calls that the hooks of `sharding/hooks.py` make in training. So the real code
decides what is gathered when, and which buffers that takes. The results are its own counters.

A first step lets the schedule learn its order, and the second is counted. Two kinds of repetition
are cut short: micro-batches that are alike run once and count several times, and the update walks
over only its first tiles. That of offloaded units may overlap with the passes: see `worker.py`.
"""

from collections import Counter, defaultdict
from collections.abc import Container, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import islice, pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

from zeroimpl.config import Config
from zeroimpl.distributed.mesh import SEQUENCE
from zeroimpl.distributed.topology import Sent, Topology
from zeroimpl.engine.simulation import fakes
from zeroimpl.engine.simulation.events import EventKind, OpEvent
from zeroimpl.engine.simulation.worker import WorkerSimulation
from zeroimpl.optim.tiles import Tile, UpdateShards, UpdateWork, cut
from zeroimpl.schedule.schedule import PassKind
from zeroimpl.sharding.budget import GatherBudget
from zeroimpl.sharding.gatherer import BackwardToken
from zeroimpl.sharding.gradients.gradient import Gradient, early_reductions
from zeroimpl.sharding.model_plan import ModelPlan
from zeroimpl.sharding.plan import are_nested
from zeroimpl.sharding.runtime import Runtime
from zeroimpl.sharding.split.plan import as_computed
from zeroimpl.sharding.unit import Unit
from zeroimpl.storage.shard import Content, Shard
from zeroimpl.storage.window import WHOLE

_MAX_TILES = 64
"""The pools reach their full size long before this many tiles have gone through them."""


class MicroBatch(NamedTuple):
    """The traffic of one kind of micro-batch, as in `StepCost.counts`, and how often it occurs."""

    forward: Counter[Any]
    backward: Counter[Any]
    times: int


@dataclass
class StepCost:
    """What one step costs one rank, beyond its model state. Sizes are in bytes."""

    buffers: int = 0
    activations: int = 0
    """Both are taken when their sum is largest. A CPU rank's buffers include its staging."""
    peak_buffers: int = 0
    peak_staging: int = 0
    micro_batches: list[MicroBatch] = field(default_factory=list)
    update: Counter[Any] = field(default_factory=Counter)

    @cached_property
    def counts(self) -> Counter[Any]:
        """The traffic of the whole step.

        It has how often each collective is called, how many "parameters" are gathered, and the
        bytes of "host", "read" and "written". Checkpoints' copies are "offload" and "reload".
        """
        total = self.update.copy()
        for forward, backward, times in self.micro_batches:
            total += _times(forward + backward, times)
        return total

    def extended(self, shorter: "StepCost", blocks: int) -> "StepCost":
        """Return the cost with more blocks, given that of a model which lacks one of them."""

        def extend(own: Counter[Any], other: Counter[Any]) -> Counter[Any]:
            return own + _times(own - other, blocks)

        micro_batches = [
            MicroBatch(extend(a.forward, b.forward), extend(a.backward, b.backward), a.times)
            for a, b in zip(self.micro_batches, shorter.micro_batches, strict=True)
        ]
        update = extend(self.update, shorter.update)
        return replace(self, micro_batches=micro_batches, update=update)

    def sent(self, topology: Topology) -> list[Sent]:
        """Return what the rank of `topology` sends in gathers, in reductions and in exchanges."""
        sent = dict.fromkeys((fakes.GatherCall, fakes.ReduceCall, fakes.ExchangeCall), Sent())
        for call, times in self.counts.items():
            if type(call) in sent:
                sent[type(call)] += sent_by(call, topology) * times
        return list(sent.values())


def sent_by(
    call: fakes.GatherCall | fakes.ReduceCall | fakes.ExchangeCall, topology: Topology
) -> Sent:
    if isinstance(call, fakes.ExchangeCall):
        group, _ = topology.model_groups(*call.split)
        return Sent(call.nbytes, call.nbytes * group.remote_count // (group.size - 1))
    ranks = ranks_of(call, topology)
    if isinstance(call, fakes.GatherCall):
        return ranks.gather(call.numel, call.itemsize, call.route)
    return ranks.reduce(call.numel, call.itemsize, call.quantizable, call.replicas)


def ranks_of(call: fakes.GatherCall | fakes.ReduceCall, topology: Topology) -> Topology:
    return topology if call.split is None else topology.split(*call.split).local


def _times(counts: Counter[Any], factor: int) -> Counter[Any]:
    return Counter({key: n * factor for key, n in counts.items()})


def _of_activations(counts: Counter[Any]) -> Counter[Any]:
    """Return the traffic that is left in a micro-batch that holds its gradients back."""
    kept = (k for k in counts if isinstance(k, fakes.ExchangeCall) or k in ("offload", "reload"))
    return Counter({key: counts[key] for key in kept})


class SimulatedOptimizer(NamedTuple):
    """What the buffers and the traffic of the update depend on."""

    state_tensors: int = 0
    """How many elements of state it keeps for each weight."""
    state_dtype: torch.dtype | None = None
    """By default the master's."""
    overlapped: Container[str] = ()
    """The kinds of store whose units a worker updates."""
    with_spares: Container[str] = ()
    """The names of the units that have spare shards."""


class Simulator:
    """Owns a `Runtime` whose units have no memory, and drives it as the hooks and the step do.

    `forecast` and the estimator make one for each config, and call `run` once.
    """

    def __init__(
        self,
        model_plan: ModelPlan,
        config: Config,
        topology: Topology,
        on_gpu: bool,
        optimizer: SimulatedOptimizer,
        left_out: Container[str] = (),
    ) -> None:
        """Build the runtime and its units.

        Args:
            left_out: the names of units to leave out. The activations of their modules still count.
        """
        self._zero, self._topology = config.zero_optimization, topology
        self._accumulation = config.batch_sizes(topology.everyone.size).accumulation
        device, passes = fakes.FakeDevice(is_host=not on_gpu), fakes.fake_passes()
        # The runtime is built for a single rank, which connects to nothing, and then gets fakes.
        alone = config.model_copy(update={"sequence_parallel_size": 1, "data_parallel_size": None})
        self._runtime = runtime = Runtime(passes, device, config, Topology(alone, 0, [0], True))
        self._resources = resources = runtime.resources
        resources.stores = fakes.FakeStores(
            device, resources.pool, config, resources.stats, resources.comm.flights, lambda _: None
        )
        self._comm = resources.comm = fakes.FakeCommContext(topology, device)  # type: ignore[assignment]

        self._units_of: dict[str, list[Unit]] = defaultdict(list)  # by the path of a module
        self._places: dict[str, tuple[Unit, int]] = {}  # by the name of a parameter
        self._optimizer_state: dict[Gradient, dict[str, Shard]] = {}
        self._splits: dict[str, fakes.Split] = {}  # by the path of a split layer
        plans = [as_computed(plan, topology, self._zero)[0] for plan in model_plan.plan.units]
        self._persistent = {p.name for plan in plans if plan.persistent for p in plan.parameters}
        for plan in (plan for plan in model_plan.plan.units if plan.name not in left_out):
            params = [model_plan.named[parameter.name] for parameter in plan.parameters]
            number = next(passes.unit_numbers)
            unit = fakes.fake_class(plan)(number, plan, params, runtime, resources)
            if (placement := plan.placement) is not None:
                self._splits[placement.module] = placement.dimension, placement.ways
            runtime.units[number], passes.owners[number] = unit, runtime
            self._places |= {p.name: (unit, index) for index, p in enumerate(plan.parameters)}
            for path in () if unit.local.plan.persistent else plan.modules:
                self._units_of[path].append(fakes.computing(unit))
            if plan.trainable:
                runtime.reducer.gradients[unit] = gradient = fakes.fake_gradient(unit, config)
                shape = unit.layout.shard_numel, optimizer.state_dtype or unit.update_dtype
                self._optimizer_state[gradient] = {
                    str(key): unit.optimizer_store.allocate(Content.OPTIMIZER_STATE, *shape)
                    for key in range(optimizer.state_tensors)
                }
        self._trained = {gradient.local for gradient in self._optimizer_state}
        runtime.gatherer.budget = GatherBudget(self._zero, plans)
        trained = (UpdateShards.of(*each) for each in self._optimizer_state.items())
        with_spares = [each for each in trained if each.unit.plan.name in optimizer.with_spares]
        self._worker = WorkerSimulation(runtime, self._zero, with_spares)
        self._overlapped, self._clips = optimizer.overlapped, config.gradient_clipping > 0

        self._cost, self._checkpoint_copies = StepCost(), Counter[str]()
        self._running: Counter[Unit] = Counter()  # the calls of a unit's modules that have begun
        # What autograd would keep alive:
        self._activations = 0
        self._tokens: dict[str, list[BackwardToken]] = defaultdict(list)
        self._unpacked: list[BackwardToken] = []  # of the packed parts that one node is fetching
        self._recompute_tokens: list[BackwardToken] = []  # of packed parts, until it has ended
        self._recompute_views: dict[Unit, Tensor] = {}

    def run(self, events: Sequence[OpEvent]) -> StepCost:
        """Return the cost of a step whose micro-batches each consist of `events`.

        Its buffers suffice for any step. Its traffic is that of one that clips, if the config may.
        """
        micro_batches, cost = self._micro_batches(), self._cost
        for at_boundary in dict(micro_batches):
            self._micro_batch(events, at_boundary)
        self._update()
        self._end_step()

        for at_boundary, times in micro_batches:
            forward, backward = self._micro_batch(events, at_boundary)
            cost.micro_batches.append(MicroBatch(forward, backward, times))
        if held_back := self._accumulation - sum(times for _, times in micro_batches):
            quiet = MicroBatch(_of_activations(forward), _of_activations(backward), held_back)
            cost.micro_batches.insert(0, quiet)
        self._update()
        cost.peak_buffers = self._resources.pool.peak_bytes
        cost.peak_staging = self._resources.stores.staging.peak_bytes
        cost.peak_staging += self._worker.staging.peak_bytes
        self._count_update()
        return cost

    def _micro_batches(self) -> list[tuple[bool, int]]:
        """List the step's different micro-batches: whether each acts as the last, and how often."""
        count = self._accumulation
        if self._zero.stage < 2:  # a micro-batch that holds its gradients back reduces nothing
            early = any(gradient.storage.reduces_early for gradient in self._optimizer_state)
            return [(True, 1 + early * early_reductions(count))]
        # The first finds the gradient shards empty, and only the last includes the replicas.
        if self._topology.replicate.size == 1 or count == 1:
            kinds = [(True, 1), (True, count - 1)]
        else:
            kinds = [(False, 1), (False, count - 2), (True, 1)]
        return [(at_boundary, times) for at_boundary, times in kinds if times]

    # Forward and backward

    def _micro_batch(self, events: Sequence[OpEvent], at_boundary: bool) -> list[Counter[Any]]:
        """Replay both passes, and return the traffic of each."""
        runtime, remaining, counters = self._runtime, iter(events), [self._counters()]
        runtime.begin_micro_batch(at_boundary, self._accumulation)
        self._activations = 0
        for kind in (PassKind.FORWARD, PassKind.BACKWARD):
            with runtime.passes.during(kind, (runtime.number,)):
                self._replay_pass(remaining)
                self._recompute_views.clear()
                self._recompute_tokens.clear()
            self._measure(self._activations)
            counters.append(self._counters())
        self._tokens.clear()
        return [after - before for before, after in pairwise(counters)]

    def _replay_pass(self, events: Iterator[OpEvent]) -> None:
        for event in events:
            kind, name, rise, net, cast, *_ = event
            if kind is not EventKind.UNPACK or event.operators:
                self._unpacked.clear()
            self._measure(self._activations + rise)
            self._activations += net
            if cast and name in self._persistent:  # autograd keeps autocast's copy of the weight
                self._activations += cast if kind is EventKind.SAVE else -cast
            elif name in self._places:
                self._replay_on_weight(event, *self._places[name])
            elif kind is EventKind.END_OF_FORWARD:
                return
            elif kind is EventKind.EXCHANGE:
                if (split := self._splits.get(name.rpartition(".")[0])) is not None:
                    self._comm.calls[fakes.ExchangeCall(event.sent, split)] += 1
            elif kind is EventKind.SEQUENCE_EXCHANGE:
                split = SEQUENCE, self._topology.mesh.sequence_size
                self._comm.calls[fakes.ExchangeCall(event.sent, split)] += 1
            elif kind in (EventKind.OFFLOAD, EventKind.RELOAD):
                self._checkpoint_copies[kind.name.lower()] += event.sent
            elif units := self._units_of.get(name):
                if kind is EventKind.PRE_FORWARD:
                    self._hold(units, called=True)
                    self._running.update(units)
                elif kind is EventKind.POST_FORWARD:
                    self._runtime.gatherer.drop(units)
                    self._running.subtract(units)

    def _replay_on_weight(self, event: OpEvent, unit: Unit, index: int) -> None:
        runtime, kind = self._runtime, event.kind
        if unit.local is not unit and not unit.local.layout.numels[index]:
            return  # the parameter lies on another rank
        unit = unit if kind is EventKind.GRADIENT else fakes.computing(unit)
        if kind is EventKind.GRADIENT:
            if (gradient := runtime.reducer.gradients.get(unit)) is not None:
                if gradient.deliveries + 1 >= gradient.expected:  # the unit's backward is over
                    self._recompute_views.pop(unit.local, None)
                runtime.note_gradient()
                runtime.reducer.slot(unit, index)  # `Reducer.deliver`, without the copy
                runtime.reducer.count_delivery(unit)
        elif unit.plan.persistent:
            return
        elif (
            kind is EventKind.SAVE and unit.plan.packed and runtime.passes.kind is PassKind.BACKWARD
        ):
            self._recompute_tokens.append(token := BackwardToken())
            runtime.gatherer.fetch(unit, token)
        elif kind is EventKind.SAVE:
            self._tokens[event.name].append(runtime.gatherer.token(unit))
        elif kind is EventKind.UNPACK:
            self._recompute_tokens.clear()
            tokens = self._tokens[event.name]
            self._unpacked += tokens[-1:] if unit.plan.packed else []
            runtime.gatherer.fetch(unit, tokens.pop() if tokens else BackwardToken())
        elif kind is EventKind.HOLD:
            runtime.gatherer.hold([unit], called=False)
            self._running[unit] += 1
        elif kind is EventKind.DROP:
            runtime.gatherer.drop([unit])
            self._running[unit] -= 1
        elif not self._running[unit]:  # an on-demand gather
            self._hold([unit], called=False)
            runtime.gatherer.drop([unit])

    def _hold(self, units: list[Unit], called: bool) -> None:
        """Gather units. In backward this is a recompute, which saves views of their buffers."""
        views = self._recompute_views
        # No gradient tells when backward has read a frozen unit. By the next block, it has.
        for unit in [unit for unit in views if unit not in self._trained]:
            if not any(are_nested(unit.plan, needed.plan) for needed in units):
                del views[unit]
        self._runtime.gatherer.hold(units, called)
        for unit in units if self._runtime.passes.kind is PassKind.BACKWARD else ():
            if not unit.plan.packed and unit.full is not None:
                views[unit] = unit.full.data

    # The update

    def _updated(self) -> list[tuple[Gradient, dict[str, Shard]]]:
        return [(g, state) for g, state in self._optimizer_state.items() if g.filled]

    def _overlaps(self, unit: Unit) -> bool:
        return unit.locations.optimizer.kind in self._overlapped

    def _tiles(self) -> Iterator[Tile]:
        for gradient, state in self._updated():
            if not self._overlaps(gradient.unit):
                groups = dict.fromkeys(range(len(gradient.unit.params)), 0)
                yield from cut(gradient, state, groups, self._zero.sub_group_size)

    def _update(self) -> None:
        """Walk over the first tiles as the step does, for the buffers that this takes."""
        self._runtime.gatherer.release_all()
        work = UpdateWork(self._runtime, {}, 1.0, self._zero)
        for tile in work.read_ahead(islice(self._tiles(), _MAX_TILES)):
            work.process(tile, lambda *_: self._measure(activations=0))
        self._resources.stores.settle()
        later = [
            UpdateShards.of(g, state) for g, state in self._updated() if self._overlaps(g.unit)
        ]
        self._worker.fill_pool(later, _MAX_TILES)

    def _count_update(self) -> None:
        """Count the traffic of the whole update. This inflates the pools, so it must come last.

        One tile that spans a unit moves as many bytes as all its real tiles do.
        """
        alike = defaultdict(list)
        for gradient, state in self._updated():
            unit, local = gradient.unit, gradient.local
            sizes = local.layout.numel, local.layout.shard_numel, local is unit
            key = sizes, unit.plan.dtype, local.plan.persistent, unit.locations
            alike[key, self._worker.has_spares(unit)].append(UpdateShards.of(gradient, state))
        for units in alike.values():
            with self._counting(len(units)):
                if self._overlaps(units[0].unit):
                    self._worker.update_whole(units[0], self._clips)
                    continue
                tile = Tile(units[0], WHOLE, [])
                tile.wait()
                tile.close(changed=True)
                self._resources.stores.settle()
        with self._counting(1):
            self._end_step()

    def _end_step(self) -> None:
        for gradient, _ in self._updated():
            gradient.unit.finish_update((), wait=True)
        self._runtime.end_step(1.0)

    # Reading the counters

    def _measure(self, activations: int) -> None:
        resources, cost = self._resources, self._cost
        staging = resources.stores.staging.bytes + self._worker.staging.peak_bytes
        buffers = resources.pool.bytes + resources.device.is_host * staging
        if buffers + activations > cost.buffers + cost.activations:
            cost.buffers, cost.activations = buffers, activations

    @contextmanager
    def _counting(self, times: int) -> Iterator[None]:
        """Add the traffic of a `with` block to that of the update, `times` times."""
        before = self._counters()
        yield
        self._cost.update += _times(self._counters() - before, times)

    def _counters(self) -> Counter[Any]:
        stats, copied = self._resources.stats, self._resources.stores.copy_engine.copied_bytes
        copied += self._worker.copy_engine.copied_bytes
        moved = Counter(host=copied, read=stats.disk_read_bytes, written=stats.disk_written_bytes)
        plans = (unit.local.plan for unit in self._runtime.units.values())
        moved["parameters"] = sum(stats.gathers[p.name] * len(p.parameters) for p in plans)
        return moved + self._comm.calls + self._checkpoint_copies
