"""Module hooks: they mark where passes begin and end, and which units a call needs.

Only the modules that the plan names have them, and their ancestors. Anything else that uses a
weight is a touch.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack
from typing import Any

from torch import nn

from zeroimpl.sharding.unit import Unit

Call = Callable[["Site", nn.Module], AbstractContextManager[None]]

running: list[tuple["Site", ExitStack]] = []
"""The calls of hooked modules that have not returned, outermost first."""


def unwind(depth: int = 0) -> None:
    """End calls that an interrupt has cut short: torch runs no hook after one."""
    while len(running) > depth:
        running.pop()[1].close()


class Site:
    """One hooked module."""

    def __init__(self, number: int, module: nn.Module, call: Call) -> None:
        self.number = number
        self.units: Sequence[Unit] = ()
        self._call = call
        self._handles = [
            module.register_forward_pre_hook(Hook(self._enter), prepend=True),
            module.register_forward_hook(Hook(self._leave), always_call=True),
        ]

    def remove(self) -> None:
        for handle in self._handles:
            handle.remove()

    def _enter(self, module: nn.Module, args: Any) -> None:
        stack = ExitStack()
        running.append((self, stack))
        stack.enter_context(self._call(self, module))

    def _leave(self, module: nn.Module, args: Any, output: Any) -> None:
        for depth in reversed(range(len(running))):
            if running[depth][0] is self:
                unwind(depth)
                return


class Hook:
    """A callback that does nothing in a copy or a pickle of its module, which is a plain one."""

    def __init__(self, callback: Callable[..., None] | None = None) -> None:
        self._callback = callback

    def __call__(self, *args: Any) -> None:
        if self._callback is not None:
            self._callback(*args)

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return Hook, ()
