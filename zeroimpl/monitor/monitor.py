"""How an engine is watched.

It runs each forward, backward and step inside a `Phase`. On the first rank of a run whose config
asks for reports, the phases tell a `Reporter`. Otherwise they only look out for an error that says
that memory has run out.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn

from zeroimpl.monitor.memory import MemoryTracker
from zeroimpl.monitor.reporter import Reporter
from zeroimpl.optim.accumulation import Accumulation
from zeroimpl.optim.step import Stepper
from zeroimpl.schedule.passes import LossFactors
from zeroimpl.torch_private import uncompiled


class Monitor:
    def __init__(self, tracker: MemoryTracker, reporter: Reporter | None) -> None:
        self._reporter = reporter
        self.forward = Phase("forward", tracker, reporter)
        self.backward = Phase("backward", tracker, reporter)
        self.step = Phase("step", tracker, reporter)

    @uncompiled
    def runner(self, model: nn.Module) -> Callable[..., Any]:
        """Return the model. While its operations are counted, `torch.compile` must not see it."""
        counted = self._reporter is not None and self._reporter.due_profile()
        return torch.compiler.disable(model.__call__) if counted else model

    def note_loss(self, loss: Tensor, terms: LossFactors) -> None:
        if self._reporter is not None:
            self._reporter.note_loss(loss, terms)

    def note_update(self, stepper: Stepper, count: Accumulation) -> None:
        if self._reporter is not None:
            self._reporter.report(stepper, count)

    def close(self) -> None:
        if self._reporter is not None:
            self._reporter.close()


class Phase:
    def __init__(self, name: str, tracker: MemoryTracker, reporter: Reporter | None = None) -> None:
        self._name, self._tracker, self._reporter = name, tracker, reporter
        self._running: list[AbstractContextManager[None]] = []

    @uncompiled
    def __enter__(self) -> None:
        if self._reporter is not None:
            (watching := self._reporter.watching(self._name)).__enter__()
            self._running.append(watching)

    @uncompiled
    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        if self._running:
            self._running.pop().__exit__(None, None, None)
        if error is not None:
            self._tracker.explain(error, self._name)
