"""One-pass optimizer kernels: native code on the CPU and CUDA, torch operations elsewhere."""

from zeroimpl.kernels.buffers import Buffers
from zeroimpl.kernels.coefficients import (
    AdagradSettings,
    AdamSettings,
    LionSettings,
    Settings,
    SgdSettings,
)
from zeroimpl.kernels.cuda import cuda_obstacle
from zeroimpl.kernels.norm import squared_norm
from zeroimpl.kernels.paths import force_vector_path, vector_path, vector_paths
from zeroimpl.kernels.update import Segment, fused_step, fused_step_many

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
