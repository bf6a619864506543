"""The reports that a config asks for, from the first rank.

None of them communicates, and none reads a value from the device before the step is over.
"""

import json
import time
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

from zeroimpl.config import Config
from zeroimpl.device.device import Usage
from zeroimpl.metrics.text import amount
from zeroimpl.metrics.timeline import Stopwatch
from zeroimpl.monitor.flops import FlopsProfile
from zeroimpl.monitor.memory import MemoryTracker
from zeroimpl.monitor.timers import CollectiveTimer, Times, TrafficLog
from zeroimpl.monitor.writers import Writers
from zeroimpl.optim.accumulation import Accumulation
from zeroimpl.optim.step import Stepper
from zeroimpl.schedule.passes import LossFactors
from zeroimpl.sharding.plan import Plan
from zeroimpl.sharding.runtime import Runtime


class Outlets(NamedTuple):
    """The parts that may fail to start, and so are opened with the engine's other checks."""

    writers: Writers
    profile: FlopsProfile | None


def open_outlets(config: Config, model: nn.Module, trains: bool) -> Outlets | None:
    """None if there is nothing to report. An engine that does not train has no steps to tell of."""
    profiler = config.flops_profiler
    counts = trains and profiler.enabled and profiler.profile_step >= 0
    profile = FlopsProfile(profiler, model) if counts else None
    writers = Writers(config if trains else Config())
    prints = config.steps_per_print or config.wall_clock_breakdown or config.memory_breakdown
    wanted = profile or writers or config.comms_logger.enabled or config.dump_state
    return Outlets(writers, profile) if wanted or (trains and prints) else None


@dataclass
class _Stretch:
    """The steps since the last printed report."""

    began: float = field(default_factory=time.perf_counter)
    steps: int = 0
    times: Times = field(default_factory=Times)
    memory: dict[str, Usage] = field(default_factory=dict)


class Reporter:
    def __init__(
        self, config: Config, outlets: Outlets, runtime: Runtime, tracker: MemoryTracker
    ) -> None:
        self._config, self._runtime, self._tracker = config, runtime, tracker
        self._writers, self._profile = outlets
        self._stopwatch, self._times = Stopwatch(runtime.resources.device), Times()
        self._stretch, self._steps_done, self._flops = _Stretch(), 0, 0
        self._losses: list[tuple[Tensor, float]] = []
        self._weight = 0.0

        logs = config.comms_logger.enabled
        log = TrafficLog(config.comms_logger, self._stopwatch) if logs else None
        self._meter = CollectiveTimer(self._stopwatch, self._times, log)
        if log or config.wall_clock_breakdown:
            self._meter.install(runtime.resources.comm)
        self.close = weakref.finalize(self, _close, self._writers, log)
        """Also runs when the engine is dropped, or the process ends."""
        if config.dump_state:
            plan = Plan(tuple(unit.plan for unit in runtime.units.values()))
            print(json.dumps(config.model_dump(), indent=2, default=repr), plan, sep="\n")

    # During a step

    @contextmanager
    def watching(self, phase: str) -> Iterator[None]:
        """A recompute is part of its backward, and an evaluation is part of no step."""
        if self._meter.phase or (phase == "forward" and not torch.is_grad_enabled()):
            yield
            return
        profile = None if phase == "step" else self.due_profile()
        with ExitStack() as stack:
            if profile:
                stack.enter_context(profile.counting(phase))
            if profile or self._config.wall_clock_breakdown:
                record = partial(self._times.add, phase)
                stack.callback(self._stopwatch.stop, self._stopwatch.start(), record)
            self._meter.phase = phase
            stack.callback(setattr, self._meter, "phase", None)
            yield
        if self._config.memory_breakdown:
            self._stretch.memory[phase] = self._runtime.resources.device.memory()

    def note_loss(self, loss: Tensor, terms: LossFactors) -> None:
        weight, share = terms.weight, self._runtime.reducer.batch_factor if terms.divided else 1.0
        if not self._runtime.access.had_backward:  # `zero_grad` may have dropped a batch
            self._losses, self._weight = [], 0.0
        if weight != 0:  # the mean of no tokens is NaN
            kept = loss.detach().reshape(()).to(torch.float32, copy=True)
            self._losses.append((kept, weight or share))
            self._weight += weight or 0.0

    # After it

    def report(self, stepper: Stepper, count: Accumulation) -> None:
        step, period = count.global_steps, self._config.steps_per_print
        printing = step % (period or 1) == 0
        self._stopwatch.read_all()
        if (profile := self.due_profile()) and profile.by_phase:
            profile.publish(step, self._times.total["forward"] + self._times.total["backward"])
            self._flops, self._profile = profile.by_phase.total(), None
        loss = self._loss() if self._writers or (period and printing) else None
        if self._writers:
            self._write(loss, stepper, count)
        self._times.move_to(self._stretch.times)
        self._stretch.steps += 1
        self._losses, self._weight, self._steps_done = [], 0.0, step
        if printing:
            for line in self._lines(loss, stepper, count):
                print(f"step {step}: {line}", flush=True)
            self._stretch = _Stretch()

    def due_profile(self) -> FlopsProfile | None:
        profile = self._profile
        return profile if profile and self._steps_done >= profile.settings.profile_step else None

    def _loss(self) -> float | None:
        """None after a plain `loss.backward()`, whose loss the engine never sees."""
        if not self._losses:
            return None
        total = sum(loss * share for loss, share in self._losses)
        return float(total) / (self._weight or 1.0)

    def _write(self, loss: float | None, stepper: Stepper, count: Accumulation) -> None:
        """As in DeepSpeed, the loss belongs to the weights before the step, and the rest after."""
        size = count.sizes.total
        before, after = (
            (count.global_samples - size, count.global_samples)
            if size
            else (count.global_steps - 1, count.global_steps)
        )
        if loss is not None:
            self._writers.write({"train_loss": loss}, before)
        scalars = {"lr": _rates(stepper)[0], "grad_norm": stepper.grad_norm or 0.0}
        if self._scales_loss(stepper):
            scalars["loss_scale"] = stepper.loss_scale.value
        if self._config.wall_clock_breakdown:
            scalars |= self._times.scalars()
        self._writers.write(scalars, after)

    def _lines(self, loss: float | None, stepper: Stepper, count: Accumulation) -> Iterator[str]:
        config, stretch = self._config, self._stretch
        if config.steps_per_print:
            yield ", ".join(self._progress(loss, stepper, count))
        if config.wall_clock_breakdown:
            yield stretch.times.line(stretch.steps)
        if config.memory_breakdown:
            after = (f"{amount(u.now, 'B')} after {phase}" for phase, u in stretch.memory.items())
            # Linux updates a process's peak lazily, so an earlier reading may be the higher one.
            readings = [*stretch.memory.values(), self._runtime.resources.device.memory()]
            peak = f"{amount(max(u.peak for u in readings), 'B')} at most"
            yield f"memory {', '.join([*after, peak])}\n{self._tracker.holdings().table()}"

    def _progress(self, loss: float | None, stepper: Stepper, count: Accumulation) -> Iterator[str]:
        seconds = (time.perf_counter() - self._stretch.began) / self._stretch.steps
        if loss is not None:
            yield f"loss {loss:.4g}"
        yield f"lr {' '.join(f'{rate:.3g}' for rate in _rates(stepper))}"
        yield f"gradient norm {stepper.grad_norm:.4g}"
        if self._scales_loss(stepper):
            yield f"loss scale {stepper.loss_scale.value:g}"
        yield f"{count.skipped_steps} skipped"
        yield f"{seconds:.3g} s a step"
        if count.sizes.total:
            yield f"{count.sizes.total / seconds:,.1f} samples/s"
        if self._flops:
            yield f"{amount(self._flops / seconds, 'FLOP/s')} a rank"

    def _scales_loss(self, stepper: Stepper) -> bool:
        return self._config.fp16.enabled or stepper.loss_scale.dynamic


def _rates(stepper: Stepper) -> list[float]:
    return [float(group["lr"]) for group in stepper.updater.optimizer.param_groups]


def _close(writers: Writers, log: TrafficLog | None) -> None:
    writers.close()
    if log is not None:
        log.close()
