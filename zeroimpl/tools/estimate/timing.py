"""Predicts the time of a step, from what the step does and from the hardware's `Rates`.

The recording gives the model's operators, and the simulator the traffic of each pass. Each piece of
work keeps one resource busy for its amount divided by its rate. The resources then combine:

    CPU ranks   the same cores do all the work, so the times add up
    GPUs        the resources work side by side, so each pass takes as long as its busiest one

On GPUs the update counts as a part of the next forward, which it overlaps with, unless it is an
offloaded one that the engine does not overlap. This module has no constant of its own for a speed.
"""

import enum
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from zeroimpl.distributed.topology import Topology
from zeroimpl.engine.simulation.events import EventKind, Kernel, Operator, OpEvent
from zeroimpl.engine.simulation.fakes import ExchangeCall, GatherCall, ReduceCall
from zeroimpl.engine.simulation.simulator import StepCost, ranks_of, sent_by
from zeroimpl.tools.estimate.rates import Collective, Overheads, Rates, rate_at

NETWORK = "the network between nodes"


class Resource(enum.Enum):
    DEVICE = enum.auto()
    PYTHON = enum.auto()
    HOST_CORES = enum.auto()
    PEER_LINKS = enum.auto()
    NETWORK = enum.auto()
    HOST_LINK = enum.auto()
    DISK = enum.auto()


Load = defaultdict[tuple[str, Resource], float]
"""Seconds, by a field of `StepTime` and the resource that they keep busy."""


class UnknownRate(Exception):
    """A setting needs a rate that is not known. The message names it."""


@dataclass(frozen=True)
class StepTime:
    """Seconds of a step. On GPUs the parts overlap, so their sum exceeds `step`."""

    step: float
    compute: float = 0
    """The model's kernels."""
    overhead: float = 0
    """Python and torch's dispatcher, for the model and for the engine."""
    collectives: float = 0
    """With the engine's copies into their buffers."""
    tokens: float = 0
    """The all-to-alls of split experts and of sequence groups."""
    update: float = 0
    host_copies: float = 0
    disk: float = 0


class EngineWork(NamedTuple):
    """What the engine does beyond the traffic that the simulator counts."""

    stage: int
    gradient_bytes: int
    """Read and written in a mean backward, to collect the gradients and to accumulate them."""
    update_bytes: int
    """Read and written by the update on the device, as is `host_update_bytes` on the host."""
    host_update_bytes: int
    update_overlaps: bool


class _Pass(NamedTuple):
    """The model's part in a forward or in a backward."""

    operators: Counter[Operator]
    saved: int
    gradients: int


class StepTimer:
    """Times the steps of one recorded micro-batch. The estimator calls `time` for each setting."""

    def __init__(self, rates: Rates, events: Sequence[OpEvent]) -> None:
        self._rates, self._overheads = rates, rates.overheads or Overheads()
        turn = 1 + [event.kind for event in events].index(EventKind.END_OF_FORWARD)
        self._forward, self._backward = _summarize(events[:turn]), _summarize(events[turn:])

    def time(self, cost: StepCost, work: EngineWork, node: Sequence[Topology]) -> StepTime:
        """`node` has the topology of each rank of one node. Raises `UnknownRate`."""
        forward, backward = self._model(self._forward, work), self._model(self._backward, work)
        passes: list[tuple[Load, int]] = []
        for in_forward, in_backward, times in cost.micro_batches:
            passes.append((_sum(forward, self._traffic(in_forward, node, released=True)), times))
            passes.append((_sum(backward, self._traffic(in_backward, node, released=True)), times))
        update = _sum(self._update(work), self._traffic(cost.update, node, released=False))
        if work.update_overlaps:
            first, times = passes[0]
            passes[0], update = (first, times - 1), _sum(first, update)
        passes.append((update, 1))

        parts: defaultdict[str, float] = defaultdict(float)
        for load, times in passes:
            parts["step"] += self._duration(load) * times
            for (part, _), seconds in load.items():
                parts[part] += seconds * times
        return StepTime(**parts)

    def _duration(self, load: Load) -> float:
        if not self._rates.on_gpus:
            return sum(load.values())
        return max(sum(s for (_, used), s in load.items() if used is each) for each in Resource)

    def _model(self, part: _Pass, work: EngineWork) -> Load:
        """Return the load of a pass without its traffic."""
        load, each = Load(float), self._overheads
        for operator, count in part.operators.items():
            load["compute", Resource.DEVICE] += self._kernel(operator) * count
        load["overhead", Resource.PYTHON] = (
            part.operators.total() * each.operator
            + part.gradients * each.gradient
            + part.saved * each.tensor * (work.stage == 3)
        )
        if part.gradients:
            load["collectives", Resource.DEVICE] = work.gradient_bytes / self._rates.memory
        return load

    def _kernel(self, operator: Operator) -> float:
        if operator.kernel is None:
            return 0
        dtype = str(operator.dtype).removeprefix("torch.")
        if (curve := self._rates.kernels.get(dtype, {}).get(operator.kernel)) is None:
            whose = "bitsandbytes' " * (operator.kernel is Kernel.DEQUANTIZE)
            raise UnknownRate(f"{whose}kernels in {dtype}")
        return operator.work / rate_at(curve, operator.size)

    def _traffic(self, counts: Counter[Any], node: Sequence[Topology], released: bool) -> Load:
        """With `released`, a gather first copies the rank's shard into the unit's buffer."""
        load, rates, each = Load(float), self._rates, self._overheads
        for call, times in counts.items():
            if isinstance(call, ExchangeCall):
                # The layer needs the result at once, so the device is idle meanwhile.
                load["tokens", Resource.DEVICE] += times * self._exchange(call, node)
                load["overhead", Resource.PYTHON] += 2 * times * each.collective  # and a roll call
            if not isinstance(call, GatherCall | ReduceCall):
                continue
            ranks = ranks_of(call, node[0])
            nbytes, is_gather = call.numel * call.itemsize, isinstance(call, GatherCall)
            sent = [sent_by(call, topology) for topology in node]
            if within := max(one.total - one.internode for one in sent):
                if (curve := rates.collectives.get(_collective(call, ranks))) is None:
                    raise UnknownRate("the links within a node")
                load["collectives", Resource.PEER_LINKS] += times * within / rate_at(curve, nbytes)
            outgoing = times * sum(one.internode for one in sent)
            load["collectives", Resource.NETWORK] += _seconds(outgoing, rates.network, NETWORK)
            if is_gather and released:
                copied = 2 * times * nbytes // ranks.shard.size
                load["collectives", Resource.DEVICE] += copied / rates.memory
            load["overhead", Resource.PYTHON] += times * each.collective
        load["overhead", Resource.PYTHON] += released * counts["parameters"] * each.tensor
        link = "the copies between host and GPU"
        copied = counts["host"] + counts["offload"]
        load["host_copies", Resource.HOST_LINK] = _seconds(copied, rates.host_copies, link)
        # A recompute waits for its checkpoint's input.
        load["host_copies", Resource.DEVICE] = _seconds(counts["reload"], rates.host_copies, link)
        for key, rate in (("read", rates.disk_read), ("written", rates.disk_write)):
            load["disk", Resource.DISK] += _seconds(counts[key] * len(node), rate, "the disk")
        return load

    def _exchange(self, call: ExchangeCall, node: Sequence[Topology]) -> float:
        """Return the seconds of an all-to-all, whose bytes move at the rate of an all-gather's."""
        rates, ways, sent = self._rates, call.split[1], [sent_by(call, one) for one in node]
        far, near = _seconds(sum(one.internode for one in sent), rates.network, NETWORK), 0.0
        if within := max(one.total - one.internode for one in sent):
            if (curve := rates.collectives.get("all_gather")) is None:
                raise UnknownRate("the links within a node")
            near = within / rate_at(curve, call.nbytes * ways / (ways - 1))
        return max(near, far) if rates.on_gpus else near + far

    def _update(self, work: EngineWork) -> Load:
        load, rates = Load(float), self._rates
        load["update", Resource.DEVICE] = work.update_bytes / rates.update
        on_host = _seconds(work.host_update_bytes, rates.host_update, "the update on the host")
        load["update", Resource.HOST_CORES] = on_host
        load["overhead", Resource.PYTHON] = self._overheads.step
        return load


def _collective(call: GatherCall | ReduceCall, topology: Topology) -> Collective:
    if isinstance(call, GatherCall):
        return "all_gather"
    return "reduce_scatter" if topology.shard.size > 1 else "all_reduce"


def _summarize(events: Sequence[OpEvent]) -> _Pass:
    operators = Counter(operator for event in events for operator in event.operators)
    gradients = sum(event.kind is EventKind.GRADIENT for event in events)
    return _Pass(operators, sum(event.saved for event in events), gradients)


def _seconds(nbytes: int, rate: float | None, what: str) -> float:
    if nbytes and rate is None:
        raise UnknownRate(what)
    return nbytes / rate if rate else 0


def _sum(first: Load, second: Load) -> Load:
    total = first.copy()
    for key, seconds in second.items():
        total[key] += seconds
    return total
