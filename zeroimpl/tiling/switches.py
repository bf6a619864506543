"""`Switches`: the settings of a module at one moment, to run it later as it would have run then."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn


class Switches:
    """The plain attributes of a module and of its parts, and which parameters they have.

    Between a forward and its tiles, a script may call `eval()`, choose or scale another of PEFT's
    adapters, or leave `disable_adapter()` or `functional_call`.
    """

    def __init__(self, module: nn.Module | None) -> None:
        parts = () if module is None else module.modules()
        self._then = [(vars(part), _switches_of(part)) for part in parts]

    @contextmanager
    def again(self) -> Iterator[None]:
        now = [(state, {k: state[k] for k in then if k in state}) for state, then in self._then]
        try:
            for (state, then), (_, values) in zip(self._then, now, strict=True):
                state.update({key: then[key] for key in values})
            yield
        finally:
            for state, values in now:
                state.update(values)


def _switches_of(module: nn.Module) -> dict[str, Any]:
    """Lists are not copied: PEFT's list of merged adapters must keep describing the weights."""
    return {
        key: x.copy() if type(x) is dict else x
        for key, x in vars(module).items()
        if isinstance(x, bool | int | float | str | list) or type(x) is dict
    }
