"""Parameters made from a parameter in the depot. No registration hook sees them come."""

import sys
from functools import cache
from typing import Any

from torch import Tensor, nn

from zeroimpl.sharding.home import home_of
from zeroimpl.sharding.parameter import Classes, move_out
from zeroimpl.sharding.unit import Unit


class DepotUnit(Unit):
    """A unit whose parameters notice being copied."""

    def take_over(self) -> None:
        super().take_over()
        self._classes = [_noticing(classes) for classes in self._classes]
        for param, classes in zip(self.params, self._classes, strict=True):
            param.__class__ = classes.hidden


class _Noticing:
    __slots__ = ()

    def __deepcopy__(self: Any, memo: dict[int, Any]) -> nn.Parameter:
        """`nn.TransformerEncoder` copies all its layers before it registers the first."""
        copy = super().__deepcopy__(memo)  # type: ignore[misc]
        home: Any = home_of(self)
        home.unit.keeper.copied(home, copy)
        return copy

    def detach(self: Any) -> Tensor:
        """`nn.Parameter(weight)`, as in `weight_norm`, insists on the class of a plain parameter.

        The two are meant to share their memory, so this one becomes whole again.
        """
        if sys._getframe(1).f_code is not nn.Parameter.__new__.__code__:
            return super().detach()  # type: ignore[misc]
        move_out(self, self.data.clone())
        twin = nn.Parameter(self.data, requires_grad=False)
        twin.__class__ = type(self)
        return twin


@cache
def _noticing(classes: Classes) -> Classes:
    return Classes(*(type(base.__name__, (_Noticing, base), {}) for base in classes))
