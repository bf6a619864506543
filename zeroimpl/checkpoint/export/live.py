"""Whole weights out of a running engine, into one file of rank 0's."""

import os
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from zeroimpl.checkpoint.contents import OUTSIDE
from zeroimpl.checkpoint.export.files import Batch, SafetensorsFile, refuse_extras, write_config
from zeroimpl.checkpoint.format import tags
from zeroimpl.checkpoint.job import (
    EngineState,
    Inventory,
    Item,
    model_config,
    refuse_half_an_update,
)
from zeroimpl.checkpoint.safetensors.header import Described
from zeroimpl.checkpoint.together import everywhere
from zeroimpl.sharding.unit import Unit


@torch.no_grad()
def save_weights(
    job: EngineState, directory: str | os.PathLike[str], name: str, without_frozen: bool
) -> None:
    """The other ranks serve rank 0's gathers while they wait for it."""
    passes = job.runtime.passes
    passes.barrier("save_16bit_model")
    everywhere(passes.exchange, "Saving the weights", lambda: refuse_half_an_update(job.stepper))
    job.reconcile()
    inventory = Inventory(job)

    def write() -> None:
        if passes.control.rank == 0:
            path = tags.as_directory(directory) / name
            items = [item for item in inventory.items.values() if _is_kept(item, without_frozen)]
            with Batch() as batch:
                if path.suffix == ".safetensors":
                    _write_safetensors(batch, path, items, inventory, model_config(job.model))
                else:
                    _write_pickle(batch, path, items, inventory)

    everywhere(lambda m: passes.barrier("save_16bit_model", m)[1], "Saving the weights", write)


def _write_safetensors(
    batch: Batch, path: Path, items: list[Item], inventory: Inventory, config: str | None
) -> None:
    described = {
        item.name: Described(tuple(item.tensor.shape), item.tensor.dtype) for item in items
    }
    file = SafetensorsFile(described, {a: item.name for item in items for a in item.names[1:]})
    refuse_extras(inventory.extras, "Use a file name that ends in .bin.")
    with batch.create(path, file.size) as descriptor, ExitStack() as stack:
        file.begin(descriptor)
        for item, values in _gathered(items, stack):
            file.append(item.name, values)
    if config is not None:
        write_config(batch, path.parent / "config.json", config, described)


def _write_pickle(batch: Batch, path: Path, items: list[Item], inventory: Inventory) -> None:
    state: dict[str, Any] = dict(inventory.extras)
    with ExitStack() as stack:
        for item, values in _gathered(items, stack):
            state.update(dict.fromkeys(item.names, values.detach().to("cpu", copy=True)))
    batch.write_pickle(path, {name: state[name] for name in inventory.keys if name in state})


def _gathered(items: list[Item], stack: ExitStack) -> Iterator[tuple[Item, Tensor]]:
    """Gather a unit at a time. Closing the stack releases the last."""
    by_unit: dict[Unit | None, list[Item]] = {}
    for item in items:
        by_unit.setdefault(item.info and item.info.unit, []).append(item)
    for unit, members in by_unit.items():
        if unit is not None:
            runtime = unit.owner
            stack.callback(runtime.gatherer.release_on_demand)
            stack.enter_context(runtime.gather_on_demand([unit]))
        yield from ((item, item.tensor) for item in members)
        stack.close()


def _is_kept(item: Item, without_frozen: bool) -> bool:
    frozen = isinstance(item.tensor, torch.nn.Parameter) and not item.tensor.requires_grad
    return not item.name.startswith(OUTSIDE) and not (without_frozen and frozen)
