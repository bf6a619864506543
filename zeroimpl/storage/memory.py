"""The device store and the host store: a shard is a tensor, and a window is a view of it."""

import torch
from torch import Tensor

from zeroimpl.device.device import Device
from zeroimpl.device.host import Host
from zeroimpl.storage.shard import WHOLE, Bridge, Content, Extent, Store, Window


class MemoryStore(Store):
    def __init__(self, bridge: Bridge, memory: Device | Host) -> None:
        super().__init__(bridge)
        self._memory, self.on_host = memory, isinstance(memory, Host)

    def extent(self, content: Content, numel: int, dtype: torch.dtype) -> Extent:
        extent = _Tensor(self._memory.zeros(numel, dtype))
        self.count(extent, content, numel * dtype.itemsize)
        return extent


class _Tensor:
    def __init__(self, tensor: Tensor) -> None:
        self._tensor, self._whole = tensor, Window(tensor)

    def open(self, span: slice, read: bool) -> Window:
        return self._whole if span is WHOLE else Window(self._tensor[span])

    def prefetch(self) -> None:
        pass
