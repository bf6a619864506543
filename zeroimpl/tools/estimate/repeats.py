"""Saves time on deep models: of many identical blocks, only the first two and the last are run.

The events of the second block are then copied for each one that was skipped:

    blocks that run   0  1  .  .  .  5       a skipped block returns the output of block 1
    events            0  1  1' 1' 1' 5
"""

from collections.abc import Iterator
from copy import copy
from itertools import groupby
from typing import Any, NamedTuple

from torch import nn

from zeroimpl.engine.simulation.events import EventKind, OpEvent
from zeroimpl.sharding.plan import join_path


class RepeatedBlocks(NamedTuple):
    """The paths of neighbours in a `ModuleList` that have the same class and parameters."""

    first: str
    sample: str
    skipped: list[str]
    last: str


def find_repeats(model: nn.Module) -> list[RepeatedBlocks]:
    """Find the runs of over three identical blocks. A block with a tied parameter is in none."""
    own = {name for name, _ in model.named_parameters()}
    shared = {p for name, p in model.named_parameters(remove_duplicate=False) if name not in own}

    def signature(block: nn.Module) -> object:
        params = dict(block.named_parameters())
        if not params or not shared.isdisjoint(params.values()):
            return id(block)
        return type(block), [
            (name, p.shape, p.dtype, p.requires_grad) for name, p in params.items()
        ]

    def runs(module: nn.Module, path: str) -> Iterator[RepeatedBlocks]:
        children = [(join_path(path, name), child) for name, child in module.named_children()]
        if not isinstance(module, nn.ModuleList):  # a list inside a block may hold experts
            for inner, child in children:
                yield from runs(child, inner)
            return
        for _, alike in groupby(children, lambda item: signature(item[1])):
            if len(paths := [inner for inner, _ in alike]) > 3:
                yield RepeatedBlocks(paths[0], paths[1], paths[2:-1], paths[-1])

    return list(runs(model, ""))


def empty_copy(block: nn.Module) -> nn.Module:
    """Return a copy of a block with its attributes, but with no parameters, children or hooks."""
    nn.Module.__init__(empty := copy(block))
    return empty


def skip(model: nn.Module, run: RepeatedBlocks) -> None:
    """Make the skipped blocks return the output of the sample block."""
    outputs: list[Any] = []
    sample, last = map(model.get_submodule, (run.sample, run.last))

    def drop_output(*_: Any) -> None:
        hook.remove()  # or a recompute's output would be kept
        outputs.clear()

    hook = sample.register_forward_hook(lambda _, args, output: outputs.append(output))
    last.register_forward_pre_hook(drop_output)
    for path in run.skipped:
        vars(model.get_submodule(path)).update(forward=lambda *args, **kwargs: outputs[0])


def fill_in(events: list[OpEvent], run: RepeatedBlocks) -> list[OpEvent]:
    """Insert the skipped blocks' events. Raise a ValueError unless the others each ran once."""
    turn = _index(events, EventKind.END_OF_FORWARD, "")
    forward, backward = events[:turn], events[turn:]
    paths = run.first, run.sample
    start, stop = (_index(forward, EventKind.POST_FORWARD, path) + 1 for path in paths)
    forward[stop:stop] = _copies(forward[start:stop], run.sample, run.skipped)
    stop, start = (_index(backward, EventKind.PRE_BACKWARD, path) + 1 for path in paths)
    backward[start:start] = _copies(backward[start:stop], run.sample, run.skipped[::-1])
    return forward + backward


def _index(events: list[OpEvent], kind: EventKind, name: str) -> int:
    (index,) = (i for i, event in enumerate(events) if event.kind is kind and event.name == name)
    return index


def _copies(part: list[OpEvent], sample: str, paths: list[str]) -> Iterator[OpEvent]:
    for path in paths:
        for event in part:
            inside = f"{event.name}.".startswith(f"{sample}.")
            yield event._replace(name=path + event.name[len(sample) :]) if inside else event
