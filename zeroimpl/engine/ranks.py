"""The ranks of an engine: from a process group, a device mesh or a Megatron-style `mpu`."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from zeroimpl.comm.topology import Grid
from zeroimpl.comm.world import default_group
from zeroimpl.config import Config, ConfigError, ConfigSource, load_config
from zeroimpl.device.choice import device_for_this_rank
from zeroimpl.device.device import Device
from zeroimpl.optim.norm import ModelParallel
from zeroimpl.runtime.passes import Passes, passes_for


class Ranks(NamedTuple):
    group: dist.ProcessGroup | None = None
    """The data-parallel ranks. None is torch's default group."""
    grid: Grid | None = None
    model_group: dist.ProcessGroup | None = None
    """The ranks that hold the other parts of the model."""
    tensor_rank: int = 0

    def model_parallel(self, timeout: float) -> ModelParallel | None:
        if self.model_group is None:
            return None
        return ModelParallel(passes_for(self.model_group, timeout), self.tensor_rank)


def choose_ranks(
    group: dist.ProcessGroup | None, mesh: DeviceMesh | None = None, mpu: Any = None
) -> Ranks:
    if sum(given is not None for given in (group, mesh, mpu)) > 1:
        raise ValueError("A process group, a device mesh and an mpu each name the ranks; pass one.")
    if mesh is not None:
        return _of_mesh(mesh)
    return Ranks(group) if mpu is None else _of_mpu(mpu)


def connect(
    source: ConfigSource, group: dist.ProcessGroup | None
) -> tuple[Device, Passes, Callable[[], Config]]:
    """Find the other ranks. A bad config raises only when it is asked for, so that they hear."""
    config: Config | Exception
    try:
        config = load_config(source)
    except (ConfigError, OSError) as error:
        config = error

    def checked_config() -> Config:
        if isinstance(config, Exception):
            raise config
        return config

    timeout = (config if isinstance(config, Config) else Config()).zeroimpl.timeout
    device = device_for_this_rank()
    if group is None:
        group = default_group(device, timeout)
    elif not isinstance(group, dist.ProcessGroup):
        raise ValueError("process_group must be a torch.distributed group that this rank is in.")
    passes = passes_for(group, timeout)
    if isinstance(config, Config) and "timeout" in config.zeroimpl.model_fields_set:
        passes.link.set_timeout(timeout)
    return device, passes, checked_config


def _of_mesh(mesh: DeviceMesh) -> Ranks:
    if not isinstance(mesh, DeviceMesh):
        raise TypeError(f"The device mesh must be a DeviceMesh, not a {type(mesh).__name__}.")
    if mesh.ndim > 2 or mesh.get_coordinate() is None:
        raise ValueError(
            "The device mesh must hold this rank, and have one dimension, or two for (replicate, "
            'shard). Pass its data-parallel part, such as mesh["replicate", "shard"].'
        )
    if mesh.ndim == 1:
        return Ranks(mesh.get_group())
    rows = mesh.mesh.tolist()
    members = sorted(rank for row in rows for rank in row)
    place = {rank: index for index, rank in enumerate(members)}
    group = dist.group.WORLD
    if len(members) < dist.get_world_size():
        group = dist.new_group(members, use_local_synchronization=True)
    return Ranks(group, [[place[rank] for rank in row] for row in rows])


def _of_mpu(mpu: Any) -> Ranks:
    if not hasattr(mpu, "get_data_parallel_group"):
        raise TypeError("mpu needs a method get_data_parallel_group. Without one, pass None.")
    group = mpu.get_data_parallel_group()
    if dist.get_world_size(group) == dist.get_world_size():
        return Ranks(group)
    names = ("get_model_parallel_group", "get_tensor_model_parallel_group")
    getter = next((getattr(mpu, name) for name in names if hasattr(mpu, name)), None)
    if getter is None:
        raise TypeError(
            "mpu needs a method get_model_parallel_group, for the norm of the whole model's "
            "gradient. If the other ranks train another model, pass process_group instead."
        )
    model_group = getter()
    if dist.get_world_size(model_group) == 1:
        return Ranks(group)
    tensor_rank = getattr(mpu, "get_tensor_model_parallel_rank", model_group.rank)()
    return Ranks(group, None, model_group, tensor_rank)
