"""A stand-in for `ProcessGroupNCCL`, with gloo underneath.

A collective takes its input when it is launched, since peers may need that before this rank waits.
Its output holds NaN until it is waited for.
"""

from types import SimpleNamespace

import torch
import torch.distributed as dist

from simulated.memory import POISON
from simulated.simulator import unseen


class Work:
    def __init__(self, streams, event):
        self._streams, self._event = streams, event

    def wait(self, timeout=None):
        self._streams.current.wait_event(self._event)
        if timeout is not None:
            self._event.synchronize()


class Communicator:
    def __init__(self, simulator, store, rank, size, options):
        self._simulator, self._rank, self._size = simulator, rank, size
        self._gloo = dist.ProcessGroupGloo(store, rank, size, options._timeout)
        self.stream = simulator.streams.new("a communicator's stream")
        self.launched = []

    def _allgather_base(self, full, mine):
        slices = list(full.chunk(self._size))
        assert slices[self._rank].data_ptr() == mine.data_ptr(), "it is meant to be in place"
        others = [rank for rank in range(self._size) if rank != self._rank]

        def start(copy):
            results = [torch.empty_like(copy) for _ in slices]
            return self._gloo.allgather([results], [copy]), [results[rank] for rank in others]

        return self._launch("an all-gather", mine, [slices[rank] for rank in others], start)

    def _reduce_scatter_base(self, mine, full):
        def start(copy):
            return self._gloo.allreduce([copy]), [copy.chunk(self._size)[self._rank]]

        return self._launch("a reduce-scatter", full, [mine], start)

    def allreduce(self, tensors):
        (full,) = tensors
        return self._launch(
            "an all-reduce", full, [full], lambda c: (self._gloo.allreduce([c]), [c])
        )

    def broadcast(self, full, root):
        return self._launch(
            "a broadcast", full, [full], lambda c: (self._gloo.broadcast(c, root), [c])
        )

    def alltoall_base(self, incoming, outgoing, sizes_in, sizes_out, options):
        def start(copy):
            result = torch.empty_like(incoming)
            return self._gloo.alltoall_base(result, copy, sizes_in, sizes_out, options), [result]

        return self._launch("an all-to-all", outgoing, [incoming], start)

    def set_timeout(self, timeout):
        if self._gloo is not None:
            self._gloo.set_timeout(timeout)

    def shutdown(self):
        self._gloo = None

    abort = shutdown

    def _launch(self, what, source, targets, start):
        simulator, stream = self._simulator, self.stream
        streams, memory = simulator.streams, simulator.memory
        if any(region and region.on_host for region in map(memory.of, (source, *targets))):
            simulator.fail(f"NCCL cannot do {what} in host memory.")
        self.launched.append(what)
        stream.wait_stream(streams.current)
        sent = max(source.nbytes * (1 - 1 / self._size), sum(target.nbytes for target in targets))
        seconds = sent / simulator.speeds.network_bytes
        simulator.run(stream, what, [source], targets, seconds)
        streams.finish({other: tick for other, tick in stream.clock.items() if other is not stream})
        with unseen():
            work, results = start(source.clone())
            targets = [memory.alias(target).data for target in targets]
            for target in targets:
                target.view(torch.uint8).fill_(POISON)

        @unseen()
        def arrive():
            work.wait()
            for target, result in zip(targets, results, strict=True):
                target.copy_(result)

        streams.put_off(stream, arrive)
        return Work(streams, stream.record_event())


def backend_class(simulator, made):
    def construct(*arguments):
        made.append(Communicator(simulator, *arguments))
        return made[-1]

    construct.Options = SimpleNamespace
    return construct
