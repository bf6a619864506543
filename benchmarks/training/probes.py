"""zeroimpl with one part switched off, so that `overhead` can time that part by subtraction.

No config does this, so these functions patch zeroimpl's internals. A patch raises if its target has
been renamed, and the tests run each of them.
"""

from contextlib import ExitStack
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from torch import nn

from benchmarks.training.contestants import (
    Contestant,
    EngineStep,
    Step,
    engine_config,
    with_zeroimpl,
)
from benchmarks.training.workloads import Workload


def with_votes_only(model: nn.Module, workload: Workload) -> Step:
    """Stage 3 with every hook and vote, but no collective: each rank is its own shard group."""
    from zeroimpl.distributed.context import CommContext
    from zeroimpl.distributed.topology import Topology
    from zeroimpl.metrics.timeline import Timeline

    def one_rank_topology(control: Any, device: Any, config: Any, *others: Any) -> Topology:
        return Topology(config, 0, ["here"], ring=False)

    def one_rank_context(control: Any, *others: Any) -> CommContext:
        return CommContext(SimpleNamespace(size=1, timeline=Timeline()), *others)

    with (
        mock.patch("zeroimpl.engine.startup.topology_of", one_rank_topology),
        mock.patch("zeroimpl.sharding.runtime.CommContext", one_rank_context),
    ):
        return with_zeroimpl(model, workload, stage=3)


def with_no_safety(model: nn.Module, workload: Workload) -> Step:
    """Stage 2 with each rank on its own: no vote, no watchdog, and no weight is ever released.

    The ranks exchange one message a step, as any runtime must for the gradient's norm.
    """
    import zeroimpl
    from zeroimpl.distributed.control_group import ControlGroup

    alone, _ = dist.new_subgroups(1)
    engine = zeroimpl.ZeroEngine(model, engine_config(workload, stage=2), process_group=alone)
    control = ControlGroup(dist.group.WORLD, timeout=600)

    class StepWithOneMessage(EngineStep):
        def __call__(self, batch: torch.Tensor) -> torch.Tensor:
            loss = super().__call__(batch)
            control.exchange(None)
            return loss

    return StepWithOneMessage(engine, workload)


def with_torchs_fake_collectives(model: nn.Module, workload: Workload, **options: Any) -> Step:
    """Stage 3 on a fake process group, paying for torch's collectives as its peers must.

    Left to itself, zeroimpl notices that the group is fake and does not call them.
    """
    from zeroimpl.distributed.collectives import FakeCollectives, Transfer

    class ThroughTorch(FakeCollectives):
        def all_gather(self, full: torch.Tensor) -> Transfer:
            dist.all_gather_single(full, self.own_slice(full), async_op=True).wait()
            return Transfer()

        def reduce_scatter(self, full: torch.Tensor, scratch: Any) -> Transfer:
            dist.reduce_scatter_single(self.own_slice(full), full, async_op=True).wait()
            return super().reduce_scatter(full, scratch)

    with mock.patch("zeroimpl.distributed.context.FakeCollectives", ThroughTorch):
        return with_zeroimpl(model, workload, stage=3, **options)


def without_timeline() -> ExitStack:
    """Until the returned context exits, stub out what the timeline does even with tracing off."""
    from zeroimpl.metrics.timeline import UNWATCHED, Flight, Timeline

    stubs = {
        (Timeline, "is_watched"): False,
        (Timeline, "span"): lambda *_: UNWATCHED,
        (Timeline, "wait"): lambda *args: args[-1](),
        (Flight, "recorded"): lambda _, start: start,
        (Flight, "wait"): lambda _, finish: finish(),
    }
    with ExitStack() as stack:
        for (owner, name), stub in stubs.items():
            stack.enter_context(mock.patch.object(owner, name, stub))
        return stack.pop_all()


PROBES = {
    "votes-only": Contestant("zeroimpl, votes only", with_votes_only, "zeroimpl", trains=False),
    "no-safety": Contestant("zeroimpl, each rank alone", with_no_safety, "zeroimpl", trains=False),
}
