"""`UlyssesSPDataLoaderAdapter`: each rank's batches in turn, sliced over its sequence group.

    rank 0 loads A, rank 1 loads B        rank 0 yields   A[:, :3]   B[:, :4]
                                          rank 1 yields   A[:, 3:]   B[:, 4:]

The rank that has loaded a batch slices it, so a rank receives only its own tokens.
"""

import pickle
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from copy import copy
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from zeroimpl.parallel.sequence.exchange import even_spans
from zeroimpl.parallel.ulysses.meetings import TorchGroup

IGNORED_LABEL = -100
_COUNTED = "zeroimpl_counted_positions"
"""While a batch travels, this key says that its `position_ids` are the adapter's."""
_NO_LABELS = (
    "UlyssesSPDataLoaderAdapter needs `labels` or `shift_labels` in each batch. A loss that finds "
    "its targets in `input_ids`, as TRL's DPO and reward trainers do, would take a slice for a "
    "whole sequence. For such a loss, set sequence_parallel_size in a loop of your own, and the "
    "engine slices. For next-token prediction, have the collator add labels."
)

Batch = dict[str, Any]

_adapters: weakref.WeakSet["UlyssesSPDataLoaderAdapter"] = weakref.WeakSet()


class UlyssesSPDataLoaderAdapter:
    """Yields this rank's slice of each batch of each rank of a group. Build it on all of them.

    A batch is a dict with `input_ids` and labels, of any length. Its tensors of shape
    (batch, tokens, ...) are sliced, and the rest stays whole. `labels` become `shift_labels`, which
    are shifted before they are sliced. Missing `position_ids` count from 0. The slices are in host
    memory.

    Args:
        dl: this rank's loader. Those of the group may differ in length, and no batch is left out.
        sp_rank: this rank's number in `sp_group`, which has `sp_world_size` ranks.
        device: unused, since the group's back end decides where the slices travel.
    """

    def __init__(
        self,
        dl: Iterable[Any],
        sp_rank: int,
        sp_group: dist.ProcessGroup,
        sp_world_size: int,
        device: Any = None,
    ) -> None:
        self.dl, self.sp_group, self.device = dl, sp_group, device
        self.sp_rank, self.sp_world_size = sp_rank, sp_world_size
        self._group = group = TorchGroup(sp_group)
        if (sp_rank, sp_world_size) != (group.rank, group.size):
            raise ValueError(
                f"sp_rank and sp_world_size are {sp_rank} and {sp_world_size}, but this is rank "
                f"{group.rank} of {group.size} in sp_group. Take all three from the same group."
            )
        lengths = self._exchange([_length(dl)] * group.size)
        self._length = None if None in lengths else sum(lengths)
        self._skip, self._has_counted = 0, False
        self._yielded: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()
        self._last: Tensor | None = None  # kept alive, since the script may hold only a copy
        self._restart()
        _adapters.add(self)

    def __len__(self) -> int:
        if self._length is None:
            raise TypeError("The loader of some rank in the sequence group has no length.")
        return self._length

    def __getattr__(self, name: str) -> Any:
        """Let a script or `Trainer` tell the loader's sampler which epoch it is."""
        if name in ("set_epoch", "sampler", "batch_sampler"):
            return getattr(self.dl, name)
        raise AttributeError(f"UlyssesSPDataLoaderAdapter has no {name!r}. The loader is its `dl`.")

    def __iter__(self) -> Iterator[Batch]:
        """Go on within an epoch. A loop may have taken the last batch without asking for more."""
        if self._taken == self._length:
            self._restart()
        return self

    def __next__(self) -> Batch:
        while self._taken < 0:
            self._take()
        batch = self._take()
        self._has_counted = batch.pop(_COUNTED, False)
        self._last = tokens = _tokens(batch)
        self._yielded[id(tokens)] = tokens
        return batch

    def _without_first(self, batches: int, skip: Callable[[Any, int], Any]) -> Any:
        """Return the adapter of a resumed epoch. `skip` leaves out a loader's first batches."""
        rest, (rounds, within) = copy(self), divmod(batches, self.sp_world_size)
        rest.dl, rest._skip = skip(self.dl, rounds), within
        rest._length = None if self._length is None else max(self._length - batches, 0)
        rest._restart()
        _adapters.add(rest)
        return rest

    def _restart(self) -> None:
        self._source: Iterator[Any] | None = None
        self._ready: deque[Batch] = deque()
        self._taken = -self._skip

    def _take(self) -> Batch:
        if not self._ready:
            self._refill()
        if not self._ready:
            self._restart()
            raise StopIteration
        self._taken += 1
        return self._ready.popleft()

    def _refill(self) -> None:
        """Trade slices with the group. A rank sends None once it has run out, or its error."""
        size, failure = self.sp_world_size, None
        try:
            self._source = iter(self.dl) if self._source is None else self._source
            batch = next(self._source, None)
            outgoing: list[Any] = [None] * size if batch is None else _slices(batch, size)
        except Exception as error:
            failure, outgoing = error, [f"{type(error).__name__}: {error}"] * size
        incoming = self._exchange(outgoing)
        if failure is not None:
            raise failure
        for rank, message in enumerate(incoming):
            if isinstance(message, str):
                raise RuntimeError(f"The loader of rank {rank} in this sequence group: {message}")
        self._ready.extend(batch for batch in incoming if batch is not None)

    def _exchange(self, outgoing: list[Any]) -> list[Any]:
        """Send object r to rank r, and return the objects that the ranks have sent."""
        group, messages = self._group, [pickle.dumps(each) for each in outgoing]
        sizes_out = [len(message) for message in messages]
        sizes_in = group.roll_call(torch.tensor(sizes_out, device="cpu")).tolist()
        sent = torch.frombuffer(bytearray().join(messages), dtype=torch.uint8).to(group.device)
        received = sent.new_empty(sum(sizes_in))
        group.all_to_all("trading batches", received, sent, sizes_in, sizes_out).wait()
        return [pickle.loads(part.numpy().data) for part in received.cpu().split(sizes_in)]


def is_slice(tokens: Tensor) -> bool | None:
    """Return whether an adapter has yielded these `input_ids`, or None if there is no adapter."""
    if not (adapters := list(_adapters)):
        return None
    known = (each for adapter in adapters for each in list(adapter._yielded.values()))
    return any(e.shape == tokens.shape and torch.equal(e.to(tokens), tokens) for e in known)


def has_counted_positions() -> bool:
    """Return whether an adapter has made the `position_ids` of its latest batch."""
    return any(adapter._has_counted for adapter in _adapters)


def _length(loader: Any) -> int | None:
    try:
        return len(loader) if isinstance(loader, Sized) else None
    except TypeError:  # a `DataLoader` of an `IterableDataset`
        return None


def _tokens(batch: Mapping[str, Any]) -> Tensor:
    tokens = batch.get("input_ids", batch.get("inputs_embeds"))
    if not isinstance(tokens, Tensor) or tokens.dim() < 2:
        raise ValueError(
            "UlyssesSPDataLoaderAdapter needs batches that are dicts, with input_ids of shape "
            "(batch, tokens). Give the loader a collate_fn that makes them."
        )
    return tokens


def _slices(given: Any, ranks: int) -> list[Batch]:
    """Return a batch for each rank. One with fewer tokens than ranks is padded at its end."""
    items = given.items() if isinstance(given, Mapping) else ()
    batch = {key: value.cpu() if isinstance(value, Tensor) else value for key, value in items}
    rows, length = _tokens(batch).shape[:2]
    if batch.get("labels") is None and batch.get("shift_labels") is None:
        raise ValueError(_NO_LABELS)
    if batch.get("position_ids") is None:
        batch["position_ids"] = torch.arange(length, device="cpu").expand(rows, length)
        batch[_COUNTED] = True
    if (labels := batch.pop("labels", None)) is not None and "shift_labels" not in batch:
        if labels.shape != (rows, length):
            raise ValueError(
                f"UlyssesSPDataLoaderAdapter needs a label for each token, {(rows, length)}, but "
                f"the labels have the shape {tuple(labels.shape)}."
            )
        batch["shift_labels"] = nn.functional.pad(labels[:, 1:], (0, 1), value=IGNORED_LABEL)

    def part(key: str, value: Any, span: range) -> Any:
        dim = -1 if key == "position_ids" else 1
        if not isinstance(value, Tensor) or value.dim() < 2 or value.shape[dim] != length:
            return value
        if key == "attention_mask" and value.dim() > 2:
            return value
        if span.start < length:  # a copy, since a view would be pickled with all its memory
            return value.narrow(dim, span.start, len(span)).contiguous().clone()
        last = value.narrow(dim, length - 1, 1)
        if key == "position_ids":
            return last + (span.stop - length)
        return torch.full_like(last, IGNORED_LABEL if key.endswith("labels") else 0)

    spans = even_spans(max(length, ranks), ranks)
    return [{key: part(key, value, span) for key, value in batch.items()} for span in spans]
