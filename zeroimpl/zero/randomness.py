"""Drawing the same random numbers on all ranks, for the length of a `with` block.

Each rank keeps its own slice of what an initialiser writes. Slices of different draws would not
make up rank 0's tensor, nor an orthogonal one.
"""

import pickle
import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch

from zeroimpl.comm.link import Link
from zeroimpl.device.device import Device


class _Generator(NamedTuple):
    get_state: Callable[[], Any]
    set_state: Callable[[Any], object]


@contextmanager
def drawing_like_rank_0(link: Link, device: Device) -> Iterator[None]:
    """A generator that differed from rank 0's gets its own state back at the end.

    One that agreed goes on, as it would without the block. The ranks must have just met.
    """
    generators = _generators(device)
    own = [pickle.dumps(generator.get_state()) for generator in generators]
    first = link.exchange(own if link.rank == 0 else None)[0]
    differing = [(g, a, b) for g, a, b in zip(generators, own, first, strict=True) if a != b]
    for generator, _, state in differing:
        generator.set_state(pickle.loads(state))
    try:
        yield
    finally:
        for generator, state, _ in differing:
            generator.set_state(pickle.loads(state))


def _generators(device: Device) -> list[_Generator]:
    generators = [
        _Generator(random.getstate, random.setstate),
        _Generator(np.random.get_state, np.random.set_state),
        _of_torch(torch.default_generator),
    ]
    if not device.is_cpu:
        generators.append(_of_torch(torch.cuda.default_generators[device.where.index]))
    return generators


def _of_torch(generator: torch.Generator) -> _Generator:
    """Equal tensors do not pickle alike, but equal bytes do."""
    return _Generator(
        lambda: generator.get_state().numpy().tobytes(),
        lambda state: generator.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8)),
    )
