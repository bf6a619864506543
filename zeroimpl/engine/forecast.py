"""`forecast`: what an engine would hold and send. The model may be on the meta device."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from zeroimpl.config import ConfigSource
from zeroimpl.engine.ranks import choose_ranks, connect
from zeroimpl.engine.simulation.events import assumed_events
from zeroimpl.engine.simulation.simulator import Simulator
from zeroimpl.engine.startup import EngineArguments, OptimizerArgument, plan_engine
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

    Without an optimizer here or in the config, it assumes Adam. The traffic is counted in a
    simulated step of a model that calls each module once, in the order of their definition. It
    leaves out what an optimizer sends itself.
    """
    ranks = choose_ranks(process_group, device_mesh, mpu)
    device, passes, config_of = connect(config, ranks.group)
    settings, extensions = config_of(), NONE if extensions is None else extensions
    arguments = EngineArguments(model, config, optimizer, None, model.parameters(), extensions)
    planned = plan_engine(
        arguments, settings, passes.control, device, ranks.grid, needs_values=False
    )
    plan, topology = planned.model_plan.plan, planned.topology
    stored = sum(planned.footprint.values(), Counter[Content]())
    simulator = Simulator(planned.model_plan, settings, topology, on_gpu=not device.is_host)
    gathered, reduced = simulator.run(assumed_events(model, planned.model_plan.named)).sent(
        topology
    )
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
