"""The ranks of an engine: from a process group, a device mesh or a Megatron-style `mpu`.

What the last two say of the ranks' layout becomes a `Mesh` here, which `Topology` completes from
the config. A rank's number in a `Mesh` is its place in the engine's group.
"""

import weakref
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from zeroimpl.cluster import DEFAULT_PORT
from zeroimpl.config import Config, ConfigError, ConfigSource, load_config
from zeroimpl.device.choice import device_for_this_rank
from zeroimpl.device.device import Device
from zeroimpl.distributed import default_group
from zeroimpl.distributed.default_group import join_or_make, new_subgroup
from zeroimpl.distributed.mesh import EXPERT, REPLICATE, SEQUENCE, SHARD, Mesh
from zeroimpl.optim.norm import ModelParallel
from zeroimpl.schedule.passes import PassManager, passes_for

_SPECIAL_NAMES = dict.fromkeys(("expert", "ep"), EXPERT)
_SPECIAL_NAMES |= dict.fromkeys(("sequence", "sp", "sequence_parallel"), SEQUENCE)

_configured: weakref.WeakSet[PassManager] = weakref.WeakSet()
"""The sets of ranks whose timeout a config has set. Only another config changes it again."""


class EngineRanks(NamedTuple):
    group: dist.ProcessGroup | None = None
    """The data-parallel ranks. None is torch's default group."""
    mesh: Callable[[], Mesh | None] = lambda: None
    """Returns the user's mesh. It may raise on some ranks, so call it where all fail together."""
    model_group: dist.ProcessGroup | None = None
    """The ranks that hold the other parts of the model."""
    tensor_rank: int = 0
    sequence_size: int = 1
    """That of the user's sequence groups."""

    def settle(self, config: Config) -> Config:
        """Return the config with that size, since its batch sizes count a group as one rank."""
        if (size := self.sequence_size) == 1:
            return config
        if "sequence_parallel_size" in config.model_fields_set:
            if config.sequence_parallel_size == size:
                return config
            raise ConfigError(
                f"sequence_parallel_size: is {config.sequence_parallel_size}, but the sequence "
                f"groups of the mpu or the mesh have {size} ranks; remove this key"
            )
        return config.model_copy(update={"sequence_parallel_size": size})

    def model_parallel(self, config: Config) -> ModelParallel | None:
        if self.model_group is None:
            return None
        return ModelParallel(_passes_of(self.model_group, config, self.group), self.tensor_rank)


def choose_ranks(
    group: dist.ProcessGroup | None, mesh: DeviceMesh | None = None, mpu: Any = None
) -> EngineRanks:
    if sum(given is not None for given in (group, mesh, mpu)) > 1:
        raise ValueError("A process group, a device mesh and an mpu each name the ranks; pass one.")
    if mesh is not None:
        return _of_mesh(mesh)
    return EngineRanks(group) if mpu is None else _of_mpu(mpu)


def connect(
    source: ConfigSource, group: dist.ProcessGroup | None
) -> tuple[Device, PassManager, Callable[[], Config]]:
    """Connect to the other ranks, and return the device, their passes and the config's getter.

    A bad config raises only from the getter, which the caller runs where all ranks fail together.
    """
    config: Config | Exception
    try:
        config = load_config(source)
    except (ConfigError, OSError) as error:
        config = error

    def checked_config() -> Config:
        if isinstance(config, Exception):
            raise config
        return config

    if not isinstance(group, dist.ProcessGroup | None):
        raise ValueError("process_group must be a torch.distributed group that this rank is in.")
    usable = config if isinstance(config, Config) else Config()
    device = device_for_this_rank()
    world = join_default_group(device, usable)
    return device, _passes_of(group or world, usable), checked_config


def join_default_group(
    device: Device, config: Config, port: int = DEFAULT_PORT
) -> dist.ProcessGroup:
    """Adopt torch's default group, or make it with the timeout that the engine will have."""
    timeout = _of_config(config) or default_group.of_the_script() or default_group.DEFAULT
    return join_or_make(device, timeout, port)


def _passes_of(
    group: dist.ProcessGroup, config: Config, related: dist.ProcessGroup | None = None
) -> PassManager:
    """Connect a group's ranks, or update the timeout of the connections that they have.

    The config's timeout comes first, then the one that the script chose for `group`, and then that
    of `related`.
    """
    configured, scripts = _of_config(config), default_group.of_the_script(group, related)
    passes = passes_for(group, configured or scripts or default_group.DEFAULT)
    if configured:
        _configured.add(passes)
        passes.control.set_timeout(configured)
    elif scripts and passes not in _configured:
        passes.control.set_timeout(scripts)
    return passes


def _of_config(config: Config) -> float | None:
    return config.zeroimpl.timeout if "timeout" in config.zeroimpl.model_fields_set else None


def _of_mesh(mesh: DeviceMesh) -> EngineRanks:
    if not isinstance(mesh, DeviceMesh):
        raise TypeError(f"The device mesh must be a DeviceMesh, not a {type(mesh).__name__}.")
    names = _dimensions(mesh)
    if names is None or mesh.get_coordinate() is None:
        raise ValueError(
            "The device mesh must hold this rank, and have one dimension, or two for (replicate, "
            'shard), besides one named "expert" or "ep" and one named "sequence" or "sp". Pass its '
            'data-parallel part, such as mesh["replicate", "shard"].'
        )
    ranks, group = mesh.mesh.flatten().tolist(), dist.group.WORLD
    if mesh.ndim == 1:
        group = mesh.get_group()
    elif len(ranks) < dist.get_world_size():
        group = new_subgroup(sorted(ranks))
    place = {rank: index for index, rank in enumerate(dist.get_process_group_ranks(group))}
    own = Mesh(tuple(place[rank] for rank in ranks), names, tuple(mesh.shape))
    own = _with_sequence_groups(own, own)
    return EngineRanks(group, lambda: own, sequence_size=own.sequence_size)


def _with_sequence_groups(mesh: Mesh, source: Mesh) -> Mesh:
    """Give a mesh the groups along `source`'s sequence dimension, over which ZeRO shards too.

    The script slices by the ranks' order in torch's group, which is ascending.
    """
    names = tuple(SHARD if name == SEQUENCE else name for name in mesh.names)
    groups = tuple(tuple(sorted(group)) for group in source.groups(SEQUENCE))
    if len(groups[0]) == 1:
        return replace(mesh, names=names)
    return replace(mesh, names=names, sequence_groups=groups, script_slices=True)


def _dimensions(mesh: DeviceMesh) -> tuple[str, ...] | None:
    """Return what each dimension of a device mesh stands for, or None if there are too many."""
    given = mesh.mesh_dim_names or ("",) * mesh.ndim
    others = [name for name in given if name not in _SPECIAL_NAMES]
    special = [_SPECIAL_NAMES[name] for name in given if name in _SPECIAL_NAMES]
    if len(others) > 2 or len(set(special)) < len(special):
        return None
    replicates = len(others) == 2 or (special and any(REPLICATE in name for name in others))
    meanings = iter([REPLICATE, SHARD] if replicates else [SHARD])
    return tuple(_SPECIAL_NAMES.get(name) or next(meanings) for name in given)


def _of_mpu(mpu: Any) -> EngineRanks:
    sequence = _sequence_group_of(mpu)
    getter = "get_sequence_data_parallel_group" if sequence else "get_data_parallel_group"
    if hasattr(mpu, getter):
        group = getattr(mpu, getter)()
    elif sequence and _spans_the_job(mpu, sequence):
        group = dist.group.WORLD
    else:
        raise TypeError(f"mpu needs a method {getter}. Without one, pass None.")
    mesh = partial(_mesh_of_mpu, mpu, group, sequence)
    ranks = EngineRanks(group, mesh, sequence_size=sequence.size() if sequence else 1)
    if dist.get_world_size(group) == dist.get_world_size():
        return ranks
    names = ("get_model_parallel_group", "get_tensor_model_parallel_group")
    if (name := next((name for name in names if hasattr(mpu, name)), None)) is None:
        raise TypeError(
            "mpu needs a method get_model_parallel_group, for the norm of the whole model's "
            "gradient. If the other ranks train another model, pass process_group instead."
        )
    model_group = getattr(mpu, name)()
    if dist.get_world_size(model_group) == 1 or model_group is sequence:
        return ranks
    tensor_rank = getattr(mpu, "get_tensor_model_parallel_rank", model_group.rank)()
    return ranks._replace(model_group=model_group, tensor_rank=tensor_rank)


def _spans_the_job(mpu: Any, sequence: dist.ProcessGroup) -> bool:
    """Return whether the mpu has no other ranks than data-parallel and sequence-parallel ones."""
    getter = getattr(mpu, "get_data_parallel_group", None)
    return not getter or dist.get_world_size(getter()) * sequence.size() == dist.get_world_size()


def _sequence_group_of(mpu: Any) -> dist.ProcessGroup | None:
    """Return the mpu's sequence group, if that has other ranks."""
    is_made = getattr(mpu, "sequence_parallel_is_initialized", lambda: True)()
    if not is_made and hasattr(mpu, "get_data_parallel_group"):
        return None  # Megatron-DeepSpeed's can do without
    group = getattr(mpu, "get_sequence_parallel_group", lambda: None)()
    return group if group is not None and group.size() > 1 else None


def _mesh_of_mpu(
    mpu: Any, group: dist.ProcessGroup | None, sequence: dist.ProcessGroup | None
) -> Mesh | None:
    """Return the mesh that has the mpu's expert group and its sequence group, if there are any."""
    experts = getattr(mpu, "get_expert_model_parallel_group", lambda: None)()
    mesh = None if experts is None else _mesh_around(EXPERT, experts, group)
    if sequence is None:
        return mesh
    sliced = _mesh_around(SEQUENCE, sequence, group)
    return _with_sequence_groups(mesh or sliced, sliced)


def _mesh_around(name: str, part: dist.ProcessGroup, group: dist.ProcessGroup | None) -> Mesh:
    """Return a mesh of `group` in which `part` lies along the dimension `name`.

    A rank knows only its own part, and takes the others to be spaced alike, as Megatron's are.
    Start-up then compares the meshes that the ranks have found.
    """
    everyone, own = (dist.get_process_group_ranks(g or dist.group.WORLD) for g in (group, part))
    places = tuple(everyone.index(rank) for rank in own if rank in everyone)
    count, stride = len(everyone), places[1] - places[0] if len(places) > 1 else 1
    if stride > 0 and count % (len(own) * stride) == 0:
        sizes = count // (len(own) * stride), len(own), stride
        mesh = Mesh(tuple(range(count)), (SHARD, name, SHARD), sizes)
        if places in mesh.groups(name):
            return mesh
    raise ValueError(
        f"The mpu's {name} group, {own}, must be evenly spaced within its data-parallel group, "
        f'{everyone}. For other groups, pass a DeviceMesh with a dimension named "{name}".'
    )
