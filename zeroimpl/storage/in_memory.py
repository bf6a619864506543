"""The device store and the host store: a shard is a tensor, and a window is a view of it."""

from copy import copy

import torch
from torch import Tensor

from zeroimpl.device.device import Device, Event
from zeroimpl.device.host import Host
from zeroimpl.storage.lane import Lane
from zeroimpl.storage.shard import Content, ShardStore
from zeroimpl.storage.window import WHOLE, CopyEngine, Extent, Window
from zeroimpl.torch_private import storage_users


class MemoryStore(ShardStore):
    def __init__(self, copy_engine: CopyEngine, memory: Device | Host) -> None:
        super().__init__(copy_engine)
        self._memory, self.on_host = memory, isinstance(memory, Host)
        self.is_inherited = not isinstance(memory, Host) or memory.is_inherited

    def extent(self, content: Content, numel: int, dtype: torch.dtype) -> Extent:
        memory, tensor = self._memory, self._memory.zeros(numel, dtype)
        extent = _HostTensor(tensor, memory) if isinstance(memory, Host) else _Tensor(tensor)
        self.count(extent, content, numel * dtype.itemsize)
        return extent


class _Tensor:
    def __init__(self, tensor: Tensor) -> None:
        self._tensor, self._whole = tensor, Window(tensor)
        self._own_users = storage_users(tensor.untyped_storage())

    def open(self, span: slice, read: bool) -> Window:
        return self._whole if span is WHOLE else Window(self._tensor[span])

    def prefetch(self) -> None:
        pass

    def lend(self, lane: Lane) -> Extent:
        return copy(self)

    def is_aliased(self) -> bool:
        return storage_users(self._tensor.untyped_storage()) > self._own_users


class _HostTensor(_Tensor):
    """Host memory, which remembers its last asynchronous copy so that the host can wait for it.

    Every copy is joined before one in the other direction starts, so the last one ends last.
    """

    def __init__(self, tensor: Tensor, host: Host) -> None:
        super().__init__(tensor)
        self._host, self.device = host, host.device
        self.last_copy: Event = None

    def open(self, span: slice, read: bool) -> Window:
        self._host.require_memory()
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
