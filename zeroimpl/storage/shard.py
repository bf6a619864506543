"""A shard: a flat run of elements in a store, and the windows through which it is used.

Note [Windows]
    Nothing above this room knows where a shard lies. It opens a window, says on which side it
    wants to work, and gets a tensor:

        the shard lies   window on the device         window on the host
        on the device    a view                       a copy in a staging buffer
        on the host      a copy in a device buffer    a view
        on disk          read, then copied            read into a staging buffer

    Opening starts the transfer and returns, `wait` gives the tensor, and `close` starts the way
    back. On a CPU the device is the host, so only the disk needs a copy.
"""

import enum
import weakref
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from zeroimpl.device.device import Device, Event
from zeroimpl.storage.pool import BufferPool

WHOLE = slice(None)


class Content(enum.Enum):
    WEIGHTS = enum.auto()
    GRADIENTS = enum.auto()
    MASTERS = enum.auto()
    OPTIMIZER_STATE = enum.auto()


class Window:
    """A view. Subclasses stand for copies."""

    is_copy = False

    def __init__(self, tensor: Tensor) -> None:
        self._tensor = tensor

    def wait(self) -> Tensor:
        return self._tensor

    def close(self, changed: bool) -> None:
        """End the use of the tensor. Only a window that has been waited for can be `changed`."""


class Extent(Protocol):
    """The space that a store has given to a shard. It goes back when this object dies."""

    def open(self, span: slice, read: bool) -> Window: ...

    def prefetch(self) -> None: ...


@dataclass
class Bridge:
    """What it takes to copy between the device and the host: a pool on each side."""

    device: Device
    pool: BufferPool
    staging: BufferPool


class Store:
    """A kind of memory. It counts the bytes of its shards."""

    on_host = False
    """Whether its own windows are in host memory, and not on the device."""
    in_memory = True

    def __init__(self, bridge: Bridge) -> None:
        self.bridge = bridge
        self.bytes: Counter[Content] = Counter()

    def allocate(self, content: Content, numel: int, dtype: torch.dtype) -> "Shard":
        """Return a shard of zeros."""
        return Shard(self, content, numel, dtype, self.extent(content, numel, dtype))

    def extent(self, content: Content, numel: int, dtype: torch.dtype) -> Extent:
        raise NotImplementedError

    def count(self, extent: Extent, content: Content, nbytes: int) -> None:
        self.bytes[content] += nbytes
        weakref.finalize(extent, self.bytes.subtract, {content: nbytes})


class Shard:
    def __init__(
        self, store: Store, content: Content, numel: int, dtype: torch.dtype, extent: Extent
    ) -> None:
        self.store = self.home = store
        """Where it lies now, and where it belongs. They differ after `move`."""
        self.content, self.numel, self.dtype = content, numel, dtype
        self._extent, self._bridge = extent, store.bridge
        self._copying: Event = None

    def needs_copy(self, on_host: bool) -> bool:
        return not self.store.in_memory or self._crosses(on_host)

    def open(self, span: slice = WHOLE, on_host: bool | None = None, read: bool = True) -> Window:
        """See Note [Windows]. None is the store's own side. Unless `read`, write every element."""
        if span is not WHOLE and span.start == span.stop:  # as a piece may be
            return Window(self._bridge.device.empty(0, self.dtype))
        if on_host is not None and self._crosses(on_host):
            return _Crossing(self, span, read)
        if self._copying is not None and self.store.on_host:
            self._bridge.device.synchronize(self._copying)
            self._copying = None
        return self._extent.open(span, read)

    def prefetch(self) -> None:
        """Start reading, since all of the shard will soon be opened."""
        self._extent.prefetch()

    # Windows that are used at once

    @contextmanager
    def viewing(self, span: slice = WHOLE, on_host: bool | None = None) -> Iterator[Tensor]:
        window = self.open(span, on_host)
        try:
            yield window.wait()
        finally:
            window.close(changed=False)

    @contextmanager
    def editing(
        self, span: slice = WHOLE, on_host: bool | None = None, read: bool = True
    ) -> Iterator[Tensor]:
        window, changed = self.open(span, on_host, read), False
        try:
            yield window.wait()
            changed = True
        finally:
            window.close(changed)

    def read(self, span: slice = WHOLE) -> Tensor:
        """Return a copy on the device."""
        with self.viewing(span) as tensor:
            return tensor.to(self._bridge.device.where, copy=True)

    def peek(self, span: slice = WHOLE) -> Tensor:
        """Return a view where there can be one, or else a copy on the host."""
        with self.viewing(span) as tensor:
            return tensor if self.store.in_memory else tensor.clone()

    def write(self, value: Tensor | int, span: slice = WHOLE) -> None:
        with self.editing(span, read=False) as tensor:
            tensor[:] = value

    def copy_from(self, other: "Shard") -> None:
        with other.viewing() as tensor:
            self.write(tensor)

    def copy_to(self, out: Tensor) -> None:
        """Fill a tensor on the device, which may be the shard's own memory."""
        window = self._extent.open(WHOLE, read=True)
        if (tensor := window.wait()).data_ptr() != out.data_ptr():
            out.copy_(tensor, non_blocking=True)
            self._note_copy()
        window.close(changed=False)

    # Shards in memory

    def part(self, span: slice) -> "Shard":
        """Return a shard that is a view of this one. Any use of it brings this one home."""
        return Shard(self.home, self.content, span.stop - span.start, self.dtype, _Part(self, span))

    def at_home(self) -> Tensor:
        """Return the shard's own memory, back where it belongs."""
        self.move(self.home)
        return self.open().wait()

    def move(self, store: Store, keep: bool = True, non_blocking: bool = False) -> None:
        """Go from one store in memory to another. Unless `keep`, the elements become zero."""
        if store is not self.store:
            extent = store.extent(self.content, self.numel, self.dtype)
            if keep:
                extent.open(WHOLE, read=False).wait().copy_(self.open().wait(), non_blocking)
                self._copying = self._bridge.device.mark()
            self.store, self._extent = store, extent

    def _crosses(self, on_host: bool) -> bool:
        return on_host != self.store.on_host and not self._bridge.device.is_host

    def _note_copy(self) -> None:
        """The host may use this shard's memory again once the device has come this far."""
        if self.store.on_host:
            self._copying = self._bridge.device.mark()


class _Part:
    def __init__(self, whole: Shard, span: slice) -> None:
        self._whole, self._span = whole, span

    def open(self, span: slice, read: bool) -> Window:
        return Window(self._whole.at_home()[self._span][span])

    def prefetch(self) -> None:
        pass


class _Crossing(Window):
    """A copy of the store's own window, on the other side."""

    is_copy = True

    def __init__(self, shard: Shard, span: slice, read: bool) -> None:
        bridge, self._to_host = shard._bridge, not shard.store.on_host
        self._shard, self._device = shard, bridge.device
        self._pool = bridge.staging if self._to_host else bridge.pool
        super().__init__(self._pool.take(len(range(shard.numel)[span]), shard.dtype))
        self._inner, self._unread = shard._extent.open(span, read), read
        self._arrival: Event = None
        if not self._inner.is_copy:  # or else the disk comes first
            self._fetch()

    def wait(self) -> Tensor:
        self._fetch()
        if self._to_host:
            self._device.synchronize(self._arrival)
        return self._tensor

    def close(self, changed: bool) -> None:
        if changed:
            self._inner.wait().copy_(self._tensor, non_blocking=True)
            if self._inner.is_copy:  # the disk knows nothing of streams
                self._device.synchronize(self._device.mark())
        self._shard._note_copy()
        self._inner.close(changed)
        self._pool.give(self._tensor)

    def _fetch(self) -> None:
        if self._unread:
            self._tensor.copy_(self._inner.wait(), non_blocking=True)
            self._arrival, self._unread = self._device.mark(), False
