"""Noticing parameters that a script adds to the model after the engine has been built.

Outside a unit, each rank would give one its own gradient, and whatever trains it would go wrong.
"""

from itertools import chain

from torch import nn

from zeroimpl.sharding.home import home_of
from zeroimpl.torch_private import member_tables


class Growth:
    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._look()

    def new_parameters(self) -> list[nn.Parameter]:
        """Return those that are in no unit, if the model has changed since the last call."""
        if self._members() == self._seen:
            return []
        self._look()
        params = (p for p in self._model.parameters() if isinstance(p, nn.Parameter))
        real = (p for p in params if not nn.parameter.is_lazy(p) and home_of(p) is None)
        return [p for p in real if p.is_floating_point() or p.is_complex()]

    def _look(self) -> None:
        self._tables = [t for module in self._model.modules() for t in member_tables(module)]
        self._seen = self._members()

    def _members(self) -> list[int]:
        """This takes a tenth of the time of `model.parameters()`."""
        return list(map(id, chain.from_iterable(map(dict.values, self._tables))))
