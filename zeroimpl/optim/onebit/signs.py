"""The codec: a row of numbers as one scale, and one bit for each sign.

    | scale, 4 bytes | 8 signs | 8 signs | ... |

A sign cannot say zero. So both sides know which elements are `live`, and the others are zero.
That mask is of floats, on which a CPU is several times as fast as on booleans.
"""

from functools import cache

import torch
from torch import Tensor

SCALE_BYTES = 4


def encoded_bytes(length: int) -> int:
    return SCALE_BYTES + length // 8


def encode(rows: Tensor, live: Tensor) -> Tensor:
    """Return a row of bytes for each row, and leave in `rows` what those fail to say.

    The scale keeps the norm of a row. Its length must be a multiple of 8.
    """
    rows.mul_(live)
    count = live.sum(dim=1, keepdim=True).clamp_(min=1)
    scales = (torch.linalg.vector_norm(rows, dim=1, keepdim=True) / count.sqrt()).float()
    signs = torch.copysign(live, rows)
    rows.addcmul_(signs, scales, value=-1)
    bits = signs.clamp_(min=0).float().view(-1, 8) @ _place_values(rows.device)
    return torch.cat([scales.view(torch.uint8), bits.view(len(rows), -1).to(torch.uint8)], dim=1)


def decode(code: Tensor) -> Tensor:
    """Return the rows in fp32, with the elements that are not live yet to be set to zero."""
    scales = code[:, :SCALE_BYTES].flatten().clone().view(torch.float32).view(-1, 1)
    signs = _signs_of_bytes(code.device).index_select(0, code[:, SCALE_BYTES:].flatten().int())
    return signs.view(len(code), -1).mul_(scales)


@cache
def _place_values(device: torch.device) -> Tensor:
    return torch.tensor([2.0**place for place in range(8)], dtype=torch.float32, device=device)


@cache
def _signs_of_bytes(device: torch.device) -> Tensor:
    table = [[1 if byte >> place & 1 else -1 for place in range(8)] for byte in range(256)]
    return torch.tensor(table, dtype=torch.float32, device=device)
