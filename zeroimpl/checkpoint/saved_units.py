"""The units of the engine that saved a checkpoint at stage 0, inferred from its manifest.

The manifest lists no units. But the ranks split the writing of each unit evenly, so the places at
which its parameters are cut give it away:

    parameters   a a a a a a b b | c c c d      a unit is neighbours in the model's order,
    written by   0 0 0 0 1 1 1 1 | 0 0 1 1      or the small leftovers from between them
"""

from collections.abc import Callable, Collection, Iterator, Sequence

from zeroimpl.checkpoint.contents import Checkpoint, Entry
from zeroimpl.sharding.layout import Layout

_MOST_TRIES = 20_000
_MOST_ANSWERS = 100
"""The search ends at either. A single rank cuts nothing, so it leaves all divisions possible."""

Names = tuple[str, ...]


def possible_units(
    checkpoint: Checkpoint, trained: Collection[str], layout_of: Callable[[Sequence[int]], Layout]
) -> Iterator[list[Names]]:
    """Yield the divisions of the `trained` parameters that would have been cut as these are."""
    entries, ranks = checkpoint.entries, checkpoint.world_size or 1
    written = {name: _writers(e) for name, e in entries.items() if name in trained and e.numel}

    def fits(names: Names) -> bool:
        layout = layout_of([entries[name].numel for name in names])
        for name, start, numel in zip(names, layout.offsets, layout.numels, strict=True):
            for rank, count in written[name]:
                end = min(layout.numel * (rank + 1) // ranks, start + numel)
                if start < layout.numel * rank // ranks or end - start != count:
                    return False
                start, numel = end, numel - count
        return True

    def may_follow(names: Names, name: str) -> bool:
        return not names or written[names[-1]][-1][0] <= written[name][0][0]

    # Depth first: the units so far, the leftovers so far, and the parameters still to place.
    stack: list[tuple[list[Names], Names, Names]] = [([], (), tuple(written))]
    answers = 0
    for _ in range(_MOST_TRIES):
        if not stack or answers == _MOST_ANSWERS:
            return
        units, leftovers, rest = stack.pop()
        if not rest:
            if not leftovers or fits(leftovers):
                answers += 1
                yield [*units, leftovers] if leftovers else units
            continue
        if may_follow(leftovers, rest[0]):
            stack.append((units, (*leftovers, rest[0]), rest[1:]))
        for count, name in enumerate(rest):
            if not may_follow(rest[:count], name):
                break
            if fits(unit := rest[: count + 1]):
                stack.append(([*units, unit], leftovers, rest[count + 1 :]))


def _writers(entry: Entry) -> list[tuple[int, int]]:
    """Return the ranks that wrote a parameter, in order, each with its number of elements."""
    size, writers = entry.values.dtype.itemsize, []
    for run in entry.values.runs:
        rank = run.file.removesuffix(".safetensors").rpartition("rank")[2]
        writers.append((int(rank), run.nbytes // size))
    return writers
