"""Block quantization. It is made of torch operations, so it runs on any device.

    | c c c ... c | s s |     one block: 64 codes of 8 or 4 bits, and their scale in bfloat16

A value is its code times the scale, and the largest of a block gets the largest code. Any run of
blocks is a packet of its own. A block with an inf or a NaN comes out as not finite.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from zeroimpl.comm.topology import BLOCK, GRADIENT_BITS, WEIGHT_BITS, quantized_bytes

_BLOCKS_AT_ONCE_ON_CPU = 2**12  # so that temporaries stay in the cache
_BLOCKS_AT_ONCE = 2**18


def is_quantizable(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point and dtype.itemsize > 1


class BlockCodec:
    def __init__(self, bits: int) -> None:
        self._bits, self._largest = bits, 2 ** (bits - 1) - 1

    def nbytes(self, numel: int) -> int:
        return quantized_bytes(numel, self._bits)

    def encode(self, values: Tensor, packet: Tensor) -> None:
        for blocks, codes, scales in self._runs(values, packet):
            blocks = blocks.float()
            step = blocks.abs().amax(1, keepdim=True).div_(self._largest)
            scales.copy_(step.clamp_(min=torch.finfo(torch.bfloat16).tiny))
            rounded = blocks.div(step.copy_(scales)).round_().clamp_(-self._largest, self._largest)
            if self._bits == 4:  # a byte is 16 times one code, plus another that is made positive
                high, low = rounded.chunk(2, dim=1)
                rounded = torch.add(low, high, alpha=16).add_(8)
            codes.copy_(rounded)

    def decode(self, packet: Tensor, values: Tensor) -> None:
        for blocks, codes, scales in self._runs(values, packet):
            if self._bits == 4:
                codes = torch.cat([codes >> 4, (codes & 15).sub_(8)], dim=1)
            torch.mul(codes.float(), scales.float(), out=blocks)

    def _runs(self, values: Tensor, packet: Tensor) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        rows = packet.view(len(values) // BLOCK, self.nbytes(BLOCK))
        count = _BLOCKS_AT_ONCE_ON_CPU if values.is_cpu else _BLOCKS_AT_ONCE
        for first in range(0, len(rows), count):
            run, blocks = rows[first : first + count], values.view(-1, BLOCK)[first : first + count]
            yield blocks, run[:, :-2].view(torch.int8), run[:, -2:].view(torch.bfloat16)


WEIGHTS, GRADIENTS = BlockCodec(WEIGHT_BITS), BlockCodec(GRADIENT_BITS)
