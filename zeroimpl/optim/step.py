"""The step: reduce what is left, agree, update the shards tile by tile, and gather.

Every decision is taken from the same report on every rank, so either all ranks skip a step or
none does.
"""

import logging
import math
import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import reduce
from operator import and_
from typing import Any, NamedTuple

import torch
from torch import nn

from zeroimpl.config import Config
from zeroimpl.optim.edit_check import check_edits, has_edits
from zeroimpl.optim.local import LocalUpdater, Sketcher, keeps_own_gradients
from zeroimpl.optim.loss_scale import LossScale
from zeroimpl.optim.norm import GlobalNorm
from zeroimpl.optim.ties import in_rounds, refuse_ties
from zeroimpl.optim.tiles import Tensors, Tile, cut
from zeroimpl.optim.unfreezing import moving_gradients
from zeroimpl.optim.updaters import Updater, Work
from zeroimpl.sharding import call_scope
from zeroimpl.sharding.gradients.gradient import Culprit, Gradient
from zeroimpl.sharding.parameters.aliasing import find_ties
from zeroimpl.sharding.parameters.info import param_info
from zeroimpl.sharding.runtime import Runtime
from zeroimpl.sharding.unit import Unit
from zeroimpl.storage.stores import OffloadError
from zeroimpl.storage.window import WHOLE
from zeroimpl.torch_private import step_hooks, without_overrides

logger = logging.getLogger("zeroimpl")

MOST_SKIPS = 20
"""So many steps in a row without finite gradients stop a job that has no loss scale to lower."""

Adopt = Callable[[Sequence[nn.Parameter]], Sequence[Unit]]


class Arrival(NamedTuple):
    """What a rank says when it comes to the step."""

    settings: int
    """A checksum of the optimizer's settings."""
    newcomers: int
    """How many parameters have been unfrozen or added to the optimizer."""
    untrained: bool
    """Whether it has new gradients of parameters that the engine does not train."""
    micro_steps: int | None
    """The engine's count, or None where the optimizer was stepped without the engine."""
    leaving: str | None
    """Why the rank wants the job to save and exit after this step."""
    backwards: int = 0
    """How many backwards the rank has run for this step."""


class _Report(NamedTuple):
    """What a rank knows once all gradients have reached their shards, or what several know."""

    squared_norm: float
    unused: dict[int, int]
    """By unit, a bit for each parameter that had no gradient on any of these ranks."""
    weight: float | None
    culprit: Culprit | None
    gathered: bool
    """Whether a unit has stayed in memory, and must be gathered again after the update."""
    edited: bool
    """Whether the script may have edited a weight since the last step."""


def _combined(reports: Sequence[_Report]) -> _Report:
    unused = {
        number: reduce(and_, (report.unused.get(number, 0) for report in reports))
        for number in reports[0].unused
    }
    return _Report(
        sum(report.squared_norm for report in reports),
        unused,
        sum(report.weight or 0.0 for report in reports),
        min((report.culprit for report in reports if report.culprit), default=None),
        any(report.gathered for report in reports),
        any(report.edited for report in reports),
    )


class _Updated(NamedTuple):
    """Follows a unit's last tile. This rank may have had none, but its peers need its gather."""

    unit: Unit
    positions: list[int]


class Stepper:
    def __init__(
        self, runtime: Runtime, updater: Updater, config: Config, scale: LossScale, adopt: Adopt
    ) -> None:
        self.runtime, self.updater, self.loss_scale = runtime, updater, scale
        self._config, self._adopt = config, adopt
        self.purpose = f"the step of engine {runtime.number}"
        self.norm, self._sketcher = GlobalNorm(runtime), Sketcher(runtime)
        self._local = updater if isinstance(updater, LocalUpdater) else None
        self.overflow = False
        self.half_updated = False
        """An exception, such as Ctrl-C, has left some shards updated and others not."""
        self._skips_in_a_row = 0
        self.backwards = 0
        """The backwards of all ranks in the last step."""
        self.first_active_rank = 0
        self.grad_norm: float | None = None
        self.reason_to_leave: Callable[[], str | None] | None = None
        self.leaving_for: str | None = None
        """The reason that any rank gave at the last step."""
        self._group_of: dict[int, int] = {}
        """By the id of each parameter, since a tensor is slow to hash."""
        self._untrained: list[nn.Parameter] = []
        for unit in runtime.reducer.gradients:
            updater.add(unit)
        self._read_groups()
        self.configure_reducer()
        runtime.optimizer_state = updater.state

    def step(self, micro_steps: int | None = None) -> None:
        call_scope.unwind()
        with self.runtime.timeline.span("phase", "step"):
            self._meet_and_carry_out(micro_steps)

    def _meet_and_carry_out(self, micro_steps: int | None) -> None:
        if self.runtime.failure is not None:
            raise OffloadError(self.runtime.failure)
        optimizer = self.updater.optimizer
        before, after = step_hooks(optimizer)
        for hook in before:
            if hook is not refuse_step:
                hook(optimizer, (optimizer,), {})
        self.runtime.access.refuse_late_edits()
        self.runtime.access.follow_given()
        if not keeps_own_gradients(self.runtime):
            self.runtime.flush()
        checksum = zlib.crc32(repr(self._settings()).encode())
        leaving = self.reason_to_leave() if self.reason_to_leave else None
        news = len(self._newcomers()), self.runtime.access.untrained.has_news
        backwards = self.runtime.reducer.backwards
        arrival = tuple(Arrival(checksum, *news, micro_steps, leaving, backwards))
        self.carry_out(self.runtime.passes.barrier(self.purpose, arrival, idle_may_join=True)[1])
        for hook in () if self.overflow else after:
            hook(optimizer, (optimizer,), {})

    @torch.no_grad()
    def carry_out(self, messages: Sequence[tuple | None]) -> None:
        """Carry out a step for which the ranks have met. An idle rank's message is None."""
        runtime = self.runtime
        distinct = [Arrival(*message) if message else None for message in dict.fromkeys(messages)]
        self.first_active_rank = next(rank for rank, message in enumerate(messages) if message)
        self.backwards = sum(Arrival(*m).backwards * n for m, n in Counter(messages).items() if m)
        self.leaving_for = next((a.leaving for a in distinct if a and a.leaving), None)
        if None in distinct and not keeps_own_gradients(runtime):
            runtime.flush()  # an idle rank may hold gradients from before it ran out of batches
            runtime.passes.barrier(self.purpose)
        if len({arrival and arrival.settings for arrival in distinct}) > 1:
            self._agree_on_settings(messages)
        untrained = runtime.access.untrained
        if any(arrival is None or arrival.untrained for arrival in distinct):
            untrained.agree()
        untrained.outdated = False
        if any(a and a.newcomers for a in distinct) or (untrained.existing and self._newcomers()):
            self.take_in_newcomers()
        runtime.access.write_back()
        staying = runtime.gatherer.release_all()
        report = runtime.passes.all_reduce(self._report(bool(staying)), _combined)
        if report.edited:
            check_edits(runtime)

        unscale = runtime.reducer.unscale([report.weight])
        norm = self.norm.of(report.squared_norm, unscale)
        checked = not self._config.bf16.enabled or self._config.bf16.check_grad_overflow
        self.overflow = (checked and not math.isfinite(norm)) or untrained.culprit is not None
        self.grad_norm = math.inf if self.overflow else norm
        try:
            if self.overflow:
                name = report.culprit[-1] if report.culprit else untrained.culprit
                self._skip(name or "the model")
            else:
                self._skips_in_a_row = 0
                limit = self._config.gradient_clipping
                clip = min(1.0, limit / (norm + 1e-6)) if limit else 1.0
                self._update(report.unused, unscale * clip)
                if report.gathered:
                    runtime.gatherer.refresh(staying)
            self.loss_scale.update(self.overflow)
            self.configure_reducer()
        finally:
            runtime.end_step(unscale)
        if not self.overflow and any(a and a.micro_steps is None for a in distinct):
            runtime.access.note_spent(report.unused)

    def configure_reducer(self) -> None:
        """Tell the reducer what the next step wants."""
        scale = self.loss_scale
        stays_local = self._local is not None and self._local.wants_own_gradients()
        self.runtime.begin_step(scale.value, scale.dynamic or scale.value != 1, stays_local)

    @torch.no_grad()
    def reconcile(self) -> None:
        """End any local steps, so that all ranks have the same weights. Call it on all ranks."""
        if self._local is None or not (apart := self._local.apart()):
            return
        self.runtime.passes.barrier("making the ranks' weights equal after local steps")
        for unit in apart:
            unit.wait()
            unit.sync_master()
        self.updater.state.take_back_rebound()
        self._local.reconcile(self.runtime)
        for unit, positions in apart.items():
            unit.finish_update(positions, wait=True)
        self._await_writes()

    def zero_grad(self) -> None:
        """Discard the gradients of the optimizer's parameters."""
        for param in self._untrained if self.runtime.access.may_clear() else ():
            param.grad = None
        self.runtime.access.zero_grad()

    def take_in_group(self) -> None:
        """Shard the parameters of a new group that the engine has never seen, on all ranks.

        The others stay where they are until the step, since a graph may have saved them.
        """
        params = self.updater.optimizer.param_groups[-1]["params"]
        for param in () if self.runtime.access.had_backward else filter(param_info, params):
            param.grad = None  # the engine's earlier steps had no reason to clear it
        self.take_in_unknown(params)

    def take_in_unknown(self, params: Iterable[nn.Parameter]) -> None:
        """Shard those that are in no unit, with rank 0's values. Call it on all ranks."""
        if unknown := [param for param in params if param_info(param) is None and param.numel()]:
            self._shard_anew(unknown)

    def take_in_newcomers(self) -> None:
        """Shard the optimizer's parameters that have been unfrozen, on all ranks."""
        self.train_as_well(self._newcomers())

    def train_as_well(self, params: Sequence[nn.Parameter]) -> None:
        """Give parameters of the optimizer room for its state, on all ranks, even if frozen."""
        frozen = [param for param in params if not param.requires_grad]
        try:
            for param in frozen:
                param.requires_grad_(True)
            self._shard_anew(self._newcomers())
        finally:
            for param in frozen:
                param.requires_grad_(False)

    def _report(self, gathered: bool) -> _Report:
        runtime = self.runtime
        gradients = runtime.reducer.gradients.values()
        if keeps_own_gradients(runtime):
            runtime.reducer.finish_alone()
            total, culprit = self.norm.own_part(whatever_the_replica=True)
            total *= self._sketcher.agreement()  # see Note [The norm without a reduction]
        else:
            total, culprit = self.norm.own_part()
        masks = ((g.unit.number, ~g.used & ((1 << len(g.unit.params)) - 1)) for g in gradients)
        unused = {number: mask for number, mask in masks if mask}
        edited = not (self._local and self._local.apart()) and has_edits(runtime)
        return _Report(total, unused, runtime.reducer.weight, culprit, gathered, edited)

    def _skip(self, culprit: str) -> None:
        scale = self.loss_scale
        if scale.at_floor:
            raise FloatingPointError(
                f"The gradient of {culprit} is not finite, and the loss scale is already at its "
                f"floor of {scale.value:g}. Look for an inf or NaN in the forward, lower the "
                "learning rate, or train in bf16."
            )
        self._skips_in_a_row += 1
        if not scale.dynamic and self._skips_in_a_row >= MOST_SKIPS:
            self._skips_in_a_row = 0  # for a script that goes back to a checkpoint
            scaled = " Or set fp16.loss_scale to 0, which searches for a scale." * (scale.value > 1)
            raise FloatingPointError(
                f"The gradients were not finite in {MOST_SKIPS} steps in a row, so all were "
                f"skipped. The first such parameter is {culprit}. Look for an inf or NaN in the "
                f"data, the weights and the loss, with torch.autograd.detect_anomaly().{scaled}"
            )
        if self.runtime.passes.control.rank == 0:
            level = logging.INFO if scale.dynamic else logging.WARNING
            logger.log(level, "Skipping a step: the gradient of %s is not finite.", culprit)

    def _update(self, unused: dict[int, int], grad_scale: float) -> None:
        def update(tile: Tile, tensors: Tensors) -> None:
            with self.runtime.timeline.span("update", tile.unit.plan.name):
                self.updater.update(tile, tensors, grad_scale)

        runtime, zero = self.runtime, self._config.zero_optimization
        if self._local is not None and any(unit.external for unit in runtime.units.values()):
            refuse_ties(self.updater.optimizer, find_ties(runtime.exclusive_parameters()))
        whole = Work(runtime, dict(self._prepared(unused)), grad_scale, zero)
        self.half_updated = True
        for part in in_rounds(runtime, self.updater.optimizer, whole.groups):
            self.updater.begin(work := whole._replace(groups=part))
            for item in work.read_ahead(self._tiles(work)):
                if isinstance(item, _Updated):
                    item.unit.finish_update(item.positions, wait=not zero.overlap_comm)
                else:
                    work.use(item, update)
        self.updater.finish(whole)
        self.half_updated = False
        self._await_writes()

    def _await_writes(self) -> None:
        stores = self.runtime.resources.stores
        stores.settle()
        self.updater.state.await_copies()
        if stores.disks:
            self.runtime.passes.exchange(None)  # that every write has arrived

    def _prepared(self, unused: dict[int, int]) -> Iterator[tuple[Gradient, dict[int, int]]]:
        updater = self.updater
        for unit, gradient in self.runtime.reducer.gradients.items():
            if groups := self._used(unit, unused.get(unit.number, 0)):
                unit.wait()
                unit.sync_master(None if updater.keeps_edits else WHOLE)
                updater.prepare(unit, groups)
                yield gradient, groups

    def _tiles(self, work: Work) -> Iterator[Tile | _Updated]:
        """Open the tiles in the order that the next forward needs their units."""
        for gradient, groups in work.groups.items():
            if self._local is None:
                state = self.updater.state.shards.get(gradient.unit, {})
                yield from cut(gradient, state, groups, work.settings.sub_group_size)
            yield _Updated(gradient.unit, list(groups))

    def _used(self, unit: Unit, unused: int) -> dict[int, int]:
        """As in PyTorch, a parameter that has no gradient on any rank does not move."""
        return {
            index: self._group_of[id(param)]
            for index, param in enumerate(unit.params)
            if not unused >> index & 1 and id(param) in self._group_of
        }

    # The optimizer's groups, which the user may change between steps

    def _settings(self) -> list[dict[str, Any]]:
        return [
            {k: _plain(v) for k, v in group.items() if k not in ("params", "param_names")}
            for group in self.updater.optimizer.param_groups
        ]

    def _agree_on_settings(self, arrivals: Sequence[tuple | None]) -> None:
        """Each rank updates its own slice, so ranks with different rates would mix two runs."""
        everyone = self.runtime.passes.control.exchange(self._settings())
        active = [rank for rank, arrival in enumerate(arrivals) if arrival]
        first = everyone[active[0]]
        for rank in active:
            if everyone[rank] != first:
                raise RuntimeError(
                    f"The optimizer's settings differ between ranks: {first} on rank {active[0]}, "
                    f"but {everyone[rank]} on rank {rank}. Step the scheduler alike on all ranks, "
                    "with the same metric, or pass it to the engine as lr_scheduler."
                )
        for group, mine, theirs in zip(
            self.updater.optimizer.param_groups, self._settings(), first, strict=True
        ):
            group.update({key: value for key, value in theirs.items() if mine.get(key) != value})

    def _read_groups(self) -> None:
        groups, trained = self.updater.optimizer.param_groups, self.runtime.reducer.gradients
        self._group_of = {id(p): n for n, group in enumerate(groups) for p in group["params"]}
        sharded = {id(param) for unit in trained for param in unit.params}
        self._untrained = [p for group in groups for p in group["params"] if id(p) not in sharded]

    def _newcomers(self) -> list[nn.Parameter]:
        """Return the optimizer's parameters that have no state yet, but may have a gradient."""
        self._read_groups()
        existing = self.runtime.access.untrained.existing
        with without_overrides():
            return [
                param
                for param in self._untrained
                if (param.requires_grad and param.numel())
                or ((info := param_info(param)) and existing.get(info.unit, 0) >> info.position & 1)
            ]

    def _shard_anew(self, params: Sequence[nn.Parameter]) -> None:
        with moving_gradients(self.runtime, params):
            for unit in self._adopt(params):
                if unit.plan.trainable:
                    self.updater.add(unit)
        self._read_groups()
        self.runtime.passes.barrier(self.purpose)


def refuse_step(*_: Any) -> None:
    """A hook for the user's optimizer, which on its own would see no real gradients."""
    raise RuntimeError(
        "This optimizer belongs to an engine. Call engine.step() or engine.optimizer.step() in "
        "its place."
    )


def _plain(setting: Any) -> Any:
    """Reduce a setting to what can be compared between processes."""
    if torch.is_tensor(setting):
        return setting.tolist()
    if isinstance(setting, list | tuple):
        return tuple(map(_plain, setting))
    return setting if isinstance(setting, int | float | str | None) else type(setting).__name__
