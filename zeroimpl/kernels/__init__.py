"""One-pass optimizer kernels: native code on the CPU and CUDA, torch operations elsewhere."""

from zeroimpl.kernels.buffers import Buffers
from zeroimpl.kernels.coefficients import (
    AdagradSettings,
    AdamSettings,
    LionSettings,
    Settings,
    SgdSettings,
)
from zeroimpl.kernels.dispatch import cuda_obstacle, force_vector_path, vector_path, vector_paths
from zeroimpl.kernels.ops import Segment, fused_step, fused_step_many, squared_norm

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
