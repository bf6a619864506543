"""What holds a rank's memory: `memory_breakdown`, and the note on an out-of-memory error.

Taking stock of an engine's memory, for a report or because it has run out.
"""

import errno
import logging
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Literal

import torch

from zeroimpl.config import Config
from zeroimpl.device.device import process_memory
from zeroimpl.metrics.text import amount, table
from zeroimpl.monitor.capacity import Footprint
from zeroimpl.sharding.runtime import Runtime
from zeroimpl.storage.shard import Content

logger = logging.getLogger("zeroimpl")

Side = Literal["device", "host"]
"""Where the device is the CPU, all memory is the host's."""

WEIGHTS, GRADIENTS, OPTIMIZER = "weights", "gradients", "optimizer state"
BUFFERS, STAGING, REST = "gathered units and buffers", "staging buffers", "activations and all else"

_BUDGETS = (
    "max_live_parameters",
    "max_reuse_distance",
    "prefetch_bucket_size",
    "reduce_bucket_size",
)
_HOST_ALLOCATOR = ("DefaultCPUAllocator", "std::bad_alloc")
_HEADING = "zeroimpl: rank "


@dataclass
class Holdings:
    """One rank's bytes, by place ("device", "host" or "disk") and then by holder."""

    held: Mapping[str, Counter[str]]
    planned: Mapping[str, Counter[str]]
    """The model state once all of it exists. The optimizer's is made in the first step."""

    def table(self) -> str:
        places = [place for place, holders in self.held.items() if holders.total()]
        rows = (
            [holder, *(amount(self.held[place][holder], "B") for place in places)]
            for holder in (WEIGHTS, GRADIENTS, OPTIMIZER, BUFFERS, STAGING, REST)
            if any(self.held[place][holder] for place in places)
        )
        return table(["", *places], rows)


def exhausted_side(error: BaseException) -> Side | None:
    """Say which memory has run out, if that is what an error means and it has no note yet."""
    if any(note.startswith(_HEADING) for note in getattr(error, "__notes__", ())):
        return None
    if isinstance(error, MemoryError) or getattr(error, "errno", None) == errno.ENOMEM:
        return "host"
    if isinstance(error, RuntimeError) and any(words in str(error) for words in _HOST_ALLOCATOR):
        return "host"
    return "device" if isinstance(error, torch.OutOfMemoryError) else None


@dataclass
class Shortage:
    """A rank that has run out of memory."""

    side: Side
    phase: str
    rank: int
    ranks: int
    config: Config
    holdings: Holdings

    def annotate(self, error: BaseException) -> None:
        """Leave the error's type and message alone: batch-size finders look at both."""
        note = "\n".join(self._lines())
        if hasattr(error, "add_note"):
            error.add_note(note)
        else:  # Python 3.10
            logger.error(note)

    def _lines(self) -> Iterator[str]:
        yield (
            f"{_HEADING}{self.rank} ran out of {self.side} memory in the {self.phase}. "
            "What holds it, and what to try:"
        )
        held, planned = self.holdings.held[self.side], self.holdings.planned[self.side]
        for holder, nbytes in (held | planned).most_common():
            so_far = f" ({amount(held[holder], 'B')} so far)" if held[holder] < nbytes else ""
            yield f"  {amount(nbytes, 'B')}{so_far} of {holder}: {self._remedy(holder)}"

    def _remedy(self, holder: str) -> str:
        if holder == REST:
            return (
                "lower the micro-batch size and raise gradient_accumulation_steps, or checkpoint "
                "the activations"
            )
        if holder == STAGING:
            return "lower buffer_count in the offload blocks, or zero_optimization.sub_group_size"
        if holder == BUFFERS:
            zero = self.config.zero_optimization
            budgets = " and ".join(key for key in _BUDGETS if getattr(zero, key))
            return f"lower or remove {budgets}" if budgets else "lower zeroimpl.max_unit_size"
        return self._shard_or_offload(holder)

    def _shard_or_offload(self, holder: str) -> str:
        zero = self.config.zero_optimization
        stage = {OPTIMIZER: 1, GRADIENTS: 2, WEIGHTS: 3}[holder]
        key = "offload_param" if holder == WEIGHTS else "offload_optimizer"
        offload, store = getattr(zero, key), "cpu" if self.side == "device" else "nvme"
        move = f'set zero_optimization.{key}.device to "{store}"'
        if zero.stage < stage and self.ranks > 1:
            return f"set zero_optimization.stage to {stage}, to split this over the ranks"
        if zero.stage < stage and holder != OPTIMIZER:
            return f"set zero_optimization.stage to {stage}, and {move}"
        if offload.device not in (store, "nvme"):
            return f"{move}, or use more ranks"
        if holder != WEIGHTS:
            return f"raise {key}.ratio to 1" if offload.ratio < 1 else "use more ranks"
        if self.side == "host" and offload.max_in_cpu:
            return f"lower {key}.max_in_cpu"
        return "lower zero_optimization.param_persistence_threshold, or use more ranks"


_HOLDERS = {
    Content.WEIGHTS: WEIGHTS,
    Content.GRADIENTS: GRADIENTS,
    Content.MASTERS: OPTIMIZER,
    Content.OPTIMIZER_STATE: OPTIMIZER,
}


class MemoryTracker:
    def __init__(self, runtime: Runtime, config: Config, footprint: Footprint) -> None:
        self._runtime, self._config, self._footprint = runtime, config, footprint
        device = "host" if runtime.resources.device.is_host else "device"
        self._places = {"device": device, "host": "host", "disk": "disk"}

    def holdings(self) -> Holdings:
        resources = self._runtime.resources
        stores, device = resources.stores, self._places["device"]
        held = self._by_place([(kind, stores.bytes(kind)) for kind in self._places])
        held[device][BUFFERS] = resources.pool.bytes + resources.comm.buffer_bytes
        held["host"][STAGING] = stores.staging.bytes
        in_use = {"host": process_memory(), device: resources.device.memory()}
        for place, usage in in_use.items():
            held[place][REST] = max(0, usage.now - held[place].total())
        planned = self._by_place([(where.kind, sizes) for where, sizes in self._footprint.items()])
        return Holdings(held, planned)

    def explain(self, error: BaseException, phase: str) -> None:
        """If an error says that memory has run out, add a note on why."""
        with suppress(MemoryError, OSError):  # there may be none left even for this
            if side := exhausted_side(error):
                control = self._runtime.passes.control
                side = "host" if self._runtime.resources.device.is_host else side
                rank = control.global_ranks[control.rank]
                shortage = Shortage(side, phase, rank, control.size, self._config, self.holdings())
                shortage.annotate(error)

    def _by_place(self, stored: list[tuple[str, Counter[Content]]]) -> dict[str, Counter[str]]:
        places = {place: Counter[str]() for place in self._places}
        for kind, contents in stored:
            for content, nbytes in contents.items():
                places[self._places[kind]][_HOLDERS[content]] += nbytes
        return places
