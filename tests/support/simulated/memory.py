"""Memory of three kinds, and who has last read and written each range of it."""

import bisect
import mmap
import re
import weakref
from dataclasses import dataclass, field
from pathlib import Path

import torch

POISON = 255  # a NaN in every floating-point type


class DeviceFault(AssertionError):
    """A mistake that a real device would refuse, or that would silently give a wrong result."""


@dataclass(eq=False)
class Region:
    kind: str  # "device", "pinned", "pageable" or "file"
    start: int = 0
    bytes: torch.Tensor | None = None
    stream: object = None  # the one that was current when it was allocated
    uses: dict = field(default_factory=dict)  # (agent, start, stop, writes) -> (tick, what)

    @property
    def on_host(self):
        return self.kind != "device"

    def use(self, agent, start, stop, writes, what):
        """Fail if an earlier use of these bytes is not ordered before this, unless both read."""
        for (other, low, high, wrote), (tick, earlier) in self.uses.items():
            clash = (writes or wrote) and low < stop and start < high
            if clash and tick > agent.clock.get(other, 0):
                raise DeviceFault(
                    f"A race on {self.kind} memory: {what} on {agent.name} is not ordered after "
                    f"{earlier} on {other.name}."
                )
        self.uses[agent, start, stop, writes] = agent.clock[agent], what

    def hand_over(self, agent):
        """Forget the uses that `agent` comes after, since it releases the region under a lock."""
        self.uses = {k: v for k, v in self.uses.items() if v[0] > agent.clock.get(k[0], 0)}

    def forget(self, agent):
        self.uses = {key: value for key, value in self.uses.items() if key[0] is not agent}


class Memory:
    """The engine's own allocations, by address. Any other tensor may be on either side."""

    def __init__(self, on_free):
        self._on_free, self._starts, self._regions = on_free, [], {}

    def allocate(self, nbytes, kind):
        """Return zero bytes, and an object that dies with the last tensor on them."""
        pages = mmap.mmap(-1, nbytes, flags=mmap.MAP_PRIVATE)
        own, lease = torch.frombuffer(pages, dtype=torch.uint8), memoryview(pages)
        region = self._regions[own.data_ptr()] = Region(kind, own.data_ptr(), own)
        bisect.insort(self._starts, region.start)
        weakref.finalize(lease, self._free, region).atexit = False
        return torch.frombuffer(lease, dtype=torch.uint8), lease

    def at(self, address):
        index = bisect.bisect_right(self._starts, address)
        region = self._regions.get(self._starts[index - 1]) if index else None
        return region if region and address < region.start + region.bytes.nbytes else None

    def of(self, tensor):
        dense = tensor.layout is torch.strided and tensor.is_cpu and tensor.numel()
        return self.at(tensor.data_ptr()) if dense else None

    def kind_of(self, tensor):
        """Unlike `of`, this also knows the side of an empty view."""
        with torch._C.DisableTorchFunctionSubclass():
            region = self.at(tensor.untyped_storage().data_ptr())
        return region and region.kind

    def regions(self, kind):
        return [region for region in list(self._regions.values()) if region.kind == kind]

    def bytes(self, kind):
        return sum(len(region.bytes) for region in self.regions(kind))

    def alias(self, tensor):
        """Return a view by address, as a stream holds it, which does not keep the tensor alive."""
        if (region := self.of(tensor)) is None:
            return tensor.detach()
        start, stop = span(tensor)
        flat = region.bytes[start - region.start : stop - region.start].view(tensor.dtype)
        return flat.as_strided(tensor.shape, tensor.stride())

    def _free(self, region):
        self._starts.remove(region.start)
        del self._regions[region.start]
        self._on_free(region)


def span(tensor):
    if tensor.is_contiguous():
        return (start := tensor.data_ptr()), start + tensor.nbytes
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.itemsize


def copied_by_fork(regions):
    """Return those in a mapping that is neither shared nor marked MADV_DONTFORK."""
    pattern = r"(?ms)^([0-9a-f]+)-([0-9a-f]+) .*?^VmFlags:([^\n]*)"
    mappings = re.findall(pattern, Path("/proc/self/smaps").read_text()) if regions else []
    private = [
        range(int(start, 16), int(stop, 16))
        for start, stop, flags in mappings
        if not {"dc", "sh"} & set(flags.split())
    ]
    return [region for region in regions if any(region.start in each for each in private)]
