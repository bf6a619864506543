"""Measure the bandwidth of the engine's collectives, and of the links between pairs of ranks.

Bus bandwidth is defined as in nccl-tests: the bytes that each rank has to send, divided by the
time. Of a buffer of S bytes on N ranks, that is S (N-1)/N for an all-gather or a reduce-scatter,
and twice as much for an all-reduce. So it can be compared with the speed of a link, whatever N is.
"""

import math
import statistics
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import torch
from torch import Tensor

from zeroimpl.config import load_config
from zeroimpl.distributed.collectives import StockCollectives
from zeroimpl.distributed.communicators import Role
from zeroimpl.distributed.context import CommContext, topology_of
from zeroimpl.distributed.cpu.direct import DirectCollectives
from zeroimpl.metrics.counters import Stats
from zeroimpl.metrics.text import amount
from zeroimpl.tools.doctor.finding import Finding, Verdict, failure, ok, warning
from zeroimpl.tools.doctor.job import MAX_LINES, SelfTestJob
from zeroimpl.tools.doctor.speeds import buffer_bytes, slow_lines
from zeroimpl.tools.doctor.stragglers import Pair, find_slow_links

_MIN_BYTES = 2**19
_LONG_ENOUGH = 0.1
"""The buffer stops growing once an all-gather takes this many seconds."""
_REPEATS = 5
_PERIOD = 61
_CORRUPT_REMEDY = (
    "Do not train on this network. Run again with fewer hosts to find the faulty one. On GPUs, "
    "NCCL_P2P_DISABLE=1, NCCL_IB_DISABLE=1 and NCCL_NVLS_ENABLE=0 each take one path out."
)
_INTRA_NODE = (
    "Compare `nvidia-smi topo -m` and `nvidia-smi nvlink -s` with a healthy host's. On CPU ranks, "
    "look for other processes on their cores."
)
_INTER_NODE = (
    "Every collective runs at the speed of its slowest link. Check the rate and the error counters "
    "of that host's adapter (`ibstat`, `ethtool`), its cable and its switch, or leave it out."
)


class Network:
    """Connects as a stage 3 engine does. Build it, and call its methods, on every rank."""

    def __init__(self, job: SelfTestJob) -> None:
        self._job, self._nbytes = job, buffer_bytes(job)
        config = load_config({"zero_optimization": {"stage": 3}})
        topology = topology_of(job.control, job.device, config)
        self._collectives = CommContext(job.control, job.device, topology, Stats()).shard
        stock = partial(StockCollectives, roles=[Role.GATHERS])
        self._pair_collectives = stock if topology.shard.ring else DirectCollectives

    def collectives(self) -> Iterator[Finding]:
        """Check each collective's result on a large buffer, and then time it."""
        job, collectives, size = self._job, self._collectives, self._job.size
        if size == 1:
            detail = "there is one rank; start this command with your launcher to test the network"
            yield Finding("collectives", Verdict.SKIPPED, detail)
            return
        full = self._choose_buffer()
        scratch_numel = collectives.scratch_numel(len(full))
        scratch = job.device.empty(scratch_numel, full.dtype) if scratch_numel else None

        def reduce_scatter() -> Tensor:
            total, *terms = collectives.reduce_scatter(full, scratch).wait()
            for term in terms:
                total += term
            return total

        def all_reduce() -> Tensor:
            collectives.all_reduce(full).wait()
            return full

        # Small whole numbers, whose sums are exact in any order. Each rank has its own.
        pattern = torch.arange(len(full), dtype=torch.int32, device=full.device) % _PERIOD
        offsets = torch.arange(size, dtype=torch.int32, device=full.device) % _PERIOD
        gathered = (pattern.view(size, -1) + offsets[:, None]).view(-1)
        summed = pattern * size + int(offsets.sum())
        cases: list[tuple[str, Callable[[], Tensor], Tensor, int]] = [
            ("all-gather", partial(self._all_gather, full), gathered, 1),
            ("reduce-scatter", reduce_scatter, collectives.own_slice(summed), 1),
            ("all-reduce", all_reduce, summed, 2),
        ]
        for name, run, expected, passes in cases:
            full.copy_(pattern).add_(job.rank % _PERIOD)
            counts = job.exchange(int((run() != expected).count_nonzero()))
            if wrong := [rank for rank, count in enumerate(counts) if count]:
                detail = f"{name} gave up to {max(counts):,} wrong value(s)\non {job.name(wrong)}"
                yield failure("collectives", detail, _CORRUPT_REMEDY)
                continue
            full.zero_()  # Repeated sums would overflow.
            seconds = max(job.exchange(job.seconds_for(run, _REPEATS)))
            bandwidth = amount(passes * full.nbytes * (size - 1) / size / seconds, "B/s")
            timing = f"{full.nbytes / 2**20:.0f} MiB in {seconds * 1e3:.1f} ms"
            yield ok("collectives", f"{name}: {bandwidth} bus bandwidth, {timing}")

    def links(self) -> Iterator[Finding]:
        """Find slow links, within nodes and between them: see Note [Finding stragglers].

        Call it after `collectives`, which chooses the size of the buffers.
        """
        job = self._job
        if job.size > 2 and (rings := [ranks for ranks in job.nodes if len(ranks) > 1]):
            yield self._links(rings, buffer_bytes(job) // 4, between_nodes=False)
        if len(job.nodes) > 1:
            # The n-th ranks of all nodes form a ring, since each may have an adapter of its own.
            rails = list(zip(*job.nodes, strict=False))
            yield self._links(rails, self._nbytes // 2, between_nodes=True)

    def _choose_buffer(self) -> Tensor:
        """Grow the buffer to its full size, unless the network is too slow for that."""
        job, nbytes, before = self._job, _MIN_BYTES, math.inf
        while True:
            numel = 64 * job.size * math.ceil(nbytes / 4 / 64 / job.size)  # in aligned slices
            full = job.device.zeros(numel, torch.float32)
            seconds = max(job.exchange(job.seconds_for(partial(self._all_gather, full), 3)))
            # A time that has not grown with the size is the latency of many ranks.
            if seconds > max(_LONG_ENOUGH, 2 * before) or nbytes == buffer_bytes(job):
                self._nbytes = nbytes
                return full
            nbytes, before = min(4 * nbytes, buffer_bytes(job)), seconds

    def _all_gather(self, full: Tensor) -> Tensor:
        self._collectives.all_gather(full).wait()
        return full

    def _links(self, rings: Sequence[Sequence[int]], nbytes: int, between_nodes: bool) -> Finding:
        job, full = self._job, self._job.device.zeros(nbytes, torch.uint8)
        found = find_slow_links(rings, partial(self._measure_pairs, full))
        speeds = found.speeds

        def describe(pair: Pair) -> str:
            ends = " and ".join(job.name([rank]) for rank in pair)
            return f"{ends}, at {amount(speeds[pair], 'B/s')}"

        # Inside a node, GPUs are often wired unevenly by design. A rank needs only one fast link.
        pairs = [pair for pair in found.slow_pairs if between_nodes or list(pair) in rings]
        pairs.sort(key=speeds.__getitem__)
        slow = slow_lines(job, found.slow_ranks, "B/s")
        slow += [f"slow: between {describe(pair)}" for pair in pairs[:MAX_LINES]]
        if len(pairs) > MAX_LINES:
            slow.append(f"slow too: {len(pairs) - MAX_LINES} more pair(s)")

        usual = found.usual if slow else statistics.median_high(speeds.values())
        each_way = f"{amount(usual, 'B/s')} each way for a pair of ranks"
        lines = [f"within nodes: {each_way}"]
        if between_nodes:
            lines = [f"between nodes: {each_way}, {amount(usual * len(rings), 'B/s')} for a node"]
        if slow:
            remedy = _INTER_NODE if between_nodes else _INTRA_NODE
            return warning("links", "\n".join(lines + slow), remedy)
        lines.append(f"slowest: {describe(min(speeds, key=speeds.__getitem__))}")
        if between_nodes and len(job.nodes) == 2:
            lines.append("it takes three nodes to tell whether one of them is slow")
        return ok("links", "\n".join(lines))

    def _measure_pairs(self, full: Tensor, pairs: list[Pair]) -> dict[Pair, float]:
        """Each pair runs an all-gather of its own, on the job's back end."""
        job, seconds = self._job, 0.0
        own = next((pair for pair in pairs if job.rank in pair), None)
        two = own and self._pair_collectives(job.control.among(own), job.device)
        if two:
            job.seconds_for(lambda: two.all_gather(full).wait(), 1)  # This connects them.
        job.exchange(None)
        if two:
            seconds = job.seconds_for(lambda: two.all_gather(full).wait(), _REPEATS)
        times = job.exchange(seconds)
        return {pair: full.nbytes / 2 / max(times[rank] for rank in pair) for pair in pairs}
