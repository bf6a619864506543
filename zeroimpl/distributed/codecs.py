"""Block quantization. It is made of torch operations, so it runs on any device.

    | c c c ... c | s s |     one block: 64 codes of 8 or 4 bits, and their scale in bfloat16

A value is its code times the scale, and the largest of a block gets the largest code. Any run of
blocks is a packet of its own. A block with an inf or a NaN comes out as not finite.

A researcher's codec, in place of block quantization.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from zeroimpl.distributed.topology import GRADIENT_BITS, WEIGHT_BITS, Packing, Packings, quantized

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


_BLOCKS = [2**power for power in range(15)]


class Codec(ABC):
    """Turns each block of elements into a row of fixed size, and back.

    Zeros must come back as zeros, and a block with an inf or a NaN as not finite.
    """

    block: int = 64
    """The elements in a block, a power of two. No block spans two parameters."""

    @abstractmethod
    def encode(self, blocks: Tensor) -> Tensor:
        """From float32 of shape (n, block) to (n, k) of any dtype. Leave `blocks` as it is."""

    @abstractmethod
    def decode(self, rows: Tensor) -> Tensor:
        """From (n, k) back to (n, block)."""


class CustomCodec(Packer):
    keeps_zeros = False

    def __init__(self, codec: Codec, device: torch.device) -> None:
        """Try it out, which also tells the size of a row."""
        self._codec, name, block = codec, type(codec).__name__, codec.block
        if not isinstance(block, int) or block not in _BLOCKS:
            raise ValueError(f"{name}.block is {block!r}; use a power of two up to {_BLOCKS[-1]}.")
        sample = torch.linspace(-1, 1, block, device=device).repeat(5, 1)
        sample[1], sample[2:, 0] = 0, torch.tensor([torch.inf, -torch.inf, torch.nan])
        given = sample.clone()
        rows = codec.encode(given)
        if not isinstance(rows, Tensor) or rows.dim() != 2 or len(rows) != 5 or not rows.numel():
            raise ValueError(f"{name}.encode must return a tensor with one row for each block.")
        if not torch.equal(given.view(torch.int32), sample.view(torch.int32)):
            raise ValueError(f"{name}.encode changes its argument. Make it work on a copy.")
        decoded = codec.decode(rows)
        if not isinstance(decoded, Tensor) or decoded.shape != sample.shape:
            raise ValueError(f"{name}.decode must return {block} elements for each row.")
        if decoded[1].any():
            raise ValueError(
                f"{name} does not decode a block of zeros as zeros, which unused parameters need. "
                "Guard any division by a block's scale."
            )
        if decoded[2:].isfinite().all(1).any():
            raise ValueError(
                f"{name} turns an inf or a NaN into finite numbers, which would hide an overflow. "
                "Send a floating-point scale, or the largest element, with each block."
            )
        self._dtype, self.packing = rows.dtype, Packing(block, rows[0].nbytes)
        self.zero_row = rows[1].clone(memory_format=torch.contiguous_format).view(torch.uint8)

    def _encode_run(self, blocks: Tensor, packets: Tensor) -> None:
        packets.view(self._dtype).copy_(self._codec.encode(blocks.float()))

    def _decode_run(self, packets: Tensor, blocks: Tensor) -> None:
        blocks.copy_(self._codec.decode(packets.view(self._dtype)))
