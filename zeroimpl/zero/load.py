"""`load_safetensors`: fill a model's shards straight from a checkpoint."""

import os
import weakref
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

from zeroimpl.checkpoint.safetensors.reading import Stored, find_tensors
from zeroimpl.config import Config, ConfigSource, load_config
from zeroimpl.device.device import Device
from zeroimpl.engine.startup import connect
from zeroimpl.schedule.agreement import Facts, agree
from zeroimpl.schedule.passes import PassManager
from zeroimpl.sharding.parameters.info import ParamInfo, param_info
from zeroimpl.sharding.unit import Unit
from zeroimpl.zero.init_runtime import InitRuntime, can_shard, depot_config, describe, leave_meta
from zeroimpl.zero.matching import KeyMatch, Rename, match

_PURPOSE = "load_safetensors"


class Skipped(NamedTuple):
    """What `strict=False` let pass."""

    missing_keys: list[str]
    unexpected_keys: list[str]


def load_safetensors(
    model: nn.Module,
    path: str | os.PathLike[str],
    *,
    strict: bool = True,
    rename: Rename | None = None,
    process_group: dist.ProcessGroup | None = None,
    config: ConfigSource = None,
) -> Skipped:
    """Load a checkpoint so that each rank reads and holds only its shard. Call it on every rank.

    Parameters may be on the meta device, whole or sharded. They end sharded, in their own dtypes.
    If the checkpoint does not fit, every rank raises and the model is unchanged.

    Args:
        path: a .safetensors file, the JSON index of several, or a directory with either.
        strict: if false, skip keys that the model lacks, and keep tensors that the checkpoint
            lacks, provided that they have values.
        rename: gives the model's name for each key of the checkpoint, or None to skip the key.
        process_group: the ranks to shard over. None is those that share the model, or all.
        config: the engine's config. Parameters that are not sharded yet go to the store that its
            `offload_param` names.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"The model must be an nn.Module, not a {type(model).__name__}.")
    device, passes = _ranks(model, process_group)

    def check() -> tuple[tuple[KeyMatch, Config], Facts]:
        given = load_config(config)
        settings = depot_config(given.zero_optimization.offload_param, given.aio)
        found = match(model, find_tensors(path), strict, rename)
        _drop_weak_references(model)
        facts = {name: _check(name, t, stored) for t, (name, stored) in found.sources.items()}
        facts["the store"] = given.zero_optimization.offload_param.device
        return (found, settings), facts

    found, settings = agree(passes, _PURPOSE, check)
    with torch.no_grad():
        _fill(model, found, InitRuntime(passes, device, settings))
    return Skipped(found.missing, found.unexpected)


def _ranks(model: nn.Module, group: dist.ProcessGroup | None) -> tuple[Device, PassManager]:
    runtimes = [info.unit.owner for param in model.parameters() if (info := param_info(param))]
    if not runtimes:
        return connect(None, group)[:2]
    sets = {tuple(runtime.passes.control.global_ranks) for runtime in runtimes}
    if group is not None:
        sets.add(tuple(dist.get_process_group_ranks(group)))
    if len(sets) > 1:
        raise ValueError(
            f"The model and process_group span several sets of ranks: {sorted(sets)}. Leave "
            "process_group out, and load each separately sharded part by itself."
        )
    return runtimes[0].resources.device, runtimes[0].passes


def _drop_weak_references(model: nn.Module) -> None:
    """Torch's RNNs refer weakly to the weights they last saw, which pins those to `meta`."""
    for module in model.modules():
        if isinstance(module, nn.RNNBase):
            on_meta = [(n, p) for n, p in module.named_parameters(recurse=False) if p.is_meta]
            for name, param in on_meta:
                setattr(module, name, nn.Parameter(torch.empty_like(param)))
            module.to(non_blocking=False)  # moves nothing, but looks at the weights again
            for name, param in on_meta:
                setattr(module, name, param)


def _check(name: str, tensor: Tensor, stored: Stored) -> str:
    """Return what must be the same on all ranks."""
    if isinstance(tensor, nn.Parameter):
        if tensor.numel() and not can_shard(tensor):
            raise TypeError(f"{name} cannot be sharded. Make it an ordinary dense nn.Parameter.")
        if tensor.is_meta and weakref.getweakrefs(tensor):
            raise ValueError(
                f"{name} cannot leave the meta device while there is a weak reference to it. "
                "Load before compiling or wrapping the model."
            )
    state = "sharded" if param_info(tensor) else "not sharded"
    return f"{describe(tensor)}, {state}, stored as {stored.dtype}"


def _fill(model: nn.Module, found: KeyMatch, depot: InitRuntime) -> None:
    infos: dict[ParamInfo, Stored] = {}
    unsharded: dict[Tensor, Stored] = {}
    for tensor, (name, stored) in found.sources.items():
        if isinstance(tensor, nn.Parameter) and can_shard(tensor):
            infos[param_info(tensor) or ParamInfo(depot.admit(name, tensor, tensor), 0)] = stored
        else:
            unsharded[tensor] = stored

    runtimes = dict.fromkeys(info.unit.owner for info in infos)
    held = {runtime: runtime.gatherer.release_all() for runtime in runtimes}
    changed: dict[Unit, list[int]] = {}
    for unit, position in infos:
        changed.setdefault(unit, []).append(position)
    for unit in changed:
        unit.wait()
        unit.sync_master()

    def read() -> tuple[None, Facts]:
        for info, stored in infos.items():
            _read_piece(info, stored)
            depot.tidy()
        for runtime in runtimes:
            runtime.resources.stores.settle()
        _read_unsharded(model, unsharded, depot.resources.device)
        return None, {}

    agree(depot.passes, _PURPOSE, read)  # a disk may fail on one rank alone
    for unit, positions in changed.items():
        unit.finish_update(positions, wait=True)
    for runtime, units in held.items():
        runtime.gatherer.refresh(units)


def _read_piece(info: ParamInfo, stored: Stored) -> None:
    unit, index = info
    piece = unit.pieces[index]
    if torch.empty_strided(stored.shape, unit.strides[index], device="meta").is_contiguous():
        mine = stored.read_run(piece.in_parameter)
    else:  # in another memory format, the piece is scattered over the stored tensor
        mine = unit.flatten(index, stored.read())[piece.in_parameter]
    unit.write_piece(index, mine)


def _read_unsharded(model: nn.Module, sources: dict[Tensor, Stored], device: Device) -> None:
    """Fill buffers, and parameters without elements."""
    successors: dict[Tensor, Tensor] = {}
    for tensor, stored in sources.items():
        value = stored.read().to(device.where if tensor.is_meta else tensor.device, tensor.dtype)
        if not tensor.is_meta:
            tensor.data = value
        elif isinstance(tensor, nn.Parameter):
            leave_meta(tensor, value)
        else:
            successors[tensor] = value
    for module in model.modules():
        for name, buffer in list(module.named_buffers(recurse=False, remove_duplicate=False)):
            if buffer in successors:
                setattr(module, name, successors[buffer])
