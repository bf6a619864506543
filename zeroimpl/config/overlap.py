"""The blocks of the schema for the update that runs behind the passes, and the rules between keys.

The overlap has one mechanism. DeepSpeed's `reflow` and `super_offload` each turn it on, and their
other keys say where its worker runs: see `device/cores.py`.
"""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated, Literal

from zeroimpl.config.values import AnyCase, ConfigBlock, Flag, PositiveCount, Size

if TYPE_CHECKING:
    from zeroimpl.config.schema import Config

CoreType = Annotated[Literal["logical", "physical"], AnyCase]

OVERLAP = "zeroimpl.overlap"
REFLOW = "zero_optimization.reflow"
ZENFLOW = "zero_optimization.zenflow"
SUPER_OFFLOAD = "zero_optimization.offload_optimizer.super_offload"
CORES_PERC = "zero_optimization.offload_optimizer.cpuadam_cores_perc"

_NOT_OFFLOADED = 'zero_optimization.offload_optimizer.device is "none"'


class Overlap(ConfigBlock):
    update: Flag | None = None
    """Update offloaded state behind the passes. Unset is true, except for a CPU rank's memory."""
    spare_bytes: Size | None = None
    """A rank's room for results computed during backward; unset is free disk space, and no RAM."""
    threads: PositiveCount | None = None
    """The worker's threads; unset is one for each of its cores."""
    pin_worker: Flag = True
    """Keep the worker on cores of its own, on the NUMA node of the rank's GPU."""


class Reflow(ConfigBlock):
    num_threads: PositiveCount | None = None
    """The worker's threads, like `zeroimpl.overlap.threads`."""
    main_thread_cores: PositiveCount | None = None
    """CPUs that the worker leaves to training, in whole cores; unset is about a quarter."""
    main_thread_core_type: CoreType = "logical"
    """What `main_thread_cores` counts: "logical" CPUs or "physical" cores."""
    worker_core_type: CoreType = "physical"
    """The worker has a thread for each "physical" core, or for each "logical" CPU."""
    bucketwise_cores_per_worker: PositiveCount | None = None
    """The most cores, of `worker_core_type`, for the updates that start during backward."""
    state_update_cores: PositiveCount | None = None
    """The most cores, of `worker_core_type`, for the updates that `step()` starts."""
    pin_main_thread: Flag = False
    """Until `destroy`, keep the thread that builds the engine on the cores left to training."""
    enable_cpu_affinity: Flag = False
    """Until `destroy`, keep the whole process on the rank's share of its NUMA node."""
    h2d_chunk_size_mib: PositiveCount = 16
    """The most MiB of new weights in one tile, which goes to the device in one copy."""


def overlap_requested_by(config: "Config") -> str | None:
    """Return the path of a key that asks for the overlapped update, if there is state for it."""
    zero = config.zero_optimization
    if zero.offload_optimizer.device == "none":
        return None
    if zero.reflow is not None:
        return REFLOW
    if zero.offload_optimizer.super_offload:
        return SUPER_OFFLOAD
    return f"{OVERLAP}.update" if config.zeroimpl.overlap.update else None


def worker_fraction(config: "Config") -> float | None:
    """Return the fraction of a rank's cores that the config gives the worker, if it names one."""
    offload, zenflow = config.zero_optimization.offload_optimizer, config.zero_optimization.zenflow
    if zenflow is not None:
        return 1 - zenflow.pt_reserved_cores_perc
    return offload.cpuadam_cores_perc if offload.super_offload else None


def why_no_worker(config: "Config") -> str | None:
    """Return the reason why this config never updates on a worker, or None if it may."""
    if config.zero_optimization.offload_optimizer.device == "none":
        return _NOT_OFFLOADED
    if (zenflow := config.zero_optimization.zenflow) is not None and not zenflow.overlap_step:
        return f"{ZENFLOW}.overlap_step is false"
    return f"{OVERLAP}.update is false" if config.zeroimpl.overlap.update is False else None


def why_inactive(config: "Config", path: str) -> str | None:
    """Return the reason why other settings leave one of the overlap's keys without effect."""
    zero, own = config.zero_optimization, config.zeroimpl.overlap
    offload, reflow = zero.offload_optimizer, zero.reflow or Reflow()
    block, _, name = path.rpartition(".")
    if block not in (OVERLAP, REFLOW) and path != CORES_PERC:
        return None
    if path == f"{OVERLAP}.update":
        return _NOT_OFFLOADED if offload.device == "none" else None
    if reason := why_no_worker(config):
        return reason
    if name == "spare_bytes" and zero.zenflow is not None:
        return f"{ZENFLOW} starts no update during backward"
    if path == CORES_PERC and not offload.super_offload:
        return "super_offload is false"
    if path == CORES_PERC and reflow.main_thread_cores:
        return f"{REFLOW}.main_thread_cores divides the cores"
    if name == "main_thread_core_type" and not reflow.main_thread_cores:
        return "main_thread_cores is unset"
    has_spares = offload.device == "nvme" if own.spare_bytes is None else own.spare_bytes > 0
    if name == "bucketwise_cores_per_worker" and not has_spares:
        return f"no update starts during backward unless {OVERLAP}.spare_bytes gives it room"
    return None


def overlap_conflicts(config: "Config") -> Iterator[tuple[str, str]]:
    """Yield the key path and the message for each value that another value rules out."""
    zero, own, path = (
        config.zero_optimization,
        config.zeroimpl.overlap,
        overlap_requested_by(config),
    )
    if path in (REFLOW, SUPER_OFFLOAD):
        if zero.zenflow is not None:
            yield path, "zero_optimization.zenflow has an update of its own; remove one of the two"
        elif own.update is False:
            yield path, f"overlaps the update, but {OVERLAP}.update is false; remove one of the two"
    if zero.zenflow is not None and (
        own.update or (own.update is False and zero.zenflow.overlap_step)
    ):
        yield (
            f"{OVERLAP}.update",
            f"is for the plain update; remove it, and set {ZENFLOW}.overlap_step",
        )
    if zero.reflow is not None and len({zero.reflow.num_threads, own.threads} - {None}) > 1:
        yield f"{REFLOW}.num_threads", f"contradicts {OVERLAP}.threads; keep one of the two"


def overlap_warnings(config: "Config") -> Iterator[tuple[str, str]]:
    """Yield the key path and the message for each key that asks for something and has no effect."""
    zero = config.zero_optimization
    offload = zero.offload_optimizer
    blocks: dict[str, ConfigBlock] = {OVERLAP: config.zeroimpl.overlap}
    if offload.device != "none":  # a block that is off may keep its leftovers
        blocks[CORES_PERC.rpartition(".")[0]] = offload
    if zero.reflow is not None and offload.device == "none":
        yield REFLOW, f"has no effect: {_NOT_OFFLOADED}"
    elif zero.reflow is not None:
        blocks[REFLOW] = zero.reflow
    for at, block in blocks.items():
        for name, field in type(block).model_fields.items():
            path, value = f"{at}.{name}", getattr(block, name)
            if value and value != field.default and (reason := why_inactive(config, path)):
                yield path, f"has no effect: {reason}"
