"""Recording three of many like blocks, and copying the second one's part of the tape.

run       0  1  .  .  .  5       a skipped block hands on the output of block 1
tape      0  1  1' 1' 1' 5
"""

from collections.abc import Iterator
from copy import copy
from itertools import groupby
from typing import Any, NamedTuple

from torch import nn

from zeroimpl.sharding.plan import join_path
from zeroimpl.tools.estimate.op_trace import Act, OpEvent, Tape


class RepeatedBlocks(NamedTuple):
    """The paths of neighbours in a `ModuleList` that have the same class and parameters."""

    first: str
    sample: str
    skipped: list[str]
    last: str


def find_runs(model: nn.Module) -> list[RepeatedBlocks]:
    """A module that shares a parameter with another is in no run."""
    own = {name for name, _ in model.named_parameters()}
    shared = {p for name, p in model.named_parameters(remove_duplicate=False) if name not in own}

    def likeness(block: nn.Module) -> object:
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
        for _, alike in groupby(children, lambda item: likeness(item[1])):
            if len(paths := [inner for inner, _ in alike]) > 3:
                yield RepeatedBlocks(paths[0], paths[1], paths[2:-1], paths[-1])

    return list(runs(model, ""))


def husk(block: nn.Module) -> nn.Module:
    """Return a copy of a block with its attributes, but with no parts and no hooks."""
    nn.Module.__init__(empty := copy(block))
    return empty


def skip(model: nn.Module, run: RepeatedBlocks) -> None:
    outputs: list[Any] = []
    sample, last = map(model.get_submodule, (run.sample, run.last))

    def let_go(*_: Any) -> None:
        keeping.remove()  # or a recompute's output would be kept
        outputs.clear()

    keeping = sample.register_forward_hook(lambda _, args, output: outputs.append(output))
    last.register_forward_pre_hook(let_go)
    for path in run.skipped:
        vars(model.get_submodule(path)).update(forward=lambda *args, **kwargs: outputs[0])


def fill_in(tape: Tape, run: RepeatedBlocks) -> Tape:
    """Raises a ValueError unless each of the blocks ran once, and in order."""
    turn = _index(tape, Act.TURN, "")
    forward, backward = tape[:turn], tape[turn:]
    start, stop = (_index(forward, Act.LEAVE, path) + 1 for path in (run.first, run.sample))
    forward[stop:stop] = _copies(forward[start:stop], run.sample, run.skipped)
    start, stop = (_index(backward, Act.RETURN, path) + 1 for path in (run.sample, run.first))
    backward[start:start] = _copies(backward[start:stop], run.sample, run.skipped[::-1])
    return forward + backward


def _index(tape: Tape, act: Act, name: str) -> int:
    (index,) = (i for i, event in enumerate(tape) if event.act is act and event.name == name)
    return index


def _copies(part: Tape, sample: str, paths: list[str]) -> Iterator[OpEvent]:
    for path in paths:
        for event in part:
            inside = f"{event.name}.".startswith(f"{sample}.")
            yield event._replace(name=path + event.name[len(sample) :]) if inside else event
