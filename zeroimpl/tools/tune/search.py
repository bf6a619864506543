"""Which candidate to try next, and which has won. Pure logic.

1. The user's config.
2. Layouts, with the optimizer on the device, the host and the disk, until one of those fits.
3. Budgets, one at a time, each on top of the fastest candidate so far.
4. The leaders again, in turns, since the fastest of many may only have been lucky.
"""

import statistics
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from zeroimpl.config.load import examine
from zeroimpl.tools.tune import changes as keys
from zeroimpl.tools.tune.candidates import (
    DEFAULT_BUDGETS,
    STORES,
    CandidateLayout,
    Capacity,
    JobProfile,
    budgets,
    layouts,
)
from zeroimpl.tools.tune.changes import Changes, values_of
from zeroimpl.tools.tune.verdict import Outcome, Result

MARGIN = 0.02
ROUNDS = 3


@dataclass(eq=False)
class Candidate:
    changes: Changes
    results: list[Result] = field(default_factory=list)

    @property
    def last(self) -> Result:
        """The latest result. A candidate that has failed is not run again."""
        return self.results[-1]

    @property
    def works(self) -> bool:
        return self.last.outcome is Outcome.TIMED

    @property
    def times(self) -> list[float]:
        return [result.seconds for result in self.results if result.seconds is not None]

    @property
    def seconds(self) -> float:
        return statistics.median(self.times)

    def beats(self, other: "Candidate") -> bool:
        """Tell whether all its runs were clearly faster. Once false, that stays false."""
        return max(self.times) < min(other.times) * (1 - MARGIN)


class _OutOfTrials(Exception):
    pass


@dataclass
class Search:
    """`Tuner` calls `start`, `explore` and `confirm`, and `run` carries out each trial."""

    run: Callable[[Changes], Result]
    max_trials: int
    """Candidates to run. The leaders' further runs come on top."""
    capacity_at: Callable[[str | None], Capacity]
    """Given the directory of the swap files."""
    nvme_path: str | None = None
    config: dict[str, Any] | None = None
    """The user's. If it is in no file, the first trial brings it."""
    candidates: list[Candidate] = field(default_factory=list)
    profile: JobProfile | None = None
    ran_out_of_trials: bool = False
    _own: dict[str, Any] = field(default_factory=dict)
    _work: dict[str, Any] = field(default_factory=dict)

    def start(self) -> Result:
        """Try the user's config."""
        result = self._try({}).last
        self.config = result.config if self.config is None else self.config
        self._own = result.values or values_of(examine(self.config)[0])
        paths = (self.nvme_path, self._own[keys.OPTIMIZER_PATH], self._own[keys.WEIGHT_PATH])
        self.nvme_path = next(filter(None, paths), None)
        return result

    def explore(self) -> None:
        try:
            self._find_the_profile()
            if self.profile is not None:
                self._try_layouts(self.profile)
                self._try_last_resort(self.profile)
                self._try_budgets(self.profile)
        except _OutOfTrials:
            self.ran_out_of_trials = True

    def confirm(self) -> None:
        """Time the leaders again until one is left, or all have had their rounds."""
        while due := self._due():
            fewest = min(len(candidate.results) for candidate in due)
            turn = [candidate for candidate in due if len(candidate.results) == fewest]
            for candidate in turn[:: -1 if fewest % 2 else 1]:  # so that a drift favours none
                self._run(candidate)

    def winner(self) -> Candidate | None:
        leaders = self._leaders()
        return leaders[-1] if leaders else None

    def is_confirmed(self) -> bool:
        return not self._due()

    # The leaders

    def _leaders(self) -> list[Candidate]:
        """Return candidates with ever more changes, where each clearly beats the one before."""
        working = [candidate for candidate in self.candidates if candidate.works]
        working.sort(key=lambda candidate: candidate.times[0])
        chosen = working[:1]
        chosen += [one for one in working if len(one.changes) < len(chosen[0].changes)][:1]
        chosen += [one for one in working if not one.changes and one not in chosen]
        leaders: list[Candidate] = []
        for candidate in reversed(chosen):
            if not leaders or candidate.beats(leaders[-1]):
                leaders.append(candidate)
        return leaders

    def _due(self) -> list[Candidate]:
        leaders = self._leaders()
        return [one for one in leaders if len(one.results) <= ROUNDS] if len(leaders) > 1 else []

    # Exploring

    def _find_the_profile(self) -> None:
        """If memory ran out before the engine was planned, try stage 3 with more offload."""
        for store in STORES[: 3 if self.nvme_path else 2]:
            if self.profile is not None or self.config is None:
                return
            found = self._try(self._for_layout(CandidateLayout(3, store, store)))
            if self.profile is not None and self.profile.lossy and keys.STAGE in found.changes:
                found.results.append(
                    Result(Outcome.DIFFERS, "another stage compresses differently")
                )

    def _try_layouts(self, profile: JobProfile) -> None:
        own, capacity = CandidateLayout.of(self._own), self.capacity_at(self.nvme_path)
        crowded: CandidateLayout | None = None
        for store in STORES[: 3 if self.nvme_path else 2]:
            for layout in self._in_order(layouts(profile, own, store)):
                changes, reason = self._for_layout(layout), capacity.lacks(profile, layout)
                if crowded and profile.on_device(layout) >= profile.on_device(crowded):
                    reason = reason or "it has no less model state than one that did not fit"
                result = self._try(changes, skip=reason).last
                fills = result.exhausted == "device" or (
                    result.exhausted == "host" and not profile.gpu_bytes
                )
                if fills and layout.name in profile.needs:
                    crowded = min(layout, crowded or layout, key=profile.on_device)
            if any(self._layout(one).optimizer == store for one in self._working()):
                return

    def _in_order(self, found: list[CandidateLayout]) -> list[CandidateLayout]:
        """Put stage 3 last once something fits: it needs least, and is seldom the fastest."""
        return sorted(found, key=lambda one: one.stage == 3) if self._working() else found

    def _for_layout(self, layout: CandidateLayout) -> Changes:
        changes = {} if layout == CandidateLayout.of(self._own) else layout.changes(self.nvme_path)
        if layout.stage == 3 and self._own[keys.STAGE] < 3:
            changes[keys.GATHER_ON_SAVE] = True  # or Trainer would stop saving whole weights
        if self.candidates[0].last.is_too_large:
            changes |= DEFAULT_BUDGETS
            if self.profile is None or self.profile.lossy:  # what stays gathered is never quantized
                del changes[keys.PERSISTENCE]
        return changes

    def _try_last_resort(self, profile: JobProfile) -> None:
        """If nothing fits, turn off overlap, which frees prefetched units and reductions."""
        failed = [candidate for candidate in self.candidates if candidate.last.is_too_large]
        if failed and not self._working():
            least = min(reversed(failed), key=lambda one: profile.on_device(self._layout(one)))
            self._try({**least.changes, keys.OVERLAP: False})

    def _try_budgets(self, profile: JobProfile) -> None:
        if not (working := self._working()):
            return
        best = min(working, key=lambda candidate: candidate.seconds)
        for forms in budgets(profile, {**self._own, **best.changes}):
            for move in forms:
                candidate = self._try({**best.changes, **move})
                if candidate.works and candidate.beats(best):
                    best = candidate
                if not candidate.last.is_too_large:
                    break

    # Trials

    def _try(self, changes: Changes, skip: str | None = None) -> Candidate:
        changes = {path: value for path, value in changes.items() if self._own[path] != value}
        if known := next((one for one in self.candidates if one.changes == changes), None):
            return known
        candidate = Candidate(changes)
        if skip:
            candidate.results.append(Result(Outcome.SKIPPED, skip))
        elif (
            sum(one.last.outcome is not Outcome.SKIPPED for one in self.candidates)
            >= self.max_trials
        ):
            raise _OutOfTrials
        else:
            self._run(candidate)
        self.candidates.append(candidate)
        return candidate

    def _run(self, candidate: Candidate) -> None:
        result = self.run(candidate.changes)
        self.profile, self._work = self.profile or result.profile, self._work or result.work
        if result.outcome is Outcome.TIMED and (what := next(self._differences(result), None)):
            reason = f"it changes {what} from {self._work[what]} to {result.work[what]}"
            result = replace(result, outcome=Outcome.DIFFERS, reason=reason, seconds=None)
        candidate.results.append(result)

    def _differences(self, result: Result) -> Iterator[str]:
        return (what for what, value in result.work.items() if value != self._work[what])

    def _working(self) -> list[Candidate]:
        return [candidate for candidate in self.candidates if candidate.works]

    def _layout(self, candidate: Candidate) -> CandidateLayout:
        return CandidateLayout.of({**self._own, **candidate.changes})
