"""Saving and restoring the global random number generators that a training script uses."""

import random
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch

if TYPE_CHECKING:
    from zeroimpl.device.device import Device


class Generator(NamedTuple):
    get_state: Callable[[], Any]
    set_state: Callable[[Any], object]


def generators(device: "Device") -> dict[str, Generator]:
    """Return the generators of Python, NumPy, torch on the CPU, and the device, by name."""
    found = {
        "python": Generator(random.getstate, random.setstate),
        "numpy": Generator(np.random.get_state, np.random.set_state),
        "torch": _of_torch(torch.default_generator),
    }
    if not device.is_cpu:
        found[device.type] = _of_torch(default_generator(device.where))
    return found


def default_generator(where: torch.device) -> torch.Generator:
    """Return the generator from which torch fills the tensors of a device."""
    if where.type in ("cpu", "meta"):
        return torch.default_generator
    return torch.get_device_module(where).default_generators[where.index]


def _of_torch(generator: torch.Generator) -> Generator:
    """Expose the state as bytes, because equal tensors do not have equal pickles."""
    return Generator(
        lambda: generator.get_state().numpy().tobytes(),
        lambda state: generator.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8)),
    )
