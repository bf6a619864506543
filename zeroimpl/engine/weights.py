"""Reading and blending a whole model's weights, with one unit in memory at a time."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from zeroimpl.runtime.access import assemble, shaped
from zeroimpl.runtime.runtime import Runtime, runtime_of
from zeroimpl.sharding.home import Home, home_of
from zeroimpl.sharding.unit import Unit
from zeroimpl.storage.stores import OffloadError
from zeroimpl.torch_private import without_overrides


def named_full_parameters(model: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """The tensors are copies, so they stay as they are whatever happens to the model."""
    by_unit: dict[Unit | None, list[tuple[str, nn.Parameter]]] = defaultdict(list)
    for name, param in model.named_parameters():
        home = home_of(param)
        by_unit[home.unit if home else None].append((name, param))
    for unit, members in by_unit.items():
        if unit is None:
            yield from ((name, param.detach().clone()) for name, param in members)
            continue
        with unit.keeper.touch([unit]):
            copies = [(name, param.detach().clone()) for name, param in members]
        runtime_of(Home(unit, 0)).coordinator.release_touched()
        yield from copies


def full_state_dict(model: nn.Module, keep: bool, without_frozen: bool = False) -> dict[str, Any]:
    """Tied weights share one tensor. A rank that does not `keep` them only serves the others."""
    named: dict[str, Tensor] = dict(model.named_parameters())
    whole = {named[name]: value.cpu() for name, value in named_full_parameters(model) if keep}
    if not keep:
        return {}
    state = model.state_dict(keep_vars=True)
    for key, value in list(state.items()):
        if not isinstance(value, Tensor):
            continue
        if value not in whole:
            state[key] = value.detach().to("cpu", copy=True)
        elif without_frozen and not value.requires_grad:
            del state[key]
        else:
            state[key] = whole[value]
    return state


def gather_trainable_until_next_pass(runtime: Runtime) -> None:
    """Make the trainable parameters ordinary tensors, which one rank can read without its peers."""
    units = [u for u in runtime.units.values() if any(p.requires_grad for p in u.params)]
    with runtime.touch(units):
        pass
    for unit in units:  # they are still gathered, and the next pass releases them
        unit.expose()


@torch.no_grad()
def lerp(runtime: Runtime, target: nn.Module, source: nn.Module, weight: float) -> None:
    """Blend masters. Parameters that lie alike in both models need no communication."""
    ours, theirs = dict(target.named_parameters()), dict(source.named_parameters())
    for name in {**ours, **theirs}:
        if name not in ours or name not in theirs or ours[name].shape != theirs[name].shape:
            raise ValueError(
                f"The two models differ in {name}; they must have the same parameters."
            )
    homes = {name: (home_of(ours[name]), home_of(theirs[name])) for name in ours}
    runtime.passes.meet("engine.lerp_()")
    owners = {runtime_of(home) for pair in homes.values() for home in pair if home}
    for owner in owners:
        if owner.failure is not None:
            raise OffloadError(owner.failure)
    held = [
        unit for owner in owners for unit in owner.coordinator.release_all() if owner is runtime
    ]
    changed: dict[Unit, None] = {}
    for name, (home, source_home) in homes.items():
        if home is None:
            _blend(ours[name], theirs[name], weight)
            continue
        unit, index = home
        if unit not in changed:
            unit.wait()
            unit.absorb_edits()
            if 0 < weight < 1:
                unit.keep_master()  # small steps would vanish in 16 bits
            changed[unit] = None
        value = _piece_like(home, source_home, theirs[name])
        with unit.master.editing(unit.pieces[index].in_shard) as mine:
            if _intact(owners):
                _blend(mine, value, weight)
    for unit in changed:
        if unit.has_master:
            with unit.master.viewing() as master:
                if _intact(owners):
                    unit.shard.write(master)
        unit.publish(range(len(unit.params)), wait=True)
    if any(owner.resources.stores.disks for owner in owners):
        runtime.resources.stores.settle()
        runtime.passes.exchange(None)  # that every transfer has arrived
    runtime.coordinator.refresh(held)
    buffers = dict(source.named_buffers())
    for name, buffer in target.named_buffers():
        if name in buffers:
            buffer.copy_(buffers[name])


def _intact(owners: Iterable[Runtime]) -> bool:
    """A disk that has failed reads as zeros: see Note [Failures]."""
    return all(owner.resources.stores.failure is None for owner in owners)


def _piece_like(home: Home, source: Home | None, param: nn.Parameter) -> Tensor:
    """Return the part of `param` that this rank would own if it lay where `home` does."""
    unit, index = home
    whole: Tensor = param
    if source is not None:
        other, position = source
        other.absorb_edits(other.pieces[position].in_shard)
        piece = other.master.peek(other.pieces[position].in_shard)
        if _placement(home) == _placement(source):
            return piece
        whole = shaped(source, assemble(runtime_of(source).passes, source, piece))
    with without_overrides():
        return unit.flatten(index, whole)[unit.pieces[index].in_parameter]


def _placement(home: Home) -> tuple[Any, ...]:
    """What decides a parameter's pieces on all ranks."""
    unit, index = home
    layout, grid = unit.layout, unit.resources.mesh.topology.grid
    return grid, layout.shard_numel, layout.offsets[index], unit.strides[index]


def _blend(mine: Tensor, theirs: Tensor, weight: float) -> None:
    if weight == 1 or not (mine.is_floating_point() or mine.is_complex()):
        mine.copy_(theirs)
    else:
        mine.lerp_(theirs.to(mine), weight)
