"""A back end of torch.distributed that is neither gloo nor NCCL: its data goes through the store.

It promises as little as MPI does: a result may not overlap its source.
"""

import pickle
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import torch
import torch.distributed as dist

calls = Counter()


class Work(dist.Work):
    def __init__(self, future):
        super().__init__()
        self._future = future

    def wait(self, timeout=None):
        self._future.result()
        return True


class StoreBackend(dist.ProcessGroup):
    def __init__(self, store, rank, size, timeout):
        super().__init__(rank, size)
        self._store, self._rank, self._size, self._round = store, rank, size, 0
        self._thread = ThreadPoolExecutor(1)

    def getBackendName(self):
        return "store"

    def all_gather_single(self, output, source, options=None):
        assert_apart(output, source)
        return self._run("all-gather", source, lambda parts: output.copy_(torch.cat(parts)))

    def reduce_scatter_single(self, output, source, options=None):
        assert_apart(output, source)
        return self._run(
            "reduce-scatter", source, lambda p: output.copy_(sum(p).chunk(self._size)[self._rank])
        )

    def allreduce(self, tensors, options=None):
        return self._run("all-reduce", tensors[0], lambda parts: tensors[0].copy_(sum(parts)))

    def broadcast(self, tensors, options):
        root = options.rootRank
        return self._run("broadcast", tensors[0], lambda parts: tensors[0].copy_(parts[root]))

    def alltoall_base(self, output, source, sizes_in, sizes_out, options=None):
        assert_apart(output, source)
        return self._run(
            "all-to-all",
            source.split(sizes_out),
            lambda parts: output.copy_(torch.cat([pieces[self._rank] for pieces in parts])),
        )

    def _run(self, name, source, finish):
        calls[name] += 1
        self._round = number = self._round + 1
        copied = source.clone() if torch.is_tensor(source) else [each.clone() for each in source]
        self._store.set(f"{number} {self._rank}", pickle.dumps(copied))

        def job():
            finish([pickle.loads(self._store.get(f"{number} {r}")) for r in range(self._size)])

        return Work(self._thread.submit(job))


def assert_apart(first, second):
    (a, a_bytes), (b, b_bytes) = sorted((t.data_ptr(), t.nbytes) for t in (first, second))
    assert a + a_bytes <= b or not b_bytes, "the buffers overlap"


def register():
    if "store" not in dist.Backend.backend_list:
        dist.Backend.register_backend("store", StoreBackend, devices=["cpu"])
