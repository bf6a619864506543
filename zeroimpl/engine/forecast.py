"""`forecast`: what an engine would hold and send. The model may be on the meta device."""

import math
from collections import Counter
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from zeroimpl.config import ConfigSource
from zeroimpl.distributed.mesh import SEQUENCE
from zeroimpl.distributed.topology import Sent
from zeroimpl.engine.ranks import choose_ranks, connect
from zeroimpl.engine.simulation.events import assumed_events
from zeroimpl.engine.simulation.simulator import SimulatedOptimizer, Simulator
from zeroimpl.engine.startup import EngineArguments, EnginePlan, OptimizerArgument, plan_engine
from zeroimpl.monitor.capacity import overlapped, plan_spares
from zeroimpl.parallel.sequence.finding import find_decoders
from zeroimpl.parallel.sequence.traffic import sent_by_blocks
from zeroimpl.sharding.extensions import NONE, Extensions
from zeroimpl.sharding.plan import Plan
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
    spare: int = 0
    """For an overlapped update that does not clip. A disk with little free space holds fewer."""
    peak_staging: int = 0
    """An upper bound, since the real peak depends on timing."""
    model_bytes: int = 0
    """The `routed_tokens`, if they spread evenly over the split experts, and a sliced batch's."""


def forecast(
    model: nn.Module,
    config: ConfigSource = None,
    *,
    optimizer: OptimizerArgument = None,
    process_group: dist.ProcessGroup | None = None,
    device_mesh: DeviceMesh | None = None,
    mpu: Any = None,
    extensions: Extensions | None = None,
    routed_tokens: int = 0,
    batch_shape: tuple[int, int] | None = None,
) -> Forecast:
    """Plan as `ZeroEngine` would on this rank, and shard nothing. Call it on every rank.

    Without an optimizer here or in the config, it assumes Adam. The traffic is counted in a
    simulated step of a model that calls each module once, in the order of their definition. It
    leaves out what an optimizer sends itself.

    Args:
        routed_tokens: a rank's tokens in a micro-batch, times the experts that each chooses.
            Without it, the traffic leaves out the tokens that go to split experts.
        batch_shape: the sequences and the tokens of the micro-batch that a sequence group shares.
            Without it, the traffic leaves out that group's all-to-alls.
    """
    if not isinstance(routed_tokens, int) or routed_tokens < 0:
        raise ValueError(f"routed_tokens must be a whole number from 0, not {routed_tokens!r}.")
    if batch_shape is not None and not _is_shape(batch_shape):
        raise ValueError(f"batch_shape must be (sequences, tokens), not {batch_shape!r}.")
    ranks = choose_ranks(process_group, device_mesh, mpu)
    device, passes, config_of = connect(config, ranks.group)
    settings, extensions = ranks.settle(config_of()), NONE if extensions is None else extensions
    arguments = EngineArguments(model, config, optimizer, None, model.parameters(), extensions)
    planned = plan_engine(
        arguments, settings, passes.control, device, ranks.mesh(), needs_values=False
    )
    plan, topology = planned.model_plan.plan, planned.topology
    stored = sum(planned.footprint.values(), Counter[Content]())
    updater, tensors, is_host = planned.updater, planned.state_tensors, device.is_host
    free = math.inf if extensions.store is None else None  # a custom store does not tell
    spares = plan_spares(plan, settings, topology, updater, tensors, is_host, free).nbytes
    dtype = updater.state_dtype if updater else None
    stepping = SimulatedOptimizer(tensors, dtype, overlapped(settings, updater, is_host), spares)
    simulator = Simulator(planned.model_plan, settings, topology, not is_host, stepping)
    sent = _sent_by_layer(planned, routed_tokens)
    cost = simulator.run(assumed_events(model, planned.model_plan.named, sent))
    gathered, reduced, exchanged = cost.sent(topology)
    if batch_shape is not None and topology.mesh.sequence_size > 1:
        micro_batches = settings.batch_sizes(topology.everyone.size).accumulation
        exchanged += _sent_in_sequence_group(model, planned, *batch_shape) * micro_batches
    return Forecast(
        plan,
        shards={unit.name: unit.layout(topology).shard_numel for unit in plan.units},
        weights=stored[Content.WEIGHTS],
        gradients=stored[Content.GRADIENTS],
        optimizer=stored[Content.MASTERS] + stored[Content.OPTIMIZER_STATE],
        gather_bytes=gathered.total,
        reduce_bytes=reduced.total,
        internode_bytes=gathered.internode + reduced.internode + exchanged.internode,
        spare=sum(spares.values()),
        peak_staging=cost.peak_staging,
        model_bytes=exchanged.total,
    )


def _is_shape(given: Any) -> bool:
    is_pair = isinstance(given, tuple | list) and len(given) == 2
    return is_pair and all(isinstance(size, int) and size > 0 for size in given)


def _sent_in_sequence_group(model: nn.Module, planned: EnginePlan, batch: int, length: int) -> Sent:
    """Return a micro-batch's bytes. Activations are taken to have the embeddings' dtype."""
    mesh, named = planned.topology.mesh, planned.model_plan.named
    group, _ = planned.topology.model_groups(SEQUENCE, mesh.sequence_size)
    if not (decoders := find_decoders(model)):
        raise ValueError(
            "batch_shape: the traffic is known only for the attention of Transformers' models, "
            f"and {type(model).__name__} has none. Leave it out."
        )
    if length < group.size:  # which the engine does not slice
        return Sent()
    itemsizes = {
        named[parameter.name]: unit.dtype.itemsize
        for unit in planned.model_plan.plan.units
        for parameter in unit.parameters
        if unit.dtype.is_floating_point
    }
    loss = group.uneven([torch.float32.itemsize] * group.size)  # which is gathered, and returned
    sent = Sent() if mesh.script_slices else loss * 2
    for decoder in decoders:
        itemsize = itemsizes.get(decoder.module.get_input_embeddings().weight, 4)
        sent += sent_by_blocks(decoder, group, batch, length) * itemsize
    return sent


def _sent_by_layer(planned: EnginePlan, rows: int) -> dict[str, int]:
    """Return the bytes of one exchange of each split layer, whose rows have its weights' dtype."""
    widths = {
        placement.module: layer.token_width
        for layer in planned.split_layers
        for placement in layer.placements.values()
    }
    return {
        at.module: rows * widths[at.module] * unit.dtype.itemsize * (at.ways - 1) // at.ways
        for unit in planned.model_plan.plan.units
        if (at := unit.placement) is not None
    }
