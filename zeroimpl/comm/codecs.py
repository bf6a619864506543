"""Block quantization. It is made of torch operations, so it runs on any device.

    | c c c ... c | s s |     one block: 64 codes of 8 or 4 bits, and their scale in bfloat16

A value is its code times the scale, and the largest of a block gets the largest code. Any run of
blocks is a packet of its own. A block with an inf or a NaN comes out as not finite.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from zeroimpl.comm.topology import GRADIENT_BITS, WEIGHT_BITS, Packing, Packings, quantized

_AT_ONCE_ON_CPU = 2**18  # so that temporaries stay in the cache
_AT_ONCE = 2**24


def is_quantizable(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point and dtype.itemsize > 1


class Packer(ABC):
    """A codec for flat buffers, which it takes a run of blocks at a time.

    It runs between the hops of a collective, where raising would leave the peers waiting. So it
    keeps an exception in `error` and goes on with zeros, and the next vote makes all ranks raise.
    """

    packing: Packing
    keeps_zeros = True
    """Whether a zero stays one beside other values, as padding must."""
    zero_row: Tensor | int = 0
    """The bytes that stand for a block of zeros."""
    error: Exception | None = None

    def nbytes(self, numel: int) -> int:
        return self.packing.nbytes(numel)

    def encode(self, values: Tensor, packet: Tensor) -> None:
        for blocks, packets in self._runs(values, packet):
            try:
                self._encode_run(blocks, packets)
            except Exception as error:
                self.error, packets[:] = self.error or error, self.zero_row

    def decode(self, packet: Tensor, values: Tensor) -> None:
        for blocks, packets in self._runs(values, packet):
            try:
                self._decode_run(packets, blocks)
            except Exception as error:
                self.error, blocks[:] = self.error or error, 0

    @abstractmethod
    def _encode_run(self, blocks: Tensor, packets: Tensor) -> None: ...

    @abstractmethod
    def _decode_run(self, packets: Tensor, blocks: Tensor) -> None: ...

    def _runs(self, values: Tensor, packet: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        block, row = self.packing
        blocks, packets = values.view(-1, block), packet.view(len(values) // block, row)
        count = (_AT_ONCE_ON_CPU if values.is_cpu else _AT_ONCE) // block
        for first in range(0, len(blocks), count):
            yield blocks[first : first + count], packets[first : first + count]


class BlockCodec(Packer):
    def __init__(self, bits: int) -> None:
        self._bits, self._largest, self.packing = bits, 2 ** (bits - 1) - 1, quantized(bits)

    def _encode_run(self, blocks: Tensor, packets: Tensor) -> None:
        blocks, (codes, scales) = blocks.float(), _fields(packets)
        step = blocks.abs().amax(1, keepdim=True).div_(self._largest)
        scales.copy_(step.clamp_(min=torch.finfo(torch.bfloat16).tiny))
        rounded = blocks.div(step.copy_(scales)).round_().clamp_(-self._largest, self._largest)
        if self._bits == 4:  # a byte is 16 times one code, plus another that is made positive
            high, low = rounded.chunk(2, dim=1)
            rounded = torch.add(low, high, alpha=16).add_(8)
        codes.copy_(rounded)

    def _decode_run(self, packets: Tensor, blocks: Tensor) -> None:
        codes, scales = _fields(packets)
        if self._bits == 4:
            codes = torch.cat([codes >> 4, (codes & 15).sub_(8)], dim=1)
        torch.mul(codes.float(), scales.float(), out=blocks)


def _fields(packets: Tensor) -> tuple[Tensor, Tensor]:
    return packets[:, :-2].view(torch.int8), packets[:, -2:].view(torch.bfloat16)


class Codecs(NamedTuple):
    weights: Packer = BlockCodec(WEIGHT_BITS)
    gradients: Packer = BlockCodec(GRADIENT_BITS)
    sums: Packer = BlockCodec(WEIGHT_BITS)

    def packings(self) -> Packings:
        return Packings(*(codec.packing for codec in self))


BUILT_IN = Codecs()
