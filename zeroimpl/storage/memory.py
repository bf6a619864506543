"""The device store and the host store: a shard is a tensor, and a window is a view of it."""

import torch
from torch import Tensor

from zeroimpl.device.device import Device, Event
from zeroimpl.device.host import Host
from zeroimpl.storage.shard import Content, Store
from zeroimpl.storage.window import WHOLE, Bridge, Extent, Window


class MemoryStore(Store):
    def __init__(self, bridge: Bridge, memory: Device | Host) -> None:
        super().__init__(bridge)
        self._memory, self.on_host = memory, isinstance(memory, Host)

    def extent(self, content: Content, numel: int, dtype: torch.dtype) -> Extent:
        tensor = self._memory.zeros(numel, dtype)
        extent = _HostTensor(tensor, self.bridge.device) if self.on_host else _Tensor(tensor)
        self.count(extent, content, numel * dtype.itemsize)
        return extent


class _Tensor:
    def __init__(self, tensor: Tensor) -> None:
        self._tensor, self._whole = tensor, Window(tensor)

    def open(self, span: slice, read: bool) -> Window:
        return self._whole if span is WHOLE else Window(self._tensor[span])

    def prefetch(self) -> None:
        pass


class _HostTensor(_Tensor):
    """Every copy is joined before one in the other direction starts, so the last covers all."""

    def __init__(self, tensor: Tensor, device: Device) -> None:
        super().__init__(tensor)
        self.device = device
        self.last_copy: Event = None

    def open(self, span: slice, read: bool) -> Window:
        return _HostView(self._tensor[span], self)


class _HostView(Window):
    def __init__(self, tensor: Tensor, extent: _HostTensor) -> None:
        super().__init__(tensor)
        self._extent = extent

    def busy_until(self, event: Event) -> None:
        self._extent.last_copy = event

    def await_copies(self) -> None:
        self._extent.device.synchronize(self._extent.last_copy)
        self._extent.last_copy = None
