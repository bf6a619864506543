"""`ReplacedForward`: giving one module another forward for as long as an engine has it."""

from collections.abc import Callable
from functools import partial
from types import MethodType
from typing import Any

from torch import nn

from zeroimpl.torch_private import uncompiled_itself


def own_forward(module: nn.Module) -> Callable[..., Any] | None:
    """Return the forward that a script or a library has put on this very module, if any."""
    forward = vars(module).get("forward")
    if type(forward) is ReplacedForward:
        return forward.earlier
    return None if getattr(forward, "__func__", None) is type(module).forward else forward


class ReplacedForward:
    """Stands for a module's forward until `remove`, in the place of an older engine's if need be.

    It breaks the graph of `torch.compile`. In a copy or a pickle, it is the original forward.
    """

    def __init__(self, module: nn.Module, forward: Callable[..., Any]) -> None:
        self.earlier = own_forward(module)
        self._module, self._forward = module, forward
        vars(module)["forward"] = self

    @classmethod
    def around(cls, module: nn.Module, wrapper: Callable[..., Any]) -> "ReplacedForward":
        """Wrap whatever forward a module has, also a replaced one. `wrapper` gets that first."""
        inner, replaced = vars(module).get("forward"), cls(module, wrapper)
        if isinstance(inner, ReplacedForward):
            replaced.earlier = inner
        replaced._forward = partial(wrapper, replaced.original)
        return replaced

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        """For `inspect.signature`, from which `generate` and `Trainer` learn a model's inputs."""
        return self.earlier or MethodType(type(self._module).forward, self._module)

    @uncompiled_itself
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._forward(*args, **kwargs)

    @uncompiled_itself
    def original(self, /, *args: Any, **kwargs: Any) -> Any:
        if self.earlier is not None:
            return self.earlier(*args, **kwargs)
        return type(self._module).forward(self._module, *args, **kwargs)

    def remove(self) -> None:
        self._forward = self.original  # for a script that has wrapped this in a forward of its own
        attributes = vars(self._module)
        if attributes.get("forward") is self:
            del attributes["forward"]
            attributes.update({} if self.earlier is None else {"forward": self.earlier})

    def __reduce__(self) -> tuple[Any, ...]:
        """The copy of the module has no attributes yet, so `getattr` finds its class's forward."""
        if self.earlier is None:
            return getattr, (self._module, "forward")
        return _itself, (self.earlier,)


class LastingForward(ReplacedForward):
    """A later replacement wraps this one, as it does a script's, instead of taking its place."""


def _itself(forward: Callable[..., Any]) -> Callable[..., Any]:
    return forward
