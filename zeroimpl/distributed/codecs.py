"""Codecs, which compress weights and gradients for the quantized collectives of ZeRO++.

A codec turns each block of elements into a row of bytes of a fixed size. A packet is any number of
consecutive rows, so it can be split between ranks at any block. The built-in `BlockCodec` writes
these rows:

    | c c c ... c | s s |     64 integer codes of 8 or 4 bits, and their scale in bfloat16

A value is decoded as its code times the scale, and the scale is chosen so that the largest
magnitude in the block gets the largest code. A block with an inf or a NaN is decoded as not finite.
Everything is made of torch operations, so it runs on any device.

A user supplies another scheme by subclassing `Codec`. `CustomCodec` checks it and adapts it.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from zeroimpl.distributed.topology import GRADIENT_BITS, WEIGHT_BITS, Packing, Packings, quantized

_MAX_CHUNK_ON_CPU = 2**18  # elements; small enough for the temporaries to stay in the cache
_MAX_CHUNK = 2**24


def is_quantizable(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point and dtype.itemsize > 1


class Packer(ABC):
    """Encodes and decodes a flat buffer, a chunk of blocks at a time. Subclasses handle a chunk.

    It runs between the phases of a collective, where raising would leave the peers waiting. So it
    stores an exception in `error` and continues with zeros. The next vote makes all ranks raise.
    """

    packing: Packing
    keeps_zeros = True
    """Whether a zero among other values is decoded as exactly zero, which padding relies on."""
    zero_row: Tensor | int = 0
    """The encoded form of a block of zeros."""
    error: Exception | None = None

    def nbytes(self, numel: int) -> int:
        return self.packing.nbytes(numel)

    def encode(self, values: Tensor, packet: Tensor) -> None:
        for blocks, packets in self._chunks(values, packet):
            try:
                self._encode_chunk(blocks, packets)
            except Exception as error:
                self.error, packets[:] = self.error or error, self.zero_row

    def decode(self, packet: Tensor, values: Tensor) -> None:
        for blocks, packets in self._chunks(values, packet):
            try:
                self._decode_chunk(packets, blocks)
            except Exception as error:
                self.error, blocks[:] = self.error or error, 0

    @abstractmethod
    def _encode_chunk(self, blocks: Tensor, packets: Tensor) -> None: ...

    @abstractmethod
    def _decode_chunk(self, packets: Tensor, blocks: Tensor) -> None: ...

    def _chunks(self, values: Tensor, packet: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield matching chunks of the values and the packet, each with one row per block."""
        block, row = self.packing
        blocks, packets = values.view(-1, block), packet.view(len(values) // block, row)
        count = (_MAX_CHUNK_ON_CPU if values.is_cpu else _MAX_CHUNK) // block
        for first in range(0, len(blocks), count):
            yield blocks[first : first + count], packets[first : first + count]


class BlockCodec(Packer):
    """Symmetric quantization to 8 or 4 bits, with one scale for each block."""

    def __init__(self, bits: int) -> None:
        self._bits, self._largest, self.packing = bits, 2 ** (bits - 1) - 1, quantized(bits)

    def _encode_chunk(self, blocks: Tensor, packets: Tensor) -> None:
        blocks, (codes, scales) = blocks.float(), _codes_and_scales(packets)
        step = blocks.abs().amax(1, keepdim=True).div_(self._largest)
        scales.copy_(step.clamp_(min=torch.finfo(torch.bfloat16).tiny))
        rounded = blocks.div(step.copy_(scales)).round_().clamp_(-self._largest, self._largest)
        if self._bits == 4:  # pack two codes into a byte, as 16 * high + (low + 8)
            high, low = rounded.chunk(2, dim=1)
            rounded = torch.add(low, high, alpha=16).add_(8)
        codes.copy_(rounded)

    def _decode_chunk(self, packets: Tensor, blocks: Tensor) -> None:
        codes, scales = _codes_and_scales(packets)
        if self._bits == 4:
            codes = torch.cat([codes >> 4, (codes & 15).sub_(8)], dim=1)
        torch.mul(codes.float(), scales.float(), out=blocks)


def _codes_and_scales(packets: Tensor) -> tuple[Tensor, Tensor]:
    return packets[:, :-2].view(torch.int8), packets[:, -2:].view(torch.bfloat16)


class Codecs(NamedTuple):
    """The codec for each kind of traffic."""

    weights: Packer = BlockCodec(WEIGHT_BITS)
    gradients: Packer = BlockCodec(GRADIENT_BITS)
    sums: Packer = BlockCodec(WEIGHT_BITS)
    """For gradients that have been summed, when they are gathered back to all replicas."""

    def packings(self) -> Packings:
        return Packings(*(codec.packing for codec in self))


BUILT_IN = Codecs()


# Codecs that the user supplies

_MAX_BLOCK = 2**14


class Codec(ABC):
    """The base class for a user's codec. It turns each block into a row of fixed size, and back.

    A block of zeros must be decoded as zeros, and a block with an inf or a NaN as not finite.
    """

    block: int = 64
    """The number of elements in a block, a power of two. No block spans two parameters."""

    @abstractmethod
    def encode(self, blocks: Tensor) -> Tensor:
        """Encode float32 of shape (n, block) as (n, k) of any dtype. Do not modify `blocks`."""

    @abstractmethod
    def decode(self, rows: Tensor) -> Tensor:
        """Decode rows of shape (n, k) into (n, block)."""


class CustomCodec(Packer):
    """Adapts a user's `Codec` to the `Packer` interface."""

    keeps_zeros = False

    def __init__(self, codec: Codec, device: torch.device) -> None:
        """Check the codec on five sample blocks, which also reveals the size of a row."""
        self._codec, name, block = codec, type(codec).__name__, codec.block
        if not isinstance(block, int) or block.bit_count() != 1 or not 0 < block <= _MAX_BLOCK:
            raise ValueError(f"{name}.block is {block!r}; use a power of two up to {_MAX_BLOCK}.")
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

    def _encode_chunk(self, blocks: Tensor, packets: Tensor) -> None:
        packets.view(self._dtype).copy_(self._codec.encode(blocks.float()))

    def _decode_chunk(self, packets: Tensor, blocks: Tensor) -> None:
        blocks.copy_(self._codec.decode(packets.view(self._dtype)))
