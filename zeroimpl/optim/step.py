"""The optimizer step. It has a beginning, an update for each unit, and an end.

    beginning   reduce the gradients that were held back, wait at a barrier, all-reduce the
                squared gradient norm, and decide whether to skip the step or how much to clip
    each unit   update this rank's shard tile by tile, then make the new weights the current ones
    end         wait for offloaded writes, adjust the loss scale, and clear the gradients

Offloaded units are not updated here. The step hands them to a worker thread: see `overlap/`.

Each rank updates only its own shards, so the ranks must never disagree on whether or how to update.
They therefore exchange two small messages, an `Arrival` at the barrier and a `_Report` with the
norm, and take every decision from the combined messages alone.
"""

import logging
import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import reduce
from operator import and_
from typing import Any, NamedTuple

import torch

from zeroimpl.config import Config
from zeroimpl.optim.groups import ParameterGroups, ShardParameters
from zeroimpl.optim.local import LocalUpdater, keeps_own_gradients
from zeroimpl.optim.loss_scale import LossScale
from zeroimpl.optim.norm import GlobalNorm
from zeroimpl.optim.overlap import OverlappedUpdate
from zeroimpl.optim.ties import has_ties, in_rounds, refuse_ties
from zeroimpl.optim.tiles import Tile, TileTensors, UpdateWork, cut
from zeroimpl.optim.updaters import Updater
from zeroimpl.sharding import call_scope
from zeroimpl.sharding.edit_check import Copies, check_edits, edited_units
from zeroimpl.sharding.gradients.gradient import Culprit, Gradient
from zeroimpl.sharding.parameters.aliasing import find_ties
from zeroimpl.sharding.runtime import Runtime
from zeroimpl.storage.stores import OffloadError
from zeroimpl.storage.window import WHOLE
from zeroimpl.torch_private import step_hooks

logger = logging.getLogger("zeroimpl")

MAX_SKIPS = 20
"""A job with no loss scale to lower raises after this many skipped steps in a row."""


class Arrival(NamedTuple):
    """A rank's message in the barrier at the beginning of the step."""

    settings: int
    """A checksum of the options in the optimizer's groups, such as the learning rate."""
    newly_trainable: int
    """How many parameters have been unfrozen or added to the optimizer."""
    untrained: bool
    """Whether the rank has new gradients of parameters that the engine does not train."""
    micro_steps: int | None
    """The engine's count, or None if the script called `optimizer.step()` directly."""
    leaving: str | None
    """Why the rank wants the job to save and exit after this step, if it does."""
    backwards: int = 0
    """How many backwards the rank has run for this step."""


class _Report(NamedTuple):
    """A rank's message once all gradients have reached their shards, or several combined."""

    squared_norm: float
    unused: dict[int, int]
    """By unit number, a bit for each parameter that had no gradient on any of these ranks."""
    weight: float | None
    """The sum of the weights that `engine.backward(loss, weight=...)` was given."""
    culprit: Culprit | None
    """The first parameter whose gradient is not finite."""
    gathered: bool
    """Whether some unit could not be released, and must be gathered again after the update."""
    edited: bool
    """Whether the script may have edited a weight since the last step."""
    mismatch: int
    """Its sum is 0 unless the ranks' copies of a persistent unit differ."""
    counts: Any
    """What the monitors want summed over all ranks."""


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
        sum(report.mismatch for report in reports),
        sum(report.counts for report in reports),
    )


class Stepper:
    """Runs the optimizer step of one engine.

    It owns the `Updater` (the optimizer's arithmetic and state), the loss scale, the gradient norm
    and the `ParameterGroups`. `engine.step()` calls `step` at each accumulation boundary, and
    `engine.optimizer.step()` calls it at once. A rank that has run out of batches in
    `engine.join()` is already waiting at the barrier, and enters through `carry_out`.

    A step leaves the stepper in one of three states:

        applied        all shards have been updated, or will be before anything uses them
        skipped        `overflow`: a gradient was not finite, and no weight has changed
        interrupted    `half_updated`: an exception, such as Ctrl-C, came during the update
    """

    def __init__(
        self,
        runtime: Runtime,
        updater: Updater,
        config: Config,
        scale: LossScale,
        adopt: ShardParameters,
    ) -> None:
        self.runtime, self.updater, self.config, self.loss_scale = runtime, updater, config, scale
        self.purpose = f"the step of engine {runtime.number}"
        """The name of the step's barriers, which hang reports show."""
        self.norm = GlobalNorm(runtime)
        self.groups = ParameterGroups(runtime, updater, adopt, self.purpose)
        self.after_step: Callable[[], None] = lambda: None
        """Called at the end of every step, also of a skipped one. `zeroimpl tune` times by it."""
        self.reason_to_leave: Callable[[], str | None] | None = None
        """Asked at each step whether the job should save and exit, as after a preemption signal."""
        self._local = updater if isinstance(updater, LocalUpdater) else None
        self.overlap = OverlappedUpdate.of(runtime, updater, config)

        # The outcome of the last step
        self.overflow = self.half_updated = False
        self.grad_norm: float | None = None
        self.backwards = 0
        """How many backwards all ranks together ran for it."""
        self.first_active_rank = 0
        """The lowest rank that had not run out of batches."""
        self.leaving_for: str | None = None
        """The first reason to save and exit that any rank gave."""
        self._skips_in_a_row = 0

        self.configure_reducer()
        runtime.optimizer_state = updater.state

    def step(self, micro_steps: int | None = None) -> None:
        """Take a step, between the optimizer's step hooks. Call it on all active ranks."""
        call_scope.unwind()
        optimizer = self.updater.optimizer
        with self.runtime.timeline.span("phase", "step"):
            if self.runtime.failure is not None:
                raise OffloadError(self.runtime.failure)
            pre_hooks, post_hooks = step_hooks(optimizer)
            for hook in pre_hooks:
                if hook is not refuse_step:
                    hook(optimizer, (optimizer,), {})
            self.carry_out(self._flush_and_wait(micro_steps))
            for hook in () if self.overflow else post_hooks:
                hook(optimizer, (optimizer,), {})

    @torch.no_grad()
    def carry_out(self, messages: Sequence[tuple | None]) -> None:
        """Run the step from its barrier on, given each rank's `Arrival`, or None if it is idle."""
        runtime = self.runtime

        # The beginning
        arrivals = self._align_ranks(messages)
        still_gathered = runtime.gatherer.release_all()
        report = self._all_reduce_report(bool(still_gathered))
        runtime.expert_load.last_step = report.counts
        unscale = runtime.reducer.unscale([report.weight])
        clip = self._skip_or_clip(self.norm.of(report.squared_norm, unscale))
        try:
            if self.overflow:
                name = report.culprit[-1] if report.culprit else runtime.access.untrained.culprit
                self._skip(name or "the model")
            else:
                # The update of each unit
                self._update_units(report.unused, unscale * clip)

                # The end
                if report.gathered:
                    runtime.gatherer.refresh(still_gathered)
            self.loss_scale.update(self.overflow)
            self.configure_reducer()
        finally:
            if self.overlap is not None:
                self.overlap.speculator.discard()
            runtime.end_step(unscale)  # clears the gradients
        by_optimizer = any(arrival.micro_steps is None for arrival in arrivals)
        runtime.access.note_spent(report.unused if by_optimizer else None)
        self.after_step()

    # The beginning

    def _flush_and_wait(self, micro_steps: int | None) -> list[tuple | None]:
        """Reduce the gradients that were held back, and exchange `Arrival`s in a barrier."""
        runtime = self.runtime
        runtime.access.reassign_edited()
        if not keeps_own_gradients(runtime):
            runtime.flush()
        leaving = self.reason_to_leave() if self.reason_to_leave else None
        changes = len(self.groups.newly_trainable()), runtime.access.untrained.has_news
        backwards = runtime.reducer.backwards
        arrival = Arrival(self.groups.checksum(), *changes, micro_steps, leaving, backwards)
        return runtime.passes.barrier(self.purpose, tuple(arrival), idle_may_join=True)[1]

    def _align_ranks(self, messages: Sequence[tuple | None]) -> list[Arrival]:
        """Give all ranks the same options, trained parameters and complete gradient shards.

        In a usual step they have those already, and nothing is sent. Returns the distinct arrivals.
        """
        runtime, untrained, counts = self.runtime, self.runtime.access.untrained, Counter(messages)
        arrivals = {Arrival(*message): ranks for message, ranks in counts.items() if message}
        some_are_idle = None in counts
        self.first_active_rank = next(rank for rank, message in enumerate(messages) if message)
        self.backwards = sum(arrival.backwards * ranks for arrival, ranks in arrivals.items())
        self.leaving_for = next((arrival.leaving for arrival in arrivals if arrival.leaving), None)
        if some_are_idle and not keeps_own_gradients(runtime):
            runtime.flush()  # an idle rank may hold gradients from before it ran out of batches
            runtime.passes.barrier(self.purpose)
        if some_are_idle or len({arrival.settings for arrival in arrivals}) > 1:
            self.groups.agree_on_options([rank for rank, active in enumerate(messages) if active])
        if some_are_idle or any(arrival.untrained for arrival in arrivals):
            untrained.agree()
        untrained.outdated = False
        announced = any(arrival.newly_trainable for arrival in arrivals)
        if announced or (untrained.existing and self.groups.newly_trainable()):
            self.groups.shard_newly_trainable()
        runtime.access.write_back()
        return list(arrivals)

    def _all_reduce_report(self, gathered: bool) -> _Report:
        """Combine all ranks' reports, and raise if the ranks have edited a weight differently."""
        runtime = self.runtime
        if unreduced := keeps_own_gradients(runtime):
            runtime.reducer.finish_alone()
        copies = Copies(runtime, runtime.reducer.gradients)
        squared_norm, culprit, digest = self.norm.own_part(unreduced, copies.digest)
        gradients = runtime.reducer.gradients.values()
        masks = ((g.unit.number, ~g.used & ((1 << len(g.unit.params)) - 1)) for g in gradients)
        unused = {number: mask for number, mask in masks if mask}
        diverged = self._local is not None and bool(self._local.diverged())
        edited = [] if diverged else edited_units(runtime)
        sums = copies.mismatch(digest), runtime.expert_load.take()
        mine = _Report(
            squared_norm, unused, runtime.reducer.weight, culprit, gathered, bool(edited), *sums
        )
        if (report := runtime.passes.all_reduce(mine, _combined)).mismatch:
            edited = list(dict.fromkeys(edited + copies.as_edited()))
        if report.edited or report.mismatch:
            check_edits(runtime, edited)
        return report

    def _skip_or_clip(self, norm: float) -> float:
        """Set `overflow` and `grad_norm`, and return the factor that clips the gradients."""
        bf16, limit = self.config.bf16, self.config.gradient_clipping
        not_finite = (not bf16.enabled or bf16.check_grad_overflow) and not math.isfinite(norm)
        self.overflow = not_finite or self.runtime.access.untrained.culprit is not None
        self.grad_norm = math.inf if self.overflow else norm
        return min(1.0, limit / (norm + 1e-6)) if limit else 1.0

    def _skip(self, culprit: str) -> None:
        """Log a skipped step, or raise if skipping more steps cannot help."""
        scale = self.loss_scale
        if scale.at_floor:
            raise FloatingPointError(
                f"The gradient of {culprit} is not finite, and the loss scale is already at its "
                f"floor of {scale.value:g}. Look for an inf or NaN in the forward, lower the "
                "learning rate, or train in bf16."
            )
        self._skips_in_a_row += 1
        if not scale.dynamic and self._skips_in_a_row >= MAX_SKIPS:
            self._skips_in_a_row = 0  # for a script that goes back to a checkpoint
            scaled = " Or set fp16.loss_scale to 0, which searches for a scale." * (scale.value > 1)
            raise FloatingPointError(
                f"The gradients were not finite in {MAX_SKIPS} steps in a row, so all were "
                f"skipped. The first such parameter is {culprit}. Look for an inf or NaN in the "
                f"data, the weights and the loss, with torch.autograd.detect_anomaly().{scaled}"
            )
        if self.runtime.passes.control.rank == 0:
            level = logging.INFO if scale.dynamic else logging.WARNING
            logger.log(level, "Skipping a step: the gradient of %s is not finite.", culprit)

    # The update of each unit

    def _update_units(self, unused: dict[int, int], grad_scale: float) -> None:
        """Update every unit that has gradients, in the order in which the next forward uses them.

        As in PyTorch, a parameter that had no gradient on any rank does not move.
        """
        runtime, updater = self.runtime, self.updater
        self._skips_in_a_row = 0
        if not updater.takes_ties and any(unit.external for unit in runtime.units.values()):
            refuse_ties(updater.optimizer, find_ties(runtime.exclusive_parameters()))
        overlap = None if has_ties(runtime) else self.overlap
        settings = overlap.settings() if overlap is not None else ()  # which may raise
        all_work = UpdateWork(runtime, {}, grad_scale, self.config.zero_optimization)
        for unit, gradient in runtime.reducer.gradients.items():
            if groups := self.groups.by_position(unit, unused.get(unit.number, 0)):
                unit.wait()
                unit.sync_master(None if updater.keeps_edits else WHOLE)
                updater.prepare(unit, groups)
                all_work.groups[gradient] = groups
        later = {g: groups for g, groups in all_work.groups.items() if overlap and overlap.takes(g)}
        now = {g: groups for g, groups in all_work.groups.items() if g not in later}
        self._update_now(all_work._replace(groups=now))
        if overlap is not None and later:
            self.half_updated = True
            overlap.start(all_work._replace(groups=later), settings)
            self.half_updated = False

    def _update_now(self, all_work: UpdateWork) -> None:
        """Update some units on this thread, and wait until they are written."""
        updater, stores = self.updater, self.runtime.resources.stores
        self.half_updated |= bool(all_work.groups)
        try:
            for work in in_rounds(all_work, updater.optimizer):  # one, unless there are ties
                if not updater.takes_tiles:
                    stores.begin_update(self)
                updater.begin(work)
                if work.groups:
                    stores.begin_update(self)  # from here on, a failure leaves half of a step
                # All units share one stream of tiles, so that reading runs ahead into the next.
                tiles = work.read_ahead(self._open_tiles(work))
                for gradient in work.groups:
                    self.update_unit(work, gradient, iter(tiles.__next__, None))
            updater.finish(all_work)
            self.half_updated = False
            self._await_writes()
        finally:
            stores.updates.discard(self)

    def update_unit(self, work: UpdateWork, gradient: Gradient, tiles: Iterable[Tile]) -> None:
        """Update this rank's shard of one unit, and make the result the unit's current weights.

        It depends on no other unit's update. Call it without autograd, after the updater's
        `prepare` and `begin`, with the tiles that `cut` opens for the unit. A persistent unit's
        all-gather is launched here, so all ranks must update the units in the same order.
        """
        unit = gradient.unit

        def update(tile: Tile, tensors: TileTensors) -> None:
            with self.runtime.timeline.span("update", unit.plan.name):
                self.updater.update(tile, tensors, work.grad_scale)

        for tile in tiles:
            work.process(tile, update)
        # A rank that holds only padding has no tile, but its peers still need it for the gather.
        unit.finish_update(work.groups[gradient], wait=not work.settings.overlap_comm)

    def _open_tiles(self, work: UpdateWork) -> Iterator[Tile | None]:
        """Open the tiles of one unit after the other, and yield None after each unit's last."""
        for gradient, groups in work.groups.items():
            if self.updater.takes_tiles:
                state = self.updater.state.shards.get(gradient.unit, {})
                yield from cut(gradient, state, groups, work.settings.sub_group_size)
            yield None

    # The end

    def _await_writes(self) -> None:
        """Wait until offloaded tiles are written, and raise on all ranks if a disk has failed."""
        stores = self.runtime.resources.stores
        stores.settle()
        self.updater.state.await_copies()
        if stores.disks:
            self.runtime.passes.exchange(None)  # any vote reports failures: see Note [Failures]

    def configure_reducer(self) -> None:
        """Give the reducer the next step's loss scale, and say whether it is to reduce at all."""
        scale = self.loss_scale
        stays_local = self._local is not None and self._local.wants_own_gradients()
        self.runtime.begin_step(scale.value, scale.dynamic or scale.value != 1, stays_local)

    # Between steps

    def wait(self) -> None:
        """Wait until the last update is complete, and raise if it is known to have failed."""
        self.updater.wait()
        if self.overlap is not None:
            self.overlap.wait()

    @torch.no_grad()
    def reconcile(self) -> None:
        """Make all ranks' weights equal after 0/1 Adam's local steps. Call it on all ranks."""
        if self._local is None or not (diverged := self._local.diverged()):
            return
        self.runtime.passes.barrier("making the ranks' weights equal after local steps")
        for unit in diverged:
            unit.wait()
            unit.sync_master()
        self.updater.state.take_back_rebound()
        self._local.reconcile(self.runtime)
        for unit, positions in diverged.items():
            unit.finish_update(positions, wait=True)
        self._await_writes()

    def zero_grad(self, set_to_none: bool) -> None:
        """Discard the gradients of the optimizer's parameters."""
        for param in self.groups.untrained if self.runtime.access.may_clear() else ():
            param.grad = None
        self.runtime.access.zero_grad(set_to_none)


def refuse_step(*_: object) -> None:
    """A pre-hook that stops a direct step of the user's optimizer, which has no real gradients."""
    raise RuntimeError(
        "This optimizer belongs to an engine. Call engine.step() or engine.optimizer.step() in "
        "its place."
    )
