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
        module = torch.get_device_module(device.where)
        found[device.type] = _of_torch(module.default_generators[device.where.index])
    return found


def _of_torch(generator: torch.Generator) -> Generator:
    """Expose the state as bytes, because equal tensors do not have equal pickles."""
    return Generator(
        lambda: generator.get_state().numpy().tobytes(),
        lambda state: generator.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8)),
    )
