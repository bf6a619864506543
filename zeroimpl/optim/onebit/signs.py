"""The codec: a row of numbers as one scale, and one bit for each sign.

    | scale, 4 bytes | 8 signs | 8 signs | ... |

A sign cannot say zero. So both sides know which elements are `live`, and the others are zero.
"""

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
    positive = rows >= 0
    rows.sub_(torch.where(positive, scales, -scales).mul_(live))
    bits = positive.view(len(rows), -1, 8).view(torch.uint8) << _places(rows)
    return torch.cat([scales.view(torch.uint8), bits.sum(dim=2, dtype=torch.uint8)], dim=1)


def decode(code: Tensor) -> Tensor:
    """Return the rows in fp32, with the elements that are not live yet to be set to zero."""
    scales = code[:, :SCALE_BYTES].flatten().clone().view(torch.float32).view(-1, 1)
    bits = (code[:, SCALE_BYTES:, None] >> _places(code)) & 1
    return torch.where(bits.flatten(1).view(torch.bool), scales, -scales)


def _places(like: Tensor) -> Tensor:
    return torch.arange(8, dtype=torch.uint8, device=like.device)
