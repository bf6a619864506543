"""Calling a function just before the script blocks in one of torch's process groups.

torch has no such hook, and a group takes no attributes. But every function of `torch.distributed`
ends in a method of `ProcessGroup`, however the script has imported it. So while any group has a
hook, those methods are descriptors. For all other groups they return torch's own method.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch.distributed as dist

from zeroimpl.torch_private import COLLECTIVE_METHODS, uncompiled

SHUTDOWN = "shutdown"
"""The method that `destroy_process_group` calls."""

Hook = Callable[[dist.ProcessGroup, str], None]
"""Takes the group, and the name of the method that is about to run."""

_hooks: list[tuple[dist.ProcessGroup, Hook]] = []


def add_hook(group: dist.ProcessGroup, hook: Hook) -> None:
    """Call `hook` before each collective of `group` without `async_op`, and before its shutdown.

    A group of a class written in Python has methods of its own, and gets no hook.
    """
    if type(group) is not dist.ProcessGroup:
        return
    for name in () if _hooks else (*COLLECTIVE_METHODS, SHUTDOWN):
        setattr(dist.ProcessGroup, name, _HookedMethod(name))
    _hooks.append((group, hook))


def remove_hook(hook: Hook) -> None:
    _hooks[:] = [each for each in _hooks if each[1] != hook]
    for name, method in () if _hooks else list(vars(dist.ProcessGroup).items()):
        if isinstance(method, _HookedMethod):
            setattr(dist.ProcessGroup, name, method.original)


class _HookedMethod:
    def __init__(self, name: str) -> None:
        self._name, self.original = name, vars(dist.ProcessGroup)[name]

    @uncompiled
    def __get__(self, group: dist.ProcessGroup | None, owner: type | None = None) -> Any:
        method = self.original.__get__(group, owner)
        is_hooked = any(hooked is group for hooked, _ in _hooks)
        return partial(_call, group, self._name, method) if is_hooked else method


@uncompiled
def _call(group: Any, name: str, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    blocks = any(getattr(arg, "asyncOp", None) is False for arg in (*args, *kwargs.values()))
    if blocks or name == SHUTDOWN:
        for hook in [hook for hooked, hook in _hooks if hooked is group]:
            hook(group, name)
    return method(*args, **kwargs)
