"""The store: the memory that holds model state for as long as an engine lives."""

import enum
import weakref
from collections import Counter

import torch

from zeroimpl.device.device import Device


class Content(enum.Enum):
    WEIGHTS = enum.auto()
    GRADIENTS = enum.auto()
    MASTERS = enum.auto()


class DeviceStore:
    """Keeps model state on the compute device, and counts its bytes."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self.bytes: Counter[Content] = Counter()

    def allocate(self, content: Content, numel: int, dtype: torch.dtype) -> torch.Tensor:
        """Return a flat tensor of zeros, which is counted until it is dropped."""
        tensor = self._device.zeros(numel, dtype)
        self.bytes[content] += tensor.nbytes
        weakref.finalize(tensor, self.bytes.subtract, {content: tensor.nbytes})
        return tensor
