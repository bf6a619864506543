"""What an engine would hold and send, from the plan alone. The model may be on the meta device."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from zeroimpl.config import Config, ConfigSource
from zeroimpl.distributed.codecs import is_quantizable
from zeroimpl.distributed.topology import Route, Sent, Topology
from zeroimpl.engine.ranks import choose_ranks, connect
from zeroimpl.engine.startup import EngineArguments, OptimizerArgument, lay_out
from zeroimpl.sharding.extensions import NONE, Extensions
from zeroimpl.sharding.gradients.gradient import early_reductions, gradient_storage
from zeroimpl.sharding.plan import Plan, UnitPlan
from zeroimpl.sharding.precision import gradient_dtypes
from zeroimpl.storage.shard import Content


@dataclass(frozen=True)
class Forecast:
    """For one rank. Bytes are named as in `engine.memory()` and, for one step, `engine.stats()`."""

    plan: Plan
    shards: dict[str, int]
    """The elements of each unit's shard, by the name of the unit."""
    weights: int
    gradients: int
    optimizer: int
    gather_bytes: int
    reduce_bytes: int
    internode_bytes: int


def forecast(
    model: nn.Module,
    config: ConfigSource = None,
    *,
    optimizer: OptimizerArgument = None,
    process_group: dist.ProcessGroup | None = None,
    device_mesh: DeviceMesh | None = None,
    mpu: Any = None,
    extensions: Extensions | None = None,
) -> Forecast:
    """Plan as `ZeroEngine` would on this rank, and shard nothing. Call it on every rank.

    Without an optimizer here or in the config, it assumes Adam. The traffic is that of a model
    that calls each module once, in the order of their definition, and it leaves out what an
    optimizer sends itself.
    """
    ranks = choose_ranks(process_group, device_mesh, mpu)
    device, passes, config_of = connect(config, ranks.group)
    settings, extensions = config_of(), NONE if extensions is None else extensions
    request = EngineArguments(model, config, optimizer, None, model.parameters(), extensions)
    laid = lay_out(request, settings, passes.control, device, ranks.grid, needs_values=False)
    plan, topology = laid.model_plan.plan, laid.topology
    stored = sum(laid.footprint.values(), Counter[Content]())
    batches = settings.batch_sizes(passes.control.size).accumulation

    gathered = reduced = Sent()
    trained = (gradient_storage(settings, u.dtype, topology) for u in plan.units if u.trainable)
    early = settings.zero_optimization.stage < 2 and any(s.reduces_early for s in trained)
    complete = 1 + early * early_reductions(batches)
    for unit in plan.units:
        gathers = batches * _gathers_per_batch(unit, plan, model)
        gathered += _gather_traffic(unit, topology, gathers)
        reduced += _reduce_traffic(unit, topology, settings, batches, complete)
    return Forecast(
        plan,
        shards={unit.name: unit.layout(topology).shard_numel for unit in plan.units},
        weights=stored[Content.WEIGHTS],
        gradients=stored[Content.GRADIENTS],
        optimizer=stored[Content.MASTERS] + stored[Content.OPTIMIZER_STATE],
        gather_bytes=gathered.total,
        reduce_bytes=reduced.total,
        internode_bytes=gathered.internode + reduced.internode,
    )


def _gathers_per_batch(unit: UnitPlan, plan: Plan, model: nn.Module) -> int:
    """Backward gathers a unit again, unless it has stayed or is only looked up in."""
    stays = unit.tied or (unit is plan.units[-1] and not any(other.tied for other in plan.units))
    modules = (model.get_submodule(path) for path in unit.modules)
    return 1 if stays or all(isinstance(module, nn.Embedding) for module in modules) else 2


def _gather_traffic(unit: UnitPlan, topology: Topology, gathers: int) -> Sent:
    numel, itemsize = unit.layout(topology).numel, unit.dtype.itemsize
    if unit.persistent:
        return topology.gather(numel, itemsize, Route.EXACT) * unit.trainable
    quantized = topology.quantizes_weights and is_quantizable(unit.dtype)
    first = topology.gather(numel, itemsize, Route.QUANTIZED if quantized else Route.EXACT)
    if topology.secondary is None:
        return first * gathers
    again = topology.gather(numel, itemsize, Route.SECONDARY)
    return first + again * (gathers - 1) if unit.trainable else again * gathers


def _reduce_traffic(
    unit: UnitPlan, topology: Topology, config: Config, batches: int, complete: int
) -> Sent:
    """`complete` is the number of reductions in a step that include the replicas."""
    if not unit.trainable:
        return Sent()
    wire = gradient_dtypes(config, unit.dtype)[1]
    shape = unit.layout(topology).numel, wire.itemsize, is_quantizable(wire)
    early = batches - 1 if config.zero_optimization.stage >= 2 else 0
    within = topology.reduce(*shape, replicas=False) * early
    return within + topology.reduce(*shape, replicas=True) * complete
