"""What a checkpoint holds, whichever format it is in.

A tensor is its elements in one flat order, cut into runs that lie in files:

    weight [4 x 3]   |0 1 2 3 4 5 6|7 8 9 10 11|      saved by two ranks
                      rank 0's file rank 1's file
                     |0 1 2 3|4 5 6 7|8 9 10 11|      loaded by three

So another world size, stage or plan is an intersection of intervals, which `Series.cut` makes.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

CHUNK = 2**20
"""The most elements of a sharded tensor that pass through memory at once."""
OUTSIDE = "(outside the model"
"""How the name of a parameter begins that only the optimizer knows."""


def chunks(span: slice) -> Iterator[slice]:
    return (slice(s, min(s + CHUNK, span.stop)) for s in range(span.start, span.stop, CHUNK))


class CheckpointError(RuntimeError):
    """A checkpoint could not be saved, is damaged, or does not fit the engine."""


class ElementRange(NamedTuple):
    """Bytes that lie side by side in a file."""

    file: str
    """A path relative to the tag's directory, with forward slashes."""
    offset: int
    nbytes: int


@dataclass(frozen=True)
class Series:
    """A flat tensor: the bytes of its runs, one after another."""

    dtype: torch.dtype
    runs: tuple[ElementRange, ...]

    @property
    def numel(self) -> int:
        return sum(run.nbytes for run in self.runs) // self.dtype.itemsize

    def cut(self, span: slice) -> "Series":
        """Return the elements from `span.start` to `span.stop`."""
        return Series(self.dtype, tuple(self._intersect(span)))

    def _intersect(self, span: slice) -> Iterator[ElementRange]:
        start, stop, position = span.start * self.dtype.itemsize, span.stop * self.dtype.itemsize, 0
        for run in self.runs:
            first, last = max(start, position), min(stop, position + run.nbytes)
            if first < last:
                yield ElementRange(run.file, run.offset + first - position, last - first)
            position += run.nbytes


@dataclass
class Entry:
    """One tensor of the model's state dict, with what the optimizer keeps for it."""

    kind: Literal["trained", "frozen", "buffer"]
    shape: tuple[int, ...]
    dtype: torch.dtype
    """As the model held it. `values` is wider where there was a master."""
    order: tuple[int, ...]
    """The dimensions from the slowest to the fastest in every series; (0, 1, ...) is row-major."""
    values: Series
    aliases: tuple[str, ...] = ()
    """The other names of a tied tensor."""
    state: dict[str, Series] = field(default_factory=dict)
    """The optimizer's state that has an element for each of the weight's, such as `exp_avg`."""
    gradient: Series | None = None
    """What had accumulated, if the save came between two updates."""

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    def all_series(self) -> list[Series]:
        return [self.values, *self.state.values(), *filter(None, [self.gradient])]

    def shaped(self, flat: Tensor) -> Tensor:
        """View the whole of one of its series in the tensor's shape."""
        dimensions = sorted(range(len(self.order)), key=self.order.__getitem__)
        return flat.view([self.shape[d] for d in self.order]).permute(dimensions)

    def lies_in(self, order: Sequence[int]) -> bool:
        """Tell whether its elements come in the same sequence in another order of dimensions."""
        mine, other = ([d for d in o if self.shape[d] > 1] for o in (self.order, order))
        return mine == other


@dataclass
class Progress:
    global_steps: int = 0
    skipped_steps: int = 0
    global_samples: int = 0
    micro_steps: int | None = None
    """None if the format does not say, in which case an accumulation window begins."""
    window_start: int = 0


@dataclass
class SavedOptimizer:
    name: str | None
    """Its class, if the format says."""
    groups: list[tuple[list[str], dict[str, Any]]]
    """For each parameter group, the names of its entries and its options."""
    scalars: dict[str, dict[str, Any]]
    """By entry, the state that is one value for the whole tensor, such as `step`."""
    flaw: str | None = None
    """Why training that went on from this state would be wrong."""


@dataclass
class Training:
    """All that is the same on every rank and is not in an entry."""

    optimizer: SavedOptimizer | None = None
    scheduler: dict[str, Any] | None = None
    scheduler_name: str | None = None
    loss_scale: dict[str, Any] | None = None
    """As `LossScale.state_dict` gives it."""
    client_state: dict[str, Any] = field(default_factory=dict)
    loaders: list[dict[str, Any]] = field(default_factory=list)
    """Where each of the engine's data loaders stood."""
    extras: dict[str, Any] = field(default_factory=dict)
    """The rest of the model's state dict, such as what `get_extra_state` returns."""
    accumulation: dict[str, Any] | None = None
    """What the entries' gradients mean, if they have any."""
    model_config: str | None = None
    """The `config.json` of a Transformers model."""


class Checkpoint(ABC):
    """An opened checkpoint. Every failure is a `CheckpointError` that names the file."""

    directory: Path
    """The tag's."""
    format: str
    """In words, with its version."""
    world_size: int | None
    stage: int | None
    progress: Progress
    entries: dict[str, Entry]
    """In the order of the state dict."""

    @abstractmethod
    def training(self) -> Training:
        """Read the small things."""

    def model_extras(self) -> tuple[dict[str, Any], str | None]:
        """Read only `extras` and `model_config`."""
        training = self.training()
        return training.extras, training.model_config

    def own_state(self, rank: int) -> dict[str, Any] | None:
        """Read what one rank saved of its own, such as its random state."""
        return None

    def carried(self, rank: int) -> tuple[str, ElementRange] | None:
        """Return what one rank carried from step to step, after the checksum of its layout."""
        return None

    def carried_index(self) -> Any:
        """Read what says whose errors lie where in that record, if there is such an index."""
        return None

    def all_runs(self) -> list[ElementRange]:
        return [run for e in self.entries.values() for s in e.all_series() for run in s.runs]

    def has_checksum(self, run: ElementRange) -> bool:
        """Say whether `verify` would notice a changed byte in this run."""
        return True

    @abstractmethod
    def verify(self, runs: Iterable[ElementRange]) -> None:
        """Raise unless these runs can be read, and are as they were written."""

    @abstractmethod
    def read_into(self, run: ElementRange, out: Tensor) -> None:
        """Fill a flat `uint8` tensor on the host, of `run.nbytes` elements."""

    @abstractmethod
    def close(self) -> None:
        """Close the files."""

    def read(self, series: Series) -> Tensor:
        """Return a flat tensor on the host. Cut a large series first."""
        out = torch.empty(series.numel, dtype=series.dtype, device="cpu")
        if series.numel:
            parts = out.view(torch.uint8).split([run.nbytes for run in series.runs])
            for run, part in zip(series.runs, parts, strict=True):
                self.read_into(run, part)
        return out
