"""The CUDA kernels: whether a GPU can run them, and their launch on torch's current stream.

The native module is imported when the first GPU tensor arrives. Its calls change the thread's
current device, so each is wrapped in `torch.cuda.device`, which restores the old device without
creating a context on it.
"""

import logging
from collections.abc import Sequence
from functools import cache

import torch
from torch import Tensor

from zeroimpl.kernels.tensors import DTYPE_CODES, Row

logger = logging.getLogger("zeroimpl")

_REINSTALL = "reinstall zeroimpl with `pip install --no-cache-dir --force-reinstall --no-deps`"


def cuda_obstacle(device: int) -> str | None:
    """Return why the CUDA kernels cannot run on this GPU, with the remedy, or None if they can."""
    if torch.version.hip:
        return "They need an NVIDIA GPU, and this torch is built for ROCm."
    try:
        from zeroimpl.kernels import _cuda
    except ImportError as error:
        return (
            f"This install lacks them: {error}. Point CUDA_HOME at a CUDA toolkit that suits the "
            f"C++ compiler, unset ZEROIMPL_CUDA_ARCHS, and {_REINSTALL}."
        )
    try:
        with torch.cuda.device(device):
            _cuda.check_device(device)
    except RuntimeError as error:
        major, minor = torch.cuda.get_device_capability(device)
        return (
            f"This card or its driver cannot run them ({error}). Update the driver, or set "
            f"ZEROIMPL_CUDA_ARCHS={major}{minor}, point CUDA_HOME at a CUDA {torch.version.cuda} "
            f"toolkit and {_REINSTALL}."
        )
    return None


def can_run_on(tensor: Tensor) -> bool:
    """Tell whether the tensor is on a GPU that runs the kernels. Warn once of one that does not."""
    return tensor.is_cuda and _runs_kernels(tensor.get_device())


def update(rows: Sequence[Row], device: int) -> None:
    from zeroimpl.kernels import _cuda

    with torch.cuda.device(device):
        _cuda.update(rows, device, torch.cuda.current_stream(device).cuda_stream)


def squared_norm(tensor: Tensor) -> Tensor:
    from zeroimpl.kernels import _cuda

    # torch reuses freed memory only on the stream that allocated it, so `scratch` may go at once.
    scratch = tensor.new_empty(_cuda.NORM_SCRATCH, dtype=torch.float64)
    total = tensor.new_empty((), dtype=torch.float64)
    device = tensor.get_device()
    with torch.cuda.device(device):
        _cuda.squared_norm(
            tensor.data_ptr(),
            DTYPE_CODES[tensor.dtype],
            tensor.numel(),
            scratch.data_ptr(),
            total.data_ptr(),
            device,
            torch.cuda.current_stream(device).cuda_stream,
        )
    return total


@cache
def _runs_kernels(device: int) -> bool:
    if obstacle := cuda_obstacle(device):
        _warn_once(obstacle)
    return obstacle is None


@cache
def _warn_once(obstacle: str) -> None:
    logger.warning(
        "On the GPU, the update and the gradient norm fall back to torch's operations, which are "
        "slower than zeroimpl's CUDA kernels. %s",
        obstacle,
    )
