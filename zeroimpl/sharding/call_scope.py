"""Running a context manager around each call of a module, by means of torch's forward hooks."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

from torch import nn
from torch.utils.hooks import RemovableHandle

from zeroimpl.sharding.unit import Unit
from zeroimpl.torch_private import (
    forward_pre_hooks,
    frame_compiler,
    outside_transforms,
    uncompiled,
    uncompiled_itself,
)

running: list[tuple["CallScope", AbstractContextManager[None]]] = []
"""The calls of hooked modules that have not returned, outermost first."""


@uncompiled
def unwind(depth: int = 0) -> None:
    """End the calls that an interrupt has cut short. torch runs no forward hook after one."""
    while len(running) > depth:
        running.pop()[1].__exit__(None, None, None)


class CallScope:
    """A pre-forward and a post-forward hook on one module, which enter and exit `around_forward`.

    A subclass says what that does. The hooks stay on the module until `remove`.
    """

    units: Sequence[Unit] = ()
    """The units that a call of the module needs."""

    def __init__(self, module: nn.Module) -> None:
        self.under_compiler = False
        """The latest call came from within `torch.compile`, which will compile the forward."""
        self._handles: list[RemovableHandle] = []
        self.attach(module)

    def around_forward(self, module: nn.Module) -> AbstractContextManager[None]:
        raise NotImplementedError

    def after_forward(self, output: Any) -> None:
        """Look at the module's output, once `around_forward` has ended."""

    def attach(self, module: nn.Module) -> None:
        if not self._handles:
            self._handles = [  # a scripted module hides these methods, but runs the hooks
                nn.Module.register_forward_pre_hook(module, Hook(self._enter, self), prepend=True),
                nn.Module.register_forward_hook(module, Hook(self._leave), always_call=True),
            ]

    def remove(self) -> None:
        while self._handles:
            self._handles.pop().remove()

    def _enter(self, module: nn.Module, args: Any) -> None:
        call = self.around_forward(module)
        running.append((self, call))  # first, since `_leave` runs even if entering raises
        call.__enter__()

    def _leave(self, module: nn.Module, args: Any, output: Any) -> None:
        for depth in reversed(range(len(running))):
            if running[depth][0] is self:
                unwind(depth)
                break
        self.after_forward(output)


class Hook:
    """A module hook that dynamo does not trace, and that is inert in a copy or a pickle."""

    def __init__(
        self, callback: Callable[..., None] | None = None, scope: CallScope | None = None
    ) -> None:
        self._callback, self.scope = callback, scope

    @uncompiled_itself
    def __call__(self, *args: Any) -> None:
        if self.scope is not None:
            self.scope.under_compiler = frame_compiler() is not None  # it is off in `_run`
        self._run(args)

    @uncompiled
    def _run(self, args: tuple[Any, ...]) -> None:
        if self._callback is not None:
            with outside_transforms():
                self._callback(*args)

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return Hook, ()


def scopes_of(module: nn.Module) -> list[CallScope]:
    """Return a module's scopes, in the order in which they were attached."""
    hooks = reversed(forward_pre_hooks(module))
    return [hook.scope for hook in hooks if isinstance(hook, Hook) and hook.scope is not None]
