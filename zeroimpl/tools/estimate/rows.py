"""`Estimator`: one row of the estimate for each setting, from the engine's own code."""

import math
from collections import Counter
from copy import copy
from dataclasses import dataclass, replace
from functools import partial
from importlib import import_module
from itertools import accumulate, chain
from typing import Any, cast

import torch
from torch import nn
from torch.optim import Adam, AdamW, Optimizer

from zeroimpl.config import Config, ConfigError, load_config
from zeroimpl.distributed.mesh import Mesh
from zeroimpl.distributed.topology import Topology
from zeroimpl.engine.simulation.events import EventKind, OpEvent, assumed_events
from zeroimpl.engine.simulation.simulator import SimulatedOptimizer, Simulator, StepCost
from zeroimpl.monitor.capacity import Footprint, PlannedSpares, footprint, overlapped, plan_spares
from zeroimpl.optim.factory import build_optimizer, updater_for
from zeroimpl.optim.foreign.elementwise import count_state_tensors
from zeroimpl.optim.optimizers.muon import MuonWithAuxAdam, mark_for_muon
from zeroimpl.optim.updaters import Updater
from zeroimpl.optim.zenflow.selected import mean_selected
from zeroimpl.optional import require
from zeroimpl.parallel.splits import find_split_layers, placements_of
from zeroimpl.sharding.model_plan import ModelPlan, plan_model
from zeroimpl.sharding.plan import UnitPlan
from zeroimpl.sharding.split.plan import as_computed
from zeroimpl.storage.shard import Content
from zeroimpl.tools.estimate.configs import ACCUMULATION, config_for
from zeroimpl.tools.estimate.experts import expert_size, expert_sizes
from zeroimpl.tools.estimate.job import Cluster, EstimateJob, Setting
from zeroimpl.tools.estimate.models import Model, UnknownActivations, brief, quietly, record
from zeroimpl.tools.estimate.repeats import middle_blocks
from zeroimpl.tools.estimate.timing import EngineWork, StepTime, StepTimer, UnknownRate

_CPU = torch.device("cpu")
_EXTRAS = ("bitsandbytes.optim", "torchao.optim")


@dataclass(frozen=True)
class ModelState:
    """A rank's model state in each store."""

    device: int
    host: int
    disk: int


@dataclass(frozen=True)
class Traffic:
    """What a rank moves in a step. The names are those of `engine.stats()`, where it has them."""

    gather_bytes: int
    reduce_bytes: int
    internode_bytes: int
    """The sum over the ranks of a node, since a ring leaves it through only one."""
    host_bytes: int
    """Copied between the device and the host, both ways, with checkpoints' inputs."""
    disk_read_bytes: int
    disk_written_bytes: int
    model_bytes: int | None = 0
    """The all-to-alls of sequence groups and of evenly routed experts. None without the tokens."""


@dataclass(frozen=True)
class Needs:
    """The peaks: of each GPU, of each node's memory, and of each node's disk.

    Spare shards count in memory. On disk they do not, since they take only space that is free.
    """

    device: int
    host: int
    disk: int


@dataclass(frozen=True)
class Row:
    setting: Setting
    state: ModelState
    buffers: int
    activations: int | None
    """Both are a rank's, at the moment when their sum is largest."""
    peak_buffers: int
    """The most that the buffers ever take, as in `engine.memory()`."""
    peak_staging: int
    """Likewise, but an upper bound, since the real peak depends on timing."""
    spare: int
    """A rank's spare shards, in the store of the optimizer's state."""
    needs: Needs
    traffic: Traffic
    time: StepTime | None = None
    lacks: str | None = None
    """The rate for lack of which the time is unknown, in words."""
    checkpoints: int = 0
    """A rank's checkpointed activations in host memory."""


class Estimator:
    """Estimates one model in one job. `row` gives the result for a setting.

    The model state comes from the engine's `footprint`, and buffers and traffic from a `Simulator`.
    It caches what the rows share: the plans, the optimizers, the topologies and the events.
    """

    def __init__(self, model: Model, job: EstimateJob) -> None:
        self.model, self.job = model, job
        self._plans: dict[tuple[bool, int], ModelPlan] = {}  # by stage 3 or not, and expert size
        self._recordings: dict[int, tuple[list[OpEvent], str | None]] = {}  # by expert size
        self._timers: dict[int, StepTimer] = {}
        self._optimizers: dict[bool, tuple[Updater, int]] = {}
        self._topologies: dict[tuple[Cluster, int, int, int], Topology] = {}
        self._footprints: dict[tuple[Cluster, Setting], Footprint] = {}
        self._batches: dict[str, int | None] = {}
        self.config = self._config(Setting(0))
        self.sizes = self.config.batch_sizes(job.cluster.ranks)
        # Fix the accumulation steps, or `on` would derive others from the total batch size.
        self._batches = dict.fromkeys(("train_batch_size", "data_parallel_size"))
        self._batches[ACCUMULATION] = self.sizes.accumulation
        self.micro_batch = self.sizes.micro or 1

    def on(self, cluster: Cluster) -> "Estimator":
        """Return an estimator for the same micro-batches on another cluster."""
        other = copy(self)
        other.job = replace(self.job, cluster=cluster)
        return other

    def of(self, job: EstimateJob) -> "Estimator":
        """Return an estimator for other micro-batches on the same cluster."""
        other = Estimator(self.model, job)
        other._plans, other._optimizers = self._plans, self._optimizers
        other._topologies = self._topologies
        return other

    @property
    def unknown(self) -> str | None:
        """Why the activations are not known, if they are not."""
        return self._recorded(self.config)[1]

    @property
    def tokens_a_step(self) -> int:
        """Over all ranks. The ranks of a sequence group share theirs."""
        batches = self.sizes.accumulation * self.config.data_size(self.job.cluster.ranks)
        return batches * self.micro_batch * (self.job.sequence_length or 0)

    @property
    def peak_activations(self) -> int:
        """The most that a rank ever has, whatever the setting."""
        events = self._recorded(self.config)[0]
        levels = accumulate((event.net for event in events), initial=0)
        return max(level + event.rise for level, event in zip(levels, events, strict=False))

    def expert_sizes(self) -> list[int]:
        """Return the sizes above 1 that suit the model's experts, unless the job has chosen one."""
        if self.config.expert_parallel.enabled:
            return []
        with quietly():
            return expert_sizes(self.model.module, self._unsliced(self._config(Setting(3))))

    def optimizer(self, stage: int) -> tuple[Updater, int]:
        """Return the updater of the job's optimizer, or of Adam, and its state tensors a weight.

        The stage matters because a 1-bit optimizer has more state at stage 0.
        """
        if (shards := stage > 0) not in self._optimizers:
            config, module = self._config(Setting(stage)), self.model.module
            if config.optimizer is not None and config.optimizer.type.lower() == "muon":
                mark_for_muon(module)
            trainable = [param for param in module.parameters() if param.requires_grad]
            with quietly():
                if self.job.optimizer is None:
                    built = build_optimizer(config.optimizer, trainable)
                    updater = updater_for(built, config, _CPU, type(built) in (Adam, AdamW))
                else:
                    updater = _updater_of_class(self.job.optimizer, trainable, config)
            self._optimizers[shards] = updater, count_state_tensors(updater, _CPU)
        return self._optimizers[shards]

    def state(self, setting: Setting) -> ModelState:
        stored = Counter[str]()
        for where, contents in self._footprint(setting).items():
            stored[where.kind] += contents.total() - contents[Content.SPARE]
        return ModelState(stored["device"], stored["host"], stored["disk"])

    def row(self, setting: Setting) -> Row:
        config, cluster, state = self._config(setting), self.job.cluster, self.state(setting)
        topology = self._topology(config, 0)
        spares = self._spares(config, topology, state)
        cost, spare = self._simulate(config, topology, spares), sum(spares.nbytes.values())
        in_memory = state.host + spare * (setting.optimizer == "host")
        units = self._units(config)
        comm_buffers = max((_comm_stream_bytes(*unit) for unit in units), default=0)
        buffers = cost.buffers + comm_buffers + _zenflow_buffers(units, config)
        events, unknown = self._recorded(config)
        checkpoints = sum(event.sent for event in events if event.kind is EventKind.OFFLOAD)
        device = state.device + buffers + cost.activations
        host = in_memory + cost.peak_staging + checkpoints
        if not cluster.on_gpus:
            device, host = 0, device + in_memory
        return Row(
            setting,
            state,
            buffers,
            None if unknown else cost.activations,
            cost.peak_buffers + comm_buffers,
            cost.peak_staging,
            spare,
            Needs(device, host * cluster.per_node, state.disk * cluster.per_node),
            self._traffic(config, cost),
            *self._time(setting, cost),
            checkpoints,
        )

    def _footprint(self, setting: Setting) -> Footprint:
        if (key := (self.job.cluster, setting)) not in self._footprints:
            config, is_host = self._config(setting), not self.job.cluster.on_gpus
            plan, topology = self._plan(config).plan, self._topology(config, 0)
            optimizer = self.optimizer(setting.stage)
            found = footprint(plan, config, topology, *optimizer, is_host, in_blocks=False)
            self._footprints[key] = found
        return self._footprints[key]

    def _time(self, setting: Setting, cost: StepCost) -> tuple[StepTime | None, str | None]:
        """Return the time of a step, or else the rate that it lacks, if that is the cause."""
        config = self._config(setting)
        events, unknown = self._recorded(config)
        if self.job.rates is None or unknown:
            return None, None
        if (size := expert_size(config)) not in self._timers:
            self._timers[size] = StepTimer(self.job.rates, events)
        node = [self._topology(config, rank) for rank in range(self.job.cluster.per_node)]
        try:
            return self._timers[size].time(cost, self._engine_work(setting, config), node), None
        except UnknownRate as rate:
            return None, str(rate)

    def _engine_work(self, setting: Setting, config: Config) -> EngineWork:
        stage, on_gpus = setting.stage, self.job.cluster.on_gpus
        trained = Counter[int]()  # bytes, by the number of shards
        for unit, ranks in self._units(config):
            trained[ranks.shard.size] += unit.numel * unit.dtype.itemsize * unit.trainable
        whole, batches = trained.total(), self.sizes.accumulation
        shard = sum(nbytes // shards for shards, nbytes in trained.items())
        # Each gradient is copied to its unit's buffer. A later micro-batch's is added there
        # instead, or from stage 2 on, is added to the shard after its reduction.
        collected = 2 * whole + (whole if stage < 2 else 3 * shard) * (batches - 1) // batches
        state = {
            where: contents[Content.MASTERS] + contents[Content.OPTIMIZER_STATE]
            for where, contents in self._footprint(setting).items()
        }
        total = sum(state.values())
        offloaded = sum(n for where, n in state.items() if where.kind != "device") * on_gpus
        # The norm and the update each read the gradient. Weights and state are read and written.
        moved = 4 * shard + 2 * total
        on_host = moved * offloaded // max(total, 1)
        overlaps = not on_host or bool(overlapped(config, self.optimizer(stage)[0], not on_gpus))
        return EngineWork(stage, collected, moved - on_host, on_host, overlaps)

    def _spares(self, config: Config, topology: Topology, state: ModelState) -> PlannedSpares:
        cluster, optimizer = self.job.cluster, self.optimizer(config.zero_optimization.stage)
        free = max((cluster.disk_space or math.inf) - state.disk * cluster.per_node, 0)
        plan = self._plan(config).plan
        return plan_spares(plan, config, topology, *optimizer, not cluster.on_gpus, free)

    def _simulate(self, config: Config, topology: Topology, spares: PlannedSpares) -> StepCost:
        """Simulate a step. A deep model runs twice instead, with one middle block and with none.

        The difference in traffic is that of one block, and is added for each that was left out.
        """
        plan, zero = self._plan(config), config.zero_optimization
        (updater, tensors), on_gpus = self.optimizer(zero.stage), self.job.cluster.on_gpus
        kinds = overlapped(config, updater, not on_gpus)
        optimizer = SimulatedOptimizer(tensors, updater.state_dtype, kinds, spares.nbytes)
        simulator = partial(Simulator, plan, config, topology, on_gpus, optimizer)
        runs = (middle_blocks(run, plan.plan, zero) for run in self.model.repeats)
        blocks: list[list[str]] = max(runs, key=len, default=[])
        if spares.are_partial and not config.gradient_clipping:
            blocks = []  # those with spares move other bytes than those without
        events = self._recorded(config)[0]
        cost = simulator({*chain(*blocks[1:])}).run(events)
        if blocks:
            shorter = simulator({*chain(*blocks)}).run(events)
            cost = cost.extended(shorter, len(blocks) - 1)
        return cost

    def _recorded(self, config: Config) -> tuple[list[OpEvent], str | None]:
        """Return a micro-batch's events, and why they are only assumed, if they are."""
        if (size := expert_size(config)) not in self._recordings:
            self._plan(config)  # which refuses a size that does not suit the cluster
            self._recordings[size] = self._record(config)
        return self._recordings[size]

    def _record(self, config: Config) -> tuple[list[OpEvent], str | None]:
        try:
            return record(self.model, self.job, config, self.micro_batch), None
        except UnknownActivations as reason:
            module = self.model.module
            return assumed_events(module, dict(module.named_parameters())), str(reason)

    def _config(self, setting: Setting) -> Config:
        with quietly():  # about keys that are meant for another stage
            return load_config(config_for(self.job.base, setting, "swap") | self._batches)

    def _plan(self, config: Config) -> ModelPlan:
        if (key := (config.zero_optimization.stage == 3, expert_size(config))) not in self._plans:
            module, mesh = self.model.module, self._unsliced(config)
            split = placements_of(find_split_layers(module, config, mesh))
            self._plans[key] = plan_model(
                module, config, module.parameters(), needs_values=False, placements=split
            )
        return self._plans[key]

    def _unsliced(self, config: Config) -> Mesh:
        """Return the mesh without its sequence groups, which change no parameter's place."""
        return replace(self._topology(config, 0).mesh, sequence_groups=())

    def _units(self, config: Config) -> list[tuple[UnitPlan, Topology]]:
        """Return each unit as the first rank computes with it, and the ranks that have the same."""
        topology, zero = self._topology(config, 0), config.zero_optimization
        return [as_computed(unit, topology, zero) for unit in self._plan(config).plan.units]

    def _topology(self, config: Config, rank: int) -> Topology:
        cluster = self.job.cluster
        key = cluster, config.zero_optimization.stage, config.sequence_parallel_size, rank
        if key not in self._topologies:
            nodes = [other // cluster.per_node for other in range(cluster.ranks)]
            ring = cluster.on_gpus or config.zeroimpl.collectives == "stock"
            self._topologies[key] = Topology(config, rank, nodes, ring)
        return self._topologies[key]

    def _traffic(self, config: Config, cost: StepCost) -> Traffic:
        ranks = range(self.job.cluster.per_node)
        node = [cost.sent(self._topology(config, rank)) for rank in ranks]
        internode = sum(sent.internode for of_rank in node for sent in of_rank)
        (gathered, reduced, exchanged), moved = node[0], cost.counts
        network = gathered.total, reduced.total, internode
        exchanges = max(expert_size(config), config.sequence_parallel_size) > 1
        tokens = None if exchanges and self._recorded(config)[1] else exchanged.total
        copied = moved["host"] + moved["offload"] + moved["reload"]
        return Traffic(*network, copied, moved["read"], moved["written"], tokens)


def _updater_of_class(name: str, params: list[nn.Parameter], config: Config) -> Updater:
    """Build an optimizer with its default options, as a script would pass it."""
    module, _, attribute = name.rpartition(".")
    remedy = "give an installed class in full, such as bitsandbytes.optim.AdamW8bit"
    if not module:
        raise ConfigError(f"--optimizer: {name} lacks its module; {remedy}")
    try:
        kind = getattr(
            require(module, name) if module in _EXTRAS else import_module(module), attribute
        )
    except (ImportError, AttributeError, ValueError, TypeError) as error:
        raise ConfigError(f"--optimizer: {name} was not found ({brief(error)}); {remedy}") from None
    if not (isinstance(kind, type) and issubclass(kind, Optimizer)):
        raise ConfigError(f"--optimizer: {name} is no subclass of torch.optim.Optimizer; give one")
    if issubclass(kind, torch.optim.Muon | MuonWithAuxAdam):
        raise ConfigError(
            f"--optimizer: {name} needs the parameters sorted into groups; "
            """give --config '{"optimizer": {"type": "Muon"}}' instead"""
        )
    try:
        return updater_for(cast(Any, kind)(params), config, _CPU)
    except (TypeError, ValueError) as error:
        raise ConfigError(f"--optimizer: {name} cannot run with its defaults: {error}") from None


def _comm_stream_bytes(unit: UnitPlan, topology: Topology) -> int:
    """Bound the buffers of hierarchical collectives: one unit for gathers, two for reductions."""
    gathers = topology.hierarchical or topology.quantizes_weights
    reductions = topology.hierarchical or topology.quantizes_across or topology.quantizes_replicas
    hybrid = topology.shard.size > 1 and topology.replicate.size > 1 and not topology.shard.ring
    if not (units := gathers + max(2 * reductions, hybrid)):
        return 0
    return units * unit.layout(topology).numel * unit.dtype.itemsize


def _zenflow_buffers(units: list[tuple[UnitPlan, Topology]], config: Config) -> int:
    """Count the indices of ZenFlow's selected elements, and their gradients."""
    if (zenflow := config.zero_optimization.zenflow) is None:
        return 0
    return sum(
        mean_selected(unit, zenflow.topk_ratio, topology.shard.size)
        * (torch.int32.itemsize + unit.dtype.itemsize)
        for unit, topology in units
        if unit.trainable
    )
