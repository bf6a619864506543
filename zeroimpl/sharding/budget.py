"""The limits on prefetch and reuse that the config's size keys set. Sizes are in elements."""

from collections import Counter
from collections.abc import Sequence

from zeroimpl.config.schema import ZeroOptimization
from zeroimpl.sharding.plan import UnitPlan


class GatherBudget:
    """Depends on the config and the plan alone, so it gives the same answers on all ranks."""

    def __init__(self, settings: ZeroOptimization, plans: Sequence[UnitPlan]) -> None:
        plans = [plan for plan in plans if not plan.persistent]
        self.reuse_distance = settings.max_reuse_distance or 0
        self._prefetch = settings.prefetch_bucket_size
        if not settings.overlap_comm:
            self._prefetch = 0
        elif self._prefetch is None:
            self._prefetch = _typical_size(plans) * 3 // 2  # a block, and small units beside it

        # What may be in use at once, whatever the limit: tied units, and the units of a module
        # together with those of the modules around it.
        by_module: Counter[str] = Counter()
        for plan in plans:
            by_module.update({} if plan.tied else dict.fromkeys(plan.modules, plan.numel))
        nested = max((sum(by_module[p] for p in lineage(path)) for path in by_module), default=0)
        in_use = nested + sum(plan.numel for plan in plans if plan.tied)

        limit = settings.max_live_parameters
        self._room = float("inf") if limit is None else max(limit - in_use, 0)
        largest = max((plan.numel for plan in plans), default=0)
        ahead = max(self._prefetch, largest) if self._prefetch else 0
        self.for_reuse = max(self._room - ahead, 0)
        """What is left for units that stay gathered between uses."""

    def may_prefetch(self, sizes: Sequence[int]) -> bool:
        """Say whether these units may all be gathered ahead of the one in use."""
        if not self._prefetch or not self.has_room(sizes):
            return False
        return len(sizes) == 1 or sum(sizes) <= self._prefetch

    def has_room(self, sizes: Sequence[int]) -> bool:
        return sum(sizes) <= self._room


def lineage(path: str) -> list[str]:
    """Return the paths from the root down to a module: "", "a", "a.b"."""
    names = path.split(".") if path else []
    return [".".join(names[:depth]) for depth in range(len(names) + 1)]


def _typical_size(plans: Sequence[UnitPlan]) -> int:
    """Return the size of the unit that holds the median element."""
    sizes = sorted(plan.numel for plan in plans)
    remaining = sum(sizes) / 2
    for size in sizes:
        remaining -= size
        if remaining <= 0:
            return size
    return 0
