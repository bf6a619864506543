"""The header of a safetensors file.

    | 8 bytes: length of the header | header: JSON | the tensors, side by side |

The safetensors library writes only tensors that are all in memory at once, which sharded state
never is.
"""

import json
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

DTYPES = {
    "BOOL": torch.bool,
    "U8": torch.uint8,
    "U16": torch.uint16,
    "U32": torch.uint32,
    "U64": torch.uint64,
    "I8": torch.int8,
    "I16": torch.int16,
    "I32": torch.int32,
    "I64": torch.int64,
    "F4": torch.float4_e2m1fn_x2,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E4M3FNUZ": torch.float8_e4m3fnuz,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E5M2FNUZ": torch.float8_e5m2fnuz,
    "F8_E8M0": torch.float8_e8m0fnu,
    "BF16": torch.bfloat16,
    "F16": torch.float16,
    "F32": torch.float32,
    "F64": torch.float64,
    "C64": torch.complex64,
}
CODES = {dtype: code for code, dtype in DTYPES.items()}


class Described(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def shape_in_file(tensor: Described) -> tuple[int, ...]:
    """torch counts pairs of 4-bit values along the last dimension, and the file single ones."""
    if tensor.dtype != DTYPES["F4"]:
        return tensor.shape
    *outer, pairs = tensor.shape or (1,)
    return (*outer, 2 * pairs)


def shape_in_torch(shape: Sequence[int], dtype: torch.dtype) -> tuple[int, ...]:
    """Undo `shape_in_file`."""
    if dtype != DTYPES["F4"]:
        return tuple(shape)
    if not shape or shape[-1] % 2:
        raise ValueError(f"torch cannot pack 4-bit values of shape {tuple(shape)} in pairs")
    return (*shape[:-1], shape[-1] // 2)


def flat_on_host(tensor: torch.Tensor) -> torch.Tensor:
    """Return the elements side by side, in row-major order."""
    flat = tensor.detach().resolve_conj().resolve_neg().cpu().reshape(-1)
    return flat if flat.stride() == (1,) else flat.clone(memory_format=torch.contiguous_format)


def widest_first(tensors: Mapping[str, Described]) -> dict[str, Described]:
    """In this order, every tensor starts on a multiple of its element's size."""
    return dict(sorted(tensors.items(), key=lambda item: -item[1].dtype.itemsize))


def header(
    tensors: Mapping[str, Described], metadata: Mapping[str, str], alignment: int = 8
) -> tuple[bytes, dict[str, int]]:
    """Return all that comes before the tensors, and where in the file each of them starts."""
    fields: dict[str, Any] = {"__metadata__": dict(metadata)}
    starts, end = {}, 0
    for key, tensor in tensors.items():
        starts[key], end = end, end + tensor.nbytes
        code, span = CODES[tensor.dtype], (starts[key], end)
        fields[key] = {"dtype": code, "shape": shape_in_file(tensor), "data_offsets": span}
    text = json.dumps(fields, separators=(",", ":")).encode()
    text += b" " * (-(8 + len(text)) % alignment)
    offsets = {key: 8 + len(text) + start for key, start in starts.items()}
    return len(text).to_bytes(8, "little") + text, offsets
