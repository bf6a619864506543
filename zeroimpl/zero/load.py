"""`load_safetensors`: fill a model's shards straight from a checkpoint."""

import os
import weakref
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

from zeroimpl.config import Config, ConfigSource, load_config
from zeroimpl.device.device import Device
from zeroimpl.engine.startup import connect
from zeroimpl.runtime.agreement import Facts, agree
from zeroimpl.runtime.passes import Passes
from zeroimpl.runtime.runtime import runtime_of
from zeroimpl.sharding.home import Home, home_of
from zeroimpl.sharding.unit import Unit
from zeroimpl.zero.depot import Depot, can_shard, depot_config, describe, leave_meta
from zeroimpl.zero.matching import Match, Rename, match
from zeroimpl.zero.safetensors_files import Stored, find_tensors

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

    def check() -> tuple[tuple[Match, Config], Facts]:
        given = load_config(config)
        settings = depot_config(given.zero_optimization.offload_param, given.aio)
        found = match(model, find_tensors(path), strict, rename)
        _drop_weak_references(model)
        facts = {name: _check(name, t, stored) for t, (name, stored) in found.sources.items()}
        facts["the store"] = given.zero_optimization.offload_param.device
        return (found, settings), facts

    found, settings = agree(passes, _PURPOSE, check)
    with torch.no_grad():
        _fill(model, found, Depot(passes, device, settings))
    return Skipped(found.missing, found.unexpected)


def _ranks(model: nn.Module, group: dist.ProcessGroup | None) -> tuple[Device, Passes]:
    runtimes = [runtime_of(home) for param in model.parameters() if (home := home_of(param))]
    if not runtimes:
        return connect(None, group)[:2]
    sets = {tuple(runtime.passes.link.global_ranks) for runtime in runtimes}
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
    state = "sharded" if home_of(tensor) else "not sharded"
    return f"{describe(tensor)}, {state}, stored as {stored.dtype}"


def _fill(model: nn.Module, found: Match, depot: Depot) -> None:
    homes: dict[Home, Stored] = {}
    unsharded: dict[Tensor, Stored] = {}
    for tensor, (name, stored) in found.sources.items():
        if isinstance(tensor, nn.Parameter) and can_shard(tensor):
            homes[home_of(tensor) or Home(depot.admit(name, tensor, tensor), 0)] = stored
        else:
            unsharded[tensor] = stored

    runtimes = dict.fromkeys(map(runtime_of, homes))
    held = {runtime: runtime.coordinator.release_all() for runtime in runtimes}
    changed: dict[Unit, list[int]] = {}
    for unit, position in homes:
        changed.setdefault(unit, []).append(position)
    for unit in changed:
        unit.wait()
        unit.absorb_edits()

    def read() -> tuple[None, Facts]:
        for home, stored in homes.items():
            _read_piece(home, stored)
            depot.tidy()
        for runtime in runtimes:
            runtime.resources.stores.settle()
        _read_unsharded(model, unsharded, depot.resources.device)
        return None, {}

    agree(depot.passes, _PURPOSE, read)  # a disk may fail on one rank alone
    for unit, positions in changed.items():
        unit.publish(positions, wait=True)
    for runtime, units in held.items():
        runtime.coordinator.refresh(units)


def _read_piece(home: Home, stored: Stored) -> None:
    unit, index = home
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
