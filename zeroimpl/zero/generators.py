"""Giving all ranks the same random numbers while they initialise sharded parameters."""

import pickle
from collections.abc import Iterator
from contextlib import contextmanager

from zeroimpl.device.device import Device
from zeroimpl.device.rng import generators
from zeroimpl.distributed.control_group import ControlGroup


@contextmanager
def rank_0_generators(control: ControlGroup, device: Device) -> Iterator[None]:
    """Make all ranks draw rank 0's random numbers in a block. Enter it right after a barrier.

    Each rank keeps its own slice of what an initialiser writes. Slices of different draws would not
    make up rank 0's tensor, nor an orthogonal one. A generator that differed from rank 0's gets its
    own state back at the end. One that was equal goes on, as it would without the block.
    """
    every = list(generators(device).values())
    own = [pickle.dumps(generator.get_state()) for generator in every]
    first = control.broadcast(own, source=0)
    differing = [(g, a, b) for g, a, b in zip(every, own, first, strict=True) if a != b]
    for generator, _, state in differing:
        generator.set_state(pickle.loads(state))
    try:
        yield
    finally:
        for generator, state, _ in differing:
            generator.set_state(pickle.loads(state))
