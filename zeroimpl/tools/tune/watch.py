"""Watching a rank's engine: it gets the candidate's changes, and its steps are timed."""

import traceback
import warnings
from collections.abc import Callable
from dataclasses import asdict, replace
from functools import partial
from typing import Any

import torch

from zeroimpl.config import Config, ConfigError, load_config, read_config
from zeroimpl.device.choice import device_for_this_rank
from zeroimpl.engine import engine, startup
from zeroimpl.engine.startup import EngineArguments, LaidOut, Parts
from zeroimpl.monitor.memory import MemoryTracker
from zeroimpl.optim import onebit
from zeroimpl.optim.step import Stepper
from zeroimpl.optim.updaters import steps_like
from zeroimpl.tools.tune.candidates import LAYOUTS, Scene
from zeroimpl.tools.tune.changes import changed, values_of
from zeroimpl.tools.tune.guards import exhausted, facts_of
from zeroimpl.tools.tune.notes import Notebook, Orders

_NO_RECORDS = dict.fromkeys(
    ("tensorboard", "csv_monitor", "wandb", "flops_profiler", "zeroimpl.trace")
)
_MOST_SKIPPED = 200


class Watch:
    def __init__(self, orders: Orders, notebook: Notebook) -> None:
        self._orders, self._notebook = orders, notebook
        self._steps = self._skipped = 0
        self._stamp: Any = None

    def install(self) -> None:
        explain = MemoryTracker.explain

        def explain_and_stop(tracker: MemoryTracker, error: BaseException, phase: str) -> None:
            """A script that caught this would go on with a smaller batch, or without the batch."""
            explain(tracker, error, phase)
            if exhausted(error):
                traceback.print_exception(error)
                self._notebook.stop("error", **facts_of(error))

        MemoryTracker.explain = explain_and_stop  # type: ignore[assignment, method-assign]
        engine.start = partial(self._start, engine.start)
        if self._orders.wants_scene:
            startup.lay_out = partial(self._lay_out, startup.lay_out)

    def _start(self, start: Callable[..., Parts], request: EngineArguments, *rest: Any) -> Parts:
        config = read_config(request.config)
        given = request.optimizer, request.model_parameters, config.get("optimizer")
        if any(one is not None for one in given):
            self._notebook.write("config", reader="engine", config=config)
            config = changed(config, self._orders.changes)
        parts = start(replace(request, config=changed(config, _NO_RECORDS)), *rest)
        if parts.stepper is not None:
            if self._notebook.trains:
                self._notebook.stop("second engine")
            self._notebook.trains = True
            self._notebook.write("engine", values=values_of(parts.config), work=_work(parts))
            self._time(parts.stepper)
        return parts

    def _lay_out(
        self,
        lay_out: Callable[..., LaidOut],
        request: EngineArguments,
        config: Config,
        *rest: Any,
        **named: Any,
    ) -> LaidOut:
        """Ask the planner about all layouts now, since the engine's start may run out of memory."""
        laid = lay_out(request, config, *rest, **named)
        if laid.updater is None:
            return laid
        again, needs = replace(request, optimizer=laid.updater.optimizer), {}
        for layout in LAYOUTS:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                try:
                    other = load_config(changed(read_config(config), layout.changes("any")))
                    stored = lay_out(again, other, *rest, **named).footprint
                except ConfigError:  # its trial will say why
                    continue
            needs[layout.name] = {
                kind: sum(sizes.total() for where, sizes in stored.items() if where.kind == kind)
                for kind in ("device", "host", "disk")
            }
        self._notebook.write("scene", scene=asdict(_scene(config, laid, needs)))
        return laid

    def _time(self, stepper: Stepper) -> None:
        """Every update ends in `finish`, also on an idle rank and by `optimizer.step()`."""
        carry_out = stepper.carry_out

        def carry_out_and_note(messages: Any) -> None:
            carry_out(messages)
            self._note_step(stepper)

        stepper.carry_out = carry_out_and_note  # type: ignore[method-assign]

    def _note_step(self, stepper: Stepper) -> None:
        device = stepper.runtime.resources.device
        before, self._stamp = self._stamp, device.stamp()
        if stepper.overflow:  # A skipped step takes less time and memory than a real one.
            self._skipped += 1
            self._notebook.write("skipped")
            if self._skipped == _MOST_SKIPPED:
                error = FloatingPointError(
                    f"{_MOST_SKIPPED} steps had gradients that are not finite"
                )
                self._notebook.stop("error", **facts_of(error))
            return
        seconds = None if before is None else device.seconds_between(before, self._stamp)
        self._notebook.write("step", seconds=seconds, peak=device.memory().peak)
        self._steps += 1
        if self._steps == self._orders.steps:
            self._notebook.stop("done")


def _work(parts: Parts) -> dict[str, Any]:
    """What must be the same in all trials."""
    units = [unit.plan for unit in parts.runtime.units.values()]
    return {
        "the batch sizes": parts.sizes,
        "the precision": [*sorted({str(unit.dtype) for unit in units}), parts.autocast_dtype],
        "the number of trained parameters": sum(unit.numel for unit in units if unit.trainable),
    }


def _scene(config: Config, laid: LaidOut, needs: dict[str, dict[str, int]]) -> Scene:
    assert laid.updater is not None
    where, zero, optimizer = (
        device_for_this_rank().where,
        config.zero_optimization,
        laid.updater.optimizer,
    )
    compresses = any(steps_like(optimizer, kind) for kind in onebit.OFFERED.values())
    units = laid.model_plan.plan.units
    sizes = sorted(unit.numel for unit in units if not unit.tied) or [0]
    return Scene(
        ranks=laid.topology.shard.size * laid.topology.replicate.size,
        gpu_bytes=torch.cuda.mem_get_info(where)[1] if where.type == "cuda" else None,
        elements=sum(unit.numel for unit in units),
        units=len(units),
        unit_size=sizes[len(sizes) * 2 // 3],
        lossy=compresses or zero.zero_quantized_weights or zero.zero_quantized_gradients,
        needs=needs,
    )
