"""The blocks of the schema for offload, disk I/O and activation checkpointing."""

import os
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, ValidationInfo, field_validator

from zeroimpl.config.values import (
    AnyCase,
    ConfigBlock,
    Flag,
    Folder,
    NonNegative,
    PositiveCount,
    Size,
    expand_variables,
    fold,
)

NVME_PATH_VARIABLE = "ZEROIMPL_NVME_PATH"
AIO_IN_OFFLOAD = ("block_size", "queue_depth", "single_submit", "overlap_events", "thread_count")
"""Keys of the `aio` block that are accepted in an offload block too, where Oumi writes them."""


class Offload(ConfigBlock):
    device: Annotated[Literal["none", "cpu", "nvme"], AnyCase] = "none"
    """The store: "none" is the compute device, "cpu" host memory, and "nvme" a swap file."""
    nvme_path: Folder | None = Field(default=None, validate_default=True)
    """The swap file's directory, made if need be. Unset is `$ZEROIMPL_NVME_PATH`."""
    pin_memory: Flag = True
    """Pin the host memory that is copied to and from a GPU."""

    @field_validator("nvme_path", mode="before")
    @classmethod
    def _from_environment(cls, path: Any, info: ValidationInfo) -> Any:
        """Expand variables, or use `$ZEROIMPL_NVME_PATH`. Accelerate writes "none" for unset."""
        used = info.data.get("device") == "nvme"
        if path is None or (isinstance(path, str) and fold(path) in ("", "none")):
            return (os.environ.get(NVME_PATH_VARIABLE, "").strip() or None) if used else None
        return expand_variables(path, strict=used) if isinstance(path, str) else path


class OffloadParam(Offload):
    buffer_count: PositiveCount = 5
    """Shards that are read from the swap file ahead of their gathers."""
    max_in_cpu: Size = 10**9
    """With "nvme", the elements per rank that are kept in host memory instead of on disk."""


class OffloadOptimizer(Offload):
    buffer_count: PositiveCount = 4
    """Tiles that the optimizer step may be reading ahead, or still writing back."""
    pipeline_read: Flag = True
    """Read the next tiles while this one is updated."""
    pipeline_write: Flag = True
    """Write back the previous tiles while this one is updated."""
    ratio: Annotated[NonNegative, Field(le=1)] = 1.0
    """The share of the elements that is offloaded, in whole units. The device updates the rest."""
    super_offload: Flag = False
    """Overlap the update with the passes, and give its worker `cpuadam_cores_perc` of the cores."""
    cpuadam_cores_perc: Annotated[NonNegative, Field(le=1)] = 0.8
    """With `super_offload`, the share of a rank's cores for the worker, which gets at least one."""


class Aio(ConfigBlock):
    strict = False
    aliases: ClassVar[dict[str, str]] = {"thread_count": "intra_op_parallelism"}

    block_size: Annotated[PositiveCount, Field(multiple_of=4096, le=2**30)] = 2**20
    """The most bytes in one request to the disk."""
    queue_depth: Annotated[PositiveCount, Field(le=4096)] = 8
    """The most requests that each thread has in flight."""
    intra_op_parallelism: Annotated[PositiveCount, Field(le=256)] = 1
    """Threads that submit requests."""
    single_submit: Flag = False
    """Submit requests one by one, and not in batches."""
    overlap_events: Flag = True
    """Refill the queue as requests finish, and not only once it is empty."""
    use_gds: Flag = False
    """Move shards between the swap file and a CUDA GPU directly, with GPUDirect Storage."""


class ActivationCheckpointing(ConfigBlock):
    strict = False
    aliases: ClassVar[dict[str, str]] = {
        "checkpoint_in_cpu": "cpu_checkpointing",
        "contiguous_checkpointing": "contiguous_memory_optimization",
        "num_checkpoints": "number_checkpoints",
        "synchronize": "synchronize_checkpoint_boundary",
    }

    partition_activations: Flag = False
    """Split each checkpoint over the model-parallel ranks, which all hold the same one."""
    cpu_checkpointing: Flag = False
    """Keep checkpoints in host memory."""
    contiguous_memory_optimization: Flag = False
    """Keep checkpoints side by side in one reused buffer."""
    number_checkpoints: PositiveCount | None = None
    """How many checkpoints that buffer holds at first; unset lets it grow."""
    synchronize_checkpoint_boundary: Flag = False
    """Wait for the device before and after each checkpointed call."""
    profile: Flag = False
    """Print the time of each checkpointed forward and of its recompute, on rank 0."""
