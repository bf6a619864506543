"""How a parameter finds the unit that it is in, and through that its `Runtime`."""

from typing import TYPE_CHECKING, Any, NamedTuple

from torch import Tensor

if TYPE_CHECKING:
    from zeroimpl.sharding.unit import Unit

INFO = "_zeroimpl_info"
"""The attribute of a parameter that holds its `ParamInfo`."""


class ParamInfo(NamedTuple):
    unit: "Unit"
    position: int
    """The parameter's index in `unit.params`."""


def param_info(param: Tensor) -> ParamInfo | None:
    """Return a parameter's info, or None if neither an engine nor `zero.Init` has it."""
    return vars(param).get(INFO)


def known_info(param: Any) -> ParamInfo:
    """Return the info of a parameter that is known to be in a unit."""
    return vars(param)[INFO]


def name_of(info: ParamInfo) -> str:
    return info.unit.plan.parameters[info.position].name
