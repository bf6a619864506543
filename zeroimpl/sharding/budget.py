"""How far the gatherer may prefetch, and how much it may keep for reuse. Sizes are in elements."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Sequence
from itertools import accumulate

from zeroimpl.config.schema import ZeroOptimization
from zeroimpl.sharding.plan import UnitPlan, lineage


class GatherBudget:
    """The limits that `prefetch_bucket_size`, `max_reuse_distance` and `max_live_parameters` set.

    They depend on the config and the plan alone, so all ranks prefetch alike, as they must.
    """

    def __init__(self, settings: ZeroOptimization, plans: Sequence[UnitPlan]) -> None:
        plans = [plan for plan in plans if not plan.persistent]
        self.reuse_distance = settings.max_reuse_distance or 0
        self._prefetch = settings.prefetch_bucket_size
        if not settings.overlap_comm:
            self._prefetch = 0
        elif self._prefetch is None:
            self._prefetch = _typical_size(plans) * 3 // 2  # a block, and small units beside it

        # Some units are in use at the same time whatever the limit: the tied ones, and those of a
        # module together with those of its ancestors. Only the rest of the limit can be budgeted.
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
        """What `max_live_parameters` leaves for units that stay gathered between uses."""

    def may_prefetch(self, sizes: Sequence[int]) -> bool:
        """Return whether units of these sizes may all be gathered ahead of the one in use.

        A single unit may exceed `prefetch_bucket_size`, or a large one would never be prefetched.
        """
        if not self._prefetch or not self.has_room(sizes):
            return False
        return len(sizes) == 1 or sum(sizes) <= self._prefetch

    def has_room(self, sizes: Sequence[int]) -> bool:
        return sum(sizes) <= self._room


def _typical_size(plans: Sequence[UnitPlan]) -> int:
    """Return the median of the units' sizes, weighted by size. That is usually a block's."""
    sizes = sorted(plan.numel for plan in plans)
    half = sum(sizes) / 2
    return sizes[bisect_left(list(accumulate(sizes)), half)] if sizes else 0
