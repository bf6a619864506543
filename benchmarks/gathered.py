"""How much of a model a rank holds whole, which tells who really releases the weights."""

from typing import Any

from torch import nn

from benchmarks.contestants import Contestant, Step
from benchmarks.workloads import Workload


class Gathered:
    """zeroimpl's counters give its peak. The others are looked at as a forward of step 2 ends."""

    def __init__(
        self, model: nn.Module, step: Step, contestant: Contestant, workload: Workload
    ) -> None:
        self._workload = workload
        self._step: Any = step
        self._contestant = contestant
        self._shares: list[float] = []
        if contestant.package != "zeroimpl":
            self._hook = model.register_forward_hook(self._look)

    def _look(self, model: nn.Module, *_: object) -> None:
        sizes = [(getattr(p, "ds_numel", p.numel()), _is_whole(p)) for p in model.parameters()]
        self._shares.append(sum(n for n, whole in sizes if whole) / sum(n for n, _ in sizes))
        # DeepSpeed learns in its first step what to keep.
        if len(self._shares) > self._workload.accumulation:
            self._hook.remove()

    def share(self) -> float:
        if self._contestant.package != "zeroimpl":
            return self._shares[-1]
        engine = self._step.engine
        units = engine.plan.units
        persistent = sum(unit.numel for unit in units if unit.persistent)
        held = persistent + engine.stats().peak_live_parameters
        return min(held / sum(unit.numel for unit in units), 1.0)  # buffers are padded

    def checked_share(self) -> float:
        share, limit = self.share(), self._workload.released
        if self._contestant.releases and share > limit:
            raise RuntimeError(
                f"{self._contestant.title} held {share:.0%} of the weights at once, "
                f"and must release all but {limit:.0%}"
            )
        return share


def _is_whole(parameter: Any) -> bool:
    if hasattr(parameter, "ds_status"):
        return parameter.ds_status.name != "NOT_AVAILABLE"
    return not hasattr(parameter, "placements")  # FSDP2's shards are DTensors
