"""Building an engine's parts.

    connect     find the other ranks
    check       plan the model and the optimizer, and compare the result across ranks
    shard       `Runtime.adopt` moves each parameter into a unit

Every check comes before the first parameter is moved, so a model that is refused still works. An
error on one rank is one on all.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.optim import Adam, AdamW, Optimizer

from zeroimpl.config import BatchSizes, Config, ConfigError, ConfigSource, read_config
from zeroimpl.config.findings import Findings
from zeroimpl.config.load import examine
from zeroimpl.config.overlap import why_no_worker
from zeroimpl.config.zenflow import accumulation_warning
from zeroimpl.device.cores import plan_cores
from zeroimpl.device.device import Device
from zeroimpl.distributed.codecs import Codecs
from zeroimpl.distributed.context import topology_of
from zeroimpl.distributed.control_group import ControlGroup
from zeroimpl.distributed.mesh import Mesh
from zeroimpl.distributed.topology import Topology
from zeroimpl.engine.buffers import broadcast_buffers, buffer_facts, place_the_rest
from zeroimpl.engine.cpu_gradients import hook_cpu_gradients
from zeroimpl.engine.ranks import EngineRanks, connect
from zeroimpl.engine.state_dict_hooks import hook_loading
from zeroimpl.engine.tiled_layers import tile
from zeroimpl.engine.validation import all_problems_at_once
from zeroimpl.monitor.capacity import Footprint, footprint, reserve_capacity
from zeroimpl.monitor.memory import MemoryTracker
from zeroimpl.monitor.monitor import Monitor, Phase
from zeroimpl.monitor.reporter import Reporter, ReportOutputs, open_report_outputs
from zeroimpl.monitor.tracer import Tracer, check_writable
from zeroimpl.optim.factory import build_optimizer, choose_scheduler, updater_for
from zeroimpl.optim.foreign.combined import combine
from zeroimpl.optim.foreign.elementwise import count_state_tensors
from zeroimpl.optim.loss_scale import LossScale
from zeroimpl.optim.norm import ModelParallel
from zeroimpl.optim.optimizers.muon import mark_for_muon
from zeroimpl.optim.optimizers.prodigy import ProdigyUpdater
from zeroimpl.optim.overlap.update import check_overlap
from zeroimpl.optim.sharded_optimizer import ShardedOptimizer
from zeroimpl.optim.step import Stepper
from zeroimpl.optim.ties import refuse_ties
from zeroimpl.optim.updaters import Updater
from zeroimpl.optim.zenflow import ZenFlowUpdater
from zeroimpl.parallel.sequence.splitting import with_slicing_script
from zeroimpl.parallel.splits import SplitLayer, find_split_layers, placements_of
from zeroimpl.parallel.ulysses import groups
from zeroimpl.parallel.ulysses.slices import ScriptSlices
from zeroimpl.schedule.agreement import Facts, agree, flattened
from zeroimpl.schedule.auto_fence import keep_fenced
from zeroimpl.sharding.adapters import plain_parameters, plain_tensors
from zeroimpl.sharding.edit_check import check_all_edits, check_before_serving
from zeroimpl.sharding.encodings.choice import QUANTIZES_FROZEN, notes_on_split
from zeroimpl.sharding.encodings.float8_layers import unwrap_float8_weights
from zeroimpl.sharding.encodings.int8 import require_finite_codes
from zeroimpl.sharding.extensions import NONE, Extensions, check_extensions, codecs_of, given_in
from zeroimpl.sharding.model_plan import LEAF_MARK, ModelPlan, leaves, plan_model
from zeroimpl.sharding.parameters.info import param_info
from zeroimpl.sharding.precision import named_dtype
from zeroimpl.sharding.runtime import Runtime
from zeroimpl.sharding.split.placement import Placement
from zeroimpl.sharding.unit import Unit
from zeroimpl.tiling.layers import TiledLayers, find_tiled_layers

_ABSOLUTE_RATES = {"warmup_max_lr", "cycle_max_lr", "lr_range_test_min_lr", "max_lr"}
"""With any of these arguments, a scheduler overwrites the optimizer's own rate."""

Optimizers = Optimizer | Sequence[Optimizer]
OptimizerArgument = Optimizers | Callable[[Any], Optimizers] | None


@dataclass
class EngineArguments:
    """The arguments of `ZeroEngine`."""

    model: nn.Module
    config: ConfigSource
    optimizer: OptimizerArgument
    lr_scheduler: Any
    model_parameters: Iterable[Any] | None
    extensions: Extensions = NONE


@dataclass
class EngineParts:
    """What `start` has built, and `ZeroEngine` owns."""

    config: Config
    sizes: BatchSizes
    runtime: Runtime
    stepper: Stepper | None
    lr_scheduler: Any
    autocast_dtype: torch.dtype | None
    original_devices: dict[torch.Tensor, torch.device]
    monitor: Monitor
    tracer: Tracer
    model_parallel: ModelParallel | None
    slices: ScriptSlices | None


@dataclass
class EnginePlan:
    """What follows from the arguments, before the value of any weight is read."""

    topology: Topology
    model_plan: ModelPlan
    updater: Updater | None
    state_tensors: int
    """How many tensors the optimizer keeps for each parameter."""
    footprint: Footprint
    codecs: Codecs
    split_layers: list[SplitLayer]
    tiled_layers: TiledLayers


@dataclass
class _Checked:
    config: Config
    sizes: BatchSizes
    planned: EnginePlan
    lr_scheduler: Any
    outputs: ReportOutputs | None
    slices: ScriptSlices | None


class StartupObserver:
    """Sees every engine of this process being built. `zeroimpl tune` sets `observer` to its own."""

    def edit_arguments(self, arguments: EngineArguments) -> EngineArguments:
        return arguments

    def planned(
        self, config: Config, planned: EnginePlan, plan: Callable[[Config], EnginePlan]
    ) -> None:
        """Called before any memory is allocated. `plan` plans the model for another config."""

    def started(self, parts: EngineParts) -> None:
        """Called once the model is sharded."""

    def failed(self, error: BaseException) -> None:
        """Called with each error that leaves the engine's start-up, forward, backward or step."""


observer = StartupObserver()


def start(arguments: EngineArguments, ranks: EngineRanks) -> EngineParts:
    """Check, plan and shard. Call it on all ranks."""
    arguments = observer.edit_arguments(arguments)
    device, passes, config_of = connect(arguments.config, ranks.group)

    def check() -> tuple[_Checked, Facts]:
        own = arguments.optimizer is not None, arguments.lr_scheduler is not None
        with all_problems_at_once(arguments.config, passes.control.size, ranks.settle, *own):
            return _check(arguments, ranks.settle(config_of()), passes.control, device, ranks)

    checked = agree(passes, "building the engine", check)
    model, config, planned = arguments.model, checked.config, checked.planned
    updater, model_parallel = planned.updater, ranks.model_parallel(config)
    tensors = (*plain_parameters(model), *model.buffers())
    devices = {t: t.device for t in tensors}
    for param in model.parameters():  # one that is sharded already goes back to the host
        plain = [part for _, part in plain_tensors(param)]
        if any(map(param_info, plain)):
            devices.update(dict.fromkeys(plain, torch.device("cpu")))
    _check_earlier_edits(model)

    runtime = Runtime(
        passes, device, config, planned.topology, None, arguments.extensions, planned.codecs
    )
    reserve_capacity(runtime, planned.footprint, planned.model_plan.named.values())
    tracker = MemoryTracker(runtime, config, planned.footprint)
    tracker.on_error = observer.failed
    with Phase("start-up", tracker):
        runtime.adopt(model, planned.model_plan.plan, planned.model_plan.named)
        place_the_rest(model, config, device)
        runtime.other_hooks.update(tile(planned.tiled_layers, config.zeroimpl.tiling))
        for layer in planned.split_layers:
            layer.apply(runtime)
        if checked.slices is not None:
            checked.slices.apply(runtime, model, config)
    groups.register(runtime, model_parallel.passes.control.size if model_parallel else 1)
    if runtime.has_split_layers() and checked.slices is None and not passes.control.is_fake:
        runtime.other_hooks[model, "fences"] = keep_fenced(passes, runtime.number)
        passes.schedule.before_serving = partial(check_before_serving, passes)
    hook_loading(runtime, model)
    hook_cpu_gradients(model, runtime)
    for module in leaves(model, config).values():
        vars(module)[LEAF_MARK] = True  # for `z3_leaf_module`
    passes.barrier("building the engine")
    broadcast_buffers(model, runtime)

    autocast_dtype = None
    if config.torch_autocast.enabled:
        default = torch.get_autocast_dtype(device.where.type)
        autocast_dtype = named_dtype(config.torch_autocast.dtype) or default
    stepper = None
    if updater is not None:
        scaled = config.fp16.enabled or autocast_dtype == torch.float16
        scale = LossScale(config.fp16.model_copy(update={"enabled": scaled}))
        placements = placements_of(planned.split_layers)
        adopt = _LateAdoption(runtime, model, config, updater, placements)
        if why_no_worker(config) is None:
            runtime.resources.cores = plan_cores(config, device, passes.control)
        stepper = Stepper(runtime, updater, config, scale, adopt)
        stepper.norm.model_parallel = model_parallel
        if isinstance(updater, ZenFlowUpdater):
            updater.model_parallel = model_parallel
    outputs, overlap = checked.outputs, stepper.overlap if stepper else None
    monitor = Monitor(tracker, outputs and Reporter(config, outputs, runtime, tracker, overlap))
    parts = EngineParts(
        config,
        checked.sizes,
        runtime,
        stepper,
        checked.lr_scheduler,
        autocast_dtype,
        devices,
        monitor,
        Tracer(runtime, config, stepper),
        model_parallel,
        checked.slices,
    )
    observer.started(parts)
    return parts


def plan_engine(
    arguments: EngineArguments,
    config: Config,
    control: ControlGroup,
    device: Device,
    given: Mesh | None,
    needs_values: bool = True,
) -> EnginePlan:
    """Work out the groups of ranks, the units, the optimizer and the memory that they need."""
    model = arguments.model
    if not isinstance(model, nn.Module):
        raise TypeError(f"The model must be an nn.Module, not a {type(model).__name__}.")
    unwrap_float8_weights(model)
    check_extensions(extensions := arguments.extensions, config)
    codecs = codecs_of(extensions, device.where)
    given = with_slicing_script(given, model, config, control.size)
    topology = topology_of(control, device, config, given, codecs)
    Findings(warnings=list(topology.notes)).report()
    for module in model.modules():  # the layers of `zeroimpl.linear` have settings for the engine
        if (check := getattr(type(module), "_check_zeroimpl_engine", None)) is not None:
            check(module, config, topology.shard.size)
    optimizer = _optimizer(arguments, config, will_train=needs_values)
    if control.size > 1:
        _refuse_max_norm(model, optimizer)
    updater, state_tensors = None, 0
    if optimizer is not None:
        # A config builds one of torch's own Adams only where it says so, with `torch_adam`.
        as_given = arguments.optimizer is None and type(optimizer) in (Adam, AdamW)
        updater = updater_for(optimizer, config, device.where, as_given)
        check_overlap(updater, config, device.is_host)
        state_tensors = count_state_tensors(updater, device.where)
    split_layers, trained = find_split_layers(model, config, topology.mesh), _optimized(optimizer)
    placements = placements_of(split_layers)
    found = plan_model(model, config, trained, None, needs_values, extensions, placements)
    if updater is not None:
        updater.check_plan(found.plan)
        if not updater.takes_ties:
            refuse_ties(updater.optimizer, found.ties)
    if config.zero_optimization.stage == 3:
        _note_unquantized(model, config, found)
    stored = footprint(found.plan, config, topology, updater, state_tensors, device.is_host)
    if extensions.store is not None and not any(where.kind == "disk" for where in stored):
        raise ConfigError(
            "zero_optimization.offload_param.max_in_cpu: rules out the store extension, since all "
            "shards stay in memory; lower it, or offload an optimizer's state"
        )
    if config.aio.use_gds and config.uses_nvme() and all(where.kind != "disk" for where in stored):
        note = "aio.use_gds: has no effect: all shards stay in memory; see offload_param.max_in_cpu"
        Findings(warnings=[note]).report()
    tiled = find_tiled_layers(model, config.zeroimpl.tiling, placements)
    return EnginePlan(topology, found, updater, state_tensors, stored, codecs, split_layers, tiled)


def _check(
    arguments: EngineArguments,
    config: Config,
    control: ControlGroup,
    device: Device,
    ranks: EngineRanks,
) -> tuple[_Checked, Facts]:
    """Run this rank's checks, and return the facts that must be the same on all ranks."""
    sizes, zenflow = config.batch_sizes(control.size), config.zero_optimization.zenflow
    if zenflow is not None and sizes.accumulation > 1 and not config.gradient_accumulation_steps:
        note = f"zero_optimization.zenflow: {accumulation_warning(sizes.accumulation)}"
        Findings(warnings=[note]).report()
    model, mesh = arguments.model, ranks.mesh()
    planned = plan_engine(arguments, config, control, device, mesh)
    slices = ScriptSlices.if_any(model, planned.topology.mesh, control)
    require_finite_codes(planned.model_plan.plan, planned.model_plan.named, control.rank)
    optimizer = planned.updater.optimizer if planned.updater else None
    if isinstance(planned.updater, ProdigyUpdater) and ranks.model_group is not None:
        raise ValueError(
            "Prodigy's rate depends on sums over all parameters, so each part of a model that an "
            "mpu splits would get a rate of its own. Use another optimizer, such as AdamW."
        )
    built = replace(arguments, optimizer=optimizer)
    observer.planned(
        config,
        planned,
        lambda other: plan_engine(built, ranks.settle(other), control, device, mesh),
    )
    facts = {
        **dict(flattened(config.shared(), "config key ")),
        "the device mesh": str(planned.topology.mesh),
        "the extensions": str(list(given_in(arguments.extensions))),
        "the codecs": str(planned.codecs.packings()),
        "the optimizer": type(optimizer).__name__,
        "whether the optimizer's state has owners": str(
            planned.updater is not None and planned.updater.has_owners
        ),
        **dict(buffer_facts(model)),
        **dict(planned.model_plan.facts()),
    }
    names = {param: name for name, param in planned.model_plan.named.items()}
    for number, group in enumerate(optimizer.param_groups if optimizer else ()):
        members = (names[param] for param in group["params"] if param in names)  # not a wrapper
        facts[f"optimizer group {number}"] = str(sorted(members))
    scheduler = choose_scheduler(arguments.lr_scheduler, config, optimizer)
    reports = control.rank == 0 and (ranks.model_group is None or ranks.model_group.rank() == 0)
    outputs = open_report_outputs(config, model, optimizer is not None) if reports else None
    if control.rank == 0 and config.zeroimpl.trace.path:
        check_writable(Path(config.zeroimpl.trace.path))
    return _Checked(config, sizes, planned, scheduler, outputs, slices), facts


def _check_earlier_edits(model: nn.Module) -> None:
    """Check the parameters that `zero.Init` or another engine has sharded, before taking them."""
    units = dict.fromkeys(info.unit for p in plain_parameters(model) if (info := param_info(p)))
    for owner in dict.fromkeys(unit.owner for unit in units):
        check_all_edits(owner, "building the engine", (u for u in units if u.owner is owner))


def _note_unquantized(model: nn.Module, config: Config, found: ModelPlan) -> None:
    plans = {found.named[p.name]: p for unit in found.plan.units for p in unit.parameters}
    notes = notes_on_split(plans, model, config)
    wanted = config.zero_optimization.zero_quantized_nontrainable_weights
    if wanted and all(unit.encoding is not torch.int8 for unit in found.plan.units):
        note = (
            f"{QUANTIZES_FROZEN}: has no effect: no frozen floating-point matrix is sharded; "
            "freeze weights before building the engine"
        )
        notes.setdefault(QUANTIZES_FROZEN, note)
    Findings(warnings=list(notes.values())).report()


def _refuse_automatic_rate(config: Config, params: Sequence[Any]) -> None:
    """Refuse a rate of "auto" that would be used. The optimizer's default is not what was meant."""
    scheduled = config.scheduler is not None and _ABSOLUTE_RATES & config.scheduler.params.keys()
    if scheduled or all(isinstance(group, Mapping) and "lr" in group for group in params):
        return
    if "optimizer.params.lr" in examine(read_config(config))[1].automatic:
        raise ConfigError(
            'optimizer.params.lr: is "auto", which only Trainer and Accelerate fill in; give the '
            "learning rate as a number"
        )


def _refuse_max_norm(model: nn.Module, optimizer: Optimizer | None) -> None:
    """Refuse a trained table whose forward edits the rows that this rank's data looks up.

    A frozen one is allowed: the plan keeps it whole on every rank.
    """
    trained = {id(param) for param in _optimized(optimizer) if param.requires_grad}
    for name, module in model.named_modules():
        renorms = isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.max_norm is not None
        if renorms and id(module.weight) in trained:
            raise ValueError(
                f"{name or 'The model'} has a max_norm, so each rank rescales the rows of its own "
                "data in place, and the ranks would no longer hold one table. Remove max_norm, "
                "and rescale the looked-up rows instead."
            )


def _optimizer(arguments: EngineArguments, config: Config, will_train: bool) -> Optimizer | None:
    """Return the optimizer that was passed, or build one from a function or from the config."""
    given = arguments.optimizer
    listed, params = arguments.model_parameters, []
    if given is None or callable(given):
        params = list(arguments.model.parameters() if listed is None else listed)
    if given is not None:
        built = given(params) if callable(given) else given
        several = built if isinstance(built, list | tuple) and built else [built]
        return combine([_unused_optimizer(one) for one in several])
    if not params or (config.optimizer is None and listed is None):
        return None
    if config.optimizer is not None and config.optimizer.type.lower() == "muon":
        mark_for_muon(arguments.model)
    if will_train:
        _refuse_automatic_rate(config, params)
    return build_optimizer(config.optimizer, params)


def _unused_optimizer(given: object) -> Optimizer:
    if not isinstance(given, Optimizer):
        raise TypeError(
            "optimizer must be a torch.optim.Optimizer, a list of them, or a function that builds "
            f"one from the parameters, not a {type(given).__name__}."
        )
    if isinstance(given, ShardedOptimizer) or "zero_grad" in vars(given):
        raise ValueError(
            "This optimizer belongs to another engine, and holds only pieces of its state. "
            "Build a new optimizer, or call destroy() on that engine first."
        )
    return given


def _optimized(optimizer: Optimizer | None) -> list[nn.Parameter]:
    return [p for group in optimizer.param_groups for p in group["params"]] if optimizer else []


@dataclass
class _LateAdoption:
    """Shards parameters that became trainable after start-up, with the rest of their old units."""

    runtime: Runtime
    model: nn.Module
    config: Config
    updater: Updater
    placements: Mapping[nn.Parameter, Placement]

    def __call__(self, params: Sequence[nn.Parameter]) -> list[Unit]:
        def check() -> tuple[ModelPlan, Facts]:
            moving = set(params)
            for param in params:
                if (info := param_info(param)) is not None:
                    moving.update(info.unit.params)
            trained, extensions = _optimized(self.updater.optimizer), self.runtime.extensions
            found = plan_model(
                self.model, self.config, trained, moving, True, extensions, self.placements
            )
            self.updater.check_plan(found.plan)
            require_finite_codes(found.plan, found.named, self.runtime.passes.control.rank)
            return found, dict(found.facts())

        found = agree(self.runtime.passes, "sharding newly trainable parameters", check)
        units = self.runtime.adopt(self.model, found.plan, found.named)
        hook_loading(self.runtime, self.model)
        return units
