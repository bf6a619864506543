"""The most bytes that were alive during a block, as the C allocator or the system counts them."""

import gc
from contextlib import contextmanager

from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks.harness.rank import memory_status, reset_peak_memory
from zeroimpl.device.heap import heap_in_use, trim_heap
from zeroimpl.device.memory import mapped_bytes


class LiveBytes(TorchDispatchMode):
    """Asks after every operator but a view, while its inputs and its result are both alive."""

    def __enter__(self):
        while gc.collect():  # what earlier tests have left must not be freed inside the block
            pass
        self.peak, self._before = 0, heap_in_use() + mapped_bytes()
        return super().__enter__()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        if not operator.is_view:  # asking takes milliseconds once the heap has many holes
            self.peak = max(self.peak, heap_in_use() + mapped_bytes() - self._before)
        return result


@contextmanager
def peak_resident():
    """Yield a function for the peak growth of resident memory, which has no unwritten pages."""
    while gc.collect():
        pass
    trim_heap()
    reset_peak_memory()
    before = memory_status("VmRSS")
    yield lambda: memory_status("VmHWM") - before
