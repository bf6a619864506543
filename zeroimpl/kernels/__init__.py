"""The optimizer's two loops, the update and the gradient norm, each in one pass over memory.

ops.py             the entry points, which check their arguments and pick a back end: start here
coefficients.py    from an optimizer's settings to the numbers of one update
tensors.py         the checks that make it safe to pass a tensor's address to native code
cpu.py, cuda.py    the native back ends, whose source is in csrc/
fallback.py        the same arithmetic in torch operations, for other devices and dtypes
"""

from zeroimpl.kernels.coefficients import (
    AdagradSettings,
    AdamSettings,
    LionSettings,
    Settings,
    SgdSettings,
)
from zeroimpl.kernels.cpu import force_vector_path, vector_path, vector_paths
from zeroimpl.kernels.cuda import cuda_obstacle
from zeroimpl.kernels.ops import Segment, fused_step, fused_step_many, squared_norm
from zeroimpl.kernels.tensors import Buffers

__all__ = [
    "AdagradSettings",
    "AdamSettings",
    "Buffers",
    "LionSettings",
    "Segment",
    "Settings",
    "SgdSettings",
    "cuda_obstacle",
    "force_vector_path",
    "fused_step",
    "fused_step_many",
    "squared_norm",
    "vector_path",
    "vector_paths",
]
