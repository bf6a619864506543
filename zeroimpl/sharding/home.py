"""How a parameter finds its unit, and what it may ask of the runtime that has it."""

from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from torch import Tensor, nn

from zeroimpl.sharding.loan import Loan

if TYPE_CHECKING:
    from zeroimpl.sharding.unit import Unit

HOME = "_zeroimpl_home"
SPENT = object()
"""The stamp of a gradient that an `optimizer.step()` has used up, and nobody has cleared."""


class Home(NamedTuple):
    unit: "Unit"
    position: int


class Keeper(Protocol):
    """The runtime, as a parameter sees it."""

    @property
    def stage(self) -> int: ...

    def touch(self, units: Sequence["Unit"]) -> AbstractContextManager[None]:
        """Gather and expose units for the length of a `with` block."""

    def write(self, home: Home, value: Tensor) -> None:
        """Set a whole parameter, without a gather, to a value that every rank has."""

    def in_pass(self) -> bool: ...

    def replace(self, param: nn.Parameter, value: Tensor) -> None:
        """Handle `param.data = value` where the shape, dtype or device differs."""

    def move(self, home: Home, to_host: bool) -> None:
        """Take note that the script has moved a parameter's weights to the host, or back."""

    def keep_address(self, alias: Tensor) -> None:
        """Keep a weight where it is until the running module returns, or else the next pass."""

    def forget(self, param: nn.Parameter, value: Tensor) -> None:
        """Take note that a parameter leaves its unit, for the memory of `value`."""

    def exclusive_parameters(self) -> Iterable[nn.Parameter]:
        """Return the parameters that another keeper must take all or none of."""

    def gradient_stamp(self, home: Home) -> object | None:
        """Return None if there is no gradient, or a token that changes when it is cleared."""

    def borrow_gradient(self, home: Home) -> Tensor:
        """Assemble the whole gradient, with all ranks. Edits of it reach the shards."""

    def loan_of(self, home: Home) -> Loan | None:
        """Return what `borrow_gradient` has assembled."""

    def set_gradient(self, home: Home, value: Tensor | None) -> None:
        """Handle `param.grad = value`."""


def home_of(param: Tensor) -> Home | None:
    return vars(param).get(HOME)


def own_home(param: Any) -> Home:
    """For a parameter that is known to have one."""
    return vars(param)[HOME]
