"""What all parts of `ZeroEngine` share."""

from typing import Any

from torch import nn

from zeroimpl.engine.accumulation import Accumulation
from zeroimpl.engine.startup import Parts
from zeroimpl.optim.step import Stepper
from zeroimpl.runtime.runtime import Runtime


class Base(nn.Module):
    module: nn.Module
    lr_scheduler: Any
    _parts: Parts
    _count: Accumulation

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
        reducer = self._parts.runtime.reducer
        reducer.at_boundary = self._count.at_boundary and self._count.managed
        reducer.batch_factor = 1 / self._count.sizes.accumulation
