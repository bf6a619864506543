"""Say what holds a rank's memory: for `memory_breakdown`, and after an out-of-memory error.

Bytes are grouped by place (device, host or disk) and by holder. The engine knows the sizes of its
own holders. Whatever else is in use counts as "activations and all else".
"""

import errno
import logging
from collections import Counter
from collections.abc import Callable, Mapping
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
"""Which memory has run out. On a CPU rank, all memory counts as the host's."""

WEIGHTS, GRADIENTS, OPTIMIZER = "weights", "gradients", "optimizer state"
BUFFERS, STAGING, REST = "gathered units and buffers", "staging buffers", "activations and all else"
SPARE = "spare shards"

_HOLDERS = {
    Content.WEIGHTS: WEIGHTS,
    Content.GRADIENTS: GRADIENTS,
    Content.MASTERS: OPTIMIZER,
    Content.OPTIMIZER_STATE: OPTIMIZER,
    Content.SPARE: SPARE,
}
_BUDGETS = (
    "max_live_parameters",
    "max_reuse_distance",
    "prefetch_bucket_size",
    "reduce_bucket_size",
)
_HOST_ALLOCATOR = ("DefaultCPUAllocator", "std::bad_alloc")
_HEADING = "zeroimpl: rank "


@dataclass
class MemoryBreakdown:
    """One rank's bytes, by place ("device", "host" or "disk") and then by holder."""

    held: Mapping[str, Counter[str]]
    planned: Mapping[str, Counter[str]]
    """The model state once all of it exists. The optimizer's is made in the first step."""

    def table(self) -> str:
        places = [place for place, holders in self.held.items() if holders.total()]
        rows = (
            [holder, *(amount(self.held[place][holder], "B") for place in places)]
            for holder in (WEIGHTS, GRADIENTS, OPTIMIZER, SPARE, BUFFERS, STAGING, REST)
            if any(self.held[place][holder] for place in places)
        )
        return table(["", *places], rows)


def _exhausted_side(error: BaseException) -> Side | None:
    """Say which memory has run out, if that is what an error means and it has no note yet."""
    if any(note.startswith(_HEADING) for note in getattr(error, "__notes__", ())):
        return None
    if isinstance(error, MemoryError) or getattr(error, "errno", None) == errno.ENOMEM:
        return "host"
    if isinstance(error, RuntimeError) and any(words in str(error) for words in _HOST_ALLOCATOR):
        return "host"
    return "device" if isinstance(error, torch.OutOfMemoryError) else None


class MemoryTracker:
    """Measures one engine's memory on request, and keeps no measurements of its own.

    Every rank has one. `Phase` calls `explain` with any error, and `Reporter` calls `breakdown`.
    """

    def __init__(self, runtime: Runtime, config: Config, footprint: Footprint) -> None:
        self.on_error: Callable[[BaseException], None] = lambda error: None
        """Called with each error after `explain`. The tuner ends its trial there."""
        self._runtime, self._config, self._footprint = runtime, config, footprint
        device = "host" if runtime.resources.device.is_host else "device"
        self._places = {"device": device, "host": "host", "disk": "disk"}

    def breakdown(self) -> MemoryBreakdown:
        resources = self._runtime.resources
        stores, device = resources.stores, self._places["device"]
        held = self._by_place([(kind, stores.bytes(kind)) for kind in self._places])
        held[device][BUFFERS] = resources.pool.bytes + resources.comm.buffer_bytes
        held["host"][STAGING] = stores.staging.bytes
        in_use = {"host": process_memory(), device: resources.device.memory()}
        for place, usage in in_use.items():
            held[place][REST] = max(0, usage.now - held[place].total())
        planned = self._by_place([(where.kind, sizes) for where, sizes in self._footprint.items()])
        return MemoryBreakdown(held, planned)

    def explain(self, error: BaseException, phase: str) -> None:
        """If `error` means that memory has run out, add a note on what holds it and what to try.

        The error keeps its type and message, because batch-size finders look at both.
        """
        with suppress(MemoryError, OSError):  # There may be no memory left even for this.
            if side := _exhausted_side(error):
                note = self._note("host" if self._runtime.resources.device.is_host else side, phase)
                getattr(error, "add_note", logger.error)(note)  # Python 3.10 has no notes.
        self.on_error(error)

    def _note(self, side: Side, phase: str) -> str:
        control, breakdown = self._runtime.passes.control, self.breakdown()
        what = f"{control.global_ranks[control.rank]} ran out of {side} memory in the {phase}"
        lines = [f"{_HEADING}{what}. What holds it, and what to try:"]
        held = breakdown.held[side]
        for holder, nbytes in (held | breakdown.planned[side]).most_common():
            so_far = f" ({amount(held[holder], 'B')} so far)" if held[holder] < nbytes else ""
            advice = self._remedy(holder, side)
            lines.append(f"  {amount(nbytes, 'B')}{so_far} of {holder}: {advice}")
        return "\n".join(lines)

    def _by_place(self, stored: list[tuple[str, Counter[Content]]]) -> dict[str, Counter[str]]:
        places = {place: Counter[str]() for place in self._places}
        for kind, contents in stored:
            for content, nbytes in contents.items():
                places[self._places[kind]][_HOLDERS[content]] += nbytes
        return places

    def _remedy(self, holder: str, side: Side) -> str:
        if holder == REST:
            return self._fewer_activations(side)
        if holder == SPARE:
            return "lower or remove zeroimpl.overlap.spare_bytes"
        if holder == STAGING:
            return "lower buffer_count in the offload blocks, or zero_optimization.sub_group_size"
        if holder == BUFFERS:
            zero = self._config.zero_optimization
            budgets = " and ".join(key for key in _BUDGETS if getattr(zero, key))
            remedy = f"lower or remove {budgets}" if budgets else "lower zeroimpl.max_unit_size"
            local = (u.local for u in self._runtime.units.values() if u.local is not u)
            if any(unit.resources.comm.everyone.size > 1 for unit in local):
                remedy += ", or split the experts over more ranks"
            return remedy
        return self._shard_or_offload(holder, side)

    def _fewer_activations(self, side: Side) -> str:
        config, resources = self._config, self._runtime.resources
        mesh, on_gpu = resources.comm.topology.mesh, not resources.device.is_host
        offloads = on_gpu and config.activation_checkpointing.cpu_checkpointing
        remedy = "lower the micro-batch size and raise gradient_accumulation_steps, or "
        if side == "host" and offloads:
            remedy += "turn off activation_checkpointing.cpu_checkpointing"
        else:
            remedy += "checkpoint the activations"
        keys = []
        if (side == "device" or not on_gpu) and not config.zeroimpl.tiling.enabled:
            keys.append("set zeroimpl.tiling.enabled")
        if side == "device" and not offloads:
            keys.append("set activation_checkpointing.cpu_checkpointing")
        if mesh.data_size > 1:
            keys.append(f"{'raise' if mesh.sequence_size > 1 else 'set'} sequence_parallel_size")
        elif mesh.sequence_size > 1:
            keys.append("raise sequence_parallel_size on more ranks")
        return remedy + f". For long sequences, {' or '.join(keys)}" * bool(keys)

    def _shard_or_offload(self, holder: str, side: Side) -> str:
        zero = self._config.zero_optimization
        stage = {OPTIMIZER: 1, GRADIENTS: 2, WEIGHTS: 3}[holder]
        key = "offload_param" if holder == WEIGHTS else "offload_optimizer"
        offload, store = getattr(zero, key), "cpu" if side == "device" else "nvme"
        move = f'set zero_optimization.{key}.device to "{store}"'
        if zero.stage < stage and self._runtime.passes.control.size > 1:
            return f"set zero_optimization.stage to {stage}, to split this over the ranks"
        if zero.stage < stage and holder != OPTIMIZER:
            return f"set zero_optimization.stage to {stage}, and {move}"
        if offload.device not in (store, "nvme"):
            return f"{move}, or use more ranks"
        if holder != WEIGHTS:
            return f"raise {key}.ratio to 1" if offload.ratio < 1 else "use more ranks"
        if side == "host" and offload.max_in_cpu:
            return f"lower {key}.max_in_cpu"
        return "lower zero_optimization.param_persistence_threshold, or use more ranks"
