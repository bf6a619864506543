"""One-pass optimizer kernels: native code on the CPU and CUDA, torch operations elsewhere."""

from zeroimpl.kernels.adam import AdamBuffers, Segment, adam_step, adam_step_many
from zeroimpl.kernels.coefficients import AdamSettings
from zeroimpl.kernels.cuda import cuda_obstacle
from zeroimpl.kernels.norm import squared_norm
from zeroimpl.kernels.paths import force_vector_path, vector_path, vector_paths

__all__ = [
    "AdamBuffers",
    "AdamSettings",
    "Segment",
    "adam_step",
    "adam_step_many",
    "cuda_obstacle",
    "force_vector_path",
    "squared_norm",
    "vector_path",
    "vector_paths",
]
