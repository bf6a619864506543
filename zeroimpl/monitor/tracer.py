"""Record a trace of all ranks, for `engine.trace` or because the config asks for one."""

import errno
import logging
import os
import time
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch.distributed as dist

from zeroimpl.config import Config
from zeroimpl.device.worker import wait_for_all_workers
from zeroimpl.distributed.context import CommContext
from zeroimpl.distributed.mesh import REPLICATE, SEQUENCE, SHARD
from zeroimpl.metrics.timeline import Levels, Recording
from zeroimpl.monitor.trace_file import Json, trace_events, write_trace
from zeroimpl.monitor.writers import writable_folder
from zeroimpl.optim.overlap.spares import can_have_spares
from zeroimpl.optim.step import Stepper
from zeroimpl.schedule.agreement import Facts, agree
from zeroimpl.sharding.runtime import Runtime
from zeroimpl.sharding.unit import Unit
from zeroimpl.storage.disk import whole_blocks
from zeroimpl.storage.shard import Content

logger = logging.getLogger("zeroimpl")

_SETTINGS = {
    *("zero_optimization", "zeroimpl", "aio", "activation_checkpointing"),
    *("fp16", "bf16", "torch_autocast", "data_types", "communication_data_type"),
    *("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_clipping"),
    "sequence_parallel_size",
}


class Tracer:
    """Starts and ends one engine's traces. Every rank has one, and all must call it alike.

    It is idle, or it is running: then its `Recording` is installed in the ranks' shared `Timeline`,
    which has room for only one. At the end, the first rank collects all events and writes the file.

    A trace holds whole updates: it waits for an overlapped one when it starts and when it ends.
    """

    def __init__(self, runtime: Runtime, config: Config, stepper: Stepper | None) -> None:
        self._runtime, self._config = runtime, config
        self._stepper = weakref.ref(stepper) if stepper else lambda: None  # `destroy` frees it
        self._timeline = runtime.passes.control.timeline
        self._updates = -1
        self._running: tuple[Recording, Any, float] | None = None
        """The recording, a stamp taken at its start, and that stamp's time in the trace."""

    @contextmanager
    def recording(self, path: Path) -> Iterator[None]:
        self._start(path)
        try:
            yield
        except BaseException:  # Write nothing, since the other ranks may never get here.
            self._timeline.recording = self._running = None
            raise
        self._write(path)

    def follow_config(self) -> None:
        """Start or end the config's trace if it is due. Call it after start-up and each update."""
        settings, self._updates = self._config.zeroimpl.trace, self._updates + 1
        if not settings.path:
            return
        passes, last = self._runtime.passes, settings.skip_steps + settings.steps
        rank = passes.control.rank
        if self._stepper() is None:
            _warn_unwritten(rank, "this engine has no optimizer. Use engine.trace")
            return
        if self._updates == 0:
            why = f"it needs {last} updates through engine.step(). Lower its skip_steps or steps"
            self._unwritten = weakref.finalize(self, _warn_unwritten, rank, why)
        if self._updates == settings.skip_steps:
            if any(passes.barrier("starting a trace", self._timeline.recording is not None)[1]):
                self._unwritten.detach()
                _warn_unwritten(rank, "another trace of these ranks is running, and shows it")
            else:
                self._start(self._configured_path())
        elif self._updates == last and self._running is not None:
            self._unwritten.detach()
            self._write(self._configured_path())

    def close(self) -> None:
        if self._running is not None and self._timeline.recording is self._running[0]:
            self._timeline.recording = None

    __del__ = close

    def _configured_path(self) -> Path:
        """Return the config's path, with a suffix if the engine spans only some of the ranks."""
        path, control = Path(self._config.zeroimpl.trace.path), self._runtime.passes.control
        if control.size == dist.get_world_size():
            return path
        return path.with_stem(f"{path.stem}-from-rank-{control.global_ranks[0]}")

    def _start(self, path: Path) -> None:
        control, device = self._runtime.passes.control, self._runtime.resources.device

        def check() -> tuple[None, Facts]:
            if self._timeline.recording is not None:
                raise RuntimeError(
                    "These ranks are already being traced, with all their engines. Use either "
                    "engine.trace or the config's zeroimpl.trace, and for one engine."
                )
            if control.rank == 0:
                check_writable(path)
            return None, {}

        agree(self._runtime.passes, "starting a trace", check)
        self._finish_updates()
        device.drain()
        control.exchange(None)
        # Ranks on one node share a clock. Nodes are aligned by when they left that exchange.
        origin, now = device.stamp(), time.perf_counter()
        times = zip(control.exchange(now), control.nodes, strict=True)
        first = min(theirs for theirs, node in times if node == control.nodes[control.rank])
        recording = Recording(device, partial(_sample_memory, self._runtime))
        self._timeline.recording, self._running = recording, (recording, origin, now - first)
        recording.sample()

    def _write(self, path: Path) -> None:
        assert self._running is not None
        (recording, origin, offset), self._running = self._running, None
        try:
            self._finish_updates()
        finally:
            self._timeline.recording = None
        passes, control = self._runtime.passes, self._runtime.passes.control
        _separate_activations(recording)
        events = trace_events(recording, origin, offset, control.rank)
        passes.barrier("ending a trace")
        everyone = control.collect(events)

        def write() -> tuple[None, Facts]:
            if control.rank == 0:
                write_trace(path, everyone, self._describe_run())
            return None, {}

        agree(passes, "writing the trace", write)

    def _finish_updates(self) -> None:
        """Wait for the workers of all engines, and launch the gathers that waited for them."""
        if (stepper := self._stepper()) is not None and stepper.overlap is not None:
            stepper.overlap.wait_for_worker()  # which the trace shows as waits
        wait_for_all_workers()
        self._runtime.passes.deferred.launch_all()

    def _describe_run(self) -> Json:
        runtime, control = self._runtime, self._runtime.passes.control
        topology = runtime.resources.comm.topology
        splits, enabled = list(runtime.resources.comm.splits), self._config.expert_parallel.enabled
        settings = _SETTINGS | {"expert_parallel"} if enabled else _SETTINGS
        nodes = {node: number for number, node in enumerate(dict.fromkeys(topology.nodes))}
        return {
            "device": runtime.resources.device.where.type,
            "nodes": [nodes[node] for node in topology.nodes],
            "shard_groups": [list(row) for row in topology.grid],
            "accumulation": self._config.batch_sizes(control.size).accumulation,
            "config": self._config.model_dump(mode="json", include=settings),
            "units": [_describe_unit(unit, splits) for unit in runtime.units.values()],
            "splits": [_describe_split(runtime.resources.comm, *split) for split in splits],
            "sequence": _describe_sequence_groups(runtime.resources.comm),
            "expert_layers": [
                {"name": path, "experts": layer.experts, "groups": layer.groups}
                for path, layer in runtime.expert_load.layers.items()
            ],
            "spare_bytes_for_all": _spare_bytes_for_all(self._stepper()),
        }


def check_writable(path: Path) -> None:
    try:
        if path.is_dir():
            raise OSError(errno.EISDIR, os.strerror(errno.EISDIR))
        writable_folder(path.parent)
    except OSError as error:
        cause = f"Cannot write a trace to {path}: {error.strerror}. Name a writable file."
        raise OSError(error.errno, cause) from None


def _warn_unwritten(rank: int, why: str) -> None:
    if rank == 0:
        logger.warning("zeroimpl.trace has written no trace of an engine: %s.", why)


def _describe_split(comm: CommContext, dimension: str, ways: int) -> Json:
    mesh = comm.topology.mesh.borrow(dimension, ways)
    return {
        "dimension": dimension,
        "groups": mesh.groups(dimension),
        "shard_groups": mesh.groups(SHARD, dimension),
        "local_shard_groups": mesh.groups(SHARD),
        "same_part": mesh.groups(REPLICATE, SHARD),
        "collectives": sorted(comm.splits[dimension, ways].group.names),
    }


def _describe_sequence_groups(comm: CommContext) -> Json | None:
    mesh = comm.topology.mesh
    if mesh.sequence_size == 1:
        return None
    group = comm.model_groups.get((SEQUENCE, mesh.sequence_size))
    return {"groups": mesh.sequence_groups, "collectives": sorted(group.names) if group else []}


def _describe_unit(unit: Unit, splits: list[tuple[str, int]]) -> Json:
    plan, layout = unit.plan, unit.layout
    places = zip(plan.parameters, layout.offsets, strict=True)
    split: Json = {}
    if (placement := plan.placement) is not None:
        split["split"] = splits.index((placement.dimension, placement.ways))
        split["local"] = _describe_unit(unit.local, splits) | {"trainable": plan.trainable}
    return {
        **split,
        "name": plan.name,
        "modules": plan.modules,
        "dtype": str(plan.dtype).removeprefix("torch."),
        "itemsize": plan.dtype.itemsize,
        "trainable": plan.trainable,
        "tied": plan.tied,
        "persistent": plan.persistent,
        "shard_numel": layout.shard_numel,
        "stores": {what: where.kind for what, where in unit.locations._asdict().items()},
        "parameters": [{"name": p.name, "shape": p.shape, "offset": at} for p, at in places],
    }


def _spare_bytes_for_all(stepper: Stepper | None) -> int:
    """Return the `zeroimpl.overlap.spare_bytes` with which all units get spares that can."""
    if stepper is None or stepper.overlap is None:
        return 0
    state, total = stepper.updater.state.shards, 0
    for unit, gradient in stepper.runtime.reducer.gradients.items():
        if stepper.overlap.takes(gradient) and can_have_spares(unit.local.plan, unit.has_master):
            # Asking for `unit.master` would make it take edits that the script may yet undo.
            dtypes = [unit.plan.dtype, *[unit.update_dtype] * unit.has_master]
            dtypes += [shard.dtype for shard in state.get(unit, {}).values()]
            total += sum(whole_blocks(unit.layout.shard_numel * d.itemsize) for d in dtypes)
    return total


def _sample_memory(runtime: Runtime) -> Levels:
    resources = runtime.resources
    stores, stored = resources.stores, resources.stores.bytes("device")
    units = {one for unit in runtime.units.values() for one in (unit, unit.local)}
    gathered = sum(u.full.nbytes for u in units if u.full is not None and not u.plan.persistent)
    pool, idle = resources.pool.bytes + resources.comm.buffer_bytes, resources.pool.idle_bytes
    memory = {
        "weights": stored[Content.WEIGHTS],
        "gradients": stored[Content.GRADIENTS],
        "optimizer": stored[Content.MASTERS] + stored[Content.OPTIMIZER_STATE],
        "gathered": gathered,
        "buffers": pool - idle - gathered,
        "idle": idle,
    }
    host, disk = stores.bytes("host"), stores.bytes("disk")
    offloaded = {
        "host": host.total() - host[Content.SPARE],
        "disk": disk.total() - disk[Content.SPARE],
        "spare": host[Content.SPARE] + disk[Content.SPARE],
        "staging": stores.staging.bytes,
    }
    beside = host.total() + offloaded["staging"] if resources.device.is_host else 0
    memory["other"] = max(0, resources.device.allocated() - sum(memory.values()) - beside)
    return {"memory": memory, "offloaded": offloaded}


def _separate_activations(recording: Recording) -> None:
    """Split the memory that is not the engine's: its minimum is `other`, the rest activations."""
    memories = [levels["memory"] for _, levels in recording.samples]
    least = min(memory["other"] for memory in memories)
    for memory in memories:
        memory["activations"], memory["other"] = memory["other"] - least, least
