"""The state that `ZeroEngine` shares with the classes that hold groups of its methods."""

from typing import Any

from torch import nn

from zeroimpl.checkpoint.interrupted_update import refuse_half_an_update
from zeroimpl.engine.startup import EngineParts
from zeroimpl.optim.accumulation import Accumulation
from zeroimpl.optim.step import Stepper
from zeroimpl.sharding.edit_check import check_all_edits
from zeroimpl.sharding.runtime import Runtime


class EngineBase(nn.Module):
    """The base of `ZeroEngine`, whose constructor sets these attributes."""

    module: nn.Module
    lr_scheduler: Any
    _parts: EngineParts
    _progress: Accumulation

    def _live_runtime(self) -> Runtime:
        if self._parts.runtime.closed:
            raise RuntimeError(
                "This engine has been destroyed, or a newer one has taken over its model. Use the "
                "newer engine, or call engine.module."
            )
        return self._parts.runtime

    def _stepper(self) -> Stepper:
        self._live_runtime()
        if self._parts.stepper is None:
            raise RuntimeError(
                'This engine has no optimizer. Give the config an "optimizer" block, or pass '
                "optimizer= or model_parameters=."
            )
        return self._parts.stepper

    def _prepare_micro_batch(self) -> None:
        """Tell the runtime whether the next micro-batch is the last of its step."""
        progress = self._progress
        at_boundary = progress.at_boundary and progress.managed
        self._parts.runtime.begin_micro_batch(at_boundary, progress.sizes.accumulation)

    def _prepare_export(self) -> None:
        refuse_half_an_update(self._parts.stepper)
        self._reconcile()
        runtime = self._parts.runtime
        if runtime.stage == 3 and runtime.failure is None and not runtime.closed:
            check_all_edits(runtime, "an export of the weights")

    def _reconcile(self) -> None:
        """Make all ranks' weights equal again, if the optimizer has taken local steps."""
        if self._parts.stepper is not None and self._parts.runtime.failure is None:
            self._parts.stepper.reconcile()
