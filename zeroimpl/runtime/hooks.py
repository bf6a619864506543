"""Module hooks: they mark where passes begin and end, and which units a call needs.

Only the modules that the plan names have them, and their ancestors. Anything else that uses a
weight is a touch.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from zeroimpl.observe.timeline import Timeline
from zeroimpl.sharding.compiling import uncompiled, uncompiled_itself
from zeroimpl.sharding.unit import Unit
from zeroimpl.torch_private import forward_pre_hooks, frame_compiler, outside_transforms

Call = Callable[["Site", nn.Module], AbstractContextManager[None]]

running: list[tuple["Site", AbstractContextManager[None]]] = []
"""The calls of hooked modules that have not returned, outermost first."""


@uncompiled
def unwind(depth: int = 0) -> None:
    """End calls that an interrupt has cut short: torch runs no hook after one."""
    while len(running) > depth:
        running.pop()[1].__exit__(None, None, None)


class Site:
    """One hooked module."""

    def __init__(
        self, number: int, module: nn.Module, call: Call, timeline: Timeline | None = None
    ) -> None:
        self.number, self._timeline = number, timeline
        self.name = ""
        """Under which its calls are shown on the timeline, if they are."""
        self.units: Sequence[Unit] = ()
        self.under_compiler = False
        """The latest call came from within `torch.compile`, which will compile the forward."""
        self._call = call
        self._handles: list[RemovableHandle] = []
        self.attach(module)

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
        call = self._call(self, module)
        running.append((self, call))  # first, since `_leave` runs even if entering raises
        call.__enter__()

    def _leave(self, module: nn.Module, args: Any, output: Any) -> None:
        for depth in reversed(range(len(running))):
            if running[depth][0] is self:
                unwind(depth)
                break
        if self.name and self._timeline and self._timeline.is_watched:
            _mark_backward(output, self._timeline, self.name)


def _mark_backward(output: Any, timeline: Timeline, name: str) -> None:
    for tensor in _tensors(output):
        if tensor.grad_fn is not None:
            tensor.grad_fn.register_prehook(uncompiled(lambda _: timeline.backward_reaches(name)))
            return


def _tensors(output: Any) -> Iterator[Tensor]:
    if isinstance(output, Tensor):
        yield output
    elif isinstance(output, Mapping | list | tuple):
        for item in output.values() if isinstance(output, Mapping) else output:
            yield from _tensors(item)


class Hook:
    """A callback that does nothing in a copy or a pickle of its module, which is a plain one."""

    def __init__(
        self, callback: Callable[..., None] | None = None, site: Site | None = None
    ) -> None:
        self._callback, self.site = callback, site

    @uncompiled_itself
    def __call__(self, *args: Any) -> None:
        if self.site is not None:
            self.site.under_compiler = frame_compiler() is not None  # it is off in `_run`
        self._run(args)

    @uncompiled
    def _run(self, args: tuple[Any, ...]) -> None:
        if self._callback is not None:
            with outside_transforms():
                self._callback(*args)

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return Hook, ()


def sites_of(module: nn.Module) -> list[Site]:
    """Return a module's sites, in the order in which they were attached."""
    hooks = reversed(forward_pre_hooks(module))
    return [hook.site for hook in hooks if isinstance(hook, Hook) and hook.site is not None]
