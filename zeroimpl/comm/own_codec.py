"""A researcher's codec, in place of block quantization."""

from abc import ABC, abstractmethod

import torch
from torch import Tensor

from zeroimpl.comm.codecs import Packer
from zeroimpl.comm.topology import Packing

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


class OwnCodec(Packer):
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
