"""Decides which settings fit the cluster, recommends one, and finds remedies if none fits."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from zeroimpl.config import ConfigError
from zeroimpl.metrics.text import amount
from zeroimpl.optim.local import LocalUpdater
from zeroimpl.tools.estimate.job import Cluster, Setting, settings_for
from zeroimpl.tools.estimate.remedies import Remedy, added, remedies_for, with_remedies
from zeroimpl.tools.estimate.rows import Estimator, Needs, Row

USABLE = 0.9
"""The share of a limit that may be used. The rest is for the process, fragmentation and NCCL."""
_MAX_RANKS = 2**14


class Demand(NamedTuple):
    """How much of one kind of memory a row needs, and how much the cluster has."""

    store: str
    need: int
    limit: int | None

    @property
    def load(self) -> float:
        return self.need / (USABLE * self.limit) if self.limit else 0

    def __str__(self) -> str:
        what = {"device": "on each GPU", "host": "of memory a node", "disk": "of disk a node"}
        enough = math.ceil(self.need / USABLE)
        enough += -enough % 10 ** max(len(str(enough)) - 3, 0)  # up to the digits that are shown
        return f"{amount(enough, 'B')} {what[self.store]}"


@dataclass
class Advice:
    rows: list[Row]
    choice: Row | None
    remedies: list[str]
    """What would fit, where the cluster has limits and nothing does."""


def limits_of(cluster: Cluster) -> dict[str, int | None]:
    return {
        "device": cluster.device_memory,
        "host": cluster.host_memory,
        "disk": cluster.disk_space,
    }


def demands(needs: Needs, cluster: Cluster) -> list[Demand]:
    limits = limits_of(cluster)
    return [Demand(store, need, limits[store]) for store, need in vars(needs).items() if need]


def fits(needs: Needs, cluster: Cluster) -> bool | None:
    """Return whether the needs fit, or None if that depends on a limit that was not given."""
    found = demands(needs, cluster)
    if any(demand.load > 1 for demand in found):
        return False
    return True if all(demand.limit for demand in found) else None


def advise(estimator: Estimator) -> Advice:
    cluster = estimator.job.cluster
    swaps = estimator.config.zero_optimization.zenflow is None  # which refuses state on disk
    rows = [estimator.row(s) for s in settings_for(cluster) if swaps or s.optimizer != "disk"]
    sizes = estimator.expert_sizes()
    if sizes:
        size = max((one for one in sizes if cluster.per_node % one == 0), default=sizes[0])
        rows = _with_split_twins(estimator, rows, size)
    # Stage 1 sends what stage 0 does and holds less, but a 1-bit optimizer needs stage 0.
    compresses = isinstance(estimator.optimizer(0)[0], LocalUpdater)
    candidates = rows if cluster.ranks == 1 or compresses else rows[1:]
    choice = next((row for row in (*candidates, rows[0]) if fits(row.needs, cluster)), None)
    if choice is not None or not cluster.has_limits:
        return Advice(rows, choice, [])
    remedies = *_fewer_activations(estimator, candidates), *_more_nodes(estimator, candidates)
    further = _split_further(estimator, candidates, sizes)
    return Advice(rows, None, [*further, *remedies, *_more_memory(cluster, candidates)])


def _with_split_twins(estimator: Estimator, rows: list[Row], size: int) -> list[Row]:
    """Add the same settings with split experts. Of each two, that which sends fewer bytes is first.

    A setting that offloads only in part gets a twin only while the search for a fit goes on.
    """
    cluster, result = estimator.job.cluster, list[Row]()

    def sent(one: Row) -> int:
        return one.traffic.gather_bytes + one.traffic.reduce_bytes + (one.traffic.model_bytes or 0)

    for row in rows:
        stage, optimizer, weights, _ = row.setting
        is_searching = cluster.has_limits and all(fits(r.needs, cluster) is False for r in result)
        if stage > 0 and (optimizer == weights or is_searching):
            result += sorted([estimator.row(row.setting._replace(experts=size)), row], key=sent)
        else:
            result.append(row)
    return result


def _split_further(estimator: Estimator, rows: list[Row], sizes: list[int]) -> Iterator[str]:
    """Try larger expert groups than the table has, whose ranks each gather fewer experts."""
    cluster = estimator.job.cluster
    row = next((row for row in rows if row.setting.experts and row.setting.stage == 3), None)
    if row is None or not fits(without(row.buffers, row, cluster), cluster):
        return
    for size in (size for size in sizes if size > (row.setting.experts or 1)):
        if fits(estimator.row(Setting(3, experts=size)).needs, cluster):
            yield f"{Setting(3)}, with --expert-size {size}"
            return


def _more_memory(cluster: Cluster, rows: list[Row]) -> Iterator[str]:
    """Name the fastest row that may fit in a limit not given, or else the closest to fitting."""
    undecided = [row for row in rows if fits(row.needs, cluster) is None]
    closest = min(rows, key=lambda row: max(d.load for d in demands(row.needs, cluster)))
    for row in undecided[:1] or [closest]:
        lacking = (d for d in demands(row.needs, cluster) if d.load > 1 or not d.limit)
        yield f"{row.setting}, with {' and '.join(map(str, lacking))}"


def _fewer_activations(estimator: Estimator, rows: list[Row]) -> Iterator[str]:
    """Add remedies until a row fits that would but for activations. Then drop the needless ones."""
    cluster = estimator.job.cluster
    hopeful = [
        r for r in rows if r.activations and fits(without(r.activations, r, cluster), cluster)
    ]
    used: list[Remedy] = []
    for remedy in remedies_for(estimator, smaller_batch=True) if hopeful else ():
        used = added(used, remedy)
        if setting := _first_fit(with_remedies(estimator, used), hopeful):
            break
    else:
        return
    for remedy in reversed(used[:-1]):
        fewer = [other for other in used if other is not remedy]
        if found := _first_fit(with_remedies(estimator, fewer), hopeful):
            used, setting = fewer, found
    yield f"{setting}, with {' '.join(map(str, used))}"


def _first_fit(estimator: Estimator, rows: list[Row]) -> Setting | None:
    """Simulate only the rows in which the model state and the activations alone have room."""
    cluster, peak = estimator.job.cluster, estimator.peak_activations
    for row in rows if not estimator.unknown else ():
        least = without(row.buffers + (row.activations or 0) - peak, row, cluster)
        if fits(least, cluster) and fits(estimator.row(row.setting).needs, cluster):
            return row.setting
    return None


def without(nbytes: int, row: Row, cluster: Cluster) -> Needs:
    """Return a row's needs if each rank's device held that much less."""
    if cluster.on_gpus:
        return replace(row.needs, device=row.needs.device - nbytes)
    return replace(row.needs, host=row.needs.host - nbytes * cluster.per_node)


def _more_nodes(estimator: Estimator, rows: list[Row]) -> Iterator[str]:
    """Double the nodes until stage 3 fits. That shrinks only the model state."""
    at_stage_3 = (row for row in rows if row.setting._replace(experts=None) == Setting(3))
    row = min(at_stage_3, key=lambda row: row.buffers + (row.activations or 0))
    cluster, setting = estimator.job.cluster, row.setting
    rest = row.buffers + (row.activations or 0)

    def has_room(nbytes: int) -> bool | None:
        needs = Needs(nbytes, 0, 0) if cluster.on_gpus else Needs(0, nbytes * cluster.per_node, 0)
        return fits(needs, cluster)

    while has_room(rest) and 2 * cluster.ranks <= _MAX_RANKS:
        cluster = replace(cluster, ranks=2 * cluster.ranks, nodes=2 * cluster.nodes)
        larger = estimator.on(cluster)
        try:
            may_fit = has_room(larger.state(setting).device + rest)
            if may_fit and fits(larger.row(setting).needs, cluster):
                yield f"{setting}, on {cluster}"
                return
        except ConfigError:  # the size of one of the config's groups may not divide them
            return
