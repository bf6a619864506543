"""The simulator: it sees every operation, decides who runs it, and checks the memory it uses."""

import math
import os
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from simulated.memory import POISON, DeviceFault, Memory, copied_by_fork, span
from simulated.streams import Streams

aten = torch.ops.aten
_PRODUCTS = (aten.mm.default, aten.addmm.default, aten.bmm.default)
_READ_BY_THE_HOST = (aten._local_scalar_dense.default, aten.equal.default, aten.nonzero.default)


@dataclass(frozen=True)
class Speeds:
    """The modelled rates, per second."""

    flops: float = 400e12
    device_bytes: float = 3e12
    host_bytes: float = 100e9
    bus_bytes: float = 50e9
    network_bytes: float = 50e9


@cache
def _with_instant_memory(speeds):
    return replace(speeds, device_bytes=math.inf, host_bytes=math.inf)


@contextmanager
def unseen():
    """Run operations without the simulator seeing them."""
    with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunctionSubclass(), torch.no_grad():
        yield


class Simulator(TorchDispatchMode):
    """A dispatch mode that assigns each operation to a stream or the host, and checks for races."""

    def __init__(self, speeds):
        super().__init__()
        self.speeds, self.streams, self.memory = speeds, Streams(), Memory(self._check_free)
        self._pid = os.getpid()
        self.faults = []
        """Every fault, including those that could not be raised or that the tested code caught."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if not _uses_elements(func):
            return func(*args, **kwargs)
        with torch._C.DisableTorchFunctionSubclass():
            if func is aten.copy_.default and self._copy(*args, **kwargs):
                return args[0]
            reads, writes = _operands(func, args, kwargs)
            flops = 2 * args[-2].numel() * args[-1].shape[-1] if func in _PRODUCTS else 0
            if self.compute(func, reads, writes, flops) and func in _READ_BY_THE_HOST:
                self.streams.host_waits += 1  # it orders nothing: the tensor may be on the host
        return func(*args, **kwargs)

    def compute(self, what, reads, writes, flops=0):
        """Record a kernel on the side where its tensors are. Return whether that is the device."""
        sides = {r.on_host for t in (*reads, *writes) if (r := self.memory.of(t))}
        nbytes = sum(t.nbytes for t in (*reads, *writes) if t.layout is torch.strided)
        if len(sides) > 1:
            self.fail(f"{what} mixes host memory and device memory.")
        if True in sides:
            self.run(self.streams.host, what, reads, writes, nbytes / self.speeds.host_bytes)
            return False
        stream = self.streams.current
        if stream in (self.device.inbound, self.device.outbound):
            self.fail(f"{what} runs on {stream.name}, which is for copies.")
        seconds = max(flops / self.speeds.flops, nbytes / self.speeds.device_bytes)
        self.run(stream, what, reads, writes, seconds)
        if stream is not self.streams.compute:  # a communication stream, about to read its inputs
            self.streams.finish(stream.clock)
        return True

    @contextmanager
    def free_of_charge(self):
        """Run the simulation's own operations, which are checked for races but take no time."""
        speeds = self.speeds
        self.speeds = _with_instant_memory(speeds)
        try:
            yield
        finally:
            self.speeds = speeds

    def run(self, agent, what, reads, writes, seconds):
        agent.follow(self.streams.host)
        agent.work(seconds)
        for tensors, writing in ((reads, False), (writes, True)):
            for tensor in tensors:
                if (region := self.memory.of(tensor)) is not None:
                    self.use(region, agent, *span(tensor), writing, what)

    def use(self, region, *how):
        try:
            region.use(*how)
        except DeviceFault as fault:
            self.faults.append(fault)
            raise

    def fail(self, message):
        self.faults.append(DeviceFault(message))
        raise self.faults[-1]

    def require_context(self):
        if os.getpid() != self._pid:
            self.fail("CUDA cannot be used in a forked child.")

    def check_fork(self):
        """Linux copies pinned pages of a private mapping at once, so ask it about each."""
        if copied := copied_by_fork(self.memory.regions("pinned")):
            nbytes = sum(len(region.bytes) for region in copied)
            self.faults.append(DeviceFault(f"A fork copies {nbytes} bytes of pinned memory."))

    def _copy(self, target, source, non_blocking=False):
        """Take over a copy that crosses the bus or runs on a side stream."""
        streams, stream = self.streams, self.streams.current
        kinds = {r.kind for r in map(self.memory.of, (target, source)) if r}
        crosses = bool(kinds - {"device"}) and (non_blocking or "device" in kinds)
        if not crosses and (stream is streams.compute or kinds - {"device"}):
            return False
        speed = self.speeds.bus_bytes if crosses else self.speeds.device_bytes / 2
        self.run(stream, "a copy", [source], [target], target.nbytes / speed)
        with unseen():
            into, out_of = self.memory.alias(target), self.memory.alias(source)

        @unseen()
        def copy():
            into.data.copy_(out_of)

        if stream is streams.compute:
            copy()
        else:
            streams.defer(stream, copy)
        if crosses and not non_blocking:
            stream.record_event().synchronize()
        elif "pageable" in kinds:  # CUDA may make the host wait, but does not promise to
            streams.host_waits += 1
        return True

    def _check_free(self, region):
        """torch's allocator hands device memory straight to the next kernel of its stream."""
        if os.getpid() != self._pid:
            return
        agent = self.streams.host if region.on_host else region.stream or self.streams.compute
        agent.follow(self.streams.host)
        agent.work(0)
        try:
            region.use(agent, region.start, region.start + len(region.bytes), True, "freeing it")
        except DeviceFault as fault:
            self.faults.append(fault)
        region.bytes.numpy()[:] = POISON


@cache
def _uses_elements(func):
    name = func.overloadpacket.__name__
    only_metadata = name.startswith(("new_", "is_", "sym_", "_has_")) or name.endswith("_like")
    return not (func.is_view or only_metadata or name in ("set_", "_unsafe_view"))


@cache
def _signature(func):
    """The name of each argument, and whether the operator writes to it."""
    arguments = func._schema.arguments
    return [(a.name, a.alias_info is not None and a.alias_info.is_write) for a in arguments]


def _operands(func, args, kwargs):
    reads, writes = [], []
    for position, (name, written) in enumerate(_signature(func)):
        value = args[position] if position < len(args) else kwargs.get(name)
        for item in value if isinstance(value, list | tuple) else (value,):
            if isinstance(item, torch.Tensor):
                (writes if written else reads).append(item)
    return reads, writes
