"""Saving and loading the errors that a rank carries from one step to the next.

The 1-bit optimizers and quantized gradients use error feedback: a rank keeps what compression has
rounded away, and adds it in the next step. These errors differ between ranks, so they cannot be
saved by tensor. Each rank saves all of its buffers as one record, with a checksum of their layout.
A load finds them in one of three ways:

    the same checksum   the engine has the same units, and reads the record back as it is
    an index            rank 0 has saved the offset of each owner's errors, so units may differ
    neither             the saved units are inferred from the manifest: `_possible_units`

The owner of a 1-bit optimizer's errors is a single parameter. That of a quantized gradient's is a
whole unit, since the unit decides which rank rounds which element. Errors that cannot be placed
start from zero.
"""

from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, NamedTuple

import torch
import xxhash
from torch import Tensor

from zeroimpl.checkpoint.contents import ByteRange, Checkpoint, CheckpointError, Series, chunks
from zeroimpl.checkpoint.engine_state import EngineState, plain_name
from zeroimpl.checkpoint.format.rank_file import Record
from zeroimpl.optim.onebit.exchange import SERVER_ERROR, WORKER_ERROR, error_spans
from zeroimpl.sharding.layout import Layout
from zeroimpl.sharding.unit import Unit
from zeroimpl.storage.shard import Shard

_MAX_TRIES = 20_000
_MAX_ANSWERS = 100
"""Limits of `_possible_units`. After a save on one rank, every division into units is possible."""

Names = tuple[str, ...]


Member = tuple[str, tuple[int, ...], tuple[int, ...]]
"""A parameter's name, shape and strides."""
Offsets = dict[tuple[str, str, int, str], int]
"""Where errors start in the record, by their owner's description, key, length and dtype."""


class _ErrorBuffer(NamedTuple):
    """One buffer of errors of one unit. The record has the buffers sorted by `described()`."""

    unit: str
    key: str
    numel: int
    dtype: torch.dtype
    spans: dict[str, slice]
    """Where each owner's errors are in the buffer, by the owner's description."""

    def described(self) -> tuple[str, str, int, str]:
        return self.unit, self.key, self.numel, str(self.dtype)


class CarriedCopy(NamedTuple):
    """Saved errors, and the place in a shard to which a load copies them."""

    saved: Series
    shard: Shard
    start: int


class Carried:
    """This rank's buffers of errors. Saves use `record` and `index`; loads, `find` and `fill`."""

    def __init__(self, engine: EngineState) -> None:
        self._topology = topology = engine.runtime.resources.comm.topology
        optimizer = engine.stepper and engine.stepper.updater.optimizer
        groups = topology.everyone, topology.shard, topology.within
        self._setting = *(group.size for group in groups), type(optimizer).__name__
        """What must be unchanged for saved errors to be of use, whatever the units are."""
        self._members: dict[str, tuple[Member, torch.dtype]] = {}
        found = []
        for unit, gradient in engine.runtime.reducer.gradients.items():
            if not gradient.carried:
                continue
            members = _members(unit)
            self._members.update({one[0]: (one, unit.master.dtype) for one in members})
            own = {b.key: b for b in self._of_optimizer(members, unit.master.dtype)}
            for key, shard in gradient.carried.items():
                whole = {repr(members): slice(0, shard.numel)}
                buffer = own.get(
                    key, _ErrorBuffer(repr(members), key, shard.numel, shard.dtype, whole)
                )
                found.append((buffer, shard))
        found.sort(key=lambda pair: pair[0].described())
        self._buffers, self._shards = [b for b, _ in found], [shard for _, shard in found]
        self.nbytes = sum(shard.numel * shard.dtype.itemsize for shard in self._shards)
        self.layout = self._checksum(self._buffers)

    # Saving

    def record(self) -> Record:
        in_memory = all(shard.store.in_memory for shard in self._shards)
        return Record(self.nbytes, torch.uint8, self._chunks, in_memory)

    def index(self) -> dict[str, Any]:
        """Return each owner's offset in the record, which is the same on all ranks."""
        rows = [(*owner, offset) for owner, offset in _offsets(self._buffers).items()]
        return {"setting": self._setting, "offsets": rows}

    def _chunks(self) -> Iterator[Tensor]:
        for shard in self._shards:
            for span in chunks(slice(0, shard.numel)):
                with shard.viewing(span) as tensor:
                    yield tensor

    # Loading

    def find(self, checkpoint: Checkpoint, rank: int) -> tuple[list[CarriedCopy], bool]:
        """Return what to copy, and whether the rank saved errors that must be left out."""
        if not self._shards or (saved := checkpoint.carried(rank)) is None:
            return [], False
        (layout, run), copies = saved, []
        offsets = self._saved_offsets(checkpoint, layout)
        for buffer, shard in zip(self._buffers, self._shards, strict=True):
            for owner, span in buffer.spans.items():
                numel = span.stop - span.start
                offset = offsets.pop((owner, buffer.key, numel, str(shard.dtype)), None)
                if offset is None:
                    continue
                if not 0 <= offset <= run.nbytes - (nbytes := numel * shard.dtype.itemsize):
                    raise CheckpointError("Its carried_index points outside the errors.")
                series = Series(shard.dtype, (ByteRange(run.file, run.offset + offset, nbytes),))
                copies.append(CarriedCopy(series, shard, span.start))
        return copies, bool(offsets) or not copies

    def fill(self, checkpoint: Checkpoint, copies: Sequence[CarriedCopy]) -> None:
        """Zero all errors, and then copy those that `find` has found."""
        for shard in self._shards:
            for span in chunks(slice(0, shard.numel)):
                shard.write(0, span)
        for saved, shard, start in copies:
            for span in chunks(slice(0, saved.numel)):
                place = slice(start + span.start, start + span.stop)
                shard.write(checkpoint.read(saved.cut(span)), place)

    def _saved_offsets(self, checkpoint: Checkpoint, layout: str) -> Offsets:
        if layout == self.layout:
            return _offsets(self._buffers)
        if (index := checkpoint.carried_index()) is not None:
            try:
                offsets = {tuple(owner): int(offset) for *owner, offset in index["offsets"]}
                return offsets if tuple(index["setting"]) == self._setting else {}
            except (KeyError, TypeError, ValueError) as error:
                raise CheckpointError(f"Its carried_index is wrong ({error}).") from error
        if checkpoint.world_size != self._topology.everyone.size or not any(
            buffer.key == WORKER_ERROR for buffer in self._buffers
        ):
            return {}
        # There is no index. Try the units that could have been saved, until the checksum fits.
        for units in _possible_units(checkpoint, self._members.keys(), self._layout_of):
            buffers: list[_ErrorBuffer] = []
            for names in units:
                members, dtypes = zip(*(self._members[name] for name in names), strict=True)
                buffers += self._of_optimizer(list(members), dtypes[0])
            buffers.sort(key=_ErrorBuffer.described)
            if self._checksum(buffers) == layout:
                return _offsets(buffers)
        return {}

    # For both saving and loading

    def _layout_of(self, numels: Sequence[int]) -> Layout:
        topology = self._topology
        return Layout(numels, topology.shard.size, topology.block, topology.parts)

    def _of_optimizer(self, members: list[Member], dtype: torch.dtype) -> Iterator[_ErrorBuffer]:
        """Yield the buffers that a 1-bit optimizer keeps for a unit with these members."""
        layout = self._layout_of([torch.Size(shape).numel() for _, shape, _ in members])
        spans = error_spans(layout, self._topology.replicate.size)
        numels = {WORKER_ERROR: layout.shard_numel, SERVER_ERROR: spans[SERVER_ERROR][-1].stop}
        for key, numel in numels.items():
            by_owner = dict(zip(map(repr, members), spans[key], strict=True))
            yield _ErrorBuffer(repr(members), key, numel, dtype, by_owner)

    def _checksum(self, buffers: Sequence[_ErrorBuffer]) -> str:
        described = [buffer.described() for buffer in buffers]
        return xxhash.xxh3_64_hexdigest(repr((self._setting, described)).encode())


def _offsets(buffers: Sequence[_ErrorBuffer]) -> Offsets:
    offsets, start = {}, 0
    for _, key, numel, dtype, spans in buffers:
        for owner, span in spans.items():
            first = start + span.start * dtype.itemsize
            offsets[owner, key, span.stop - span.start, str(dtype)] = first
        start += numel * dtype.itemsize
    return offsets


def _members(unit: Unit) -> list[Member]:
    members = zip(unit.plan.parameters, unit.strides, strict=True)
    return [(plain_name(p.name), tuple(p.shape), tuple(strides)) for p, strides in members]


def _possible_units(
    checkpoint: Checkpoint, trained: Collection[str], layout_of: Callable[[Sequence[int]], Layout]
) -> Iterator[list[Names]]:
    """Yield the divisions of the `trained` parameters into units that fit a stage 0 checkpoint.

    The manifest lists no units. But at stage 0 the ranks split the writing of each unit evenly, so
    the places where one rank's runs end and the next one's begin reveal them:

        parameters   a a a a a a b b | c c c d
        written by   0 0 0 0 1 1 1 1 | 0 0 1 1

    The search assumes what the default plan mostly makes: units of parameters that are neighbours
    in the model, and one unit of the small leftovers from between them.
    """
    entries, ranks = checkpoint.entries, checkpoint.world_size or 1
    written = {n: _writers(e.values) for n, e in entries.items() if n in trained and e.numel}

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
    for _ in range(_MAX_TRIES):
        if not stack or answers == _MAX_ANSWERS:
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


def _writers(series: Series) -> list[tuple[int, int]]:
    """Return the ranks that wrote a parameter, in order, each with its number of elements."""
    size, writers = series.dtype.itemsize, []
    for run in series.runs:
        rank = run.file.removesuffix(".safetensors").rpartition("rank")[2]
        writers.append((int(rank), run.nbytes // size))
    return writers
