"""`--longest`: the longest sequence that fits, as the job is and with one more remedy at a time.

A length is tried by recording a micro-batch of that length, as for any row. Memory is close to
linear in the length, so the line through the last two tries gives the next, and a few are enough.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from zeroimpl.config import ConfigError
from zeroimpl.tools.estimate.advice import USABLE, fits, limits_of, without
from zeroimpl.tools.estimate.configs import setting_of
from zeroimpl.tools.estimate.job import Setting, settings_for
from zeroimpl.tools.estimate.models import most_positions
from zeroimpl.tools.estimate.remedies import Remedy, added, remedies_for, with_remedies
from zeroimpl.tools.estimate.rows import Estimator, Needs, Row

MAX_TOKENS = 2**24
"""In a micro-batch. A recording has real tensors of that many positions, which take memory."""
_SHORTEST, _FIRST_TRY = 2, 4000
_TOLERANCE = 0.02
_SECANT_TRIES = 8


class Try(NamedTuple):
    estimator: Estimator
    row: Row

    @property
    def length(self) -> int:
        return self.estimator.job.sequence_length or 0

    @property
    def fits(self) -> bool | None:
        return fits(self.row.needs, self.estimator.job.cluster)


@dataclass(frozen=True)
class Reach:
    """How long a sequence may be with some remedies. Each has those of the one before."""

    remedies: list[Remedy]
    change: str
    """What it adds to the one before, in words."""
    best: Try
    """The longest try that fits, or the shortest if none does."""
    limit: str
    """What a longer one would exceed: a store, the model's "positions", or the "search"."""

    @property
    def length(self) -> int:
        return 0 if self.best.fits is False else self.best.length


@dataclass(frozen=True)
class Longest:
    reaches: list[Reach]
    choice: Reach | None


def find_longest(estimator: Estimator) -> Longest:
    """Choose the first reach that covers the job's length, or without one, the longest."""
    reaches = list(_reaches(estimator))
    known = [reach for reach in reaches if reach.best.fits]
    most = max((reach.length for reach in known), default=0)
    # A remedy that adds no more than the search may miss is not worth its cost.
    wanted = estimator.job.sequence_length or most / (1 + _TOLERANCE)
    return Longest(reaches, next((reach for reach in known if reach.length >= wanted), None))


def _reaches(estimator: Estimator) -> Iterator[Reach]:
    setting, *leaner = _settings(estimator)
    used: list[Remedy] = []
    yield (last := Reach(used, str(setting), *_search(estimator, setting, _FIRST_TRY)))
    for remedy in remedies_for(estimator):
        if last.limit in ("positions", "search"):
            return
        changed = with_remedies(estimator, used := added(used, remedy))
        sizes = changed.config, last.best.estimator.config
        more = sizes[0].sequence_parallel_size / sizes[1].sequence_parallel_size
        # With as many tokens on each rank as before, the first try is usually the last.
        guess = last.length * (more * (1 - _TOLERANCE / 2) if more > 1 else 2)
        found = _search(changed, setting, guess or _FIRST_TRY, is_informed=more > 1)
        yield (last := Reach(used, str(remedy), *found))
    for setting in leaner if last.limit == "device" else ():
        found = _search(last.best.estimator, setting, last.length or _FIRST_TRY)
        yield (last := Reach(used, str(setting), *found))


def _settings(estimator: Estimator) -> list[Setting]:
    """Return the config's setting. Without one: stage 3, with the least offload that fits.

    The most offload that the host has room for then follows it, as a last remedy.
    """
    if (given := setting_of(estimator.job.base)) is not None:
        return [given]
    cluster, shortest = estimator.job.cluster, _with_length(estimator, _SHORTEST)
    swaps = estimator.config.zero_optimization.zenflow is None  # which refuses state on disk
    settings = [s for s in settings_for(cluster) if s.stage == 3 and (swaps or "disk" not in s)]
    first = next((s for s in settings if fits(shortest.row(s).needs, cluster) is not False), None)
    if first is None:
        return settings[-1:]
    in_memory = [s for s in settings[settings.index(first) + 1 :] if "disk" not in s]
    return [first, *[s for s in in_memory if fits(shortest.row(s).needs, cluster)][-1:]]


def _search(
    estimator: Estimator, setting: Setting, guess: float, is_informed: bool = False
) -> tuple[Try, str]:
    """Return a length within `_TOLERANCE` of the longest that fits, and what limits it.

    Unless the guess `is_informed`, one try is never enough: what it takes may be mostly constant.
    """
    step, positions = estimator.config.sequence_parallel_size, most_positions(estimator.model)
    most = max(step, min(positions or MAX_TOKENS, MAX_TOKENS // estimator.micro_batch))
    most -= most % step
    cluster, tries = estimator.job.cluster, list[Try]()
    low, high = 0, most + step  # the longest that fits, and the shortest that does not
    while True:
        length = min(max(_rounded(guess, step), low + step), high - step)
        tries.append(last := _try(estimator, setting, length))
        low, high = (low, length) if last.fits is False else (length, high)
        # The first line starts from the needs without activations.
        empty = without(last.row.activations or 0, last.row, cluster)
        empty = replace(empty, host=empty.host - last.row.checkpoints * cluster.per_node)
        before = (tries[-2].length, tries[-2].row.needs) if tries[1:] else (0, empty)
        guess, store = _crossing(before, (length, last.row.needs), limits_of(cluster))
        is_near = 0 < low <= guess <= low * (1 + _TOLERANCE) and (is_informed or len(tries) > 1)
        if is_near or high <= max(low * (1 + _TOLERANCE), low + step):
            best = next(one for one in tries if one.length == (low or high))
            return best, store if low < most else "positions" if positions else "search"
        guess *= 1 - _TOLERANCE / 4  # so that the next try is likely to fit
        if low and high <= most and (len(tries) > _SECANT_TRIES or not low < guess < high):
            guess = math.sqrt(low * high)
        elif guess >= high and high <= most:
            guess = high / 2
        elif _rounded(guess, step) <= low:
            guess = low * (1 + _TOLERANCE)


def _crossing(
    first: tuple[int, Needs], second: tuple[int, Needs], limits: dict[str, int | None]
) -> tuple[float, str]:
    """Return where the line through two lengths' needs first reaches a limit, and which one."""
    (start, early), (end, late) = first, second
    found = []
    for store, limit in limits.items():
        if limit:
            need = getattr(late, store)
            room, slope = USABLE * limit - need, (need - getattr(early, store)) / (end - start)
            found.append((end + room / slope if slope > 0 else MAX_TOKENS * (room >= 0), store))
    return min(found)


def _rounded(length: float, step: int) -> int:
    """Round down to three digits, and then to a multiple of `step`."""
    whole = max(int(length), 0)
    whole -= whole % 10 ** max(len(str(whole)) - 3, 0)
    return whole - whole % step


def _with_length(estimator: Estimator, length: int) -> Estimator:
    if length == estimator.job.sequence_length:
        return estimator  # which has its recording
    return estimator.of(replace(estimator.job, sequence_length=length))


def _try(estimator: Estimator, setting: Setting, length: int) -> Try:
    if (changed := _with_length(estimator, length)).unknown:
        raise ConfigError(f"--longest: needs the activations, but {changed.unknown}")
    return Try(changed, changed.row(setting))
