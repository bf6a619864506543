"""Saves time on deep models, by recording and simulating only a few of many identical blocks.

The recording runs the first three blocks and the last. The events from the end of the second to the
end of the third are then copied for each one that was skipped:

    blocks that run   0  1  2  .  .  5       a skipped block returns the output of block 2
    events            0  1  2  2' 2' 5

Those events begin with the input of the block before being freed. For block 1 they would not, since
the model keeps its embeddings.

The simulation leaves out the units of the blocks in the middle: see `middle_blocks`.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from copy import copy
from itertools import groupby
from typing import Any, NamedTuple

from torch import nn

from zeroimpl.config.schema import ZeroOptimization
from zeroimpl.engine.simulation.events import EventKind, OpEvent
from zeroimpl.sharding.budget import lineage
from zeroimpl.sharding.plan import Plan, UnitPlan, join_path

_MARGIN_UNITS = 16
"""A pool forgets a buffer, and reaches its steady state, within about this many units."""


class BlocksDiffer(Exception):
    """The blocks of a run did not each run once, so one cannot stand for the others."""


class RepeatedBlocks(NamedTuple):
    """The paths of neighbours in a `ModuleList` that have the same class, parameters and modes."""

    before: str
    sample: str
    skipped: list[str]
    last: str


def find_repeats(model: nn.Module) -> list[RepeatedBlocks]:
    """Find the runs of over four identical blocks. A block with a tied parameter is in none."""
    own = {name for name, _ in model.named_parameters()}
    shared = {p for name, p in model.named_parameters(remove_duplicate=False) if name not in own}

    def signature(block: nn.Module) -> object:
        params = dict(block.named_parameters())
        if not params or not shared.isdisjoint(params.values()):
            return id(block)
        described = [(name, p.shape, p.dtype, p.requires_grad) for name, p in params.items()]
        return type(block), described, list(map(_modes, block.modules()))

    def runs(module: nn.Module, path: str) -> Iterator[RepeatedBlocks]:
        children = [(join_path(path, name), child) for name, child in module.named_children()]
        if not isinstance(module, nn.ModuleList):  # a list inside a block may hold experts
            for inner, child in children:
                yield from runs(child, inner)
            return
        for _, alike in groupby(children, lambda item: signature(item[1])):
            if len(paths := [inner for inner, _ in alike]) > 4:
                yield RepeatedBlocks(paths[1], paths[2], paths[3:-1], paths[-1])

    return list(runs(model, ""))


def _modes(module: nn.Module) -> dict[str, object]:
    """Return what may choose a module's path, such as a sliding window that is set, or is None.

    Of a number only the type counts, since each block has its own index.
    """
    return {k: v if isinstance(v, str | bool) else type(v) for k, v in vars(module).items()}


def middle_blocks(run: RepeatedBlocks, plan: Plan, zero: ZeroOptimization) -> list[list[str]]:
    """Return the names of the units of each block that a simulation may leave out, or nothing.

    Far from both ends of a run, every block causes the same traffic, and the pools no longer grow.
    How far that is depends on how far prefetch and reductions reach.
    """
    weights, optimizer = zero.offload_param, zero.offload_optimizer
    placed_unevenly = optimizer.ratio < 1 or (weights.device == "nvme" and weights.max_in_cpu)
    if placed_unevenly or zero.max_reuse_distance:  # with reuse, the pools depend on the depth
        return []
    blocks: dict[str, list[UnitPlan]] = {path: [] for path in run.skipped}
    for unit in plan.units:
        owners = {next(filter(blocks.__contains__, lineage(p.name)), "") for p in unit.parameters}
        if len(owners) == 1:  # a unit that spans blocks, such as one of all the norms, stays in
            blocks.get(owners.pop(), []).append(unit)
    shapes = {tuple((_local_numel(u), u.persistent) for u in units) for units in blocks.values()}
    if len(shapes) > 1 or not (sizes := [numel for numel, _ in shapes.pop()]):
        return []
    margin = ((zero.prefetch_bucket_size or 0) + (zero.reduce_bucket_size or 0)) // sum(sizes)
    margin += (_MARGIN_UNITS + weights.buffer_count) // len(sizes)
    middle = [[unit.name for unit in units] for units in blocks.values()][margin : -margin - 1]
    return middle if 2 * len(middle) > len(blocks) else []  # two short simulations must be quicker


def _local_numel(unit: UnitPlan) -> int:
    return unit.numel // (unit.placement.ways if unit.placement else 1)


def empty_copy(block: nn.Module) -> nn.Module:
    """Return a copy of a block with its attributes, but with no parameters, children or hooks."""
    nn.Module.__init__(empty := copy(block))
    return empty


@contextmanager
def without_skipped(model: nn.Module, run: RepeatedBlocks) -> Iterator[None]:
    """Hide the skipped blocks from code that searches the model, which would find them empty."""
    blocks = {path: model.get_submodule(path) for path in run.skipped}
    stack = model.get_submodule(run.sample.rpartition(".")[0])
    try:
        for path in blocks:
            setattr(stack, path.rpartition(".")[2], None)
        yield
    finally:
        for path, block in blocks.items():
            setattr(stack, path.rpartition(".")[2], block)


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
    """Insert the skipped blocks' events. Raise `BlocksDiffer` unless the others each ran once."""
    turn = _index(events, EventKind.END_OF_FORWARD, "")
    forward, backward = events[:turn], events[turn:]
    paths = run.before, run.sample
    start, stop = (_index(forward, EventKind.POST_FORWARD, path) + 1 for path in paths)
    forward[stop:stop] = _copies(forward[start:stop], run.sample, run.skipped)
    stop, start = (_index(backward, EventKind.PRE_BACKWARD, path) + 1 for path in paths)
    backward[start:start] = _copies(backward[start:stop], run.sample, run.skipped[::-1])
    return forward + backward


def _index(events: list[OpEvent], kind: EventKind, name: str) -> int:
    found = [i for i, event in enumerate(events) if event.kind is kind and event.name == name]
    if len(found) != 1:
        raise BlocksDiffer(name)
    return found[0]


def _copies(part: list[OpEvent], sample: str, paths: list[str]) -> Iterator[OpEvent]:
    for path in paths:
        for event in part:
            inside = f"{event.name}.".startswith(f"{sample}.")
            yield event._replace(name=path + event.name[len(sample) :]) if inside else event
