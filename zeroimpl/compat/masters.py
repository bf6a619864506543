"""The alias's getters of master weights, which give None for a frozen parameter.

DeepSpeed keeps masters only of what it trains, and its scripts take None to mean "frozen". The
getters of `zeroimpl.utils` return the weight instead, since a frozen EMA has masters too.
"""

from torch import Tensor

from zeroimpl.zero import accessors


def safe_get_full_fp32_param(param: Tensor) -> Tensor | None:
    return accessors.safe_get_full_fp32_param(param) if param.requires_grad else None


def safe_get_local_fp32_param(param: Tensor) -> Tensor | None:
    return accessors.safe_get_local_fp32_param(param) if param.requires_grad else None
