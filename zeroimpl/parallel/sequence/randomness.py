"""Random numbers for a rank's own tokens, as dropout draws them.

The ranks of a sequence group usually have the same seed, and their script relies on that to sample
or to mask the same batch. Drawing from that generator for their slices would do two wrongs: all
slices would get the same dropout mask, and slices of different lengths would leave the ranks'
generators in different states.
"""

import torch
import xxhash

from zeroimpl.device.rng import default_generator
from zeroimpl.torch_private import uncompiled


class OwnRandomNumbers:
    """For a `with` block, seeds a device's generator by its state and by this rank's place.

    Afterwards the generator is where it was, and one draw further if the block has drawn any. A
    checkpoint, inside the block or around it, thus draws the same numbers again.
    """

    @uncompiled
    def __init__(self, device: torch.device, rank: int) -> None:
        self._device, self._generator, self._rank = device, default_generator(device), rank

    @uncompiled
    def __enter__(self) -> None:
        self._before = self._generator.get_state()
        self._generator.manual_seed(xxhash.xxh3_64_intdigest(self._before.numpy().data, self._rank))
        self._seeded = self._generator.get_state()

    @uncompiled
    def __exit__(self, *_: object) -> None:
        has_drawn = not torch.equal(self._generator.get_state(), self._seeded)
        self._generator.set_state(self._before)
        if has_drawn:
            torch.rand((), dtype=torch.float32, device=self._device)
