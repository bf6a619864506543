"""Where the ranks of a sequence group meet for an attention layer.

Under an engine they meet in its schedule: see Note [Model collectives]. All ranks must make those
entries alike, so an engine makes them at start-up, for each layer that it finds, and a spare set
for the layers that the script adds later. A model under no engine, such as a reference model, gets
`TorchMeeting`s, which only need the script's process group.
"""

import weakref
import zlib
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor, nn

from zeroimpl.device.choice import device_for_this_rank
from zeroimpl.distributed.collectives import Transfer
from zeroimpl.parallel.sequence.exchange import Gathering, Meeting, meeting
from zeroimpl.parallel.sequence.heads import SplitAttention
from zeroimpl.sharding.runtime import Runtime
from zeroimpl.torch_private import uncompiled

_WIDEST = 8
"""Every roll call sends this many integers, so that two different ones still match in size."""


class Layer:
    """The collectives of one attention layer. All ranks make it."""

    def __init__(self, make_meeting: Callable[[str, int], Meeting], path: str) -> None:
        self.split = SplitAttention(make_meeting, path)
        self._gathering = make_meeting(f"gathering the positions of the tokens for {path}", 2)
        self.group, self.outputs = self._gathering.group, Gathering(make_meeting, path)

    @uncompiled
    def lengths(self, length: int, facts: int = 0) -> list[int]:
        """Return each rank's `length`. Raise unless all have the same `facts`."""
        answers = self._gathering.enter(torch.tensor([length, facts], device="cpu"))
        lengths, all_facts = answers.T.tolist()
        if len(set(all_facts)) > 1:
            raise RuntimeError(
                f"The ranks that are {self._gathering.name} differ in their batch size, or in "
                "whether they have an attention_mask and position_ids. Give the ranks of a "
                "sequence group slices of one batch, as UlyssesSPDataLoaderAdapter does."
            )
        return lengths

    @uncompiled
    def gather(
        self, length: int, tensors: Sequence[Tensor | None]
    ) -> tuple[list[int], list[Tensor | None]]:
        """Return each rank's length, and tensors of integers joined along their last dimension."""
        shapes = [(-1,) if tensor is None else tensor.shape[:-1] for tensor in tensors]
        lengths = self.lengths(length, hash(tuple(shapes)))
        columns = [t.flatten(0, -2).T.long() for t in tensors if t is not None]
        if not columns:
            return lengths, list(tensors)
        name, size = self._gathering.name, len(lengths)
        with self.group.unbroken(name):
            rows = torch.cat(columns, 1)
            whole = rows.new_empty(sum(lengths), rows.shape[1])
            outgoing = rows.repeat(size, 1).contiguous()
            self.group.all_to_all(name, whole, outgoing, lengths, [length] * size).wait()
        parts = iter(whole.T.contiguous().split([column.shape[1] for column in columns]))
        return lengths, [
            None if t is None else next(parts).view(*t.shape[:-1], -1).to(t.dtype) for t in tensors
        ]


class EngineLayers:
    """The `Layer`s of one engine, which `layer_of` finds until `remove`."""

    def __init__(
        self, runtime: Runtime, ranks: list[int], modules: Iterable[tuple[str, nn.Module]]
    ) -> None:
        make, self.passes, self.ranks = partial(meeting, runtime), runtime.passes, ranks
        self.known = {module: Layer(make, path or "the model") for path, module in modules}
        self.spare = Layer(make, "an attention layer that is newer than the engine")
        _engines[id(self)] = self

    def remove(self) -> None:
        _engines.pop(id(self), None)


_engines: weakref.WeakValueDictionary[int, EngineLayers] = weakref.WeakValueDictionary()


@uncompiled
def layer_of(module: nn.Module, group: dist.ProcessGroup | None) -> Layer:
    """Return the collectives that a module is to use now. All ranks of the group find the same."""
    engines = list(_engines.values())[::-1]
    for engine in engines:
        if module in engine.known:
            return engine.known[module]
    group = group or dist.group.WORLD
    assert group is not None
    for engine in engines:
        if engine.passes.kind is not None and engine.ranks == dist.get_process_group_ranks(group):
            return engine.spare
    return Layer(partial(TorchMeeting, TorchGroup(group)), type(module).__name__)


class TorchGroup:
    """A process group of torch's, with the methods of a `ModelGroup`."""

    def __init__(self, group: dist.ProcessGroup) -> None:
        self._group, self.rank, self.size = group, group.rank(), group.size()

    @property
    def device(self) -> torch.device:
        """Where a tensor must lie for the group's back end."""
        takes_host = dist.Backend.GLOO in dist.get_backend(self._group)
        return torch.device("cpu") if takes_host else device_for_this_rank().where

    def unbroken(self, name: str) -> AbstractContextManager[None]:
        return nullcontext()

    def all_to_all(
        self,
        name: str,
        incoming: Tensor,
        outgoing: Tensor,
        rows_in: Sequence[int],
        rows_out: Sequence[int],
    ) -> Transfer:
        dist.all_to_all_single(incoming, outgoing, list(rows_in), list(rows_out), self._group)
        return Transfer()

    def roll_call(self, outgoing: Tensor) -> Tensor:
        """Send row r of a small table to rank r, and return the rows that the ranks have sent."""
        outgoing = outgoing.to(self.device)
        incoming = torch.empty_like(outgoing)
        dist.all_to_all_single(incoming, outgoing, group=self._group)
        return incoming.cpu()


class TorchMeeting:
    """A `Meeting` outside any schedule. A peer that never comes ends it at torch's timeout."""

    def __init__(self, group: TorchGroup, name: str, width: int) -> None:
        self.group, self.name, self._width = group, name, width

    @uncompiled
    def enter(self, message: Tensor | None = None, call: int = 0) -> Tensor:
        table = torch.zeros(self.group.size, _WIDEST, dtype=torch.int64, device="cpu")
        table[:, -1] = zlib.crc32(self.name.encode())
        if message is not None:
            table[:, : self._width] = message
        answers = self.group.roll_call(table)
        if len(set(answers[:, -1].tolist())) > 1:
            raise RuntimeError(
                f"This rank is {self.name}, but another rank of its sequence group is at another "
                "point of a forward or a backward. Run the model alike on all of them."
            )
        return answers[:, : self._width]
