"""A stand-in for `ProcessGroupNCCL`, with gloo underneath.

A collective takes its input when it is launched, since peers may need that before this rank waits.
Its output holds NaN until it is waited for.

It is as unforgiving as NCCL. A collective whose peer has died never ends, and raises nothing.
`shutdown` waits for all ranks. `abort` waits for the stuck collectives of the other communicators,
until they are being aborted too.
"""

import threading
import time
from types import SimpleNamespace

import torch
import torch.distributed as dist

from simulated.memory import POISON
from simulated.simulator import unseen
from zeroimpl.distributed.cpu.gloo import threads_that_do_not_preempt


class Work:
    def __init__(self, streams, event, underneath):
        self._streams, self._event = streams, event
        self.is_completed = underneath.is_completed  # as in torch, also after an error

    def wait(self, timeout=None):
        self._streams.current.wait_event(self._event)
        if timeout is not None:
            self._event.synchronize()


class Communicator:
    def __init__(self, simulator, store, rank, size, options):
        self._simulator, self._rank, self._size, self.options = simulator, rank, size, options
        with threads_that_do_not_preempt():
            self._gloo = dist.ProcessGroupGloo(store, rank, size, options._timeout)
        self.stream = simulator.streams.new("a communicator's stream")
        self.launched, self._last, self.aborted = [], None, threading.Event()

    def _allgather_base(self, full, mine, options):
        slices = list(full.chunk(self._size))
        in_place = slices[self._rank].data_ptr() == mine.data_ptr()
        assert in_place or not _overlap(full, mine), "NCCL takes no other overlap"
        written = [rank for rank in range(self._size) if rank != self._rank or not in_place]

        def start(copy):
            results = [torch.empty_like(copy) for _ in slices]
            return self._gloo.allgather([results], [copy]), [results[rank] for rank in written]

        return self._launch("an all-gather", mine, [slices[rank] for rank in written], start)

    def _reduce_scatter_base(self, mine, full, options):
        def start(copy):
            return self._gloo.allreduce([copy]), [copy.chunk(self._size)[self._rank]]

        return self._launch("a reduce-scatter", full, [mine], start)

    def allreduce(self, tensors, options):
        (full,) = tensors
        return self._launch(
            "an all-reduce", full, [full], lambda c: (self._gloo.allreduce([c]), [c])
        )

    def broadcast(self, tensors, options):
        (full,) = tensors
        return self._launch(
            "a broadcast", full, [full], lambda c: (self._gloo.broadcast([c], options), [c])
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
        if self._gloo is not None:
            self._gloo.barrier().wait()
        self.close()

    def abort(self):
        self.aborted.set()
        while any(other.is_stuck() for other in self._simulator.communicators):
            time.sleep(0.01)

    def close(self):
        """Free the connections when a simulation ends."""
        self._gloo = self._last = None

    def is_stuck(self):
        return not (self.aborted.is_set() or self._last is None or _has_succeeded(self._last))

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
            try:
                work.wait()
            except RuntimeError:
                self.aborted.wait()
                return
            for target, result in zip(targets, results, strict=True):
                target.copy_(result)

        self._last = work
        streams.defer(stream, arrive, lambda: _has_succeeded(work))
        return Work(streams, stream.record_event(), work)


def _has_succeeded(work):
    try:
        return work.is_completed() and work.wait()
    except RuntimeError:
        return False


def _overlap(full, part):
    return full.data_ptr() - part.nbytes < part.data_ptr() < full.data_ptr() + full.nbytes


def backend_class(simulator, made):
    def construct(*arguments):
        made.append(Communicator(simulator, *arguments))
        return made[-1]

    construct.Options = SimpleNamespace
    return construct
