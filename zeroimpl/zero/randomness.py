"""Drawing the same random numbers on all ranks, for the length of a `with` block.

Each rank keeps its own slice of what an initialiser writes. Slices of different draws would not
make up rank 0's tensor, nor an orthogonal one.
"""

import pickle
from collections.abc import Iterator
from contextlib import contextmanager

from zeroimpl.comm.link import Link
from zeroimpl.device.device import Device
from zeroimpl.device.generators import generators


@contextmanager
def drawing_like_rank_0(link: Link, device: Device) -> Iterator[None]:
    """A generator that differed from rank 0's gets its own state back at the end.

    One that agreed goes on, as it would without the block. The ranks must have just met.
    """
    every = list(generators(device).values())
    own = [pickle.dumps(generator.get_state()) for generator in every]
    first = link.broadcast(own, source=0)
    differing = [(g, a, b) for g, a, b in zip(every, own, first, strict=True) if a != b]
    for generator, _, state in differing:
        generator.set_state(pickle.loads(state))
    try:
        yield
    finally:
        for generator, state, _ in differing:
            generator.set_state(pickle.loads(state))
