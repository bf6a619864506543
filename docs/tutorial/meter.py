"""Measures a naive trainer from outside, by watching every operation that torch runs.

It sees floating-point tensors only, so chapter 6's votes do not count, as in the engine's counters.
"""

import weakref

import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode

# For each collective: the argument that lists the whole buffer, and how often that has to travel.
COLLECTIVES = {"allreduce_": (0, 2), "reduce_scatter_": (1, 1), "allgather_": (0, 1)}


class Meter(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self._storages = weakref.WeakValueDictionary()
        self.reset()

    def reset(self):
        self.peak = self.sent = self.collectives = 0
        self.ahead = 0  # asynchronous gathers with a matrix product between launch and first use
        self._unused = {}  # for each of their buffers, whether a product has run since

    def held(self):
        """The bytes of all tensors that were made under the meter, and still have their memory."""
        return sum(storage.nbytes() for storage in self._storages.values())

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **(kwargs or {}))
        name = operation.overloadpacket.__name__
        if name in COLLECTIVES and _tensors(args):
            self._count_collective(name, args)
        elif name in ("mm", "addmm"):
            self.ahead += sum(self._unused.pop(key, 0) for key in _by_storage(args))
            self._unused = dict.fromkeys(self._unused, 1)
        self._storages.update(_by_storage(result))
        self.peak = max(self.peak, self.held())
        return result

    def _count_collective(self, name, args):
        position, trips = COLLECTIVES[name]
        ranks, nbytes = dist.get_world_size(), sum(t.nbytes for t in _tensors(args[position]))
        self.sent += trips * nbytes * (ranks - 1) // ranks
        self.collectives += 1
        if name == "allgather_" and args[3:4] != (False,):  # async_op, left out where it is true
            self._unused.update(dict.fromkeys(_by_storage(args[position]), 0))


def _tensors(value):
    if isinstance(value, list | tuple):
        return [tensor for item in value for tensor in _tensors(item)]
    return [value] if isinstance(value, torch.Tensor) and value.is_floating_point() else []


def _by_storage(value):
    return {id(storage): storage for storage in (t.untyped_storage() for t in _tensors(value))}
